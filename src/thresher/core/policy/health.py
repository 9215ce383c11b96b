"""What a scope, and its handler as a whole, learn from each call."""

from msgspec.structs import replace

from thresher.core.policy.state import Batch, Health, Kind, Lease, Run, Signal, Throttle, Verdict

DOWN_AFTER = 60
MAX_WAIT = 15.0  # between calls, so that work resumes soon after an outage
MANY_SCOPES = 4
ERRORS_REMEMBERED = 8
MEMORY = 300  # of a rate limit, and of the largest call that passed
PATIENCE = 2  # the least that a batch waits whole behind a rate limit
LONG_RUN = 3
LEAST_WAIT = 0.01
PASSES_PER_TRIAL = 16


def is_down(health: Health, now: float) -> bool:
    return health.run.since is not None and now >= health.run.since + DOWN_AFTER


def throttle(health: Health, now: float) -> Throttle | None:
    return health.throttle if health.throttle and now < health.throttle.until else None


def patience(error: str | None, now: float, *healths: Health) -> float:
    """For how long a rate limit explains failures with this error, or any. 0 if none does."""
    limits = (limit for health in healths if (limit := throttle(health, now)) and limit.error)
    waits = [max(PATIENCE, 2 * limit.wait) for limit in limits if error in (None, limit.error)]
    return min(max(waits, default=0), MAX_WAIT)


