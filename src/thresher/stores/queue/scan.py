"""Finding the scopes that have work. It takes no lock, so a claim checks again."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from thresher.core.policy.state import Health, Policy, Scope
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue import healths


class QueueState(NamedTuple):
    now: float
    health: Health
    busy: bool  # it has ready rows, batches or lost leases
    wake_at: float | None  # when its next delayed row is due


def queue_states(database: Database, queues: list[str]) -> dict[str, QueueState]:
    """The one statement that an idle worker repeats."""
    with database.read_indexed() as tx:
        return {
            queue: QueueState(now, healths.decode(health), bool(busy), wake_at)
            for queue, now, health, busy, wake_at in tx.run("queue_states", queues=queues)
        }


def page(
    tx: Transaction,
    policy: Policy,
    first: str,
    limit: int,
    queue: Health,
    now: float,
    trusted: Container[str],
) -> Callable[[], list[Scope]]:
    """From a name on, the scopes that have anything to offer."""
    found = tx.send("scopes", first=first, limit=limit, **_parameters(policy, queue, now, True))
    return lambda: [_scope(record, trusted) for record in found()]


def named(
    tx: Transaction,
    policy: Policy,
    names: list[str],
    queue: Health,
    now: float,
    trusted: Container[str],
    with_rows: bool = True,
) -> Callable[[], list[Scope]]:
    """Without rows, `oldest` and `full` are left for a caller that reads the rows anyway."""
    if not names:
        return list
    found = tx.send("named_scopes", scopes=names, **_parameters(policy, queue, now, with_rows))
    return lambda: [_scope(record, trusted) for record in found()]


def newest_scopes(database: Database, queue: str, limit: int) -> list[str]:
    """Of those with no failure on record, the ones whose ready messages arrived last."""
    with database.read_indexed() as tx:
        return [name for (name,) in tx.run("newest_scopes", queue=queue, first="", limit=limit)]


def _parameters(policy: Policy, queue: Health, now: float, with_rows: bool) -> dict[str, Any]:
    handler = policy.handler
    return {
        "queue": handler.name,
        "size": handler.size,
        "max_weight": handler.max_weight and float(handler.max_weight),
        "ripe_before": now + 1 if policy.mode.draining else now - handler.max_wait,
        "troubled": bool(queue.run.failures or queue.throttle),
        "with_rows": with_rows,
    }


def _scope(record: Record, trusted: Container[str]) -> Scope:
    name, health, oldest, newest, full, lost, resume_at, suspect_at, since = record
    return Scope(
        name, healths.decode(health), oldest, newest, bool(full), bool(lost), resume_at, suspect_at,
        since, name in trusted,
    )  # fmt: skip
