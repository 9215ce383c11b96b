"""A batch whose call has failed: whether the same items run again, and when."""

from random import Random

from msgspec.structs import replace

from thresher.core.messages import Members
from thresher.core.policy import breaker, suspects
from thresher.core.policy.state import Batch, Judging, Lease, Retrying, Suspicion, Verdict
from thresher.core.policy.throttling import MAX_WAIT, MEMORY, patience, throttle
from thresher.core.rules import Rule

FIRST_BACKOFF = 0.1
# The chance that a failed canary is sent again. If the same message then passes, it was not bad.
# With a fixed count, a rate limit could fall in step and let only first tries through.
CANARY_REPEATS = 0.6
# Further attempts behind a rate limit, where a call that follows a pass often fails.
LIMITED_ATTEMPTS = 3


def again(
    call: Judging, batch: Batch, rule: Rule | None, item: Suspicion | None, excusable: bool
) -> Verdict | None:
    """The same items again, or as many as are known to pass, unless they have had enough."""
    policy, now, health = call.policy, call.now, call.lease.health
    if item and not rule and not policy.mode.give_up:  # that drain would leave it behind
        wait = suspects.wait(item, now)
        if wait > MAX_WAIT and policy.patient and policy.retry_for:
            return None  # as a suspect, it is woken when the trouble ends
        batch = replace(batch, due_at=max(batch.due_at, wait and now + wait))
    waits_out_limits = policy.bisects and policy.patient
    excused_for = waits_out_limits and patience(batch.error, now, health, call.lease.queue_health)
    if batch.canary and not rule:
        repeats = excusable and not excused_for and call.random.random() < CANARY_REPEATS
        # One that is not due by the breaker's next try would be passed over, and left by itself.
        pace = breaker.least_wait(health, policy, now)
        repeats = repeats and not (item and suspects.wait(item, now) > pace)
        stage = replace(batch.retrying, by_rule=False) if batch.retrying else batch.stage
        verdict = Verdict(batches=[replace(batch, stage=stage)])
        return verdict if repeats and health.run.tries else None
    if not batch.retrying:
        return None
    before = batch.retrying.failures
    # Items that went back in line would lose their checkpoint.
    oversize = policy.bisects and batch.count > health.size_limit > 0 and not batch.deferral
    failures = before + 1
    if rule:
        if failures > len(rule.delays):
            return None
        due_at = now + rule.delays[before]
    elif excusable and excused_for and (kept := _excuse(call, before, excused_for, oversize)):
        failures, due_at = kept.failures, batch.due_at or min(call.lease.batch.due_at or now, now)
    elif oversize:
        return trimmed(call.lease, batch.items[: health.size_limit], batch.due_at)
    elif failures < policy.handler.probe.attempts:
        due_at = max(batch.due_at, now + _wait(call, batch.error, before))
    else:
        return None
    stage = Retrying(failures, by_rule=bool(rule), unchanged=True)
    return Verdict(batches=[replace(batch, due_at=due_at, stage=stage)])


def trimmed(lease: Lease, keep: list[Members], due_at: float = 0) -> Verdict:
    """The batch is too large. It starts over with these items, and the rest go back in line."""
    old = lease.batch
    batch = Batch(
        lease.id,
        keep,
        due_at,
        0,
        old.priority,
        crashes=old.crashes,
        suspicions=old.suspicions,
        deferral=old.deferral,
    )
    extra = sorted(set().union(*old.items).difference(*keep))
    return Verdict(counted=False, requeued=extra, batches=[batch])


def backoff(failures: int, random: Random) -> float:
    return min(FIRST_BACKOFF * 2.0 ** min(failures, 10) * random.uniform(1, 1.25), MAX_WAIT)


def _excuse(call: Judging, failures: int, excused_for: float, oversize: bool) -> Retrying | None:
    """Behind a rate limit the batch keeps its place, whole. Only failures that follow another's
    pass count, and one is enough once it has waited out a long run in vain."""
    health, most = call.lease.health, call.policy.handler.probe.attempts + LIMITED_ATTEMPTS
    counts = call.lease.follows_a_pass and not health.canaries
    outlasted = health.run.since is not None and call.now > health.run.since + excused_for
    if (counts and failures + 1 >= most) or (oversize and outlasted):
        return None
    return Retrying(most if outlasted else failures + counts)


def _wait(call: Judging, error: str, failures: int) -> float:
    lease, policy, now, wait = call.lease, call.policy, call.now, backoff(failures, call.random)
    if not (policy.patient and policy.bisects):
        return wait
    if (limit := throttle(lease.health, now)) and limit.wait:
        return 0  # the throttle's wait is enough
    # The batch holds up its keys, so a known flake waits about as long as its call took.
    if policy.handler.key_by and lease.health.recovered.get(error, -MEMORY) > now - MEMORY:
        return min(wait, (now - lease.began_at) * 2.0**failures)
    return wait
