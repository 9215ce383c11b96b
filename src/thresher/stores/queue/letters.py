"""Storing dead letters. A long error text that several share is stored once, with their count."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from thresher.core.messages import DeadRow
from thresher.stores.protocol import Transaction
from thresher.stores.queue.batches import new_id

SHORT_TEXT = 100

_Text = tuple[str, str]  # an error and its traceback


class _Moved(Struct, gc=False):
    seq: int
    tenant: str | None
    error_type: str
    error: str
    traceback: str
    error_id: str | None
    reason: str
    attempts: int
    failed_at: float


class _Shared(Struct):
    id: str
    letters: int
    error: str
    traceback: str


class _Released(Struct):
    id: str
    letters: int


def add_from_rows(tx: Transaction, seqs: Iterable[int], letters: Sequence[DeadRow]) -> None:
    """Store letters that are just as their rows are. The bodies need not be sent back."""
    shared, records = _share_texts(tx, letters), []
    for seq, letter in zip(seqs, letters, strict=True):
        error_id = shared.get((letter.error, letter.traceback))
        error, traceback = ("", "") if error_id else (letter.error, letter.traceback)
        record = _Moved(
            seq, letter.tenant, letter.error_type, error, traceback, error_id, letter.reason,
            letter.attempts, letter.failed_at,
        )  # fmt: skip
        records.append(record)
    tx.send_many("add_dead_from_rows", records)


def add(tx: Transaction, letters: Sequence[DeadRow], superseded: Iterable[str] = ()) -> None:
    """Store whole letters. Those of the queues in `superseded` are marked so."""
    shared = _share_texts(tx, letters)
    for letter in letters:
        fields = asdict(letter)
        if error_id := shared.get((letter.error, letter.traceback)):
            fields.update(error="", traceback="")
        tx.send("add_dead", superseded=int(letter.queue in superseded), error_id=error_id, **fields)


def delete(tx: Transaction, numbers: list[int]) -> int:
    """Delete letters, and the texts that no other shares. Returns how many there were."""
    deleted = Counter(error_id for (error_id,) in tx.run("delete_dead", numbers=numbers))
    if ids := sorted(filter(None, deleted)):
        tx.send_many("release_errors", [_Released(id, deleted[id]) for id in ids])
        tx.send("delete_unused_errors", ids=ids)
    return deleted.total()


def _share_texts(tx: Transaction, letters: Sequence[DeadRow]) -> dict[_Text, str]:
    shared = [
        _Shared(new_id(), count, error, traceback)
        for (error, traceback), count in Counter([(x.error, x.traceback) for x in letters]).items()
        if count > 1 and len(error) + len(traceback) > SHORT_TEXT
    ]
    tx.send_many("add_errors", shared)
    return {(text.error, text.traceback): text.id for text in shared}
