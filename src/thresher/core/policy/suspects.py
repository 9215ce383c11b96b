"""An item that fails alone: when it is tried again, and when it is dead."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from thresher.core.forming import MAX_BYTES
from thresher.core.handlers import MAX_MEMBERS
from thresher.core.policy.health import DOWN_AFTER, is_down
from thresher.core.policy.state import (
    RETRIED,
    Batch,
    Health,
    Judging,
    Lease,
    Policy,
    Suspect,
    Suspicion,
)
from thresher.core.policy.throttling import MAX_WAIT

SHORTEST_WAIT = 1
CRASH_TRIES = 5
FEW_FAILURES = 16
LATE = 600


def record(call: Judging, error: str, transient: bool) -> Suspicion:
    """The item's record after one more failure."""
    lease, batch, now = call.lease, call.lease.batch, call.now
    known = batch.suspicions.get(lease.items[-1][-1])
    item = known or Suspicion(batch.failing_since or now, error)
    # The last failure was its own if it ran alone, or if the rest of that call has since passed.
    # One outage cannot explain two such failures with a pass between them.
    its_own = known or ((probe := batch.probing) and probe.failed == 1 and probe.passed)
    if (known and call.others_passed) or (its_own and lease.follows_a_pass):
        item = _after_pass(item, now)
    if error == RETRIED or item.is_retried:  # the next error is a first failure
        retries = item.failures + (error == RETRIED)
        item = replace(item, retries=retries, singled_out_at=None, dead_at=0)
    return replace(
        item,
        # A time from the future is from a clock that has since been put back.
        since=min(item.since, now),
        singled_out_at=item.singled_out_at and min(item.singled_out_at, now),
        error=error,
        failures=item.failures + 1,
        due_at=None,
        reported=call.by_outcome,
        spared=item.spared or now >= item.dead_at > 0,
        recovered_at=_recovered_at(item, error, lease, now),
        retry_from=None if transient else min(item.retry_from or now, now),
        size=sum(row.size for row in lease.rows),
        weight=lease.rows[-1].weight or 0,
    )


def fails_as_usual(batch: Batch, lease: Lease) -> bool:
    """Whether the call's items are known to fail while others pass, so that it tells nothing.

    Many that fail as soon as they are singled out may be an outage that has come back.
    """
    before = lease.batch.suspicions.get(lease.items[-1][-1])
    if batch.suspect and before and before.singled_out_at:
        return True
    records = (batch.suspicions.get(item[-1]) for item in lease.items)
    few = lease.health.failure_seq - lease.health.last_pass_seq < FEW_FAILURES
    return few and all(item and item.singled_out_at for item in records)


def dead_at(call: Judging, item: Suspicion) -> float:
    """From when one more failure kills it, if nothing changes."""
    policy, now = call.policy, call.now
    give_up_at = item.since + policy.handler.give_up_after
    if item.error == RETRIED:
        return give_up_at
    if not policy.bisects:
        return min((item.retry_from or now) + policy.retry_for, give_up_at)
    if item.singled_out_at is None:
        return give_up_at
    if not policy.retry_for or item.crashes >= CRASH_TRIES:
        return now
    if item.retry_from is None or is_down(call.lease.health, now):
        return give_up_at
    # The pass that singled it out may have been a gap in an outage. That gets time to show.
    earliest = item.singled_out_at + min(policy.retry_for, DOWN_AFTER + MAX_WAIT)
    ripe_at = max(item.retry_from, item.recovered_at) + policy.retry_for
    return min(max(earliest, ripe_at), give_up_at)


def wait(item: Suspicion, now: float) -> float:
    """The one rule for an item that has failed alone: it waits half as long as it has been failing.

    So it has few tries however long it fails, and the end of any trouble is noticed in proportion.
    """
    return max(0, now - item.since) / 2


