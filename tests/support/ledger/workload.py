"""The app under test. As a program it is one worker, which SIGTERM stops."""

import asyncio
import json
import logging
import os
import secrets
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from random import Random

import psycopg

import thresher

LEASE = 3
SIZE = 5
QUOTA = thresher.Limit("quota", calls=12, per=2, concurrency=3)
TABLE = "CREATE TABLE booked (turn serial, message text, call text)"

_chance = Random()


@dataclass
class Body:
    id: str
    key: str | None = None


# Each queue has a class of its own, so that a message has one copy.
QUEUES = ("plain", "ordered", "coalesced", "limited", "book", "receipts")
CLASSES = {queue: make_dataclass(queue.title(), [], bases=(Body,)) for queue in QUEUES}
Plain, Ordered, Coalesced, Limited, Book, Receipt = CLASSES.values()
KEYED = ("ordered", "coalesced", "book")
WITH_RECEIPTS = ("limited", "book")


def receipt_id(message, call):
    """A follow-up names the call that it came from, and so shows which call was settled."""
    return f"{message}/{call}"


def _write(**entry):
    """One unbuffered write, which neither a kill nor another worker can tear."""
    with open("calls", "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


@contextmanager
def _recorded(items, batch, outcome):
    """Write the call down, and now and then fail it once its work is done."""
    began, call = time.monotonic(), secrets.token_hex(5)
    members = [
        (m.message.id, m.message.key, m.attempts, [m.id, m.tenant, dict(m.headers), str(m.sent_at)])
        for m in batch.members
    ]
    scope = {"worker": os.getpid(), "queue": batch.handler, "tenant": batch.tenant}
    _write(id=call, began=began, items=[item.id for item in items], members=members, **scope)
    passed = False
    try:
        yield call
        luck = _chance.random()
        if luck < 0.01:
            raise ConnectionError("a flaky service")
        # A handler that returns commits its writes and follow-ups, even for items that it retries.
        if luck < 0.04 and batch.handler not in WITH_RECEIPTS:
            for item in items:
                outcome.retry(item, 0.2)
        else:
            passed = True
    finally:
        _write(id=call, ended=time.monotonic(), passed=passed)


def _length():
    """Mostly quick enough to be leased ahead, and sometimes long enough to be struck."""
    return _chance.uniform(0.1, 0.5) if _chance.random() < 0.1 else _chance.uniform(0, 0.02)


def _key(body):
    return body.key


@thresher.handler(concurrency=3)
async def plain(item: Plain, batch: thresher.BatchContext, outcome: thresher.Outcome):
    with _recorded([item], batch, outcome):
        await asyncio.sleep(_length())


@thresher.batch(size=SIZE, max_wait=0, concurrency=2, order_by=_key)
def ordered(items: list[Ordered], batch: thresher.BatchContext, outcome: thresher.Outcome):
    with _recorded(items, batch, outcome):
        time.sleep(_length())


@thresher.batch(size=SIZE, max_wait=0.1, coalesce_by=_key)
def coalesced(items: list[Coalesced], batch: thresher.BatchContext, outcome: thresher.Outcome):
    with _recorded(items, batch, outcome):
        time.sleep(_length())


@thresher.batch(size=SIZE, max_wait=0, limits=[QUOTA])
def limited(items: list[Limited], batch: thresher.BatchContext, outcome: thresher.Outcome):
    with _recorded(items, batch, outcome) as call:
        for item in items:
            outcome.publish(Receipt(receipt_id(item.id, call)), parent=item)
        time.sleep(_length())


@thresher.batch(size=SIZE, max_wait=0, concurrency=2, order_by=_key)
def book(
    items: list[Book],
    batch: thresher.BatchContext,
    outcome: thresher.Outcome,
    db: psycopg.Connection,
):
    with _recorded(items, batch, outcome) as call:
        for item in items:
            db.execute("INSERT INTO booked (message, call) VALUES (%s, %s)", [item.id, call])
            outcome.publish(Receipt(receipt_id(item.id, call)), parent=item)
        time.sleep(_length())


@thresher.batch(size=SIZE, max_wait=0.1)
def receipts(items: list[Receipt], batch: thresher.BatchContext, outcome: thresher.Outcome):
    with _recorded(items, batch, outcome):
        time.sleep(_length())


def build_app(url):
    return thresher.App([plain, ordered, coalesced, limited, book, receipts], url, lease=LEASE)


async def _work(url):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with build_app(url).running():
        with open("ready", "a") as file:
            file.write(f"{os.getpid()}\n")
        await stop.wait()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    _chance.seed(sys.argv[2])
    asyncio.run(_work(sys.argv[1]))
