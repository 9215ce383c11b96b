"""Leasing a scope's next call. `pacing.plan` says which call; this finds its rows."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, starmap
from random import Random
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.forming import Former, Hold
from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Row
from thresher.core.policy import pacing
from thresher.core.policy.pacing import Mode, Move, Scope
from thresher.core.policy.state import Batch, Health, Kind, Lease
from thresher.core.policy.verdicts import call_size
from thresher.stores import parking, records
from thresher.stores.protocol import Record, Transaction

PAGE = 1_000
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

    def claim(self) -> Claim:
        tx, handler = self._tx, self._handler
        if not self._look():
            return Claim(again=True)
        move = pacing.plan(self._scope, self._queue, handler, self._who.mode, tx.now)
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
        """Read the scope, once every row in the ready index is free to take."""
        tx = self._tx
        parameters = scope_parameters(self._handler, self._who.mode, tx.now)
        [(health, wake_at, loose, *scope)] = tx.run("scope", scope=self._name, **parameters)
        due = wake_at is not None and wake_at <= tx.now
        if due and not wake_rows(tx, self._handler):
            return False
        if loose:
            # A new batch is leased without writing to its rows, and a lone worker deletes them
            # before it looks again. Only a second claim in the scope pays to move them aside.
            batches = [records.read_batch(b) for (b,) in tx.run("tighten_batches", **self._where)]
            seqs = [seq for batch in batches for item in batch.items for seq in item]
            tx.run("set_state", state="held", seqs=seqs)
        if due or loose:
            return self._look()
        self._queue, self._scope = records.read_health(health), records.read_scope(tuple(scope))
        return True

    def _fresh(self) -> None:
        handler = self._handler
        former = Former(handler, handler.size, self._tx.now)
        if handler.key_by or handler.size > PAGE or self._result.expired:
            complete = self._fill(former, "ready_rows")
        else:  # one statement, where a stream would take three
            former.add(self._rows("ready_rows", limit=handler.size, **self._where), {})
            if former.expired:
                self._do_chores(former)
                return self._fresh()
            complete = True
        if not self._do_chores(former) or not complete:
            self._result.again = True
            return None
        scope = replace(self._scope, oldest=former.rows[0].place, full=former.full)
        ripe_at = pacing.ripe_at(scope, handler, self._who.mode, self._tx.now)
        if ripe_at <= self._tx.now:
            return self._lease_new(former)
        self._result.ripe_in = ripe_at - self._tx.now
        return None

    def _fill(self, former: Former, statement: str, **parameters: Any) -> bool:
        """Feed the former until it closes or the rows end. Says whether either happened."""
        tx, handler = self._tx, self._handler
        parked = parking.parked_keys(tx, handler.name, self._name) if handler.key_by else set()
        holds: dict[str | None, Hold] = {}
        looked_up: set[str | None] = {None}
        limit = MAX_MEMBERS + MAX_CHORES + PAGE + 1
        with tx.stream(statement, limit=limit, **self._where, **parameters) as fetch:
            for wanted in _page_sizes(former.wanted):
                rows = list(starmap(Row, fetch(wanted)))
                if parked is None or parked:
                    keys = {row.key for row in rows} - looked_up
                    looked_up |= keys
                    holds.update(self._holds(keys if parked is None else keys & parked))
                former.add(rows, holds)
                if former.closed or len(rows) < wanted:
                    return True
                if len(former.blocked) + len(former.expired) >= MAX_CHORES:
                    break
        return False

    def _holds(self, keys: set[Any]) -> Iterator[tuple[str, Hold]]:
        found = self._tx.run("holds", keys=list(keys), **self._where) if keys else []
        for key, held, place, seq, suspect in found:
            older = suspect and self._rows_of(records.read_batch(suspect).items)
            yield key, Hold(bool(held), None if seq is None else (place, seq), older)

    def _do_chores(self, former: Former) -> bool:
        """Park and expire what the former passed over. Says whether its batch still stands."""
        tx = self._tx
        if former.blocked:
            tx.run("set_state", state="blocked", seqs=former.blocked)
        if expired := former.expired:
            parking.remove(tx, [row.seq for row in expired], [r.token for r in expired if r.token])
            parking.unblock(tx, self._handler, self._name, [row.key for row in expired])
            self._result.expired += len(expired)
        return bool(former.rows)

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
        [row] = self._rows("ready_row_from_newest", skip=skip, **self._where)
        former = Former(self._handler, 1, self._tx.now)
        complete = True
        if row.key is None or not self._handler.key_by:
            former.add([row], {})
        else:
            complete = self._fill(former, "ready_rows_of_key", key=row.key)
        if self._do_chores(former) and complete:
            self._lease_new(former)
        else:
            self._result.again = True

    def _lease_new(self, former: Former) -> None:
        rows = former.rows
        if former.absorbed:
            self._tx.run("drop_suspects", keys=former.absorbed, **self._where)
            self._tx.run("set_state", state="ready", seqs=[row.seq for row in rows])  # all loose
            rows.sort(key=_position)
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
        rows = self._rows_of(batch.items[: call_size(batch)])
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

    def _rows(self, statement: str, **parameters: Any) -> list[Row]:
        found: list[Record] = self._tx.run(statement, **parameters)
        return list(starmap(Row, found))

    def _rows_of(self, items: list[list[int]]) -> list[Row]:
        return sorted(self._rows("rows", seqs=list(chain.from_iterable(items))), key=_position)


def _position(row: Row) -> tuple[float, int]:
    return row.place, row.seq


def _page_sizes(first: int) -> Iterator[int]:
    """What a batch needs if no row is passed over or merged, and then more and more."""
    yield min(first, PAGE)
    size = 64
    while True:
        yield (size := min(2 * size, PAGE))
