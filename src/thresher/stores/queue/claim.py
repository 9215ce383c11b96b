"""Leasing a scope's next calls. `pacing.plan` says which kind, and `fresh` forms new batches."""

import math
from collections.abc import Callable, Sequence
from itertools import chain

from msgspec.structs import replace

from thresher.core.allowance import Charge
from thresher.core.forming import Builder, NewBatch, still_fits, weights
from thresher.core.messages import Row, position, repeated_call
from thresher.core.ordering import ordered_keys, without
from thresher.core.policy import pacing, probing, suspects
from thresher.core.policy.health import batch_size
from thresher.core.policy.state import Batch, Fate, Health, Kind, Lease, Policy, Scope
from thresher.stores.protocol import ExchangeTransaction
from thresher.stores.queue import batches, fresh, healths, keys, leases, rows, states
from thresher.stores.queue.fresh import Head
from thresher.stores.queue.limits import Meter, Turn
from thresher.stores.queue.room import MAX_ROWS, START_WITHIN, Claim, Claimant, Room

CANARY_RANGE = 100_000  # a random canary is drawn from this many of the newest rows


class Claimer:
    """The claims of one exchange. They are written by `store`."""

    def __init__(
        self,
        tx: ExchangeTransaction,
        policy: Policy,
        who: Claimant,
        queue: Health,
        meter: Meter | None,
    ) -> None:
        self.queue_health = queue
        self._tx = tx
        self._policy = policy
        self._handler = policy.handler
        self._queue = policy.handler.name
        self._who = who
        self._meter = meter
        self._ids = batches.new_ids()
        self._unstored: list[Sequence[Lease]] = []
        self._healths: dict[str, Health] = {}
        self._without_bodies: list[Row] = []
        # Of the claim in hand:
        self._scope: Scope
        self._line: rows.Line
        self._head: Head
        self._room: Room
        self._kind: Kind
        self._turn: Turn | None
        self._result: Claim

    def rows_to_read(self, calls: int, room: Room, beside_leases: bool) -> int:
        """Enough for so many batches, though other calls may have taken some of the keys."""
        handler = self._handler
        calls = min(calls, max(1, MAX_ROWS // handler.size))
        if not handler.order_by:
            return calls * handler.size
        wanted = min(calls, max(1, room.slots) if handler.size > 1 else calls) * handler.size
        return wanted + (wanted // 2 if calls > 1 or beside_leases else 0)

    def claim(self, scope: Scope, head: Head, most: int, room: Room) -> Claim:
        """Lease up to `most` calls."""
        now, queue = self._tx.now, self.queue_health
        if head.rows:
            scope = replace(scope, oldest=head.rows[0].sort_time, full=self._may_fill(head.rows))
        call = pacing.plan(scope, queue, self._policy, now)
        if call is None or call.at > now:
            at = call.at if call else math.inf
            shared = queue.throttle or len(queue.run.scopes) > 1
            return Claim(scope.name, due_in=at - now, held=bool(shared) and at == queue.next_try)
        self._scope, self._head, self._room, self._kind = scope, head, room, call.kind
        self._line = rows.Line(self._handler, scope.priority, scope.name)
        result = self._result = Claim(scope.name)
        flows = call.kind is Kind.FRESH and pacing.flows_freely(scope, queue, self._policy, now)
        if not (flows or room.slots):
            return Claim(scope.name, needs_slot=True)
        most = self._most_at_once(most) if flows else 1
        self._turn = turn = None
        if self._meter and call.kind is not Kind.RECOVER:
            self._turn = turn = self._meter.turn(scope.name, scope.priority)
            most = turn.calls_left(most)
        if not most:
            result.more = result.is_new = flows
        elif flows:
            self._fresh(most)
        else:
            self._one_call()
            result.more, result.is_new = bool(result.leases), False
        result.refusal, result.newest = turn.refusal if turn else None, scope.newest
        if result.ripe_in and scope.full and not (flows or result.again):
            # Its rows coalesce to less than a batch after all, so a retry may have their turn.
            other = self.claim(replace(scope, full=False), head._replace(rows=None), most, room)
            return other if other.leases or other.refusal else result
        return result

    def store(self) -> int:
        """Write what has been claimed so far. Returns how many rows it leaves unmarked."""
        groups, self._unstored = self._unstored, []
        leases.add(self._tx, groups, self._who.id, self._who.lease)
        healths.save_scopes(self._tx, self._queue, self._healths)
        self._healths = {}
        new = (lease for group in groups if group[0].kind is Kind.FRESH for lease in group)
        return sum([len(lease.rows) for lease in new])

    def read_missing(self) -> Callable[[], None]:
        """Large bodies are not needed before the commit, so they share its round trip."""
        large = {row.seq: row for row in self._without_bodies}
        bodies = rows.bodies(self._tx, list(large)) if large else dict

        def fill_in() -> None:
            for seq, body in bodies().items():
                large[seq].body = body

        return fill_in

    def _one_call(self) -> None:
        match self._kind:
            case Kind.FRESH:
                self._fresh(1)
            case Kind.CANARY:
                self._canary()
            case Kind.SUSPECT:
                self._suspects()
            case Kind.OVERDUE:
                self._resume_stored(batches.oldest_suspect(self._tx, self._line))
            case Kind.RESUME:
                self._resume_stored(batches.next_waiting(self._tx, self._line))
            case Kind.RECOVER:
                self._recover(leases.first_lost(self._tx, self._queue, self._scope.name))

    def _may_fill(self, ready: list[Row]) -> bool:
        size, most = self._handler.size, self._handler.max_weight
        return len(ready) >= size or bool(most and sum(row.weight or 0 for row in ready) >= most)

    def _most_at_once(self, most: int) -> int:
        """An ordered batch is not leased behind another of its scope, which has its keys."""
        handler, room = self._handler, self._room
        if handler.order_by and handler.size > 1:
            return min(most, max(room.slots, self._scope.name not in room.busy))
        return min(most, room.slots + room.ahead)

    @property
    def _size(self) -> int:
        size = self._handler.size
        return batch_size(self._scope.health, size) if self._policy.bisects else size

    def _fresh(self, most: int) -> None:
        tx, scope, result, head = self._tx, self._scope, self._result, self._head
        if head.rows is None:
            head = head._replace(limit=self.rows_to_read(most, self._room, beside_leases=True))
        builder = fresh.build(tx, self._policy, self._line, head, self._size, most)
        fresh.do_chores(tx, self._line, builder, result)
        if scope.eager:
            keys.promote_holders(tx, self._line, builder.blocked)
        new = fresh.ripe(builder, scope, self._policy, tx.now, result)
        has_stored = scope.resume_at is not None or scope.suspect_at is not None
        result.more = not builder.exhausted or has_stored
        result.again = not new and bool(builder.passed_over)
        result.is_new = True
        self._lease_new(new, builder)

    def _canary(self) -> None:
        tx, random, line = self._tx, self._who.random, self._line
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

    def _canary_ready(self, skip: int) -> None:
        builder = fresh.build_canary(self._tx, self._line, skip)
        fresh.do_chores(self._tx, self._line, builder, self._result)
        self._result.again = not builder.closed
        self._lease_new(builder.closed, builder)
        states.hold(self._tx, [row.seq for lease in self._result.leases for row in lease.rows])

    def _lease_new(self, new: list[NewBatch], builder: Builder) -> None:
        charges: list[Charge | None] = [None] * len(new)
        if self._turn:
            new, charges = self._within_limits(new, self._turn)
        if not new:
            return
        handler, scope, now, new_ids = self._handler, self._scope, self._tx.now, self._ids
        lease_id, kind, queue = next(new_ids), self._kind, self.queue_health
        start_by, slots, group = min(now + START_WITHIN, builder.expires_at), self._room.slots, []
        for number, formed in enumerate(new):
            members, items = formed.rows, formed.items
            batch = Batch(
                repeated_call(members) or next(new_ids), items, 0, len(items), scope.priority
            )
            if handler.coalesce_by:
                members, batch = fresh.take_gathered(
                    self._tx, self._line, formed, batch, self._result
                )
            if kind is Kind.CANARY:
                batch = replace(batch, canary=True)
            lease = Lease(
                lease_id, self._queue, scope.name, kind, batch, members,
                ordered_keys(handler, members), now, scope.health, queue,
                None if number < slots else start_by, charge=charges[number],
            )  # fmt: skip
            group.append(lease)
        self._result.bytes = builder.bytes
        self._grant(group)

    def _within_limits(
        self, new: list[NewBatch], turn: Turn
    ) -> tuple[list[NewBatch], list[Charge | None]]:
        allowed: list[NewBatch] = []
        charges: list[Charge | None] = []
        for formed in new:
            if (charge := turn.take(weights(formed.items, formed.rows), may_cut=True)) is None:
                break
            allowed.append(formed.first(int(charge.cost.items)))
            charges.append(charge)
            if allowed[-1] is not formed:
                self._result.more = True
                break
        return allowed, charges

    def _suspects(self) -> None:
        """The suspect that is due first, and others that are due if it may share its call."""
        tx, policy, line = self._tx, self._policy, self._line
        [first] = batches.due_suspects(tx, line, 1)
        if self._size == 1 or not suspects.may_share(first.batch, first.woken, policy):
            return self._resume_stored(first)
        due = batches.due_suspects(tx, line, self._size)
        due = [s for s in due if suspects.may_share(s.batch, s.woken, policy)]
        batch = suspects.join(
            [s.batch for s in due], next(self._ids), self._scope.health, policy, tx.now
        )
        if batch.suspect:
            return self._resume([due[0].id], batch)
        found = rows.by_seq(tx, chain.from_iterable(batch.items))()
        order = {row.seq: position(row) for row in found}
        items = sorted(batch.items, key=lambda item: order[item[0]])
        batch = replace(batch, root=repeated_call(found) or batch.root, items=items)
        return self._resume([stored.id for stored in due[: len(items)]], batch)

    def _resume_stored(self, stored: batches.Stored, newest: bool = False) -> None:
        self._resume([stored.id], stored.batch, newest)

    def _resume(self, ids: list[str], batch: Batch, newest: bool = False) -> None:
        """Lease the batch's next call, in place of the stored batches with these ids."""
        tx, name, seqs = self._tx, self._scope.name, list(chain.from_iterable(batch.items))
        self._result.most_calls = most_calls = probing.most_calls(batch, self._policy)
        if most_calls is not None and self._room.running >= most_calls:
            return None
        read_expired = rows.expired(tx, seqs)
        stored_keys = rows.keys(tx, seqs)() if self._handler.key_by else {}
        expired, order = read_expired(), stored_keys if self._handler.order_by else {}
        if expired or not still_fits(batch.items, stored_keys, self._handler):
            return self._form_anew(ids, batch, expired, stored_keys)
        split = probing.Split(batch, None, [])
        if self._kind is Kind.CANARY:
            split = probing.split_canary(batch, order, newest, self._who.random)
        call = probing.next_call(split.canary, self._scope.health, self._policy, tx.now)
        [lease] = self._stored_calls([call], order)
        if self._turn:
            called = weights(lease.items, lease.rows)
            if len(called) > 1 and self._turn.is_too_large(called):
                return self._form_anew(ids, batch, [], stored_keys)
            lease.charge = self._turn.take(called, may_cut=False)
            if lease.charge is None:
                self._result.most_calls = None
                return None
        batches.drop(tx, ids)
        states.requeue(tx, split.requeued)
        batches.add(tx, self._queue, [batches.New(name, split.rest)] if split.rest else [])
        return self._grant([lease])

    def _form_anew(
        self, ids: list[str], batch: Batch, expired: list[rows.Expired], stored_keys: dict[int, str]
    ) -> None:
        """A stored batch cannot run as it is. It loses what has expired, or else is broken up."""
        batches.drop(self._tx, ids)
        self._result.again, self._result.most_calls = True, None
        fresh.discard(self._tx, self._line, expired, self._result)
        items = without(batch.items, [row.seq for row in expired])
        if not expired:
            # What fits stays a batch. Otherwise, while workers with different options run side by
            # side, one could form the batch and the other break it up, for ever.
            items = items[: self._handler.size]
            if items == batch.items or not still_fits(items, stored_keys, self._handler):
                items = []
            states.requeue(self._tx, list(chain.from_iterable(batch.items[len(items) :])))
        if items:
            rest = batch.only(items)
            batches.add(self._tx, self._queue, [batches.New(self._scope.name, rest)])

    def _recover(self, lost: leases.Stored) -> None:
        """Take over all of a lost lease's calls, to judge them. None of them is made."""
        tx, seqs = self._tx, [seq for batch in lost.calls for item in batch.items for seq in item]
        leases.drop(tx, [lost.id])
        states.hold(tx, seqs if lost.unmarked else [])
        order = rows.keys(tx, seqs)() if self._handler.order_by else {}
        # A call that format 1 leased has no count.
        calls = [
            batch
            if batch.count
            else probing.next_call(batch, self._scope.health, self._policy, tx.now)
            for batch in lost.calls
        ]
        group = self._stored_calls(calls, order, lost.fate or Fate.CRASHED)
        self._grant(group)

    def _stored_calls(
        self, calls: list[Batch], order: dict[int, str], fate: Fate = Fate.CRASHED
    ) -> list[Lease]:
        tx, scope, lease_id, group = self._tx, self._scope, next(self._ids), []
        called = [[seq for item in batch.items[: batch.count] for seq in item] for batch in calls]
        found = {row.seq: row for row in rows.by_seq(tx, chain.from_iterable(called))()}
        for batch, seqs in zip(calls, called, strict=True):
            members = sorted(map(found.__getitem__, seqs), key=position)
            lease = Lease(
                lease_id, self._queue, scope.name, self._kind, batch, members, order, tx.now,
                scope.health, self.queue_health, None, fate=fate,
            )  # fmt: skip
            group.append(lease)
        return group

    def _grant(self, group: list[Lease]) -> None:
        scope = self._scope
        health, self.queue_health = pacing.began(
            scope, self.queue_health, self._kind, self._policy, self._tx.now, self._who.random
        )
        if health != scope.health:
            self._healths[scope.name] = health
        self._without_bodies += [row for lease in group for row in lease.rows if row.body is None]
        self._unstored.append(group)
        self._result.leases = group
