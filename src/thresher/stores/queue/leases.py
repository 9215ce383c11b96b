"""Leases, and the heartbeats that keep them.

One row lists all the calls that a claim took from a scope. A call is fenced by being in that list:
settling strikes it off, and a worker that takes over a lost lease stores it under a new id.

A new lease is unmarked: it lists its messages, and they stay `ready`, unwritten, while other claims
read past them. Most are deleted from there. They are marked as held only once there are too many.

A handler's own transaction does not take the queue's lock. It ends its messages under the lock of
its lease's row, and leaves that row, emptied, for the next exchange, which unblocks their keys. If
the worker dies first, whoever takes the lease over does so. The exchange also checks what is left
there, in case the commit's reply was lost.
"""

import os
import socket
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from enum import StrEnum
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from thresher.core.policy.state import Batch, Kind, Lease, Loss
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import states

MAX_UNMARKED = 10_000  # rows in a queue

_encode = msgspec.json.Encoder().encode
_decode_calls = msgspec.json.Decoder(dict[str, Raw]).decode
decode_call = msgspec.json.Decoder(Batch).decode
_decode_seqs = msgspec.json.Decoder(list[int]).decode


class Phase(StrEnum):
    """What a worker's heartbeat says of it. Only in the first does it take new messages."""

    WORKING = "working"
    APART = "apart"  # it runs only batches that have been under crashes
    REPLACED = "replaced"  # it finishes its calls, in its own time
    STOPPING = "stopping"  # it finishes its calls, unless whoever told it to stop loses patience
    GONE = "gone"  # it was replaced and has ended. Its row stands for the one that is starting.


class Stored(NamedTuple):
    id: str
    scope: str
    fate: Loss | None  # None until it is lost
    unmarked: bool
    listed: dict[str, Raw]  # its calls by their roots. Most are struck off without being decoded.

    @property
    def calls(self) -> list[Batch]:
        return [batch for batch in map(decode_call, self.listed.values()) if batch.items]

    def as_batches(self) -> list[Batch]:
        """The calls of a lost lease, as an operator stores them. Only a worker could split off a
        part that has deferred, and the other items must not get its checkpoint."""
        batches = []
        for call in self.calls:
            all_deferred = call.deferring and call.count == len(call.items)
            deferral = call.deferring if all_deferred else call.deferral
            batches.append(replace(call, due_at=0, deferral=deferral, deferring=None))
        return batches


class _New(Struct, gc=False):
    id: str
    queue: str
    scope: str
    owner: str
    began_at: float
    expires_at: float
    ahead: int
    retry: int
    suspects: int
    failing_since: float | None
    dead_at: float
    accounts: str | None  # of the limits in which its calls count as running
    members: int
    calling: int
    call_count: int
    unmarked: str | None
    calls: str


class _Rest(Struct, gc=False):
    id: str
    members: int
    calling: int
    call_count: int
    unmarked: str | None
    calls: str


def add(tx: Transaction, new: Iterable[Lease], owner: str, seconds: float) -> None:
    """Those that share an id become one row."""
    records = []
    for _, (*group,) in groupby(new, attrgetter("id")):
        last = group[-1]
        batch, is_new = last.batch, last.kind is Kind.FRESH
        accounts = last.charge and last.charge.concurrent
        tried = [its for its in batch.suspicions.values() if its.dead_at]
        record = _New(
            last.id, last.queue, last.scope, owner, tx.now, tx.now + seconds,
            int(last.start_by is not None), int(not is_new),
            batch.suspects, min([its.since for its in tried], default=batch.failing_since),
            batch.dead_at or min([its.dead_at for its in tried], default=0),
            _encode(accounts).decode() if accounts else None,
            *_list_calls([lease.batch for lease in group], unmarked=is_new),
        )  # fmt: skip
        records.append(record)
    tx.send_many("add_leases", records)


def read(tx: Transaction, ids: Iterable[str]) -> Callable[[], list[Stored]]:
    found = tx.send("leases", ids=list(ids))
    return lambda: [_stored(*record) for record in found()]


def lock(tx: Transaction, ids: Collection[str]) -> None:
    """Wait for any handler's transaction that has shrunk one of these to end."""
    if ids:
        tx.send("lock_leases", ids=list(ids))


def first_lost(tx: Transaction, queue: str, scope: str) -> Stored:
    return _stored(*tx.run("first_lost_lease", queue=queue, scope=scope)[0])


def of_queue(tx: Transaction, queue: str) -> list[Stored]:
    return [_stored(*record) for record in tx.run("leases_of_queue", queue=queue)]


def save(tx: Transaction, found: Iterable[Stored]) -> None:
    """Store leases that calls have been struck off, and drop those that have none left."""
    ended, rests = [], []
    for stored in found:
        if stored.listed:
            rests.append(_Rest(stored.id, *_list_calls(stored.calls, stored.unmarked)))
        else:
            ended.append(stored.id)
    drop(tx, ended)
    tx.send_many("shrink_leases", rests)


def shrink(tx: Transaction, lease: Lease, rest: Batch) -> Callable[[], bool]:
    """Leave only these items in a lease of one call. Gives False if the lease is lost.

    It takes the lock of the lease's row, so nobody takes that over until the transaction ends.
    """
    members, calling, _, unmarked, calls = _list_calls([rest], lease.kind is Kind.FRESH)
    found = tx.send(
        "shrink_lease",
        id=lease.id,
        members=members,
        calling=calling,
        unmarked=unmarked,
        calls=calls,
    )
    return lambda: bool(found())


