"""Decides which of a worker's handlers deal with the store now. Each has a `Lane` that does so.

Each `step` collects the calls that have ended, and serves the lanes that are due. That is when:

- a call has ended and none waits for its slot, or a call has failed (`CallQueue` wakes us);
- `COMMIT_INTERVAL` has passed while calls wait, to commit those that have ended meanwhile;
- a lane has a free slot, and its `Scheduler` expects a call to be due or something was published.

Unless it is given a way to `start` them, it has no threads, so a test can step it by hand.

One queue does not hold up another, except that queues are served in turn on SQLite, by a drain
that has no call running, and while a call must run alone after crashes.
"""

import math
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import partial

from thresher.core.handlers import AnyHandler
from thresher.core.settlement import Settlement
from thresher.stores.queue import scan
from thresher.worker.call import Call
from thresher.worker.call_queue import CallQueue
from thresher.worker.context import WorkerContext
from thresher.worker.crash_limits import CrashLimits
from thresher.worker.lane import Lane
from thresher.worker.observer import Report
from thresher.worker.thread_shares import ThreadShares

# Lanes that are served at once, each on a thread with a connection. One that has taken longer than
# SLOW probably waits for its queue's lock, and leaves its place to another.
AT_ONCE, MOST_AT_ONCE, SLOW = 4, 12, 0.25


