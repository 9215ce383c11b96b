"""Thresher across processes: several workers, the time to a call, and the steady run."""

import asyncio
import mmap
import statistics
import sys
import time
from collections.abc import Callable
from random import Random

import thresher
from benchmarks import engine
from benchmarks.children import children, forks
from benchmarks.engine import batch, open_app
from benchmarks.places import store_megabytes
from benchmarks.workload import Event, Place, Tally, check, events, peak_megabytes

CALL_SECONDS = 0.05
STEADY_CHUNK = 100


def serve(app: thresher.App, meanwhile: Callable[[], object]) -> None:
    async def run() -> None:
        async with app.running():
            await asyncio.to_thread(meanwhile)

    asyncio.run(run())


def pending(app: thresher.App) -> int:
    return sum(queue.pending for queue in app.status().values())


def fill(place: Place, count: int, workers: int, shape: str = "", call: float = 0) -> None:
    engine.fill(place, count, shape)


def drain(
    place: Place, count: int, workers: int, shape: str = "", call: float = CALL_SECONDS
) -> dict[str, float]:
    """Workers that start together, and whose every call takes as long. Timed by the calls."""
    tally = Tally(count)
    tally.seen = mmap.mmap(-1, count)  # shared with the children
    handled, started, ended = forks.Value("q"), forks.Value("d"), forks.Value("d")
    ready = forks.Barrier(workers)

    def handle(items: list[Event]) -> None:
        started.value = started.value or time.monotonic()
        time.sleep(call)
        tally.handle(items)
        with handled.get_lock():
            handled.value += len(items)
            ended.value = time.monotonic()

    def work() -> None:
        with open_app(place, batch(handle, shape, max_wait=0)) as app:
            ready.wait()
            serve(app, tally.wait)

    with children(*[work] * workers):
        pass
    tally.verify()
    check(handled.value, count, "deliveries")
    with open_app(place, batch(print, shape)) as app:
        check(pending(app), 0, "messages left")
    return {"rate": count / (ended.value - started.value)}


def latency(place: Place, count: int) -> dict[str, float]:
    """A worker here sits idle, and then another process publishes now and then."""
    tally, delays, idle = Tally(count), [], []
    go = forks.Event()

    def publish() -> None:
        random = Random(0)
        go.wait()
        with open_app(place, batch(print)) as app:
            for event in events(count):
                time.sleep(random.uniform(0.05, 0.15))
                event.at = time.time()
                app.publish(event)

    def handle(items: list[Event]) -> None:
        delays.extend(time.time() - item.at for item in items)
        tally.handle(items)

    def watch() -> None:
        time.sleep(count / 25)  # start-up is not idling
        started, used = time.monotonic(), time.process_time()
        time.sleep(count / 8)
        idle.append((time.process_time() - used) / (time.monotonic() - started))
        go.set()
        tally.wait()

    with children(publish), open_app(place, batch(handle, max_wait=0)) as app:
        serve(app, watch)
    tally.verify()
    return {"milliseconds": 1000 * statistics.median(delays), "idle": 100 * idle[0]}


def steady(place: Place, count: int, seconds: float) -> list[dict[str, float]]:
    """A worker here and a publisher elsewhere. Each message is in a bundle, for two handlers."""
    tally, delays, samples = Tally(count), [], []
    go = forks.Event()
    periods = max(2, round(seconds / 60))

    def handle(items: list[Event]) -> None:
        delays.append(time.time() - items[0].at)
        tally.handle(items)

    handlers = batch(handle), batch(lambda items: None, "ordered")

    def publish() -> None:
        go.wait()
        with open_app(place, *handlers) as app:
            started = time.monotonic()
            for first in range(0, count, STEADY_CHUNK):
                time.sleep(max(0, started + seconds * first / count - time.monotonic()))
                chunk = events(min(STEADY_CHUNK, count - first), first)
                app.publish_many(chunk, bundle=thresher.Bundle(str(first)))

    def watch() -> None:
        go.set()
        started = time.monotonic()
        for period in range(1, periods + 1):
            since, used, handled = time.monotonic(), time.process_time(), tally.handled
            delays.clear()
            time.sleep(max(0, started + seconds * period / periods - since))
            elapsed = time.monotonic() - since
            sample = {
                "minute": seconds * period / periods / 60,
                "rate": (tally.handled - handled) / elapsed,
                "cpu": 100 * (time.process_time() - used) / elapsed,
                "milliseconds": 1000 * statistics.median(delays or [float("inf")]),
                "pending": pending(app),
                "history": app.history.count(),
                "store": store_megabytes(place),
                "megabytes": peak_megabytes(),
            }
            samples.append(sample)
            shown = ", ".join(f"{name} {value:,.1f}" for name, value in sample.items())
            print(f"{place.store.partition(':')[0]}: {shown}", file=sys.stderr)
        tally.wait()
        while pending(app):
            time.sleep(0.1)

    with children(publish), open_app(place, *handlers) as app:
        serve(app, watch)
        check(app.dead_letters.count(), 0, "dead letters")
    tally.verify()
    return samples