def drop_lost(tx: Transaction, queue: str, lost: Sequence[Stored]) -> None:
    """Fence their workers, and hold their rows. The caller must give those a batch or a lease."""
    drop(tx, [lease.id for lease in lost])
    calls = [batch for lease in lost if lease.unmarked for batch in lease.calls]
    states.hold(tx, [seq for batch in calls for seq in batch.members])
    # Rows may have ended in their handler's transaction, with no exchange to let their keys go on.
    for scope in {lease.scope for lease in lost if not any(call.whole for call in lease.calls)}:
        states.unblock_all(tx, queue, scope)


def drop(tx: Transaction, ids: list[str]) -> None:
    if ids:
        tx.send("drop_leases", ids=ids)


def mark(tx: Transaction, queue: str) -> None:
    """Take the rows of the queue's unmarked leases out of the ready index."""
    listed = [seqs for (seqs,) in tx.run("unmarked_lists", queue=queue)]
    tx.send("mark_leases", queue=queue)  # leases before rows, as a handler's transaction locks them
    states.hold(tx, list(chain.from_iterable(map(_decode_seqs, listed))))


def any_ahead(tx: Transaction, queue: str) -> bool:
    """Whether a worker may hold calls that it has yet to start."""
    return bool(tx.run("leases_ahead", queue=queue))


def renew(
    database: Database, worker: str, queues: list[str], seconds: float, phase: Phase = Phase.WORKING
) -> float:
    """Renew all of a worker's leases, with one write. Gives the store's time."""
    host, pid = socket.gethostname(), os.getpid()
    with database.write() as tx:
        tx.send(
            "renew_worker",
            id=worker,
            host=host,
            pid=pid,
            queues=queues,
            phase=phase.value,
            lease=seconds,
        )
        return tx.now


def from_the_future(database: Database, margin: float) -> set[tuple[str, str]]:
    """The id and queue of each heartbeat and lease that dates from before the clock went back."""
    with database.read() as tx:
        return {(id, queue) for id, queue in tx.run("from_the_future", margin=margin)}


def reap(database: Database) -> bool:
    """Give up the leases that have run out for lost. Says whether there were any."""
    database.end_expired_transactions()  # first, because they may hold the rows that come next
    with database.write() as tx:
        stopped = [id for id, phase in tx.run("drop_expired_workers") if phase == Phase.STOPPING]
        cut_off = [lease for worker in stopped for lease in owned(tx, worker)]
        _lose(tx, cut_off, Loss.CUT_OFF)
        return bool(tx.run("lose_orphans", fate=Loss.CRASHED.value) or cut_off)


def owned(tx: Transaction, worker: str) -> list[str]:
    return [id for (id,) in tx.run("owned_leases", owner=worker)]


def release_unknown(database: Database, worker: str, known: Callable[[], Container[str]]) -> bool:
    """Free the leases that the store says a worker has, and that it does not know of.

    A commit's reply may have been lost, or a restore or failover may have brought back calls that
    have ended. `known` is asked second, so it has any lease that was being committed meanwhile.
    """
    with database.read_indexed() as tx:
        stored = owned(tx, worker)
    held = known()
    if not (unknown := [id for id in stored if id not in held]):
        return False
    with database.write() as tx:
        release(tx, unknown)
    return True


def release(tx: Transaction, ids: list[str]) -> None:
    """Give them up for lost, with no blame on their calls."""
    _lose(tx, ids, Loss.NEVER_BEGAN)


def retire(
    database: Database, worker: str, hung: Iterable[str] = (), fate: Loss = Loss.CRASHED
) -> int:
    """Forget a worker, and count the leases that it left. Those in `hung` timed out."""
    with database.write() as tx:
        tx.send("mark_worker_gone", id=worker)
        tx.send("drop_worker", id=worker)
        left = owned(tx, worker)
        _lose(tx, list(set(hung).intersection(left)), Loss.HUNG)
        _lose(tx, left, fate)
        return len(left)


def any_unconfirmed(database: Database, worker: str, queues: list[str], since: float) -> bool:
    """Whether a lease belongs to another worker that has not been heard from since then."""
    with database.read_indexed() as tx:
        return bool(tx.run("unconfirmed_leases", owner=worker, queues=queues, since=since))


def decode_calls(calls: str) -> list[Batch]:
    return list(map(decode_call, _decode_calls(calls).values()))


def _lose(tx: Transaction, ids: list[str], fate: Loss) -> None:
    if ids:
        tx.send("lose_leases", ids=ids, fate=fate.value)


def _stored(id: str, scope: str, fate: int | None, unmarked: bool, calls: str) -> Stored:
    return Stored(
        id, scope, None if fate is None else Loss(fate), bool(unmarked), _decode_calls(calls)
    )


def _list_calls(calls: list[Batch], unmarked: bool) -> tuple[int, int, int, str | None, str]:
    """The columns `members`, `calling`, `call_count`, `unmarked` and `calls`."""
    seqs = [seq for batch in calls for item in batch.items for seq in item]
    idle = 0 if unmarked else sum(len(i) for batch in calls for i in batch.items[batch.count :])
    listed = _encode(seqs).decode() if unmarked else None
    by_root = _encode({batch.root: batch for batch in calls}).decode()
    return len(seqs), len(seqs) - idle, len(calls), listed, by_root
