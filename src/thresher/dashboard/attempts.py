"""Trying a scope now, and finding out from the store what came of it."""

from collections import Counter
from typing import Any, Literal, NamedTuple

from starlette.datastructures import QueryParams

from thresher.core.keys import decode_scope, describe_scope
from thresher.dashboard.addresses import microseconds, moment, number, scope_in
from thresher.dashboard.views import Snapshot, Views
from thresher.stores.admin import dead, pausing
from thresher.stores.admin.account import STALLED_AFTER
from thresher.stores.admin.scopes import WORST_FIRST, ScopeStatus
from thresher.stores.queue import healths

Result = Literal[
    "paused", "rule", "no_worker", "trying", "untried",
    "failed", "asked_again", "passed", "resumed", "gone",
]  # fmt: skip


class Attempt(NamedTuple):
    name: str
    was: str
    result: Result
    left: ScopeStatus | None  # of the scopes that were tried, the first that is no better off
    died: int  # how many of their messages have become dead letters since
    ended: dict[str, Any]  # the filters of the page that says how their messages ended


def begin(views: Views, queue: str, scope: str | None, state: str | None) -> dict[str, Any]:
    """Gives what `so_far` needs, for the address of the next page."""
    counts, began_at = _calls(views, queue, scope), views.now().timestamp()
    held_by = None if pausing.try_now(views.database, queue, scope) else "paused"
    if not held_by and pausing.waits_for_rule(views.database, queue, scope):
        held_by = "rule"
    tried = {"tried": queue, "tried_scope": scope, "tried_at": microseconds(began_at)}
    return {**tried, "was": state or "down", "held_by": held_by, **counts}


def so_far(views: Views, query: QueryParams, look: Snapshot) -> Attempt | None:
    name, was, began = query.get("tried", ""), query.get("was", ""), moment(query, "tried_at")
    if name not in look.queues or was not in WORST_FIRST or not began:
        return None
    scope, queue = scope_in(query, "tried_scope"), look.queues[name]
    grown = {n: count > (number(query, n) or 0) for n, count in _calls(views, name, scope).items()}
    # One that was down, and of which a call has passed, may well have suspects left.
    states = WORST_FIRST[:2] if was == "down" and grown["passes"] else WORST_FIRST
    tried = [s for s in queue.scopes if scope in (None, s.scope) and not s.is_pause_by_hand]
    left = next((one for one in tried if one.state in states), None)
    result: Result
    if query.get("held_by") == "paused" and not any(grown.values()):
        result = "paused"
    elif not left:
        has_passed = was == "down" and grown["passes"]
        result = "passed" if has_passed else "resumed" if was == "paused" else "gone"
    elif left.state == "paused":
        result = "asked_again"
    elif grown["failures"]:
        result = "failed"
    elif query.get("held_by") == "rule":
        result = "rule"
    elif not queue.workers:
        result = "no_worker"
    else:
        result = "trying" if (look.at - began).total_seconds() < STALLED_AFTER else "untried"
    letters = {"handler": name, "since": began.timestamp()}
    died = dead.count(views.database, letters if scope is None else {**letters, "scope": scope})
    ended = {"handler": name, "tenant": decode_scope(scope or "")[0]}
    return Attempt(describe_scope(name, scope or ""), was, result, left, died, ended)


def _calls(views: Views, queue: str, scope: str | None) -> Counter[str]:
    """One count grows when a call fails, and one when a call passes after that."""
    with views.database.read() as tx:
        found = healths.of_scopes(tx, queue, None if scope is None else [scope])().values()
    return Counter(
        failures=sum(health.failure_seq for health in found),
        passes=sum(health.last_pass_seq for health in found),
    )
