"""Giving a renamed handler its old queue, in one transaction.

Rows keep their places, so the two queues merge in the order of publishing. Batches move whole,
unless that would let a row run before an older one of its key from the other queue.
"""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from thresher.core.errors import ConfigError, ThresherError
from thresher.core.handlers import AnyHandler
from thresher.core.intake import RAW
from thresher.core.policy.state import Batch, Health
from thresher.stores import parking, records
from thresher.stores.pausing import queue_health, scope_healths
from thresher.stores.protocol import Transaction
from thresher.stores.status import FOREVER
from thresher.stores.store import Store


class Moved(NamedTuple):
    messages: int
    dead: int


class _Stored(NamedTuple):
    id: str
    scope: str
    running: bool
    loose: bool
    batch: Batch

    @property
    def seqs(self) -> list[int]:
        return list(chain.from_iterable(self.batch.items))


def move(store: Store, old: str, handler: AnyHandler, force: bool) -> Moved:
    new = handler.name
    store.reap()  # there may be no worker left to free the leases of one that died
    with store.database.write(min(old, new)) as tx:
        tx.lock(max(old, new))
        if any(stored.running for stored in _batches(tx, old)):
            raise _busy(old, f"{old} has running calls")
        _check_classes(tx, old, handler, force)
        for queue in (old, new):
            _hold_loose_rows(tx, queue)
        overtaking = {old: _overtaking(tx, old, new), new: _overtaking(tx, new, old)}
        for queue, scopes in overtaking.items():
            _release(tx, queue, scopes)
        _move_batches(tx, old, new)
        _move_pause(tx, old, new)
        # A settlement counts an id once, even if its batch has both queues' copies of the message.
        if tokens := [token for (token,) in tx.run("shared_tokens", old=old, new=new)]:
            tx.run("clear_tokens", queue=old, tokens=tokens)
            parking.remove(tx, [], tokens)
        moved = Moved(*tx.run("count_queue", queue=old)[0])
        tx.run("move_messages", old=old, new=new)
        tx.run("move_dead", old=old, new=new)
    return moved


def _batches(tx: Transaction, queue: str) -> list[_Stored]:
    return [
        _Stored(batch_id, scope, state == "running", bool(loose), records.read_batch(batch))
        for batch_id, scope, state, loose, batch in tx.run("batches_of_queue", queue=queue)
    ]


def _busy(queue: str, cause: str) -> ThresherError:
    return ThresherError(
        f"Nothing was moved, because {cause}. Stop its workers or run `thresher pause` on {queue}, "
        "and try again when the calls have ended."
    )


def _check_classes(tx: Transaction, old: str, handler: AnyHandler, force: bool) -> None:
    """Decoding proves little, for unknown fields are ignored: a refund may pass for a charge."""
    taken = {cls.__name__ for cls in handler.classes}
    for (kind,) in tx.run("kinds_of_queue", queue=old):
        name = kind.removeprefix("*")
        may_be_renamed = name != kind and len(taken) == 1
        if name not in taken and not kind.startswith(RAW) and not (force and may_be_renamed):
            hint = " If the class was renamed too, pass --force." if may_be_renamed else ""
            raise ConfigError(
                f"Nothing was moved, because {old} holds {name} messages and {handler.name} takes "
                f"{' or '.join(sorted(taken))}. Name the handler that replaces {old}.{hint}"
            )


def _hold_loose_rows(tx: Transaction, queue: str) -> None:
    for stored in _batches(tx, queue):
        if stored.loose:
            tx.run("tighten_batches", queue=queue, scope=stored.scope)
            tx.run("set_state", state="held", seqs=stored.seqs)


def _overtaking(tx: Transaction, queue: str, other: str) -> dict[str, set[str]]:
    scopes = defaultdict(set)
    if tx.run("has_held_keys", queue=queue):
        for scope, key in tx.run("overtaking_keys", queue=queue, other=other):
            scopes[scope].add(key)
    return dict(scopes)


def _release(tx: Transaction, queue: str, scopes: dict[str, set[str]]) -> None:
    """Put these keys' held rows back in line. A batch goes back whole, so its other keys do too."""
    batches = {
        stored.id: (stored, {key for _, key in tx.run("keys", seqs=stored.seqs)})
        for stored in _batches(tx, queue)
        if stored.scope in scopes
    }
    while hit := [(b, keys) for b, keys in batches.values() if keys & scopes[b.scope]]:
        for stored, keys in hit:
            if stored.running:
                raise _busy(queue, f"{queue} is running newer messages of the same keys")
            del batches[stored.id]
            scopes[stored.scope] |= keys
            tx.run("drop_batch", id=stored.id)
            tx.run("set_state", state="ready", seqs=stored.seqs)
    for scope, keys in scopes.items():
        tx.run("release_keys", queue=queue, scope=scope, keys=list(keys))


def _move_batches(tx: Transaction, old: str, new: str) -> None:
    """Each scope counts its own failures, so what failed under the old name counts as failing now.

    Otherwise a pass from long ago in the new queue could help to convict a suspect.
    """
    batches = _batches(tx, old)
    olds, news = scope_healths(tx, old), scope_healths(tx, new)
    seqs = {}
    for scope in olds.keys() | {stored.scope for stored in batches}:
        before = news.get(scope, Health())
        seqs[scope] = before.failure_seq + 1
        after = replace(_merged(olds.get(scope, Health()), before), failure_seq=seqs[scope])
        records.save_scope_health(tx, new, scope, before, after)
    for stored in batches:
        seq = seqs[stored.scope]
        batch = msgspec.json.encode(replace(stored.batch, failure_seq=seq)).decode()
        tx.run("move_batch", id=stored.id, new=new, failure_seq=seq, batch=batch)
    tx.run("forget_scopes", queue=old)


def _move_pause(tx: Transaction, old: str, new: str) -> None:
    """A pause by hand stays with the old name, whose workers may still be up."""
    left, before = queue_health(tx, old), queue_health(tx, new)
    by_hand = left.paused_until >= FOREVER
    carried = replace(left, paused_until=0) if by_hand else left
    records.save_queue_health(tx, new, before, _merged(carried, before))
    records.save_queue_health(tx, old, left, Health(paused_until=FOREVER if by_hand else 0))


def _merged(old: Health, new: Health) -> Health:
    return replace(
        new,
        recovered=old.recovered | new.recovered,
        paused_until=max(old.paused_until, new.paused_until),
        error=new.error or old.error,
    )
