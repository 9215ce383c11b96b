"""What is in each queue, and why it is or is not moving."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from thresher.core.keys import decode_scope, describe_scope
from thresher.core.policy.state import Health
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database
from thresher.stores.records import read_health
from thresher.stores.sources import SourceStatus, read_sources

# `resume` is the only end of a pause that lasts until this time.
FOREVER = 1e11
MAX_LISTED_SCOPES = 100

State = Literal["ok", "paused", "down", "stranded"]


@dataclass(frozen=True)
class ScopeStatus:
    """A scope that is down or paused."""

    name: str
    tenant: str | None
    state: State
    next_try: datetime | None
    last_error: str | None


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

    @property
    def pending(self) -> int:
        return self.waiting + self.running + self.retrying + self.scheduled


def read_status(
    database: Database,
    handlers: Collection[str],
    feeds: Mapping[str, Collection[str]] | None = None,
) -> dict[str, QueueStatus]:
    """`feeds` gives the queues that each source fills, by the source's name."""
    feeds = feeds or {}
    counts: dict[str, Counter[str]] = defaultdict(Counter, {name: Counter() for name in handlers})
    oldest: dict[str, float] = {}
    healths: dict[str, dict[str | None, Health]] = defaultdict(dict)
    workers = defaultdict(list)
    with database.read() as tx:
        now = tx.now
        for queue, state, count, since in tx.run("counts"):
            counts[queue][state] = int(count)
            if since is not None and state != "scheduled":
                oldest[queue] = min(since, oldest.get(queue, now))
        for queue, scope, health in tx.run("all_healths"):
            healths[queue][scope] = read_health(health)
        for worker, host, pid, queues, started, seen in tx.run("workers"):
            found = WorkerStatus(worker, host, pid, to_datetime(started), to_datetime(seen))
            for queue in json.loads(queues):
                workers[queue].append(found)
        sources = read_sources(tx, feeds)
    statuses = {}
    for queue, count in counts.items():
        whole = healths[queue].get(None, Health())
        scopes = _troubled(queue, healths[queue], queue in oldest, now)
        state, reason, next_try = _explain(scopes)
        if queue not in handlers:
            state, next_try = "stranded", None
            reason = "no handler in this app has this name"
        statuses[queue] = QueueStatus(
            waiting=count["ready"] + count["blocked"] - count["loose"],
            running=count["calling"],
            retrying=count["held"] + count["loose"] - count["calling"],
            scheduled=count["scheduled"],
            dead=count["dead"],
            suspects=count["suspects"],
            oldest_age=now - oldest[queue] if queue in oldest else None,
            last_error=whole.error,
            state=state,
            reason=reason,
            next_try=next_try,
            scopes=tuple(scopes[:MAX_LISTED_SCOPES]),
            workers=tuple(workers[queue]),
            sources=tuple(sources[name] for name, fed in feeds.items() if queue in fed),
        )
    return statuses


def _troubled(
    queue: str, healths: dict[str | None, Health], has_work: bool, now: float
) -> list[ScopeStatus]:
    """The handler itself comes first, then the scopes that are down."""
    found = []
    for scope, health in sorted(healths.items(), key=lambda e: (e[0] is not None, not e[1].down)):
        state: State
        if health.paused_until > now:
            state, at = "paused", health.paused_until
        elif health.down and has_work:
            state, at = "down", max(now, health.next_try)
        else:
            continue
        next_try = None if at >= FOREVER else to_datetime(at)
        name, tenant = describe_scope(queue, scope or ""), decode_scope(scope or "")[0]
        found.append(ScopeStatus(name, tenant, state, next_try, health.error if next_try else None))
    return found


def _explain(scopes: list[ScopeStatus]) -> tuple[State, str | None, datetime | None]:
    if not scopes:
        return "ok", None, None
    first = scopes[0]
    reason = f"{first.name} is {first.state}"
    if first.next_try is None:
        return first.state, f"{reason} until it is resumed", None
    if len(scopes) > 1:
        reason += f", and {len(scopes) - 1:,} more scopes are down or paused"
    return first.state, f"{reason}: {first.last_error}", first.next_try
