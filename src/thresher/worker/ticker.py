"""Publishes the ticks of an app's schedules.

Every worker has a ticker, and none leads. Each makes the message when a tick is due, with no
transaction open, and the store keeps that of the first to commit.
"""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

from thresher.core.errors import StoreError, error_text, printable
from thresher.core.messages import Draft
from thresher.core.schedules import Timer
from thresher.stores.queue import schedules
from thresher.worker import invoke
from thresher.worker.context import WorkerContext
from thresher.worker.threads import start_thread

FUNCTION_TIMEOUT = 30.0
# A thread cannot be interrupted. With this many left behind, a schedule waits for one to return.
MOST_HUNG = 3
MAX_BACKOFF = 60.0
STORE_RETRY = 0.5
# The store's clock may be set, or this machine suspended, so a long wait is checked against it.
LONGEST_WAIT = 10.0


def _on_new_thread(make: Callable[[], None]) -> None:
    start_thread("tick", make)


class _Attempt(NamedTuple):
    tick: float
    drafts: Future[list[Draft]]


@dataclass
class _State:
    look_at: float = -math.inf  # on the monotonic clock. During an attempt, it is its deadline.
    attempt: _Attempt | None = None
    failures: int = 0
    hung: list[Future[list[Draft]]] = field(default_factory=list)


class Ticker:
    """`run` takes a thread of its own. With a virtual clock, call `step` instead.

    `start` runs a message function. In a drain, each schedule is looked at once.
    """

    def __init__(
        self,
        context: WorkerContext,
        on_error: Callable[[Timer, BaseException], None],
        start: Callable[[Callable[[], None]], object] = _on_new_thread,
    ) -> None:
        self.finished = False
        self._context = context
        self._database = context.store.database
        self._clock = self._database.clock
        self._on_error = on_error
        self._start = start
        self._states = {timer: _State() for timer in context.timers}
        self._wake = threading.Event()
        self._stopping = False

    @property
    def next_at(self) -> float:
        """When the next step is due, on the monotonic clock."""
        return min((state.look_at for state in self._states.values()), default=math.inf)

    def open(self) -> None:
        """Begin the schedules that are new, and forget those that are long gone."""
        schedules.next_ticks(self._database, self._context.timers)
        schedules.forget_removed(self._database, self._context.timers)

    def run(self, wake_worker: Callable[[], None]) -> None:
        try:
            while not self._stopping and self.next_at < math.inf:
                self._wake.wait(max(0, self.next_at - self._clock.monotonic()))
                self._wake.clear()
                try:
                    if not self._stopping and self.step(LONGEST_WAIT):
                        wake_worker()
                except StoreError:  # the worker's own loop reports it
                    self._wake.wait(STORE_RETRY)
        finally:
            self.finished = True
            wake_worker()

    def stop(self) -> None:
        """A tick whose message is still being made stays due, for the next worker."""
        self._stopping = True
        self._wake.set()

    def step(self, longest_wait: float = math.inf) -> bool:
        """Start on the ticks that are due, and publish those that are ready. Says if any was."""
        now, states = self._clock.monotonic(), self._states
        if idle := [t for t, state in states.items() if not state.attempt and state.look_at <= now]:
            store_now, ticks = schedules.next_ticks(self._database, idle)
            now = self._clock.monotonic()
            for timer, due_at in ticks.items():
                if due_at <= store_now:
                    self._begin(timer, timer.schedule.latest_tick(due_at, store_now))
                else:
                    states[timer].failures = 0  # another worker may have published the tick
                    self._rest(timer, min(due_at - store_now, longest_wait), now)
        published = False
        for timer, state in states.items():
            if state.attempt and not self._stopping:
                published |= self._collect(timer, state.attempt)
        return published

    def _begin(self, timer: Timer, tick: float) -> None:
        state, now = self._states[timer], self._clock.monotonic()
        state.hung = [drafts for drafts in state.hung if not drafts.done()]
        if len(state.hung) >= MOST_HUNG:
            self._fail(
                timer, tick, TimeoutError(f"{MOST_HUNG} calls of its function have not returned")
            )
            return
        state.attempt, state.look_at = _Attempt(tick, Future()), now + FUNCTION_TIMEOUT
        make = partial(self._context.variables.copy().run, self._make, timer, state.attempt)
        if timer.function:
            self._start(make)
        else:
            make()

    def _make(self, timer: Timer, attempt: _Attempt) -> None:
        try:
            messages = timer.messages
            if timer.function:
                at = datetime.fromtimestamp(attempt.tick, timer.schedule.zone)
                made = self._context.wrap_callback(timer.function)(at)
                messages = [invoke.resolve(made, self._context.loop)]
            attempt.drafts.set_result(timer.drafts(self._context.router, messages))
        except BaseException as error:
            attempt.drafts.set_exception(error)
        self._wake.set()

    def _collect(self, timer: Timer, attempt: _Attempt) -> bool:
        state = self._states[timer]
        if not attempt.drafts.done():
            if self._clock.monotonic() >= state.look_at:
                state.hung.append(attempt.drafts)
                late = f"its function has not returned within {FUNCTION_TIMEOUT:g} s"
                self._fail(timer, attempt.tick, TimeoutError(late))
            return False
        if (error := attempt.drafts.exception()) is not None:
            self._fail(timer, attempt.tick, error)
            return False
        # If the store fails here, the next step starts over, from what the store then says is due.
        state.attempt, state.look_at, state.failures = None, -math.inf, 0
        schedules.publish_tick(self._database, timer, attempt.tick, attempt.drafts.result())
        self._rest(timer, 0, self._clock.monotonic())
        return True

    def _fail(self, timer: Timer, tick: float, error: BaseException) -> None:
        """The tick stays due."""
        state = self._states[timer]
        text = type(error).__name__ + f": {error_text(error)}" * (self._context.hook is None)
        with suppress(StoreError):
            schedules.note_failure(self._database, timer, tick, printable(text.removesuffix(": ")))
        self._rest(timer, min(2.0 ** min(state.failures, 10), MAX_BACKOFF), self._clock.monotonic())
        state.attempt, state.failures = None, state.failures + 1
        self._on_error(timer, error)

    def _rest(self, timer: Timer, seconds: float, now: float) -> None:
        self._states[timer].look_at = math.inf if self._context.mode.draining else now + seconds
