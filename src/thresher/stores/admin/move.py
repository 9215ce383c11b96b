"""Giving a renamed handler its old queue, in one transaction.

Rows keep their places, so the two queues merge in the order of publishing. Batches move whole,
unless that would let a row run before an older one of its key from the other queue.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.errors import ConfigError, ThresherError
from thresher.core.handlers import AnyHandler
from thresher.core.intake import RAW
from thresher.core.policy.state import FOREVER, WELL, Batch, Health
from thresher.stores.protocol import Transaction
from thresher.stores.queue import batches, healths, leases, rows, states
from thresher.stores.queue.listeners import LISTENERS
from thresher.stores.store import Store


class Moved(NamedTuple):
    messages: int
    dead: int


def move(store: Store, old: str, handler: AnyHandler, force: bool) -> Moved:
    new = handler.name
    leases.reap(store.database)  # there may be no worker left to free those of one that died
    with store.database.write(min(old, new)) as tx:
        tx.lock(max(old, new))
        if any(lease.fate is None for lease in leases.of_queue(tx, old)):
            raise _busy(old, f"{old} has running calls")
        _check_classes(tx, old, handler, force)
        for queue in (old, new):
            _store_lost_calls(tx, queue)
        overtaking = {old: _overtaking(tx, old, new), new: _overtaking(tx, new, old)}
        for queue, scopes in overtaking.items():
            _release(tx, queue, scopes)
        _move_batches(tx, old, new)
        _move_pause(tx, old, new)
        for listener in LISTENERS:
            listener.moved(tx, old, new)
        moved = Moved(*tx.run("count_queue", queue=old)[0])
        tx.run("move_messages", old=old, new=new)
        tx.run("move_failures", old=old, new=new)
        tx.run("move_dead", old=old, new=new)
    return moved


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


def _store_lost_calls(tx: Transaction, queue: str) -> None:
    """Afterwards every row in a batch is held, and only running calls have a lease."""
    leases.mark(tx, queue)
    lost = [lease for lease in leases.of_queue(tx, queue) if lease.fate is not None]
    leases.drop_lost(tx, queue, lost)
    calls = [batches.New(lease.scope, batch) for lease in lost for batch in lease.as_batches()]
    batches.add(tx, queue, calls)


def _overtaking(tx: Transaction, queue: str, other: str) -> dict[str, set[str]]:
    scopes = defaultdict(set)
    if tx.run("has_held_keys", queue=queue):
        for scope, key in tx.run("overtaking_keys", queue=queue, other=other):
            scopes[scope].add(key)
    return dict(scopes)


def _release(tx: Transaction, queue: str, scopes: dict[str, set[str]]) -> None:
    """Put these keys' held rows back in line. A batch goes back whole, so its other keys do too."""
    held = {
        stored.id: (stored, _keys(tx, stored.batch))
        for stored in batches.of_queue(tx, queue)
        if stored.scope in scopes
    }
    while hit := [(stored, keys) for stored, keys in held.values() if keys & scopes[stored.scope]]:
        for stored, keys in hit:
            del held[stored.id]
            scopes[stored.scope] |= keys
            batches.drop(tx, [stored.id])
            states.requeue(tx, stored.batch.members)
    for lease in leases.of_queue(tx, queue):
        if any(_keys(tx, batch) & scopes.get(lease.scope, set()) for batch in lease.calls):
            raise _busy(queue, f"{queue} is running newer messages of the same keys")
    for scope, keys in scopes.items():
        tx.run("release_keys", queue=queue, scope=scope, keys=list(keys))


def _keys(tx: Transaction, batch: Batch) -> set[str]:
    return set(rows.keys(tx, batch.members)().values())


def _move_batches(tx: Transaction, old: str, new: str) -> None:
    """Each scope counts its own failures, so what failed under the old name counts as failing now.

    Otherwise a pass from long ago in the new queue could help to convict a suspect.
    """
    moving = batches.of_queue(tx, old)
    olds, news = healths.of_scopes(tx, old)(), healths.of_scopes(tx, new)()
    merged = {}
    for scope in olds.keys() | {stored.scope for stored in moving}:
        before = news.get(scope, WELL)
        both = _merged(olds.get(scope, WELL), before)
        merged[scope] = replace(both, failure_seq=before.failure_seq + 1)
    healths.save_scopes(tx, new, merged)
    for stored in moving:
        seq = merged[stored.scope].failure_seq
        batches.move(tx, stored.id, new, replace(stored.batch, failure_seq=seq))
    tx.run("forget_scopes", queue=old)


def _move_pause(tx: Transaction, old: str, new: str) -> None:
    """A pause by hand stays with the old name, whose workers may still be up. A tenant's was not
    made for the move, so it goes along too."""
    left, before = healths.of_queue(tx, old), healths.of_queue(tx, new)
    by_hand = left.paused_until >= FOREVER
    carried = replace(left, paused_until=0) if by_hand else left
    healths.save_queue(tx, new, before, _merged(carried, before))
    stays = Health(paused_until=FOREVER if by_hand else 0, paused_tenants=left.paused_tenants)
    healths.save_queue(tx, old, left, stays)


def _merged(old: Health, new: Health) -> Health:
    return replace(
        new,
        recovered=old.recovered | new.recovered,
        paused_until=max(old.paused_until, new.paused_until),
        paused_tenants=old.paused_tenants | new.paused_tenants,
        error=new.error or old.error,
    )
