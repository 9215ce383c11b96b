"""Thresher with one worker, or one publisher, in this process. Settings are the defaults."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import thresher
from benchmarks.workload import (
    SIZE,
    SMALL_TENANT,
    Event,
    Place,
    PoisonedTally,
    Tally,
    check,
    events,
    peak_megabytes,
)
from thresher.stores.queue.bundles import newest

HOT_KEYS = 40
HOUR = 3600
SMALL_BUNDLE = 10
TENANT_SIZES = {"tenants": SIZE, "small-tenants": SMALL_TENANT}
HELD_BACK = ("blocked", "delayed", "paused")
KEYS = {
    "hot": {"coalesce_by": lambda event: event.number % HOT_KEYS},
    "distinct": {"coalesce_by": lambda event: event.number},
    "scattered": {"coalesce_by": lambda event: event.number * 2_654_435_761 % 2**32},
    "ordered": {"order_by": lambda event: event.account},
    "blocked": {"order_by": lambda event: "stuck" if event.number < 0 else None},
}


@dataclass
class Receipt:
    number: int


@thresher.batch(size=SIZE)
def receipts(items: list[Receipt]) -> None:
    raise AssertionError("A follow-up ran before it was due.")


def batch(handle: Callable[[list[Event]], None], shape: str = "", **options: Any) -> Any:
    @thresher.batch(size=SIZE, name=shape or "plain", **KEYS.get(shape, {}), **options)
    def handler(items: list[Event], outcome: thresher.Outcome) -> None:
        handle(items)
        if shape == "dead":
            for item in items:
                outcome.dead_letter(item, "refused")
        elif shape == "follow-ups":
            for item in items:  # delayed, so that the drain is this handler's alone
                outcome.publish(Receipt(item.number), delay=HOUR)

    return handler


def open_app(place: Place, *handlers: Any, **options: Any) -> closing[thresher.App]:
    app = thresher.App(handlers, store=place.store, **options)
    app.dead_letters.count()  # connect, and make the schema, before any clock starts
    return closing(app)


def timed_drain(app: thresher.App, expected: thresher.Drained) -> float:
    """The messages settled a second, over the whole of `drain()`."""
    if expected.dead:
        logging.disable()  # printing each dead letter would time the terminal
    warm_up()
    started = time.monotonic()
    drained = app.drain()
    seconds = time.monotonic() - started
    check(drained, expected, "the drain")
    return (drained.handled + drained.dead) / seconds


def warm_up() -> None:
    """Drain another store first, so that what a worker imports on first use is not timed."""
    with closing(thresher.App([batch(lambda items: None)], store="memory://")) as app:
        app.publish_many(events(SIZE))
        app.drain()


def fill(place: Place, count: int, shape: str = "") -> None:
    if shape in HELD_BACK:
        hold_back(place, count, shape)
    options = {}
    if shape in TENANT_SIZES:
        tenants = count // TENANT_SIZES[shape]
        options["tenant"] = lambda event: f"t{event.number % tenants}"
    if shape == "ids":
        options["id"] = lambda event: str(uuid.uuid4())
    if shape == "bundle":
        options["bundle"] = thresher.Bundle("all")
    with open_app(place, batch(print, shape)) as app:
        if shape == "small-bundles":
            for first in range(0, count, SMALL_BUNDLE):
                app.publish_many(events(SMALL_BUNDLE, first), bundle=thresher.Bundle(str(first)))
        else:
            app.publish_many(events(count), **options)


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
    tally = Tally(count)
    handlers = [batch(tally.handle, shape), *([receipts] if shape == "follow-ups" else [])]
    if shape == "no-history":
        options["history"] = 0
    with open_app(place, *handlers, **options) as app:
        rate = timed_drain(app, expect(count, shape))
        if shape.endswith(("bundle", "bundles")):
            check(next(newest(app.runtime.database, unfinished=True), None), None, "a bundle left")
    if shape == "hot":
        check(tally.seen[-HOT_KEYS:].count(1), HOT_KEYS, "keys that ended on their newest value")
    else:
        tally.verify()
    if shape in TENANT_SIZES:
        check(tally.calls, count // TENANT_SIZES[shape], "calls, at one for each tenant")
    return {"rate": rate, "megabytes": peak_megabytes()}


def find_ended(place: Place, count: int) -> dict[str, float]:
    """The slowest of three searches for an id, among all the messages of a drain."""
    with open_app(place, batch(lambda items: None)) as app:
        ids = app.publish_many(events(count))
        app.drain()
        seconds = []
        for id in (ids[-count // 2], ids[-count // 10], ids[-1]):
            started = time.monotonic()
            check([ended.id for ended in app.history.find(ids=[id])], [id], "the search")
            seconds.append(time.monotonic() - started)
    return {"search": 1000 * max(seconds)}


def expect(count: int, shape: str) -> thresher.Drained:
    if shape == "dead":
        return thresher.Drained(dead=count)
    return thresher.Drained(handled=count, left=count if shape in (*HELD_BACK, "follow-ups") else 0)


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
