"""Pausing and resuming a handler by hand, on every worker."""

import threading

from msgspec.structs import replace

from thresher.core.policy.state import Health, Mode
from thresher.stores.admin.status import FOREVER, QueueStatus
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import batches, healths, leases
from thresher.stores.queue.room import START_WITHIN


def pause(database: Database, queue: str) -> None:
    """No call begins after this returns. Those that are running finish."""
    with database.write(queue) as tx:
        health = healths.of_queue(tx, queue)
        healths.save_queue(tx, queue, health, replace(health, paused_until=FOREVER))
        leased_ahead = leases.any_ahead(tx, queue)
    if leased_ahead:  # by then each has started or gone back
        database.clock.wait(threading.Event(), START_WITHIN)


def resume(database: Database, queue: str) -> None:
    """End every pause of the handler and its scopes, and try what is failing at once."""
    with database.write(queue) as tx:
        health = healths.of_queue(tx, queue)
        healths.save_queue(tx, queue, health, _due(health))
        scopes = healths.of_scopes(tx, queue)()
        healths.save_scopes(tx, queue, {s: _due(h) for s, h in scopes.items() if h != _due(h)})
        _end_backoffs(tx, queue)


def skip_waits(database: Database, queue: str, mode: Mode) -> None:
    """As a drain begins, make due what its mode does not wait for."""
    if mode.give_up or mode.skip_retry_for:
        with database.write(queue) as tx:
            if mode.give_up:
                _end_backoffs(tx, queue)
            else:
                tx.run("make_suspects_due", queue=queue, all=0)


def _end_backoffs(tx: Transaction, queue: str) -> None:
    """And Retry-Afters. A rule's delays stand."""
    tx.run("make_suspects_due", queue=queue, all=1)
    waiting = [stored for stored in batches.of_queue(tx, queue) if not stored.batch.suspect]
    later = [s.id for s in waiting if s.batch.due_at > tx.now and not s.batch.by_rule]
    tx.run("make_batches_due", ids=later)


def is_paused(queue: QueueStatus) -> bool:
    """Whether the handler waits for `resume`."""
    return any(scope.next_try is None for scope in queue.scopes)


def is_unattended(queue: QueueStatus) -> bool:
    """Whether messages wait for a worker, and not because someone wants them to."""
    return queue.oldest_age is not None and not queue.workers and not is_paused(queue)


def _due(health: Health) -> Health:
    # The count of failures stays, so an outage that is not over costs one more call.
    return replace(health, paused_until=0, next_try=0)
