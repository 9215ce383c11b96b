"""A worker's one transaction with a queue: settle these calls, and lease up to so many.

On PostgreSQL it takes three round trips, however many calls there are:

1. Take the queue's lock, and read the leases and healths that the settlements need.
2. Write the settlements, and read the scopes and their ready rows.
3. Write the new leases and the follow-up messages, and commit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.handlers import AnyHandler
from thresher.core.messages import FRONT
from thresher.core.policy.state import Health, Policy, Scope
from thresher.core.settlement import HealthChange, Settlement
from thresher.stores.protocol import Database, ExchangeTransaction, Transaction
from thresher.stores.queue import healths, keys, leases, publish, rows, scan
from thresher.stores.queue.claim import Claimer
from thresher.stores.queue.fresh import Head
from thresher.stores.queue.limits import Meter
from thresher.stores.queue.room import MAX_ROWS, Claim, Claimant, Room
from thresher.stores.queue.settle import Settled, Settler


class LeaseLost(Exception):
    """Another worker has taken the call. Nothing was recorded."""


class _Queue(NamedTuple):
    health: Health
    unmarked: int
    wake_at: float | None
    prioritized: bool


@contextmanager
def exchange(
    database: Database, policy: Policy, who: Claimant, settlements: Sequence[Settlement]
) -> Iterator["Exchange"]:
    """Its leases may be used once the block has ended. Raises `Contended` if a follow-up has to
    wait for another transaction, because that would hold up the whole queue."""
    with database.exchange(policy.handler.name) as tx:
        opened = Exchange(tx, policy, who, settlements)
        yield opened
        fill_in = opened.finish()
    fill_in()


def settle_alone(tx: Transaction, handler: AnyHandler, settlement: Settlement) -> HealthChange:
    """Settle one call in its handler's own transaction, which is to roll back on `LeaseLost`."""
    publish.insert(tx, settlement.follow_ups)  # first, so that it waits without the queue's lock
    tx.lock(handler.name)
    meter = Meter(tx, handler) if handler.limits else None
    before = healths.of_queue(tx, handler.name)
    settled = Settler(tx, handler, [replace(settlement, follow_ups=())]).settle(before)
    healths.save_queue(tx, handler.name, before, settled.queue)
    if (change := settled.changes[0]) is None:
        raise LeaseLost
    if meter:
        meter.settle([settlement.lease])
    return change


class Exchange:
    def __init__(
        self,
        tx: ExchangeTransaction,
        policy: Policy,
        who: Claimant,
        settlements: Sequence[Settlement],
    ) -> None:
        self._tx, self._policy, self._handler = tx, policy, policy.handler
        self._meter = Meter(tx, self._handler) if self._handler.limits else None
        read_queue = _read_queue(tx, self._handler.name)
        settler = Settler(tx, self._handler, settlements) if settlements else None
        self._found = read_queue()
        health = self._found.health
        self.prioritized = self._found.prioritized
        self.settled = settler.settle(health) if settler else Settled([], health)
        if self._meter:
            changes = zip(settlements, self.settled.changes, strict=True)
            self._meter.settle([s.lease for s, change in changes if change])
        self._store_follow_ups = publish.begin_insert(tx, self.settled.follow_ups, nowait=True)
        self._claimer = Claimer(tx, policy, who, self.settled.queue, self._meter)
        self._unmarked = self._found.unmarked - self.settled.unmarked_left
        self._must_wake = self._found.wake_at is not None and self._found.wake_at <= tx.now

    def claim(
        self, level: scan.Level, scopes: Mapping[str, bool], room: Room, each: int = 1
    ) -> list[Claim]:
        """Lease up to `each` calls from these scopes, in order. It may stop short of the last.

        True marks a scope whose next call is probably a new batch. Its rows are read in advance.
        """
        tx, claimer, handler = self._tx, self._claimer, self._handler
        self._prepare()
        limit = claimer.rows_to_read(each, room, beside_leases=self._unmarked > 0)
        new = [name for name, is_new in scopes.items() if is_new]
        others = [name for name, is_new in scopes.items() if not is_new]
        read_new = scan.named(tx, self._policy, level, self._state, new, with_rows=False)
        read_others = scan.named(tx, self._policy, level, self._state, others)
        read_limits = self._meter.read(scopes) if self._meter else list
        ready = rows.ready(
            tx, handler, level.priority, dict.fromkeys(new, FRONT), limit, MAX_ROWS
        )()
        found = {scope.name: scope for scope in read_new() + read_others()}
        read_limits()
        claims = []
        for left, name in zip(range(len(scopes), 0, -1), scopes, strict=True):
            if room.is_used_up or (scopes[name] and name not in ready):
                break
            its_room = Room(-(-room.slots // left), room.ahead, room.running, room.busy)
            head = Head(ready.get(name), limit)
            claims.append(claimer.claim(found[name], head, each, its_room))
            room.take(claims[-1])
            if claims[-1].stops_others:
                break
        return claims

    def first_scopes(
        self, level: scan.Level, limit: int
    ) -> Callable[[], tuple[list[Scope], scan.QueueState]]:
        """The queue's first scopes, to be read along with the next claim."""
        state = self._state
        found = scan.page(self._tx, self._policy, level, state, "", limit)
        return lambda: (found(), state)

    def finish(self) -> Callable[[], None]:
        """Send the last statements. What it returns completes the leases, after the commit."""
        self._claimer.store()
        if self._meter:
            self._meter.store()
        healths.save_queue(
            self._tx, self._handler.name, self._found.health, self._claimer.queue_health
        )
        self._store_follow_ups()
        return self._claimer.read_missing()

    @property
    def _state(self) -> scan.QueueState:
        return scan.QueueState(self._tx.now, self._claimer.queue_health, True, None)

    def _prepare(self) -> None:
        """Before scopes are read, store what earlier claims took, and bring the rows up to date."""
        tx, handler = self._tx, self._handler
        self._unmarked += self._claimer.store()
        if self._unmarked > leases.MAX_UNMARKED:
            leases.mark(tx, handler.name)
            self._unmarked = 0
        if self._must_wake:
            self._must_wake = False
            keys.wake(tx, handler)


def _read_queue(tx: Transaction, queue: str) -> Callable[[], _Queue]:
    found = tx.send("queue_facts", queue=queue)

    def parse() -> _Queue:
        [(health, unmarked, wake_at, prioritized)] = found()
        return _Queue(healths.decode(health), int(unmarked), wake_at, bool(prioritized))

    return parse
