"""Requests in a test. No worker runs there, so each request runs the handlers until its reply."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from thresher.app import App
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler
from thresher.core.replies import Reply
from thresher.core.requests import Request
from thresher.stores.queue import replies
from thresher.stores.store import Store
from thresher.testing.hosting import Host, host_async, host_sync, refuse_blocking
from thresher.testing.stepper import TICK

TURN_TIMEOUT = 30.0  # real seconds

# Works until a time, or until the function says to stop. It returns any error.
Play = Callable[[Host, float, Callable[[], bool]], object]


@dataclass(eq=False)
class _Waiter:
    request: Request
    deadline: float  # on the virtual clock
    reply: Reply | None = None


@dataclass
class _Level:
    """The test itself, or the inside of a handler. Its callers take turns to run the handlers."""

    host: Host | None = None  # where that handler runs
    turn: threading.Lock = field(default_factory=threading.Lock)
    # Without these, coroutines that wait for their turn could take all of their loop's threads.
    loop_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = field(
        default_factory=WeakKeyDictionary
    )


class VirtualRequester:
    """Stands in for `Requester`."""

    def __init__(
        self, app: App, store: Store, handlers: Callable[[], Sequence[AnyHandler]], play: Play
    ) -> None:
        self._app, self._store, self._handlers, self._play = app, store, handlers, play
        self._clock = store.database.clock
        self._waiting: set[_Waiter] = set()
        self._top = _Level()
        self._level = ContextVar[_Level]("level")

    def wait(self, request: Request) -> Any:
        __tracebackhide__ = True
        if outer := self._level.get(self._top).host:
            refuse_blocking(outer)
        hosting = nullcontext(outer) if outer else host_sync(self._app, self._handlers())
        with hosting as host, self._published(request) as waiter:
            ended = self._work_for(waiter, host)
        return _result(waiter, ended)

    async def wait_async(self, request: Request) -> Any:
        __tracebackhide__ = True
        level, ended = self._level.get(self._top), None
        turn = level.loop_turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        with self._published(request) as waiter:
            await asyncio.sleep(0)  # so that requests that are gathered share a batch
            async with turn:
                if waiter.reply is None:
                    hosting = (
                        nullcontext(level.host)
                        if level.host
                        else host_async(self._app, self._handlers())
                    )
                    async with hosting as host:
                        ended = await asyncio.to_thread(self._work_for, waiter, host)
        return _result(waiter, ended)

    @contextmanager
    def turn(self, host: Host) -> Iterator[None]:
        """The right to run the handlers. What they request is a level further in."""
        level = self._level.get(self._top)
        if not level.turn.acquire(timeout=TURN_TIMEOUT):
            raise ConfigError(
                f"Another thread has been running the handlers for {TURN_TIMEOUT:g} s. If a "
                "handler started this thread and waits for it, call the thread's function through "
                "contextvars.copy_context().run, as asyncio.to_thread does."
            )
        token = self._level.set(_Level(host))
        try:
            yield
        finally:
            self._level.reset(token)
            level.turn.release()

    def collect(self) -> None:
        """Give each waiter whose time is not up the reply that has come for it."""
        now = self._clock.now() - 2 * TICK
        if waiting := [w for w in self._waiting.copy() if w.reply is None and now <= w.deadline]:
            with self._store.database.write() as tx:
                found = replies.collect(tx, [waiter.request for waiter in waiting])
                replies.discard(tx, [w.request for w in waiting if w.request.address in found])
            for waiter in waiting:
                waiter.reply = found.get(waiter.request.address)

    @contextmanager
    def _published(self, request: Request) -> Iterator[_Waiter]:
        self._store.publish([request.drafts])
        waiter = _Waiter(request, self._clock.now() + request.timeout)
        self._waiting.add(waiter)
        try:
            yield waiter
        finally:
            self._waiting.remove(waiter)

    def _work_for(self, waiter: _Waiter, host: Host) -> object:
        __tracebackhide__ = True
        return self._play(
            host, waiter.deadline, lambda: waiter.reply is not None or waiter not in self._waiting
        )


def _result(waiter: _Waiter, ended: object) -> Any:
    __tracebackhide__ = True
    if isinstance(ended, BaseException):
        raise ended
    if waiter.reply is None:
        raise waiter.request.timed_out(stored=True)
    return waiter.request.result(waiter.reply)
