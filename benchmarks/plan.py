"""What is measured, and the target that each figure is held to."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.workload import SIZE, SMALL_TENANT

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
# Counts are sized for about a second of work. A shorter run is mostly its start and one hiccup.
BACKLOG = {"sqlite": 300_000, "postgres": 150_000}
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
    once: bool = False  # one run already gives a median of many samples

    @property
    def is_peer(self) -> bool:
        return self.module.startswith("peers.")

    def scaled(self, scale: float) -> int:
        return self.least * max(2, round(self.count * scale / self.least))


@dataclass
class Figure:
    """A number that a step returns, and the side of its bound that it should be on."""

    meaning: str
    relation: str
    decimals: int

    def show(self, value: float) -> str:
        return f"{value:,.{self.decimals}f}"


RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
FIGURES = {
    "rate": Figure("a ratio of two rates", "at least", 2),
    "of_ideal": Figure("the rate over the ideal", "at least", 2),
    "flatness": Figure("the last fifth's rate over the first's", "at least", 2),
    "trips": Figure("round trips for a batch", "at most", 1),
    "threads": Figure("the worker's threads at their peak", "under", 0),
    "megabytes": Figure("the worker's peak memory, MB", "under", 0),
    "milliseconds": Figure("publish to call, ms", "under", 1),
    "slowest": Figure("publish to call, 95th percentile, ms", "under", 1),
    "round_trip": Figure("a round trip through the proxy, ms", "under", 1),
    "calls": Figure("calls a second", "at least", 0),
    "repeats": Figure("finished calls that one kill repeats", "at most", 0),
    "search": Figure("to find an id, ms", "under", 0),
    "reply": Figure("request to reply, ms", "under", 1),
    "idle": Figure("an idle worker's share of a core, %", "under", 2),
}


class Target:
    """A bound on the case's rate over that of the fastest it is `against`, or on its `figure`.

    A row whose bound is None is only reported.
    """

    def __init__(
        self, case: Case, bound: float | None, *against: Case, figure: str = "rate"
    ) -> None:
        self.case, self.bound, self.against, self.figure = case, bound, against, figure
        self.cases = (case, *against)

    def met_by(self, value: float) -> bool:
        return self.bound is None or RELATIONS[FIGURES[self.figure].relation](value, self.bound)


HUEY = Case("huey, SQLite: drain", ("sqlite",), "peers.huey", 5_000)
PGMQ = Case("pgmq, PostgreSQL: drain", ("postgres",), "peers.pgmq", 30_000)
PGQUEUER = Case("pgqueuer, PostgreSQL: drain", ("postgres",), "peers.pgqueuer", 20_000)
AWA = Case("awa, PostgreSQL: drain", ("postgres",), "peers.awa", 10_000)
FASTSTREAM = Case("FastStream, Redis: drain", ("redis",), "peers.faststream", 50_000)
CELERY = Case("celery-batches, RabbitMQ: drain", ("rabbitmq",), "peers.celery_batches", 10_000)

DRAIN_PEERS = {
    "sqlite": [("huey", HUEY, 25), ("faststream", FASTSTREAM, 2)],
    "postgres": [("pgmq", PGMQ, 2.5), ("pgqueuer", PGQUEUER, 5)],
}
SINGLE_PEERS = {"sqlite": (8, HUEY), "postgres": (2.5, PGQUEUER, AWA)}

Rows = Iterator[tuple[str, Target]]


FLOW = {
    "repeated": "`coalesce_by`, 20 messages for each key",
    "versions": "`version_by`, 20 messages for each key",
    "distinct-versions": "`version_by`, all keys distinct",
    "debounce": "`debounce`, all keys distinct",
    "limit": "a `Limit` that is not reached",
    "priority": "two priorities",
    "backfill": "all at priority -1",
    "at": "published with `at=`",
    "schedule": "beside a schedule",
}
SLOW_SINGLES = {
    "limit": ("`@handler` under a `Limit` that is not reached", 10_000, {"kind": "limit"}),
    "backfill": ("`@handler` at priority -1", 10_000, {"kind": "backfill"}),
    "order": ("`@handler` with `order_by` and 5 keys", 5_000, {"keys": 5}),
    "connection": ("`@handler` with a connection", 2_000, {"kind": "connection"}),
    "queues": ("100 handlers with 100 messages each", 10_000, {"queues": 100}),
}

FLEET = {"workers": 16, "slots": 10}
SHORT_CALLS = {"workers": 16, "slots": 25, "call": 0.01}
NO_WORK = {"workers": 1, "slots": 10, "call": 0}
THIRD_BUSY = {**FLEET, "busy": 1 / 3}
KEYS = {"keys": 3_000}


def _ours(store: str, title: str, module: str, count: int, **fields: Any) -> Case:
    return Case(f"Thresher, {STORES[store]}: {title}", (store,), module, count, **fields)


def _floor(store: str, title: str, count: int, **fields: Any) -> Case:
    return Case(f"Floor, {STORES[store]}: {title}", (store,), f"floors.{store}", count, **fields)


def _batches(store: str) -> Rows:
    backlog = BACKLOG[store]
    plain = _ours(store, "drain", "engine", backlog)
    floor = _floor(store, "drain", backlog)
    yield "drain.floor", Target(plain, 0.8 if store == "sqlite" else 1.3, floor)
    for name, peer, times in DRAIN_PEERS[store]:
        yield f"drain.{name}", Target(plain, times, peer)
    for name, shape, title, count, bound in [
        ("coalesce-40", "hot", "`coalesce_by`, 40 keys", backlog, 0.5),
        ("coalesce-distinct", "distinct", "`coalesce_by`, all keys distinct", backlog, 0.5),
        ("coalesce-random", "scattered", "`coalesce_by`, distinct and random", backlog, 0.5),
        ("order", "ordered", "`order_by`, 10,000 keys", backlog, 0.33),
        ("ids", "ids", "published with random ids", 100_000, 0.4),
        ("follow-ups", "follow-ups", "a follow-up for each message", 100_000, 0.4),
        ("dead", "dead", "all dead-lettered", 100_000, 0.4),
        ("bundle", "bundle", "one bundle", backlog, 0.7),
        ("small-bundles", "small-bundles", "10,000 bundles of 10", 100_000, 0.3),
        ("blocked", "blocked", "behind as many blocked", backlog, 0.7),
        ("delayed", "delayed", "behind as many delayed", backlog, 0.7),
        ("paused", "paused", "behind as many paused", backlog, 0.7),
        ("tenants", "tenants", "1,000 tenants with 500 messages each", 1_000 * SIZE, 0.7),
        ("small-tenants", "small-tenants", "3,000 tenants with 3 each", 3_000 * SMALL_TENANT, 0.15),
    ]:
        least = SMALL_TENANT if shape == "small-tenants" else SIZE
        case = _ours(store, title, "engine", count, options={"shape": shape}, least=least)
        yield name, Target(case, bound, plain)
    for shape, title in FLOW.items():
        case = _ours(store, title, "flow", backlog, options={"shape": shape})
        yield f"flow.{shape}", Target(case, 0.5, plain)
    bare = _ours(store, "drain, `history=0`", "engine", backlog, options={"shape": "no-history"})
    yield "history.rate", Target(plain, 0.9, bare)
    fields = {"steps": ("find_ended",), "once": True}
    ended = _ours(store, "a history of a million", "engine", 1_000_000, **fields)
    yield "history.search", Target(ended, 500, figure="search")
    deep = _ours(store, "a backlog of a million", "engine", 1_000_000)
    yield "backlog.rate", Target(deep, 0.7, plain)
    yield "backlog.memory", Target(deep, 100, figure="megabytes")


def _singles(store: str) -> Rows:
    for kind, title in [("def", "`@handler`, `def`"), ("async", "`@handler`, `async def`")]:
        case = _ours(store, title, "singles", 50_000, options={"kind": kind})
        yield f"handler.{kind}", Target(case, *SINGLE_PEERS[store])
    for name, (title, count, options) in SLOW_SINGLES.items():
        case = _ours(store, title, "singles", count, options=options)
        yield f"single.{name}", Target(case, None, figure="calls")
    yield "crash", _crash(store, far=False)
    title = "500 async calls at once, 50 ms each"
    waiting = _ours(store, title, "singles", 20_000, steps=("fill", "drain_waiting"))
    yield "concurrent.rate", Target(waiting, 0.8, figure="of_ideal")
    yield "concurrent.threads", Target(waiting, 20, figure="threads")


def _publishing(store: str) -> Rows:
    count, steps = BACKLOG[store], ("publish_many",)
    bulk = _floor(store, "`executemany`" if store == "sqlite" else "`COPY`", count, steps=steps)
    many = _ours(store, "`publish_many`", "engine", count, steps=steps)
    yield "publish-many", Target(many, 0.4, bulk)
    single = _ours(store, "`publish`, one by one", "engine", 3_000, steps=("publish",))
    insert = _floor(store, "insert and commit", 3_000, steps=("publish",))
    yield "publish-one", Target(single, 0.6, insert)
    title = "100 concurrent `publish_async`"
    concurrent = _ours(store, title, "engine", 20_000, steps=("publish_async",))
    yield "publish-async", Target(concurrent, 5, single)


def _quiet(store: str) -> Rows:
    quiet = _ours(store, "`max_wait=0`", "processes", 25, steps=("latency",), least=1, once=True)
    yield "latency", Target(quiet, 20, figure="milliseconds")
    yield "idle", Target(quiet, 1, figure="idle")
    title = "a million debounced keys"
    waiting = _ours(store, title, "flow", 1_000_000, steps=("idle",), once=True)
    yield "flow.idle", Target(waiting, 1, figure="idle")
    for tighter, weight in [("calls", 5), ("weight", 47)]:
        fields = {"steps": ("limited",), "options": {"weight": weight}, "least": 12, "once": True}
        shared = _ours(store, f"4 workers at a limit's {tighter}", "flow", 108, **fields)
        yield f"flow.limit-{tighter}", Target(shared, 0.9, figure="of_ideal")


def _requests(store: str) -> Rows:
    asking, publishing = (
        _ours(store, f"500 concurrent `{step}`", "requests", 30_000, steps=(step,))
        for step in ("request_async", "publish_async")
    )
    yield "request-async", Target(asking, 0.5, publishing)
    lone = _ours(store, "a lone `request`", "requests", 25, steps=("lone",), least=1, once=True)
    yield "request-one", Target(lone, 20, figure="reply")


def _server(store: str) -> Rows:
    """What only a store with a server has: many workers, a network and other clients."""
    for name, shape, keys in [("plain", "", ""), ("keys", "ordered", ", `order_by`")]:
        one, four = (
            _ours(
                store,
                f"{who}, 50 ms a call{keys}",
                "processes",
                20_000 * workers,
                options={"shape": shape, "workers": workers},
            )
            for who, workers in [("1 worker", 1), ("4 workers", 4)]
        )
        yield f"workers.{name}", Target(four, 3.5, one)
    plain, bundled = (
        _ours(
            store,
            f"4 workers, no wait{title}",
            "processes",
            300_000,
            options={"shape": shape, "workers": 4, "call": 0},
        )
        for shape, title in [("", ""), ("bundle", ", one bundle")]
    )
    yield "workers.bundle", Target(bundled, 0.7, plain)
    for name, shape in [("plain", ""), ("order", "ordered"), ("dead", "dead")]:
        fields = {"options": {"shape": shape}, "least": 10 * SIZE, "once": True}
        counted = _ours(store, f"round trips, {name}", "round_trips", 30 * SIZE, **fields)
        yield f"trips.{name}", Target(counted, 3, figure="trips")
    alone = _ours(store, "drain, no transaction open", "engine", 500_000)
    title = "drain, a transaction open elsewhere"
    beside = _ours(store, title, "open_transaction", 500_000, least=5 * SIZE)
    yield "open-transaction.rate", Target(beside, 0.5, alone)
    yield "open-transaction.flat", Target(beside, 0.8, figure="flatness")


def _crash(store: str, far: bool) -> Target:
    title = f"`kill -9` among calls of 2 ms{', 5 ms away' if far else ''}"
    fields = {"steps": ("fill", "kill"), "options": {"far": far}, "least": 2_000, "once": True}
    return Target(_ours(store, title, "crash", 28_000, **fields), None, figure="repeats")


def _far() -> Rows:
    """Workers 5 ms from PostgreSQL. A run is thousands of calls, so only ratios are repeated."""

    def ours(title: str, count: int, options: dict, **fields: Any) -> Case:
        return _ours("postgres", f"5 ms away, {title}", "far", count, options=options, **fields)

    def pgqueuer(title: str, count: int, options: dict, steps=("fill", "drain_far"), **fields):
        title = f"pgqueuer, PostgreSQL: 5 ms away, {title}"
        return Case(title, PGQUEUER.needs, PGQUEUER.module, count, steps, options, **fields)

    best = {"batch_size": 3, "max_concurrent_tasks": FLEET["slots"]}
    rival = pgqueuer("16 workers", 16_000, FLEET | best)
    for name, title, shape in [("plain", "", {}), ("order", ", `order_by`", KEYS)]:
        case = ours(f"16 workers{title}", 16_000, FLEET | shape)
        yield name, Target(case, 0.95, figure="of_ideal")
        yield f"over-pgqueuer.{name}", Target(case, 1, rival)
        if not shape:
            yield "round-trip", Target(case, None, figure="round_trip")
    yield "pgqueuer.plain", Target(rival, None, figure="of_ideal")
    for name, title, options, bound in [
        ("limit", "16 workers under a limit", FLEET | {"kind": "limit"}, None),
        ("backfill", "16 workers at priority -1", FLEET | {"kind": "backfill"}, None),
        ("connection", "a connection", FLEET | {"workers": 5, "kind": "connection"}, 0.7),
        ("queues", "25 queues", {"workers": 1, "slots": 3, "queues": 25}, 0.85),
    ]:
        yield name, Target(ours(title, 16_000, options, once=True), bound, figure="of_ideal")
    title, fields = "16 workers a third busy", {"steps": ("latency",), "least": 100, "once": True}
    for name, case, bound in [
        ("latency", ours(title, 9_000, THIRD_BUSY, **fields), 60),
        ("pgqueuer.latency", pgqueuer(title, 9_000, THIRD_BUSY | best, **fields), None),
    ]:
        yield f"{name}.median", Target(case, None, figure="milliseconds")
        yield f"{name}.p95", Target(case, bound, figure="slowest")
    title = "calls that do nothing"
    rival = pgqueuer(title, 60_000, NO_WORK | {"batch_size": 1_000})
    yield "nothing", Target(ours(title, 150_000, NO_WORK), 2, rival)
    for name, title, shape in [("plain", "", {}), ("order", ", `order_by`", KEYS)]:
        case = ours(f"short calls{title}", 200_000, SHORT_CALLS | shape, once=True)
        yield f"ceiling.{name}", Target(case, None, figure="calls")
    yield "crash", _crash("postgres", far=True)


def _store_targets(store: str) -> Rows:
    for rows in (_batches, _singles, _publishing, _quiet, _requests):
        yield from rows(store)
    if store == "postgres":
        yield from _server(store)


def _source(broker: str, title: str, count: int) -> Case:
    return Case(f"Thresher, {title} through SQLite: drain", (broker, "sqlite"), "sources", count)


def _poison(title: str, need: str, module: str, **options: object) -> Case:
    return Case(title, (need,), module, SIZE, ("fill", "poison", "poison"), options)


TARGETS = {
    **{f"{store}.{name}": target for store in STORES for name, target in _store_targets(store)},
    **{f"far.{name}": target for name, target in _far()},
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
