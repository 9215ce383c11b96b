"""Pausing and resuming a handler by hand, on every worker."""

from msgspec.structs import replace

from thresher.core.policy.state import Health, Mode
from thresher.stores import records
from thresher.stores.protocol import Database, Transaction
from thresher.stores.status import FOREVER, QueueStatus


def pause(database: Database, queue: str) -> None:
    """No call begins after this returns. Those that are running finish."""
    with database.write(queue) as tx:
        health = queue_health(tx, queue)
        records.save_queue_health(tx, queue, health, replace(health, paused_until=FOREVER))


def resume(database: Database, queue: str) -> None:
    """End every pause of the handler and its scopes, and try what is failing at once."""
    with database.write(queue) as tx:
        health = queue_health(tx, queue)
        records.save_queue_health(tx, queue, health, _due(health))
        for scope, health in scope_healths(tx, queue).items():
            records.save_scope_health(tx, queue, scope, health, _due(health))
        _hurry(tx, queue)


def skip_waits(database: Database, queue: str, mode: Mode) -> None:
    """As a drain begins, make due what its mode does not wait for."""
    if mode.give_up or mode.skip_retry_for:
        with database.write(queue) as tx:
            if mode.give_up:
                _hurry(tx, queue)
            else:
                tx.run("hurry_suspects", queue=queue, all=0)


def _hurry(tx: Transaction, queue: str) -> None:
    """End backoffs and Retry-Afters. A rule's delays stand."""
    tx.run("hurry_suspects", queue=queue, all=1)
    waiting = tx.run("waiting_batches", queue=queue)
    tx.run(
        "hurry_batches", ids=[id for id, batch in waiting if not records.read_batch(batch).by_rule]
    )


def is_paused(queue: QueueStatus) -> bool:
    """Whether the handler waits for `resume`."""
    return any(scope.next_try is None for scope in queue.scopes)


def is_unattended(queue: QueueStatus) -> bool:
    """Whether messages wait for a worker, and not because someone wants them to."""
    return queue.oldest_age is not None and not queue.workers and not is_paused(queue)


def queue_health(tx: Transaction, queue: str) -> Health:
    return records.read_health(tx.run("healths", queue=queue, scope="")[0][1])


def scope_healths(tx: Transaction, queue: str) -> dict[str, Health]:
    found = tx.run("scope_healths", queue=queue)
    return {scope: records.read_health(health) for scope, health in found}


def _due(health: Health) -> Health:
    # The count of failures stays, so an outage that is not over costs one more call.
    return replace(health, paused_until=0, next_try=0)
