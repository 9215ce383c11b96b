"""Discarding, dead-lettering and retrying pending messages, beside running workers.

Each page is one transaction under its queue's lock, as a worker's exchange is. Its rows are read
again there, and those that a worker holds are left. Each function yields the count of each page.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec.structs import replace

from thresher.core.endings import Fate, Recording
from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.keys import decode_scope
from thresher.core.messages import DeadRow
from thresher.core.ordering import without
from thresher.core.policy.state import Batch, Run
from thresher.stores.admin import pausing, pending
from thresher.stores.admin.pending import Contents, Pending, Selection, StoredBatch
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import (
    batches,
    failures,
    healths,
    leases,
    letters,
    scan,
    states,
)
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.listener import Ending

# The `error_type` of a dead letter whose message had never failed.
NO_ERROR = "Operator"
GIVEN_UP = "an operator gave up on it"
LETTERS_AT_ONCE = 250  # each is a statement of its own, and workers wait meanwhile


def rehearse(database: Database, chosen: Selection) -> Iterator[int]:
    """What any of the actions would take."""
    for queue, seqs in chosen.pages:
        with database.read() as tx:
            free = _free(tx, queue, seqs, chosen)
        yield len(free)


def discard(database: Database, chosen: Selection, recording: Recording) -> Iterator[int]:
    for queue, seqs in chosen.pages:
        with _locked(database, queue) as tx:
            taken = _free(tx, queue, seqs, chosen)
            remove(Journal(tx, recording), queue, taken, [])
        yield len(taken)


def dead_letter(
    database: Database,
    chosen: Selection,
    recording: Recording,
    handlers: Mapping[str, AnyHandler],
    through_hook: Callable[[DeadRow], DeadRow],
) -> Iterator[int]:
    """The hook runs with no lock held, so it may see a message that a worker then takes."""
    parts = (
        (queue, seqs[at : at + LETTERS_AT_ONCE])
        for queue, seqs in chosen.pages
        for at in range(0, len(seqs), LETTERS_AT_ONCE)
    )
    for queue, seqs in parts:
        with database.read() as tx:
            seen = _free(tx, queue, seqs, chosen)
            found, now = pending.contents(tx, seen), tx.now
        plain = {row.seq: _letter(row, found[row.seq], now) for row in seen if row.seq in found}
        made = {(row.ref, row.id): through_hook(plain[row.seq]) for row in seen if row.seq in found}
        with _locked(database, queue) as tx:
            free = _free(tx, queue, seqs, chosen)
            taken = [row for row in free if (row.ref, row.id) in made]
            [(back,)] = tx.run("next_place", keyed=True)
            dead = [_no_later(made[row.ref, row.id], back) for row in taken]
            remove(Journal(tx, recording), queue, taken, dead)
            if queue in handlers and handlers[queue].coalesce_by:
                redacted = [_no_later(plain[one.seq], back) for one in dead if one.redacted]
                _supersede_behind(tx, handlers[queue], redacted)
        yield len(taken)


def retry(database: Database, chosen: Selection) -> Iterator[int]:
    """A message's batch comes due with it, and its scope stops backing off.

    It then waits as any due message does: for `max_wait`, a debounce, a limit and its key.
    """
    for queue, seqs in chosen.pages:
        with _locked(database, queue) as tx:
            taken = _free(tx, queue, seqs, chosen)
            tx.send("make_rows_due", seqs=[row.seq for row in taken if row.wake_at is not None])
            tx.send("make_batches_due", ids=list({row.stored.id for row in taken if row.stored}))
            pausing.end_waits(tx, queue, {row.scope for row in taken if row.state != "scheduled"})
        yield len(taken)


def remove(journal: Journal, queue: str, taken: list[Pending], dead: list[DeadRow]) -> None:
    """The one way in which an operator takes rows out of a queue.

    `dead` has a letter for each of them, or is empty if they are discarded.
    """
    tx, by_scope = journal.tx, defaultdict(list)
    letters.add(tx, dead)
    _trim_batches(tx, queue, taken)
    fate, by_seq = Fate.DEAD if dead else Fate.DISCARDED, {letter.seq: letter for letter in dead}
    for row in taken:
        by_scope[row.scope].append(row)
    journal.end([
        Ending(queue, scope, fate, rows, letters={row.seq: by_seq[row.seq] for row in rows if dead})
        for scope, rows in by_scope.items()
    ])  # fmt: skip
    for scope, rows in by_scope.items():
        if keys := {row.key for row in rows if row.key is not None}:
            # Enough for any handler's batch, for a stranded queue has none to ask.
            states.unblock(tx, queue, scope, keys, MAX_MEMBERS)
    _end_outages(tx, queue, set(by_scope))
    if any(row.state == "retrying" for row in taken):
        failures.purge(tx, queue)
    journal.close()


@contextmanager
def _locked(database: Database, queue: str) -> Iterator[Transaction]:
    """An exchange, so that a page's many statements share round trips."""
    with database.exchange(queue) as tx:
        _ = tx.now  # waits for the lock, and gives every statement the same time
        tx.send("lock_dead_leases", queue=queue)
        yield tx


