"""How messages have ended, and how far bundles have got."""

import heapq
from itertools import islice
from typing import Any

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher import history
from thresher.dashboard.addresses import microseconds, moment, number, texts
from thresher.dashboard.views import PAGE, Page, Views
from thresher.stores.queue import bundles

MOST_SKIPPED = 100_000


def ended(views: Views, query: QueryParams) -> Page:
    given = texts(query, "handler", "tenant", "bundle", "fate") | views.key_in(query)
    skip, until = _skip(query), moment(query, "until") or views.now()
    # A bundle's count of handled or of discarded messages stands for two fates.
    fates = set(given["fate"].split(" or ")) if "fate" in given else {None}
    filters: Any = {**given, "until": until if skip else None}
    each = [history.found(views.app.runtime, filters | {"fate": fate}, True) for fate in fates]
    newest = heapq.merge(*each, key=lambda one: one.ended.ended_at, reverse=True)
    found = list(islice(newest, skip, skip + PAGE + 1))
    older = {"skip": skip + PAGE, "until": microseconds(until.timestamp()) + 2}
    return views.page(
        "ended",
        query,
        given=given,
        endings=found[:PAGE],
        older=older if found[PAGE:] else None,
        paged=bool(skip),
        kept_for=views.app.runtime.recording.history,
    )


def bundle_list(views: Views, query: QueryParams) -> Page:
    skip, sought = _skip(query), texts(query, "id").get("id")
    if sought is None:
        newest = bundles.newest(views.database, "unfinished" in query)
        found = list(islice(newest, skip, skip + PAGE + 1))
    else:
        found = list(filter(None, [bundles.progress(views.database, sought)]))
    return views.page(
        "bundles",
        query,
        bundles=found[:PAGE],
        is_filtered=sought is not None,
        unfinished="unfinished" in query,
        older=skip + PAGE if found[PAGE:] else None,
        paged=bool(skip),
    )


def _skip(query: QueryParams) -> int:
    if (skip := number(query, "skip") or 0) > MOST_SKIPPED:
        raise HTTPException(400, f"Pages end after {MOST_SKIPPED:,} rows. Use a filter.")
    return skip
