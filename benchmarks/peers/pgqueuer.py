"""PgQueuer as its tuning guide has it: one asyncpg connection, uvloop, its autovacuum settings.

Beside the database it fetches 500 jobs at a time, and far from it the plan gives its settings. It
calls the handler once for each job. Durability is the default.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import asyncpg
import uvloop
from pgqueuer.db import AsyncpgDriver
from pgqueuer.models import Job
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries

from benchmarks.fleet import CALL_SECONDS, Figures, Fleet
from benchmarks.workload import SIZE, Event, Place, Tally, decode, encode, events


def fill(place: Place, count: int) -> None:
    with _connect(place) as (loop, queries):
        loop.run(queries.install())
        loop.run(queries.optimize_autovacuum())
        loop.run(_enqueue(queries, list(events(count))))


def work(place: Place, tally: Tally) -> int:
    async def handle(job: Job) -> None:
        tally.handle([decode(job.payload)])

    _serve(place, handle, lambda: None, tally.wait, batch_size=SIZE)
    return _left(place)


def drain_far(
    place: Place, count: int, workers: int, slots: int, call: float = CALL_SECONDS, **settings: int
) -> Figures:
    fleet = Fleet(count, workers, slots, call)
    figures = fleet.drain(place, _worker(fleet, settings))
    fleet.calls.verify(_left(place))
    return figures


def latency(
    place: Place, count: int, workers: int, slots: int, busy: float, **settings: int
) -> Figures:
    fill(place, 0)
    fleet = Fleet(count, workers, slots)
    figures = fleet.trickle(place, _worker(fleet, settings), _publisher, busy)
    fleet.calls.verify(_left(place))
    return figures


def _worker(fleet: Fleet, settings: dict[str, int]) -> Callable[[Place], None]:
    async def handle(job: Job) -> None:
        await fleet.calls.make(decode(job.payload))

    return lambda place: _serve(place, handle, fleet.ready, fleet.stopped, **settings)


def _serve(
    place: Place, handle: Callable, ready: Callable, wait: Callable, **settings: int
) -> None:
    async def run() -> None:
        manager = QueueManager(queries)
        manager.entrypoint("handle")(handle)
        running = asyncio.create_task(manager.run(**settings))
        await asyncio.to_thread(wait)
        manager.shutdown.set()
        await running

    with _connect(place) as (loop, queries):
        ready()
        loop.run(run())


@contextmanager
def _publisher(place: Place) -> Iterator[Callable]:
    with _connect(place) as (loop, queries):
        yield lambda messages: loop.run(_enqueue(queries, messages))


async def _enqueue(queries: Queries, messages: list[Event]) -> None:
    count = len(messages)
    await queries.enqueue(["handle"] * count, list(map(encode, messages)), [0] * count)


def _left(place: Place) -> int:
    with _connect(place) as (loop, queries):
        return sum(row.count for row in loop.run(queries.queue_size()))


@contextmanager
def _connect(place: Place) -> Iterator[tuple[asyncio.Runner, Queries]]:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        connection = loop.run(asyncpg.connect(place.postgres))
        yield loop, Queries(AsyncpgDriver(connection))
        loop.run(connection.close())
