"""Which call a scope makes next, and when."""

from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.keys import decode_scope
from thresher.core.policy import breaker
from thresher.core.policy.health import DOWN_AFTER, is_down
from thresher.core.policy.state import FOREVER, WELL, Health, Kind, Policy, Role, Scope
from thresher.core.policy.throttling import LONG_RUN, MAX_WAIT, patience, throttle

PROBE_PRIORITY = 5  # for this long, a batch that has failed goes before new ones
FAILURES_PER_SUSPECT_TURN = 4
DRAIN_PATIENCE = 3  # how long a drain waits for an open breaker

_TURNS = [Kind.FRESH, Kind.RESUME, Kind.SUSPECT, Kind.CANARY]


class NextCall(NamedTuple):
    at: float
    kind: Kind


def plan(scope: Scope, queue: Health, policy: Policy, now: float) -> NextCall | None:
    """The scope's next call, which may lie in the future. `queue` is the handler's health."""
    if scope.lost:
        return NextCall(0, Kind.RECOVER)
    mode, paused_until = policy.mode, max(scope.health.paused_until, queue.paused_until)
    if queue.paused_tenants and decode_scope(scope.name)[0] in queue.paused_tenants:
        paused_until = FOREVER
    if mode.role is Role.APART:
        scope = replace(scope, oldest=None)  # new batches are for other workers
    # The usual case comes first, because a scan asks this of thousands of scopes.
    only_new = scope.resume_at is None and scope.suspect_at is None and scope.oldest is not None
    held = queue.run.since or queue.throttle or paused_until
    if only_new and not held and scope.health == WELL:
        return NextCall(ripe_at(scope, policy), Kind.FRESH)
    due = _due(scope, policy, now)
    calls = [NextCall(due[kind], kind) for kind in _order(scope, queue, policy, now) if kind in due]
    for health in (scope.health, queue):
        opens_at = breaker.opens_at(health, scope, policy, now)
        waits_for = DOWN_AFTER if health.throttle else DRAIN_PATIENCE
        if mode.draining and opens_at > max((health.run.since or now) + waits_for, mode.started_at):
            calls = []
        calls = [NextCall(max(at, opens_at), kind) for at, kind in calls]
    if scope.suspected_since is not None:
        overdue_at = scope.suspected_since + policy.handler.give_up_after
        if not mode.draining or overdue_at <= mode.started_at:
            calls.insert(0, NextCall(overdue_at, Kind.OVERDUE))
    if not calls or (mode.draining and paused_until > now):
        return None
    at, kind = min(calls, key=lambda call: max(call.at, now, paused_until))
    return NextCall(max(at, paused_until), kind)


def flows_freely(scope: Scope, queue: Health, policy: Policy, now: float) -> bool:
    """Whether any number of new batches may be leased, with no other kind of call between them."""
    health = scope.health
    if throttle(queue, now) or breaker.is_open(queue, policy):
        return False
    paced = health.run.failures or throttle(health, now) or health.size_limit or health.canaries
    other_is_due = any(at is not None and at <= now for at in (scope.resume_at, scope.suspect_at))
    return not (paced or other_is_due) and health.last_kind is Kind.FRESH


def ripe_at(scope: Scope, policy: Policy) -> float:
    """When the scope's ready rows have waited long enough."""
    assert scope.oldest is not None
    handler = policy.handler
    if policy.mode.draining:
        return 0
    if handler.debounce is None:
        return 0 if scope.full or scope.eager else scope.oldest + handler.max_wait
    if handler.coalesce_by:  # no key can have been quiet for longer. The claim looks at each.
        return scope.oldest + handler.debounce
    return min((scope.newest or 0) + handler.debounce, scope.oldest + handler.max_wait)


def began(
    scope: Scope, queue: Health, kind: Kind, policy: Policy, now: float, random: Random
) -> tuple[Health, Health]:
    """The scope's and the handler's health once a call has been leased."""
    untroubled = scope.health is WELL and not (queue.run.since or queue.throttle)
    if kind not in _TURNS or (untroubled and kind is Kind.FRESH):
        return scope.health, queue
    health = breaker.began(scope.health, scope, policy, now, random)
    run = health.run
    if kind is not Kind.SUSPECT and _looks_like_outage(scope, queue, policy, now):
        newest = scope.newest if kind is Kind.CANARY else None
        run = replace(run, tries=run.tries + 1, newest_tried=newest or run.newest_tried)
    queue = breaker.began(queue, scope, policy, now, random)
    return replace(health, run=run, last_kind=kind, hurried=False), queue


