"""Thresher with one worker, or one publisher, in this process. Settings are the defaults."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import thresher
from benchmarks.workload import (
    SIZE,
    Event,
    Place,
    PoisonedTally,
    Tally,
    check,
    events,
    peak_megabytes,
)
from thresher.worker.observer import Observer

HOT_KEYS = 40
HOUR = 3600
HELD_BACK = ("blocked", "delayed", "paused")
KEYS = {
    "hot": {"coalesce_by": lambda event: event.number % HOT_KEYS},
    "distinct": {"coalesce_by": lambda event: event.number},
    "ordered": {"order_by": lambda event: event.account},
    "blocked": {"order_by": lambda event: "stuck" if event.number < 0 else None},
}


class Settled(Observer):
    """Notes when the latest settlement was committed."""

    at = 0.0

    def settled(self, reports: object) -> None:
        self.at = time.monotonic()


def batch(handle: Callable[[list[Event]], None], shape: str = "", **options: Any) -> Any:
    @thresher.batch(size=SIZE, name=shape or "plain", **KEYS.get(shape, {}), **options)
    def handler(items: list[Event]) -> None:
        handle(items)

    return handler


def open_app(place: Place, *handlers: Any, **options: Any) -> closing[thresher.App]:
    app = thresher.App(handlers, store=place.store, **options)
    app.dead_letters.count()  # connect, and make the schema, before any clock starts
    return closing(app)


def fill(place: Place, count: int, shape: str = "") -> None:
    if shape in HELD_BACK:
        hold_back(place, count, shape)
    tenants = count // SIZE
    tenant = (lambda event: f"t{event.number % tenants}") if shape == "tenants" else None
    with open_app(place, batch(print, shape)) as app:
        app.publish_many(events(count), tenant=tenant)


def hold_back(place: Place, count: int, shape: str) -> None:
    """Put messages that cannot run for an hour at the head of the queue, numbered below zero."""

    @thresher.batch(size=SIZE, name=shape, **KEYS.get(shape, {}))
    def refuse(items: list[Event], outcome: thresher.Outcome) -> None:
        if shape == "paused":
            raise thresher.RetryLater(HOUR)
        outcome.retry(items[0], delay=HOUR)

    logging.disable(logging.WARNING)  # the pause is no news
    with open_app(place, refuse) as app:
        app.publish_many(
            events(count, first=-count),
            tenant="paused" if shape == "paused" else None,
            delay=HOUR if shape == "delayed" else None,
        )
        check(app.drain(), thresher.Drained(left=count), "holding back")


def drain(place: Place, count: int, shape: str = "", **options: Any) -> dict[str, float]:
    tally, settled = Tally(count), Settled()
    with open_app(place, batch(tally.handle, shape), **options) as app:
        app._observers.append(settled)
        started = time.monotonic()
        drained = app.drain()
    left = count if shape in HELD_BACK else 0
    check(drained, thresher.Drained(handled=count, left=left), "the drain")
    if shape == "hot":
        check(tally.seen[-HOT_KEYS:].count(1), HOT_KEYS, "keys that ended on their newest value")
    else:
        tally.verify()
    if shape == "tenants":
        check(tally.calls, count // SIZE, "full batches")
    return {"rate": count / (settled.at - started), "megabytes": peak_megabytes()}


def publish(place: Place, count: int) -> dict[str, float]:
    def one_by_one(app: thresher.App, messages: list[Event]) -> None:
        for message in messages:
            app.publish(message)

    return _time_publishing(place, count, one_by_one)


def publish_many(place: Place, count: int) -> dict[str, float]:
    return _time_publishing(place, count, thresher.App.publish_many)


def publish_async(place: Place, count: int) -> dict[str, float]:
    async def one_by_one(app: thresher.App, messages: list[Event]) -> None:
        for message in messages:
            await app.publish_async(message)

    async def hundred(app: thresher.App, messages: list[Event]) -> None:
        await asyncio.gather(*(one_by_one(app, messages[n::100]) for n in range(100)))

    return _time_publishing(place, count, lambda *given: asyncio.run(hundred(*given)))


def _time_publishing(place: Place, count: int, send: Callable[..., object]) -> dict[str, float]:
    messages = list(events(count))
    with open_app(place, batch(print)) as app:
        started = time.monotonic()
        send(app, messages)
        seconds = time.monotonic() - started
    drain(place, count)
    return {"rate": count / seconds}


def poison(place: Place, count: int) -> dict[str, object]:
    logging.disable()  # the report tells it
    tally = PoisonedTally()
    with open_app(place, batch(tally.handle)) as app:
        left, [status] = app.drain().left, app.status().values()
        return {**tally.outcome(left=left, dead=status.dead), "suspects": status.suspects}
