"""One handler's calls in this worker, from their lease until they are settled.

    dispatcher --add--> waiting --take--> running --finish--> ended --collect--> dispatcher

Quick calls are leased ahead of a free slot, so that many share one exchange with the store. Those
go back unstarted if they wait too long, or if any call fails, which may call for a slower pace.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from thresher.core.handlers import AnyHandler
from thresher.core.policy.state import Signal
from thresher.stores.queue.room import MAX_ROWS
from thresher.worker.call import Call

WORK_AHEAD = 0.05  # seconds
MAX_AHEAD = 2_000  # calls
# A call that settles in its own transaction rewrites the list of all that were leased with it.
MAX_AHEAD_IN_TRANSACTIONS = 20
GROWTH = 4


class CallQueue:
    """`take` and `finish` are for any thread. The rest is the dispatcher's."""

    def __init__(self, handler: AnyHandler, wake_dispatcher: Callable[[], None]) -> None:
        self.handler = handler
        self.leased: set[Call] = set()  # all that are not settled
        self.waiting: deque[Call] = deque()
        self.ahead = 0  # how many calls to hold beyond `concurrency`
        self.wake_runner: Callable[[], None] = lambda: None
        self.closed = False  # the worker is stopping
        self._ended: deque[Call] = deque()
        self._giving_back = False
        self._wake_dispatcher = wake_dispatcher

    def add(self, calls: Sequence[Call]) -> None:
        self.leased.update(calls)
        self.waiting.extend(calls)
        if self.waiting:
            self.wake_runner()

    def take(self) -> Call | None:
        while True:
            try:
                call = self.waiting.popleft()
            except IndexError:
                return None
            if call.lease.start_by is None or not (
                self._giving_back or self.closed or call.is_stale()
            ):
                return call
            call.give_back()
            self.finish(call)

    def finish(self, call: Call) -> None:
        is_trouble = _is_trouble(call)  # first, because the dispatcher may settle it at once
        self._ended.append(call)
        if is_trouble:
            self._giving_back = True
        # No sooner: beside busy threads, the exchange would wait for the GIL with the queue locked.
        if self._giving_back or not self.waiting:
            self._wake_dispatcher()

    def may_end_unannounced(self) -> bool:
        """Whether a call may end, or has ended, without waking the dispatcher."""
        return bool(self.waiting or self._ended)

    def collect(self) -> list[Call]:
        """The calls that have ended since the last time."""
        with suppress(IndexError):
            if self.closed or self.waiting[0].is_stale():
                self._giving_back = True
        if self._giving_back:
            with_a_slot = list(iter(self.take, None))  # the others are given back on the way
            self.add(with_a_slot)
            self._giving_back = False
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def forget(self, calls: Sequence[Call]) -> None:
        self.leased.difference_update(calls)
        for call in calls:
            del call.settlement  # its error's traceback leads back here, with the handler's locals

    def adapt(self, ended: Sequence[Call], since: float) -> None:
        """Hold the calls that would run in `WORK_AHEAD`, going by those that ended since then."""
        if any(map(_is_trouble, ended)):
            self.ahead = 0
            return
        count, last, handler = len(ended), ended[-1], self.handler
        # Calls are limited either by the slots that they take, or by the processor.
        in_slots = sum([call.seconds for call in ended]) / handler.concurrency
        elapsed = last.started_at + last.seconds - max(since, ended[0].started_at)
        self.ahead = min(
            int(count * WORK_AHEAD / max(in_slots, elapsed, 1e-6)),
            GROWTH * max(count, self.ahead),
            count * MAX_ROWS // sum([len(call.lease.rows) for call in ended]),
            MAX_AHEAD_IN_TRANSACTIONS if handler.connection else MAX_AHEAD,
        )


def _is_trouble(call: Call) -> bool:
    verdict = call.settlement.verdict
    if verdict.errors and verdict.pause is None and not call.lease.batch.probing:
        return verdict.signal is Signal.FAILED  # an `Outcome` may name a few items in every call
    return verdict.error is not None or not verdict.counted or bool(verdict.batches)
