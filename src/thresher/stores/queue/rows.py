"""Reading messages' rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, starmap
from operator import attrgetter
from typing import Any, NamedTuple

from thresher.core.handlers import AnyHandler
from thresher.core.messages import FRONT, Position, Row, Stub, position
from thresher.core.policy.state import Role
from thresher.stores.protocol import ExchangeTransaction, Transaction

_size = attrgetter("size")


class Line(NamedTuple):
    """The ready rows that a batch is taken from, oldest first."""

    handler: AnyHandler
    priority: int
    scope: str
    role: Role = Role.ALL  # of the worker that takes from it

    @property
    def where(self) -> dict[str, Any]:
        return {"queue": self.handler.name, "priority": self.priority, "scope": self.scope}

    def starting_at(self, start: Position) -> dict[str, Any]:
        return {**self.where, "place": start[0], "seq": start[1]}


class Reader:
    """Reads the first rows of a queue's lines, with as few columns as they have lately needed.

    Most rows are plain, and the empty columns would be a third of the cost of reading them.
    """

    FULL_READS = 100  # after a row that was not plain, so that few reads are made twice

    def __init__(self, handler: AnyHandler) -> None:
        self._handler, self._full_reads = handler, 0

    def ready(
        self,
        tx: ExchangeTransaction,
        priority: int,
        starts: Mapping[str, Position],
        each: int,
        total: int,
    ) -> dict[str, list[Row]]:
        """Of each scope, the first rows from its position on that no lease holds. Scopes past
        about `total` rows are left out."""

        def read(name: str) -> dict[str, list[Row]]:
            where = {"queue": self._handler.name, "priority": priority, "limit": each}
            found = tx.run_each(name, starts, total, **where)
            return {scope: list(starmap(Row, records)) for scope, records in found.items()}

        if not (self._full_reads or self._handler.key_by):
            found = read("ready_plain_rows")
            if all(map(_size, chain.from_iterable(found.values()))):
                return found
            self._full_reads = self.FULL_READS
        self._full_reads = max(0, self._full_reads - 1)
        return read(_statement(self._handler))


def ready(tx: Transaction, line: Line, limit: int) -> list[Row]:
    """The line's first rows that no lease holds."""
    found = tx.run(_statement(line.handler), limit=limit, **line.starting_at(FRONT))
    return list(starmap(Row, found))


def ready_after(
    tx: Transaction, line: Line, last: Row, but_keys: Iterable[str], limit: int
) -> list[Row]:
    """As `ready` under `coalesce_by`, from a row on."""
    where = line.starting_at((last.sort_time, last.seq + 1))
    found = tx.run("ready_rows_but_keys", keys=list(but_keys), limit=limit, **where)
    return list(starmap(Row, found))


def ready_of_key(tx: Transaction, line: Line, key: str, limit: int) -> list[Row]:
    name = "coalesced_rows_of_key" if line.handler.coalesce_by else "ready_rows_of_key"
    return list(starmap(Row, tx.run(name, key=key, limit=limit, **line.starting_at(FRONT))))


@contextmanager
def stream_ready(tx: Transaction, line: Line, limit: int) -> Iterator[Callable[[int], list[Row]]]:
    """As `ready`, a page at a time. All the pages come from one snapshot: a second one might show
    a key's new row, and miss an older one that was committed in between."""
    with tx.stream(_statement(line.handler), limit=limit, **line.starting_at(FRONT)) as fetch:
        yield lambda count: list(starmap(Row, fetch(count)))


def count_ready(tx: Transaction, line: Line, limit: int) -> int:
    return int(tx.run("count_ready", limit=limit, **line.where)[0][0])


def from_newest(tx: Transaction, line: Line, skip: int) -> Row:
    return Row(*tx.run("ready_row_from_newest", skip=skip, **line.where)[0])


def by_seq(tx: Transaction, seqs: Iterable[int]) -> Callable[[], list[Row]]:
    """In queue order. A large body is None."""
    found = tx.send("rows", seqs=list(seqs))
    return lambda: sorted(starmap(Row, found()), key=position)


def bodies(tx: Transaction, seqs: list[int]) -> Callable[[], dict[int, bytes]]:
    found = tx.send("bodies", seqs=seqs)
    return lambda: dict(found())


def keys(tx: Transaction, seqs: list[int]) -> Callable[[], dict[int, str]]:
    found = tx.send("keys", seqs=seqs)
    return lambda: dict(found())


def expired(tx: Transaction, seqs: list[int]) -> Callable[[], list[Stub]]:
    found = tx.send("expired_rows", seqs=seqs)
    return lambda: list(starmap(Stub, found()))


def _statement(handler: AnyHandler) -> str:
    if handler.coalesce_by:
        return "ready_coalesced_rows"
    return "ready_keyed_rows" if handler.key_by else "ready_rows"
