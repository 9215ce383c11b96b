"""One handler's dealings with the store: it scans, and makes exchanges that settle and lease."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from operator import attrgetter

from thresher.core.bundles import BundleExists
from thresher.core.handlers import AnyHandler
from thresher.core.keys import describe_scope
from thresher.core.policy.state import WELL, Lease
from thresher.core.settlement import HealthChange, Settlement
from thresher.stores.protocol import Contended
from thresher.stores.queue.exchange import Exchange, exchange
from thresher.stores.queue.room import AskAgain, Claimant, Leased, Reason, Room, Wait
from thresher.stores.queue.rows import Reader
from thresher.stores.queue.scan import QueueState
from thresher.worker.call import Call
from thresher.worker.call_queue import CallQueue
from thresher.worker.context import WorkerContext
from thresher.worker.crash_limits import CrashLimits
from thresher.worker.observer import Report
from thresher.worker.scheduler import Scheduler

log = logging.getLogger("thresher")
_lease_id = attrgetter("id")

# While calls wait for a slot, those that have ended are committed this often.
COMMIT_INTERVAL = 0.07
MAX_ROUNDS = 32  # of claims in one exchange, which holds the queue's lock
CONTENDED_RETRY = 0.25


class Lane:
    """One thread at a time may use it. Times are on the monotonic clock.

    `on_settled` is told of its settlements before it claims, since they may concern other lanes.
    """

    def __init__(
        self,
        context: WorkerContext,
        calls: CallQueue,
        crash_limits: CrashLimits,
        on_settled: Callable[[AnyHandler, Sequence[Settlement]], None],
    ) -> None:
        self.calls, self.handler, self.name = calls, calls.handler, calls.handler.name
        self._policy = context.policy(self.handler)
        self.scheduler = Scheduler(context.store, self._policy)
        self.ended: list[Call] = []
        # Calls whose follow-up may wait for another transaction, and when each is tried alone.
        self.contended: deque[tuple[float, Call]] = deque()
        self.committing: set[str] = set()  # the ids of leases that are not yet calls
        self.served_at = -math.inf
        self.fed: set[str] = set()  # queues that it has published to, until the dispatcher has seen
        self._context = context
        self._clock = context.store.database.clock
        self._crash_limits = crash_limits
        self._on_settled = on_settled
        self._reader = Reader(self.handler)
        self._lost_race = False

    def due_at(self, leasing: bool) -> float:
        """When it next needs serving, unless a call ends or something is published."""
        at = self.contended[0][0] if self.contended else math.inf
        if self.ended and self._free_slots >= 0:
            return 0
        if self.ended or self.calls.may_end_unannounced():
            at = min(at, self.served_at + COMMIT_INTERVAL)
        return min(at, self.scheduler.due_at) if leasing and self._room().slots else at

    def wants_scan(self) -> bool:
        has_room = bool(self.ended or self._room().slots)
        return has_room and self.scheduler.wants_scan(is_settling=bool(self.ended))

    def serve(self, leasing: bool, state: QueueState | None, began: float) -> list[Report]:
        """Scan if a `state` is given, and make an exchange if there is anything to settle or lease.

        After a `StoreError` nothing is lost: the next time settles the same calls.
        """
        if state:
            self.scheduler.scan(state)
            self._lost_race &= self.scheduler.has_due
        reports = self._settle_contended()
        has_slots = leasing and bool(self._room().slots)
        # The other workers that this batch has turned away would always have the lock.
        self._lost_race |= has_slots and self._crash_limits.had_room(self.name)
        if self.ended or (has_slots and self.scheduler.has_due):
            reports += self._settle_and_lease(leasing)
            self.calls.note_exchange(self._clock.monotonic() - began)
        self.served_at = self._clock.monotonic()
        return reports

    def forget(self, calls: Sequence[Call]) -> None:
        self.calls.forget(calls)
        self._crash_limits.remove(calls)

    @property
    def _free_slots(self) -> int:
        """Below zero while calls wait for one."""
        return self.calls.slots - len(self.calls.leased) + len(self.ended)

    def _room(self) -> Room:
        """What it may lease, once its ended calls are settled."""
        handler, free = self.handler, self._free_slots
        if self.calls.closed:
            return Room(0)
        beside_crashes = self._crash_limits.room_for(self.name, self.ended)
        most = min(beside_crashes, self._context.calls_left)
        slots = int(max(0, min(free, most)))
        # A call counts against a limit from its lease on, so it must start then.
        if handler.limits or beside_crashes < math.inf:
            return Room(slots)
        room = Room(slots, int(max(0, min(self.calls.ahead + min(0, free), most - slots))))
        room.least_age = self.calls.least_age
        if room.ahead and handler.order_by and handler.size > 1:
            room.busy = {call.lease.scope for call in self.calls.leased.difference(self.ended)}
        return room

    def _settle_and_lease(self, leasing: bool) -> list[Report]:
        """With nothing to settle, it does not line up for the queue's lock: whoever has that will
        probably take the work. It does if the work is still there at its next look."""
        waits = bool(self.ended) or self._lost_race
        self.calls.adapt(self.ended)
        try:
            reports = self._exchange(settling := list(self.ended), leasing, waits)
        except BundleExists as error:
            for call in self.ended:
                if refused := [one for one in call.settlement.bundles if one.ref in error.refs]:
                    call.fail(BundleExists(refused))
            self.scheduler.expect_more()
            return []
        except Contended:
            if not waits:
                self._lost_race = True
                self.scheduler.lost_race()
            elif not any(call.settlement.may_wait for call in self.ended):
                raise
            self.contended += [(0, call) for call in self.ended if call.settlement.may_wait]
            self.ended = [call for call in self.ended if not call.settlement.may_wait]
            return []
        del self.ended[: len(settling)]
        return reports

    def _settle_contended(self) -> list[Report]:
        reports: list[Report] = []
        if self.contended and self.contended[0][0] <= self._clock.monotonic():
            call = self.contended[0][1]
            try:
                reports = self._exchange([call], leasing=False, waits=True)
            except BundleExists as error:
                call.fail(error)
                self.ended.append(call)
            except Contended:
                self.contended.append((self._clock.monotonic() + CONTENDED_RETRY, call))
            self.contended.popleft()
        return reports

    def _exchange(self, ended: list[Call], leasing: bool, waits: bool) -> list[Report]:
        context, settlements = self._context, [call.settlement for call in ended]
        database, who = context.store.database, Claimant(context.id, context.lease, context.random)
        try:
            with exchange(database, self._policy, who, settlements, waits) as opened:
                leased_at = self._clock.monotonic()
                if ended:
                    self._on_settled(self.handler, settlements)
                    self.scheduler.settled(settlements, opened.settled)
                answers = self._claim(opened, ended) if leasing else []
                self.committing = set(map(_lease_id, opened.claims.leases))
            calls = [Call(context, self._policy, lease, leased_at) for lease in _in_turn(answers)]
            for answer in (answer for answer in answers if answer.most_calls):
                [call] = [call for call in calls if call.lease is answer.leases[0]]
                self._crash_limits.add(call, answer.most_calls or 1)
            self.calls.add(calls)
            context.calls_left += sum([s.given_back for s in settlements]) - len(calls)
        finally:
            self.committing = set()
        self._lost_race = False
        committed = [draft for s in settlements if s.committed for draft in s.follow_ups]
        self.fed.update([draft.queue for draft in opened.published + committed])
        return self._report(ended, opened)

    def _claim(self, opened: Exchange, settling: list[Call]) -> list[Leased]:
        """One round fills a healthy handler's room. Further ones are only for its free slots."""
        scheduler, leased = self.scheduler, list[Leased]()
        if scheduler.is_overtaken(opened.highest_priority):
            return []
        self.ended += self.calls.collect_passed()  # slots may have come free during the wait
        room = self._room()
        room.running = self._crash_limits.held() - len(settling)
        for _ in range(MAX_ROUNDS):
            if not (turn := scheduler.next_turn(room)):
                break
            answers = opened.claim(turn, room, self._reader)
            scheduler.answered(turn, answers)
            leased += [answer for answer in answers if isinstance(answer, Leased)]
            if isinstance(last := answers[-1], Wait) and last.reason is Reason.CROWDED:
                self._crash_limits.await_room(self.name, last.most_calls)
            is_done = not (room.slots or scheduler.has_due_above(turn.priority))
            if is_done or any(isinstance(answer, AskAgain) for answer in answers):
                break
        self.calls.is_behind = scheduler.has_due
        return leased

    def _report(self, ended: list[Call], opened: Exchange) -> list[Report]:
        policy, changes = self._policy, opened.settled.changes
        unchanged = HealthChange(opened.now, WELL, WELL, WELL, WELL)
        reports = [
            Report(
                policy, call.lease, call.settlement, change or unchanged, call.size, call.seconds
            )
            for call, change in zip(ended, changes, strict=True)
            # A call that has committed by itself counts, even if its lease has since been lost.
            if (change or call.settlement.committed) and not call.settlement.given_back
        ]
        if len(reports) < len(ended):
            lost = (call for call, change in zip(ended, changes, strict=True) if not change)
            for scope in {c.lease.scope for c in lost if c.size and not c.settlement.committed}:
                where = describe_scope(self.name, scope)
                log.warning("%s: another worker took over a batch, so this result is void.", where)
        self.forget(ended)
        for observer in self._context.observers:
            try:
                if reports:
                    observer.settled(reports)
                for scope, count in (+opened.claims.expired).items():
                    observer.expired(self.handler, scope, count)
                if opened.claims.outdated:
                    observer.outdated(self.handler, opened.claims.outdated)
            except Exception:
                log.exception("%s: a settled call could not be reported.", self.name)
        return reports


def _in_turn(answers: list[Leased]) -> Sequence[Lease]:
    """Those with a slot come first. Otherwise the scopes take turns."""
    if len(answers) == 1:
        return answers[0].leases
    turns = chain.from_iterable(zip_longest(*[answer.leases for answer in answers]))
    return sorted(filter(None, turns), key=lambda lease: lease.start_by is not None)
