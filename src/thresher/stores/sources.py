"""What a source writes to the store: its records, and how it is doing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec.structs import asdict

from thresher.core.handlers import AnyHandler
from thresher.core.intake import Taken
from thresher.core.messages import DeadRow
from thresher.core.times import to_datetime
from thresher.stores import parking, publish, receipts
from thresher.stores.protocol import Database, Transaction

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
) -> list[DeadRow]:
    """Store all or none, less the repeats of a token. Returns the letters that were new."""
    drafts, letters = taken
    with database.publish(False) as tx:
        receipts.add(tx, new_receipts)
        publish.insert(tx, drafts)
        new = _drop_repeats(tx, letters)
        for letter in new:
            # It has no key, so nothing will tell whether a newer value has been handled since.
            superseded = int(bool(handlers[letter.queue].coalesce_by))
            tx.run("add_rejected", superseded=superseded, **asdict(letter))
    return new


def _drop_repeats(tx: Transaction, letters: Sequence[tuple[str | None, DeadRow]]) -> list[DeadRow]:
    unseen = set()
    if tokens := sorted({token for token, _ in letters if token}):
        tx.run("forget_ids", tokens=tokens)
        unseen = {token for (token,) in tx.run("remember_ids", tokens=tokens, copies=1)}
        parking.remove(tx, [], list(unseen))  # a letter is settled from the start
    new = []
    for token, letter in letters:
        if token is None or token in unseen:
            unseen.discard(token)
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
