"""Leasing a scope's next call. `pacing.plan` says which call; this finds its rows.

A new batch is loose: its lease lists its rows, and they stay in the ready index, unwritten. Most
are deleted from there. They are marked as held only if they get in the way of another claim.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from itertools import chain
from random import Random
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.forming import Former, still_fits
from thresher.core.handlers import AnyHandler
from thresher.core.messages import Row
from thresher.core.ordering import without
from thresher.core.policy import pacing, probing, suspects
from thresher.core.policy.health import batch_size
from thresher.core.policy.state import Batch, Fate, Health, Kind, Lease, Policy, Scope, Suspicion
from thresher.stores import parking, records
from thresher.stores.gather import Gatherer, position, rows_of
from thresher.stores.protocol import Record, Transaction

# One claim parks, wakes or expires about this many rows, so that it holds the lock briefly.
MAX_CHORES = 5_000
# A random canary is drawn from this many of the newest rows.
CANARY_RANGE = 100_000


class Claimant(NamedTuple):
    id: str
    lease: float
    random: Random
    running: int = 0  # its other calls
    trusted: Container[str] = ()  # the scopes whose calls it has lately seen pass


class Claim(Struct):
    lease: Lease | None = None
    again: bool = False  # there was work to do first; ask again
    most_calls: int | None = None  # ask again with fewer calls running than this
    due_in: float = math.inf  # seconds until the scope's next call
    held: bool = False  # it waits for its handler's breaker or throttle
    ripe_in: float | None = None  # many rows wait, but they coalesce to less than a batch
    expired: int = 0


def scope_parameters(policy: Policy, now: float, troubled: bool) -> dict[str, Any]:
    handler = policy.handler
    return {
        "queue": handler.name,
        "size": handler.size,
        "max_weight": handler.max_weight and float(handler.max_weight),
        "ripe_before": now + 1 if policy.mode.draining else now - handler.max_wait,
        "troubled": troubled,
    }


def wake_rows(tx: Transaction, handler: AnyHandler) -> bool:
    """Make due rows ready. Says whether that was all of them."""
    woken = tx.run("wake_rows", queue=handler.name, limit=MAX_CHORES)
    if handler.coalesce_by:  # a value that waited to retry gives way to newer ones
        keys = defaultdict(list)
        for scope, key in woken:
            keys[scope].append(key)
        for scope in keys:
            parking.unblock(tx, handler, scope, keys[scope])
    return len(woken) < MAX_CHORES


class Claimer:
    """One claim, in a transaction that holds the queue's lock."""

    def __init__(self, tx: Transaction, policy: Policy, scope: str, who: Claimant) -> None:
        self._tx = tx
        self._policy = policy
        self._handler = policy.handler
        self._who = who
        self._name = scope
        self._where = {"queue": policy.handler.name, "scope": scope}
        self._result = Claim()
        self._scope: Scope
        self._queue: Health
        self._kind: Kind
        self._has_loose = False

    def claim(self) -> Claim:
        tx = self._tx
        if not self._look():
            return Claim(again=True)
        call = pacing.plan(self._scope, self._queue, self._policy, tx.now)
        if call is None or call.at > tx.now:
            if not self._has_loose:
                at = call.at if call else math.inf
                shared = self._queue.throttle or len(self._queue.run.scopes) > 1
                return Claim(due_in=at - tx.now, held=bool(shared) and at == self._queue.next_try)
        else:
            self._kind = call.kind
            if self._has_loose and call.kind is Kind.FRESH and self._fresh_beside():
                return self._result
        if self._has_loose:
            self._tighten()
            return self.claim()
        match self._kind:
            case Kind.FRESH:
                self._fresh()
            case Kind.CANARY:
                self._canary()
            case Kind.SUSPECT:
                self._suspects()
            case Kind.OVERDUE:
                self._resume_stored(tx.run("oldest_suspect", **self._where)[0])
            case _:
                state = "lost" if self._kind is Kind.RECOVER else "waiting"
                self._resume_stored(tx.run("next_batch", state=state, **self._where)[0])
        return self._result

    def _look(self) -> bool:
        """Read the scope. Says False if more rows are due than one claim should wake."""
        tx = self._tx
        parameters = scope_parameters(self._policy, tx.now, troubled=True)
        [(health, wake_at, loose, *scope)] = tx.run("scope", scope=self._name, **parameters)
        if wake_at is not None and wake_at <= tx.now:
            return wake_rows(tx, self._handler) and self._look()
        self._queue = records.read_health(health)
        self._scope = records.read_scope(tuple(scope), self._who.trusted)
        self._has_loose = bool(loose)
        return True

    @property
    def _size(self) -> int:
        size = self._handler.size
        return batch_size(self._scope.health, size) if self._policy.bisects else size

    def _fresh_beside(self) -> bool:
        """In a backlog, lease a full batch by reading past the loose ones. It writes to no row."""
        handler, loose = self._handler, self._tx.run("loose_batches", **self._where)
        seqs = _members(batch for batch, _ in loose)
        if len(seqs) > MAX_CHORES:
            return False
        running = chain.from_iterable(records.read_keys(keys) for _, keys in loose)
        gatherer = Gatherer(self._tx, handler, self._name, running)
        former = gatherer.gather("ready_rows_beside", self._size, handler.size, skip=seqs)
        if not former.closed or former.expired or former.stranded:
            return False
        self._lease_new(former)
        return True

    def _tighten(self) -> None:
        """Take the loose batches' rows out of the ready index."""
        batches = self._tx.run("tighten_batches", **self._where)
        self._tx.run("set_state", state="held", seqs=_members(batch for (batch,) in batches))

    def _fresh(self) -> None:
        gatherer = Gatherer(self._tx, self._handler, self._name)
        former = gatherer.gather("ready_rows", self._size, MAX_CHORES)
        if not self._do_chores(former):
            self._result.again = True
            return
        scope = replace(self._scope, oldest=former.rows[0].place, full=former.full)
        ripe_at = pacing.ripe_at(scope, self._policy, self._tx.now)
        if ripe_at <= self._tx.now:
            self._lease_new(former)
        else:
            self._result.ripe_in = ripe_at - self._tx.now

    def _do_chores(self, former: Former) -> bool:
        """Park and expire what the former passed over. Says whether its batch still stands."""
        tx = self._tx
        if former.blocked:
            tx.run("set_state", state="blocked", seqs=former.blocked)
        if stranded := former.stranded:
            parking.unblock(tx, self._handler, self._name, stranded)
        if former.expired:
            self._discard([(row.seq, row.key, row.token) for row in former.expired])
        return bool(former.rows) and (former.closed or former.exhausted)

    def _discard(self, expired: list[Record]) -> None:
        seqs, keys, tokens = zip(*expired, strict=True)
        parking.remove(self._tx, list(seqs), list(filter(None, tokens)))
        parking.unblock(self._tx, self._handler, self._name, keys)
        self._result.expired += len(expired)

    def _canary(self) -> None:
        tx, random = self._tx, self._who.random
        # One that has just failed may go again, but a spare call is for the newest message.
        if self._scope.resume_at == 0 and tx.now >= self._scope.health.next_try:
            [first] = tx.run("next_batch", state="waiting", **self._where)
            if records.read_batch(first[1]).canary:
                self._scope = replace(self._scope, newest=None)  # which is still untried
                return self._resume_stored(first)
        newest = pacing.wants_newest(self._scope)
        if newest and self._scope.oldest is not None:
            return self._canary_ready(0)
        [(ready,)] = tx.run("count_ready", limit=CANARY_RANGE, **self._where)
        batches = tx.run("due_batches", limit=1 if newest else CANARY_RANGE, **self._where)
        weights = [ready, *(members for _, members in batches)]
        [picked] = random.choices([None, *(batch_id for batch_id, _ in batches)], weights)
        if picked is None:
            return self._canary_ready(random.randrange(ready))
        return self._resume_stored(tx.run("batch", id=picked)[0], newest)

    def _canary_ready(self, skip: int) -> None:
        tx, handler = self._tx, self._handler
        row = Row(*tx.run("ready_row_from_newest", skip=skip, **self._where)[0])
        if row.key is None or not handler.key_by:
            former = Former(handler, 1, tx.now)
            former.add([row], {})
            former.exhausted = True
        else:
            gatherer = Gatherer(tx, handler, self._name)
            former = gatherer.gather("ready_rows_of_key", 1, MAX_CHORES, key=row.key)
        if self._do_chores(former):
            self._lease_new(former)
        else:
            self._result.again = True

    def _lease_new(self, former: Former) -> None:
        rows, items, now, suspicions = former.rows, former.items, self._tx.now, {}
        if former.absorbed:
            suspicions = self._replace_suspects(former)
            self._tx.run("set_state", state="ready", seqs=[row.seq for row in rows])  # all loose
            if expired := [row for row in rows if row.has_expired(now)]:
                self._discard([(row.seq, None, row.token) for row in expired])
                items = without(items, [row.seq for row in expired])
            rows = sorted((row for row in rows if not row.has_expired(now)), key=position)
        keys = {row.seq: row.key for row in rows if row.key} if self._handler.order_by else {}
        batch = Batch(
            records.new_id(),
            items,
            count=len(items),
            suspicions=suspicions,
            canary=self._kind is Kind.CANARY,
        )
        self._lease(batch, rows, keys, loose=True)

    def _replace_suspects(self, former: Former) -> dict[int, Suspicion]:
        """A key's new value takes over its record, or one that is often published would never die.

        If it passes, that is no recovery of the old value's error.
        """
        newest = {row.key: row.seq for row in sorted(former.rows, key=position)}
        dropped = self._tx.run("drop_suspects", keys=former.absorbed, **self._where)
        return {
            newest[key]: replace(item, error="")
            for key, stored in dropped
            for item in records.read_batch(stored).suspicions.values()
        }

    def _suspects(self) -> None:
        """The suspect that is due first. If it was woken, so may others be, to share its call."""
        tx, policy = self._tx, self._policy
        due = tx.run("due_suspects", limit=1, **self._where)
        if due[0][2] and policy.bisects and policy.patient and self._size > 1:
            more = tx.run("due_suspects", limit=self._size, **self._where)
            due = [record for record in more if record[2]] or due
        batches = [records.read_batch(stored) for _, stored, _ in due]
        batch = suspects.join(batches, records.new_id(), policy, tx.now)
        if batch.suspect:
            return self._resume([due[0][0]], batch)
        order = {row.seq: position(row) for row in rows_of(tx, batch.items)}
        batch = replace(batch, items=sorted(batch.items, key=lambda item: order[item[0]]))
        return self._resume([batch_id for batch_id, *_ in due[: len(batch.items)]], batch)

    def _resume_stored(self, record: Record, newest: bool = False) -> None:
        batch_id, stored, fate = record
        self._resume([batch_id], records.read_batch(stored), newest, Fate(fate))

    def _resume(
        self, ids: list[str], batch: Batch, newest: bool = False, fate: Fate = Fate.CRASHED
    ) -> None:
        """Lease the batch's next call, in place of the stored batches with these ids."""
        tx, queue, seqs = self._tx, self._handler.name, list(chain.from_iterable(batch.items))
        calls = self._kind is not Kind.RECOVER
        most_calls = probing.most_calls(batch, self._policy)
        if calls and most_calls is not None and self._who.running >= most_calls:
            self._result.most_calls = most_calls
            return
        tx.run("drop_batches", ids=ids)
        if calls and (expired := tx.run("expired_rows", seqs=seqs)):
            self._discard(expired)
            if items := without(batch.items, [seq for seq, *_ in expired]):
                rest = replace(batch, items=items, whole=False, failed=0, passed=0)
                records.add_batch(tx, queue, self._name, rest)
            self._result.again = True
            return
        keys: dict[int, str] = dict(tx.run("keys", seqs=seqs)) if self._handler.key_by else {}
        if calls and not still_fits(batch.items, keys, self._handler):
            tx.run("set_state", state="ready", seqs=seqs)
            self._result.again = True
            return
        keys = keys if self._handler.order_by else {}
        if self._kind is Kind.CANARY:
            batch, left, requeued = probing.split_canary(batch, keys, newest, self._who.random)
            tx.run("set_state", state="ready", seqs=requeued)
            if left:
                records.add_batch(tx, queue, self._name, left)
        if calls or not batch.count:
            batch = probing.next_call(batch, self._scope.health, self._policy, tx.now)
        self._lease(batch, rows_of(tx, batch.items[: batch.count]), keys, fate=fate)

    def _lease(
        self,
        batch: Batch,
        rows: list[Row],
        keys: dict[int, str],
        loose: bool = False,
        fate: Fate = Fate.CRASHED,
    ) -> None:
        tx, queue, health = self._tx, self._handler.name, self._scope.health
        if large := {row.seq: row for row in rows if row.body is None}:
            for seq, body in tx.run("bodies", seqs=list(large)):
                large[seq].body = body
        new_health, new_queue = pacing.began(
            self._scope, self._queue, self._kind, self._policy, tx.now, self._who.random
        )
        records.save_scope_health(tx, queue, self._name, health, new_health)
        records.save_queue_health(tx, queue, self._queue, new_queue)
        lease_id = records.add_batch(
            tx, queue, self._name, batch,
            owner=self._who.id, lease=self._who.lease, calling=len(rows), loose=loose,
            keys=[row.key for row in rows if row.key] if loose else [],
        )  # fmt: skip
        peers = 0
        if batch.error and batch.count == 1:
            most = suspects.CROWD * suspects.MAX_STRETCH
            [(peers,)] = tx.run("count_suspects", error=batch.error, limit=most, **self._where)
        self._result.lease = Lease(
            lease_id, queue, self._name, self._kind, batch, rows, keys, tx.now, health, self._queue,
            peers, fate,
        )  # fmt: skip


def _members(stored_batches: Iterable[str]) -> list[int]:
    items = chain.from_iterable(records.read_batch(batch).items for batch in stored_batches)
    return list(chain.from_iterable(items))
