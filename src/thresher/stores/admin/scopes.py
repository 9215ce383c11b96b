"""Which of a queue's scopes are down, paused or degraded."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_scope, describe_scope, encode_scope
from thresher.core.policy.health import DOWN_AFTER, MANY_SCOPES, is_down
from thresher.core.policy.state import FOREVER, Health
from thresher.core.rules import Method
from thresher.core.times import to_datetime
from thresher.stores.protocol import Transaction
from thresher.stores.queue.healths import decode as read_health

Trouble = Literal["down", "paused", "degraded"]
WORST_FIRST: tuple[Trouble, ...] = get_args(Trouble)

# A word that may differ between two cases of one error: a host, an address, an id or a number.
_PARTICULAR = re.compile(r"(?<!\S)\S*(?:\d|\w\.\w)\S*")


@dataclass(frozen=True)
class ScopeStatus:
    """A scope that is down, paused or degraded. `dead_at` is for the first of its suspects.

    A pause by hand is an entry of its own, so the trouble under it still shows. `next_try` is None
    for whatever waits for `resume`.
    """

    name: str
    tenant: str | None
    state: Trouble
    next_try: datetime | None
    last_error: str | None
    since: datetime | None = None
    suspects: int = 0
    dead_at: datetime | None = None
    scope: str | None = None  # its name in the store; None for a whole handler or tenant
    failures: int = 0  # of its last calls, in a row
    failed_at: datetime | None = None  # the last of those

    @property
    def is_pause_by_hand(self) -> bool:
        return self.state == "paused" and self.scope is None and self.next_try is None


class Failed(NamedTuple):
    """A scope's batches that have failed."""

    suspects: int = 0
    since: float | None = None
    due_at: float | None = None
    dead_at: float | None = None


def shape_of(error: str) -> str:
    """The same for errors that differ only in their particulars."""
    kind, _, text = error.partition(":")
    return f"{kind}:{_PARTICULAR.sub('', text)}"


def errors_by_shape(scopes: Iterable[ScopeStatus]) -> list[list[str]]:
    """Their last errors, with those of one shape together. The commonest come first."""
    alike = defaultdict(list)
    for error in filter(None, (scope.last_error for scope in scopes)):
        alike[shape_of(error)].append(error)
    return sorted(alike.values(), key=len, reverse=True)


def particulars_of(error: str) -> str:
    return " ".join(_PARTICULAR.findall(error.partition(":")[2]))


def read_trouble(
    tx: Transaction, redacts: bool
) -> tuple[dict[str, dict[str | None, Health]], dict[str, dict[str, Failed]]]:
    """By queue and scope. A handler's own health stands under None."""
    healths: dict[str, dict[str | None, Health]] = defaultdict(dict)
    failed: dict[str, dict[str, Failed]] = defaultdict(dict)
    for queue, scope, health in tx.run("all_healths"):
        found = read_health(health)
        if redacts and found.error:  # the text may be older than the app's `on_dead_letter`
            found = replace(found, error=found.error.partition(":")[0])
        healths[queue][scope] = found
    for queue, scope, suspects, *times in tx.run("failed_batches"):
        failed[queue][scope] = Failed(int(suspects), *times)
    return healths, failed


def troubled(
    queue: str,
    healths: dict[str | None, Health],
    failed: dict[str, Failed],
    handler: AnyHandler | None,
    max_attempts: int | None,
    now: float,
) -> list[ScopeStatus]:
    """The handler itself comes first. Then the worst state, and the longest in it."""
    whole, found = healths.get(None, Health()), []
    for tenant in [*([None] if whole.paused_until >= FOREVER else []), *whole.paused_tenants]:
        name = describe_scope(queue, encode_scope(tenant, None))
        rank = (True, WORST_FIRST.index("paused")) if tenant else (False, -1)
        found.append(((*rank, 0.0, name), ScopeStatus(name, tenant, "paused", None, None)))
    bisects = handler is None or handler.probe.method is Method.BISECT
    for scope in healths.keys() | failed.keys():
        health, batches = (
            healths.get(scope, Health()),
            failed.get(scope) if scope is not None else None,
        )
        suspects, since, due_at, dead_at = batches or Failed()
        # A run of failures means nothing once its messages are gone, unless it is killing them.
        waits = bool(failed if scope is None else batches)
        waits |= not bisects and now < health.run.latest + DOWN_AFTER
        waits &= scope is not None or len(whole.run.scopes) >= MANY_SCOPES
        at = max(now, health.next_try, 0 if health.hurried else whole.next_try, due_at or 0)
        state: Trouble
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
            failures=health.run.failures,
            failed_at=to_datetime(health.run.latest) if health.run.failures else None,
        )
        rank = scope is not None, WORST_FIRST.index(state)
        found.append(((*rank, since or 0, scope or ""), status))
    return [status for _, status in sorted(found, key=lambda entry: entry[0])]
