"""Decides what a worker settles and leases, and when. It is all that schedules.

Each `step` collects the calls that have ended, makes one exchange for each handler that needs one,
and queues the new calls for their runners. It has no threads, so a test can step it by hand.

A step is due when:

- a call has ended and none waits for its slot, or a call has failed (`CallQueue` wakes us);
- `COMMIT_INTERVAL` has passed while calls wait, to commit those that have ended meanwhile;
- the last step has changed something, and a slot is still free;
- a scope's next call falls due (`DueScopes` says when), or something was published.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from itertools import chain, zip_longest

from thresher.core.handlers import AnyHandler
from thresher.core.keys import describe_scope
from thresher.core.policy.state import Lease
from thresher.core.settlement import HealthChange
from thresher.stores.protocol import Contended
from thresher.stores.queue import scan
from thresher.stores.queue.exchange import Exchange, exchange
from thresher.stores.queue.room import Claim, Claimant, Room
from thresher.stores.queue.settle import Settled
from thresher.worker.call import Call
from thresher.worker.call_queue import CallQueue
from thresher.worker.context import WorkerContext
from thresher.worker.crash_limits import CrashLimits
from thresher.worker.due import FEW_SCOPES, DueScopes
from thresher.worker.observer import Report
from thresher.worker.priorities import Priorities

log = logging.getLogger("thresher")

# While calls wait for a slot, those that have ended are committed this often.
COMMIT_INTERVAL = 0.07
MAX_ROUNDS = 32  # of claims in one exchange, which holds the queue's lock
CONTENDED_RETRY = 0.25


class _Lane:
    """All that the dispatcher keeps for one handler."""

    def __init__(self, calls: CallQueue, due: Priorities, context: WorkerContext) -> None:
        self.name = calls.handler.name
        self.calls = calls
        self.due = due
        self.policy = context.policy(calls.handler)
        self.ended: list[Call] = []
        # Calls whose follow-up may wait for another transaction, and when each is tried alone.
        self.contended: deque[tuple[float, Call]] = deque()
        self.collected_at = self.served_at = -math.inf
        self.claim_seconds = 0.0  # what its claims last took, without a scan among them

    @property
    def free_slots(self) -> int:
        """Below zero while calls wait for one."""
        return self.calls.handler.concurrency - len(self.calls.leased) + len(self.ended)


class Dispatcher:
    """`wake` is called from any thread when a step is due. `most_calls` caps the calls held."""

    def __init__(
        self,
        context: WorkerContext,
        wake: Callable[[], None] = lambda: None,
        most_calls: int | None = None,
        leases_ahead: bool = True,
    ) -> None:
        self.queues = {handler.name: CallQueue(handler, wake) for handler in context.handlers}
        self.next_at = math.inf  # on the monotonic clock, when the next step is due
        self._committing: set[str] = set()
        self._abandoned: set[str] = set()  # leases whose calls ran, and could not be settled
        self._context = context
        self._database = context.store.database
        self._clock = self._database.clock
        self._most_calls = most_calls
        self._leases_ahead = leases_ahead
        self._lanes = deque(
            _Lane(calls, Priorities(context, calls.handler, self._due_at), context)
            for calls in self.queues.values()
        )
        self._crash_limits = CrashLimits()
        self._held = 0  # calls that are leased and not settled, over all lanes

    @property
    def is_idle(self) -> bool:
        return not self._held

    @property
    def is_contended(self) -> bool:
        return any(lane.contended for lane in self._lanes)

    def calls(self) -> list[Call]:
        """All that are leased and not yet settled. It may be called from any thread."""
        return [call for calls in self.queues.values() for call in list(calls.leased)]

    def lease_ids(self) -> set[str]:
        """It may be called from any thread."""
        return self._committing | {call.lease.id for call in self.calls()} | self._abandoned

    def step(self, leasing: bool = True) -> list[Report]:
        """After a `StoreError` nothing is lost: the next step settles the same calls."""
        self._committing = set()
        self.next_at, reports, was_limited = math.inf, [], bool(self._crash_limits)
        lanes = [lane for lane in self._lanes if self._collect(lane)]
        scanned = self._scan(lanes) if leasing else []
        for lane in lanes:
            reports += self._settle_contended(lane)
            reports += self._serve(lane, leasing, lane in scanned)
        if was_limited and (reports or not self._crash_limits):  # any lane may have room now
            self._due_at(0)
        self._lanes.rotate(-1)
        return reports

    def close(self) -> None:
        """Start no call that was leased ahead. It may be called from any thread."""
        for calls in self.queues.values():
            calls.closed = True

    def abandon(self) -> None:
        """Forget the calls that have ended. Their leases will be lost."""
        for lane in self._lanes:
            ended, lane.ended = lane.ended + [call for _, call in lane.contended], []
            lane.contended.clear()
            self._forget(lane, ended)
            self._abandoned.update(call.lease.id for call in ended)

    def _collect(self, lane: _Lane) -> bool:
        """Says whether the lane should be served now."""
        lane.ended += lane.calls.collect()
        commit_at = lane.served_at + COMMIT_INTERVAL
        if lane.free_slots >= 0 or self._clock.monotonic() >= commit_at:
            return True
        self._due_at(commit_at)
        return False

    def _scan(self, lanes: list[_Lane]) -> list[_Lane]:
        stale = [lane for lane in lanes if lane.due.is_stale() and self._scans_first(lane)]
        names = [lane.name for lane in stale]
        states = scan.queue_states(self._database, names) if stale else {}
        for lane, name in zip(stale, names, strict=True):
            lane.due.refresh(states[name])
        return stale

    def _scans_first(self, lane: _Lane) -> bool:
        """A lane with nothing to lease settles first, because that may be what gives it more."""
        if lane.due.is_prioritized:  # or a call of a higher priority would wait for one more
            return lane.free_slots > 0 or bool(lane.ended)
        if lane.ended:
            return lane.due.has_any() and not lane.due.is_quick_to_scan()
        return self._room(lane).slots > 0

    def _serve(self, lane: _Lane, leasing: bool, scanned: bool) -> list[Report]:
        calls, ended = lane.calls, lane.ended
        lane.served_at = self._clock.monotonic()
        if ended and self._leases_ahead:
            calls.adapt(ended, lane.collected_at)
            lane.collected_at = lane.served_at
        reports = self._note_settled_alone(lane) if calls.handler.connection else []
        room, held = self._room(lane) if leasing else Room(0), len(calls.leased)
        if room.slots:
            self._crash_limits.had_room()
        if lane.ended or (lane.due.has_any() and (room.slots or (ended and room.ahead))):
            try:
                reports += self._exchange(lane, lane.ended, room)
                lane.ended = []
            except Contended:
                if not any(call.settlement.may_wait for call in lane.ended):
                    raise
                lane.contended += [(0, call) for call in lane.ended if call.settlement.may_wait]
                lane.ended = [call for call in lane.ended if not call.settlement.may_wait]
                self._due_at(0)
        if lane.free_slots < 0 or calls.may_end_unannounced():
            self._due_at(lane.served_at + COMMIT_INTERVAL)
        may_have_more = ended or len(calls.leased) > held or not scanned
        if leasing and may_have_more and self._room(lane).slots:
            self._due_at(0 if lane.due.has_any() or lane.due.is_stale() else math.inf)
        return reports

    def _note_settled_alone(self, lane: _Lane) -> list[Report]:
        """Take the calls that were settled in their handler's own transaction out of `ended`."""
        done = [call for call in lane.ended if call.change]
        lane.ended = [call for call in lane.ended if not call.change]
        if done and (change := done[-1].change):
            lane.due.settled([call.settlement for call in done], Settled([], change.queue))
            self._note_limits_freed(lane, done)
        return self._settled(lane, done, [call.change for call in done])

    def _settle_contended(self, lane: _Lane) -> list[Report]:
        reports: list[Report] = []
        if lane.contended and lane.contended[0][0] <= self._clock.monotonic():
            call = lane.contended[0][1]
            try:
                reports = self._exchange(lane, [call], Room(0))
            except Contended:
                lane.contended.append((self._clock.monotonic() + CONTENDED_RETRY, call))
            lane.contended.popleft()
        if lane.contended:
            self._due_at(lane.contended[0][0])
        return reports

    def _room(self, lane: _Lane) -> Room:
        """What the lane may lease, once its ended calls are settled."""
        handler, free = lane.calls.handler, lane.free_slots
        running = self._held - len(lane.ended)
        most = min(
            self._crash_limits.most_calls(lane.name, lane.ended), self._most_calls or math.inf
        )
        if most < math.inf:
            return Room(max(0, min(free, int(most) - running)), 0, running)
        if handler.limits:  # a call counts against them from its lease on, so it must start then
            return Room(max(0, free), 0, running)
        room = Room(max(0, free), max(0, lane.calls.ahead + min(0, free)), running)
        if room.ahead and handler.order_by and handler.size > 1:
            room.busy = {call.lease.scope for call in lane.calls.leased.difference(lane.ended)}
        return room

    def _exchange(self, lane: _Lane, ended: list[Call], room: Room) -> list[Report]:
        context, settlements = self._context, [call.settlement for call in ended]
        who = Claimant(context.id, context.lease, context.random)
        with exchange(self._database, lane.policy, who, settlements) as opened:
            leased_at = self._clock.monotonic()
            lane.due.settled(settlements, opened.settled)
            self._note_limits_freed(lane, ended)
            claims = self._claim(lane, opened, room)
            self._committing = {lease.id for claim in claims for lease in claim.leases}
        lane.served_at = self._clock.monotonic()
        reports = self._settled(lane, ended, opened.settled.changes)
        calls = [Call(context, lane.policy, lease, leased_at) for lease in _in_turn(claims)]
        for claim in claims:
            if claim.most_calls and claim.leases:
                [call] = [call for call in calls if call.lease is claim.leases[0]]
                self._crash_limits.add(call, claim.most_calls)
            for observer in context.observers if claim.expired else ():
                observer.expired(lane.calls.handler, claim.scope, claim.expired)
            for observer in context.observers if claim.outdated else ():
                observer.outdated(lane.calls.handler, claim.outdated)
        self._held += len(calls)
        lane.calls.add(calls)
        self._committing = set()
        return reports

    def _note_limits_freed(self, lane: _Lane, ended: list[Call]) -> None:
        if not (ended and (limits := set(lane.calls.handler.limits))):
            return
        scopes = {call.lease.scope for call in ended}
        for other in self._lanes:
            if not limits.isdisjoint(other.calls.handler.limits):
                other.due.ask_limits_again(scopes)
                self._due_at(0 if other is not lane else math.inf)

    def _claim(self, lane: _Lane, opened: Exchange, room: Room) -> list[Claim]:
        if opened.prioritized and not lane.due.is_prioritized:
            lane.due.is_prioritized = True
            self._due_at(0)  # to find out which goes first
            return []
        claims: list[Claim] = []
        for due, most in lane.due.turns(room):
            found = self._claim_level(lane, due, opened, room, most)
            lane.due.claimed(due, found)
            claims += found
            if room.is_used_up or any(claim.again for claim in found):
                break
        return claims

    def _claim_level(
        self, lane: _Lane, due: DueScopes, opened: Exchange, room: Room, most: int
    ) -> list[Claim]:
        """One round fills a healthy handler's room. Further ones are only for its free slots."""
        claims: list[Claim] = []
        began = self._clock.monotonic()
        scans = not room.is_used_up and due.has_any() and due.is_stale() and due.is_quick_to_scan()
        scanned = opened.first_scopes(due.level, FEW_SCOPES) if scans else None
        for _ in range(MAX_ROUNDS):
            calls = min(most, room.slots + room.ahead)
            if calls <= 0 or not (scopes := due.next(calls)):
                break
            started = self._clock.monotonic()
            found = opened.claim(due.level, scopes, room, due.calls_each(calls))
            due.claimed(found, self._clock.monotonic() - started)
            claims += found
            most -= sum([len(claim.leases) for claim in found])
            if found[-1].most_calls and not found[-1].leases:
                self._crash_limits.await_room(lane.name, found[-1].most_calls)
            if not room.slots or any(claim.again for claim in found):
                break
        seconds = self._clock.monotonic() - began
        if scanned:
            due.add_scanned(*scanned(), claims, max(0, seconds - lane.claim_seconds))
        elif claims:
            lane.claim_seconds = seconds
        return claims

    def _settled(
        self, lane: _Lane, ended: list[Call], changes: list[HealthChange | None]
    ) -> list[Report]:
        handler = lane.calls.handler
        reports = [
            Report(lane.policy, call.lease, call.settlement, change, call.items, call.seconds)
            for call, change in zip(ended, changes, strict=True)
            if change and not call.settlement.given_back
        ]
        if len(reports) < len(ended):
            _tell_lost(handler, [c for c, change in zip(ended, changes, strict=True) if not change])
        self._forget(lane, ended)
        for observer in self._context.observers if reports else ():
            try:
                observer.settled(reports)
            except Exception:
                log.exception("%s: a settled call could not be reported.", handler.name)
        return reports

    def _forget(self, lane: _Lane, ended: list[Call]) -> None:
        lane.calls.forget(ended)
        self._crash_limits.remove(ended)
        self._held -= len(ended)

    def _due_at(self, moment: float) -> None:
        self.next_at = min(self.next_at, moment)


def _in_turn(claims: list[Claim]) -> list[Lease]:
    """Those with a slot come first. Otherwise the scopes take turns."""
    if len(claims) == 1:
        return list(claims[0].leases)
    turns = chain.from_iterable(zip_longest(*[claim.leases for claim in claims]))
    return sorted(filter(None, turns), key=lambda lease: lease.start_by is not None)


def _tell_lost(handler: AnyHandler, calls: list[Call]) -> None:
    for scope in {call.lease.scope for call in calls if call.items is not None}:
        where = describe_scope(handler.name, scope)
        log.warning("%s: another worker took over a batch, so this result is void.", where)
