"""`@thresher.handler`: one message a call."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import make_dataclass
from functools import cache
from types import FunctionType
from typing import Any

import psycopg

import thresher
from benchmarks import engine
from benchmarks.flow import AMPLE
from benchmarks.workload import Event, Place, Tally, check, events

AT_ONCE = 500
CALL_SECONDS = 0.05

Connection = sqlite3.Connection | psycopg.Connection


def handlers(
    function: Callable, kind: str = "", keys: int = 0, queues: int = 1, **options: Any
) -> list[thresher.Handler]:
    """A handler for each queue. Each takes a class of its own, so that they share no message."""
    if kind == "limit":
        options["limits"] = [AMPLE]
    if keys:
        options["order_by"] = lambda event: event.number % keys
    return [
        thresher.handler(name=f"singles{n}", **options)(_taking(_event_class(n), function))
        for n in range(queues)
    ]


@cache
def _event_class(queue: int) -> type:
    return make_dataclass(f"Event{queue}", [], bases=(Event,)) if queue else Event


def _taking(message: type, function: Callable) -> Callable:
    """A copy of the function, with this annotation on its parameter `event`."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__annotations__ = {**function.__annotations__, "event": message}
    return copy


def fill(
    place: Place, count: int, kind: str = "", keys: int = 0, queues: int = 1, **_: object
) -> None:
    def ignore(event: Event) -> None: ...

    messages = (_event_class(e.number % queues)(**vars(e)) for e in events(count))
    with engine.open_app(place, *handlers(ignore, kind, keys, queues)) as app:
        app.publish_many(messages, priority=-1 if kind == "backfill" else 0)
    if kind == "connection":
        with _connect(place) as db:
            db.execute("CREATE TABLE written (number integer)")
            db.commit()


def write_row(db: Connection, event: Event) -> None:
    mark = "?" if isinstance(db, sqlite3.Connection) else "%s"
    db.execute(f"INSERT INTO written VALUES ({mark})", [event.number])


def check_rows(place: Place, count: int) -> None:
    with _connect(place) as db:
        found = db.execute("SELECT count(*), count(DISTINCT number) FROM written").fetchone()
    check(found, (count, count), "rows written, and distinct ones")


def _connect(place: Place) -> closing[Connection]:
    return closing(
        psycopg.connect(place.postgres) if place.postgres else sqlite3.connect(place.sqlite)
    )


def drain(place: Place, count: int, kind: str = "", **shape: int) -> dict[str, float]:
    tally = Tally(count)

    def on_a_thread(event: Event) -> None:
        tally.handle([event])

    async def on_the_loop(event: Event) -> None:
        tally.handle([event])

    def write(event: Event, db: psycopg.Connection if place.postgres else sqlite3.Connection):
        write_row(db, event)
        tally.handle([event])

    function = {"async": on_the_loop, "connection": write}.get(kind, on_a_thread)
    rate = _rate(place, handlers(function, kind, **shape), tally)
    if kind == "connection":
        check_rows(place, count)
    return {"rate": rate, "calls": rate}


def drain_waiting(place: Place, count: int) -> dict[str, float]:
    """Many calls at once that only wait, as for a remote service."""
    tally, threads = Tally(count), set()

    async def handler(event: Event) -> None:
        threads.add(threading.active_count())
        await asyncio.sleep(CALL_SECONDS)
        tally.handle([event])

    rate = _rate(place, handlers(handler, concurrency=AT_ONCE), tally)
    return {"rate": rate, "of_ideal": rate * CALL_SECONDS / AT_ONCE, "threads": max(threads)}


def _rate(place: Place, handlers: list[thresher.Handler], tally: Tally) -> float:
    with engine.open_app(place, *handlers) as app:
        rate = engine.timed_drain(app, thresher.Drained(handled=len(tally.seen)))
    tally.verify()
    return rate
