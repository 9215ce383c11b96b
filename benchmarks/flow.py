"""Flow control: what each option costs a drain, an idle worker, and how much of a limit is used."""

import math
import time
from datetime import UTC, datetime, timedelta

import thresher
from benchmarks.children import children, forks
from benchmarks.engine import HOUR, batch, open_app, timed_drain
from benchmarks.processes import serve
from benchmarks.workload import SIZE, Event, Place, Tally, check, events

COPIES = 20  # of each key, in the shapes that repeat their keys
DEBOUNCE = 0.5
TENANTS = 1_000  # that share the keys beside an idle worker
LIMITED_CALL = 0.1  # seconds
STRICT = thresher.Limit("strict", calls=20, weight=5_000, per=1, concurrency=3)
AMPLE = thresher.Limit("ample", calls=10**6, items=10**9, per=1, concurrency=1_000)


def _options(shape: str, count: int) -> dict[str, object]:
    keys = max(1, count // COPIES)
    repeated = {"coalesce_by": lambda event: event.number % keys}
    distinct = {"coalesce_by": lambda event: event.number}
    return {
        "repeated": repeated,
        "versions": {**repeated, "version_by": lambda event: event.number},
        "distinct-versions": {**distinct, "version_by": lambda event: event.at},
        "debounce": {**distinct, "debounce": DEBOUNCE},
        "limit": {"limits": [AMPLE]},
    }.get(shape, {})


def fill(place: Place, count: int, shape: str) -> None:
    with open_app(place, batch(print, **_options(shape, count))) as app:
        if shape == "priority":
            app.publish_many(events(count // 2), priority=-1)
            app.publish_many(events(count - count // 2, first=count // 2))
        elif shape == "backfill":
            app.publish_many(events(count), priority=-1)
        elif shape == "at":
            at = datetime.now(UTC) + timedelta(seconds=0.1 + count / 100_000)  # after the commit
            app.publish_many(events(count), at=at)
            time.sleep(max(0, at.timestamp() - time.time()))
        else:
            app.publish_many(events(count))


def drain(place: Place, count: int, shape: str) -> dict[str, float]:
    tally = Tally(count)
    schedules = [thresher.Every(HOUR, next(events(1)))] if shape == "schedule" else []
    handler = batch(tally.handle, **_options(shape, count))
    with open_app(place, handler, schedules=schedules) as app:
        if shape in ("debounce", "schedule"):  # a drain would ignore these
            time.sleep(DEBOUNCE)
            serve(app, tally.wait)
            rate = tally.rate_between_calls() if tally.calls > 1 else math.nan
        else:
            rate = timed_drain(app, thresher.Drained(handled=count))
    if shape in ("repeated", "versions"):
        keys = max(1, count // COPIES)
        check(
            (tally.handled, tally.seen[-keys:].count(1)), (keys, keys), "items, and newest values"
        )
    else:
        tally.verify()
    return {"rate": rate}


def idle(place: Place, count: int) -> dict[str, float]:
    """A worker beside this many keys, none of which has been quiet for long enough."""
    tally, used = Tally(count), []
    handler = batch(tally.handle, coalesce_by=lambda event: event.number, debounce=HOUR)
    seconds = min(3, count / 10_000)

    def watch() -> None:
        time.sleep(seconds)  # start-up is not idling
        started, before = time.monotonic(), time.process_time()
        time.sleep(seconds)
        used.append((time.process_time() - before) / (time.monotonic() - started))

    with open_app(place, handler) as app:
        app.publish_many(events(count), tenant=lambda event: f"t{event.number % TENANTS}")
    with open_app(place, handler) as app:
        serve(app, watch)
    check(tally.calls, 0, "calls")
    return {"idle": 100 * used[0]}


def limited(place: Place, count: int, weight: int) -> dict[str, float]:
    """Two handlers in four processes share `STRICT`, until `count` calls have started."""
    starts, started = forks.Array("d", 2 * count), forks.Value("q")

    def call(items: list[Event]) -> None:
        with started.get_lock():
            if (number := started.value) < count:
                starts[2 * number : 2 * number + 2] = time.monotonic(), weight * len(items)
            started.value += 1
        time.sleep(LIMITED_CALL)

    def wait() -> None:
        while started.value < count:
            time.sleep(0.05)

    def work() -> None:
        with open_app(place, *handlers) as app:
            serve(app, wait)

    handlers = [
        thresher.batch(call, name=name, size=10, limits=[STRICT], weigh=lambda event: weight)
        for name in ("one", "other")
    ]
    with open_app(place, *handlers) as app:
        app.publish_many(events(10 * count + SIZE))
    with children(*[work] * 4):
        pass
    calls = list(zip(starts[::2], starts[1::2], strict=True))
    windows = [[its for at, its in calls if start <= at < start + 1] for start, _ in calls]
    check(sum(len(w) > STRICT.calls or sum(w) > STRICT.weight for w in windows), 0, "refusals")
    # Whole windows' worth of the allowance, from the first call to the first that needs more.
    is_heavy = 10 * weight * STRICT.calls > STRICT.weight
    cost, windows_used, seconds = 0.0, 0, 1.0
    for at, its in calls:
        cost += its / STRICT.weight if is_heavy else 1 / STRICT.calls
        if cost > windows_used + 1 + 1e-9:
            windows_used, seconds = windows_used + 1, at - calls[0][0]
    return {"of_ideal": windows_used / seconds}
