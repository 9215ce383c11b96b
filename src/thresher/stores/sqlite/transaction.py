"""Statements on a SQLite connection, be it Thresher's or the caller's."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import chain, count
from math import log2
from typing import Any
from zlib import crc32

from msgspec import Struct
from msgspec.structs import astuple

from thresher.core.messages import Draft, Position
from thresher.stores import sql
from thresher.stores.protocol import Fetch, Pending, Record


def _one_record(match: re.Match[str]) -> str:
    """`executemany` runs the statement for each."""
    names = [column.split()[0] for column in match[1].split(",")]
    return f"(SELECT {', '.join(f'?{n} AS {name}' for n, name in enumerate(names, start=1))})"


STATEMENTS = sql.load_statements(
    "sqlite",
    {
        r"(?:INTS|TEXTS)\((:\w+)\)": r"(SELECT value FROM json_each(\1))",
        r"(?:EACH|PAIRS)\(": "json_each(",
        r"RECORDS\(([^)]*)\)": _one_record,
        r"(?:SELECTED|SET_OF)\(": "(",
        # SQLite seeks on a rowid in a row value only if the bound has a collation and no affinity.
        # Otherwise it reads every row of that place, and one publish gives all its rows one place.
        r"POSITION_OF\((\w+)\)": r"(\1.place, +\1.seq COLLATE BINARY)",
        r"HAS_KEY\(([\w.]+)\)": r"\1 <> ''",
        r"POSITION_IN": "instr",
        r"(?:NOW|THIS_MOMENT)\(\)": ":now",
    },
)

_FIELDS = Draft.__struct_fields__
_PARAMETER = re.compile(r":(\w+)")
ROWS_PER_INSERT = 250
# Row ids fall into 2,048 ranges. The last page of each must fit the cache, or a publish to very
# many scopes would read and write a page for each row.
RANGE_BITS = 51


class SQLiteTransaction:
    def __init__(self, cursor: Any, now: float) -> None:
        self._cursor = cursor
        self.now = now

    def run(self, name: str, /, **parameters: Any) -> list[Record]:
        parameters["now"] = self.now
        self._cursor.execute(*sql.bind(STATEMENTS, name, parameters))
        rows: list[Record] = self._cursor.fetchall()
        return rows

    def send(self, name: str, /, **parameters: Any) -> Pending:
        rows = self.run(name, **parameters)
        return lambda: rows

    def send_many(self, name: str, records: Sequence[Struct]) -> None:
        if records:
            self._cursor.executemany(STATEMENTS[name], list(map(astuple, records)))

    def run_each(
        self, name: str, starts: Mapping[str, Position], total: int, **where: Any
    ) -> dict[str, list[Record]]:
        execute, statement, found = self._cursor.execute, STATEMENTS[name], {}
        for scope, (place, seq) in starts.items():
            where.update(scope=scope, place=place, seq=seq, now=self.now)
            rows = found[scope] = execute(statement, where).fetchall()
            if (total := total - len(rows)) <= 0:
                break
        return found

    @contextmanager
    def stream(self, name: str, /, **parameters: Any) -> Iterator[Fetch]:
        parameters["now"] = self.now
        with closing(self._cursor.connection.cursor()) as cursor:
            yield cursor.execute(*sql.bind(STATEMENTS, name, parameters)).fetchmany

    def insert(self, drafts: Sequence[Draft]) -> None:
        # Binding is most of the cost, so a field that all the drafts share is bound once.
        shared: dict[str, Any] = {"now": self.now, "place": self.now}
        varying = {}
        for field, values in zip(_FIELDS, zip(*map(astuple, drafts), strict=True), strict=True):
            if values.count(values[0]) < len(values):
                varying[field] = values
            elif values[0] is not None:
                shared[field] = values[0]
        if "" in varying.get("scope", ()):  # rows of no scope are numbered differently, so go apart
            self.insert([draft for draft in drafts if not draft.scope])
            self.insert([draft for draft in drafts if draft.scope])
            return
        if keyed := "key" in shared or "key" in varying:
            [(shared["place"],)] = self.run("next_place")
        if keyed or shared.get("scope") != "":
            varying["seq"] = self._seqs([draft.scope for draft in drafts])
        rows = list(zip(*varying.values(), strict=True)) or [()] * len(drafts)
        while rows:  # in few distinct sizes, so that few statements are prepared
            size = ROWS_PER_INSERT if len(rows) >= ROWS_PER_INSERT else 2 ** int(log2(len(rows)))
            statement, names = _insert_statement(tuple(shared), tuple(varying), size)
            bound = [*map(shared.get, names), *chain.from_iterable(rows[:size])]
            self._cursor.execute(statement, bound)
            del rows[:size]

    def _seqs(self, scopes: list[str]) -> tuple[int, ...]:
        """Row ids that keep each scope's rows together, and rise within it.

        In order of arrival, a batch of one tenant among many would rewrite a page for each row.
        Scopes that share a range are only a little less tidy. Rows of no scope follow all others.

        SQLite would reuse the ids of deleted rows. These skip those of keyed dead letters, which
        still say how a letter stands to the later messages of its key.
        """
        starts = {scope: crc32(scope.encode()) >> 21 << RANGE_BITS for scope in set(scopes)}
        width = 2**63 - 1 if "" in starts else 2**RANGE_BITS
        found = self.run("last_seqs", starts=list(set(starts.values())), width=width)
        counters = {start: count(last + 1) for start, last in found}
        return tuple([next(counters[starts[scope]]) for scope in scopes])

    def insert_stream(self, chunks: Iterable[Sequence[Draft]]) -> None:
        for drafts in chunks:
            self.insert(drafts)

    def lock(self, queue: str) -> None:
        """The write lock already covers every queue."""

    def migrate(self, store: str) -> None:
        """Bring the schema up to date. The caller holds the write lock."""
        for script in sql.pending_migrations("sqlite", self.version(), store):
            for statement in script.split(";\n"):  # executescript would commit
                self._cursor.execute(statement)

    def version(self) -> int:
        return int(self.run("version")[0][0]) if self.run("has_schema") else 0


@lru_cache(256)
def _insert_statement(
    shared: tuple[str, ...], varying: tuple[str, ...], size: int
) -> tuple[str, list[str]]:
    """The statement for `size` rows, and the shared fields to bind before them."""
    sources = dict.fromkeys(("seq", *_FIELDS), "NULL") | dict.fromkeys(shared, "?")
    sources.update({field: f"column{n}" for n, field in enumerate(varying, start=1)})
    names = [name for name in _PARAMETER.findall(STATEMENTS["insert"]) if name in shared]
    statement = _PARAMETER.sub(lambda name: sources[name[1]], STATEMENTS["insert"])
    row = f"({', '.join('?' * len(varying)) or 0})"
    return f"{statement} FROM (VALUES {', '.join([row] * size)})", names
