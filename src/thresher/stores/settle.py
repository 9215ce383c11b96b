"""Recording a verdict: every member's fate, and the follow-up messages, in one transaction."""

from collections import defaultdict

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow, Draft
from thresher.core.policy import health
from thresher.core.policy.state import Health, Kind, Lease, Verdict
from thresher.stores import parking, publish, records
from thresher.stores.protocol import Transaction


class LeaseLost(Exception):
    """Another worker has taken the batch. Nothing was recorded."""


class Settlement(Struct):
    verdict: Verdict
    letters: list[DeadRow] = field(default_factory=list)
    follow_ups: list[Draft] = field(default_factory=list)
    error: str | None = None  # what `status` shows as the last error

    @property
    def may_wait(self) -> bool:
        """A follow-up with an id waits for any open transaction that has published that id."""
        return any(draft.token for draft in self.follow_ups)


class HealthChange(Struct):
    """The health of a scope and of its handler, before and after a settlement."""

    at: float
    scope_before: Health
    scope: Health
    queue_before: Health
    queue: Health


def lock_and_settle(
    tx: Transaction, handler: AnyHandler, lease: Lease, settlement: Settlement
) -> HealthChange:
    """The follow-ups go first, so that the queue's lock is not held while they wait."""
    publish.insert(tx, settlement.follow_ups)
    tx.lock(lease.queue)
    return settle(tx, handler, lease, replace(settlement, follow_ups=[]))


def settle(
    tx: Transaction, handler: AnyHandler, lease: Lease, settlement: Settlement
) -> HealthChange:
    verdict = settlement.verdict
    dropped = tx.run("drop_batch", id=lease.id)
    if not dropped:
        raise LeaseLost
    change = _record_health(tx, handler, lease, settlement)
    for letter in settlement.letters:
        tx.run("add_dead", **asdict(letter))
    all_handled = len(verdict.handled) == len(lease.rows)
    gone = verdict.handled
    rows = lease.rows
    if not all_handled:
        ended = {*verdict.handled, *verdict.discarded, *verdict.dead}
        gone, rows = list(ended), [row for row in rows if row.seq in ended]
        if staying := [row.seq for row in lease.rows if row.seq not in ended]:
            if verdict.counted:
                tx.run("count_call", seqs=staying)
            elif dropped[0][0]:
                tx.run("set_state", state="held", seqs=staying)
    parking.remove(tx, gone, [row.token for row in rows if row.token])
    _wake_suspects(tx, lease, verdict, change)
    _keep_waiting(tx, handler, lease, verdict, change.scope.failure_seq)
    # Keys are looked at whatever the handler's options are now: an earlier version may have parked
    # rows. A coalesced suspect frees its key's newer values too, so that they can replace it.
    suspected = handler.coalesce_by and any(batch.suspect for batch in verdict.batches)
    if keys := {row.key for row in (lease.rows if suspected else rows)} - {None}:
        parking.unblock(tx, handler, lease.scope, keys)
        if handler.coalesce_by and verdict.handled:
            _supersede(tx, lease, keys if all_handled else _handled_keys(lease, verdict))
    if handler.coalesce_by and (keys := _redacted_keys(lease, settlement)):
        _supersede(tx, lease, keys)
    publish.insert(tx, settlement.follow_ups)
    return change


def _record_health(
    tx: Transaction, handler: AnyHandler, lease: Lease, settlement: Settlement
) -> HealthChange:
    [stored] = tx.run("healths", queue=lease.queue, scope=lease.scope)
    old_scope, old_queue = map(records.read_health, stored)
    verdict = settlement.verdict
    scope, queue = health.ended(old_scope, old_queue, lease, verdict, handler.size, tx.now)
    if settlement.error:
        scope = replace(scope, error=settlement.error)
        queue = replace(queue, error=settlement.error)
    records.save_scope_health(tx, lease.queue, lease.scope, old_scope, scope)
    records.save_queue_health(tx, lease.queue, old_queue, queue)
    return HealthChange(tx.now, old_scope, scope, old_queue, queue)


def _wake_suspects(tx: Transaction, lease: Lease, verdict: Verdict, change: HealthChange) -> None:
    if (passed := change.scope.last_pass_seq) > change.scope_before.last_pass_seq:
        tx.run("wake_after_pass", queue=lease.queue, scope=lease.scope, failure_seq=passed)
    for error in verdict.recovered if lease.kind is Kind.SUSPECT else ():
        tx.run("wake_after_recovery", queue=lease.queue, error=error)


def _keep_waiting(
    tx: Transaction, handler: AnyHandler, lease: Lease, verdict: Verdict, failure_seq: int
) -> None:
    if verdict.requeued:
        tx.run("set_state", state="ready", seqs=verdict.requeued)
    by_time = defaultdict(list)
    for seq, wake_at in verdict.retry.items():
        by_time[wake_at].append(seq)
    for wake_at, seqs in by_time.items():
        tx.run("retry_rows", seqs=seqs, wake_at=wake_at)
    for batch in verdict.batches:
        if verdict.error is not None and verdict.pause is None:
            batch = replace(batch, failure_seq=failure_seq)
        replaceable = batch.suspect and handler.coalesce_by and len(batch.items) == 1
        key = lease.rows[-1].key if replaceable else None
        records.add_batch(tx, lease.queue, lease.scope, batch, key=key)


def _handled_keys(lease: Lease, verdict: Verdict) -> set[str | None]:
    handled = set(verdict.handled)
    return {row.key for row in lease.rows if row.seq in handled} - {None}


def _redacted_keys(lease: Lease, settlement: Settlement) -> set[str | None]:
    """Keys whose newest letter was redacted. It has lost its key, so a replay cannot tell that the
    key's other letters are older."""
    if not settlement.letters:
        return set()
    keys = [row.key for row in lease.rows if row.seq in settlement.verdict.dead]
    newest = dict(zip(keys, settlement.letters, strict=True))
    return {key for key, letter in newest.items() if key and letter.redacted}


def _supersede(tx: Transaction, lease: Lease, keys: set[str | None]) -> None:
    where = {"queue": lease.queue, "scope": lease.scope}
    if tx.run("has_dead_keys", **where):
        tx.run("supersede", keys=list(keys), **where)
