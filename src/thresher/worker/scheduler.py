"""Which handler and which scope go next. It has no threads, so a simulation can step it."""

import math
from collections import Counter, deque

from thresher.core.policy import probing
from thresher.core.policy.state import Kind
from thresher.stores.claim import Claim, Claimant
from thresher.worker.call import Call
from thresher.worker.leads import Leads
from thresher.worker.setup import Report, Setup

# Leads that would wait longer than this for their handler's breaker are dropped, and found anew.
LONGEST_HOLD = 0.25


class Scheduler:
    def __init__(self, setup: Setup) -> None:
        self.running: dict[str, Call] = {}
        self.next_at = math.inf  # on the monotonic clock, when more will be due
        self._setup = setup
        self._store = setup.store
        self._clock = setup.store.database.clock
        self._queues = deque(Leads(setup, handler, self._due_at) for handler in setup.handlers)
        self.busy: Counter[str] = Counter()
        # After crashes, a call may need the process to run few others.
        self._awaits_room: tuple[Leads, int] | None = None
        self._most_calls: dict[str, int] = {}  # by lease

    def claim(self) -> Call | None:
        """Lease one call. If none is due, set `next_at`."""
        self.next_at = math.inf
        first, room = self._awaits_room or (None, math.inf)
        if len(self.running) >= min([room, *self._most_calls.values()]):
            return None
        self._awaits_room = None
        if first and (call := self._follow_leads(first)):
            return call
        free = [q for q in self._queues if self.busy[q.handler.name] < q.handler.concurrency]
        surveyed = self._survey([queue for queue in free if queue.are_stale()])
        for queue in free:
            call = self._follow_leads(queue)
            if not (call or self._awaits_room or queue.in_turn or queue.handler.name in surveyed):
                self._survey([queue])  # its leads have just run out
                call = self._follow_leads(queue)
            if call or self._awaits_room:
                self._queues.remove(queue)
                self._queues.append(queue)
                return call
        return None

    def relay(self, call: Call) -> Call | None:
        """If it is simple to, settle this call and lease its handler's next in one commit.

        If there is a next, it takes this one's place. Otherwise `finish` this one as usual.
        """
        queue = self._queue_of(call)
        if self._most_calls or self._awaits_room or not call.went_plainly:
            return None
        if queue.in_turn and queue.are_stale():
            self._survey([queue])
        if not (lane := queue.next_lane()):
            return None
        claim = call.commit_and_claim(lane[0], self._claimant(queue))
        if following := self._take(queue, lane, claim, 0):
            self.finish(call, call.commit())
        return following

    def finish(self, call: Call, report: Report | None) -> None:
        del self.running[call.lease.id]
        self.busy[call.handler.name] -= 1
        self._most_calls.pop(call.lease.id, None)
        if report:
            self._queue_of(call).settled(report)

    def _queue_of(self, call: Call) -> Leads:
        return next(queue for queue in self._queues if queue.handler is call.handler)

    def _claimant(self, queue: Leads) -> Claimant:
        setup = self._setup
        return Claimant(setup.id, setup.lease, setup.random, len(self.running), queue.trusted)

    def _follow_leads(self, queue: Leads) -> Call | None:
        policy = self._setup.policy(queue.handler)
        while lane := queue.next_lane():
            started = self._clock.monotonic()
            claim = self._store.claim(policy, lane[0], self._claimant(queue))
            call = self._take(queue, lane, claim, self._clock.monotonic() - started)
            if call or claim.most_calls or claim.again:
                return call
        if queue.held_until > self._clock.monotonic():
            self._due_at(queue.held_until)
        return None

    def _take(self, queue: Leads, lane: deque[str], claim: Claim, cost: float) -> Call | None:
        """Act on a claim for the lane's first scope."""
        scope, now = lane[0], self._clock.monotonic()
        for observer in self._setup.observers if claim.expired else ():
            observer.expired(queue.handler, scope, claim.expired)
        if claim.most_calls:
            self._awaits_room = queue, claim.most_calls
            return None
        if claim.held and lane is queue.in_turn:  # and so are the other scopes
            queue.held_until = now + claim.due_in
            if claim.due_in > LONGEST_HOLD:
                lane.clear()
            return None
        queue.followed(lane, claim.lease is not None, claim.again)
        if lease := claim.lease:
            call = self.running[lease.id] = Call(self._setup, queue.handler, lease)
            self.busy[queue.handler.name] += 1
            most_calls = probing.most_calls(lease.batch, self._setup.policy(queue.handler))
            if most_calls and lease.kind is not Kind.RECOVER:
                self._most_calls[lease.id] = most_calls
            return call
        if claim.again:  # but first let the caller look up, and other queues have a turn
            self._due_at(now)
        elif claim.ripe_in is not None:
            queue.resting[scope] = now + min(claim.ripe_in, max(0.05, 10 * cost))
            self._due_at(queue.resting[scope])
        else:  # another worker was quicker, or the scope's next call lies ahead
            self._due_at(now + claim.due_in)
        return None

    def _survey(self, queues: list[Leads]) -> set[str]:
        names = [queue.handler.name for queue in queues]
        states = self._store.queue_states(names) if queues else {}
        for queue in queues:
            queue.refresh(states[queue.handler.name])
        return set(names)

    def _due_at(self, moment: float) -> None:
        self.next_at = min(self.next_at, moment)