def batch_size(health: Health, size: int) -> int:
    """The most items for a call. Now and then it is a quarter more than is known to pass."""
    limit = health.size_limit or size
    return min(size, limit if health.trial_in else limit + limit // 4 + 1)


def ended(
    health: Health, queue: Health, lease: Lease, verdict: Verdict, size: int, now: float
) -> tuple[Health, Health]:
    """The scope's and the handler's health after a call."""
    health, queue = _learn(health, lease, verdict, now), _learn(queue, lease, verdict, now)
    if verdict.pause is not None:
        until = now + verdict.pause
        health = replace(health, last_kind=Kind.FRESH, paused_until=max(health.paused_until, until))
        if verdict.pause_all:
            queue = replace(queue, paused_until=max(queue.paused_until, until))
    elif verdict.error is not None:
        canaries = health.canaries and lease.kind is not Kind.CANARY
        health = replace(health, failure_seq=health.failure_seq + 1, canaries=canaries)
    elif verdict.signal is Signal.PASSED:
        passed = max(health.last_pass_seq, lease.health.failure_seq)
        health = replace(health, last_pass_seq=passed, canaries=lease.kind is Kind.CANARY)
    if health.size_limit or health.throttle or lease.batch.error:
        health = _resized(health, lease.batch, verdict, size, now)
    return health, queue


def _learn(health: Health, lease: Lease, verdict: Verdict, now: float) -> Health:
    if verdict.signal is Signal.NOTHING:  # the timer's call may not have been made
        return health if verdict.counted else replace(health, next_try=min(health.next_try, now))
    if verdict.signal in (Signal.FAILED, Signal.FAILED_AS_USUAL):
        return _failed(health, lease, verdict, now)
    if not (health.run.failures or health.throttle or verdict.recovered or verdict.too_large):
        return health  # healthy traffic changes nothing, and so writes nothing
    errors = health.recovered | dict.fromkeys(verdict.recovered, now)
    limit = _suspected_limit(health, lease, verdict, now)
    limit = limit and _tuned(limit, health.run, lease, verdict, now)
    # Behind a rate limit, spare calls come back only if they pass.
    keeps_spares = limit and limit.wait and lease.began_at >= lease.queue_health.next_try
    return replace(
        health,
        recovered=dict(sorted(errors.items(), key=lambda entry: entry[1])[-ERRORS_REMEMBERED:]),
        run=Run(),
        throttle=limit,
        next_try=min(health.next_try, lease.began_at + limit.spacing) if limit else 0,
        spares=health.spares if keeps_spares else 0,
    )


def _failed(health: Health, lease: Lease, verdict: Verdict, now: float) -> Health:
    run, limit, next_try = health.run, throttle(health, now), health.next_try
    if limit:
        longest = MAX_WAIT if verdict.signal is Signal.FAILED else PATIENCE
        next_try = max(next_try, now + (0 if run.failures else min(limit.wait, longest)))
        limit = replace(limit, excess=min(limit.excess + 1, 18))
        split = verdict.requeued or any(b.probing > lease.batch.probing for b in verdict.batches)
        if split and verdict.signal is Signal.FAILED:
            # Waiting has not helped this batch. Its probe must not crawl, nor the next ones wait.
            limit = replace(limit, error="", wait=min(limit.wait, PATIENCE))
    if verdict.signal is Signal.FAILED:
        scopes = tuple(dict.fromkeys([*run.scopes, lease.scope]))[:MANY_SCOPES]
        alone = run.alone + any(batch.suspect for batch in verdict.batches)
        since, failures = run.since or now, run.failures + 1
        run = replace(run, since=since, failures=failures, alone=alone, scopes=scopes)
    return replace(health, run=run, throttle=limit, next_try=next_try)


def _suspected_limit(health: Health, lease: Lease, verdict: Verdict, now: float) -> Throttle | None:
    """A false alarm suggests a rate limit: a probe finds nothing, a new suspect passes, or a run of
    failures ends when one of its calls is made again."""
    limit, ages = throttle(health, now), [now - s.since for s in lease.batch.suspicions.values()]
    if lease.kind is Kind.SUSPECT and lease.follows_a_pass:
        false_alarm = min(ages, default=now) < PATIENCE + (4 * limit.wait if limit else 0)
    else:
        false_alarm = health.run.failures >= LONG_RUN
    if verdict.too_large or (verdict.recovered and false_alarm):
        error = min(verdict.recovered, default=lease.batch.error)
        return replace(limit or Throttle(0), until=now + MEMORY, error=error)
    if limit and limit.wait and verdict.recovered:
        return replace(limit, until=now + MEMORY)
    return limit


def _tuned(limit: Throttle, run: Run, lease: Lease, verdict: Verdict, now: float) -> Throttle:
    """The throttle after a pass. Its wait is a little less than a failure takes to be cured.

    Only two cures that were measured with no wait can raise it. So one outage sets none, and
    failures that waiting does not cure cannot push it up.
    """
    cure, wait = min(lease.began_at - (run.since or now), DOWN_AFTER), limit.wait
    if lease.kind is Kind.CANARY and lease.health.canaries:  # single messages pass freely
        limit = replace(limit, error="")
    elif cure < 0 or not (verdict.recovered or run.alone >= LONG_RUN or len(run.scopes) > 1):
        wait *= 0.97 if lease.batch.probing else 1  # it passed for being different
    elif wait:  # if several waits were not enough, it is measured anew
        wait = min(0.9 * cure, limit.cure) if cure <= 3 * wait else 0 if limit.error else wait / 2
    elif limit.error:
        wait = 0.9 * min(cure, limit.cure) if run.failures >= LONG_RUN else 0
        limit = replace(limit, cure=max(min(cure, 4 * limit.cure or cure), LEAST_WAIT))
    # While more calls fail than pass, they run one at a time. Each pass then doubles their number.
    excess = max(0, limit.excess - 1)
    spacing = max(now - lease.began_at, min(wait, PATIENCE)) / 2 ** max(0, 16 - excess)
    return replace(
        limit, wait=wait * (wait > LEAST_WAIT), excess=excess, spacing=spacing * (excess > 8)
    )


def _resized(health: Health, batch: Batch, verdict: Verdict, size: int, now: float) -> Health:
    limit, trial_in, (largest, passed_at) = health.size_limit, health.trial_in, health.largest
    if verdict.signal is Signal.PASSED:
        if batch.count >= largest or now > passed_at + MEMORY:
            largest, passed_at = batch.count, now
        trial_in = max(0, trial_in - 1)
        if (verdict.too_large > largest or batch.count > limit > 0) and largest != limit:
            limit, trial_in = largest if largest < size else 0, 0
    elif verdict.signal is Signal.FAILED and batch.count > limit > 0:
        trial_in = PASSES_PER_TRIAL
    return replace(health, largest=(largest, passed_at), size_limit=limit, trial_in=trial_in)
