"""What a source writes to the store: its records, and how it is doing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from thresher.core.endings import Recording
from thresher.core.handlers import AnyHandler
from thresher.core.intake import Taken
from thresher.core.messages import DeadRow
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import ids, publish
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.letters import add as add_letters
from thresher.stores.sources import receipts

SourceState = Literal["reading", "full", "down", "standby", "stopped"]

# Where workers differ, the first of these that one of them is in speaks for the source.
_PRECEDENCE = ("reading", "full", "down", "standby", "stopped")


@dataclass(frozen=True)
class SourceStatus:
    """`full` means at `max_pending`, and `stopped` that no worker is reading."""

    name: str
    state: SourceState
    error: str | None  # why a worker cannot read it, or why the last one could not
    seen_at: datetime | None


def store_records(
    database: Database,
    handlers: Mapping[str, AnyHandler],
    taken: Taken,
    new_receipts: Sequence[receipts.Receipt],
    recording: Recording,
) -> list[DeadRow]:
    """Store all or none, less the repeats of a dedupe key. Returns the letters that were new."""
    drafts, letters = taken
    with database.publish(False) as tx:
        receipts.add(tx, new_receipts)
        publish.insert(tx, drafts)
        new = _drop_repeats(tx, letters)
        # They have no key, so nothing will tell whether a newer value has been handled since.
        coalescing = [name for name, handler in handlers.items() if handler.coalesce_by]
        add_letters(tx, new, superseded=coalescing)
        journal = Journal(tx, recording)
        journal.reject(new)
        journal.close()
    return new


def _drop_repeats(tx: Transaction, letters: Sequence[tuple[str | None, DeadRow]]) -> list[DeadRow]:
    by_queue, unseen = defaultdict(set), set[str]()
    for dedupe_key, letter in letters:
        if dedupe_key:
            by_queue[letter.queue].add(dedupe_key)
    for queue, fresh in ids.remember(tx, by_queue)().items():
        ids.settle(tx, queue, list(fresh))  # a letter is settled from the start
        unseen |= fresh
    new = []
    for dedupe_key, letter in letters:
        if dedupe_key is None or dedupe_key in unseen:
            unseen.discard(dedupe_key)
            new.append(letter)
    return new


def report(
    database: Database, name: str, worker: str, state: SourceState, error: str | None, alone: bool
) -> SourceState:
    """Record a worker's state, and return it. One that must read `alone` may get `standby`."""
    with database.write(f"source\n{name}") as tx:  # no handler can have this lock's name
        tx.run("forget_sources", name=name)
        wants_turn = alone and state in ("reading", "full")
        if wants_turn and tx.run("other_readers", name=name, worker=worker):
            state = "standby"
        tx.run("save_source", name=name, worker=worker, state=state, error=error)
    return state


def read_sources(tx: Transaction, names: Iterable[str]) -> dict[str, SourceStatus]:
    reports = defaultdict(list)
    for name, state, error, seen_at, alive in tx.run("sources"):
        found = SourceStatus(name, state if alive else "stopped", error, to_datetime(seen_at))
        reports[name].append(found)
    statuses = {}
    for name in names:
        known = reports[name] or [SourceStatus(name, "stopped", None, None)]
        live = [found for found in known if found.state != "stopped"] or known[:1]
        first = min(live, key=lambda found: _PRECEDENCE.index(found.state))
        error = next((found.error for found in live if found.error), None)
        statuses[name] = SourceStatus(name, first.state, error, first.seen_at)
    return statuses
