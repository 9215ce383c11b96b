"""Charging calls to their handler's limits. `core/allowance.py` has the rules.

Uses are rows that last one window each. A single counter would be updated by every call, and under
an old snapshot PostgreSQL would have to keep every version of it.

Limits are locked in the order of their names, so two handlers cannot deadlock.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap

from msgspec import Struct
from msgspec.structs import astuple, replace

from thresher.core import allowance
from thresher.core.allowance import GRACE, Account, Charge, Cost, Use, Waiter
from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_scope
from thresher.core.limits import Limit
from thresher.core.policy.state import Lease
from thresher.stores.protocol import Transaction
from thresher.stores.queue.room import Reason, Wait


class _Use(Struct):
    account: str
    slot: float
    ends_at: float
    calls: int
    items: int
    weight: float


class _Waiter(Struct):
    account: str
    queue: str
    priority: int
    since: float
    passes: int
    due_at: float
    items: float
    weight: float
    scope: str


class _Weight(Struct):
    seq: int
    weight: float


class Meter:
    """One transaction's view of a handler's limits. Making one takes their locks."""

    def __init__(self, tx: Transaction, handler: AnyHandler) -> None:
        self._tx = tx
        self._handler = handler
        self._accounts: dict[str, Account] = {}
        self._uses: dict[tuple[str, float], Use] = {}  # to be added, by account and slot
        self._waiters: dict[tuple[str, str, int], Waiter | None] = {}  # to be saved or dropped
        for limit in handler.limits:
            tx.lock(f"limit\n{limit.name}")  # no handler can have this name

    def settle(self, ended: Iterable[Lease]) -> None:
        """Count these calls from when they really ran. One that never did costs nothing."""
        now = self._tx.now
        for lease in ended:
            if (charge := lease.charge) is None:
                continue
            if charge.weights:
                self._tx.send_many("set_weights", list(starmap(_Weight, charge.weights.items())))
            for name, limit in self._names(lease.scope).items():
                self._add(
                    name, limit, allowance.counts_until(limit, lease.began_at), charge.cost, -1
                )
                if charge.started_at is not None:
                    ends_at = allowance.counts_until(limit, charge.started_at, now)
                    self._add(name, limit, ends_at, charge.used or charge.cost)
        self.store()

    def read(self, scopes: Iterable[str]) -> Callable[[], None]:
        """Ask for the accounts of these scopes. What it returns waits for them."""
        tx, now = self._tx, self._tx.now
        limits = {name: limit for scope in scopes for name, limit in self._names(scope).items()}
        if not (names := [name for name in limits if name not in self._accounts]):
            return lambda: None
        found_uses = tx.send("uses", accounts=[name for name in names if limits[name].has_rate])
        found_waiters = tx.send("waiters", accounts=names, due_after=now - GRACE)
        counts = any(limits[name].concurrency for name in names)
        found_running = tx.send("running_calls") if counts else list

        def load() -> None:
            uses, waiters = defaultdict(list), defaultdict(list)
            running: dict[str, int] = dict(found_running())
            for name, slot, ends_at, *counts in found_uses():
                cost = Cost(*counts)
                if allowance.is_ahead(limits[name], ends_at, now):  # it counts from now instead
                    self._uses[name, slot] = Use(ends_at, Cost().plus(cost, -1))
                    ends_at = allowance.counts_until(limits[name], now)
                    self._add(name, limits[name], ends_at, cost)
                uses[name].append(Use(ends_at, cost))
            for name, *fields in found_waiters():
                if not allowance.is_ahead(limits[name], (waiter := Waiter(*fields)).due_at, now):
                    waiters[name].append(waiter)
            for name in names:
                self._accounts[name] = Account(
                    limits[name], name, uses[name], int(running.get(name, 0)), waiters[name]
                )

        return load

    def turn(self, scope: str, priority: int) -> "Turn":
        accounts = [self._accounts[name] for name in self._names(scope)]
        return Turn(self, accounts, Waiter(self._handler.name, priority, self._tx.now, scope=scope))

    def store(self) -> None:
        uses, self._uses = self._uses, {}
        waiters, self._waiters = self._waiters, {}
        self._tx.send_many("add_uses", [
            _Use(name, slot, ends_at, int(cost.calls), int(cost.items), cost.weight)
            for (name, slot), (ends_at, cost) in uses.items()
        ])  # fmt: skip
        saved = [_Waiter(name, *astuple(w)) for (name, _, _), w in waiters.items() if w]
        self._tx.send_many("save_waiters", saved)
        for (name, queue, priority), waiter in waiters.items():
            if waiter is None:
                self._tx.send("drop_waiter", account=name, queue=queue, priority=priority)

    def charge(self, account: Account, cost: Cost, asker: Waiter) -> None:
        limit, now = account.limit, self._tx.now
        self._add(account.name, limit, allowance.counts_until(limit, now), cost)
        for waiter in account.charge(cost, asker, now):
            self.save(account, waiter)

    def save(self, account: Account, waiter: Waiter) -> None:
        if waiter not in account.waiters:
            account.waiters.append(waiter)
        self._waiters[account.name, waiter.queue, waiter.priority] = waiter

    def drop(self, account: Account, waiter: Waiter) -> None:
        account.waiters.remove(waiter)
        self._waiters[account.name, waiter.queue, waiter.priority] = None

    def _names(self, scope: str) -> dict[str, Limit]:
        tenant, _ = decode_scope(scope)
        return {allowance.account_name(limit, tenant): limit for limit in self._handler.limits}

    def _add(self, name: str, limit: Limit, ends_at: float, cost: Cost, times: int = 1) -> None:
        if allowance.is_ahead(limit, ends_at, self._tx.now):  # `read` moves the use that it meant
            return
        if limit.has_rate and (slot := allowance.slot_of(limit, ends_at)) > self._tx.now:
            latest, total = self._uses.get((name, slot), (0, Cost()))
            self._uses[name, slot] = Use(max(latest, ends_at), total.plus(cost, times))


class Turn:
    """A scope asks its limits for calls of one priority. `refusal` is set if it must wait."""

    def __init__(self, meter: Meter, accounts: list[Account], new: Waiter) -> None:
        self.refusal: Wait | None = None
        self._meter, self._accounts, self._now = meter, accounts, new.since
        self._new = new
        self._whole = Cost(*map(min, zip(*[a.whole for a in accounts], strict=True)))
        self._concurrent = [account.name for account in accounts if account.limit.concurrency]
        self._places: list[tuple[Account, Waiter]] = []
        self._siblings: dict[str, Waiter] = {}  # by account, another group of the same tenant
        for account in accounts:
            for waiter in account.waiters:
                if (waiter.queue, waiter.priority) != (new.queue, new.priority):
                    continue
                if account.limit.per_tenant and waiter.scope != new.scope:
                    self._siblings[account.name] = waiter
                else:
                    self._places.append((account, waiter))
        earlier = (waiter for _, waiter in self._places)
        self._asker = min(earlier, key=lambda waiter: waiter.rank, default=replace(new))

    def calls_left(self, most: int) -> int:
        """How many calls are worth forming."""
        left = self._left()
        if left.calls < 1 or left.items < 1:
            self._wait_for(Cost(1, max(1, self._asker.items), self._asker.weight))
            return 0
        return int(min(most, left.calls))

    def is_too_large(self, weights: Sequence[float]) -> bool:
        """Whether a call with items of these weights could never start."""
        return self.most_items(weights) < len(weights)

    def most_items(self, weights: Sequence[float]) -> int:
        """How many of these, from the left, a call could ever start with."""
        return allowance.count_within(weights, self._whole)

    def take(self, weights: Sequence[float], may_cut: bool) -> Charge | None:
        """Charge for a call with items of these weights, or for as many as fit, from the left."""
        if len(weights) == 1 and self.is_too_large(weights):
            weights = [0]  # it is leased only to be dead-lettered
        count = allowance.count_within(weights, self._left())
        if count < len(weights):
            fewest = allowance.smallest_cut(weights, self._whole) if may_cut else len(weights)
            if count < fewest:
                self._wait_for(allowance.cost_of(weights[:fewest]))
                return None
        cost = allowance.cost_of(weights[:count])
        self._leave_line()
        for account in self._accounts:
            self._meter.charge(account, cost, self._asker)
        self._asker = replace(self._new)
        return Charge(cost, self._concurrent)

    def _left(self) -> Cost:
        lefts = [account.left(self._asker) for account in self._accounts]
        return Cost(*map(min, zip(*lefts, strict=True)))

    def _wait_for(self, cost: Cost) -> None:
        """Wait in one line only, that of the last limit to have room. Two handlers that each kept
        back a part of two limits could wait for each other."""
        asker, now = self._asker, self._now
        short = [a for a in self._accounts if not cost.is_within(a.left(asker))] or self._accounts
        until, last = max((a.free_at(cost, asker, now), n) for n, a in enumerate(short))
        reason = Reason.TENANT_LIMIT if short[last].limit.per_tenant else Reason.LIMIT
        self.refusal = Wait(reason, until - now)
        if sibling := self._siblings.get(short[last].name):
            # A tenant has one place in line. It goes to the group that needs the most.
            if cost.is_within(Cost(1, sibling.items, sibling.weight)):
                return
            self._meter.drop(short[last], self._siblings.pop(short[last].name))
        is_same = self._places == [(short[last], asker)] and cost[1:] == (asker.items, asker.weight)
        if not is_same or abs(until - asker.due_at) > GRACE / 2:  # a poll need not write
            self._leave_line()
            asker.due_at, asker.items, asker.weight = until, cost.items, cost.weight
            asker.scope = self._new.scope
            self._meter.save(short[last], asker)
            self._places = [(short[last], asker)]

    def _leave_line(self) -> None:
        for account, waiter in self._places:
            self._meter.drop(account, waiter)
        self._places = []


def purge(tx: Transaction) -> None:
    tx.send("purge_uses")
    tx.send("purge_waiters")
