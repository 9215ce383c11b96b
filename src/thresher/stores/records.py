"""The failure policy's state, to and from its rows."""

import secrets
from collections.abc import Container, Sequence

import msgspec

from thresher.core.policy.state import Batch, Health, Scope
from thresher.stores.protocol import Record, Transaction

# A scope with no batch left forgets its failures after this long.
HEALTH_MEMORY = 3600

_HEALTHY = Health()
_encode = msgspec.json.Encoder().encode
_decode_health = msgspec.json.Decoder(Health).decode
read_batch = msgspec.json.Decoder(Batch).decode
read_keys = msgspec.json.Decoder(list[str]).decode


def new_id() -> str:
    return secrets.token_hex(16)


def read_health(text: str | None) -> Health:
    return _decode_health(text) if text else _HEALTHY


def read_scope(record: Record, trusted: Container[str]) -> Scope:
    name, health, oldest, newest, full, lost, resume_at, suspect_at, since = record
    return Scope(
        name, read_health(health), oldest, newest, bool(full), bool(lost), resume_at, suspect_at,
        since, name in trusted,
    )  # fmt: skip


def save_scope_health(tx: Transaction, queue: str, scope: str, old: Health, new: Health) -> None:
    # A scope that has never failed has no row, so healthy traffic writes nothing here.
    if new != old:
        keep_until = max(tx.now + HEALTH_MEMORY, new.paused_until)
        health = _encode(new).decode()
        tx.run("save_scope", queue=queue, scope=scope, health=health, keep_until=keep_until)


def save_queue_health(tx: Transaction, queue: str, old: Health, new: Health) -> None:
    if new != old:
        tx.run("save_queue", queue=queue, health=_encode(new).decode())


def add_batch(
    tx: Transaction,
    queue: str,
    scope: str,
    batch: Batch,
    *,
    key: str | None = None,
    owner: str | None = None,
    lease: float = 0,
    calling: int = 0,
    loose: bool = False,
    keys: Sequence[str] = (),
) -> str:
    """Store a batch under a new id. That id is the fence: a lease is valid while it exists."""
    batch_id = new_id()
    tx.run(
        "add_batch",
        id=batch_id,
        queue=queue,
        scope=scope,
        state="running" if owner else "suspect" if batch.suspect else "waiting",
        owner=owner,
        loose=int(loose),
        due_at=tx.now + lease if owner else batch.due_at,
        failure_seq=batch.failure_seq,
        key=key,
        keys=_encode(keys).decode(),
        members=sum(map(len, batch.items)),
        calling=calling,
        last_seq=batch.items[-1][-1],
        suspects=len(batch.items) if batch.suspect else 0,
        failing_since=batch.failing_since,
        awaits=batch.awaits,
        soon_at=batch.soon_at,
        dead_at=batch.dead_at,
        batch=_encode(batch).decode(),
    )
    return batch_id
