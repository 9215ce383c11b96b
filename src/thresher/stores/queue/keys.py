"""What `order_by` and `coalesce_by` ask of the store. `core/ordering.py` has their rules.

A row may run once its key is in no other call, and the key's previous row is gone or runs with it.
The claim's own statement looks that row up, so the order holds wherever a read began.

A row that may not run yet is blocked, which takes it out of the index that claims read. A blocked
row always has another row of its key that is not. When rows of a key are settled, the next few are
unblocked, which keeps that true.

Under `order_by`, a row of a higher priority gives that to the older rows of its key.

Under `coalesce_by`, a newer value also replaces an older one that is a suspect or waits to retry,
and once it is handled, the key's older dead letters are superseded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.forming import NewBatch
from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Hold, Row, position
from thresher.core.policy.state import Batch, Suspicion
from thresher.core.settlement import Settlement
from thresher.stores.protocol import Transaction
from thresher.stores.queue import batches, letters, rows, states

MOST_PROMOTED = 100  # stored batches that one claim looks through


class _Promotion(Struct):
    queue: str
    scope: str
    priority: int
    key: str | None
    place: float
    seq: int


def unblock(tx: Transaction, handler: AnyHandler, scope: str, keys: Iterable[str | None]) -> None:
    """Make ready about one batch of the rows behind these keys.

    Freeing them all would let another worker block them all again, once for every batch.
    """
    if given := {key for key in keys if key is not None}:
        total = MAX_MEMBERS if handler.coalesce_by else handler.size
        states.unblock(tx, handler.name, scope, given, total)


def promote(tx: Transaction, line: rows.Line, urgent: Sequence[Row]) -> None:
    """Give the line's priority to the rows that stand before these in their keys."""
    newest = {row.key: row for row in urgent}.values()
    where = (line.handler.name, line.scope, line.priority)
    tx.send_many("promote", [_Promotion(*where, row.key, *position(row)) for row in newest])


def promote_holders(tx: Transaction, line: rows.Line, blocked: Sequence[Row]) -> None:
    """Give the line's priority to the retries that these rows wait behind."""
    if not (keys := {row.key for row in blocked}):
        return
    promote(tx, line, blocked)
    lower = batches.below(tx, line, MOST_PROMOTED)
    key_of = rows.keys(tx, [seq for one in lower for seq in one.batch.members])()
    for stored in lower:
        if not keys.isdisjoint(key_of.get(seq, "") for seq in stored.batch.members):
            batches.set_priority(tx, stored, line.priority)


def wake(tx: Transaction, handler: AnyHandler) -> None:
    """Make due rows ready. A coalesced value that waited to retry gives way to newer ones."""
    woken, keys = states.wake(tx, handler.name), defaultdict(list)
    if handler.key_by:  # what is published from now on stays behind them, whatever the clock does
        tx.send("next_place", keyed=True)
    for scope, key in woken() if handler.coalesce_by else ():
        keys[scope].append(key)
    for scope in keys:
        unblock(tx, handler, scope, keys[scope])


def suspect_key(handler: AnyHandler, batch: Batch, called: Mapping[int, Row]) -> str | None:
    """The key whose next value may replace this batch."""
    if not (batch.suspect and handler.coalesce_by and len(batch.items) == 1):
        return None
    newest = called[batch.items[0][-1]]
    return None if newest.ordered else newest.key


def replaceable_suspects(
    tx: Transaction, handler: AnyHandler, scope: str, ready: list[Row]
) -> dict[str | None, list[Row]]:
    """By key, the rows of the suspects that these rows may replace."""
    keys = {row.key for row in ready if row.hold & Hold.SUSPECT} if handler.coalesce_by else ()
    older = defaultdict(list)
    if keys:
        found = batches.suspects_of_keys(tx, handler.name, scope, keys)
        members = (seq for batch in found for seq in batch.members)
        for row in rows.by_seq(tx, members)():
            older[row.key].append(row)
    return dict(older)


def replace_suspects(
    tx: Transaction, queue: str, scope: str, formed: NewBatch
) -> dict[int, Suspicion]:
    """A key's new value takes over its record, or one that is often published would never die.

    It has its own `max_attempts`. If it passes, that is no recovery of the old value's error.
    """
    key_of = {row.seq: row.key for row in formed.rows}
    newest = {key_of[item[-1]]: item[-1] for item in formed.items}
    return {
        newest[key]: replace(item, error="", failures=0)
        for key, batch in batches.drop_suspects(tx, queue, scope, list(formed.absorbed)).items()
        for item in batch.suspicions.values()
    }


def trouble(
    tx: Transaction, queue: str, settlements: Sequence[Settlement]
) -> Callable[[], tuple[set[str], set[str]]]:
    """Of these calls' scopes, those with blocked rows, and those with letters to supersede.

    It asks whatever the handler's options are now, because earlier ones may have blocked rows.
    """
    scopes = {s.lease.scope for s in settlements for row in s.lease.rows if row.key is not None}
    found = tx.send("key_trouble", queue=queue, scopes=list(scopes)) if scopes else list
    return lambda: (
        {s for s, blocked, _ in found() if blocked},
        {s for s, _, dead in found() if dead},
    )


def release(tx: Transaction, handler: AnyHandler, settled: Sequence[Settlement]) -> set[str]:
    """Let the keys of these calls move on. Gives their scopes."""
    freed: dict[str, set[str | None]] = defaultdict(set)
    for settlement in settled:
        freed[settlement.lease.scope] |= _freed_keys(handler, settlement)
    for scope, keys in freed.items():
        unblock(tx, handler, scope, keys)
    return set(freed)


def supersede(tx: Transaction, handler: AnyHandler, settled: Sequence[Settlement]) -> None:
    superseding: dict[str, list[Row]] = defaultdict(list)
    for settlement in settled:
        superseding[settlement.lease.scope] += _superseding(settlement)
    letters.supersede(tx, handler, superseding)


def _freed_keys(handler: AnyHandler, settlement: Settlement) -> set[str | None]:
    """A coalesced suspect frees its key's newer values too, so that they can replace it."""
    suspected = handler.coalesce_by and any(batch.suspect for batch in settlement.verdict.batches)
    return {row.key for row in (settlement.lease.rows if suspected else settlement.ended_rows())}


def _superseding(settlement: Settlement) -> list[Row]:
    """The values that were handled, or that died and were redacted. A redacted letter has lost its
    key, so a replay could not tell that the key's other letters are older."""
    final = {*settlement.verdict.handled}
    final.update(letter.seq for letter in settlement.letters if letter.redacted)
    rows = settlement.lease.rows
    return [row for row in rows if row.seq in final and row.key is not None and not row.ordered]
