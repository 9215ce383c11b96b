"""One write connection and one read connection to a SQLite file, shared by all threads."""

import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from weakref import WeakSet

from thresher.clock import Clock
from thresher.core.errors import ConfigError, StoreError
from thresher.core.signatures import Need
from thresher.stores import sql
from thresher.stores.sqlite.file import LOCK_TIMEOUT, File, checkpoint, connect
from thresher.stores.sqlite.handler_transaction import Connection, SQLiteHandlerTransaction
from thresher.stores.sqlite.transaction import SQLiteTransaction

log = logging.getLogger("thresher")

WATCH_INTERVAL = 0.03
# After a request, the interval starts at the first of these and grows to the second.
WATCH_AFTER_REQUEST = (0.001, 0.01)
EXPECT_REQUESTS_FOR = 600.0
# Shrinking a file copies what is in use, while writers wait. So a worker waits until little is.
MOST_TO_COPY = 128 * 2**20  # above the history of a million messages
LEAST_TO_FREE = 32 * 2**20

_FIXES = {
    sqlite3.SQLITE_BUSY: "Another connection keeps a transaction open. If it is this program's "
    "own, pass it as publish(..., connection=).",
    sqlite3.SQLITE_CANTOPEN: "Check that the path is a file in a folder that this user can write.",
    sqlite3.SQLITE_READONLY: "Give this user write access to the file and to its folder.",
    sqlite3.SQLITE_FULL: "Free some disk space.",
    sqlite3.SQLITE_NOTADB: "It is corrupt or not SQLite, and was left as it is. Check the path.",
    sqlite3.SQLITE_CORRUPT: "It is corrupt. Restore a backup, or try sqlite3's .recover command.",
}

_borrowed: ContextVar[SQLiteHandlerTransaction | None] = ContextVar("borrowed", default=None)


