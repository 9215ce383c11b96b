"""A queue's scopes in trouble, summed up so that 200 of them take no more room than one."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from thresher.stores.admin.status import QueueStatus, ScopeStatus

STATES = ("down", "paused", "degraded")


class Trouble(NamedTuple):
    """The scopes in one state. Pauses by hand are left out."""

    state: str
    scopes: list[ScopeStatus]
    whole: ScopeStatus | None  # set if the handler as a whole is in this state too

    @property
    def subject(self) -> str:
        """With its verb, as in `40 tenants are`."""
        if len(self.scopes) == 1:
            return f"{self.scopes[0].name} is"
        tenants = {scope.tenant for scope in self.scopes} - {None}
        noun = "tenants" if len(tenants) == len(self.scopes) else "scopes"
        return f"{len(self.scopes):,} {noun} are"

    @property
    def errors(self) -> list[tuple[str, int]]:
        """Each with its number of scopes, the commonest first."""
        return Counter(scope.last_error for scope in self.scopes if scope.last_error).most_common()

    @property
    def suspects(self) -> int:
        return sum(scope.suspects for scope in self.scopes)

    def earliest(self, field: str) -> datetime | None:
        return min(filter(None, (getattr(scope, field) for scope in self.scopes)), default=None)


def troubles(queue: QueueStatus) -> list[Trouble]:
    """The worst first."""
    found = []
    for state in STATES:
        alike = [s for s in queue.scopes if s.state == state and not s.is_pause_by_hand]
        whole = next((scope for scope in alike if scope.scope is None), None)
        scopes = [scope for scope in alike if scope is not whole]
        # The handler's wait holds every scope, whichever of them asked for it.
        if whole and (state == "paused" or not scopes):
            found.append(Trouble(state, [whole], None))
        elif scopes:
            found.append(Trouble(state, scopes, whole))
    return found


def labels(queue: QueueStatus) -> list[str]:
    """Its states, the worst first. A queue that is down and paused has both."""
    if queue.state == "stranded":
        return ["stranded"]
    states = {scope.state for scope in queue.scopes}
    found: list[str] = [state for state in ("down", "degraded") if state in states]
    if paused := [scope for scope in queue.scopes if scope.state == "paused"]:
        is_whole = any(not scope.scope and scope.tenant is None for scope in paused)
        found.append("paused" if is_whole else "partly paused")
    return found or ["ok"]


def urgency(queue: QueueStatus) -> tuple[int, int]:
    """A key that sorts the queues that most need an operator first."""
    if queue.state == "stranded":
        rank = 1 if queue.pending else 5
    elif queue.unattended and not queue.down:
        rank = 2
    else:
        rank = {"down": 0, "degraded": 3, "ok": 6}.get(labels(queue)[0], 4)
    return rank, -len(queue.scopes)


def listed(queue: QueueStatus) -> list[ScopeStatus]:
    """The rows of a queue's page. A paused tenant that is also failing has only that row."""
    failing = {scope.tenant for scope in queue.scopes if scope.scope is not None} | {None}
    return [s for s in queue.scopes if s.scope is not None or s.tenant not in failing]
