"""The overview, a queue's own page, and pausing, resuming and trying now."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.core.keys import decode_scope, describe_scope
from thresher.dashboard import trouble
from thresher.dashboard.addresses import back, number, scope_in, texts
from thresher.dashboard.charts import Chart, charts
from thresher.dashboard.views import PAGE, Page, Redirect, Snapshot, Views
from thresher.stores.admin import pausing
from thresher.stores.admin.status import QueueStatus, ScopeStatus
from thresher.stores.queue import healths

MINUTES = (15, 60)
# The overview has the charts of this many queues.
CHARTED = 4


class Queue(NamedTuple):
    name: str
    status: QueueStatus
    labels: list[str]
    troubles: list[trouble.Trouble]
    charts: list[Chart]


class Attempt(NamedTuple):
    """What has come of "Try now" so far."""

    name: str
    was: str
    left: list[ScopeStatus]  # of the scopes that were tried, those that are no better off
    is_paused: bool  # by hand
    has_failed: bool
    has_worker: bool


def overview(views: Views, query: QueryParams) -> Page:
    look, minutes = views.look(), _minutes(query)
    names = sorted(look.queues, key=lambda name: (trouble.urgency(look.queues[name]), name))
    queues = [_queue(look, name, minutes) for name in names]
    served = [queue for queue in queues if queue.status.state != "stranded"]
    return views.page(
        "overview",
        query,
        queues=queues,
        by_label=Counter(label for queue in queues for label in queue.labels),
        charted=served[:CHARTED],
        **_shared(views, query, look, [queue.name for queue in queues]),
    )


def one(views: Views, query: QueryParams) -> Page:
    look, given = views.look(), texts(query, "handler", "tenant")
    if (name := given.get("handler", "")) not in look.queues:
        raise HTTPException(404, "There is no such queue.")
    queue, skip = _queue(look, name, _minutes(query)), number(query, "skip") or 0
    scopes = trouble.listed(queue.status)
    if [scope.scope for scope in scopes] == [""]:  # with no tenants or groups, a banner says it all
        scopes = []
    if "tenant" in given:
        scopes = [scope for scope in scopes if scope.tenant == given["tenant"]]
    skip = skip if skip < len(scopes) else 0  # the list has shrunk
    return views.page(
        "queue",
        query,
        queue=queue,
        tenant=given.get("tenant"),
        scopes=scopes[skip : skip + PAGE],
        scope_count=len(scopes),
        skip=skip,
        page_size=PAGE,
        **_shared(views, query, look, [name]),
    )


def pause(views: Views, query: QueryParams) -> Redirect:
    views.app.pause(_handler(views, query), **texts(query, "tenant"))
    return views.changed(back(query))


def resume(views: Views, query: QueryParams) -> Redirect:
    views.app.resume(_handler(views, query), **texts(query, "tenant"))
    return views.changed(back(query))


def try_now(views: Views, query: QueryParams) -> Redirect:
    name, scope = _handler(views, query), scope_in(query, "scope")
    failures = _failures(views, name, scope)
    pausing.try_now(views.database, name, scope)
    was = query.get("state", "down")
    return views.changed(back(query), tried=name, tried_scope=scope, was=was, failures=failures)


def _queue(look: Snapshot, name: str, minutes: int) -> Queue:
    status, past = look.queues[name], look.tallies.get(name, {})
    drawn = charts(past, status.pending - status.scheduled, look.at.timestamp(), 60 * minutes)
    return Queue(name, status, trouble.labels(status), trouble.troubles(status), drawn)


def _shared(
    views: Views, query: QueryParams, look: Snapshot, names: Collection[str]
) -> dict[str, Any]:
    queues = {name: look.queues[name] for name in names}
    served = {name: queue for name, queue in queues.items() if queue.state != "stranded"}
    return {
        "now": look.at,
        "minutes": _minutes(query),
        "chosen_minutes": number(query, "minutes"),
        "windows": MINUTES,
        "attempt": _attempt(views, query, look),
        "unattended": [name for name, queue in served.items() if queue.unattended],
        "sources": {s.name: s for queue in queues.values() for s in queue.sources}.values(),
        "workers": {w.id: w for queue in queues.values() for w in queue.workers}.values(),
    }


def _attempt(views: Views, query: QueryParams, look: Snapshot) -> Attempt | None:
    name, was = query.get("tried", ""), query.get("was", "")
    if name not in look.queues or was not in trouble.STATES:
        return None
    scope = scope_in(query, "tried_scope")
    has_failed = _failures(views, name, scope) > (number(query, "failures") or 0)
    # One that was down and now only holds suspects has had a call pass.
    states = trouble.STATES[:2] if was == "down" else trouble.STATES
    tried = [s for s in views.troubled_scopes(name) if scope in (None, s.scope)]
    left = [s for s in tried if s.state in states and not s.is_pause_by_hand]
    queue = look.queues[name]
    is_paused = queue.paused or decode_scope(scope or "")[0] in queue.paused_tenants
    described = describe_scope(name, scope or "")
    return Attempt(described, was, left, is_paused, has_failed, bool(queue.workers))


def _failures(views: Views, queue: str, scope: str | None) -> int:
    """A count that grows whenever a call fails: in this scope, or with None in any."""
    with views.database.read() as tx:
        found = healths.of_scopes(tx, queue, None if scope is None else [scope])()
    return sum(health.failure_seq for health in found.values())


def _minutes(query: QueryParams) -> int:
    minutes = number(query, "minutes") or MINUTES[0]
    if minutes not in MINUTES:
        raise HTTPException(400, "minutes must be 15 or 60.")
    return minutes


def _handler(views: Views, query: QueryParams) -> str:
    if (name := query.get("handler", "")) not in views.app.handlers:
        raise HTTPException(404, "This app has no such handler.")
    return name
