"""What is in each queue, and why it is or is not moving."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple

from thresher.core.display import counted
from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_scope, describe_scope, encode_scope
from thresher.core.policy.health import DOWN_AFTER, MANY_SCOPES, is_down
from thresher.core.policy.state import FOREVER, Health
from thresher.core.rules import Method
from thresher.core.schedules import Timer
from thresher.core.times import to_datetime
from thresher.stores.admin.waits import Wait, read_waits
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue.healths import decode as read_health
from thresher.stores.queue.leases import Phase
from thresher.stores.queue.schedules import read_schedules
from thresher.stores.sources.intake import SourceStatus, read_sources

MAX_LISTED_SCOPES = 100

State = Literal["ok", "degraded", "paused", "down", "stranded"]
_WORST_FIRST = ("down", "paused", "degraded")


@dataclass(frozen=True)
class ScopeStatus:
    """A scope that is down, paused or degraded. `dead_at` is for the first of its suspects.

    A pause by hand is an entry of its own, so the trouble under it still shows. `next_try` is None
    for whatever waits for `resume`.
    """

    name: str
    tenant: str | None
    state: State
    next_try: datetime | None
    last_error: str | None
    since: datetime | None = None
    suspects: int = 0
    dead_at: datetime | None = None
    scope: str | None = None  # its name in the store; None for a whole handler or tenant

    @property
    def is_pause_by_hand(self) -> bool:
        return self.state == "paused" and self.scope is None and self.next_try is None


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    started_at: datetime
    seen_at: datetime
    phase: Phase = Phase.WORKING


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
    waits: tuple[Wait, ...] = ()  # why messages wait, other than for trouble
    unattended: bool = False  # no worker takes its messages, though it has some, or others have one
    deferred: int = 0
    deferred_since: datetime | None = None

    @property
    def pending(self) -> int:
        return self.waiting + self.running + self.retrying + self.scheduled + self.deferred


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
    timers: Sequence[Timer] = (),
    max_attempts: int | None = None,
) -> dict[str, QueueStatus]:
    """`feeds` gives the queues that each source fills, by the source's name. `max_attempts` is
    the app's."""
    feeds = feeds or {}
    counts: dict[str, Counter[str]] = defaultdict(Counter, {name: Counter() for name in handlers})
    oldest: dict[str, float] = {}
    deferred_since: dict[str, datetime] = {}
    workers, schedules = defaultdict(list), read_schedules(database, timers)
    with database.read() as tx:
        now = tx.now
        for queue, state, count, since in tx.run("counts"):
            counts[queue][state] = int(count)
            if state == "first_deferred":
                deferred_since[queue] = to_datetime(since)
            elif since is not None and state not in ("scheduled", "deferred"):
                oldest[queue] = min(since, oldest.get(queue, now))
        healths, failed = _read_trouble(tx)
        for worker, host, pid, queues, started, seen, phase in tx.run("workers"):
            found = WorkerStatus(
                worker, host, pid, to_datetime(started), to_datetime(seen), Phase(phase)
            )
            for queue in json.loads(queues):
                workers[queue].append(found)
        sources = read_sources(tx, feeds)
        waits = read_waits(tx, handlers, schedules)
    attended = {q for q in handlers if any(w.phase is Phase.WORKING for w in workers[q])}
    statuses = {}
    for queue, count in counts.items():
        whole = healths[queue].get(None, Health())
        scopes = _troubled(
            queue, healths[queue], failed[queue], handlers.get(queue), max_attempts, now
        )
        state, reason, next_try, since = _explain(scopes, len(scopes))
        if queue not in handlers:
            state, next_try, since = "stranded", None, None
            reason = "no handler in this app has this name"
        paused = whole.paused_until >= FOREVER
        needs_worker = (queue in oldest or bool(attended)) and queue in handlers and not paused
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
            paused=paused,
            paused_tenants=tuple(sorted(whole.paused_tenants)),
            down=any(scope.state == "down" for scope in scopes),
            scope_count=len(scopes),
            waits=tuple(waits[queue]),
            unattended=needs_worker and queue not in attended,
            deferred=count["deferred"],
            deferred_since=deferred_since.get(queue),
        )
    return statuses


