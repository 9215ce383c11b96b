"""The search box. It finds an id or a key in any state, a bundle, a tenant or a queue."""

from collections import Counter, defaultdict
from itertools import islice
from typing import Any

from starlette.datastructures import QueryParams

from thresher import history
from thresher.core.keys import TypedKey
from thresher.dashboard.addresses import texts
from thresher.dashboard.views import PAGE, Page, Redirect, Views
from thresher.dead_letters import checked
from thresher.messages import PendingMessage
from thresher.stores.admin import browse, pending
from thresher.stores.queue import bundles
from thresher.stores.queue.history import Found


def search(views: Views, query: QueryParams) -> Page | Redirect:
    if not (typed := texts(query, "q").get("q", "")):
        return Redirect("/")
    return results(views, query, typed, has_left=False)


def results(views: Views, query: QueryParams, typed: str, has_left: bool) -> Page:
    """With `has_left`, this is the id of a message whose page the visitor asked for."""
    # The spaces around it are most likely strays, but they may be part of an id.
    database, spellings = views.database, list({typed, typed.strip()})
    sought: list[Any] = [{"ids": spellings}]
    if not (has_left or views.redacts):
        sought += [{"key": TypedKey(spelling)} for spelling in spellings]
    messages: dict[str, PendingMessage] = {}
    letters: dict[int, browse.Summary] = {}
    endings: list[Found] = []
    # In the order of a message's life, so that one that moves on meanwhile is not missed.
    for given in sought:
        messages |= {one.ref: one for one in islice(views.app.messages.find(**given), PAGE + 1)}
        filters = checked(given)
        newest = browse.newest(database, filters, browse.groups(database, filters), PAGE + 1)
        letters |= {letter.number: letter for letter in newest}
        endings += islice(history.found(views.app.runtime, given, newest_first=True), PAGE + 1)
    # A message may have the same text as its id and as its key.
    endings = list({(one.ended, one.key): one for one in endings}.values())
    found_bundles = [] if has_left else [bundles.progress(database, id) for id in spellings]
    tenants: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    queues = []
    if not has_left:
        for tenant in filter(None, spellings):
            for held in pending.groups(database, {"tenant": tenant}):
                tenants[tenant, held.handler][held.state] += held.messages
            for dead in browse.groups(database, {"tenant": tenant}):
                tenants[tenant, dead.handler]["dead"] += dead.letters
        part = typed.strip().casefold()
        queues = [name for name in views.look().queues if part and part in name.casefold()]
    return views.page(
        "search",
        query,
        sought=typed.strip(),
        has_left=has_left,
        messages=list(messages.values())[:PAGE],
        letters=list(letters.values())[:PAGE],
        endings=endings[:PAGE],
        bundles=list(filter(None, found_bundles)),
        kept_for=views.app.runtime.recording.history,
        is_cut_short=max(len(messages), len(letters), len(endings)) > PAGE,
        tenants=sorted(tenants.items()),
        queues=sorted(queues),
    )
