"""How the pages order and label queues and their scopes. `account` has the sentences."""

from thresher.stores.admin.scopes import ScopeStatus, errors_by_shape
from thresher.stores.admin.status import QueueStatus


def labels(queue: QueueStatus) -> list[str]:
    """Its states, the worst first. A queue that is down and paused has both."""
    causes = {finding.cause for finding in queue.account}
    found: list[str] = [state for state in ("down", "degraded", "paused") if state in causes]
    wholes = [scope.state for scope in queue.scopes if not scope.scope and scope.tenant is None]
    if "paused" in found and "paused" not in wholes:
        found[-1] = "partly paused"
    return found or [queue.state]


def urgency(queue: QueueStatus) -> tuple[int, int]:
    """A key that sorts the queues that most need an operator first."""
    if queue.state == "stranded":
        rank = 1 if queue.pending else 5
    elif not queue.down and any(finding.level == "fault" for finding in queue.account):
        rank = 2
    else:
        rank = {"down": 0, "stalled": 3, "degraded": 3, "ok": 6}.get(labels(queue)[0], 4)
    return rank, -len(queue.scopes)


def listed(queue: QueueStatus) -> list[ScopeStatus]:
    """The rows of a queue's page. A paused tenant that is also failing has only that row."""
    failing = {scope.tenant for scope in queue.scopes if scope.scope is not None} | {None}
    return [s for s in queue.scopes if s.scope is not None or s.tenant not in failing]


def common_error(scopes: list[ScopeStatus]) -> str | None:
    """One that stands for several, which differ from it only in a host's name or the like."""
    return next((alike[0] for alike in errors_by_shape(scopes) if alike[1:]), None)
