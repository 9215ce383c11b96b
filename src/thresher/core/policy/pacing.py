"""Which call a scope may make next, and when.

After about 24 failures in a row the breaker opens. Each call then waits about half as long as the
run has lasted, up to 15 s. Behind a rate limit, calls wait like that from the first failure. Any
call that returns closes the breaker. A handler has the same over all its scopes.
"""

from random import Random
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.policy.health import (
    DOWN_AFTER,
    LONG_RUN,
    MANY_SCOPES,
    MAX_WAIT,
    PATIENCE,
    patience,
    throttle,
)
from thresher.core.policy.state import Health, Kind, Policy

FREE_FAILURES = 24
SPARES = 3
MIN_WAIT = 0.05
PROBE_PRIORITY = 5  # for this long, a batch that has failed goes before new ones
DRAIN_PATIENCE = 3  # how long a drain waits for an open breaker

_WELL = Health()
_TURNS = [Kind.FRESH, Kind.RESUME, Kind.SUSPECT, Kind.CANARY]


class Scope(Struct, frozen=True):
    """What a scope has to offer. A time is None where there is nothing of that kind."""

    name: str
    health: Health
    oldest: float | None = None  # when the first ready row took its place
    newest: float | None = None
    full: bool = False  # there may be enough ready rows for a whole batch
    lost: bool = False  # a call's worker is gone
    resume_at: float | None = None
    suspect_at: float | None = None  # 0 if one has been woken
    suspected_since: float | None = None
    trusted: bool = False  # its calls have lately passed in this worker


class NextCall(NamedTuple):
    at: float
    kind: Kind


def plan(scope: Scope, queue: Health, policy: Policy, now: float) -> NextCall | None:
    """The scope's next call, which may lie in the future. `queue` is the handler's health."""
    if scope.lost:
        return NextCall(0, Kind.RECOVER)
    mode, paused_until = policy.mode, max(scope.health.paused_until, queue.paused_until)
    # The usual case comes first, because a survey asks this of thousands of scopes.
    only_new = scope.resume_at is None and scope.suspect_at is None and scope.oldest is not None
    if (
        only_new
        and scope.health == _WELL
        and not (queue.run.since or queue.throttle or paused_until)
    ):
        return NextCall(ripe_at(scope, policy, now), Kind.FRESH)
    calls = _offers(scope, queue, policy, now)
    for health in (scope.health, queue):
        if _holds_back(health, scope, policy, now) and not _has_spare(health, scope, policy):
            limit = DOWN_AFTER if health.throttle else DRAIN_PATIENCE
            until = max((health.run.since or now) + limit, mode.started_at)
            waits = not mode.draining or health.next_try <= until
            calls = [NextCall(max(at, health.next_try), kind) for at, kind in calls if waits]
    if scope.suspected_since is not None:
        overdue_at = scope.suspected_since + policy.handler.give_up_after
        if not mode.draining or overdue_at <= mode.started_at:
            calls.insert(0, NextCall(overdue_at, Kind.OVERDUE))
    if not calls or (mode.draining and paused_until > now):
        return None
    at, kind = min(calls, key=lambda call: max(call.at, now, paused_until))
    return NextCall(max(at, paused_until), kind)


def ripe_at(scope: Scope, policy: Policy, now: float) -> float:
    """When the scope's ready rows have waited long enough."""
    assert scope.oldest is not None
    clock_went_back = scope.oldest > now + 1
    at_once = scope.full or policy.mode.draining or clock_went_back
    return 0 if at_once else scope.oldest + policy.handler.max_wait


def began(
    scope: Scope, queue: Health, kind: Kind, policy: Policy, now: float, random: Random
) -> tuple[Health, Health]:
    """The scope's and the handler's health once a call has been leased."""
    if kind not in _TURNS:
        return scope.health, queue
    health, queue_after = (_paced(h, scope, policy, now, random) for h in (scope.health, queue))
    run = health.run
    if kind is not Kind.SUSPECT and _seems_out(scope, queue, policy, now):
        newest = scope.newest if kind is Kind.CANARY else None
        run = replace(run, tries=run.tries + 1, newest_tried=newest or run.newest_tried)
    return replace(health, run=run, last_kind=kind), queue_after


def wants_newest(scope: Scope) -> bool:
    """Whether a canary is the newest message, or one at random."""
    return scope.health.run.tries <= 1 or (scope.newest or 0) > scope.health.run.newest_tried


def is_open(health: Health, policy: Policy) -> bool:
    """Whether the breaker is. It allows for calls under way, and for a probe to reach one item."""
    if not (health.run.failures and policy.patient):
        return False
    handler = policy.handler
    attempts = max([handler.probe.attempts, *(len(rule.delays) + 1 for rule in policy.rules)])
    free = FREE_FAILURES + 1 - min(handler.concurrency, 10)
    return health.run.failures >= max(free, attempts + handler.size.bit_length() + 2)


