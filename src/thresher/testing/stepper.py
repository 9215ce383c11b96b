"""The worker's loop for a virtual clock: one call at a time, on the caller's thread."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from thresher.clock import VirtualClock
from thresher.core.handlers import AnyHandler
from thresher.worker.context import WorkerContext
from thresher.worker.dispatcher import Dispatcher
from thresher.worker.observer import Report
from thresher.worker.ticker import Ticker

TICK = 1e-6  # past the rounding of a timestamp, so that what was awaited is due
# Three days of pauses are thousands of calls that end alike. After this many looks that brought
# nothing new, a handler's next look is put off by a share of the time for which it has been stuck.
PATIENCE = 100
STRIDE = 0.05


class _Lane:
    """One handler. It has its own dispatcher, so that skipping its repeats delays no other."""

    def __init__(self, context: WorkerContext, handler: AnyHandler, now: float) -> None:
        self.dispatcher = Dispatcher(replace(context, handlers=[handler]), most_calls=1)
        self.calls = self.dispatcher.queues[handler.name]
        self.items: list[Any] = []  # of its latest call
        self.resting_until = 0.0
        self._seen: set[int] = set()
        self._idle_looks = 0
        self._news_at = now

    def note(self, report: Report, now: float) -> None:
        verdict = report.settlement.verdict
        members = hash(tuple(row.id for row in report.lease.rows))
        if members not in self._seen or verdict.handled or verdict.dead or verdict.discarded:
            self._seen.add(members)
            self._idle_looks, self._news_at = 0, now

    def rest_if_stuck(self, now: float, end: float) -> None:
        self._idle_looks += 1
        if self._idle_looks > PATIENCE:
            self.resting_until = min(end, now + STRIDE * (now - self._news_at))

    @property
    def due_at(self) -> float:
        return max(self.resting_until, self.dispatcher.next_at)


class Stepper:
    """`after_call` is given each report once it is settled, with its call's items, and `on_error`
    what a schedule's function raises, with a name for it. Either may raise to stop the run."""

    def __init__(
        self,
        context: WorkerContext,
        clock: VirtualClock,
        after_call: Callable[[Report, list[Any]], None],
        on_error: Callable[[BaseException, str], None],
    ) -> None:
        self._clock = clock
        self._after_call = after_call
        self._lanes = [_Lane(context, handler, clock.now()) for handler in context.handlers]
        self._ticker = Ticker(
            context,
            lambda timer, error: on_error(error, f"the schedule {timer.description}"),
            start=lambda make: make(),
        )

    def run(
        self, end: float = math.inf, exact: bool = True, done: Callable[[], bool] = lambda: False
    ) -> None:
        """Make each tick and call that comes due until `end`. The clock stops at the last."""
        __tracebackhide__ = True
        clock, lanes, ticker = self._clock, self._lanes, self._ticker
        while not done():
            ticker.step()
            awake = [lane for lane in lanes if lane.resting_until <= clock.now()]
            called = False
            for lane in awake:
                called |= self._call(lane)
            if called or done():
                continue
            now = clock.now()
            due = self._due_at()
            if due == math.inf or due > max(end, now) + TICK:
                return
            for lane in () if exact else awake:
                if lane.due_at == due > now:
                    lane.rest_if_stuck(now, end)
            clock.advance(max(0, self._due_at() - now) + TICK)

    def _due_at(self) -> float:
        return min([self._ticker.next_at, *(lane.due_at for lane in self._lanes)])

    def _call(self, lane: _Lane) -> bool:
        __tracebackhide__ = True
        self._step(lane, leasing=True)  # it may settle a call that the store had refused
        if (call := lane.calls.take()) is None:
            return bool(lane.dispatcher.fed)  # as when what has expired ends a bundle
        call.run()
        lane.items = list(call.items)
        lane.calls.finish(call)
        self._step(lane, leasing=False)
        return True

    def _step(self, lane: _Lane, leasing: bool) -> None:
        __tracebackhide__ = True
        for report in lane.dispatcher.step(leasing):
            lane.note(report, self._clock.now())
            self._after_call(report, lane.items)
