"""What a feature that follows messages, such as ids or replies, hears of them."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from thresher.core.bundles import NewBundle
from thresher.core.endings import Fate, Recording
from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow, Draft, Row, Stub
from thresher.core.settlement import Settlement
from thresher.stores.protocol import Database, Transaction


class Ending(Struct, gc=False):
    """Rows of one scope that leave their queue together, with one fate."""

    queue: str
    scope: str
    fate: Fate
    rows: Sequence[Row | Stub]
    handler: AnyHandler | None = None  # an operator needs none
    call: Settlement | None = None  # unless they are from several, which said nothing more of them
    letters: Mapping[int, DeadRow] = MappingProxyType({})  # by `seq`, if they are dead
    seconds: Sequence[float] = ()  # for each row, how long the call that ended it took


class Changes(Struct):
    """All that one transaction has done to messages."""

    recording: Recording
    endings: list[Ending] = []
    follow_ups: list[Draft] = []  # less any repeats
    bundles: list[NewBundle] = []  # that they begin
    replayed: list[Draft] = []


class Listener(NamedTuple):
    """A feature's functions. All but `purge` run in the transaction that makes the change."""

    # Given the queue, while the rows still exist. A handler's own transaction does not have the
    # queue's lock. To wait for a statement's result would cost an exchange a round trip.
    ended: Callable[[Transaction, str, Sequence[Ending]], None] = lambda tx, queue, endings: None
    # Once, just before the commit, so a row that it locks is held briefly. It gives what is to be
    # published because of these changes.
    closing: Callable[[Transaction, Changes], Sequence[Draft]] = lambda tx, changes: ()
    # Given the size of a chunk. It deletes what is no longer needed.
    purge: Callable[[Database, int], None] = lambda database, chunk: None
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