class Dispatcher:
    """`wake` is called from any thread when a step is due. `most_calls` caps the calls held."""

    def __init__(
        self,
        context: WorkerContext,
        wake: Callable[[], None] = lambda: None,
        most_calls: int | None = None,
        leases_ahead: bool = True,
        start: Callable[[Callable[[], None]], object] | None = None,
    ) -> None:
        self.queues = {h.name: CallQueue(h, wake, leases_ahead) for h in context.handlers}
        self.next_at = math.inf  # on the monotonic clock, when the next step is due
        self.fed: set[str] = set()  # the queues that the last step has published to
        self._database = context.store.database
        self._clock = self._database.clock
        self._wake, self._is_draining = wake, context.mode.draining
        self._start = start if len(self.queues) > 1 and not self._database.one_writer else None
        self._crash_limits = CrashLimits(self.queues.values(), most_calls)
        names = list(self.queues)
        if context.calls_left < math.inf:  # the lane that is served first may use them all
            context.random.shuffle(names)
        self._lanes = {
            name: Lane(context, self.queues[name], self._crash_limits, self._tell_lanes)
            for name in names
        }
        self.threads = ThreadShares(context.threads, self.queues.values())
        self._away: dict[Lane, float] = {}  # those on threads of their own, and since when
        self._back: deque[tuple[Lane, list[Report] | BaseException]] = deque()
        self._due_since: dict[Lane, float] = {}  # those that wait for a thread
        self._abandoned: set[str] = set()  # leases whose calls ran, and could not be settled

    @property
    def is_idle(self) -> bool:
        return not (self._away or self.has_calls)

    @property
    def has_calls(self) -> bool:
        return any(calls.leased for calls in self.queues.values())

    @property
    def has_started_all(self) -> bool:
        return not (self._away or any(calls.waiting for calls in self.queues.values()))

    @property
    def is_contended(self) -> bool:
        return any(lane.contended for lane in self._lanes.values())

    def longest_away(self) -> float:
        """For how long a lane has been with the store. It may be called from any thread."""
        now = self._clock.monotonic()
        return now - min(list(self._away.values()), default=now)

    def calls(self) -> list[Call]:
        """All that are leased and not yet settled. It may be called from any thread."""
        return [call for calls in self.queues.values() for call in list(calls.leased)]

    def lease_ids(self) -> set[str]:
        """All that the worker knows it has. It may be called from any thread."""
        committing = [lane.committing for lane in self._lanes.values()]  # before they become calls
        return self._abandoned.union(*committing, [call.lease.id for call in self.calls()])

    def step(self, leasing: bool = True, polls: bool = True) -> list[Report]:
        """With `polls`, it looks for messages that were published elsewhere."""
        self.next_at, reports, now = 0, self._take_back(), self._clock.monotonic()
        # A call that must run beside few others is leased with no other lane at work. And a drain
        # ends on a step that has looked at every queue.
        in_order = self._crash_limits or (self._is_draining and self.is_idle)
        on_threads = bool(self._start and not in_order)
        leasing = leasing and (on_threads or not self._away)
        due = []
        for lane in self._lanes.values():
            if polls:
                lane.scheduler.expect_more()
            if lane not in self._away:
                lane.ended += lane.calls.collect()
                if lane.due_at(leasing) <= now:
                    due.append(lane)
        self._due_since = {lane: self._due_since.get(lane, now) for lane in due}
        due.sort(key=lambda lane: lane.served_at)
        names = [lane.name for lane in due if leasing and lane.wants_scan()]
        states = scan.queue_states(self._database, names) if names else {}
        self._crash_limits.is_exact = not (on_threads or self._away)
        quiet = {
            name
            for name, state in states.items()
            if not (state.priorities or state.has_due_rows or self.queues[name].leased)
        }
        if self.threads.are_short:
            serving = [lane.calls for lane in due if lane.name not in quiet]
            self.threads.share_out(serving, {lane.calls for lane in self._away})
        for lane in due:
            state = states.get(lane.name)
            if self._start and on_threads and lane.name not in quiet:
                if self._has_place():
                    self._away[lane], since = self._clock.monotonic(), self._due_since.pop(lane)
                    self._start(partial(self._serve_away, lane, leasing, state, since))
            else:
                del self._due_since[lane]
                reports += lane.serve(leasing, state, self._clock.monotonic())
        self.fed = set()
        for lane in self._lanes.values():
            if lane.fed and lane not in self._away:
                self.fed |= lane.fed
                lane.fed.clear()
        for queue in self.fed & self._lanes.keys():
            self._lanes[queue].scheduler.expect_more()
        home = [x for x in self._lanes.values() if x not in self._away and x not in self._due_since]
        self.next_at = min([lane.due_at(leasing) for lane in home], default=math.inf)
        if self._due_since:
            self.next_at = min(self.next_at, self._clock.monotonic() + SLOW)
        return reports

    def close(self, but: Container[str] = ()) -> None:
        """Lease no call, and start none that was leased ahead. It may be called from any thread."""
        for name, calls in self.queues.items():
            calls.closed = name not in but

    def abandon(self) -> None:
        """Forget the calls that have ended. Their leases will be lost."""
        for lane in self._lanes.values() - self._away.keys():
            ended, lane.ended = lane.ended + [call for _, call in lane.contended], []
            lane.contended.clear()
            self._abandoned = self._abandoned.union(call.lease.id for call in ended)
            lane.forget(ended)

    def _has_place(self) -> bool:
        recent = self._clock.monotonic() - SLOW
        quick = sum([since > recent for since in self._away.values()])
        return quick < AT_ONCE and len(self._away) < MOST_AT_ONCE

    def _serve_away(
        self, lane: Lane, leasing: bool, state: scan.QueueState | None, since: float
    ) -> None:
        try:
            self._back.append((lane, lane.serve(leasing, state, since)))
        except BaseException as error:
            self._back.append((lane, error))
        self._wake()

    def _take_back(self) -> list[Report]:
        """The reports of the lanes whose threads have ended. It raises what any of them did."""
        reports, errors = [], []
        while self._back:
            lane, result = self._back.popleft()
            del self._away[lane]
            if isinstance(result, BaseException):
                errors.append(result)
            else:
                reports += result
        if errors:
            raise errors[0]
        return reports

    def _tell_lanes(self, handler: AnyHandler, settlements: Sequence[Settlement]) -> None:
        """Of calls that have left a limit that they share."""
        if limits := set(handler.limits):
            scopes = {s.lease.scope for s in settlements}
            for lane in self._lanes.values():
                if not limits.isdisjoint(lane.handler.limits):
                    lane.scheduler.ask_limits_again(scopes)
