"""One handler's calls in this worker, from their lease until they are settled.

    dispatcher --add--> waiting --take--> running --finish--> ended --collect--> dispatcher

Calls are leased ahead of a free slot, so that many share one exchange with the store, and no slot
waits for one. Those go back unstarted if they wait too long, or if any call fails, which may call
for a slower pace.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from thresher.core.handlers import AnyHandler
from thresher.core.policy.state import Signal
from thresher.stores.queue.room import MAX_ROWS, START_WITHIN
from thresher.worker.call import Call

WORK_AHEAD = 0.05  # seconds
MAX_AHEAD = 2_000  # calls
GROWTH = 4


class CallQueue:
    """`take` and `finish` are for any thread. The rest is for its lane."""

    def __init__(
        self, handler: AnyHandler, wake_dispatcher: Callable[[], None], leases_ahead: bool
    ) -> None:
        self.handler = handler
        self.leased: set[Call] = set()  # all that are not settled
        self.waiting: deque[Call] = deque()
        self.slots = handler.concurrency  # or fewer, while the process is short of threads
        self.threads = 0  # that are running its calls
        self.ahead = 0  # how many calls to hold beyond its slots
        self.least_age = 0.0  # of a message that is worth holding so
        self.is_behind = False  # the last exchange left calls that were due
        self.wake_runner: Callable[[], None] = lambda: None
        self.closed = (
            False  # the worker is stopping, so it leases none, and starts none that is ahead
        )
        self._ended: deque[Call] = deque()
        self._giving_back = False
        self._wake_dispatcher = wake_dispatcher
        self._most_ahead = MAX_AHEAD if leases_ahead else 0
        self._exchange_seconds = 0.0
        self._counted_until = -math.inf

    def add(self, calls: Sequence[Call]) -> None:
        self.leased.update(calls)
        self.waiting.extend(calls)
        if self.waiting:
            self.wake_runner()

    def resize(self, slots: int) -> None:
        has_grown, self.slots = slots > self.slots, slots
        if has_grown and self.waiting:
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
        call.drop_items()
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

    def collect_passed(self) -> list[Call]:
        """As `collect`, unless a call has failed: nothing is to be leased in its place."""
        return [] if self._giving_back else self.collect()

    def forget(self, calls: Sequence[Call]) -> None:
        self.leased.difference_update(calls)
        for call in calls:
            del call.settlement  # its error's traceback leads back here, with the handler's locals

    def note_exchange(self, seconds: float) -> None:
        """How long one took, with the wait for the queue's lock."""
        self._exchange_seconds = max(seconds, 0.8 * self._exchange_seconds)

    def adapt(self, ended: Sequence[Call]) -> None:
        """Hold the calls that would run in `WORK_AHEAD`, going by these. Behind a backlog, also
        hold enough to outlast the next exchange. With none, another worker would be quicker."""
        if not ended or any(map(_is_trouble, ended)):
            self.ahead = 0 if ended else self.ahead
            return
        count, first, last = len(ended), ended[0], ended[-1]
        since, self._counted_until = self._counted_until, last.started_at + last.seconds
        # Calls are limited either by the slots that they take, or by the processor.
        in_slots = sum([call.seconds for call in ended]) / self.slots
        # A new message could wait here for a whole call, while another worker has a slot for it.
        self.least_age = min(in_slots * self.slots / count, WORK_AHEAD)
        rate = count / max(in_slots, self._counted_until - max(since, first.started_at), 1e-6)
        cover = min(3 * self._exchange_seconds, 0.7 * START_WITHIN) if self.is_behind else 0
        # One call is worth holding if a slot would otherwise be idle for a twentieth of its time.
        self.ahead = min(
            int(rate * WORK_AHEAD) + math.ceil(rate * cover - 3 / 20),
            GROWTH * max(count, self.ahead),
            count * MAX_ROWS // sum([len(call.lease.rows) for call in ended]),
            self._most_ahead,
        )


def _is_trouble(call: Call) -> bool:
    verdict = call.settlement.verdict
    if verdict.deferred:
        return False
    if verdict.errors and verdict.pause is None and not call.lease.batch.probing:
        return verdict.signal is Signal.FAILED  # an `Outcome` may name a few items in every call
    return verdict.error is not None or not verdict.counted or bool(verdict.batches)