def set_aside(
    call: Judging, item: Suspicion, crashed: bool = False, not_before: float = 0
) -> Batch:
    """The call's items, as a suspect with a time for its next try. Nothing beats `not_before`."""
    lease, policy, now, random = call.lease, call.policy, call.now, call.random
    end, full = dead_at(call, item), max(wait(item, now), SHORTEST_WAIT)
    due_at = (
        _on_grid(now + full, full / 5) if item.reported else now + full * random.uniform(0.8, 1)
    )
    pass_at, soon_at, unproven = now, now + full / 4, item.singled_out_at is None
    if crashed:  # each try costs a process. With no sign that others pass, the last waits for one.
        item = replace(item, crashes=item.crashes + 1)
        pass_at = now + policy.retry_for / CRASH_TRIES
        soon_at = end if unproven and item.crashes >= CRASH_TRIES else max(soon_at, pass_at)
        due_at = max(due_at, soon_at, now + MAX_WAIT)
    # Its last try is on time. If that turns out not to be the last, no other is brought forward.
    due_at = min(due_at, item.since + policy.handler.give_up_after if item.spared else end)
    item = replace(item, due_at=due_at, dead_at=_capped(item, max(due_at, not_before), end, policy))
    awaits_pass = unproven and (crashed or not item.saw_pass)
    return Batch(
        lease.batch.root,
        lease.items,
        due_at=max(due_at, not_before),
        priority=lease.batch.priority,
        whole=lease.batch.whole and lease.items == lease.batch.items,
        crashes=lease.batch.crashes if crashed else 0,
        error=item.error,
        failing_since=item.since,
        suspicions={lease.items[-1][-1]: item},
        stage=Suspect(max(soon_at, not_before), max(pass_at, not_before) if awaits_pass else None),
        deferral=lease.batch.deferral,
    )


def may_share(batch: Batch, woken: bool, policy: Policy) -> bool:
    """Whether a suspect may be tried beside others: if it will probably pass, or if its handler
    says which items fail."""
    item = batch.suspicions.get(batch.items[0][-1])
    if item is None or item.crashes or batch.crashes or batch.deferral or len(batch.items) > 1:
        return False
    return item.reported or (woken and policy.bisects and policy.patient)


def join(due: Sequence[Batch], root: str, health: Health, policy: Policy, now: float) -> Batch:
    """One batch of as many suspects as fit, from the first."""
    items, suspicions = [], {}
    members, size, weight = 0, 0, 0.0
    most_members = policy.handler.size if policy.handler.batcher else MAX_MEMBERS
    for batch in due:
        item = batch.suspicions[batch.items[0][-1]]
        members += len(batch.items[0])
        size, weight = size + item.size, weight + item.weight
        too_heavy = weight > (policy.handler.max_weight or weight)
        if members > most_members or size > MAX_BYTES or too_heavy:
            break
        items += batch.items
        follows_a_pass = health.last_pass_seq >= batch.failure_seq
        suspicions[items[-1][-1]] = _after_pass(item, now) if follows_a_pass else item
    if len(items) < 2:
        return due[0]
    failure_seq = max(batch.failure_seq for batch in due[: len(items)])
    return Batch(
        root, items, priority=due[0].priority, failure_seq=failure_seq, suspicions=suspicions
    )


def _after_pass(item: Suspicion, now: float) -> Suspicion:
    """A pass singles out an item that has had an error, but not one that is only retried."""
    singled_out_at = None if item.is_retried else item.singled_out_at or now
    return replace(item, saw_pass=True, singled_out_at=singled_out_at)


def _capped(item: Suspicion, at: float, end: float, policy: Policy) -> float:
    """About when it has the last try that `max_attempts` allows, if that is before `end`."""
    left = (policy.max_attempts or math.inf) - item.failures
    while left > 1 and at < end:
        at, left = at + 0.9 * max(wait(item, at), SHORTEST_WAIT), left - 1  # the jitter's mean
    return min(at, end)


def _on_grid(at: float, most_early: float) -> float:
    """A round time, which suspects of about the same age have in common. They then share a call."""
    step = 2.0 ** math.floor(math.log2(most_early))
    return at // step * step


def _recovered_at(item: Suspicion, error: str, lease: Lease, now: float) -> float:
    """Time in which its try was overdue, as when no worker ran, does not make a recovery older."""
    latest = max(health.recovered.get(error, 0) for health in (lease.health, lease.queue_health))
    known, due_at = item.recovered_at, item.due_at or now
    return max(at and at + max(0, now - max(due_at, at) - LATE) for at in (known, latest))
