"""A worker's life as an event loop sees it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import copy_context
from traceback import walk_tb
from typing import Any, TypeVar

from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler, Lifespan
from thresher.stores.queue.leases import Phase
from thresher.worker.context import WorkerContext
from thresher.worker.threads import start_thread
from thresher.worker.worker import Worker

log = logging.getLogger("thresher")


T = TypeVar("T")

# Longer than any wait for the store. A handler may block the loop, so its `timeout` is added.
STALL_LIMIT = 600.0


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, except that a `SystemExit` in a handler's sub-task fails only its call.

    asyncio gives such an error to whoever awaits the task, but also raises it out of the loop.
    """
    with asyncio.Runner() as runner:
        task = runner.get_loop().create_task(main)

        async def wait() -> T:
            return await task

        while True:
            try:
                return runner.run(wait())
            except SystemExit as error:
                codes = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
                if task.done() or asyncio.Handle._run.__code__ not in codes:  # or a signal's
                    raise


class Session:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._looped_at = time.monotonic()
        self._result: Future[None] = Future()
        self._result.set_running_or_notify_cancel()
        self._ended = asyncio.wrap_future(self._result)
        start_thread("worker", self._run)

    def stop(self, phase: Phase = Phase.STOPPING) -> None:
        """May be called from any thread."""
        if not self._result.done():
            self.worker.stop(phase)

    def is_stalled(self) -> bool:
        """Whether the dispatcher or the event loop has stood still, while `wait` is awaited."""
        timeout = max((handler.timeout for handler in self.worker.context.handlers), default=0)
        moved_at = min(self._looped_at, self.worker.stepped_at)
        return not self._ended.done() and time.monotonic() > moved_at + STALL_LIMIT + timeout

    async def wait(self) -> None:
        """Until the worker ends, or is stopping with only hung calls left.

        Those keep their threads and their leases, and are settled if they ever return.
        """
        while not self._ended.done():
            self._looped_at = time.monotonic()
            await asyncio.wait([self._ended], timeout=0.25 if self.worker.is_stopping else 1)
            hung = self.worker.hung_calls() if self.worker.is_stopping else []
            if hung and len(hung) == len(self.worker.calls()):
                return
        self._ended.result()

    def _run(self) -> None:
        try:
            self.worker.run()
            self._result.set_result(None)
        except BaseException as error:
            if not self.worker.context.mode.draining:  # else its caller is waiting to hear
                log.exception("The worker has stopped.")
            self._result.set_exception(error)


@asynccontextmanager
async def lifespans(
    app: object, of_app: Lifespan | None, handlers: Iterable[AnyHandler]
) -> AsyncIterator[dict[str, Any]]:
    """Gives each handler's state. The app's is entered first, and one that is shared only once."""
    own = {handler.name: handler.lifespan or of_app for handler in handlers}
    states: dict[Lifespan | None, Any] = {}
    async with AsyncExitStack() as stack:
        for lifespan in filter(None, dict.fromkeys([of_app, *own.values()])):
            if not isinstance(manager := lifespan(app), AbstractAsyncContextManager):
                raise ConfigError(
                    "lifespan must give an async context manager. Decorate it with "
                    "@contextlib.asynccontextmanager."
                )
            states[lifespan] = await stack.enter_async_context(manager)
        yield {name: states.get(lifespan) for name, lifespan in own.items()}


@asynccontextmanager
async def working(
    context: WorkerContext,
    lifespan: AbstractAsyncContextManager[Mapping[str, Any]],
    on_open: Callable[[], None] | None = None,
) -> AsyncIterator[Session]:
    """A running worker. Leaving the block lets its calls finish, and then ends the lifespan."""
    context.loop = asyncio.get_running_loop()
    async with lifespan as context.states:
        context.variables = copy_context()
        worker = Worker(context)
        await asyncio.to_thread(worker.open)
        if on_open:
            on_open()
        session = Session(worker)
        try:
            yield session
        finally:
            session.stop()
            await session.wait()
