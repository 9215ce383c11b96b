"""The tables of docs/performance.md, which show no targets."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from benchmarks import plan
from benchmarks.plan import FIGURES, STORES, TARGETS, Case
from benchmarks.report import rounded, spread, table
from benchmarks.results import Results

ABSENT = "not measured"


class Entry(NamedTuple):
    store: str
    system: str
    case: Case


def _ours(store: str, row: str, system: str = "Thresher") -> Entry:
    return Entry(STORES[store], system, TARGETS[f"{store}.{row}"].case)


def _floor(store: str, row: str, system: str = "Hand-written loop") -> Entry:
    return Entry(STORES[store], system, *TARGETS[f"{store}.{row}"].against)


def _singles(store: str) -> list[Entry]:
    return [
        _ours(store, "handler.def", "Thresher, `def`"),
        _ours(store, "handler.async", "Thresher, `async def`"),
    ]


def _publishing(store: str) -> list[Entry]:
    return [
        _ours(store, "publish-many", "Thresher, `publish_many`"),
        _floor(store, "publish-many", "Hand-written bulk insert"),
        _ours(store, "publish-async", "Thresher, 100 concurrent `publish_async`"),
        _ours(store, "publish-one", "Thresher, `publish` one by one"),
        _floor(store, "publish-one", "Hand-written insert and commit"),
    ]


COMPARISONS = {
    "batches": [
        _ours("sqlite", "drain.floor"),
        _floor("sqlite", "drain.floor"),
        _ours("postgres", "drain.floor"),
        _floor("postgres", "drain.floor"),
        Entry("PostgreSQL", "pgmq", plan.PGMQ),
    ],
    "singles": [
        *_singles("sqlite"),
        Entry("SQLite", "huey", plan.HUEY),
        *_singles("postgres"),
        Entry("PostgreSQL", "pgqueuer", plan.PGQUEUER),
        Entry("PostgreSQL", "awa", plan.AWA),
    ],
    "brokers": [
        Entry("Redis Streams", "Thresher, through SQLite", TARGETS["source.redis"].case),
        Entry("Redis Streams", "FastStream", plan.FASTSTREAM),
        Entry("RabbitMQ", "Thresher, through SQLite", TARGETS["source.rabbitmq"].case),
        Entry("RabbitMQ", "celery-batches", plan.CELERY),
    ],
    "publishing": [*_publishing("sqlite"), *_publishing("postgres")],
}
SHAPES = {
    "order": "`order_by`, 10,000 keys",
    "coalesce-40": "`coalesce_by`, 40 keys",
    "coalesce-distinct": "`coalesce_by`, all keys distinct",
    "coalesce-random": "`coalesce_by`, all keys distinct and in random order",
    **{f"flow.{shape}": title[0].upper() + title[1:] for shape, title in plan.FLOW.items()},
    "ids": "Published with random ids",
    "follow-ups": "A follow-up for each message",
    "dead": "All dead-lettered",
    "bundle": "One bundle",
    "small-bundles": "10,000 bundles of 10",
    "tenants": "1,000 tenants with 500 messages each",
    "small-tenants": "3,000 tenants with 3 messages each",
    "blocked": "Behind as many that wait for their key",
    "delayed": "Behind as many that are delayed",
    "paused": "Behind as many of a paused tenant",
    "backlog.rate": "A backlog of a million",
    "open-transaction.rate": "A transaction stays open elsewhere",
}
WORKER = {
    "latency": "From `publish` to the call with `max_wait=0`, ms",
    "request-one": "From a lone `request` to its reply with `max_wait=0`, ms",
    "request-async": "Rate of 500 concurrent `request_async` over that of as many `publish_async`",
    "idle": "CPU when idle, % of a core",
    "flow.idle": "The same beside a million debounced keys",
    "flow.limit-calls": "Share of a limit of 20 calls a second that 4 workers use",
    "flow.limit-weight": "The same, where its weight is the tighter",
    "backlog.memory": "Peak memory with a backlog of a million, MB",
    "history.rate": "Rate of a drain over that of one with `history=0`",
    "history.search": "Finding an id in a history of a million, ms",
    "concurrent.rate": "500 async calls at once, 50 ms each: share of the ideal rate",
    "concurrent.threads": "Threads for those 500 calls",
    "trips.plain": "Round trips for a batch, or 3 where no scan falls beside it",
    "workers.plain": "Rate of 4 workers over that of 1, at 50 ms a batch",
    "workers.keys": "The same with `order_by`",
    "workers.bundle": "Rate of 4 workers on one bundle over that with none",
}
SLOW_SINGLES = {f"single.{name}": title for name, (title, *_) in plan.SLOW_SINGLES.items()}
# Each label's row for Thresher, and for pgqueuer.
FAR = {
    "16 workers of 10 slots on one queue: share of the ideal rate": ("plain", "pgqueuer.plain"),
    "The same with `order_by`, 3,000 keys": ("order", ""),
    "The same under a `Limit` that is not reached": ("limit", ""),
    "The same at priority -1": ("backfill", ""),
    "5 workers whose handler writes a row on its connection: share": ("connection", ""),
    "One worker with 25 busy queues of 3 slots: share": ("queues", ""),
    "16 workers a third busy: from `publish` to the call, median, ms": (
        "latency.median",
        "pgqueuer.latency.median",
    ),
    "The same, 95th percentile": ("latency.p95", "pgqueuer.latency.p95"),
    "One worker, calls that do nothing: rate over pgqueuer's": ("nothing", ""),
    "Calls a second at which one queue stops": ("ceiling.plain", ""),
    "The same for `order_by`, 3,000 keys": ("ceiling.order", ""),
    "A round trip through the proxy beside 16 busy workers, ms": ("round-trip", ""),
}
CRASH = {
    "SQLite": "sqlite.crash",
    "PostgreSQL, on the same machine": "postgres.crash",
    "PostgreSQL, 5 ms away": "far.crash",
}


def sections(results: Results) -> dict[str, str]:
    return {
        **{name: _comparison(entries, results) for name, entries in COMPARISONS.items()},
        "shapes": _by_store("Work", SHAPES, results),
        "worker": _by_store("Measure", WORKER, results),
        "slower": _by_store("Calls a second", SLOW_SINGLES, results),
        "far": table(
            ["Measure", "Thresher", "pgqueuer"],
            "<>>",
            [(label, *(_cell(f"far.{r}", results) for r in rows)) for label, rows in FAR.items()],
        ),
        "crash": table(
            ["Store", "Finished calls that run again"],
            "<>",
            [(label, _cell(row, results)) for label, row in CRASH.items()],
        ),
    }


def _comparison(entries: Iterable[Entry], results: Results) -> str:
    rows = [
        (store, system, *spread(results.figures(case), rounded))
        if results.has(case)
        else (store, system, ABSENT, "")
        for store, system, case in entries
    ]
    return table(["On", "System", "Messages a second", "Range"], "<<>>", rows)


def _by_store(heading: str, labels: Mapping[str, str], results: Results) -> str:
    rows = [
        (label, *(_cell(f"{store}.{row}", results) for store in STORES))
        for row, label in labels.items()
    ]
    return table([heading, *STORES.values()], "<>>", rows)


def _cell(row: str, results: Results) -> str:
    if not (target := TARGETS.get(row)):
        return ""
    if not all(map(results.has, target.cases)):
        return ABSENT
    median, extent = spread(results.values(target), FIGURES[target.figure].show)
    return f"{median} ({extent})" if extent else median
