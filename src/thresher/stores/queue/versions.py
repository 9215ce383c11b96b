"""The highest version that each key has had handled, which is remembered for a day."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from thresher.core.endings import Fate
from thresher.core.keys import tenant_prefix
from thresher.core.messages import Row
from thresher.core.versions import is_lower
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue.listener import Ending, Listener

MEMORY = 86_400


def _ended(tx: Transaction, queue: str, endings: Sequence[Ending]) -> None:
    by_scope: dict[str, dict[str, str]] = defaultdict(dict)
    for one in endings:
        if one.handler and one.handler.version_by and one.call and one.fate is Fate.HANDLED:
            values = {item[-1] for item in one.call.lease.items}
            for row in one.rows:
                if row.seq in values and isinstance(row, Row) and row.key and row.version:
                    by_scope[one.call.lease.scope][row.key] = row.version
    _save(tx, queue, by_scope)


def _moved(tx: Transaction, old: str, new: str) -> None:
    """Of a key that both queues know, the higher version stays, or else the later."""
    higher: dict[str, dict[str, str]] = defaultdict(dict)
    for scope, key, moving, staying, is_later in tx.run("versions_in_both", old=old, new=new):
        if is_lower(staying, moving) or (is_later and not is_lower(moving, staying)):
            higher[scope][key] = moving
    _save(tx, new, higher)
    tx.send("copy_versions", old=old, new=new)
    tx.send("forget_queues_versions", queue=old)


def forget(database: Database, queue: str, tenant: str | None, keys: list[str] | None) -> int:
    """Of a tenant in all its groups, and of these encoded keys. None means all. Gives the count."""
    prefix = "" if tenant is None else tenant_prefix(tenant)
    where = {"queue": queue, "prefix": prefix, "length": len(prefix)}
    with database.write(queue) as tx:
        if keys is None:
            return len(tx.run("forget_versions", **where))
        return len(tx.run("forget_versions_of_keys", keys=keys, **where))


def _purge(database: Database, chunk: int) -> None:
    """Under each queue's lock, because a settlement may be renewing the same rows."""
    while True:
        with database.read_indexed() as tx:
            found = tx.run("queue_with_expired_versions")
        if not found:
            return
        [(queue,)] = found
        with database.write(queue) as tx:
            [(until,)] = tx.run("end_of_expired_versions", limit=chunk)
            tx.send("keep_awaited_versions", queue=queue, until=until or 0.0)
            tx.send("purge_versions", queue=queue, until=until or 0.0)


def _save(tx: Transaction, queue: str, by_scope: Mapping[str, dict[str, str]]) -> None:
    for scope, versions in by_scope.items():
        tx.send("remember_versions", queue=queue, scope=scope, versions=versions, seconds=MEMORY)


LISTENER = Listener(_ended, purge=_purge, moved=_moved)
