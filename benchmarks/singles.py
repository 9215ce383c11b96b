"""`@thresher.handler`: one message a call."""

import asyncio
import threading

import thresher
from benchmarks import engine
from benchmarks.workload import Event, Place, Tally, events

QUEUE = "singles"
AT_ONCE = 500
CALL_SECONDS = 0.05


def fill(place: Place, count: int, kind: str = "") -> None:
    @thresher.handler(name=QUEUE)
    def handler(event: Event) -> None: ...

    with engine.open_app(place, handler) as app:
        app.publish_many(events(count))


def drain(place: Place, count: int, kind: str) -> dict[str, float]:
    tally = Tally(count)

    def on_a_thread(event: Event) -> None:
        tally.handle([event])

    async def on_the_loop(event: Event) -> None:
        tally.handle([event])

    handler = thresher.handler(name=QUEUE)(on_a_thread if kind == "def" else on_the_loop)
    return {"rate": _rate(place, handler, tally)}


def drain_waiting(place: Place, count: int) -> dict[str, float]:
    """Many calls at once that only wait, as for a remote service."""
    tally, threads = Tally(count), set()

    @thresher.handler(name=QUEUE, concurrency=AT_ONCE)
    async def handler(event: Event) -> None:
        threads.add(threading.active_count())
        await asyncio.sleep(CALL_SECONDS)
        tally.handle([event])

    rate = _rate(place, handler, tally)
    return {"rate": rate, "of_ideal": rate * CALL_SECONDS / AT_ONCE, "threads": max(threads)}


def _rate(place: Place, handler: thresher.Handler, tally: Tally) -> float:
    with engine.open_app(place, handler) as app:
        rate = engine.timed_drain(app, thresher.Drained(handled=len(tally.seen)))
    tally.verify()
    return rate