class SQLite:
    one_writer = True

    def __init__(self, path: Path | None, clock: Clock) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigError(f"SQLite {sqlite3.sqlite_version} is too old. Use 3.35 or later.")
        self.clock = clock
        self.path = path and path.resolve()  # every name of the file must lead to one lock file
        self.name = f"sqlite:///{self.path}" if path else "memory://"
        self._file: File | None = None
        self._writer: Connection | None = None
        self._reader: Connection | None = None
        self._read_file: File | None = None  # what `_file` was when the reader was opened
        self._writing = threading.RLock()
        self._reading = threading.RLock() if path else self._writing
        self._on_commit: list[Callable[[], None]] = []
        self._requested_at = -math.inf
        if path:
            _open_files.add(self)

    @property
    def writer(self) -> Connection:
        """The connection that handlers are given. Any write opens it."""
        assert self._writer
        return self._writer

    @contextmanager
    def read(self) -> Iterator[SQLiteTransaction]:
        try:
            with self._reading:
                yield SQLiteTransaction(self._open_reader().cursor(), self.clock.now())
        except (sqlite3.Error, OSError) as error:
            raise self.explain(error) from error

    def read_indexed(self) -> AbstractContextManager[SQLiteTransaction]:
        return self.read()

    @contextmanager
    def write(self, queue: str | None = None) -> Iterator[SQLiteTransaction]:
        try:
            writer = self._begin()
            try:
                yield SQLiteTransaction(writer.cursor(), self.clock.now())
                self._commit(writer)
            finally:
                self._end(writer)
        except (sqlite3.Error, OSError) as error:
            raise self.explain(error) from error

    def exchange(self, queue: str, waits: bool = True) -> AbstractContextManager[SQLiteTransaction]:
        return self.write()

    def publish(
        self, single_statement: bool, nowait: bool = False
    ) -> AbstractContextManager[SQLiteTransaction]:
        return self.write()

    @contextmanager
    def handler_transaction(
        self, need: Need, timeout: float, loop: Any
    ) -> Iterator[SQLiteHandlerTransaction]:
        try:
            writer = self._begin()
        except (sqlite3.Error, OSError) as error:
            raise self.explain(error) from error
        handler_tx = SQLiteHandlerTransaction(writer, self.clock)
        token = _borrowed.set(handler_tx)
        try:
            yield handler_tx
            self._commit(writer)
        finally:
            _borrowed.reset(token)
            handler_tx.end()
            self._end(writer)
            writer.isolation_level = None

    def close_handler_connections(self, loop: Any) -> None:
        """The lent connection is the store's own."""

    def refuse_inside_handler_transaction(self) -> None:
        handler_tx = _borrowed.get()
        if handler_tx and handler_tx.connection is self._writer and handler_tx.connection.lent:
            raise ConfigError(
                "This handler holds SQLite's write lock, so app.publish would wait for ever. "
                "Ask for an Outcome and use Outcome.publish."
            )

    def tag_connection(self, worker: str, lease: float) -> None:
        """SQLite's lock ends with its process."""

    def end_expired_transactions(self) -> None:
        """A process that holds SQLite's lock can only be killed, and that is for its supervisor."""

    def watch(self, wake: Callable[[], None], stop: threading.Event) -> None:
        self._on_commit.append(wake)
        seen = None
        try:
            while not stop.wait(0 if self.path else None):
                time.sleep(self._watch_interval())  # half the cost of a timed wait
                with suppress(sqlite3.Error, OSError, StoreError), self._reading:
                    version = self._open_reader().execute("PRAGMA data_version").fetchone()
                    if version != seen:
                        seen = version
                        wake()
        finally:
            self._on_commit.remove(wake)

    def expect_requests(self) -> None:
        self._requested_at = time.monotonic()

    def poll_interval(self, idle_for: float) -> float:
        return 2.0

    def tidy(self, settled: int) -> None:
        self.shrink(MOST_TO_COPY)

    def shrink(self, most_used: float = math.inf) -> None:
        """Give back the space of a file that is nearly empty, and all Thresher's own."""
        bounds = {"most_used": most_used, "least_free": LEAST_TO_FREE}
        with self.read() as tx:
            if not tx.run("is_worth_shrinking", **bounds):
                return
        with self.write() as tx:
            if tx.run("is_worth_shrinking", **bounds):  # unless another worker was first
                self.writer.commit()  # VACUUM takes no transaction. The lock file stays ours.
                self.writer.execute("VACUUM")
                checkpoint(self.writer)

    def script(self, version: int) -> str:
        return "\n".join(
            ["BEGIN;", *sql.pending_migrations("sqlite", version, self.name), "COMMIT;"]
        )

    def close(self) -> None:
        with self._reading, self._writing:
            for opened in (self._reader, self._writer, self._file):
                if opened:
                    opened.close()
            self._reader = self._writer = self._file = None

    def is_at(self, connection: object, path: str) -> bool:
        """Whether a connection to this path is one to the store."""
        return connection is self._writer or (bool(path) and Path(path).resolve() == self.path)

    def explain(self, error: Exception) -> StoreError:
        if isinstance(error, TimeoutError):
            cause = f"another worker has held its write lock for {LOCK_TIMEOUT:g} s"
            fix = "Look for a frozen process, or a slow handler that takes a connection."
        elif isinstance(error, OSError):
            cause, fix = error.strerror or str(error), _FIXES[sqlite3.SQLITE_CANTOPEN]
        else:
            cause, fix = str(error), _FIXES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "")
        return StoreError(f"Cannot use the store {self.name}: {cause}. {fix}".strip())

    def _watch_interval(self) -> float:
        since, (least, most) = time.monotonic() - self._requested_at, WATCH_AFTER_REQUEST
        return min(max(since / 10, least), most) if since < EXPECT_REQUESTS_FOR else WATCH_INTERVAL

    def _begin(self) -> Connection:
        self.refuse_inside_handler_transaction()
        if not self._writing.acquire(timeout=LOCK_TIMEOUT):
            raise TimeoutError
        try:
            if self.path:
                self._lock_file(self.path)
            writer = self._writer = self._writer or self._open_writer()
            writer.execute("BEGIN IMMEDIATE")
            if self._file:
                self._file.before_write(writer)
        except BaseException:
            self._end(self._writer)
            raise
        return writer

    def _lock_file(self, path: Path) -> None:
        """Take our turn to write, to the file that has this name now."""
        self._file = self._file or File(path)
        self._file.lock()
        if self._file.is_replaced():
            log.warning("%s was deleted or replaced. Opening what is there now.", self.name)
            with suppress(sqlite3.Error):  # if it was only moved away, it keeps what was committed
                self.writer.execute("PRAGMA wal_checkpoint(FULL)")
            self._file.remove_own_log()
            self.writer.close()
            self._file.close()  # the lock file may be a new one too
            self._writer = self._file = None
            self._lock_file(path)
        elif self._writer is None:
            self._file.remove_foreign_log()

    def _commit(self, writer: Connection) -> None:
        writer.commit()
        if self._file:
            with suppress(sqlite3.Error, OSError):  # the commit stands, checkpoint or not
                self._file.after_commit(writer)
        else:
            for wake in self._on_commit:
                wake()

    def _end(self, writer: Connection | None) -> None:
        try:
            if writer and writer.in_transaction:
                writer.rollback()
        finally:
            if self._file:
                self._file.unlock()
            self._writing.release()

    def _open_writer(self) -> Connection:
        writer = connect(self.path)
        try:
            tx = SQLiteTransaction(writer.cursor(), 0)
            pending = sql.pending_migrations("sqlite", tx.version(), self.name)
            if self._file:
                self._file.prepare(writer)
            if pending:
                writer.execute("BEGIN IMMEDIATE")
                tx.migrate(self.name)
                writer.commit()
        except BaseException:
            writer.close()
            raise
        if self._file:
            tx.version()  # a read makes SQLite open the log
            self._file.note_files()
        return writer

    def _open_reader(self) -> Connection:
        file = self._file
        if self._writer is None or (file and file.is_replaced()):
            self._end(self._begin())  # opens it, and creates the schema
        if self._reader and self._read_file is self._file:
            return self._reader
        if not self.path:
            return self.writer
        if self._reader:
            self._reader.close()
        self._reader, self._read_file = connect(self.path), self._file
        return self._reader


# SQLite keeps a process's locks in memory, so a child would believe that it holds its parent's,
# even through connections of its own. No connection may therefore be open during a fork.
_open_files: WeakSet[SQLite] = WeakSet()
_forks = threading.local()


def _before_fork() -> None:
    locks = _forks.locks = ExitStack()
    for database in sorted(_open_files, key=id):
        locks.enter_context(database._reading)
        locks.enter_context(database._writing)
        if not (database._writer and database._writer.in_transaction):  # a handler's own fork
            database.close()


def _after_fork() -> None:
    _forks.locks.close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
