"""What a feature that follows messages, such as ids or replies, hears of them."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow, Draft, Row, Stub
from thresher.core.settlement import Settlement
from thresher.stores.protocol import Database, Transaction


class Fate(Enum):
    HANDLED = "handled"
    OUTDATED = "outdated"
    EXPIRED = "expired"
    DISCARDED = "discarded"  # in a call by a rule, or else by an operator
    DEAD = "dead"


class Ending(Struct, gc=False):
    """Rows of one queue that leave it together, with one fate."""

    fate: Fate
    rows: Sequence[Row | Stub]
    handler: AnyHandler | None = None  # an operator needs none
    call: Settlement | None = None
    letters: Mapping[int, DeadRow] = MappingProxyType({})  # by `seq`, if they are dead


class Listener(NamedTuple):
    """A feature's functions. All but `purge` run in the transaction that makes the change."""

    # Given the queue, while the rows still exist. A handler's own transaction does not have the
    # queue's lock. To wait for a statement's result would cost an exchange a round trip.
    ended: Callable[[Transaction, str, Sequence[Ending]], None]
    # Given the size of a chunk. It deletes what is no longer needed.
    purge: Callable[[Database, int], None]
    # Just before they are stored, and less any repeats. Drafts among which none has an id are not
    # heard of, so that they can be streamed.
    published: Callable[[Transaction, Sequence[Draft]], None] = lambda tx, drafts: None
    # Given the old queue and the new, under the locks of both.
    moved: Callable[[Transaction, str, str], None] = lambda tx, old, new: None


def purge_by(statement: str) -> Callable[[Database, int], None]:
    """A `purge` that repeats a statement, until that returns fewer rows than its `limit`."""

    def purge(database: Database, chunk: int) -> None:
        while True:
            with database.write() as tx:
                if len(tx.run(statement, limit=chunk)) < chunk:
                    return

    return purge
