"""The one account of a queue: its state, and the sentences that explain it.

`thresher status`, its `--check`, the metrics and the dashboard all show what `account` gives. It
reads nothing itself, and says only what its facts show.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from thresher.core.display import brief, counted, due, listed, span, stamp
from thresher.core.handlers import AnyHandler
from thresher.core.policy.state import Health
from thresher.core.times import to_datetime
from thresher.stores.admin.findings import Finding, Level, State
from thresher.stores.admin.scopes import WORST_FIRST, ScopeStatus, Trouble, errors_by_shape
from thresher.stores.admin.timings import Timing
from thresher.stores.queue.leases import Phase
from thresher.stores.queue.schedules import ScheduleStatus

STALLED_AFTER = 60  # seconds in which due messages have not moved
# A call is unusually long at this many times the 95th percentile.
UNUSUAL = 3
# A worker that is being replaced stands for the one that is starting.
ATTENDING = frozenset([Phase.WORKING, Phase.REPLACED, Phase.GONE])


class Running(NamedTuple):
    """Calls that were leased together."""

    since: float
    members: int
    calls: int
    is_alive: bool  # its worker still renews its lease


class Facts(NamedTuple):
    name: str
    handler: AnyHandler | None
    now: float
    counts: Counter[str]  # of messages, by state
    oldest_age: float | None
    has_work: bool  # a message is due, and its tenant is not paused by hand
    health: Health  # the handler's own
    scopes: Sequence[ScopeStatus]  # all that are in trouble, the worst first
    phases: Sequence[Phase]  # of its live workers
    others_have_workers: bool
    running: Sequence[Running]
    behind_calls: int  # waiting messages whose key is in a call that has run for a minute
    behind_retries: int  # waiting messages whose key is in a retry, a suspect or a deferred batch
    next_retry: float | None
    backoff: float | None  # when the first of its scopes that back off may be called again
    deferred: tuple[float, float] | None  # since when the first is, and when the next comes back
    call_time: Timing | None
    schedules: Sequence[ScheduleStatus]  # its own, and those whose queues are not known yet
    waits: Sequence[Finding]

    @property
    def slots(self) -> int:
        """How many calls its workers can run at once."""
        each = self.handler.concurrency if self.handler else 0
        return each * max(1, self.phases.count(Phase.WORKING))

    def ago(self, moment: datetime | None) -> str:
        return f"{span(self.now - moment.timestamp())} ago" if moment else "some time ago"


def account(facts: Facts) -> tuple[State, list[Finding]]:
    """The findings that most need an operator come first."""
    if facts.handler is None:
        return "stranded", [_stranded(facts)]
    stalls = [*_no_worker(facts), *_long_calls(facts, facts.handler), *_late_schedules(facts)]
    findings = [
        *_trouble(facts),
        *(finding for finding, _ in stalls),
        *_notes(facts, facts.handler),
    ]
    findings.sort(key=lambda finding: ["fault", "warning", "note"].index(finding.level))
    if facts.scopes:
        return facts.scopes[0].state, findings
    stalls += [(wait, wait.level == "fault") for wait in facts.waits]
    return "stalled" if any(is_stalled for _, is_stalled in stalls) else "ok", findings


def late(schedule: ScheduleStatus, now: float) -> Finding | None:
    """What is wrong with a schedule, if anything is."""
    title, tick = f"The schedule {schedule.description}", schedule.next_tick
    if tick and schedule.error:
        detail = f"Its function fails, so its tick of {stamp(tick)} is still due."
        return Finding(
            "late_schedule", detail, None, "fault", f"{title} is failing", schedule.error
        )
    if tick and now > tick.timestamp() + STALLED_AFTER:
        detail = f"No worker has published its tick of {stamp(tick)}."
        return Finding("late_schedule", detail, None, "fault", f"{title} is overdue")
    return None


def _stranded(facts: Facts) -> Finding:
    pending = facts.counts.total() - facts.counts["dead"]
    held = counted(pending, "message") if pending else counted(facts.counts["dead"], "dead letter")
    detail = (
        f"It holds {held}, and this app has no handler of that name. If the handler was renamed, "
        f"run `thresher move APP {facts.name} NEW`."
    )
    return Finding(
        "stranded", detail, None, "fault" if pending else "warning", f"{facts.name} is stranded"
    )


def _trouble(facts: Facts) -> Iterator[Finding]:
    """One finding for all the scopes in a state, so that 200 take no more room than one."""
    by_hand = [scope for scope in facts.scopes if scope.is_pause_by_hand]
    whole = [scope for scope in by_hand if scope.tenant is None]
    for paused in filter(None, [whole, [scope for scope in by_hand if scope.tenant is not None]]):
        it, which = ("they are", _which(paused)) if paused[1:] else ("it is", "it")
        title = f"{_subject(facts, paused)} paused until {it} resumed"
        detail = f"Someone paused {which}. Messages wait for `thresher resume`."
        yield Finding("paused", detail, None, "warning", title)
    for state in WORST_FIRST:
        alike = [s for s in facts.scopes if s.state == state and not s.is_pause_by_hand]
        if alike:
            yield _scopes(facts, state, alike)


def _scopes(facts: Facts, state: Trouble, alike: list[ScopeStatus]) -> Finding:
    first = alike[0]
    is_whole = first.scope is None  # the handler's own wait holds every scope, tried or not
    title = f"{_subject(facts, [first] if is_whole else alike)} {state}"
    level: Level = "fault" if state == "down" else "warning"
    sentences: list[str] = []
    messages: dict[str, object] = {}
    if state == "paused":
        sentences.append("The handler or one of its rules asked to wait.")
    elif state == "down":
        sentences.append(
            _failures(facts, first, "The first one's" if alike[1:] and not is_whole else "Its")
        )
        if is_whole:
            title += " as a whole"
            sentences.append("So all its tenants and groups wait, tried or not.")
        sentences.append("Work resumes by itself when a call passes.")
    else:
        messages = {"suspect": True} if any(s.suspects for s in alike) else {"state": "retrying"}
        sentences += _suspects(facts, alike)
    if alike[1:] and not is_whole:
        sentences.append(f"They are {_which(alike)}.")
    errors = errors_by_shape(alike)
    if errors[1:]:
        sentences.append(f"They have {len(errors):,} different errors.")
    commonest = errors[0][0] if errors else None
    until = min((scope.next_try for scope in alike if scope.next_try), default=None)
    return Finding(state, " ".join(sentences), until, level, title, commonest, messages)


def _failures(facts: Facts, scope: ScopeStatus, whose: str) -> str:
    """Not "every call for so long": it may have had none lately, as under a pause."""
    if scope.failures == 1:
        return f"{whose} last call failed, {facts.ago(scope.failed_at)}."
    since = f", the first {facts.ago(scope.since)}" if scope.state == "down" else ""
    latest = facts.ago(scope.failed_at)
    return f"{whose} last {scope.failures:,} calls have failed{since}, and the latest {latest}."


def _suspects(facts: Facts, degraded: list[ScopeStatus]) -> Iterator[str]:
    since = facts.ago(min((scope.since for scope in degraded if scope.since), default=None))
    if not (count := sum(scope.suspects for scope in degraded)):
        yield f"`Outcome.retry` began to keep messages back {since}."
        yield "They are tried ever less often."
        return
    first = "It" if count == 1 else "The first"
    holds = "They hold" if degraded[1:] else "It holds"
    yield f"{holds} {counted(count, 'suspect')}, which began to fail {since}."
    if dead_at := min((scope.dead_at for scope in degraded if scope.dead_at), default=None):
        yield f"{first} will be dead {due(dead_at, to_datetime(facts.now))} if it keeps failing."
    if not degraded[1:] and degraded[0].failures > 1:
        yield _failures(facts, degraded[0], "The")


def _subject(facts: Facts, scopes: Sequence[ScopeStatus]) -> str:
    """With its verb, as in `40 tenants of ship are`."""
    if len(scopes) == 1:
        return f"{scopes[0].name} is"
    return f"{counted(len(scopes), _noun(scopes))} of {facts.name} are"


def _noun(scopes: Sequence[ScopeStatus]) -> str:
    return "tenant" if len({s.tenant for s in scopes} - {None}) == len(scopes) else "scope"


def _which(scopes: Sequence[ScopeStatus]) -> str:
    by_tenant = _noun(scopes) == "tenant"
    return listed([(by_tenant and scope.tenant) or scope.name for scope in scopes])


def _no_worker(facts: Facts) -> Iterator[tuple[Finding, bool]]:
    """Each of these three gives a finding, and whether the queue has stalled for it."""
    is_paused = any(scope.is_pause_by_hand and scope.tenant is None for scope in facts.scopes)
    is_wanted = facts.has_work or facts.others_have_workers
    if is_wanted and not is_paused and ATTENDING.isdisjoint(facts.phases):
        title = "has no live worker, though other queues have"
        if facts.phases:
            title = "has no worker that takes new messages"
        elif facts.has_work:
            title = "has messages and no live worker"
        finding = Finding(
            "no_worker", "Start one with `thresher run`.", None, "fault", f"{facts.name} {title}"
        )
        yield finding, (facts.oldest_age or 0) > STALLED_AFTER


def _long_calls(facts: Facts, handler: AnyHandler) -> Iterator[tuple[Finding, bool]]:
    if lost := sum(one.members for one in facts.running if not one.is_alive):
        detail = (
            f"A worker that had {counted(lost, 'message')} is gone. The next one takes them over."
        )
        yield Finding("lost_worker", detail), False
    long = [one for one in facts.running if one.is_alive and facts.now - one.since >= STALLED_AFTER]
    if not long:
        return
    longest, usual = facts.now - min(one.since for one in long), facts.call_time
    fill_slots = sum(one.calls for one in long) >= facts.slots
    held_up = facts.counts["waiting"] if fill_slots else facts.behind_calls
    is_overdue = longest > handler.timeout
    # With no other call to go by, it is only worth a warning if something waits for it.
    is_unusual = longest > UNUSUAL * usual.p95 if usual else held_up > 0
    sentences = [f"Its timeout is {span(handler.timeout)}."]
    sentences += [f"Most calls take under {brief(usual.p95)}."] if usual else []
    sentences += [f"Meanwhile {counted(held_up, 'message')} must wait."] if held_up else []
    title = f"A call of {facts.name} has been running for {span(longest)}"
    detail = " ".join(sentences)
    if is_overdue or is_unusual:
        level: Level = "fault" if is_overdue else "warning"
        finding = Finding("long_call", detail, None, level, title, None, {"state": "running"})
        yield finding, is_overdue or held_up > 0
    else:
        yield Finding("long_call", f"{title}. {detail}"), False


def _late_schedules(facts: Facts) -> Iterator[tuple[Finding, bool]]:
    for one in facts.schedules:
        if finding := late(one, facts.now):
            yield finding, bool(one.handlers)


def _notes(facts: Facts, handler: AnyHandler) -> Iterator[Finding]:
    waiting, retrying = facts.counts["waiting"], facts.counts["retrying"]
    if behind := facts.behind_retries:
        some = f"All {waiting:,}" if behind >= waiting > 1 else f"{behind:,}"
        detail = (
            f"{some} of the waiting messages must follow an older one of the same key, which is "
            "failing or has been put off."
        )
        yield Finding("key", detail, messages={"state": "retrying"})
    is_told_of = not all(scope.is_pause_by_hand for scope in facts.scopes)
    if retrying and facts.next_retry is not None and not is_told_of:
        due_at = max(facts.now, facts.next_retry, facts.health.next_try)
        until = None if facts.scopes else to_datetime(due_at)
        detail = f"Another try is to come for {counted(retrying, 'message')}."
        yield Finding(
            "retry", detail, until, error=facts.health.error, messages={"state": "retrying"}
        )
    elif waiting and facts.backoff and not facts.scopes:
        detail = "Calls have lately failed, so the next ones are spaced out."
        yield Finding("retry", detail, to_datetime(facts.backoff), error=facts.health.error)
    if facts.deferred:
        since, until = map(to_datetime, facts.deferred)
        deferred = counted(facts.counts["deferred"], "message")
        detail = f"The handler has deferred {deferred}, the first {facts.ago(since)}."
        yield Finding("deferred", detail, until, messages={"state": "deferred"})
    yield from facts.waits
    if waiting > behind and handler.max_wait >= 10 and not handler.debounce:
        yield Finding(
            "max_wait", f"A batch that is not full waits up to {span(handler.max_wait)} for more."
        )
    calls = sum(one.calls for one in facts.running if one.is_alive)
    rest = waiting + retrying - behind - facts.behind_calls
    if calls and rest > 0 and (facts.oldest_age or 0) > STALLED_AFTER:
        in_hand = f"The workers have {counted(calls, 'call')} in hand"
        if calls >= facts.slots:
            yield Finding("busy", f"{in_hand}, and room for no more.")
        elif handler.order_by or handler.coalesce_by:
            yield Finding("key", f"{in_hand}. Each key is in one call at a time.")
        else:
            yield Finding("busy", f"{in_hand}, of up to {facts.slots:,}.")
