"""Dead letters as people look at them: by error, newest first, and one at a time."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from thresher.core.messages import DeadRow
from thresher.core.times import to_datetime
from thresher.stores.dead import PAGE, Filters
from thresher.stores.protocol import Database

# Above the number of any letter.
END = 2**63 - 1


class Group(NamedTuple):
    """A handler's letters with one type of error. The last four fields are the newest one's."""

    handler: str
    error_type: str
    letters: int
    number: int
    id: str
    failed_at: datetime
    error: str


class Summary(NamedTuple):
    """A letter without its body. `number` names it in the store, where an id may repeat."""

    number: int
    handler: str
    error_type: str
    id: str
    tenant: str | None
    failed_at: datetime
    attempts: int
    error: str


class Stored(NamedTuple):
    row: DeadRow
    superseded: bool  # a newer value of its coalescing key has been handled

    @property
    def obstacle(self) -> str | None:
        """Why only a forced replay takes it."""
        if self.row.redacted:
            return "on_dead_letter changed it"
        return "a newer value of its key has been handled" if self.superseded else None


def groups(database: Database, filters: Filters) -> list[Group]:
    """The largest first."""
    with database.read() as tx:
        found = tx.run("dead_groups", **filters)
    return [Group._make((*head, to_datetime(at), error)) for *head, at, error in found]


def page(database: Database, filters: Filters, limit: int, before: int = END) -> list[Summary]:
    """The newest letters whose number is below `before`."""
    with database.read() as tx:
        found = tx.run("newest_dead", before=before, limit=limit, **filters)
    return [Summary._make((*head, to_datetime(at), n, error)) for *head, at, n, error in found]


def newest(database: Database, filters: Filters, limit: int) -> Iterator[Summary]:
    before = END
    while limit > 0 and (found := page(database, filters, min(limit, PAGE), before)):
        yield from found
        if len(found) < PAGE:
            return
        before, limit = found[-1].number, limit - len(found)


def letter(database: Database, number: int) -> Stored | None:
    with database.read() as tx:
        found = tx.run("dead_rows", numbers=[number])
    return Stored(DeadRow(*found[0][2:]), bool(found[0][1])) if found else None
