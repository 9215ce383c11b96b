"""What is measured, and the target that each figure is held to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.workload import SIZE

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
BACKLOG = 100_000
STEADY_RATE = 5_000


@dataclass(eq=False)
class Case:
    """Each step is a function of `module`, run in a new process. The last gives the figures."""

    title: str
    needs: tuple[str, ...]
    module: str
    count: int
    steps: tuple[str, ...] = ("fill", "drain")
    options: dict[str, object] = field(default_factory=dict)
    least: int = SIZE  # a scaled count is a multiple of this

    @property
    def is_peer(self) -> bool:
        return self.module.startswith("peers.")

    def scaled(self, scale: float) -> int:
        return self.least * max(2, round(self.count * scale / self.least))


@dataclass
class Target:
    """With `against`, the least ratio of two rates. Without, a limit on `figure`."""

    case: Case
    bound: float
    against: Case | None = None
    figure: str = "rate"


HUEY = Case("huey, SQLite: drain", ("sqlite",), "peers.huey", 5_000)
PGMQ = Case("pgmq, PostgreSQL: drain", ("postgres",), "peers.pgmq", 30_000)
PGQUEUER = Case("pgqueuer, PostgreSQL: drain", ("postgres",), "peers.pgqueuer", 20_000)
FASTSTREAM = Case("FastStream, Redis: drain", ("redis",), "peers.faststream", 50_000)
CELERY = Case("celery-batches, RabbitMQ: drain", ("rabbitmq",), "peers.celery_batches", 10_000)

DRAIN_PEERS = {
    "sqlite": [("huey", HUEY, 25), ("faststream", FASTSTREAM, 2)],
    "postgres": [("pgmq", PGMQ, 2.5), ("pgqueuer", PGQUEUER, 5)],
}


def _store_targets(store: str) -> Iterator[tuple[str, Target]]:
    def ours(title: str, count: int = BACKLOG, *steps: str, **options: object) -> Case:
        steps = steps or ("fill", "drain")
        module = "processes" if "workers" in options or "latency" in steps else "engine"
        return Case(f"Thresher, {STORES[store]}: {title}", (store,), module, count, steps, options)

    def floor(title: str, count: int, *steps: str) -> Case:
        return Case(f"Floor, {STORES[store]}: {title}", (store,), f"floors.{store}", count, steps)

    plain = ours("drain")
    loop = floor("drain", BACKLOG, "fill", "drain")
    yield "drain.floor", Target(plain, 0.5 if store == "sqlite" else 0.7, loop)
    for name, peer, times in DRAIN_PEERS[store]:
        yield f"drain.{name}", Target(plain, times, peer)
    for name, shape, title in [
        ("coalesce-40", "hot", "`coalesce_by`, 40 keys"),
        ("coalesce-distinct", "distinct", "`coalesce_by`, all keys distinct"),
        ("order", "ordered", "`order_by`, 10,000 keys"),
    ]:
        yield name, Target(ours(title, shape=shape), 0.5, plain)
    for shape in ("blocked", "delayed", "paused"):
        yield shape, Target(ours(f"behind as many {shape}", shape=shape), 0.7, plain)
    tenants = ours("a full batch for each tenant", 1_000 * SIZE, shape="tenants")
    yield "tenants", Target(tenants, 0.7, plain)
    deep = ours("drain, ten times the backlog", 10 * BACKLOG)
    yield "backlog.rate", Target(deep, 0.7, plain)
    yield "backlog.memory", Target(deep, 100, figure="megabytes")

    bulk = floor("`executemany`" if store == "sqlite" else "`COPY`", BACKLOG, "publish_many")
    yield "publish-many", Target(ours("`publish_many`", BACKLOG, "publish_many"), 0.3, bulk)
    single = ours("`publish`, one by one", 3_000, "publish")
    yield "publish-one", Target(single, 0.6, floor("insert and commit", 3_000, "publish"))
    concurrent = ours("100 concurrent `publish_async`", 20_000, "publish_async")
    yield "publish-async", Target(concurrent, 5, single)

    if store == "postgres":
        for name, shape, keys in [("plain", "", ""), ("keys", "ordered", ", `order_by`")]:
            one = ours(f"1 worker, 50 ms a call{keys}", BACKLOG // 4, shape=shape, workers=1)
            four = ours(f"4 workers, 50 ms a call{keys}", BACKLOG, shape=shape, workers=4)
            yield f"workers.{name}", Target(four, 3.5, one)

    quiet = ours("`max_wait=0`", 25, "latency")
    quiet.least = 1
    yield "latency", Target(quiet, 20, figure="milliseconds")
    yield "idle", Target(quiet, 1, figure="idle")


def _source(broker: str, title: str, count: int) -> Case:
    return Case(f"Thresher, {title} through SQLite: drain", (broker, "sqlite"), "sources", count)


def _poison(title: str, need: str, module: str, **options: object) -> Case:
    return Case(title, (need,), module, SIZE, ("fill", "poison", "poison"), options)


TARGETS = {
    **{f"{store}.{name}": target for store in STORES for name, target in _store_targets(store)},
    "source.redis": Target(_source("redis", "Redis", 50_000), 0.7, FASTSTREAM),
    "source.rabbitmq": Target(_source("rabbitmq", "RabbitMQ", 20_000), 2, CELERY),
}

POISONS = {
    "poison.sqlite": _poison("Thresher, SQLite", "sqlite", "engine"),
    "poison.postgres": _poison("Thresher, PostgreSQL", "postgres", "engine"),
    "poison.celery-batches": _poison("celery-batches, `acks_late`", "rabbitmq", CELERY.module),
    "poison.faststream": _poison("FastStream", "redis", FASTSTREAM.module),
    "poison.faststream-reclaim": _poison(
        "FastStream, plus a `min_idle_time` subscriber", "redis", FASTSTREAM.module, reclaim=True
    ),
    "poison.pgmq": _poison("pgmq, `read_batch` and `delete_batch`", "postgres", PGMQ.module),
}
