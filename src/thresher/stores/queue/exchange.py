"""A worker's one transaction with a queue: settle these calls, and lease up to so many.

On PostgreSQL it takes three round trips, however many calls there are:

1. Take the queue's lock, and read the leases and healths that the settlements need.
2. Write the settlements, and read the scopes and their ready rows.
3. Write the new leases and the follow-up messages, and commit.

Bundles add a round trip, to learn which have ended. A retry or a probe adds two, to read its
stored batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from thresher.core.messages import Draft
from thresher.core.policy.state import Kind, Policy
from thresher.core.settlement import Settlement
from thresher.stores.protocol import Database, ExchangeTransaction
from thresher.stores.queue import healths, keys, leases, publish, rows, scan
from thresher.stores.queue.claim import Claims, claim, rows_to_read
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.fresh import Head
from thresher.stores.queue.limits import Meter
from thresher.stores.queue.room import MAX_ROWS, Answer, Claimant, Reason, Room, Turn, Wait
from thresher.stores.queue.settle import Settled, Settler


@contextmanager
def exchange(
    database: Database,
    policy: Policy,
    who: Claimant,
    settlements: Sequence[Settlement],
    waits: bool = True,
) -> Iterator["Exchange"]:
    """Its leases may be used once the block has ended.

    Raises `Contended` if the id of a follow-up or a bundle has to wait for another transaction,
    because that would hold up the whole queue. Unless it `waits`, so it does if another worker has
    the queue's lock. Raises `BundleExists` if a call has used a bundle's id again.
    """
    with database.exchange(policy.handler.name, waits) as tx:
        opened = Exchange(tx, policy, who, settlements)
        yield opened
        fill_in = opened.finish()
    fill_in()


class Exchange:
    """Making one settles the calls."""

    def __init__(
        self,
        tx: ExchangeTransaction,
        policy: Policy,
        who: Claimant,
        settlements: Sequence[Settlement],
    ) -> None:
        self._tx, self._policy, self._handler = tx, policy, policy.handler
        self._journal = Journal(tx, policy.recording)
        self.published: list[Draft] = []  # by the time that it has finished
        meter = Meter(tx, self._handler) if self._handler.limits else None
        read_queue = tx.send("queue_facts", queue=self._handler.name)
        settler = Settler(self._journal, self._handler, settlements) if settlements else None
        [(health, unmarked, wake_at, highest)] = read_queue()
        self._health = healths.decode(health)
        self.highest_priority: int | None = highest  # of the queue's ready rows and stored batches
        self.settled = settler.settle(self._health) if settler else Settled([], self._health)
        if meter:
            changes = zip(settlements, self.settled.changes, strict=True)
            meter.settle([s.lease for s, change in changes if change])
        self._may_wait = any(settlement.may_wait for settlement in settlements)
        if self._may_wait:
            tx.send("stop_waiting")
        self._store_follow_ups = publish.begin_insert(tx, self.settled.follow_ups)
        self.claims = Claims(tx, self._journal, policy, who, meter, self.settled.queue)
        self._stored = 0  # how many of the new leases have been
        self._unmarked = int(unmarked) - self.settled.unmarked_left
        self.now = tx.now
        self._must_wake = tx.now >= (wake_at or math.inf)

    def claim(self, turn: Turn, room: Room, reader: rows.Reader) -> list[Answer]:
        """An answer for each of the turn's lines, in order. It may stop short of the last."""
        tx, shared, handler = self._tx, self.claims, self._handler
        self._prepare()
        limit = rows_to_read(handler, turn.calls_each, room, beside_leases=self._unmarked > 0)
        new = {name: head for name, head in turn.heads.items() if head}
        others = [name for name in turn.heads if name not in new]
        state = scan.QueueState(tx.now, shared.queue_health)
        read_new = scan.named(tx, self._policy, turn, state, list(new), with_rows=False)
        read_others = scan.named(tx, self._policy, turn, state, others)
        read_limits = shared.meter.read(turn.heads) if shared.meter else list
        ready = reader.ready(tx, turn.priority, new, limit, MAX_ROWS)
        found = {scope.name: scope for scope in read_new() + read_others()}
        read_limits()
        answers = []
        for left, name in zip(range(len(found), 0, -1), turn.heads, strict=True):
            if room.is_used_up or (name in new and name not in ready):
                break
            share = replace(room, slots=-(-room.slots // left))
            answer = claim(
                shared, found[name], Head(ready.get(name), limit), turn.calls_each, share
            )
            answers.append(answer)
            room.take(answer)
            if isinstance(answer, Wait) and answer.reason in (Reason.LIMIT, Reason.BREAKER):
                break
        return answers

    def finish(self) -> Callable[[], None]:
        """Send the last statements. What it returns completes the leases, after the commit."""
        tx, shared = self._tx, self.claims
        self._store_claims()
        if shared.meter:
            shared.meter.store()
        healths.save_queue(tx, self._handler.name, self._health, shared.queue_health)
        self._journal.follow_up(self._store_follow_ups())
        if self._may_wait:  # other workers hold a bundle's row only until they commit
            tx.send("wait_again")
        self.published = self._journal.changes.follow_ups + self._journal.close()
        # Large bodies are not needed before the commit, so they share its round trip.
        large = {row.seq: row for lease in shared.leases for row in lease.rows if row.body is None}
        bodies = rows.bodies(tx, list(large)) if large else dict

        def fill_in() -> None:
            for seq, body in bodies().items():
                large[seq].body = body

        return fill_in

    def _store_claims(self) -> None:
        shared = self.claims
        new, self._stored = shared.leases[self._stored :], len(shared.leases)
        leases.add(self._tx, new, shared.who.id, shared.who.lease)
        healths.save_scopes(self._tx, self._handler.name, shared.healths)
        shared.healths = {}
        self._unmarked += sum([len(lease.rows) for lease in new if lease.kind is Kind.FRESH])

    def _prepare(self) -> None:
        """Before scopes are read, store what earlier claims took, and bring the rows up to date."""
        self._store_claims()
        if self._unmarked > leases.MAX_UNMARKED:
            leases.mark(self._tx, self._handler.name)
            self._unmarked = 0
        if self._must_wake:
            self._must_wake = False
            keys.wake(self._tx, self._handler)
