"""How often a worker waits for PostgreSQL for each batch."""

import statistics
import time
from dataclasses import replace
from itertools import pairwise

from benchmarks import engine
from benchmarks.proxy import CountingProxy
from benchmarks.workload import Event, Place, Tally

CALL_SECONDS = 0.06  # too slow for the worker to lease batches ahead

fill = engine.fill


def drain(place: Place, count: int, shape: str) -> dict[str, float]:
    tally, readings = Tally(count), []

    def handle(items: list[Event]) -> None:
        readings.append(proxy.trips)
        time.sleep(CALL_SECONDS)
        tally.handle(items)

    with (
        CountingProxy(place.postgres) as proxy,
        engine.open_app(replace(place, postgres=proxy.url), engine.batch(handle, shape)) as app,
    ):
        engine.timed_drain(app, engine.expect(count, shape))
    tally.verify()
    # Start-up comes before the first call. Heartbeats and other chores fall in few of the gaps.
    return {"trips": statistics.median(after - before for before, after in pairwise(readings))}
