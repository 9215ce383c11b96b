"""What is left of a limit, and whose turn it is. It has no SQL and no clock.

A limit is a sliding window: a call counts from when it is leased until `per` seconds after the
service has seen it. That moment is unknown, but it lies before the call's end, and in practice just
after its start. So the earlier of the end and the start plus a `MARGIN` stands for it. A call that
takes far longer than usual may have been slow to connect, and counts as having started later.

A handler that finds too little left becomes a waiter. What a waiter needs is kept back from those
behind it, so light calls cannot starve a heavy one, nor one handler another.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from thresher.core.limits import Limit

MARGIN = 0.05  # of `per`
# The calls that end their count in the same hundredth of `per` are stored as one use.
SLOTS = 100
# A batch is cut down to what is left only if that is this share of the limit, or more.
SMALLEST_CUT = 0.02
# A waiter goes first once this many calls of a higher priority have passed it.
MAX_PASSES = 9
# Nothing says when another worker's call will end, so a wait for one is a poll.
POLL = 0.025
# A waiter that has not come back this long after it was due is forgotten.
GRACE = 0.5
# A transaction's time may be this much older than what it reads, for it may have waited for locks.
STALEST_TIME = 60


class Cost(NamedTuple):
    calls: float = 0
    items: float = 0
    weight: float = 0

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(*[mine + times * its for mine, its in zip(self, other, strict=True)])

    def is_within(self, other: "Cost") -> bool:
        return all(mine <= its for mine, its in zip(self, other, strict=True))


class Charge(Struct, gc=False):
    """What a leased call has taken from its handler's limits."""

    cost: Cost
    concurrent: list[str]  # the accounts in which it counts as running
    started_at: float | None = None  # stays None if the handler is not called after all
    used: Cost | None = None  # the real cost, if the handler has given it
    weights: dict[int, float] | None = None  # by `seq`, of rows that were stored without one


class Use(NamedTuple):
    ends_at: float
    cost: Cost


class Waiter(Struct, gc=False):
    queue: str
    priority: int
    since: float
    passes: int = 0
    due_at: float = 0
    items: float = 0
    weight: float = 0
    scope: str = ""  # the one that was refused

    @property
    def rank(self) -> tuple[bool, int, float, str]:
        """The lowest goes first."""
        is_owed = self.passes >= MAX_PASSES
        return not is_owed, 0 if is_owed else -self.priority, self.since, self.queue


class Durations:
    """How long one handler's latest calls have taken in this worker."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=15)

    def lateness(self, seconds: float) -> float:
        """Note a call. Gives the time by which it may have been late to reach the service."""
        latest = list(self._latest)
        usual = statistics.median(latest) if len(latest) >= 3 else 0
        self._latest.append(seconds)
        return seconds - usual if seconds > 2 * usual else 0


def account_name(limit: Limit, tenant: str | None) -> str:
    return f"{limit.name}\n{tenant}" if limit.per_tenant and tenant is not None else limit.name


def slot_of(limit: Limit, ends_at: float) -> float:
    """The end of the slot that holds this time."""
    width = limit.window / SLOTS
    return (ends_at // width + 1) * width


def counts_until(limit: Limit, started_at: float, ended_at: float = math.inf) -> float:
    return min(started_at + MARGIN * limit.window, ended_at) + limit.window


def is_ahead(limit: Limit, moment: float, now: float) -> bool:
    """Whether only a clock that has since been set back can have given a use this end."""
    return moment > counts_until(limit, now) + STALEST_TIME


class Account:
    """One limit, or one tenant's share of it, at one moment."""

    def __init__(
        self, limit: Limit, name: str, uses: Sequence[Use], running: int, waiters: list[Waiter]
    ) -> None:
        self.limit = limit
        self.name = name
        self.waiters = waiters
        self.whole = Cost(
            limit.calls or math.inf, limit.items or math.inf, limit.weight or math.inf
        )
        self._uses = sorted(uses)
        self._used = Cost(*map(math.fsum, zip(*[use.cost for use in uses], strict=True)))
        self._running = running

    def left(self, asker: Waiter) -> Cost:
        kept = self._kept_from(asker)
        calls, items, weight = self.whole.plus(self._used, -1).plus(kept, -1)
        return Cost(min(calls, self._free_slots(kept)), items, max(0, weight))

    def free_at(self, cost: Cost, asker: Waiter, now: float) -> float:
        """When to ask again, for a call that does not fit now."""
        kept = self._kept_from(asker)
        at, used = now, self._used.plus(kept).plus(cost)
        for use in self._uses:
            if used.is_within(self.whole):
                return at if at > now else now + POLL
            at, used = use.ends_at, used.plus(use.cost, -1)
        return max(at, now + POLL)

    def charge(self, cost: Cost, asker: Waiter, now: float) -> list[Waiter]:
        """Count a call. It passes only one waiter, because lower priorities share their turn."""
        self._uses.append(Use(counts_until(self.limit, now), cost))
        self._used = self._used.plus(cost)
        self._running += 1
        lower = [waiter for waiter in self.waiters if waiter.priority < asker.priority]
        passed = sorted(lower, key=lambda waiter: (waiter.since, waiter.rank))[:1]
        for waiter in passed:
            waiter.passes += 1
        return passed

    def _free_slots(self, kept: Cost) -> float:
        return (self.limit.concurrency or math.inf) - self._running - kept.calls

    def _kept_from(self, asker: Waiter) -> Cost:
        kept = Cost()
        for waiter in self.waiters:
            if waiter is not asker and waiter.rank <= asker.rank:
                kept = kept.plus(Cost(1, waiter.items, waiter.weight))
        return kept


def cost_of(weights: Sequence[float]) -> Cost:
    """Of a call whose items have these weights."""
    return Cost(1, len(weights), math.fsum(weights))


def count_within(weights: Sequence[float], most: Cost) -> int:
    """How many of the items, from the left, one call may take."""
    if most.calls < 1:
        return 0
    total = 0.0
    for count, weight in enumerate(weights):
        total += weight
        if count >= most.items or total > most.weight:
            return count
    return len(weights)


def smallest_cut(weights: Sequence[float], whole: Cost) -> int:
    """The fewest of the items that are worth a call of their own."""
    share = Cost(1, SMALLEST_CUT * whole.items - 1, SMALLEST_CUT * whole.weight)
    return min(count_within(weights, share) + 1, len(weights))
