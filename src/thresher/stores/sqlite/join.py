"""Publishing in the caller's own SQLite transaction."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from thresher.core.errors import ConfigError
from thresher.stores.sqlite.database import SQLite
from thresher.stores.sqlite.transaction import SQLiteTransaction


@contextmanager
def join(database: SQLite, connection: Any) -> Iterator[SQLiteTransaction]:
    """The store's own connections stay out of it: they would wait for the caller's lock."""
    with _plain_cursor(connection) as cursor:
        tx = SQLiteTransaction(cursor, 0)
        [path] = [path for _, name, path in tx.run("files") if name == "main"]
        if not database.is_at(connection, path):
            raise ConfigError(
                f"This connection is to {path or 'a database in memory'}, but the store is "
                f"{database.name}. To publish in a transaction, keep both in one file."
            )
        # Write before any read: SQLite does not wait to upgrade a reading transaction. This also
        # makes the driver begin one, so that releasing the savepoint does not commit.
        try:
            tx.run("take_write_lock")
        except sqlite3.OperationalError as error:
            if "no such table" not in str(error):
                raise
            with _savepoint(cursor):
                tx.migrate(database.name)
            tx.run("take_write_lock")
        with _savepoint(cursor):
            tx.run("take_write_lock")
            tx.migrate(database.name)
            tx.now = database.clock.now()
            yield tx


@contextmanager
def _plain_cursor(connection: Any) -> Iterator[Any]:
    """A cursor that gives tuples of str, however the caller has set up the connection."""
    if not isinstance(connection, sqlite3.Connection):
        yield connection.cursor()
        return
    text_factory, connection.text_factory = connection.text_factory, str
    cursor = sqlite3.Cursor(connection)
    try:
        yield cursor
    finally:
        connection.text_factory = text_factory


@contextmanager
def _savepoint(cursor: Any) -> Iterator[None]:
    cursor.execute("SAVEPOINT thresher")
    try:
        yield
    except BaseException:
        with suppress(sqlite3.Error):  # some errors have rolled everything back already
            cursor.execute("ROLLBACK TO thresher")
            cursor.execute("RELEASE thresher")
        raise
    cursor.execute("RELEASE thresher")
