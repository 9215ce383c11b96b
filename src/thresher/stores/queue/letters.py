"""Storing dead letters. A long error text that several share is stored once, with their count."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import asdict

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow, Draft, Position, Row, position
from thresher.core.settlement import Settlement
from thresher.core.versions import by_version, is_lower
from thresher.stores.protocol import Transaction
from thresher.stores.queue.batches import new_id
from thresher.stores.queue.listener import Changes, Listener

SHORT_TEXT = 100

Value = Row | DeadRow
_Text = tuple[str, str]  # an error and its traceback
_text = attrgetter("error", "traceback")
_cause = attrgetter("error_type", "error", "traceback", "reason")


class _Run(Struct, gc=False):
    """Rows that died one after another, and alike."""

    seqs: str
    tenant: str | None
    error_type: str
    error: str
    traceback: str
    error_id: str | None
    reason: str
    counted: int
    failed_at: float


class _Shared(Struct):
    id: str
    letters: int
    error: str
    traceback: str


class _Released(Struct):
    id: str
    letters: int


def add_settled(tx: Transaction, settlements: Sequence[Settlement]) -> None:
    """A letter that no hook has seen is copied from its row, so its body is not sent back."""
    plain = [s for s in settlements if not s.hooked]
    add(tx, [letter for s in settlements if s.hooked for letter in s.letters])
    shared, runs = _share_texts(tx, [letter for s in plain for letter in s.letters]), []
    for s in plain:
        seqs = (row.seq for row in s.lease.rows if row.seq in s.verdict.dead)
        for _, alike in groupby(s.letters, _cause):
            first, *rest = alike
            error_id = shared.get(_text(first))
            error, traceback = ("", "") if error_id else (first.error, first.traceback)
            run = _Run(
                json.dumps(list(islice(seqs, 1 + len(rest)))), first.tenant, first.error_type,
                error, traceback, error_id, first.reason, int(s.verdict.counted), first.failed_at,
            )  # fmt: skip
            runs.append(run)
    tx.send_many("add_dead_from_rows", runs)


def add(tx: Transaction, letters: Sequence[DeadRow], superseded: Iterable[str] = ()) -> None:
    """Store whole letters. Those of the queues in `superseded` are marked so."""
    shared = _share_texts(tx, letters)
    for letter in letters:
        fields = asdict(letter)
        if error_id := shared.get(_text(letter)):
            fields.update(error="", traceback="")
        tx.send("add_dead", superseded=int(letter.queue in superseded), error_id=error_id, **fields)


def delete(tx: Transaction, numbers: list[int]) -> int:
    """Delete letters, and the texts that no other shares. Returns how many there were."""
    deleted = Counter(error_id for (error_id,) in tx.run("delete_dead", numbers=numbers))
    if ids := sorted(filter(None, deleted)):
        tx.send_many("release_errors", [_Released(id, deleted[id]) for id in ids])
        tx.send("delete_unused_errors", ids=ids)
    return deleted.total()


def supersede(tx: Transaction, handler: AnyHandler, values: Mapping[str, Sequence[Value]]) -> None:
    """Mark the letters that are older than a value of their key. `values` are by scope, in order.

    A letter may be the newer one: it has a higher version, or an operator took it out of turn.
    """
    newest = {
        scope: {one.key: one for one in (by_version(its) if handler.version_by else its)}
        for scope, its in values.items()
        if its
    }
    found = {
        scope: tx.send("values_of_letters", queue=handler.name, scope=scope, keys=list(by_key))
        for scope, by_key in newest.items()
    }
    older = [
        number
        for scope, letters in found.items()
        for number, key, version, sort_time, seq in letters()
        if _is_older(handler, version, (sort_time, seq), newest[scope][key])
    ]
    if older:
        tx.send("supersede", numbers=older)


def _copies(tx: Transaction, changes: Changes) -> list[Draft]:
    if not (copies_of := changes.recording.copies_of):
        return []
    letters = (letter for ending in changes.endings for letter in ending.letters.values())
    return [draft for letter in letters for draft in copies_of(letter)]


def _is_older(handler: AnyHandler, version: str | None, stood_at: Position, value: Value) -> bool:
    if handler.version_by and value.version is not None:
        if is_lower(version, value.version):
            return True
        if is_lower(value.version, version):
            return False
    return stood_at < position(value)


def _share_texts(tx: Transaction, letters: Sequence[DeadRow]) -> dict[_Text, str]:
    shared = [
        _Shared(new_id(), count, error, traceback)
        for (error, traceback), count in Counter(map(_text, letters)).items()
        if count > 1 and len(error) + len(traceback) > SHORT_TEXT
    ]
    tx.send_many("add_errors", shared)
    return {(text.error, text.traceback): text.id for text in shared}


LISTENER = Listener(closing=_copies)
