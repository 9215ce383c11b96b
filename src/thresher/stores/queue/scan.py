"""Finding the scopes that have work. It takes no lock, so a claim checks again.

It skips through the index, so there is no row for each scope that publishers compete to update.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import zip_longest
from typing import Any, NamedTuple

from thresher.core.policy.state import FOREVER, Health, Policy, Scope
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue import healths
from thresher.stores.queue.room import Turn


class QueueState(NamedTuple):
    now: float
    health: Health
    priorities: Collection[int] = ()  # those that have ready rows, batches or lost leases
    wake_at: float | None = None  # when its next delayed row is due

    @property
    def has_due_rows(self) -> bool:
        """Whether delayed rows wait to be made ready."""
        return self.wake_at is not None and self.wake_at <= self.now


def queue_states(database: Database, queues: list[str]) -> dict[str, QueueState]:
    """The one statement that an idle worker repeats."""
    with database.read_indexed() as tx:
        return states(tx, queues)


def has_ready_rows(tx: Transaction, queue: str, scope: str) -> bool:
    return any(
        tx.run("count_ready", queue=queue, priority=priority, scope=scope, limit=1)[0][0]
        for priority in states(tx, [queue])[queue].priorities
    )


def states(tx: Transaction, queues: list[str]) -> dict[str, QueueState]:
    found = tx.run("queue_states", queues=queues)
    priorities: dict[str, list[int]] = defaultdict(list)
    for queue, priority, *_ in found:
        priorities[queue] += [] if priority is None else [priority]
    return {
        queue: QueueState(now, healths.decode(health), priorities[queue] or [0] * lost, wake_at)
        for queue, priority, now, health, wake_at, lost in found
        if priority is None
    }


def page(
    tx: Transaction, policy: Policy, turn: Turn, state: QueueState, first: str, limit: int
) -> Callable[[], list[Scope]]:
    """From a name on, the scopes that have anything to offer."""
    found = tx.send("scopes", first=first, limit=limit, **_parameters(policy, turn, state, True))
    return lambda: [_scope(record, turn) for record in found()]


def named(
    tx: Transaction,
    policy: Policy,
    turn: Turn,
    state: QueueState,
    names: list[str],
    with_rows: bool = True,
) -> Callable[[], list[Scope]]:
    """Without rows, `oldest` and `full` are left for a caller that reads the rows anyway."""
    if not names:
        return list
    found = tx.send("named_scopes", scopes=names, **_parameters(policy, turn, state, with_rows))
    return lambda: [_scope(record, turn) for record in found()]


def newest_scopes(database: Database, queue: str, priority: int, limit: int) -> list[str]:
    """The ones whose ready messages arrived last. Those with no failure on record alternate with
    those that have one: its cause may be a single bad message, as a newer one would show."""
    where = {"queue": queue, "priority": priority, "first": "", "limit": limit}
    with database.read_indexed() as tx:
        found = [tx.run("newest_scopes", failed=failed, **where) for failed in (False, True)]
    return [record[0] for pair in zip_longest(*found) for record in pair if record]


def _parameters(policy: Policy, turn: Turn, state: QueueState, with_rows: bool) -> dict[str, Any]:
    handler, health = policy.handler, state.health
    never_counts = policy.mode.draining or handler.debounce or turn.eager
    # A debounced scope's newest row says when it is due, and a coalesced one's if it has grown.
    needs_newest = bool(handler.debounce) != bool(handler.coalesce_by)
    return {
        "queue": handler.name,
        "priority": turn.priority,
        "role": policy.mode.role.value,
        "deferred_until": float(policy.mode.started_at) if policy.mode.draining else FOREVER,
        "size": handler.size,
        "max_weight": handler.max_weight and float(handler.max_weight),
        "ripe_before": state.now + 1 if never_counts else state.now - handler.max_wait,
        "with_newest": bool(health.run.failures or health.throttle or needs_newest),
        "with_rows": with_rows,
    }


def _scope(record: Record, turn: Turn) -> Scope:
    name, health, oldest, newest, full, lost, resume_at, suspect_at, since = record
    return Scope(
        name, healths.decode(health), oldest, newest, bool(full), bool(lost), resume_at, suspect_at,
        since, name in turn.trusted, turn.priority, turn.eager,
    )  # fmt: skip
