"""An item that fails alone: when it is tried again, and when it is dead."""

from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from thresher.core.forming import MAX_BYTES
from thresher.core.handlers import MAX_MEMBERS
from thresher.core.policy.health import DOWN_AFTER, is_down
from thresher.core.policy.state import Batch, Lease, Policy, Suspicion
from thresher.core.policy.throttling import MAX_WAIT

CRASH_TRIES = 5
CROWD = 8  # with more suspects than this for one error, each is tried less often
MAX_STRETCH = 12
LATE = 600


def record(lease: Lease, error: str, transient: bool, now: float) -> Suspicion:
    """The item's record after one more failure."""
    batch = lease.batch
    known = batch.suspicions.get(lease.items[-1][-1])
    item = known or Suspicion(batch.failing_since or now, error)
    # The last failure was its own if it ran alone, or if the rest of that call has since passed.
    # One outage cannot explain two such failures with a pass between them.
    if (known or (batch.failed == 1 and batch.passed)) and lease.follows_a_pass:
        item = replace(item, singled_out_at=item.singled_out_at or now)
    return replace(
        item,
        error=error,
        failures=item.failures + 1,
        due_at=None,
        recovered_at=_recovered_at(item, error, lease, now),
        retry_from=None if transient else item.retry_from or now,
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
    few = lease.health.failure_seq - lease.health.last_pass_seq < 2 * CROWD
    return few and all(item and item.singled_out_at for item in records)


def dead_at(item: Suspicion, lease: Lease, policy: Policy, now: float) -> float:
    """From when one more failure kills it, if nothing changes."""
    give_up_at = item.since + policy.handler.give_up_after
    if not policy.bisects:
        return min((item.retry_from or now) + policy.retry_for, give_up_at)
    if item.singled_out_at is None:
        return give_up_at
    if not policy.retry_for or item.crashes >= CRASH_TRIES:
        return now
    if item.retry_from is None or is_down(lease.health, now):
        return give_up_at
    # The pass that singled it out may have been a gap in an outage. That gets time to show.
    earliest = item.singled_out_at + min(policy.retry_for, DOWN_AFTER + MAX_WAIT)
    ripe_at = max(item.retry_from, item.recovered_at) + policy.retry_for
    return min(max(earliest, ripe_at), give_up_at)


def set_aside(
    item: Suspicion, lease: Lease, policy: Policy, crashed: bool, now: float, random: Random
) -> Batch:
    """The call's items, as a suspect with a time for its next try."""
    end, age = dead_at(item, lease, policy, now), now - (item.singled_out_at or item.since)
    if crashed:  # each try costs a process. With no sign that others pass, the last waits for one.
        item, soon = replace(item, crashes=item.crashes + 1), policy.retry_for / CRASH_TRIES
        is_last = item.crashes >= CRASH_TRIES and item.singled_out_at is None
        wait = end - now if is_last else max(soon, MAX_WAIT)
    elif item.singled_out_at is None:  # as far as anyone knows, this is an outage
        soon, wait = 0, min(max(age / 2, 1), MAX_WAIT) * random.uniform(0.8, 1)
    else:
        # Trouble that ends is noticed within 30 s, or a fifth of its length. Suspects with the
        # same error each wait longer, because all are woken as soon as any one of them passes.
        first = (lease.peers + 1) / 20  # a few are cheap to check at once
        soon = max(min(first + age, 20), age / 6) * random.uniform(0.8, 1)
        wait = soon * random.uniform(1, min(max(lease.peers / CROWD, 1), MAX_STRETCH))
        recovers = item.recovered_at > now - policy.retry_for
        if not (lease.peers or recovers or item.retry_from is None):  # most likely simply bad
            wait = max(age / 2, 10) * random.uniform(1, 1.1)
    return Batch(
        lease.batch.root,
        lease.items,
        due_at=min(now + wait, end),
        priority=lease.batch.priority,
        whole=lease.batch.whole and lease.items == lease.batch.items,
        crashes=lease.batch.crashes if crashed else 0,
        error=item.error,
        failing_since=item.since,
        suspicions={lease.items[-1][-1]: replace(item, due_at=min(now + wait, end))},
        suspect=True,
        awaits="" if item.singled_out_at is None else item.error,
        soon_at=now + soon,
        dead_at=end,
    )


def join(woken: Sequence[Batch], root: str, policy: Policy, now: float) -> Batch:
    """One batch of suspects whose trouble seems to be over: as many as fit, from the first."""
    items, suspicions = [], {}
    members, size, weight = 0, 0, 0.0
    for batch in woken:
        item = batch.suspicions.get(batch.items[0][-1])
        if item is None or item.crashes or batch.crashes or len(batch.items) > 1:
            break
        members, size, weight = (
            members + len(batch.items[0]),
            size + item.size,
            weight + item.weight,
        )
        if (
            members > MAX_MEMBERS
            or size > MAX_BYTES
            or weight > (policy.handler.max_weight or weight)
        ):
            break
        items += batch.items
        suspicions[items[-1][-1]] = replace(item, singled_out_at=item.singled_out_at or now)
    joined = Batch(root, items, priority=woken[0].priority, suspicions=suspicions)
    return joined if len(items) > 1 else woken[0]


def _recovered_at(item: Suspicion, error: str, lease: Lease, now: float) -> float:
    """Time in which its try was overdue, as when no worker ran, does not make a recovery older."""
    latest = max(health.recovered.get(error, 0) for health in (lease.health, lease.queue_health))
    known, due_at = item.recovered_at, item.due_at or now
    return max(at and at + max(0, now - max(due_at, at) - LATE) for at in (known, latest))
