"""Where a test's coroutines run: an event loop, inside the app's lifespan."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any, NamedTuple

from thresher.app import App
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler
from thresher.testing import django
from thresher.worker.session import run_loop


class Host(NamedTuple):
    loop: asyncio.AbstractEventLoop
    states: Mapping[str, Any]  # for each handler that runs here, what its lifespan yielded

    def only(self, handlers: Sequence[AnyHandler]) -> "Host":
        names = [handler.name for handler in handlers if handler.name in self.states]
        return Host(self.loop, {name: self.states[name] for name in names})


# Not a sandbox's own, because a fixture may keep `app.running()` open for many tests.
_running: list[tuple[App, Host]] = []


@asynccontextmanager
async def running(app: App, handlers: Sequence[AnyHandler]) -> AsyncIterator[App]:
    """Stands in for `app.running()`. It starts no worker, which would race with the test."""
    async with _lifespans(app, handlers) as host:
        _running.append((app, host))
        try:
            yield app
        finally:
            _running[:] = [entry for entry in _running if entry[1] is not host]


@asynccontextmanager
async def host_async(app: App, handlers: Sequence[AnyHandler]) -> AsyncIterator[Host]:
    """That of `app.running()` if it is open, else the caller's loop."""
    open_host = _open_host(app)
    with django.sharing(await django.open_transactions_async()):
        async with nullcontext(open_host) if open_host else _lifespans(app, handlers) as host:
            yield host


@contextmanager
def host_sync(app: App, handlers: Sequence[AnyHandler]) -> Iterator[Host]:
    """That of `app.running()` if it is open, else a loop on a thread of its own."""
    with django.sharing(django.open_transactions()), _host_sync(app, handlers) as host:
        yield host


@contextmanager
def _host_sync(app: App, handlers: Sequence[AnyHandler]) -> Iterator[Host]:
    if open_host := _open_host(app):
        refuse_blocking(open_host)
        yield open_host
        return
    ready: Future[Any] = Future()
    done: Future[None] = Future()

    async def serve() -> None:
        async with _lifespans(app, handlers) as host:
            ready.set_result(host)
            await asyncio.wrap_future(done)

    with ThreadPoolExecutor(1, "thresher-test-loop") as thread:
        serving = thread.submit(run_loop, serve())
        try:
            wait([ready, serving], return_when=FIRST_COMPLETED)
            if ready.done():
                yield ready.result()
        finally:
            done.set_result(None)
            serving.result()


def refuse_blocking(host: Host) -> None:
    if host.loop is asyncio._get_running_loop():
        raise ConfigError(
            "This would block the loop that the handlers run on. Await drain_async, advance_async "
            "or request_async instead."
        )


def _open_host(app: App) -> Host | None:
    return next((host for owner, host in reversed(_running) if owner is app), None)


@asynccontextmanager
async def _lifespans(app: App, handlers: Sequence[AnyHandler]) -> AsyncIterator[Host]:
    async with app.runtime.lifespans(handlers) as states:
        yield Host(asyncio.get_running_loop(), states)