def _offers(scope: Scope, queue: Health, policy: Policy, now: float) -> list[NextCall]:
    """When each kind of call is due. Of those that are due now, the first goes."""
    health, run, mode = scope.health, scope.health.run, policy.mode
    due = {}
    if scope.oldest is not None:
        due[Kind.FRESH] = due[Kind.CANARY] = ripe_at(scope, policy, now)
        # A probe tells more than further new batches that fail, so those come ever later.
        excess = min(run.failures, FREE_FAILURES) - 1 - policy.handler.concurrency
        if run.since and excess > 0 and policy.patient:
            due[Kind.FRESH] = max(due[Kind.FRESH], run.since + excess * MIN_WAIT)
    if scope.resume_at is not None:
        # A drain sits out the attempts, but not a long Retry-After.
        longest = max([MAX_WAIT, *(delay for rule in policy.rules for delay in rule.delays)])
        if not mode.draining or mode.give_up or scope.resume_at <= now + longest:
            due[Kind.RESUME] = scope.resume_at
    if scope.suspect_at is not None:
        at = 0 if mode.give_up else scope.suspect_at
        if not mode.draining or at <= mode.started_at:
            due[Kind.SUSPECT] = at
    turn = _TURNS.index(health.last_kind) + 1
    order, canary = _TURNS[turn:] + _TURNS[:turn], health.canaries
    throttled = throttle(health, now) or throttle(queue, now)
    if _seems_out(scope, queue, policy, now):
        # The first try is an ordinary call. So is every other one behind a rate limit.
        order = [Kind.CANARY, Kind.RESUME, Kind.FRESH, Kind.SUSPECT]
        canary = bool(run.tries % 2 if throttled else run.tries)
        if Kind.RESUME in due:
            due.setdefault(Kind.CANARY, due[Kind.RESUME])
    elif policy.patient:
        has_failed = Kind.RESUME in due and not canary
        if has_failed and (throttled or due[Kind.RESUME] > now - PROBE_PRIORITY):
            order.sort(key=lambda kind: kind is Kind.FRESH)
        # Beside a probe, suspects get a turn now and then. While a limit bites, that turn comes
        # after the wait that follows a failure: just after a pass is the worst moment.
        their_turn = health.failure_seq % 4 == 0
        if throttled and throttled.spacing:
            order.sort(
                key=lambda kind: (kind is Kind.SUSPECT) != (their_turn and run.failures == 1)
            )
        elif has_failed and (
            (throttled and run.since) or (due.get(Kind.SUSPECT) and not their_turn)
        ):
            order.sort(key=lambda kind: kind is Kind.SUSPECT)
    if not (canary and policy.bisects and policy.patient):
        due.pop(Kind.CANARY, None)
    return [NextCall(due[kind], kind) for kind in order if kind in due]


def _seems_out(scope: Scope, queue: Health, policy: Policy, now: float) -> bool:
    """Whether the scope's failures look like an outage, so that it is time for canaries."""
    run = scope.health.run
    if not (run.since and policy.patient):
        return False
    if excused_for := patience(None, now, scope.health, queue):
        return run.failures >= LONG_RUN and now > run.since + excused_for
    return run.alone > 1 or is_open(scope.health, policy) or is_open(queue, policy)


def _holds_back(health: Health, scope: Scope, policy: Policy, now: float) -> bool:
    if throttle(health, now) and policy.patient:
        return True
    # If the handler's trouble is all this scope's, the scope's own breaker sees to it.
    return is_open(health, policy) and (
        health is scope.health or health.run.scopes != (scope.name,)
    )


def _has_spare(health: Health, scope: Scope, policy: Policy) -> bool:
    """Whether the scope may skip the wait. The likelier it is to pass, the more often it may."""
    own = scope.health
    is_new = (scope.newest or 0) > max(health.run.since or 0, own.run.newest_tried)
    shares = int(is_new and is_open(health, policy))
    if health is not own and not (own.throttle and own.throttle.wait):
        if scope.trusted and own.run.failures < 3:
            shares = 3
        elif is_new and not own.run.failures:
            shares = 2
    return health.spares < shares * SPARES


def _paced(health: Health, scope: Scope, policy: Policy, now: float, random: Random) -> Health:
    if not _holds_back(health, scope, policy, now):
        return health
    if now < health.next_try:
        return replace(health, spares=health.spares + 1)
    run, limit = health.run, throttle(health, now)
    wait = max(limit.spacing, limit.wait / 2 if run.since else 0) if limit else 0
    if run.since and ((limit and limit.error) or is_open(health, policy)):
        least = MIN_WAIT if run.failures > 5 + policy.handler.concurrency else 0
        # For a while it grows slowly, so that bad luck in a brownout does not pass for an outage.
        slowly = now > run.since + PATIENCE and run.failures < FREE_FAILURES
        share = random.uniform(0.3, 0.8) / (2 if slowly else 1)
        wait = max(wait, (now - run.since) * share, least)
    # A few failing scopes each keep a try in 15 s. Many share one.
    longest = MAX_WAIT / (len(run.scopes) if 0 < len(run.scopes) < MANY_SCOPES else 1)
    return (
        replace(health, next_try=now + min(wait, longest * random.uniform(0.92, 1)))
        if wait
        else health
    )
