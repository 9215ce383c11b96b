"""Stored batches: those that wait for a retry or a probe's next step, and suspects."""

import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thresher.core.policy.state import Batch, Suspect
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue.rows import Line

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Batch).decode


class Stored(NamedTuple):
    id: str
    scope: str
    batch: Batch
    woken: bool  # a suspect whose trouble seems to be over


class Size(NamedTuple):
    id: str
    members: int


class New(NamedTuple):
    scope: str
    batch: Batch
    key: str | None = None  # a newer value of this key replaces it


class _Record(Struct):
    """A row. `batch` is all that the policy reads, and the other columns are for queries."""

    id: str
    queue: str
    scope: str
    state: str
    priority: int
    due_at: float
    failure_seq: int
    key: str | None
    members: int
    last_seq: int
    suspects: int
    failing_since: float | None
    awaits: str
    soon_at: float
    pass_at: float | None
    dead_at: float
    apart: int
    deferred_since: float | None
    deferred: str | None
    batch: str


def new_id() -> str:
    return secrets.token_hex(16)


def new_ids() -> Iterator[str]:
    """For many. Asking the system for each by itself would be a tenth of a quick call's cost."""
    while True:
        digits = secrets.token_hex(2048)
        for at in range(0, len(digits), 32):
            yield digits[at : at + 32]


def add(tx: Transaction, queue: str, new: Iterable[New]) -> None:
    records = []
    for scope, batch, key in new:
        wakes = batch.stage if isinstance(batch.stage, Suspect) else Suspect()
        since = batch.deferral.since if batch.deferral and batch.is_deferred else None
        record = _Record(
            new_id(), queue, scope, "suspect" if batch.suspect else "waiting", batch.priority,
            batch.due_at, batch.failure_seq, key, sum(map(len, batch.items)), batch.items[-1][-1],
            batch.suspects if batch.suspect else 0, batch.failing_since, batch.error,
            wakes.soon_at, wakes.pass_at, batch.dead_at, int(batch.runs_apart),
            since, None if since is None else _encode(batch.members).decode(),
            _encode(batch).decode(),
        )  # fmt: skip
        records.append(record)
    tx.send_many("add_batches", records)


def drop(tx: Transaction, ids: list[str]) -> None:
    tx.send("drop_batches", ids=ids)


def move(tx: Transaction, id: str, queue: str, batch: Batch) -> None:
    text = _encode(batch).decode()
    tx.send("move_batch", id=id, queue=queue, failure_seq=batch.failure_seq, batch=text)


def set_priority(tx: Transaction, stored: Stored, priority: int) -> None:
    text = _encode(replace(stored.batch, priority=priority)).decode()
    tx.send("set_batch_priority", id=stored.id, priority=priority, batch=text)


def below(tx: Transaction, line: Line, limit: int) -> list[Stored]:
    """The scope's batches of a lower priority."""
    return list(map(_stored, tx.run("batches_below", limit=limit, **line.where)))


def get(tx: Transaction, id: str) -> Stored:
    return _stored(tx.run("batch", id=id)[0])


def next_waiting(tx: Transaction, line: Line) -> Stored:
    return _stored(_offered(tx, "next_waiting", line)[0])


def failed_last(tx: Transaction, line: Line, failure_seq: int) -> Stored | None:
    """The batch of the scope's latest failure, if it waits and is due."""
    return next(map(_stored, _offered(tx, "failed_last", line, failure_seq=failure_seq)), None)


def due_waiting(tx: Transaction, line: Line, limit: int) -> list[Size]:
    """The newest first."""
    return list(map(Size._make, _offered(tx, "due_waiting", line, limit=limit)))


def of_queue(tx: Transaction, queue: str) -> list[Stored]:
    return list(map(_stored, tx.run("batches_of_queue", queue=queue)))


def oldest_suspect(tx: Transaction, line: Line) -> Stored:
    return _stored(_offered(tx, "oldest_suspect", line)[0])


def due_suspects(tx: Transaction, line: Line, limit: int) -> list[Stored]:
    return list(map(_stored, _offered(tx, "due_suspects", line, limit=limit)))


def suspects_of_keys(
    tx: Transaction, queue: str, scope: str, keys: Iterable[str | None]
) -> list[Batch]:
    found = tx.run("suspects_of_keys", queue=queue, scope=scope, keys=list(keys))
    return [_decode(batch) for (batch,) in found]


def drop_suspects(tx: Transaction, queue: str, scope: str, keys: list[str]) -> dict[str, Batch]:
    dropped = tx.run("drop_suspects", queue=queue, scope=scope, keys=keys)
    return {key: _decode(batch) for key, batch in dropped}


def wake_after_pass(tx: Transaction, queue: str, scope: str, failure_seq: int) -> None:
    """Wake the suspects that await any pass, and last failed before this one began."""
    tx.send("wake_after_pass", queue=queue, scope=scope, failure_seq=failure_seq)


def wake_after_recovery(tx: Transaction, queue: str, error: str) -> None:
    tx.send("wake_after_recovery", queue=queue, error=error)


def queues_due_apart(database: Database, queues: list[str]) -> list[str]:
    """Those of these that have a batch due which must run apart from other calls."""
    with database.read_indexed() as tx:
        return [queue for (queue,) in tx.run("queues_due_apart", queues=queues)]


def _offered(tx: Transaction, statement: str, line: Line, **parameters: int) -> list[Record]:
    return tx.run(statement, role=line.role.value, **line.where, **parameters)


def _stored(record: Record) -> Stored:
    id, scope, batch, due_at, woken = record  # making a batch due writes only its column
    return Stored(id, scope, replace(_decode(batch), due_at=due_at), bool(woken))
