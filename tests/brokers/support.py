import asyncio
import json
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Thread

import thresher


@dataclass
class Event:
    n: int
    text: str = ""


def bodies(numbers):
    return [json.dumps({"n": n}).encode() for n in numbers]


def collector(**options):
    """A handler, and the list of the members that it is given."""
    members = []

    @thresher.batch(**{"max_wait": 0, "name": "collect", **options})
    def collect(items: list[Event], batch: thresher.BatchContext):
        members.extend(batch.members)

    return collect, members


def numbers(members):
    return [member.message.n for member in members]


def sent(peer):
    return [json.loads(body)["n"] for body, _ in peer.take()]


def source_of(app):
    [source] = next(iter(app.status().values())).sources
    return source


@contextmanager
def running(app):
    """A worker on another thread."""
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()
    worker = app.running()
    asyncio.run_coroutine_threadsafe(worker.__aenter__(), loop).result()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(worker.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
