"""Pending messages: the list, one message, and retrying, dead-lettering and discarding them."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.core.keys import encode_key, show_key
from thresher.dashboard.addresses import address, back, microseconds, moment, scope_in, texts
from thresher.dashboard.jobs import Job, Work
from thresher.dashboard.pages import search
from thresher.dashboard.shown import MOST_SHOWN, pack, unpack
from thresher.dashboard.views import PAGE, Page, Redirect, Views
from thresher.filters import OnStep, total
from thresher.messages import checked, dead_letter_steps, discard_steps
from thresher.runtime import Runtime
from thresher.stores.admin import pending, steering, surroundings

ACTIONS: dict[str, Callable[[Runtime, pending.Selection], Iterator[int]]] = {
    "retry": lambda runtime, chosen: steering.retry(runtime.database, chosen),
    "dead-letter": dead_letter_steps,
    "discard": discard_steps,
}
GROUPS_LISTED = 5
NAMED = 10  # of the messages that a question is about


def listing(views: Views, query: QueryParams) -> Page:
    given, after = _filters(views, query), query.get("after")
    found = list(islice(views.app.messages.find(after=after, **given), PAGE + 1))
    # The tabs count every state, so this one reading leaves that filter out.
    groups = pending.groups(views.database, checked({**given, "state": None}))  # type: ignore[typeddict-item]
    by_state, by_error = Counter[str](), Counter[tuple[str, str]]()
    for group in groups:
        by_state[group.state] += group.messages
        if group.error_type and given.get("state", group.state) == group.state:
            by_error[group.handler, group.error_type] += group.messages
    listed = by_error.most_common(None if "groups" in query else GROUPS_LISTED)
    return views.page(
        "messages",
        query,
        given=given,
        by_state=by_state,
        by_error=listed,
        unlisted=len(by_error) - len(listed),
        messages=found[:PAGE],
        later=found[PAGE - 1].ref if len(found) > PAGE else None,
        paged=after is not None,
    )


def one(views: Views, query: QueryParams) -> Page:
    message = next(views.app.messages.find(ref=query.get("ref", "")), None)
    if message is None:
        return search.results(views, query, texts(query, "id").get("id", ""), has_left=True)
    return views.page(
        "message",
        query,
        message=message,
        key=show_key(encode_key(message.key)),
        around=surroundings.of(views.database, message.ref),
        back=back(query, "/messages"),
    )


def confirm(action: str, views: Views, query: QueryParams) -> Page:
    given = _selection(views, query)
    shown = pending.shown(views.database, checked(given), MOST_SHOWN)
    if not shown.seqs:
        raise HTTPException(404, "These messages are no longer pending.")
    oldest = islice(views.app.messages.find(**given), NAMED)
    return views.page(
        "confirm_messages",
        query,
        back=_origin(query, given),
        action=action,
        given=given,
        groups=shown.groups,
        named=[one for one in oldest if pending.parse_ref(one.ref)[0] in shown.seqs],
        is_cut_short=len(shown.seqs) == MOST_SHOWN,
        # Past any rounding.
        fields={"shown": pack(shown.seqs), "until": microseconds(shown.newest) + 2},
    )


def act(action: str, views: Views, query: QueryParams) -> Redirect:
    """It takes the messages that were shown and still match, whatever else has come to match."""
    given, runtime = _selection(views, query), views.app.runtime
    filters = checked(given | {"until": moment(query, "until")})
    if "ref" in given:
        among = {pending.parse_ref(given["ref"])[0]}
    else:
        among = unpack(query.get("shown", "") if "until" in query else "")

    def plan() -> tuple[Job, Work]:
        job, counted, due = Job(action, len(among)), among, set[int]()
        if action == "retry":
            now = pending.shown(views.database, filters, MOST_SHOWN)
            due = (among & now.waiting) - now.paused
            job.paused, job.due = len(among & now.paused), len(due)
            counted = among - now.paused - due

        def work(progress: OnStep) -> None:
            # Those that were due are not brought forward, but their scopes do stop backing off.
            for seqs, told in ((due, None), (counted, progress)):
                if seqs:
                    chosen = pending.select(views.database, filters, seqs)
                    total(ACTIONS[action](runtime, chosen), told)

        return job, work

    return views.run(action, query, plan, _origin(query, given))


def _origin(query: QueryParams, given: Any) -> str:
    return back(query, address("/messages", **given | {"ref": None}))


def _selection(views: Views, query: QueryParams) -> Any:
    if not (given := _filters(views, query)):
        raise HTTPException(400, "With no filter, this would take every pending message.")
    return given


def _filters(views: Views, query: QueryParams) -> dict[str, Any]:
    given = texts(query, "handler", "tenant", "state", "error_type", "ref", "bundle")
    if (scope := scope_in(query, "scope")) is not None:
        given["scope"] = scope
    return given | views.key_in(query) | ({"suspect": True} if "suspect" in query else {})
