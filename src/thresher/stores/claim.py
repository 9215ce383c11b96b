"""Leasing a scope's next call. `pacing.plan` says which call; this finds its rows.

A new batch is loose: its lease lists its rows, and they stay in the ready index, unwritten. Most
are deleted from there. They are marked as held only if they get in the way of another claim.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from random import Random
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.forming import Former
from thresher.core.handlers import AnyHandler
from thresher.core.messages import Row
from thresher.core.policy import pacing
from thresher.core.policy.pacing import Mode, Move, Scope
from thresher.core.policy.state import Batch, Health, Kind, Lease
from thresher.core.policy.verdicts import call_size
from thresher.stores import parking, records
from thresher.stores.gather import Gatherer, position, rows_of
from thresher.stores.protocol import Record, Transaction

# One claim parks, wakes or expires about this many rows, so that it holds the lock briefly.
MAX_CHORES = 5_000
# A random scout is drawn from this many of the newest rows.
SCOUT_RANGE = 100_000


class Claimant(NamedTuple):
    id: str
    lease: float
    mode: Mode
    random: Random


class Claim(Struct):
    lease: Lease | None = None
    again: bool = False  # there was work to do first; ask again
    needs_solo: bool = False  # ask again with no other call running
    due_in: float = math.inf  # seconds until the scope's next call
    ripe_in: float | None = None  # many rows wait, but they coalesce to less than a batch
    expired: int = 0


def scope_parameters(handler: AnyHandler, mode: Mode, now: float) -> dict[str, Any]:
    return {
        "queue": handler.name,
        "size": handler.size,
        "max_weight": handler.max_weight and float(handler.max_weight),
        "ripe_before": now + 1 if mode.draining else now - handler.max_wait,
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

    def __init__(
        self, tx: Transaction, handler: AnyHandler, scope: str, who: Claimant, alone: bool
    ) -> None:
        self._tx = tx
        self._handler = handler
        self._who = who
        self._alone = alone
        self._name = scope
        self._where = {"queue": handler.name, "scope": scope}
        self._result = Claim()
        self._scope: Scope
        self._queue: Health
        self._move: Move
        self._has_loose = False

    def claim(self) -> Claim:
        tx = self._tx
        if not self._look():
            return Claim(again=True)
        move = pacing.plan(self._scope, self._queue, self._handler, self._who.mode, tx.now)
        if self._has_loose:
            if move and move.kind is Kind.FRESH and move.at <= tx.now and self._fresh_beside(move):
                return self._result
            self._tighten()
            return self.claim()
        if move is None or move.at > tx.now:
            return Claim(due_in=move.at - tx.now if move else math.inf)
        self._move = move
        match move.kind:
            case Kind.FRESH:
                self._fresh()
            case Kind.SCOUT:
                self._scout()
            case Kind.SUSPECT | Kind.RECHECK:
                self._resume(tx.run("next_suspect", **self._where)[0])
            case _:
                state = {Kind.RECOVER: "lost", Kind.RESUME: "waiting", Kind.OVERDUE: "suspect"}
                self._resume(tx.run("next_batch", state=state[move.kind], **self._where)[0])
        return self._result

    def _look(self) -> bool:
        """Read the scope. Says False if more rows are due than one claim should wake."""
        tx = self._tx
        parameters = scope_parameters(self._handler, self._who.mode, tx.now)
        [(health, wake_at, loose, *scope)] = tx.run("scope", scope=self._name, **parameters)
        if wake_at is not None and wake_at <= tx.now:
            return wake_rows(tx, self._handler) and self._look()
        self._queue, self._scope = records.read_health(health), records.read_scope(tuple(scope))
        self._has_loose = bool(loose)
        return True

    def _fresh_beside(self, move: Move) -> bool:
        """In a backlog, lease a full batch by reading past the loose ones. It writes to no row."""
        handler, loose = self._handler, self._tx.run("loose_batches", **self._where)
        seqs = _members(batch for batch, _ in loose)
        if len(seqs) > MAX_CHORES:
            return False
        running = chain.from_iterable(records.read_keys(keys) for _, keys in loose)
        gatherer = Gatherer(self._tx, handler, self._name, running)
        former = gatherer.gather("ready_rows_beside", handler.size, handler.size, skip=seqs)
        if not former.closed or former.expired or former.stranded:
            return False
        self._move = move
        self._lease_new(former)
        return True

    def _tighten(self) -> None:
        """Take the loose batches' rows out of the ready index."""
        batches = self._tx.run("tighten_batches", **self._where)
        self._tx.run("set_state", state="held", seqs=_members(batch for (batch,) in batches))

    def _fresh(self) -> None:
        handler = self._handler
        gatherer = Gatherer(self._tx, handler, self._name)
        former = gatherer.gather("ready_rows", handler.size, MAX_CHORES)
        if not self._do_chores(former):
            self._result.again = True
            return
        scope = replace(self._scope, oldest=former.rows[0].place, full=former.full)
        ripe_at = pacing.ripe_at(scope, handler, self._who.mode, self._tx.now)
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
        if expired := former.expired:
            parking.remove(tx, [row.seq for row in expired], [r.token for r in expired if r.token])
            parking.unblock(tx, self._handler, self._name, [row.key for row in expired])
            self._result.expired += len(expired)
        return bool(former.rows) and (former.closed or former.exhausted)

    def _scout(self) -> None:
        tx, random = self._tx, self._who.random
        newest = pacing.scouts_newest(self._scope, self._move)
        if newest and self._scope.oldest is not None:
            return self._scout_ready(0)
        [(ready,)] = tx.run("count_ready", limit=SCOUT_RANGE, **self._where)
        batches = tx.run("due_batches", limit=1 if newest else SCOUT_RANGE, **self._where)
        weights = [ready, *(members for _, members in batches)]
        [picked] = random.choices([None, *(batch_id for batch_id, _ in batches)], weights)
        if picked is None:
            return self._scout_ready(random.randrange(ready))
        return self._resume(tx.run("batch", id=picked)[0], newest)

    def _scout_ready(self, skip: int) -> None:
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
        rows = former.rows
        if former.absorbed:
            self._tx.run("drop_suspects", keys=former.absorbed, **self._where)
            self._tx.run("set_state", state="ready", seqs=[row.seq for row in rows])  # all loose
            rows.sort(key=position)
        keys = {row.seq: row.key for row in rows if row.key} if self._handler.order_by else {}
        self._lease(Batch(records.new_id(), former.items), rows, keys, loose=True)

    def _resume(self, record: Record, newest: bool = False) -> None:
        batch_id, stored, hung = record
        tx, batch = self._tx, records.read_batch(stored)
        if batch.solo and not self._alone and self._move.kind is not Kind.RECOVER:
            self._result.needs_solo = True
            return
        keys: dict[int, str] = {}
        if self._handler.order_by:
            keys = dict(tx.run("keys", seqs=list(chain.from_iterable(batch.items))))
        tx.run("drop_batch", id=batch_id)
        if self._move.kind is Kind.SCOUT:
            batch, rest, requeued = pacing.split_scout(batch, keys, newest, self._who.random)
            tx.run("set_state", state="ready", seqs=requeued)
            if rest:
                records.add_batch(tx, self._handler.name, self._name, rest)
        rows = rows_of(tx, batch.items[: call_size(batch)])
        self._lease(batch, rows, keys, hung=bool(hung))

    def _lease(
        self,
        batch: Batch,
        rows: list[Row],
        keys: dict[int, str],
        loose: bool = False,
        hung: bool = False,
    ) -> None:
        tx, queue, health = self._tx, self._handler.name, self._scope.health
        if large := {row.seq: row for row in rows if row.body is None}:
            for seq, body in tx.run("bodies", seqs=list(large)):
                large[seq].body = body
        new_health, new_queue = pacing.began(self._scope, self._queue, self._move, tx.now)
        records.save_scope_health(tx, queue, self._name, health, new_health)
        records.save_queue_health(tx, queue, self._queue, new_queue)
        lease_id = records.add_batch(
            tx, queue, self._name, batch,
            owner=self._who.id, lease=self._who.lease, calling=len(rows), loose=loose,
            keys=[row.key for row in rows if row.key] if loose else [],
        )  # fmt: skip
        self._result.lease = Lease(
            id=lease_id,
            queue=queue,
            scope=self._name,
            kind=self._move.kind,
            batch=batch,
            count=call_size(batch),
            rows=rows,
            keys=keys,
            began_at=tx.now,
            tick=health.tick,
            proven=health.proof >= batch.tick,
            flakiness=max(health.flakiness, self._queue.flakiness),
            hung=hung,
        )


def _members(stored_batches: Iterable[str]) -> list[int]:
    items = chain.from_iterable(records.read_batch(batch).items for batch in stored_batches)
    return list(chain.from_iterable(items))
