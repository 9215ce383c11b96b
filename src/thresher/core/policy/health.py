"""What a scope, and its handler as a whole, learn from each call.

A counter orders failures and passes, not a clock. Each scope counts its failures, and a pass notes
the count at which it began.
"""

from msgspec.structs import replace

from thresher.core.policy import throttling
from thresher.core.policy.state import WELL, Batch, Health, Kind, Lease, Run, Signal, Verdict
from thresher.core.policy.throttling import MAX_WAIT, MEMORY, PATIENCE

DOWN_AFTER = 60
MANY_SCOPES = 4
ERRORS_REMEMBERED = 8
PASSES_PER_TRIAL = 16


def is_down(health: Health, now: float) -> bool:
    """One bad message is no outage, even if there is no other to show that."""
    run = health.run
    return run.since is not None and now >= run.since + DOWN_AFTER and not run.only


def batch_size(health: Health, size: int) -> int:
    """The most items for a call. Now and then it is a quarter more than is known to pass."""
    limit = health.size_limit or size
    return min(size, limit if health.trial_in else limit + limit // 4 + 1)


def ended(
    health: Health, queue: Health, lease: Lease, verdict: Verdict, size: int, now: float
) -> tuple[Health, Health]:
    """The scope's and the handler's health after a call."""
    passed_whole = verdict.signal is Signal.PASSED and not verdict.errors
    if health is queue is WELL and passed_whole and lease.kind is Kind.FRESH:
        return health, queue
    health, queue = _learn(health, lease, verdict, now), _learn(queue, lease, verdict, now)
    if verdict.pause is not None:
        until = now + verdict.pause
        health = replace(health, last_kind=Kind.FRESH, paused_until=max(health.paused_until, until))
        if verdict.pause_all:
            queue = replace(queue, paused_until=max(queue.paused_until, until))
    elif verdict.signal is Signal.PASSED:
        passed = max(health.last_pass_seq, lease.health.failure_seq)
        health = replace(health, last_pass_seq=passed, canaries=lease.kind is Kind.CANARY)
    elif verdict.has_failure and lease.kind is Kind.CANARY:
        health = replace(health, canaries=False)
    if verdict.has_failure:  # beside a pass too, which may have come before an outage began
        health = replace(health, failure_seq=health.failure_seq + 1)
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
    limit = throttling.after_pass(health, lease, verdict, now)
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
    run, limit, wait = health.run, throttling.after_failure(health, lease, verdict, now), 0.0
    if limit and not run.failures:
        wait = limit.wait
    elif limit and limit.error:  # from the second failure on, Retry-After holds the whole scope
        wait = verdict.retry_after
    if verdict.signal is Signal.FAILED_AS_USUAL:
        wait = min(wait, PATIENCE)
    else:
        only = "" if verdict.transient else _only_failure(lease, verdict)
        run = replace(
            run,
            only=only if only == run.only or not run.failures else "",
            since=min(run.since or now, now),  # the clock may have been put back
            latest=now,
            failures=run.failures + 1,
            alone=run.alone + sum(batch.suspect for batch in verdict.batches),
            scopes=tuple(dict.fromkeys([*run.scopes, lease.scope]))[:MANY_SCOPES],
        )
    next_try = max(health.next_try, now + min(wait, MAX_WAIT)) if limit else health.next_try
    return replace(health, run=run, throttle=limit, next_try=next_try)


def _only_failure(lease: Lease, verdict: Verdict) -> str:
    """The id of the message that has failed, if just one item has."""
    errors = verdict.errors
    failed = [item[-1] for item in lease.items if not errors or errors.get(item[-1]) is not None]
    return next((row.id for row in lease.rows if [row.seq] == failed), "")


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
