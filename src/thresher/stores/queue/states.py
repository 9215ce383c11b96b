"""A message's states, and every way from one to another.

                 publish(delay=)          publish
                       |                     |
                       v          wake       v         block
                   scheduled ------------> ready <-------------> blocked
                                           |   ^      unblock
                       hold, count_attempt |   | requeue, wake
                                           v   |
                                           held --. retry_later
                                             ^----'

    ready, held --> remove: a call's verdict ends it
    any state   --> remove: it has expired or is outdated, or an operator takes it out (`ending`)

| State     | The row                                    | It leaves when                     |
|-----------|--------------------------------------------|------------------------------------|
| scheduled | waits for its `delay` or `at`              | its `wake_at` comes                |
| ready     | is in the index that claims read           | a call ends it, or it has to wait  |
| blocked   | waits behind an older row of its key       | rows of that key are settled       |
|           | or, under `debounce`, for a newer one      | that one runs, or `wake_at` comes  |
| held      | is in a stored batch, a lease, or a retry  | that ends, or gives it back        |

Most rows go straight from `ready` to removed, because a new lease does not write to its rows: see
`leases`. `keys` decides when to block and unblock. Every step holds the queue's lock, but for
publishing, and for what a handler's own transaction removes.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from thresher.stores.protocol import Transaction

# One claim blocks, wakes or expires about this many rows, so that it holds the lock briefly.
MAX_CHORES = 5_000


class Woken(NamedTuple):
    scope: str
    key: str | None


class _Retry(Struct):
    seq: int
    wake_at: float
    now: float


def hold(tx: Transaction, seqs: list[int]) -> None:
    if seqs:
        tx.send("hold", seqs=seqs)


def count_attempt(tx: Transaction, seqs: list[int]) -> None:
    """Hold rows whose call has ended without settling them."""
    if seqs:
        tx.send("count_attempt", seqs=seqs)


def retry_later(tx: Transaction, wake_at: Mapping[int, float]) -> None:
    tx.send_many("retry_later", [_Retry(seq, at, tx.now) for seq, at in wake_at.items()])


def note_call(tx: Transaction, seqs: list[int], call_id: str) -> None:
    """So that these rows get this id if they make a call again: see `repeated_call`."""
    tx.send("note_call", seqs=seqs, last_call=f"{len(seqs)} {call_id}")


def requeue(tx: Transaction, seqs: list[int]) -> None:
    """Put rows back in line. They keep their place, but not the error of the batch they left."""
    if seqs:
        tx.send("requeue", seqs=seqs)


def wake(tx: Transaction, queue: str) -> Callable[[], list[Woken]]:
    """Make ready the rows that have been due for longest."""
    woken = tx.send("wake", queue=queue, limit=MAX_CHORES)
    return lambda: list(map(Woken._make, woken()))


def block(tx: Transaction, seqs: list[int]) -> None:
    if seqs:
        tx.send("block", seqs=seqs)


def unblock(tx: Transaction, queue: str, scope: str, keys: Iterable[str], total: int) -> None:
    """Make ready the oldest blocked rows of these keys: about `total`, and one of each at least."""
    tx.send("unblock", queue=queue, scope=scope, keys=list(keys), total=total)


def unblock_all(tx: Transaction, queue: str, scope: str) -> None:
    """Make ready the oldest blocked row of each key. One that must still wait is blocked again."""
    if keys := [key for (key,) in tx.run("all_blocked_keys", queue=queue, scope=scope)]:
        unblock(tx, queue, scope, keys, len(keys))


def remove(tx: Transaction, seqs: list[int]) -> None:
    if seqs:
        tx.send("remove", seqs=seqs)
