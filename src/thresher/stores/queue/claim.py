"""Leasing a line's next calls. `pacing.plan` says which kind, and `fresh` forms new batches."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace

from thresher.core.allowance import Charge
from thresher.core.forming import Builder, NewBatch, count_within_size, still_fits, weights
from thresher.core.handlers import AnyHandler
from thresher.core.messages import FRONT, Position, Row, Stub, position, repeated_call
from thresher.core.ordering import ordered_keys, without
from thresher.core.policy import pacing, probing, suspects
from thresher.core.policy.health import batch_size
from thresher.core.policy.state import Batch, Health, Kind, Lease, Loss, Policy, Scope
from thresher.stores.protocol import ExchangeTransaction
from thresher.stores.queue import batches, fresh, keys, leases, rows, states
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.limits import Meter
from thresher.stores.queue.room import (
    MAX_ROWS,
    START_WITHIN,
    Answer,
    AskAgain,
    Claimant,
    Leased,
    Reason,
    Room,
    Wait,
)

CANARY_RANGE = 100_000  # a random canary is drawn from this many of the newest rows


@dataclass
class Claims:
    """What the claims of one exchange share, and what they leave for it to store."""

    tx: ExchangeTransaction
    journal: Journal
    policy: Policy
    who: Claimant
    meter: Meter | None
    queue_health: Health
    ids: Iterator[str] = field(default_factory=batches.new_ids)
    leases: list[Lease] = field(default_factory=list)
    healths: dict[str, Health] = field(default_factory=dict)  # of the scopes where that changed
    expired: Counter[str] = field(default_factory=Counter)  # by scope
    outdated: int = 0  # messages that were settled for their version, with no call


def claim(shared: Claims, scope: Scope, head: fresh.Head, most: int, room: Room) -> Answer:
    """Lease up to `most` calls of a line."""
    now, queue, policy = shared.tx.now, shared.queue_health, shared.policy
    if ready := head.rows:
        full = _may_fill(policy.handler, ready)
        scope = replace(scope, oldest=ready[0].arrived_at(now), full=full)
    call = pacing.plan(scope, queue, policy, now)
    if call is None or call.at > now:
        at = call.at if call else math.inf
        is_shared = (queue.throttle or len(queue.run.scopes) > 1) and at == queue.next_try
        return Wait(Reason.BREAKER if is_shared else Reason.NOT_DUE, at - now)
    flows = call.kind is Kind.FRESH and pacing.flows_freely(scope, queue, policy, now)
    if not (flows or room.slots):
        return Wait(Reason.NO_SLOT)
    answer = _Claim(shared, scope, call.kind, head, room).make(most if flows else 1)
    if flows:
        return answer
    if isinstance(answer, Wait) and answer.reason is Reason.FILLING and scope.full:
        # Its rows coalesce to less than a batch after all, so a retry may have their turn.
        other = claim(shared, replace(scope, full=False), head._replace(rows=None), most, room)
        return answer if isinstance(other, Wait) and other.reason is Reason.NOT_DUE else other
    return (
        Leased(answer.leases, most_calls=answer.most_calls)
        if isinstance(answer, Leased)
        else answer
    )


def rows_to_read(handler: AnyHandler, calls: int, room: Room, beside_leases: bool) -> int:
    """Enough for so many batches, though other calls may have taken some of the keys."""
    calls = min(calls, max(1, MAX_ROWS // handler.size))
    if not handler.order_by:
        return calls * handler.size
    calls = min(calls, max(1, room.slots)) if handler.size > 1 else calls
    wanted = calls * handler.size
    return wanted + (wanted // 2 if calls > 1 or beside_leases else 0)


def _may_fill(handler: AnyHandler, ready: list[Row]) -> bool:
    size, most = handler.size, handler.max_weight
    return len(ready) >= size or bool(most and sum(row.weight or 0 for row in ready) >= most)


class _Claim:
    """One claim of a kind of call that is due."""

    def __init__(
        self, shared: Claims, scope: Scope, kind: Kind, head: fresh.Head, room: Room
    ) -> None:
        self._shared, self._scope, self._kind = shared, scope, kind
        self._head, self._room = head, room
        self._tx, self._policy, self._handler = shared.tx, shared.policy, shared.policy.handler
        self._line = rows.Line(self._handler, scope.priority, scope.name, self._policy.mode.role)
        self._size = self._handler.size
        if self._policy.bisects:
            self._size = batch_size(scope.health, self._size)
        meter = None if kind is Kind.RECOVER else shared.meter
        self._quota = meter.turn(scope.name, scope.priority) if meter else None

    def make(self, most: int) -> Answer:
        tx, line, room = self._tx, self._line, self._room
        most = min(most, room.slots + room.ahead)
        if self._handler.order_by and self._handler.size > 1:
            # An ordered batch is not leased behind another of its scope, which has its keys.
            most = min(most, max(room.slots, line.scope not in room.busy))
        if not most:
            return Wait(Reason.NO_SLOT)
        if self._quota and not (most := self._quota.calls_left(most)):
            return self._refusal()
        match self._kind:
            case Kind.FRESH:
                return self._fresh(most)
            case Kind.CANARY:
                return self._canary()
            case Kind.SUSPECT:
                return self._suspects()
            case Kind.OVERDUE:
                return self._resume_stored(batches.oldest_suspect(tx, line))
            case Kind.RESUME:
                return self._resume_stored(batches.next_waiting(tx, line))
            case Kind.RECOVER:
                return self._recover(leases.first_lost(tx, self._handler.name, line.scope))

    def _refusal(self) -> Wait:
        assert self._quota
        assert self._quota.refusal
        return self._quota.refusal

    # New batches

    def _fresh(self, most: int) -> Answer:
        tx, scope, head = self._tx, self._scope, self._head
        if head.rows is None:
            head = head._replace(limit=rows_to_read(self._handler, most, self._room, True))
        builder = fresh.build(tx, self._policy, self._line, head, self._size, most)
        self._do_chores(builder)
        if scope.eager:
            keys.promote_holders(tx, self._line, builder.blocked)
        new, ripe_at = fresh.ripe(builder, scope, self._policy, tx.now)
        if not new and builder.passed_over:
            return AskAgain()
        if not new:
            reason = Reason.FILLING if builder.open.rows or builder.closed else Reason.NOT_DUE
            return Wait(reason, ripe_at - tx.now, scope.newest)
        has_stored = scope.resume_at is not None or scope.suspect_at is not None
        more = has_stored or ripe_at < math.inf or not builder.exhausted
        while len(new) > self._room.slots and self._age(new[-1]) < self._room.least_age:
            new.pop()
            more = True
        if not new:
            return Wait(Reason.NO_SLOT)
        # Chores may have put rows back in line, before the first that was read.
        start = position(head.rows[0]) if head.rows and not builder.passed_over else FRONT
        return self._lease_new(new, builder, more, start)

    def _age(self, formed: NewBatch) -> float:
        return max(0, self._tx.now - formed.rows[0].arrived_at(self._tx.now))

    def _canary(self) -> Answer:
        tx, random, line = self._tx, self._shared.who.random, self._line
        # One that has just failed may go again, but a spare call is for the newest message.
        if self._scope.resume_at is not None and tx.now >= self._scope.health.next_try:
            last = batches.failed_last(tx, line, self._scope.health.failure_seq)
            if last and last.batch.canary:
                self._scope = replace(self._scope, newest=None)  # which is still untried
                return self._resume_stored(last)
        newest = pacing.wants_newest(self._scope)
        if newest and self._scope.oldest is not None:
            return self._canary_ready(0)
        ready = rows.count_ready(tx, line, CANARY_RANGE)
        waiting = batches.due_waiting(tx, line, 1 if newest else CANARY_RANGE)
        [picked] = random.choices([None, *waiting], [ready, *(batch.members for batch in waiting)])
        if picked is None:
            return self._canary_ready(random.randrange(ready))
        return self._resume_stored(batches.get(tx, picked.id), newest)

    def _canary_ready(self, skip: int) -> Answer:
        builder = fresh.build_canary(self._tx, self._line, skip)
        self._do_chores(builder)
        if not builder.closed:
            return AskAgain(None)
        if isinstance(answer := self._lease_new(builder.closed, builder), Leased):
            states.hold(self._tx, [row.seq for row in answer.leases[0].rows])
        return answer

    def _do_chores(self, builder: Builder) -> None:
        if builder.passed_over:
            fresh.do_chores(self._shared.journal, self._line, builder)
            self._shared.expired[self._line.scope] += len(builder.expired)
            self._shared.outdated += len(builder.outdated)

    def _lease_new(
        self, new: list[NewBatch], builder: Builder, more: bool = True, head: Position | None = None
    ) -> Answer:
        shared, handler, scope, now = self._shared, self._handler, self._scope, self._tx.now
        lease_id, start_by = next(shared.ids), min(now + START_WITHIN, builder.expires_at)
        charges: Sequence[Charge | None] = [None] * len(new)
        if self._quota:
            (new, charges), more = self._within_limits(new), True
        group, slots = [], self._room.slots
        for number, formed in enumerate(new):
            members, items = formed.rows, formed.items
            root = (members[0].last_call and repeated_call(members)) or next(shared.ids)
            batch = Batch(root, items, 0, len(items), scope.priority)
            if handler.coalesce_by:
                members, batch = fresh.take_gathered(shared.journal, self._line, formed, batch)
                shared.expired[scope.name] += len(formed.rows) - len(members)
            if self._kind is Kind.CANARY:
                batch = replace(batch, canary=True)
            # A call that settles in its own transaction must not wait there for another's row.
            lease_id = next(shared.ids) if handler.connection else lease_id
            lease = Lease(
                lease_id, handler.name, scope.name, self._kind,
                batch, members, ordered_keys(handler, members), now, scope.health,
                shared.queue_health, None if number < slots else start_by, charge=charges[number],
            )  # fmt: skip
            group.append(lease)
        return self._grant(Leased(group, more, head, builder.bytes)) if group else self._refusal()

    def _within_limits(self, new: list[NewBatch]) -> tuple[list[NewBatch], list[Charge]]:
        assert self._quota
        allowed: list[NewBatch] = []
        charges = []
        for formed in new:
            if not (charge := self._quota.take(weights(formed.items, formed.rows), may_cut=True)):
                break
            allowed.append(formed.first(int(charge.cost.items)))
            charges.append(charge)
            if allowed[-1] is not formed:
                break
        return allowed, charges

    # Stored batches

    def _suspects(self) -> Answer:
        """The suspect that is due first, and others that are due if it may share its call."""
        tx, policy, line = self._tx, self._policy, self._line
        [first] = batches.due_suspects(tx, line, 1)
        if self._size == 1 or not suspects.may_share(first.batch, first.woken, policy):
            return self._resume_stored(first)
        due = batches.due_suspects(tx, line, self._size)
        due = [s for s in due if suspects.may_share(s.batch, s.woken, policy)]
        root, health = next(self._shared.ids), self._scope.health
        batch = suspects.join([s.batch for s in due], root, health, policy, tx.now)
        if batch.suspect:
            return self._resume([due[0].id], batch)
        found = rows.by_seq(tx, batch.members)()
        order = {row.seq: position(row) for row in found}
        items = sorted(batch.items, key=lambda item: order[item[0]])
        batch = replace(batch, root=repeated_call(found) or root, items=items)
        return self._resume([stored.id for stored in due[: len(items)]], batch)

    def _resume_stored(self, stored: batches.Stored, newest: bool = False) -> Answer:
        return self._resume([stored.id], stored.batch, newest)

    def _resume(self, ids: list[str], batch: Batch, newest: bool = False) -> Answer:
        """Lease the batch's next call, in place of the stored batches with these ids."""
        tx, handler, seqs = self._tx, self._handler, batch.members
        most_calls = probing.most_calls(batch, self._policy)
        if most_calls is not None and self._room.running >= most_calls:
            return Wait(Reason.CROWDED, most_calls=most_calls)
        read_expired = rows.expired(tx, seqs)
        stored_keys = rows.keys(tx, seqs)() if handler.key_by else {}
        expired, order = read_expired(), stored_keys if handler.order_by else {}
        # Items that went back in line would lose their checkpoint. So if a deploy has left such a
        # batch too large, its calls take what fits, as a probe's do, which keeps each key's order.
        most = count_within_size(batch.items, handler) if batch.deferral else len(batch.items)
        if expired or not still_fits(batch.items[:most], stored_keys, handler):
            return self._form_anew(ids, batch, expired, stored_keys)
        split = probing.Split(batch, None, [])
        if self._kind is Kind.CANARY:
            split = probing.split_canary(batch, order, newest, self._shared.who.random)
        call = probing.next_call(split.canary, self._scope.health, self._policy, tx.now)
        [lease] = self._stored_calls([replace(call, count=min(call.count, most))], order)
        if self._quota:
            called = weights(lease.items, lease.rows)
            if len(called) > 1 and self._quota.is_too_large(called):
                if not batch.deferral:
                    return self._form_anew(ids, batch, [], stored_keys)
                called = called[: max(1, self._quota.most_items(called))]
                [lease] = self._stored_calls([replace(call, count=len(called))], order)
            lease.charge = self._quota.take(called, may_cut=False)
            if lease.charge is None:
                return self._refusal()
        batches.drop(tx, ids)
        states.requeue(tx, split.requeued)
        self._store(split.rest)
        return self._grant(Leased([lease], most_calls=most_calls))

    def _form_anew(
        self, ids: list[str], batch: Batch, expired: list[Stub], stored_keys: dict[int, str]
    ) -> Answer:
        """A stored batch cannot run as it is. It loses what has expired, or else is broken up."""
        batches.drop(self._tx, ids)
        fresh.discard(self._shared.journal, self._line, expired)
        self._shared.expired[self._line.scope] += len(expired)
        items = without(batch.items, [row.seq for row in expired])
        if not expired:
            # What fits stays a batch. Otherwise, while workers with different options run side by
            # side, one could form the batch and the other break it up, for ever.
            items = items[: self._handler.size]
            if items == batch.items or not still_fits(items, stored_keys, self._handler):
                items = []
            states.requeue(self._tx, list(chain.from_iterable(batch.items[len(items) :])))
        self._store(batch.only(items) if items else None)
        return AskAgain(None)

    def _store(self, batch: Batch | None) -> None:
        if batch:
            batches.add(self._tx, self._handler.name, [batches.New(self._line.scope, batch)])

    def _recover(self, lost: leases.Stored) -> Answer:
        """Take over all of a lost lease's calls, to judge them. None of them is made."""
        tx, seqs = self._tx, [seq for batch in lost.calls for seq in batch.members]
        leases.drop_lost(tx, self._handler.name, [lost])
        order = rows.keys(tx, seqs)() if self._handler.order_by else {}
        group = self._stored_calls(lost.calls, order, lost.fate or Loss.CRASHED)
        return self._grant(Leased(group)) if group else AskAgain(None)

    def _stored_calls(
        self, calls: list[Batch], order: dict[int, str], fate: Loss = Loss.CRASHED
    ) -> list[Lease]:
        tx, scope, lease_id, group = self._tx, self._scope, next(self._shared.ids), []
        called = [[seq for item in batch.items[: batch.count] for seq in item] for batch in calls]
        found = {row.seq: row for row in rows.by_seq(tx, chain.from_iterable(called))()}
        for batch, seqs in zip(calls, called, strict=True):
            members = sorted(map(found.__getitem__, seqs), key=position)
            lease = Lease(
                lease_id, self._handler.name, scope.name, self._kind, batch, members, order, tx.now,
                scope.health, self._shared.queue_health, None, fate=fate,
            )  # fmt: skip
            group.append(lease)
        return group

    def _grant(self, answer: Leased) -> Leased:
        shared, scope = self._shared, self._scope
        health, shared.queue_health = pacing.began(
            scope, shared.queue_health, self._kind, self._policy, self._tx.now, shared.who.random
        )
        if health != scope.health:
            shared.healths[scope.name] = health
        shared.leases += answer.leases
        return answer
