"""The stored health of a handler and its scopes. One that has never failed has no row."""

from collections.abc import Callable, Iterable

import msgspec
from msgspec import Struct

from thresher.core.policy.state import WELL, Health
from thresher.stores.protocol import Transaction

# A scope with no batch left forgets its failures after this long.
MEMORY = 3600

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Health).decode


class _Record(Struct):
    queue: str
    scope: str
    health: str
    keep_until: float


def decode(text: str | None) -> Health:
    return _decode(text) if text else WELL


def of_queue(tx: Transaction, queue: str) -> Health:
    return decode(next((text for (text,) in tx.run("queue_health", queue=queue)), None))


def of_scopes(
    tx: Transaction, queue: str, scopes: Iterable[str] | None = None
) -> Callable[[], dict[str, Health]]:
    """Of these scopes, or of all. It leaves out those that have no row."""
    if scopes is None:
        found = tx.send("all_scope_healths", queue=queue)
    else:
        found = tx.send("scope_healths", queue=queue, scopes=list(scopes))
    return lambda: {scope: _decode(health) for scope, health in found() if health}


def save_queue(tx: Transaction, queue: str, old: Health, new: Health) -> None:
    if new != old:
        tx.send("save_queue", queue=queue, health=_encode(new).decode())


def save_scopes(tx: Transaction, queue: str, changed: dict[str, Health]) -> None:
    records = [
        _Record(queue, scope, _encode(health).decode(), max(tx.now + MEMORY, health.paused_until))
        for scope, health in changed.items()
    ]
    tx.send_many("save_scopes", records)


def purge(tx: Transaction, queue: str) -> None:
    tx.send("purge_scopes", queue=queue)
