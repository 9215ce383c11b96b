"""A worker's life as an event loop sees it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from thresher.worker.setup import Setup
from thresher.worker.threads import start_thread
from thresher.worker.worker import Worker

log = logging.getLogger("thresher")


class Session:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._stopping = False
        self._result: Future[None] = Future()
        self._result.set_running_or_notify_cancel()
        self._ended = asyncio.wrap_future(self._result)
        start_thread("worker", self._run)

    def stop(self) -> None:
        """May be called from any thread."""
        self._stopping = True
        self.worker.stop()

    async def wait(self) -> None:
        """Until the worker ends, or is stopping with only hung calls left.

        Those keep their threads and their leases, and are settled if they ever return.
        """
        while not self._ended.done():
            await asyncio.wait([self._ended], timeout=0.25 if self._stopping else 1)
            hung = self.worker.hung_calls() if self._stopping else []
            if hung and len(hung) == len(self.worker.calls()):
                return
        self._ended.result()

    def _run(self) -> None:
        try:
            self.worker.run()
            self._result.set_result(None)
        except BaseException as error:
            if not self.worker.setup.mode.draining:  # else its caller is waiting to hear
                log.exception("The worker has stopped.")
            self._result.set_exception(error)


@asynccontextmanager
async def working(
    setup: Setup,
    lifespan: AbstractAsyncContextManager[Any],
    on_open: Callable[[], None] | None = None,
) -> AsyncIterator[Session]:
    """A running worker. Leaving the block lets its calls finish, and then ends the lifespan."""
    setup.loop = asyncio.get_running_loop()
    async with lifespan as setup.state:
        worker = Worker(setup)
        await asyncio.to_thread(worker.open)
        if on_open:
            on_open()
        session = Session(worker)
        try:
            yield session
        finally:
            session.stop()
            await session.wait()
