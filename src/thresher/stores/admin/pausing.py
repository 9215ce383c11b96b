"""Pausing, resuming and hurrying a handler or a tenant by hand, on every worker.

Pauses by hand are kept in the handler's health, which every claim reads under the queue's lock. So
a tenant's pause covers the groups that it has yet to use.
"""

import threading
from collections.abc import Callable, Collection

from msgspec.structs import replace

from thresher.core.keys import decode_scope
from thresher.core.policy.state import FOREVER, Batch, Health, Mode
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import batches, healths, leases
from thresher.stores.queue.room import START_WITHIN


def pause(database: Database, queue: str, tenant: str | None = None) -> None:
    """No call begins after this returns. Those that are running finish."""
    with database.write(queue) as tx:
        health = healths.of_queue(tx, queue)
        if tenant is None:
            paused = replace(health, paused_until=FOREVER)
        else:
            paused = replace(health, paused_tenants=health.paused_tenants | {tenant})
        healths.save_queue(tx, queue, health, paused)
        leased_ahead = leases.any_ahead(tx, queue)
    if leased_ahead:  # by then each has started or gone back
        database.clock.wait(threading.Event(), START_WITHIN)


def resume(database: Database, queue: str, tenant: str | None = None) -> None:
    """End every pause of the handler, or of one tenant, and try what is failing there at once."""
    with database.write(queue) as tx:
        health = healths.of_queue(tx, queue)
        if tenant is None:
            resumed = replace(_due(health), paused_tenants=frozenset())
        else:
            resumed = replace(health, paused_tenants=health.paused_tenants - {tenant})
        healths.save_queue(tx, queue, health, resumed)
        _hurry(tx, queue, lambda scope: tenant in (None, decode_scope(scope)[0]))


def try_now(database: Database, queue: str, scope: str | None) -> bool:
    """Try what is failing in one scope at once, or with None in all. Pauses by hand stand.

    Says False if the scope must still wait: for `resume`, or for a pause of the whole handler.
    """
    with database.write(queue) as tx:
        health = before = healths.of_queue(tx, queue)
        if scope is None and health.paused_until < FOREVER:
            healths.save_queue(tx, queue, before, health := _due(before))
        _hurry(tx, queue, lambda name: scope in (None, name))
        tenant = decode_scope(scope or "")[0]
        return health.paused_until <= tx.now and tenant not in health.paused_tenants


def waits_for_rule(database: Database, queue: str, scope: str | None) -> bool:
    """Whether all that has failed there waits for a rule's delay, which `try_now` leaves."""
    with database.read() as tx:
        stored = [one.batch for one in batches.of_queue(tx, queue) if scope in (None, one.scope)]
        failed = [batch for batch in stored if not batch.is_deferred]
        return bool(failed) and all(_is_by_rule(b) and b.due_at > tx.now for b in failed)


def end_waits(tx: Transaction, queue: str, scopes: Collection[str]) -> None:
    """End these scopes' own backoffs and pauses. The handler's backoff is theirs too, unless other
    scopes have a part in it. Then a lone scope gets one call past it."""
    found = healths.of_scopes(tx, queue, scopes)()
    healths.save_scopes(tx, queue, {s: _due(h) for s, h in found.items() if h != _due(h)})
    whole = healths.of_queue(tx, queue)
    if found and found.keys() >= set(whole.run.scopes):
        healths.save_queue(tx, queue, whole, replace(whole, next_try=0))
    elif len(found) == 1 and whole.run.failures:
        hurried = {scope: replace(_due(health), hurried=True) for scope, health in found.items()}
        healths.save_scopes(tx, queue, hurried)


def skip_waits(database: Database, queue: str, mode: Mode) -> None:
    """As a drain begins, make due what its mode does not wait for."""
    if mode.give_up or mode.skip_retry_for:
        with database.write(queue) as tx:
            if mode.give_up:
                _end_backoffs(tx, queue, lambda scope: True)
            else:
                tx.run("make_proven_suspects_due", queue=queue)


def _hurry(tx: Transaction, queue: str, chosen: Callable[[str], bool]) -> None:
    end_waits(tx, queue, list(filter(chosen, healths.of_scopes(tx, queue)())))
    _end_backoffs(tx, queue, chosen)


def _end_backoffs(tx: Transaction, queue: str, chosen: Callable[[str], bool]) -> None:
    """And Retry-Afters. A rule's delays stand, and so does a deferral."""
    stored = [b for b in batches.of_queue(tx, queue) if chosen(b.scope) and not b.batch.is_deferred]
    ids = [one.id for one in stored if not _is_by_rule(one.batch)]
    tx.run("make_batches_due", ids=ids)


def _is_by_rule(batch: Batch) -> bool:
    return bool(batch.retrying and batch.retrying.by_rule)


def _due(health: Health) -> Health:
    # The count of failures stays, so an outage that is not over costs one more call.
    return replace(health, paused_until=0, next_try=0)
