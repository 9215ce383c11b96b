"""Which handler and which scope go next. It has no threads, so a simulation can step it."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from thresher.core.handlers import AnyHandler
from thresher.core.policy import pacing
from thresher.core.policy.pacing import Scope
from thresher.core.policy.state import Kind
from thresher.stores.claim import Claim
from thresher.stores.store import SURVEY_PAGE, QueueState
from thresher.worker.call import Call
from thresher.worker.setup import Report, Setup

# A busy worker looks for new scopes this often, unless that takes over a twentieth of its time.
SURVEY_INTERVAL = 0.1


@dataclass
class _Queue:
    handler: AnyHandler
    leads: deque[str] = field(default_factory=deque)  # scopes that probably have a call due
    served: str = ""  # the scope that last had its turn
    paged: bool = False  # its scopes take more than one page
    more: bool = False  # other scopes are due too, and come after the leads
    surveyed_at: float = -math.inf
    survey_cost: float = 0
    resting: dict[str, float] = field(default_factory=dict)  # scopes not worth a look until then


class Scheduler:
    def __init__(self, setup: Setup) -> None:
        self.running: dict[str, Call] = {}
        self.next_at = math.inf  # on the monotonic clock, when more will be due
        self._setup = setup
        self._store = setup.store
        self._clock = setup.store.database.clock
        self._queues = deque(_Queue(handler) for handler in setup.handlers)
        self.busy: Counter[str] = Counter()
        self._awaits_solo: _Queue | None = None
        self._solo: Call | None = None

    def claim(self) -> Call | None:
        """Lease one call. If none is due, set `next_at`."""
        self.next_at = math.inf
        if self._solo or (self._awaits_solo and self.running):
            return None
        first, self._awaits_solo = self._awaits_solo, None
        if first and (call := self._follow_leads(first)):
            return call
        free = [q for q in self._queues if self.busy[q.handler.name] < q.handler.concurrency]
        surveyed = self._survey([queue for queue in free if self._is_survey_due(queue)])
        for queue in free:
            call = self._follow_leads(queue)
            if not call and not self._awaits_solo and queue.handler.name not in surveyed:
                self._survey([queue])  # its leads have just run out
                call = self._follow_leads(queue)
            if call or self._awaits_solo:
                self._queues.remove(queue)
                self._queues.append(queue)
                return call
        return None

    def relay(self, call: Call) -> Call | None:
        """If it is simple to, settle this call and lease its handler's next in one commit.

        If there is a next, it takes this one's place. Otherwise `finish` this one as usual.
        """
        queue = self._queue_of(call)
        if self._solo or self._awaits_solo or not call.went_plainly:
            return None
        if queue.leads and self._is_survey_due(queue):
            self._survey([queue])
        if not queue.leads:
            return None
        following = self._take(queue, call.commit_and_claim(queue.leads[0]), 0)
        if following:
            self.finish(call, None)
        return following

    def finish(self, call: Call, report: Report | None) -> None:
        del self.running[call.lease.id]
        self.busy[call.handler.name] -= 1
        if call is self._solo:
            self._solo = None
        if report and pacing.is_rationed(report.change.queue, call.handler):
            self._queue_of(call).leads.clear()

    def _queue_of(self, call: Call) -> _Queue:
        return next(queue for queue in self._queues if queue.handler is call.handler)

    def _follow_leads(self, queue: _Queue) -> Call | None:
        who = self._setup.claimant
        while queue.leads:
            started = self._clock.monotonic()
            claim = self._store.claim(queue.handler, queue.leads[0], who, alone=not self.running)
            call = self._take(queue, claim, self._clock.monotonic() - started)
            if call or claim.needs_solo or claim.again:
                return call
        return None

    def _take(self, queue: _Queue, claim: Claim, cost: float) -> Call | None:
        """Act on a claim for the queue's first lead."""
        scope, now = queue.leads[0], self._clock.monotonic()
        for observer in self._setup.observers if claim.expired else ():
            observer.expired(queue.handler, scope, claim.expired)
        if claim.needs_solo:
            self._awaits_solo = queue
            return None
        queue.served = queue.leads.popleft()
        if claim.again or (claim.lease and not queue.more):
            queue.leads.append(scope)
        if claim.lease:
            call = self.running[claim.lease.id] = Call(self._setup, queue.handler, claim.lease)
            self.busy[queue.handler.name] += 1
            if claim.lease.batch.solo and claim.lease.kind is not Kind.RECOVER:
                self._solo = call
            return call
        if claim.again:  # but first let the caller look up, and other queues have a turn
            self._due_at(now)
        elif claim.ripe_in is not None:
            queue.resting[scope] = now + min(claim.ripe_in, max(0.05, 10 * cost))
            self._due_at(queue.resting[scope])
        else:  # another worker was quicker, or the scope's next call lies ahead
            self._due_at(now + claim.due_in)
        return None

    def _is_survey_due(self, queue: _Queue) -> bool:
        age = self._clock.monotonic() - queue.surveyed_at
        return not queue.leads or age >= max(SURVEY_INTERVAL, 20 * queue.survey_cost)

    def _survey(self, queues: list[_Queue]) -> set[str]:
        names = {queue.handler.name for queue in queues}
        now = self._clock.monotonic()
        # However often it is woken, a worker spends at most a fifth of its time on surveys.
        rested = {q.handler.name: q.surveyed_at + 4 * q.survey_cost for q in queues}
        for queue in list(queues):
            if queue.survey_cost > 0.002 and rested[queue.handler.name] > now:
                self._due_at(rested[queue.handler.name])
                queues.remove(queue)
        states = self._store.queue_states([q.handler.name for q in queues]) if queues else {}
        for queue in queues:
            started = self._clock.monotonic()
            self._find_leads(queue, states[queue.handler.name], started)
            queue.surveyed_at = self._clock.monotonic()
            queue.survey_cost = queue.surveyed_at - started
        return names

    def _find_leads(self, queue: _Queue, state: QueueState, started: float) -> None:
        handler, mode = queue.handler, self._setup.mode
        if state.wake_at is not None and state.wake_at <= state.now:
            self._store.wake(handler)
            self._due_at(started)
        elif state.wake_at is not None and not mode.draining:
            self._due_at(started + (state.wake_at - state.now))
        queue.resting = {scope: until for scope, until in queue.resting.items() if until > started}
        rationed = pacing.is_rationed(state.health, handler)
        due: list[Scope] = []
        for scope in self._scopes(queue, state.now) if state.busy else ():
            move = pacing.plan(scope, state.health, handler, mode, state.now)
            if move is None:
                continue
            if move.at > state.now:
                self._due_at(started + (move.at - state.now))
            elif move.kind is Kind.FRESH and scope.name in queue.resting:
                self._due_at(queue.resting[scope.name])
            else:
                due.append(scope)
            if len(due) >= 2 * SURVEY_PAGE:
                if not rationed:
                    break
                due = sorted(due, key=pacing.scouting_order)[:SURVEY_PAGE]
        queue.more = len(due) >= 2 * SURVEY_PAGE
        if rationed:
            due.sort(key=pacing.scouting_order)
        else:
            due.sort(key=lambda scope: (scope.name <= queue.served, scope.name))
        queue.leads = deque(scope.name for scope in due)

    def _scopes(self, queue: _Queue, now: float) -> Iterator[Scope]:
        """Every scope once. If there are many, those whose turn is next come first."""
        start = _after(queue.served) if queue.paged else ""
        seen = 0
        for first, end in [(start, None), ("", start)] if start else [("", None)]:
            while True:
                page = self._store.survey(queue.handler, first, self._setup.mode, now)
                within = [scope for scope in page if end is None or scope.name < end]
                seen += len(within)
                queue.paged = seen >= SURVEY_PAGE
                yield from within
                if len(within) < SURVEY_PAGE:
                    break
                first = _after(within[-1].name)

    def _due_at(self, moment: float) -> None:
        self.next_at = min(self.next_at, moment)


def _after(scope: str) -> str:
    """Text that sorts after this scope, and before the next."""
    return scope + " "