def _free(tx: Transaction, queue: str, seqs: list[int], chosen: Selection) -> list[Pending]:
    found = pending.read(tx, seqs, chosen.filters)
    # A row that `move` has given to another queue is not under this one's lock.
    return [row for row in found if row.queue == queue and not row.is_taken]


def _letter(row: Pending, contents: Contents, now: float) -> DeadRow:
    return DeadRow(
        row.queue, row.scope, decode_scope(row.scope)[0], row.id, contents.kind, row.key,
        contents.headers, contents.error_type or NO_ERROR, contents.error or "",
        contents.traceback or "", GIVEN_UP, row.attempts, row.sent_at, now, 0, contents.body,
        contents.priority, contents.version, contents.sort_time, row.seq, 0, row.bundles,
    )  # fmt: skip


def _no_later(letter: DeadRow, back: float) -> DeadRow:
    """Giving up ends a delay, as `retry` does. What is published from now on is newer."""
    return replace(letter, sort_time=min(letter.sort_time, back))


def _supersede_behind(tx: Transaction, handler: AnyHandler, redacted: list[DeadRow]) -> None:
    """These lose their keys, so a replay could not tell that the keys' other letters are older."""
    by_scope = defaultdict(list)
    for letter in redacted:
        if letter.key is not None:
            by_scope[letter.scope].append(letter)
    letters.supersede(tx, handler, by_scope)


def _trim_batches(tx: Transaction, queue: str, taken: list[Pending]) -> None:
    """Store again, without these rows, the batches and lost calls that list them."""
    stored = {row.stored.id: row.stored for row in taken if row.stored}
    lost = {row.lease.lease.id: row.lease.lease for row in taken if row.lease}
    holders = list(stored.values())
    for lease in lost.values():
        holders += [StoredBatch(lease.id, lease.scope, None, one) for one in lease.as_batches()]
    leases.drop_lost(tx, queue, list(lost.values()))
    batches.drop(tx, list(stored))
    gone, rests = {row.seq for row in taken}, []
    for _, scope, key, batch in holders:
        if rest := _trimmed(batch, gone.intersection(batch.members), tx.now):
            rests.append(batches.New(scope, rest, key if rest.suspect else None))
    batches.add(tx, queue, rests)


def _trimmed(batch: Batch, gone: set[int], now: float) -> Batch | None:
    if not gone:
        return batch
    if not (items := without(batch.items, gone)):
        return None
    # An item's last member gives its value. With any of those gone, it is not the call that failed.
    if batch.suspect and any(item[-1] in gone for item in batch.items):
        return Batch(
            batch.root,
            items,
            now,
            priority=batch.priority,
            whole=False,
            crashes=batch.crashes,
            deferral=batch.deferral,
        )
    return batch.only(items)


def _end_outages(tx: Transaction, queue: str, scopes: set[str]) -> None:
    """A scope with nothing left to try forgets its run of failures."""
    emptied = {
        scope: replace(health, run=Run(), next_try=0)
        for scope, health in healths.of_scopes(tx, queue, scopes)().items()
        if health.run.failures
        and not tx.run("scope_has_batches", queue=queue, scope=scope)
        and not scan.has_ready_rows(tx, queue, scope)
    }
    healths.save_scopes(tx, queue, emptied)
    whole = healths.of_queue(tx, queue)
    if failing := tuple(scope for scope in whole.run.scopes if scope not in emptied):
        healths.save_queue(tx, queue, whole, replace(whole, run=replace(whole.run, scopes=failing)))
    elif whole.run.scopes:
        healths.save_queue(tx, queue, whole, replace(whole, run=Run(), next_try=0))
