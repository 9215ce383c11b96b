"""Finding, replaying and discarding dead letters, a bounded page at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow, Draft
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue.letters import delete

PAGE = 1_000
PAGE_BYTES = 16 * 2**20


# Only the filters that were given: `Transaction.run` builds MATCHES from them.
Filters = dict[str, Any]


def count(database: Database, filters: Filters) -> int:
    with database.read() as tx:
        return int(tx.run("count_dead", **filters)[0][0])


def find(database: Database, filters: Filters) -> Iterator[DeadRow]:
    for page in _pages(database, filters, _last(database)):
        for numbers in _bounded(page):
            with database.read() as tx:
                found = tx.run("dead_rows", numbers=numbers)
            yield from (DeadRow(*record[2:]) for record in found)


def discard(database: Database, filters: Filters) -> Iterator[int]:
    """Yields the number discarded by each transaction."""
    for page in _pages(database, filters, _last(database)):
        with database.write() as tx:
            deleted = delete(tx, [number for number, *_ in page])
        yield deleted


def replay(
    database: Database,
    filters: Filters,
    handlers: Mapping[str, AnyHandler],
    redraft: Callable[[DeadRow], Draft | None],
    force: bool,
    dry_run: bool,
) -> Iterator[int]:
    """Yields the number replayed by each transaction. Letters that die meanwhile are left."""
    last = _last(database)
    for page in _pages(database, filters, last):
        scopes = defaultdict(list)
        for record in page:
            scopes[record[2], record[3]].append(record)
        for (queue, scope), letters in scopes.items():
            handler = handlers.get(queue)
            replayed = 0
            with database.write(queue) as tx:
                if handler and handler.coalesce_by and not force:
                    chosen = _current_values(tx, queue, scope, letters, last, filters)
                    letters = chosen if not dry_run else _within(chosen, letters)
                for numbers in _bounded(letters):
                    drafts = {
                        number: draft
                        for number, superseded, *fields in tx.run("dead_rows", numbers=numbers)
                        if force or not (superseded or DeadRow(*fields).redacted)
                        if (draft := redraft(DeadRow(*fields)))
                    }
                    if drafts and not dry_run:
                        delete(tx, list(drafts))
                        tx.insert(list(drafts.values()))
                    replayed += len(drafts)
            yield replayed


def _current_values(
    tx: Transaction, queue: str, scope: str, letters: list[Record], last: int, filters: Filters
) -> list[Record]:
    """The letters whose replay cannot take a coalesced key back to an older value.

    A key's letters go together, even from later pages. They go only if its newest letter does, and
    no message of the key is pending: the replayed one would queue behind it, and win.
    """
    where = {"queue": queue, "scope": scope}
    keys = {key for *_, key in letters if key is not None}
    keys -= {key for (key,) in tx.run("pending_keys", keys=list(keys), **where)}
    found = tx.run("dead_of_keys", keys=list(keys), last=last, **where, **filters)
    newest_goes = {key: matches and not redacted for _, _, key, matches, redacted in found}
    keyed = [record for record in found if record[3] and newest_goes[record[2]]]
    return sorted(keyed + [letter for letter in letters if letter[-1] is None], key=lambda r: r[0])


def _within(chosen: list[Record], page: list[Record]) -> list[Record]:
    numbers = {number for number, *_ in page}
    return [record for record in chosen if record[0] in numbers]


def _last(database: Database) -> int:
    with database.read() as tx:
        return int(tx.run("last_dead")[0][0])


def _pages(database: Database, filters: Filters, last: int) -> Iterator[list[Record]]:
    after = 0
    while True:
        with database.read() as tx:
            page = tx.run("dead_page", after=after, last=last, limit=PAGE, **filters)
        if not page:
            return
        yield page
        after = page[-1][0]


def _bounded(letters: Iterable[Record]) -> Iterator[list[int]]:
    """The letters' numbers, in groups small enough to load."""
    numbers: list[int] = []
    total = 0
    for number, size, *_ in letters:
        numbers.append(number)
        total += size
        if total >= PAGE_BYTES or len(numbers) >= PAGE:
            yield numbers
            numbers, total = [], 0
    if numbers:
        yield numbers