def troubled_scopes(
    database: Database, queue: str, handler: AnyHandler | None, max_attempts: int | None = None
) -> list[ScopeStatus]:
    """A queue's `scopes`, however many there are. It reads no message."""
    with database.read() as tx:
        healths, failed = _read_trouble(tx)
        return _troubled(queue, healths[queue], failed[queue], handler, max_attempts, tx.now)


def without_error_text(queue: QueueStatus) -> QueueStatus:
    """For an app with `on_dead_letter`. Its workers store only an error's type, but the store may
    hold a text that is older than the hook."""
    scopes = scopes_without_error_text(queue.scopes)
    reason = queue.reason if queue.state == "stranded" else _explain(scopes, queue.scope_count)[1]
    return replace(queue, scopes=scopes, reason=reason, last_error=_type_of(queue.last_error))


def scopes_without_error_text(scopes: Sequence[ScopeStatus]) -> tuple[ScopeStatus, ...]:
    return tuple(replace(scope, last_error=_type_of(scope.last_error)) for scope in scopes)


def _type_of(error: str | None) -> str | None:
    return error and error.partition(":")[0]


def _read_trouble(
    tx: Transaction,
) -> tuple[dict[str, dict[str | None, Health]], dict[str, dict[str, _Failed]]]:
    """By queue and scope. A handler's own health stands under None."""
    healths: dict[str, dict[str | None, Health]] = defaultdict(dict)
    failed: dict[str, dict[str, _Failed]] = defaultdict(dict)
    for queue, scope, health in tx.run("all_healths"):
        healths[queue][scope] = read_health(health)
    for queue, scope, suspects, *times in tx.run("failed_batches"):
        failed[queue][scope] = _Failed(int(suspects), *times)
    return healths, failed


def _troubled(
    queue: str,
    healths: dict[str | None, Health],
    failed: dict[str, _Failed],
    handler: AnyHandler | None,
    max_attempts: int | None,
    now: float,
) -> list[ScopeStatus]:
    """The handler itself comes first. Then the worst state, and the longest in it."""
    whole, found = healths.get(None, Health()), []
    for tenant in [*([None] if whole.paused_until >= FOREVER else []), *whole.paused_tenants]:
        name = describe_scope(queue, encode_scope(tenant, None))
        rank = (True, _WORST_FIRST.index("paused")) if tenant else (False, -1)
        found.append(((*rank, 0.0, name), ScopeStatus(name, tenant, "paused", None, None)))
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
        if now < health.paused_until < FOREVER:
            state, at, since = "paused", health.paused_until, None
        elif waits and is_down(health, now):
            if (
                since
                and dead_at
                and handler
                and bisects
                and not (handler.max_attempts or max_attempts)
            ):
                dead_at = since + handler.give_up_after  # none dies meanwhile
            state, since = "down", health.run.since
        elif suspects or (since is not None and now >= since + DOWN_AFTER):
            state = "degraded"
        else:
            continue
        tenant = decode_scope(scope or "")[0]
        by_hand = whole.paused_until >= FOREVER or tenant in whole.paused_tenants
        status = ScopeStatus(
            name=describe_scope(queue, scope or ""),
            tenant=tenant,
            state=state,
            next_try=None if by_hand else to_datetime(at),
            last_error=health.error,
            since=None if since is None else to_datetime(since),
            suspects=suspects,
            dead_at=None if dead_at is None else to_datetime(dead_at),
            scope=scope,
        )
        rank = scope is not None, _WORST_FIRST.index(state)
        found.append(((*rank, since or 0, scope or ""), status))
    return [status for _, status in sorted(found, key=lambda entry: entry[0])]


def _explain(
    scopes: Sequence[ScopeStatus], count: int
) -> tuple[State, str | None, datetime | None, datetime | None]:
    if not scopes:
        return "ok", None, None, None
    first = scopes[0]
    reason = f"{first.name} is {first.state}"
    if first.is_pause_by_hand:
        reason += " until it is resumed"
        if down := next((scope for scope in scopes if scope.state == "down"), None):
            reason += f", and {down.name} is down: {down.last_error}"
        return first.state, reason, None, down.since if down else None
    if count > 1:
        reason += f", and {counted(count - 1, 'more scope')} in trouble"
    return first.state, f"{reason}: {first.last_error}", first.next_try, first.since
