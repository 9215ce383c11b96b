"""Whether a connection holds a lock that would keep the store from writing.

Python's sqlite3 does not offer `sqlite3_txn_state`. So this begins an operation that SQLite refuses
in just that state, and that otherwise changes nothing and keeps no lock.
"""

import sqlite3
from contextlib import closing, suppress


def blocks_writers(connection: sqlite3.Connection) -> bool:
    if connection.execute("PRAGMA main.journal_mode").fetchone() == ("wal",):
        return connection.in_transaction and _is_writing(connection)
    try:  # with a rollback journal even a reader blocks a commit, and a checkpoint does nothing
        connection.execute("PRAGMA main.wal_checkpoint").fetchall()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_LOCKED:
            raise
        return True
    return False


def _is_writing(connection: sqlite3.Connection) -> bool:
    """A backup's first step is "busy" if its source is writing."""
    statuses = []

    def stop(status: int, *_: int) -> None:
        statuses.append(status)
        raise InterruptedError

    with closing(sqlite3.connect(":memory:")) as scratch, suppress(InterruptedError):
        connection.backup(scratch, pages=1, progress=stop)
    return statuses == [sqlite3.SQLITE_BUSY]
