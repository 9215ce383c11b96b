"""New batches for a claim: which ready rows make them, and what becomes of those passed over."""

import math
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.coalescing import Coalescer
from thresher.core.endings import Fate
from thresher.core.forming import BatchBuilder, Builder, NewBatch
from thresher.core.messages import Hold, Row, Stub, position
from thresher.core.ordering import without
from thresher.core.policy import pacing
from thresher.core.policy.state import Batch, Policy, Scope
from thresher.stores.protocol import Transaction
from thresher.stores.queue import gather, keys, rows, states
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.listener import Ending
from thresher.stores.queue.rows import Line

_hold = attrgetter("hold")


class Head(NamedTuple):
    """The first ready rows of a line."""

    rows: list[Row] | None  # None if they have not been read yet
    limit: int  # how many were, or are to be, asked for


def build(tx: Transaction, policy: Policy, line: Line, head: Head, size: int, most: int) -> Builder:
    """Up to `most` batches from the head of the line."""
    handler, (ready, limit) = line.handler, head
    if ready is None:
        ready = rows.ready(tx, line, limit)
    if handler.coalesce_by:
        coalescer = Coalescer(handler, size, most, tx.now)
        debounce = bool(handler.debounce) and not policy.mode.draining
        gather.coalesce(tx, coalescer, line, ready, limit, debounce)
        return coalescer
    builder = BatchBuilder(handler, size, most, tx.now)
    builder.add(ready)
    builder.exhausted |= len(ready) < limit and not builder.stopped
    if not (builder.closed or builder.exhausted or builder.stopped):
        builder = BatchBuilder(handler, size, 1, tx.now)
        gather.stream(tx, builder, line, size)
    return builder


def build_canary(tx: Transaction, line: Line, skip: int) -> Builder:
    """A batch of one item: one of the newest rows, or what must run first of its key."""
    handler, head = line.handler, [rows.from_newest(tx, line, skip)]
    if handler.key_by and (key := head[0].key) is not None:
        head = rows.ready_of_key(tx, line, key, gather.PAGE)
    if handler.coalesce_by:
        coalescer = Coalescer(handler, 1, 1, tx.now)
        gather.coalesce(tx, coalescer, line, head, len(head) + 1, debounce=False)
        return coalescer
    builder = BatchBuilder(handler, 1, 1, tx.now)
    builder.add(head)
    builder.exhausted = not builder.stopped
    return builder


def ripe(
    builder: Builder, scope: Scope, policy: Policy, now: float
) -> tuple[list[NewBatch], float]:
    """The batches that are full, or have waited long enough, and when the next will have."""
    handler, formed = policy.handler, builder.closed
    sure = 0 if handler.debounce else len(formed)
    if builder.exhausted and builder.open.rows:
        formed = [*formed, builder.open]
    if handler.debounce and handler.coalesce_by:  # only keys that are due have joined
        return formed, builder.ripe_at or math.inf
    for count, batch in islice(enumerate(formed), sure, None):
        oldest = min(batch.rows, key=position).arrived_at(now)
        at = pacing.ripe_at(replace(scope, oldest=oldest, full=builder.open_is_full), policy)
        if at > now:
            return formed[:count], at
    return formed, math.inf


def do_chores(journal: Journal, line: Line, builder: Builder) -> None:
    """Deal with what was passed over. A few blocked rows are cheaper to read past again."""
    tx = journal.tx
    taken = sum([len(batch.rows) for batch in builder.closed])
    if builder.exhausted or 4 * len(builder.blocked) > taken:
        states.block(tx, [row.seq for row in builder.blocked])
    keys.unblock(tx, line.handler, line.scope, builder.orphaned_keys)
    discard(journal, line, builder.expired)
    if builder.promoting:
        keys.promote(tx, line, builder.promoting)
    discard(journal, line, builder.outdated, Fate.OUTDATED)


def discard(
    journal: Journal, line: Line, ended: Sequence[Row | Stub], fate: Fate = Fate.EXPIRED
) -> None:
    journal.end([Ending(line.handler.name, line.scope, fate, ended, line.handler)])
    keys.unblock(journal.tx, line.handler, line.scope, [row.key for row in ended])


def take_gathered(
    journal: Journal, line: Line, formed: NewBatch, batch: Batch
) -> tuple[list[Row], Batch]:
    """Make a coalesced batch's rows ready, as are all of a new lease's. Some were blocked, or were
    suspects. Gives them in queue order, and the batch with those suspects' records."""
    tx, members = journal.tx, formed.rows
    if formed.absorbed:
        suspicions = keys.replace_suspects(tx, line.handler.name, line.scope, formed)
        states.requeue(tx, [row.seq for row in members])
        expired = [row for row in members if row.has_expired(tx.now)]
        # Their keys stay with this batch.
        journal.end([Ending(line.handler.name, line.scope, Fate.EXPIRED, expired, line.handler)])
        items = without(formed.items, [row.seq for row in expired])
        members = [row for row in members if not row.has_expired(tx.now)]
        batch = replace(batch, items=items, suspicions=suspicions)
    elif any(map(_hold, members)):
        states.requeue(tx, [row.seq for row in members if row.hold & Hold.BEHIND])
    return sorted(members, key=position), batch
