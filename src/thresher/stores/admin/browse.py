"""Dead letters as people look at them: by error, newest first, and one at a time."""

import heapq
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from thresher.core.times import to_datetime
from thresher.stores.admin.dead import Filters, Stored, read
from thresher.stores.protocol import Database

PAGE = 100
# Above the number of any letter.
END = 2**63 - 1


class Group(NamedTuple):
    """A handler's letters with one type of error. The last four fields are the newest one's."""

    handler: str
    error_type: str
    letters: int
    checksum: int  # of their numbers, to tell whether they are still the same letters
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
    error: str


class Texts(NamedTuple):
    """The error texts of a group's letters."""

    commonest: list[tuple[str, int]]  # each with its number of letters
    different: int
    letters: int  # how many were read


def containing(text: str) -> Filters:
    """For error texts that have this part, in any case. Each store takes one of the two patterns.

    SQLite's `lower` knows only ASCII, and so does PostgreSQL's under some locales.
    """
    glob = regex = ""
    for character in text:
        cases = "".join({c for c in (character, character.lower(), character.upper()) if not c[1:]})
        glob += f"[{cases}]" if cases[1:] or character in "*?[" else character
        regex += f"[{cases}]" if cases[1:] else re.escape(character)
    return {"error_glob": f"*{glob}*", "error_regex": regex}


def texts_starting(database: Database, filters: Filters, start: str) -> list[str]:
    with database.read() as tx:
        return [text for (text,) in tx.run("dead_error_texts", start=start, **filters)]


def groups(database: Database, filters: Filters) -> list[Group]:
    """The largest first."""
    with database.read() as tx:
        found = tx.run("dead_groups", **filters)
    return [Group._make((*head, to_datetime(at), error)) for *head, at, error in found]


def texts(
    database: Database, filters: Filters, group: Group, limit: int, among: int = END
) -> Texts:
    """The `limit` commonest among the group's newest letters. No index holds the texts."""
    filters = {**filters, "handler": group.handler, "error_type": group.error_type}
    filters["through"] = group.number
    with database.read() as tx:
        found = tx.run("dead_texts", limit=limit, among=among, **filters)
    different = found[0][2] if found else 0
    return Texts([(text, count) for text, count, _ in found], different, min(among, group.letters))


def newest(
    database: Database, filters: Filters, among: list[Group], limit: int, before: int = END
) -> Iterator[Summary]:
    """The newest letters whose number is below `before`. `among` are the filters' groups.

    Each group is in order in the index, so merging them reads no letter that does not match.
    """
    each = [_newest_of(database, filters, group, min(limit, PAGE), before) for group in among]
    return islice(heapq.merge(*each, reverse=True), limit)


def _newest_of(
    database: Database, filters: Filters, group: Group, limit: int, before: int
) -> Iterator[Summary]:
    filters = {**filters, "handler": group.handler, "error_type": group.error_type}
    before, limit = min(before, group.number + 1), min(limit, group.letters)
    while True:
        with database.read() as tx:
            found = tx.run("newest_dead", before=before, limit=limit, **filters)
        yield from (Summary._make((*head, to_datetime(at), error)) for *head, at, error in found)
        if len(found) < limit or limit == group.letters:
            return
        before = found[-1][0]


def letter(database: Database, number: int) -> Stored | None:
    with database.read() as tx:
        return next(iter(read(tx, [number])), None)
