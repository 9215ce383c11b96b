"""A real worker, beside the test."""

import asyncio
import threading
from contextlib import contextmanager


@contextmanager
def working(app):
    started, stop = threading.Event(), threading.Event()

    async def work():
        async with app.running():
            started.set()
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=[work()], daemon=True)
    thread.start()
    assert started.wait(60)
    try:
        yield
    finally:
        stop.set()
        thread.join(60)
        assert not thread.is_alive(), "the worker did not end"
