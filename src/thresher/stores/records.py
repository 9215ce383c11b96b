"""The failure policy's state, to and from its rows."""

import secrets
from collections.abc import Sequence

import msgspec

from thresher.core.policy.pacing import Scope
from thresher.core.policy.state import Batch, Health
from thresher.stores.protocol import Record, Transaction

# A scope with no batch left forgets its failures after this long.
HEALTH_MEMORY = 3600

_encode = msgspec.json.Encoder().encode
_decode_health = msgspec.json.Decoder(Health).decode
read_batch = msgspec.json.Decoder(Batch).decode
read_keys = msgspec.json.Decoder(list[str]).decode


def new_id() -> str:
    return secrets.token_hex(16)


def read_health(text: str | None) -> Health:
    return _decode_health(text) if text else Health()


def read_scope(record: Record) -> Scope:
    name, health, oldest, newest, full, lost, *times = record
    return Scope(name, read_health(health), oldest, newest, bool(full), bool(lost), *times)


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
        tick=batch.tick,
        key=key,
        keys=_encode(keys).decode(),
        members=sum(map(len, batch.items)),
        calling=calling,
        last_seq=batch.items[-1][-1],
        batch=_encode(batch).decode(),
    )
    return batch_id
