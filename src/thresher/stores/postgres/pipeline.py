"""Transactions whose statements share round trips."""

from collections.abc import Callable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from thresher.clock import Clock
from thresher.core.messages import Position
from thresher.stores.postgres.transaction import READ_CLOCK, PostgresTransaction, lock_number
from thresher.stores.protocol import Contended, Pending, Record

AnyConnection = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]


class Pipeline:
    """Sends statements without waiting, and waits for all of them when any one's rows are wanted.

    Each wait is a Sync. After a mere Flush the server would not count the session as idle, and so
    would never time out the transaction of a worker that has frozen.

    For an async connection, `finish` gives the result of an awaitable.
    """

    def __init__(
        self,
        connection: AnyConnection,
        sync: Callable[[], Any],
        finish: Callable[[Any], Any] = lambda result: result,
    ) -> None:
        self._connection, self._sync, self._finish = connection, sync, finish
        self._sent: list[tuple[str, Any, list[Record]]] = []

    def send(self, text: str, parameters: dict[str, Any] | None) -> Pending:
        cursor = idle_cursors(self._connection).pop(text, None) or new_cursor(self._connection)
        self._finish(cursor.execute(text, parameters, binary=True))
        rows: list[Record] = []
        sent = self._sent
        sent.append((text, cursor, rows))

        def wait() -> list[Record]:
            if sent is self._sent:
                self._finish(self._sync())
                self.collect()
            return rows

        return wait

    def collect(self) -> None:
        """Take the rows of all that was sent. They have arrived."""
        sent, self._sent, idle = self._sent, [], idle_cursors(self._connection)
        for text, cursor, rows in sent:
            if cursor.pgresult and cursor.pgresult.nfields:
                rows += self._finish(cursor.fetchall())
            idle[text] = cursor


class PipelinedTransaction(PostgresTransaction):
    def __init__(self, pipeline: Pipeline, schema: str, clock: Clock) -> None:
        super().__init__(lambda text, parameters: pipeline.send(text, parameters)(), schema, clock)
        self._pipeline = pipeline

    def _send(self, text: str, parameters: dict[str, Any]) -> Pending:
        return self._pipeline.send(text, parameters)


class ExchangeTransaction(PipelinedTransaction):
    """It begins by asking for the queue's lock, and hears the answer when `now` is read."""

    def __init__(
        self, pipeline: Pipeline, schema: str, clock: Clock, queue: str, waits: bool
    ) -> None:
        super().__init__(pipeline, schema, clock)
        lock = "pg_advisory_xact_lock" if waits else "pg_try_advisory_xact_lock"
        self._locked = pipeline.send(f"SELECT {lock}({lock_number(schema, queue)})", None)
        self._opening, self._now = pipeline.send(READ_CLOCK, None), None

    @property
    def now(self) -> float:
        if self._now is None:
            if self._locked() == [(False,)]:
                raise Contended("Another worker has the queue's lock.")
            self.opened(self._opening())
        return super().now

    def lock(self, queue: str) -> None:
        self._opening, self._now = self._pipeline.send(self.opening(queue), None), None

    def run_each(
        self, name: str, starts: Mapping[str, Position], total: int, **where: Any
    ) -> dict[str, list[Record]]:
        scopes = list(starts)
        lines = [{"scope": s, "place": place, "seq": seq} for s, (place, seq) in starts.items()]
        if len(lines) < 2:
            return {scope: self.run(name, **lines[0], **where) for scope in scopes}
        most = total + where["limit"]
        records = self.run(f"each_{name}", starts=lines, total=most, **where)
        whole = scopes[: scopes.index(records[-1][-1])] if len(records) == most else scopes
        rows = {s: [r[:-1] for r in run] for s, run in groupby(records, itemgetter(-1))}
        return {scope: rows.get(scope, []) for scope in whole}


def new_cursor(connection: AnyConnection) -> Any:
    """A plain one, however a caller or a handler has set the connection up."""
    if isinstance(connection, psycopg.Connection):
        return psycopg.Cursor(connection, row_factory=tuple_row)
    return psycopg.AsyncCursor(connection, row_factory=tuple_row)


def idle_cursors(connection: AnyConnection) -> dict[str, Any]:
    """By statement. A cursor is dear to make, and remembers how to convert its types."""
    idle: dict[str, Any] = vars(connection).setdefault("thresher_cursors", {})
    return idle
