"""Worker processes far from PostgreSQL, measured by their calls. Peers run under it too."""

import asyncio
import mmap
import statistics
import time
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from random import Random

import psycopg

from benchmarks.children import children, forks
from benchmarks.distance import far_from
from benchmarks.workload import Event, Place, check, events

CALL_SECONDS = 0.1
RUN_SECONDS = 6
WARM_UP = 1 / 3  # of a run, which no figure covers
PATIENCE = 60

Figures = dict[str, float]


class Calls:
    """When each message's call started and ended, in memory that child processes share."""

    def __init__(
        self, count: int, seconds: float, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._now = now
        self._seen = mmap.mmap(-1, count)
        self._starts, self._ends = (memoryview(mmap.mmap(-1, 8 * count)).cast("d") for _ in "se")
        random = Random(0)
        self._lengths = [seconds * random.uniform(0.5, 1.5) for _ in range(count)]

    @contextmanager
    def timing(self, event: Event) -> Iterator[float]:
        """Records a call, and gives the seconds that it should sleep for."""
        number = event.number
        self._starts[number] = self._now()
        yield self._lengths[number]
        self._ends[number] = self._now()
        self._seen[number] += 1

    async def make(self, event: Event) -> None:
        with self.timing(event) as seconds:
            if seconds:
                await asyncio.sleep(seconds)

    def finished(self) -> int:
        """How many messages have had a call."""
        return len(self._seen) - bytes(self._seen).count(0)

    def verify(self, left: int) -> None:
        check(bytes(self._seen).count(1), self.finished(), "messages handled exactly once")
        check(left, len(self._seen) - self.finished(), "messages left")

    def figures(self, start: float, end: float, slots: int) -> Figures:
        """The calls a second between two times, and the share of the slots' time spent in calls."""
        spans = zip(self._starts, self._ends, strict=True)
        busy = sum(max(0, min(to, end) - max(since, start)) for since, to in spans)
        rate = sum(start < at <= end for at in self._ends) / (end - start)
        return {"rate": rate, "calls": rate, "of_ideal": busy / (slots * (end - start))}

    def started(self, number: int) -> float:
        return self._starts[number]


class Fleet:
    """Workers that start together and stop together.

    A worker is a function of its place. It connects, calls `ready`, and works until `stopped`
    returns, with handlers that record themselves in `calls`.
    """

    def __init__(self, count: int, workers: int, slots: int, call: float = CALL_SECONDS) -> None:
        self.calls = Calls(count, call)
        self._count, self._workers, self._slots, self._call = count, workers, workers * slots, call
        self._ready, self._stop = forks.Barrier(workers + 1), forks.Event()

    def ready(self) -> None:
        self._ready.wait(PATIENCE)

    def stopped(self) -> None:
        self._stop.wait()

    def drain(self, place: Place, work: Callable[[Place], None]) -> Figures:
        """Work on a backlog, and stop before its end could leave a slot idle."""
        with self._running(place, work) as probe:
            start, trips = time.monotonic(), []
            while not trips or (
                time.monotonic() < start + RUN_SECONDS and self.calls.finished() < self._count * 0.7
            ):
                time.sleep(0.1)
                trips.append(_round_trip(probe))
            end = time.monotonic()
        figures = self.calls.figures(start + (end - start) * WARM_UP, end, self._slots)
        return {**figures, "round_trip": statistics.median(trips)}

    def trickle(
        self, place: Place, work: Callable[[Place], None], publisher: Callable, busy: float
    ) -> Figures:
        """Publish at random moments, often enough to keep this share of the slots busy.

        `publisher` is a context manager of a place, which gives a function that publishes a list.
        Messages that fall due during one publish share the next, so a slow one keeps the pace.
        """
        random, messages, published = Random(0), list(events(self._count)), []
        pace = busy * self._slots / self._call
        due = list(accumulate(random.expovariate(pace) for _ in messages))
        with self._running(place, work) as probe, publisher(place) as publish:
            start = time.monotonic()
            while (sent := len(published)) < self._count:
                time.sleep(max(0, start + due[sent] - time.monotonic()))
                now = time.monotonic()
                ready = messages[sent : max(sent + 1, bisect(due, now - start))]
                published += [now] * len(ready)
                publish(ready)
            trips = [_round_trip(probe) for _ in range(9)]
            while self.calls.finished() < self._count:
                time.sleep(0.05)
        first = int(self._count * WARM_UP)
        delays = [1000 * (self.calls.started(n) - published[n]) for n in range(first, self._count)]
        return {
            **self.calls.figures(published[first], published[-1], self._slots),
            "milliseconds": statistics.median(delays),
            "slowest": statistics.quantiles(delays, n=20)[-1],
            "round_trip": statistics.median(trips),
        }

    @contextmanager
    def _running(self, place: Place, work: Callable[[Place], None]) -> Iterator[psycopg.Connection]:
        """Gives a connection that goes the same way as the workers'."""
        with (
            far_from(place) as far,
            children(*[lambda: work(far)] * self._workers),
            psycopg.connect(far.postgres, autocommit=True) as probe,
        ):
            self.ready()
            yield probe
            self._stop.set()


def _round_trip(connection: psycopg.Connection) -> float:
    started = time.monotonic()
    connection.execute("SELECT 1", prepare=False)
    return 1000 * (time.monotonic() - started)
