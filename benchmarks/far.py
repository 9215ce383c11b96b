"""Thresher's workers, 5 ms from PostgreSQL."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg

import thresher
from benchmarks import singles
from benchmarks.engine import open_app, warm_up
from benchmarks.fleet import CALL_SECONDS, Calls, Figures, Fleet
from benchmarks.processes import pending, serve
from benchmarks.workload import Event, Place

fill = singles.fill


def drain(
    place: Place, count: int, workers: int, slots: int, call: float = CALL_SECONDS, **shape: object
) -> Figures:
    """`slots` are those of one handler in one worker. `shape` is as for `singles.handlers`."""
    fleet = Fleet(count, workers, slots * shape.get("queues", 1), call)
    handlers = _handlers(fleet.calls, slots, **shape)
    warm_up()
    figures = fleet.drain(place, _worker(fleet, handlers))
    _verify(place, fleet.calls, handlers)
    if shape.get("kind") == "connection":
        singles.check_rows(place, fleet.calls.finished())
    return figures


def latency(place: Place, count: int, workers: int, slots: int, busy: float) -> Figures:
    fleet = Fleet(count, workers, slots)
    handlers = _handlers(fleet.calls, slots)

    @contextmanager
    def publisher(place: Place) -> Iterator[Callable]:
        with open_app(place, *handlers) as app:
            yield app.publish_many

    warm_up()
    figures = fleet.trickle(place, _worker(fleet, handlers), publisher, busy)
    _verify(place, fleet.calls, handlers)
    return figures


def _handlers(calls: Calls, slots: int, **shape: object) -> list[thresher.Handler]:
    def write(event: Event, db: psycopg.Connection) -> None:
        with calls.timing(event) as seconds:
            time.sleep(seconds)
            singles.write_row(db, event)

    async def wait(event: Event) -> None:
        await calls.make(event)

    function = write if shape.get("kind") == "connection" else wait
    return singles.handlers(function, concurrency=slots, **shape)


def _worker(fleet: Fleet, handlers: list[thresher.Handler]) -> Callable[[Place], None]:
    def work(place: Place) -> None:
        with open_app(place, *handlers) as app:
            fleet.ready()
            serve(app, fleet.stopped)

    return work


def _verify(place: Place, calls: Calls, handlers: list[thresher.Handler]) -> None:
    with open_app(place, *handlers) as app:
        calls.verify(left=pending(app))
