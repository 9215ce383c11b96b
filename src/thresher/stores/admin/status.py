"""What is in each queue, and why it is or is not moving."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from thresher.core.display import counted
from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_scope, describe_scope
from thresher.core.policy.health import DOWN_AFTER, MANY_SCOPES, is_down
from thresher.core.policy.state import Health
from thresher.core.rules import Method
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database
from thresher.stores.queue.healths import decode as read_health
from thresher.stores.sources.intake import SourceStatus, read_sources

# `resume` is the only end of a pause that lasts until this time.
FOREVER = 1e11
MAX_LISTED_SCOPES = 100

State = Literal["ok", "degraded", "paused", "down", "stranded"]
_WORST_FIRST = ("down", "paused", "degraded")


@dataclass(frozen=True)
class ScopeStatus:
    """A scope that is down, paused or degraded. `dead_at` is for the first of its suspects."""

    name: str
    tenant: str | None
    state: State
    next_try: datetime | None
    last_error: str | None
    since: datetime | None = None
    suspects: int = 0
    dead_at: datetime | None = None


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    started_at: datetime
    seen_at: datetime


@dataclass(frozen=True)
class QueueStatus:
    """The five counts are disjoint. `oldest_age` is in seconds, and leaves out `scheduled`."""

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

    @property
    def pending(self) -> int:
        return self.waiting + self.running + self.retrying + self.scheduled


class _Failed(NamedTuple):
    """A scope's batches that have failed."""

    suspects: int = 0
    since: float | None = None
    due_at: float | None = None
    dead_at: float | None = None


def read_status(
    database: Database,
    handlers: Mapping[str, AnyHandler],
    feeds: Mapping[str, Collection[str]] | None = None,
) -> dict[str, QueueStatus]:
    """`feeds` gives the queues that each source fills, by the source's name."""
    feeds = feeds or {}
    counts: dict[str, Counter[str]] = defaultdict(Counter, {name: Counter() for name in handlers})
    oldest: dict[str, float] = {}
    healths: dict[str, dict[str | None, Health]] = defaultdict(dict)
    failed: dict[str, dict[str, _Failed]] = defaultdict(dict)
    workers = defaultdict(list)
    with database.read() as tx:
        now = tx.now
        for queue, state, count, since in tx.run("counts"):
            counts[queue][state] = int(count)
            if since is not None and state != "scheduled":
                oldest[queue] = min(since, oldest.get(queue, now))
        for queue, scope, health in tx.run("all_healths"):
            healths[queue][scope] = read_health(health)
        for queue, scope, suspects, *times in tx.run("failed_batches"):
            failed[queue][scope] = _Failed(int(suspects), *times)
        for worker, host, pid, queues, started, seen in tx.run("workers"):
            found = WorkerStatus(worker, host, pid, to_datetime(started), to_datetime(seen))
            for queue in json.loads(queues):
                workers[queue].append(found)
        sources = read_sources(tx, feeds)
    statuses = {}
    for queue, count in counts.items():
        whole = healths[queue].get(None, Health())
        scopes = _troubled(queue, healths[queue], failed[queue], handlers.get(queue), now)
        state, reason, next_try, since = _explain(scopes)
        if queue not in handlers:
            state, next_try, since = "stranded", None, None
            reason = "no handler in this app has this name"
        statuses[queue] = QueueStatus(
            waiting=count["ready"] + count["blocked"] + count["held"] - count["in_batches"],
            running=count["calling"],
            retrying=count["in_batches"] - count["calling"],
            scheduled=count["scheduled"],
            dead=count["dead"],
            suspects=sum(scope.suspects for scope in failed[queue].values()),
            oldest_age=now - oldest[queue] if queue in oldest else None,
            last_error=whole.error,
            state=state,
            reason=reason,
            next_try=next_try,
            scopes=tuple(scopes[:MAX_LISTED_SCOPES]),
            workers=tuple(workers[queue]),
            sources=tuple(sources[name] for name, fed in feeds.items() if queue in fed),
            since=since,
            dead_at=min((scope.dead_at for scope in scopes if scope.dead_at), default=None),
        )
    return statuses


def _troubled(
    queue: str,
    healths: dict[str | None, Health],
    failed: dict[str, _Failed],
    handler: AnyHandler | None,
    now: float,
) -> list[ScopeStatus]:
    """The handler itself comes first. Then the worst state, and the longest in it."""
    whole, found = healths.get(None, Health()), []
    bisects = handler is None or handler.probe.method is Method.BISECT
    for scope in healths.keys() | failed.keys():
        health, batches = (
            healths.get(scope, Health()),
            failed.get(scope) if scope is not None else None,
        )
        suspects, since, due_at, dead_at = batches or _Failed()
        # A run of failures means nothing once its messages are gone, unless it is killing them.
        waits = bool(failed if scope is None else batches)
        waits |= not bisects and now < health.run.latest + DOWN_AFTER
        waits &= scope is not None or len(whole.run.scopes) >= MANY_SCOPES
        at = max(now, health.next_try, whole.next_try, due_at or 0)
        state: State
        if health.paused_until > now:
            state, at, since = "paused", health.paused_until, None
        elif waits and is_down(health, now):
            if since and handler and bisects:  # none dies meanwhile
                dead_at = since + handler.give_up_after
            state, since = "down", health.run.since
        elif suspects:
            state = "degraded"
        else:
            continue
        next_try = None if at >= FOREVER else to_datetime(at)
        status = ScopeStatus(
            name=describe_scope(queue, scope or ""),
            tenant=decode_scope(scope or "")[0],
            state=state,
            next_try=next_try,
            last_error=health.error if next_try else None,
            since=None if since is None else to_datetime(since),
            suspects=suspects,
            dead_at=None if dead_at is None else to_datetime(dead_at),
        )
        found.append(((scope is not None, _WORST_FIRST.index(state), since or 0, scope), status))
    return [status for _, status in sorted(found, key=lambda entry: entry[0])]


def _explain(
    scopes: list[ScopeStatus],
) -> tuple[State, str | None, datetime | None, datetime | None]:
    if not scopes:
        return "ok", None, None, None
    first = scopes[0]
    reason = f"{first.name} is {first.state}"
    if first.next_try is None:
        return first.state, f"{reason} until it is resumed", None, None
    if len(scopes) > 1:
        reason += f", and {counted(len(scopes) - 1, 'more scope')} in trouble"
    return first.state, f"{reason}: {first.last_error}", first.next_try, first.since
