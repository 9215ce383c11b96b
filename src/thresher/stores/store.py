"""The queue's operations, each one transaction on a `Database`."""

import os
import socket
from collections.abc import Container, Iterable
from typing import NamedTuple

from thresher.core.handlers import AnyHandler
from thresher.core.messages import Draft
from thresher.core.policy.state import Fate, Health, Lease, Policy, Scope
from thresher.stores import claim, publish, records, settle
from thresher.stores.claim import Claim, Claimant
from thresher.stores.protocol import Contended, Database
from thresher.stores.settle import HealthChange, Settlement

SURVEY_PAGE = 1_000
PURGE_CHUNK = 5_000
DEADLOCK_TRIES = 5


class QueueState(NamedTuple):
    now: float
    health: Health
    busy: bool  # it has ready rows or batches
    wake_at: float | None  # when its next delayed row is due


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def now(self) -> float:
        with self.database.read() as tx:
            return tx.now

    def publish(self, chunks: Iterable[list[Draft]], hurry: bool = False) -> None:
        """Store all of them or none. Chunks with ids must be readable more than once."""
        for retries_left in reversed(range(1 if hurry else DEADLOCK_TRIES)):
            try:
                with self.database.publish(publish.is_one_statement(chunks), hurry) as tx:
                    return publish.insert_chunks(tx, chunks)
            except Contended:  # two bulk publishes have met the same ids in different orders
                if not retries_left:
                    raise
        return None

    def queue_states(self, queues: list[str]) -> dict[str, QueueState]:
        """The one statement that an idle worker repeats."""
        with self.database.look() as tx:
            return {
                queue: QueueState(now, records.read_health(health), bool(busy), wake_at)
                for queue, now, health, busy, wake_at in tx.run("queue_states", queues=queues)
            }

    def survey(
        self, policy: Policy, which: str | list[str], state: QueueState, trusted: Container[str]
    ) -> list[Scope]:
        """The scopes in a list, or from a name on, a page of those that have anything to offer.

        It takes no lock.
        """
        troubled = bool(state.health.run.failures or state.health.throttle)
        parameters = claim.scope_parameters(policy, state.now, troubled)
        with self.database.look() as tx:
            if isinstance(which, list):
                found = tx.run("named_scopes", scopes=which, **parameters)
            else:
                found = tx.run("scopes", first=which, limit=SURVEY_PAGE, **parameters)
        return [records.read_scope(record, trusted) for record in found]

    def newest_scopes(self, handler: AnyHandler, limit: int) -> list[str]:
        """Of those with no failure on record, the ones whose ready messages arrived last."""
        with self.database.look() as tx:
            return [
                name
                for (name,) in tx.run("newest_scopes", queue=handler.name, first="", limit=limit)
            ]

    def wake(self, handler: AnyHandler) -> None:
        """Make delayed rows that are due ready."""
        with self.database.write(handler.name) as tx:
            claim.wake_rows(tx, handler)

    def claim(self, policy: Policy, scope: str, who: Claimant) -> Claim:
        """Lease the scope's next call, if one is due."""
        with self.database.write(policy.handler.name) as tx:
            return claim.Claimer(tx, policy, scope, who).claim()

    def settle(self, handler: AnyHandler, lease: Lease, settlement: Settlement) -> HealthChange:
        """Record a call's verdict, or raise `LeaseLost`."""
        if settlement.may_wait:
            with self.database.write() as tx:
                return settle.lock_and_settle(tx, handler, lease, settlement)
        with self.database.write(lease.queue) as tx:
            return settle.settle(tx, handler, lease, settlement)

    def settle_and_claim(
        self, policy: Policy, lease: Lease, settlement: Settlement, scope: str, who: Claimant
    ) -> tuple[HealthChange, Claim]:
        """`settle`, then `claim` in the same queue, for the price of one commit."""
        with self.database.write(lease.queue) as tx:
            change = settle.settle(tx, policy.handler, lease, settlement)
            return change, claim.Claimer(tx, policy, scope, who).claim()

    def renew(self, worker: str, queues: list[str], lease: float) -> None:
        """Renew all of a worker's leases, with one write."""
        host, pid = socket.gethostname(), os.getpid()
        with self.database.write() as tx:
            tx.run("renew_worker", id=worker, host=host, pid=pid, queues=queues, lease=lease)

    def reap(self) -> bool:
        """Free the leases that have run out. Says whether there were any."""
        with self.database.write() as tx:
            tx.run("end_transactions")  # first, for they may hold the rows that come next
            tx.run("drop_expired_workers")
            return bool(tx.run("lose_orphans"))

    def release(self, worker: str, keep: Iterable[str], unsettled: Iterable[str]) -> None:
        """Free a worker's leases at once, but for `keep`.

        The calls in `unsettled` ran. The worker never heard of the others, so they do not count.
        """
        with self.database.write() as tx:
            tx.run(
                "lose_batches", owner=worker, keep=list(keep), named=list(unsettled),
                fate=Fate.CRASHED.value, others=Fate.NEVER_BEGAN.value,
            )  # fmt: skip

    def retire(self, worker: str, hung: Iterable[str] = ()) -> int:
        """Forget a worker, and count the leases that it left. The calls in `hung` timed out."""
        with self.database.write() as tx:
            tx.run("drop_worker", id=worker)
            left = tx.run(
                "lose_batches", owner=worker, keep=[], named=list(hung),
                fate=Fate.HUNG.value, others=Fate.CRASHED.value,
            )  # fmt: skip
        return len(left)

    def has_unconfirmed_leases(self, worker: str, queues: list[str], since: float) -> bool:
        """Whether a batch is leased to another worker that has not been heard from since then."""
        with self.database.look() as tx:
            return bool(tx.run("unconfirmed_leases", owner=worker, queues=queues, since=since))

    def count_pending(self, queues: list[str], limit: int = 2**62) -> int:
        with self.database.read() as tx:
            return int(tx.run("count_pending", queues=queues, limit=limit)[0][0])

    def stranded(self, queues: list[str]) -> dict[str, int]:
        """How many messages are stored under other names than these."""
        with self.database.look() as tx:
            others = {name for (name,) in tx.run("queue_names")}.difference(queues)
        return {name: self.count_pending([name]) for name in sorted(others)}

    def purge(self, queues: list[str]) -> None:
        """Forget ids and failures that no longer matter."""
        for queue in queues:
            with self.database.write(queue) as tx:
                tx.run("purge_scopes", queue=queue)
        while True:
            with self.database.write() as tx:
                if len(tx.run("purge_ids", limit=PURGE_CHUNK)) < PURGE_CHUNK:
                    return

    def close(self) -> None:
        self.database.close()
