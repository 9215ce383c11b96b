"""A transaction whose statements share round trips."""

from collections.abc import Callable
from typing import Any

import psycopg

from thresher.stores.protocol import Pending, Record

Cursor = psycopg.Cursor[Any]


class Pipeline:
    """Sends statements without waiting, and waits for all of them when any one's rows are wanted.

    Each wait is a Sync. After a mere Flush the server would not count the session as idle, and so
    would never time out the transaction of a worker that has frozen.
    """

    def __init__(self, connection: psycopg.Connection[Any], sync: Callable[[], None]) -> None:
        self._connection = connection
        self._sync = sync
        self._sent: list[tuple[str, Cursor, list[Record]]] = []

    def send(self, text: str, parameters: dict[str, Any] | None) -> Pending:
        cursor = _idle_cursors(self._connection).pop(text, None) or self._connection.cursor(
            binary=True
        )
        cursor.execute(text, parameters)
        rows: list[Record] = []
        sent = self._sent
        sent.append((text, cursor, rows))

        def wait() -> list[Record]:
            if sent is self._sent:
                self._sync()
                self.collect()
            return rows

        return wait

    def collect(self) -> None:
        """Take the rows of all that was sent. They have arrived."""
        sent, self._sent, idle = self._sent, [], _idle_cursors(self._connection)
        for text, cursor, rows in sent:
            if cursor.pgresult and cursor.pgresult.nfields:
                rows += cursor.fetchall()
            idle[text] = cursor


def _idle_cursors(connection: psycopg.Connection[Any]) -> dict[str, Cursor]:
    """By statement. A cursor is dear to make, and remembers how to convert its types."""
    idle: dict[str, Cursor] = vars(connection).setdefault("thresher_cursors", {})
    return idle