def wants_newest(scope: Scope) -> bool:
    """Whether a canary is the newest message, or one at random."""
    return scope.health.run.tries <= 1 or (scope.newest or 0) > scope.health.run.newest_tried


def _due(scope: Scope, policy: Policy, now: float) -> dict[Kind, float]:
    """When each kind of call that the scope has is due, the breaker aside."""
    run, mode, due = scope.health.run, policy.mode, {}
    if scope.oldest is not None:
        due[Kind.FRESH] = due[Kind.CANARY] = ripe_at(scope, policy)
        # A probe tells more than further new batches that fail, so those come ever later.
        excess = min(run.failures, breaker.FREE_FAILURES) - 1 - policy.handler.concurrency
        if run.since and run.since <= now and excess > 0 and policy.patient:
            due[Kind.FRESH] = max(due[Kind.FRESH], run.since + excess * breaker.MIN_WAIT)
    if scope.resume_at is not None:
        # A drain sits out the attempts, but not a long Retry-After.
        longest = max([MAX_WAIT, *(delay for rule in policy.rules for delay in rule.delays)])
        if not mode.draining or scope.resume_at <= now + longest:
            due[Kind.RESUME] = scope.resume_at
            if run.since:
                due.setdefault(Kind.CANARY, scope.resume_at)
    if scope.suspect_at is not None and not (mode.draining and scope.suspect_at > mode.started_at):
        due[Kind.SUSPECT] = scope.suspect_at
    return due


def _order(scope: Scope, queue: Health, policy: Policy, now: float) -> list[Kind]:
    """Of the kinds of call that are due, the first in this list goes."""
    health, run = scope.health, scope.health.run
    limit = throttle(health, now) or throttle(queue, now)
    if _looks_like_outage(scope, queue, policy, now):
        # The first try is an ordinary call. So is every other one behind a rate limit, until the
        # scope is down: tries are then too rare to spend on a batch that may hold a bad message.
        alternates = limit and not is_down(health, now)
        ordinary = run.tries == 0 or (alternates and run.tries % 2 == 0) or not policy.bisects
        return [*([] if ordinary else [Kind.CANARY]), Kind.RESUME, Kind.FRESH, Kind.SUSPECT]
    turn = _TURNS.index(health.last_kind) + 1
    order = _TURNS[turn:] + _TURNS[:turn]
    # Behind a run of bad messages, whole batches fail while canaries from the newest end pass. So
    # canaries keep a turn until another kind of call passes, and new messages keep flowing.
    canaries = health.canaries and policy.bisects and policy.patient and scope.oldest is not None
    if not canaries:
        order.remove(Kind.CANARY)
    if not policy.patient:
        return order
    resume_at = None if canaries else scope.resume_at
    if resume_at is not None and (limit or resume_at > now - PROBE_PRIORITY):
        order = _last(Kind.FRESH, order)
    suspects_turn = health.failure_seq % FAILURES_PER_SUSPECT_TURN == 0
    if limit and limit.spacing:
        # Just after a pass is the worst moment, so their turn follows the wait after a failure.
        goes = suspects_turn and run.failures == 1
        return [Kind.SUSPECT, *order] if goes else _last(Kind.SUSPECT, order)
    woken = scope.suspect_at == 0
    if resume_at is not None and ((limit and run.since) or not (woken or suspects_turn)):
        return _last(Kind.SUSPECT, order)
    return order


def _last(kind: Kind, order: list[Kind]) -> list[Kind]:
    return sorted(order, key=lambda other: other is kind)


def _looks_like_outage(scope: Scope, queue: Health, policy: Policy, now: float) -> bool:
    run = scope.health.run
    if not (run.since and policy.patient):
        return False
    if excused_for := patience(None, now, scope.health, queue):
        return run.failures >= LONG_RUN and now > run.since + excused_for
    return run.alone > 1 or breaker.is_open(scope.health, policy) or breaker.is_open(queue, policy)
