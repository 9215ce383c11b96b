"""The overview, a queue's own page, and pausing, resuming and trying now."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.dashboard import attempts, trouble
from thresher.dashboard.addresses import back, number, scope_in, texts
from thresher.dashboard.charts import Chart, charts, timing_charts
from thresher.dashboard.views import Page, Redirect, Snapshot, Views
from thresher.stores.admin import timings
from thresher.stores.admin.account import late
from thresher.stores.admin.status import QueueStatus, deferred_batches

MINUTES = (15, 60)
# The overview has the charts of this many queues.
CHARTED = 4
SCOPES_LISTED = 20


class Queue(NamedTuple):
    name: str
    status: QueueStatus
    labels: list[str]
    charts: list[Chart]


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
        # Of the schedules that have yet to show which queues they publish to.
        unplaced=[
            f for s in look.schedules if not s.handlers and (f := late(s, look.at.timestamp()))
        ],
        **_shared(views, query, look, [queue.name for queue in queues]),
    )


def one(views: Views, query: QueryParams) -> Page:
    look, given = views.look(), texts(query, "handler", "tenant")
    if (name := given.get("handler", "")) not in look.queues:
        raise HTTPException(404, "There is no such queue.")
    queue, skip = _queue(look, name, _minutes(query)), number(query, "skip") or 0
    timed = timings.by_minute(views.database, name)
    queue.charts.extend(timing_charts(timed, look.at.timestamp(), 60 * _minutes(query)))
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
        scopes=scopes[skip : skip + SCOPES_LISTED],
        common_error=trouble.common_error(scopes),
        deferred=deferred_batches(views.database, name, SCOPES_LISTED),
        scope_count=len(scopes),
        skip=skip,
        page_size=SCOPES_LISTED,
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
    return views.changed(back(query), **attempts.begin(views, name, scope, query.get("state")))


def _queue(look: Snapshot, name: str, minutes: int) -> Queue:
    status, past = look.queues[name], look.tallies.get(name, {})
    drawn = charts(
        past, status.pending - status.scheduled - status.deferred, look.at.timestamp(), 60 * minutes
    )
    return Queue(name, status, trouble.labels(status), drawn)


def _shared(
    views: Views, query: QueryParams, look: Snapshot, names: Collection[str]
) -> dict[str, Any]:
    queues = {name: look.queues[name] for name in names}
    return {
        "now": look.at,
        "handlers": set(views.app.handlers),
        "minutes": _minutes(query),
        "chosen_minutes": number(query, "minutes"),
        "windows": MINUTES,
        "attempt": attempts.so_far(views, query, look),
        "sources": {s.name: s for queue in queues.values() for s in queue.sources}.values(),
        "workers": {w.id: w for queue in queues.values() for w in queue.workers}.values(),
    }


def _minutes(query: QueryParams) -> int:
    minutes = number(query, "minutes") or MINUTES[0]
    if minutes not in MINUTES:
        raise HTTPException(400, "minutes must be 15 or 60.")
    return minutes


def _handler(views: Views, query: QueryParams) -> str:
    if (name := query.get("handler", "")) not in views.app.handlers:
        raise HTTPException(404, "This app has no such handler.")
    return name
