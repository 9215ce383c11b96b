"""Statements on a SQLite connection, be it Thresher's or the caller's."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

from thresher.core.messages import Draft
from thresher.stores import sql
from thresher.stores.protocol import Fetch, Record

STATEMENTS = sql.load_statements(
    "sqlite",
    {
        r"(?:INTS|TEXTS)\((:\w+)\)": r"(SELECT value FROM json_each(\1))",
        r"EACH\((:\w+)\)": r"json_each(\1)",
        r"SELECTED\(": "(",
        r"NOW\(\)": ":now",
    },
)

# The columns that a draft's field fills. ?1 is the time, and ?2 the place in the queue.
_COLUMNS = {
    "delay": {"state": "iif({0} IS NULL, 'ready', 'scheduled')", "wake_at": "?1 + {0}",
              "place": "?2 + coalesce({0}, 0)"},
    "expires_in": {"expires_at": "?1 + {0}"},
    "sent_at": {"sent_at": "coalesce({0}, ?1)"},
}  # fmt: skip
_REQUIRED = ("queue", "scope", "id", "kind", "body")
_OPTIONAL = tuple(name for name in Draft.__struct_fields__ if name not in _REQUIRED)
_optional_fields = attrgetter(*_OPTIONAL)


class SQLiteTransaction:
    def __init__(self, cursor: Any, now: float) -> None:
        self._cursor = cursor
        self.now = now

    def run(self, name: str, /, **parameters: Any) -> list[Record]:
        parameters["now"] = self.now
        self._cursor.execute(*sql.bind(STATEMENTS, name, parameters))
        rows: list[Record] = self._cursor.fetchall()
        return rows

    @contextmanager
    def stream(self, name: str, /, **parameters: Any) -> Iterator[Fetch]:
        with closing(self._cursor.connection.cursor()) as cursor:
            yield cursor.execute(*sql.bind(STATEMENTS, name, parameters)).fetchmany

    def insert(self, drafts: Sequence[Draft]) -> None:
        # Binding None is slow in sqlite3, so fields that no draft uses are left out.
        columns = zip(_OPTIONAL, zip(*map(_optional_fields, drafts), strict=True), strict=True)
        used = tuple(name for name, values in columns if values.count(None) < len(drafts))
        place = self.run("next_place")[0][0] if "key" in used else self.now
        statement, fields = _insert_statement(used)
        times = (self.now, place)
        self._cursor.executemany(statement, [times + values for values in map(fields, drafts)])

    def lock(self, queue: str) -> None:
        """The write lock already covers every queue."""

    def migrate(self, store: str) -> None:
        """Bring the schema up to date. The caller holds the write lock."""
        for script in sql.pending_migrations("sqlite", self.version(), store):
            for statement in script.split(";\n"):  # executescript would commit
                self._cursor.execute(statement)

    def version(self) -> int:
        return int(self.run("version")[0][0]) if self.run("has_schema") else 0


@cache
def _insert_statement(optional: tuple[str, ...]) -> tuple[str, Any]:
    values = {"sent_at": "?1", "place": "?2"}
    for number, field in enumerate(_REQUIRED + optional, start=3):
        for column, value in _COLUMNS.get(field, {field: "{0}"}).items():
            values[column] = value.format(f"?{number}")
    names, marks = ", ".join(values), ", ".join(values.values())
    statement = f"INSERT INTO thresher_messages ({names}) VALUES ({marks})"
    return statement, attrgetter(*_REQUIRED, *optional)
