"""Reading what is in each queue. `account` says why it is or is not moving."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_scope, describe_scope
from thresher.core.policy.state import FOREVER, WELL, Health
from thresher.core.schedules import Timer
from thresher.core.times import to_datetime
from thresher.stores.admin import timings
from thresher.stores.admin.account import STALLED_AFTER, Facts, Running, account
from thresher.stores.admin.findings import Finding, State
from thresher.stores.admin.scopes import ScopeStatus, read_trouble, troubled
from thresher.stores.admin.timings import Timing
from thresher.stores.admin.waits import read_waits
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue.leases import Phase, decode_calls
from thresher.stores.queue.schedules import ScheduleStatus, read_schedules
from thresher.stores.sources.intake import SourceStatus, read_sources

MAX_LISTED_SCOPES = 100
_COUNTED = ("waiting", "running", "retrying", "scheduled", "dead", "deferred")


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    started_at: datetime
    seen_at: datetime
    phase: Phase = Phase.WORKING
    handlers: tuple[str, ...] = ()  # those that it runs


@dataclass(frozen=True)
class QueueStatus:
    """The counts of states are disjoint. `oldest_age`, in seconds, leaves out the scheduled and the
    deferred."""

    waiting: int
    running: int
    retrying: int
    scheduled: int
    dead: int
    suspects: int  # items, whose members are among `retrying`
    oldest_age: float | None
    last_error: str | None
    state: State
    reason: str | None
    next_try: datetime | None
    scopes: tuple[ScopeStatus, ...]
    workers: tuple[WorkerStatus, ...]
    sources: tuple[SourceStatus, ...] = ()
    since: datetime | None = None  # when it became `down` or `degraded`: the first failure
    dead_at: datetime | None = None  # the earliest that a suspect will be dead, if nothing changes
    paused: bool = False  # the whole handler, by hand
    paused_tenants: tuple[str, ...] = ()  # by hand
    down: bool = False  # any scope is, even if `state` says `paused`
    scope_count: int = 0  # how many `scopes` would have, were it not cut short
    waits: tuple[Finding, ...] = ()  # why messages wait, other than for trouble
    unattended: bool = False  # no worker takes its messages, though it has some, or others have one
    deferred: int = 0
    deferred_since: datetime | None = None
    account: tuple[Finding, ...] = ()  # all that is to be said of it, the most urgent first
    call_time: Timing | None = None  # in the last 15 minutes
    wait_time: Timing | None = None  # from when a message was due to its first call

    @property
    def pending(self) -> int:
        return self.waiting + self.running + self.retrying + self.scheduled + self.deferred


class Deferred(NamedTuple):
    name: str
    scope: str
    messages: int
    since: datetime
    due_at: datetime


class Setup(NamedTuple):
    """What status must know of an app."""

    handlers: Mapping[str, AnyHandler]
    feeds: Mapping[str, Collection[str]]  # by a source's name, the queues that it fills
    timers: Sequence[Timer]
    max_attempts: int | None
    redacts: bool  # then only the types of errors are shown


class Status(NamedTuple):
    at: datetime
    queues: dict[str, QueueStatus]
    schedules: list[ScheduleStatus]


def read_status(database: Database, setup: Setup, most_scopes: int | None) -> Status:
    handlers, queues = setup.handlers, {}
    with database.read() as tx:
        now, (counts, oldest) = tx.now, _counts(tx, handlers)
        healths, failed = read_trouble(tx, setup.redacts)
        workers, running, in_long_calls = _workers(tx), _running(tx), _in_long_calls(tx)
        behind_calls = dict[str, int](tx.run("behind_calls", seqs=in_long_calls))
        behind_retries = dict[str, int](tx.run("behind_retries", seqs=in_long_calls))
        next_retry = dict[str, float](tx.run("next_retries"))
        deferred = {queue: (since, due) for queue, since, due in tx.run("deferrals")}
        sources, timed = read_sources(tx, setup.feeds), timings.recent(tx)
        schedules = read_schedules(tx, setup.timers, setup.redacts)
        wholes = {queue: healths[queue].get(None, WELL) for queue in counts}
        with_work = _not_paused(tx, {queue: wholes[queue] for queue in oldest})
    with database.read_indexed() as tx:  # it uses the workers' statements, which need their indexes
        waits = read_waits(tx, handlers, schedules)
    has_workers = any(one.phase is Phase.WORKING for queue in handlers for one in workers[queue])
    for queue, count in counts.items():
        handler, whole = handlers.get(queue), wholes[queue]
        scopes = troubled(queue, healths[queue], failed[queue], handler, setup.max_attempts, now)
        backoffs = (one.next_try for one in healths[queue].values() if one.next_try > now)
        facts = Facts(
            name=queue,
            handler=handler,
            now=now,
            counts=count,
            oldest_age=now - oldest[queue] if queue in oldest else None,
            has_work=queue in with_work,
            health=whole,
            scopes=scopes,
            phases=[worker.phase for worker in workers[queue]],
            others_have_workers=has_workers,
            running=running[queue],
            behind_calls=int(behind_calls.get(queue, 0)),
            behind_retries=int(behind_retries.get(queue, 0)),
            next_retry=next_retry.get(queue),
            backoff=min(backoffs, default=None),
            deferred=deferred.get(queue),
            call_time=timed.get((queue, "call")),
            schedules=[one for one in schedules if queue in one.handlers or not one.handlers],
            waits=waits[queue],
        )
        state, findings = account(facts)
        trouble = [scope for scope in scopes if handler and not scope.is_pause_by_hand]
        queues[queue] = QueueStatus(
            **{name: count[name] for name in _COUNTED},
            suspects=sum(scope.suspects for scope in failed[queue].values()),
            oldest_age=facts.oldest_age,
            last_error=whole.error,
            state=state,
            reason=_reason(state, findings),
            next_try=scopes[0].next_try if handler and scopes else None,
            scopes=tuple(scopes[:most_scopes]),
            workers=tuple(one for one in workers[queue] if one.phase is not Phase.GONE),
            sources=tuple(sources[name] for name, fed in setup.feeds.items() if queue in fed),
            since=trouble[0].since if trouble else None,
            dead_at=min((scope.dead_at for scope in scopes if scope.dead_at), default=None),
            paused=whole.paused_until >= FOREVER,
            paused_tenants=tuple(sorted(whole.paused_tenants)),
            down=any(scope.state == "down" for scope in scopes),
            scope_count=len(scopes),
            waits=tuple(waits[queue]),
            unattended=any(finding.cause == "no_worker" for finding in findings),
            deferred_since=to_datetime(deferred[queue][0]) if queue in deferred else None,
            account=tuple(findings),
            call_time=facts.call_time,
            wait_time=timed.get((queue, "wait")),
        )
    return Status(to_datetime(now), queues, schedules)


def deferred_batches(database: Database, queue: str, most: int) -> list[Deferred]:
    """The first to come back."""
    with database.read() as tx:
        found = tx.run("deferred_batches", queue=queue, limit=most)
    return [
        Deferred(describe_scope(queue, scope), scope, members, *map(to_datetime, times))
        for scope, members, *times in found
    ]


def _reason(state: State, findings: Sequence[Finding]) -> str | None:
    """The titles of the findings that have given it its state."""
    if state == "ok":
        return None
    named = [one for one in findings if one.cause in ("stranded", "down", "paused", "degraded")]
    told = named or [one for one in findings if one.title]
    # What `Outcome.retry` keeps back has no error.
    whys = [one.error or (one.detail if one.cause == "degraded" else None) for one in told]
    return "; ".join(
        f"{one.title}: {why}" if why else one.title for one, why in zip(told, whys, strict=True)
    )


def _counts(
    tx: Transaction, queues: Collection[str]
) -> tuple[dict[str, Counter[str]], dict[str, float]]:
    """For each queue, its messages by state, and when the oldest that is due took its place."""
    rows: dict[str, Counter[str]] = defaultdict(Counter, {name: Counter() for name in queues})
    oldest: dict[str, float] = {}
    for queue, state, count, place in tx.run("counts"):
        rows[queue][state] = int(count)
        if place is not None and state not in ("scheduled", "deferred"):
            oldest[queue] = min(place, oldest.get(queue, math.inf))
    counts = {
        queue: Counter(
            waiting=n["ready"] + n["blocked"] + n["held"] - n["in_batches"],
            running=n["calling"],
            retrying=n["in_batches"] - n["calling"],
            **{state: n[state] for state in ("scheduled", "deferred", "dead")},
        )
        for queue, n in rows.items()
    }
    return counts, oldest


def _workers(tx: Transaction) -> dict[str, list[WorkerStatus]]:
    workers = defaultdict(list)
    for id, host, pid, queues, started, seen, phase in tx.run("workers"):
        times, handlers = (to_datetime(started), to_datetime(seen)), tuple(json.loads(queues))
        worker = WorkerStatus(id, host, pid, *times, Phase(phase), handlers)
        for queue in handlers:
            workers[queue].append(worker)
    return workers


def _running(tx: Transaction) -> dict[str, list[Running]]:
    running = defaultdict(list)
    for queue, since, members, calls, is_alive in tx.run("running"):
        running[queue].append(Running(since or tx.now, members, calls, bool(is_alive)))
    return running


def _in_long_calls(tx: Transaction) -> list[int]:
    leased = [decode_calls(calls) for (calls,) in tx.run("old_leases", age=STALLED_AFTER)]
    return [seq for calls in leased for batch in calls for seq in batch.members]


def _not_paused(tx: Transaction, healths: Mapping[str, Health]) -> set[str]:
    """Of queues that have due messages, those where any is not a paused tenant's."""
    pausing = [queue for queue, health in healths.items() if health.paused_tenants]
    due = tx.run("due_scopes", queues=pausing) if pausing else []
    free = {q for q, scope in due if decode_scope(scope)[0] not in healths[q].paused_tenants}
    return free | (healths.keys() - pausing)
