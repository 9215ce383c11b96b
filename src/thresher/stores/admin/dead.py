"""Finding and discarding dead letters, a bounded page at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from thresher.core.errors import ConfigError
from thresher.core.intake import RAW
from thresher.core.messages import DeadRow
from thresher.stores.admin.paging import bounded
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue.letters import delete

PAGE = 1_000


# Only the filters that were given: `Transaction.run` builds DEAD_MATCHES from them.
Filters = dict[str, Any]


class Stored(NamedTuple):
    number: int
    row: DeadRow
    superseded: bool  # a newer value of its coalescing key has been handled

    @property
    def class_name(self) -> str | None:
        """None for a broker's record that never became a message."""
        return None if self.row.kind.startswith(RAW) else self.row.kind.removeprefix("*")

    @property
    def obstacle(self) -> str | None:
        """Why only a forced replay takes it."""
        if self.row.redacted:
            return "on_dead_letter changed it"
        return "a newer value of its key has been handled" if self.superseded else None


def read(tx: Transaction, numbers: list[int]) -> list[Stored]:
    found = tx.run("dead_rows", numbers=numbers)
    return [Stored(number, DeadRow(*fields), bool(old)) for number, old, *fields in found]


def count(database: Database, filters: Filters) -> int:
    with database.read() as tx:
        return int(tx.run("count_dead", **filters)[0][0])


def find(database: Database, filters: Filters) -> Iterator[DeadRow]:
    for page in _pages(database, filters):
        for numbers in loadable(page):
            with database.read() as tx:
                found = read(tx, numbers)
            yield from (letter.row for letter in found)


def only(database: Database, filters: Filters) -> Stored:
    """The one letter that a corrected message is for."""
    if len(filters.get("ids", ())) != 1:
        raise ConfigError("A corrected message is for one dead letter. Give exactly one id.")
    with database.read() as tx:
        listed = tx.run("dead_page", after=0, last=2**63 - 1, limit=2, **filters)
        found = read(tx, [number for number, *_ in listed])
    id = filters["ids"][0]
    if not found:
        raise ConfigError(f"No dead letter with the id {id!r} matches.")
    if len(found) > 1:
        raise ConfigError(
            f"Several dead letters have the id {id!r}. Pick one by its handler, its tenant, or the "
            "time of its failure."
        )
    return found[0]


def discard(database: Database, filters: Filters) -> Iterator[int]:
    """Yields the number discarded by each transaction."""
    for page in _pages(database, filters):
        with database.write() as tx:
            deleted = delete(tx, [number for number, _ in page])
        yield deleted


def last_number(database: Database) -> int:
    with database.read() as tx:
        return int(tx.run("last_dead")[0][0])


def loadable(letters: Iterable[Record]) -> Iterator[list[int]]:
    """The letters' numbers, in groups small enough to load."""
    return ([letter[0] for letter in page] for page in bounded(letters, PAGE))


def _pages(database: Database, filters: Filters) -> Iterator[list[Record]]:
    """The letters' numbers and sizes, in the order of their deaths."""
    after, last = 0, last_number(database)
    while True:
        with database.read() as tx:
            page = tx.run("dead_page", after=after, last=last, limit=PAGE, **filters)
        if not page:
            return
        yield page
        after = page[-1][0]
