"""The one place where a message leaves its queue, and the features that hear of it."""

from collections.abc import Sequence

from msgspec.structs import replace

from thresher.stores.protocol import Transaction
from thresher.stores.queue import ids, replies, states, versions
from thresher.stores.queue.listener import Ending

LISTENERS = (ids.LISTENER, replies.LISTENER, versions.LISTENER)


def end(tx: Transaction, queue: str, endings: Sequence[Ending]) -> None:
    """The caller stores any dead letters first, and frees the rows' keys afterwards."""
    if rows := [row for ending in endings for row in ending.rows]:
        if taken := ids.taken_over(tx, rows):
            endings = [_disowned(ending, taken) for ending in endings]
        for listener in LISTENERS:
            listener.ended(tx, queue, endings)
        states.remove(tx, [row.seq for row in rows])


def _disowned(ending: Ending, taken: set[int]) -> Ending:
    """The id of such a row, and the address of its reply, are a later message's now."""
    rows = [
        replace(row, dedupe_key=None, reply_to=None) if row.seq in taken else row
        for row in ending.rows
    ]
    return replace(ending, rows=rows)
