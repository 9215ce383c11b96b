"""Keeping a SQLite file safe among several processes.

Up to 3.51.2, SQLite can corrupt a WAL file when one connection checkpoints just as another starts
the log anew ("WAL-reset bug", sqlite.org/wal.html). Thresher's writers therefore take turns on a
lock file, which covers the checkpoint that follows a commit. An application's own connections do
not take that lock, so a file with other tables in it needs more:

- It keeps its journal mode. Thresher turns on WAL only in a file that is all its own.
- If it is in WAL mode, Thresher checkpoints only with TRUNCATE, which starts the log anew while
  it still holds the checkpoint lock, and so leaves no later write to do it.
"""

import fcntl
import os
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from thresher.stores.sqlite.handler_transaction import Connection
from thresher.stores.sqlite.transaction import STATEMENTS

LOCK_TIMEOUT = 30.0
WAL_PAGES = 4_000
WAL_BYTES = WAL_PAGES * 4096


_Identity = tuple[int, int] | None


def identity(path: Path) -> _Identity:
    """Which file has this name. While it is open, no other can get its number."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


def connect(path: Path | None) -> Connection:
    connection = sqlite3.connect(
        path or ":memory:",
        timeout=LOCK_TIMEOUT,
        factory=Connection,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )
    # For a handler's own tables. It could not turn this on itself, inside a transaction.
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def checkpoint(writer: Connection) -> None:
    writer.execute("PRAGMA busy_timeout = 20")  # a long reader must not stall the queue
    try:
        writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        writer.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT * 1000:.0f}")


class File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._opened: dict[Path, _Identity] = {}
        self._wal, self._shm = Path(f"{path}-wal"), Path(f"{path}-shm")
        self._wal_in_use: int | None = None
        self._lock_path = Path(f"{path}-lock")
        # Not the database itself: closing any other descriptor of it would drop SQLite's locks.
        self._lock = os.open(self._lock_path, os.O_RDONLY | os.O_CREAT, 0o666)
        self._schema_version = None
        self._shared = False

    def lock(self) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT
        pause = 0.0001
        while True:  # flock has no timeout of its own
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                time.sleep(pause)
                pause = min(2 * pause, 0.002)

    def unlock(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def prepare(self, writer: Connection) -> None:
        """Set up a new write connection."""
        if not writer.execute(STATEMENTS["is_shared"]).fetchall():
            writer.execute("PRAGMA journal_mode = WAL")
        in_wal = writer.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        # With a rollback journal, only EXTRA syncs the deletion that makes a commit final.
        writer.execute(f"PRAGMA synchronous = {'FULL' if in_wal else 'EXTRA'}")
        writer.execute("PRAGMA fullfsync = ON")
        writer.execute("PRAGMA secure_delete = FAST")
        writer.execute("PRAGMA cache_size = -32000")
        writer.execute(f"PRAGMA journal_size_limit = {4 * WAL_BYTES}")

    def note_files(self) -> None:
        """Call it under the lock, once a connection has the database open."""
        self._opened = {path: identity(path) for path in (self._path, self._wal, self._shm)}
        if self._opened[self._wal] and self._wal_in_use is None:
            self._wal_in_use = os.open(self._wal, os.O_RDONLY)  # SQLite keeps no lock on this one
            fcntl.flock(self._wal_in_use, fcntl.LOCK_SH)
            with suppress(PermissionError):  # then a process of its owner has written the same
                self._lock_path.write_text(f"{self._opened[self._wal]} {self._opened[self._path]}")

    def is_replaced(self) -> bool:
        """Whether the database has been deleted, or another has been moved over it."""
        return bool(self._opened) and identity(self._path) != self._opened[self._path]

    def remove_foreign_log(self) -> None:
        """SQLite would apply a replaced database's log to the new one, and so corrupt it.

        The lock file says whose log it is. That holds only while some process has the log open, for
        afterwards a restored copy may get the same file number.
        """
        log, noted = identity(self._wal), self._lock_path.read_text()
        if not noted.startswith(f"{log} ") or noted == f"{log} {identity(self._path)}":
            return
        with self._wal.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._remove_log()

    def remove_own_log(self) -> None:
        if (opened := self._opened[self._wal]) and identity(self._wal) == opened:
            self._remove_log()

    def _remove_log(self) -> None:
        self._wal.unlink(missing_ok=True)
        self._shm.unlink(missing_ok=True)

    def before_write(self, writer: Connection) -> None:
        [(version,)] = writer.execute("PRAGMA schema_version")
        if version != self._schema_version:  # the application may add its tables at any time
            self._schema_version = version
            self._shared = bool(writer.execute(STATEMENTS["is_shared"]).fetchall())
            writer.execute(f"PRAGMA wal_autocheckpoint = {0 if self._shared else WAL_PAGES}")

    def after_commit(self, writer: Connection) -> None:
        if self._shared and self._wal.exists() and self._wal.stat().st_size > WAL_BYTES:
            checkpoint(writer)

    def close(self) -> None:
        os.close(self._lock)
        if self._wal_in_use is not None:
            os.close(self._wal_in_use)
