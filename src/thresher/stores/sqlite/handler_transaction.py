"""The write connection, while a handler has it."""

import sqlite3

from thresher.clock import Clock
from thresher.core.diagnosis import causes
from thresher.core.errors import ThresherError
from thresher.stores.sqlite.transaction import SQLiteTransaction

_DISK_FAULTS = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}
_CANNOT_COMMIT = (
    "A handler cannot commit, roll back or close the connection that it was given: its writes "
    "commit with the batch. Remove the call (`with connection:` and executescript commit too)."
)


class Connection(sqlite3.Connection):
    lent = False

    def close(self) -> None:
        if self.lent:
            raise ThresherError(_CANNOT_COMMIT)
        super().close()


class SQLiteHandlerTransaction:
    def __init__(self, connection: Connection, clock: Clock) -> None:
        self.connection = connection
        self._clock = clock
        self._settling = self._rolled_back = False
        connection.lent = True
        # If a conflict clause rolls back, the next write must not commit by itself. The authorizer
        # does not see a cached statement, but with this sqlite3 sends BEGIN first, which it denies.
        connection.isolation_level = "IMMEDIATE"
        connection.set_authorizer(self._authorize)

    def is_store_fault(self, error: BaseException) -> bool:
        codes = {getattr(cause, "sqlite_errorcode", 0) & 0xFF for cause in causes(error)}
        if sqlite3.SQLITE_AUTH in codes:
            error.add_note(_CANNOT_COMMIT)
        # Until the settlement, an error may be some other file's. If this one's disk has failed or
        # is full, SQLite has rolled the transaction back.
        if self._settling:
            return bool(codes & {*_DISK_FAULTS, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_BUSY})
        return self._rolled_back and bool(codes & _DISK_FAULTS)

    def begin_settling(self) -> SQLiteTransaction:
        if not self.connection.in_transaction:
            raise ThresherError("A statement of the handler rolled its transaction back.")
        self.end()
        self._settling = True
        return SQLiteTransaction(self.connection.cursor(), self._clock.now())

    def end(self) -> None:
        connection = self.connection
        connection.lent, self._rolled_back = False, not connection.in_transaction
        connection.set_authorizer(None)
        connection.row_factory, connection.text_factory = None, str

    def _authorize(self, action: int, *_: object) -> int:
        allowed = action != sqlite3.SQLITE_TRANSACTION and self.connection.in_transaction
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
