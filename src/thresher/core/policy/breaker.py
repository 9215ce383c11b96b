"""How long a call must wait, after others have failed.

After about 24 failures in a row the breaker opens. Each call then waits about half as long as the
run has lasted, up to 15 s. Behind a rate limit, calls wait like that from the first failure. Any
call that returns closes the breaker. A scope has one, and so has a handler, over all its scopes.
"""

from random import Random

from msgspec.structs import replace

from thresher.core.policy.health import DOWN_AFTER, MANY_SCOPES
from thresher.core.policy.state import Health, Policy, Scope
from thresher.core.policy.throttling import MAX_WAIT, PATIENCE, throttle

FREE_FAILURES = 24
MIN_WAIT = 0.05
BACKOFF = 0.3, 0.8  # the range of a wait, as a share of the run's age
# Calls that may skip the wait, counted together: for a new message, for one in a scope that has
# not failed, for a scope that has been passing, and for one of which all that is true.
SPARES_IF_NEW, SPARES_IF_UNFAILED, SPARES_IF_TRUSTED, SPARES_IF_ALL = 3, 6, 9, 12
SPARE_INTERVAL = 0.5  # once those are used up
NEW_FOR = 5


def is_open(health: Health, policy: Policy) -> bool:
    """It allows for calls under way, and for a probe to reach one item."""
    if not (health.run.failures and policy.patient):
        return False
    handler = policy.handler
    attempts = max([handler.probe.attempts, *(len(rule.delays) + 1 for rule in policy.rules)])
    free = FREE_FAILURES + 1 - min(handler.concurrency, 10)
    return health.run.failures >= max(free, attempts + handler.size.bit_length() + 2)


def opens_at(health: Health, scope: Scope, policy: Policy, now: float) -> float:
    """When `health`, the scope's own or its handler's, lets the scope make a call."""
    if scope.health.hurried or not _applies(health, scope, policy, now):
        return 0
    own, since, is_out = scope.health, health.run.since, is_open(health, policy)
    new_since = min(since or now, now - NEW_FOR - policy.handler.max_wait)
    is_new = (scope.newest or 0) > max(new_since, own.run.newest_tried)
    spares = SPARES_IF_NEW if is_new and is_out and (scope.newest or 0) > (since or 0) else 0
    at = health.next_try
    if health is not own and not (own.throttle and own.throttle.wait):
        if is_new and not own.run.failures:
            spares = SPARES_IF_UNFAILED
            # In an outage's first minute, the count of calls matters more.
            first_minute_ends = since + DOWN_AFTER if since and is_out else 0
            if not own.throttle:
                at = min(at, max(health.spared_at + SPARE_INTERVAL, first_minute_ends))
        if scope.trusted and own.run.failures < 3:
            # Others may have been passing too, and their backlogs must not use up every spare.
            has_sent_since = (scope.newest or 0) > (since or now) and not own.run.failures
            spares = SPARES_IF_ALL if has_sent_since else SPARES_IF_TRUSTED
    return 0 if health.spares < spares else at


def began(health: Health, scope: Scope, policy: Policy, now: float, random: Random) -> Health:
    """The timer is set as a call begins, so that slow failures do not stretch the pace."""
    if not _applies(health, scope, policy, now):
        return health
    if now < health.next_try:
        return replace(health, spares=health.spares + 1, spared_at=now)
    if not (wait := _wait(health, policy, now, random)):
        return health
    # A few failing scopes each keep a try in 15 s. Many share one.
    sharing = len(health.run.scopes) if 0 < len(health.run.scopes) < MANY_SCOPES else 1
    longest = MAX_WAIT / sharing * random.uniform(0.92, 1)
    return replace(health, next_try=now + min(wait, longest))


def least_wait(health: Health, policy: Policy, now: float) -> float:
    """About the soonest that the scope's own breaker lets the next call go."""
    return BACKOFF[0] * (now - (health.run.since or now)) if is_open(health, policy) else 0


def _wait(health: Health, policy: Policy, now: float, random: Random) -> float:
    run, limit = health.run, throttle(health, now)
    if run.since is None:
        return limit.spacing if limit else 0
    wait = max(limit.spacing, limit.wait / 2) if limit else 0
    if not ((limit and limit.error) or is_open(health, policy)):
        return wait
    backoff = (now - run.since) * random.uniform(*BACKOFF)
    if now > run.since + PATIENCE and run.failures < FREE_FAILURES:
        backoff /= 2  # or bad luck in a brownout would soon pass for an outage
    beyond_chance = run.failures > 5 + policy.handler.concurrency
    return max(wait, backoff, MIN_WAIT if beyond_chance else 0)


def _applies(health: Health, scope: Scope, policy: Policy, now: float) -> bool:
    if throttle(health, now) and policy.patient:
        return True
    # If the handler's trouble is all this scope's, the scope's own breaker sees to it.
    left_to_scope = health is not scope.health and health.run.scopes == (scope.name,)
    return is_open(health, policy) and not left_to_scope
