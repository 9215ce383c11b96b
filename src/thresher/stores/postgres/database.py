"""A pool of connections to PostgreSQL, direct or through PgBouncer in transaction mode."""

import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.sql import Literal
from psycopg_pool import ConnectionPool, PoolTimeout

from thresher.clock import Clock
from thresher.core.errors import ConfigError, StoreError
from thresher.core.signatures import Need
from thresher.stores.postgres import schema
from thresher.stores.postgres.loan import PostgresLoan, finish
from thresher.stores.postgres.transaction import PLANNER, USE_INDEXES, Execute, PostgresTransaction
from thresher.stores.protocol import Contended, Record

Connection = psycopg.Connection[Any]

POOL_SIZE = 8
# How many of those may wait for a queue's lock. If a frozen worker holds it, the heartbeat needs a
# connection to keep this worker's leases and to end that one's transaction.
LOCK_WAITERS = 5
CONNECT_TIMEOUT = 5.0
LOCK_TIMEOUT = 30.0
HURRY = 0.1
# A commit that notifies takes a cluster-wide lock, so a process does it at most this often.
# A worker polls faster than this just after it has been woken, and so misses nothing.
NOTIFY_INTERVAL = 0.02
SLOWEST_POLL = 0.2
VACUUM_EVERY = 100_000
# Durable must not depend on the server's defaults, nor the queue's lock on a newer snapshot.
_SETTINGS = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    "SELECT set_config('synchronous_commit', 'on', true) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
# For reports, which scan and sort.
_FREE_PLANNER = "; ".join(f"SET LOCAL {name} TO DEFAULT" for name in PLANNER)


class Postgres:
    one_writer = False

    def __init__(self, url: str, clock: Clock) -> None:
        self.clock = clock
        self.address = schema.parse_url(url)
        self.name = self.address.name
        self.identity: Record | None = None  # what a caller's connection is checked against
        self._channel = f"thresher {self.address.schema}"
        self._pool: ConnectionPool[Connection] | None = None
        self._opening = threading.Lock()
        self._lock_waiters = threading.Semaphore(LOCK_WAITERS)
        self._thread = threading.local()
        self._idle_loans: dict[tuple[Need, Any], list[PostgresLoan]] = {}
        self._cursors: dict[Connection, psycopg.Cursor[Any]] = {}
        self._direct = False
        self._durable_by_default = False
        self._notified_at = 0.0
        self._unvacuumed = 0

    @contextmanager
    def read(self) -> Iterator[PostgresTransaction]:
        with self._connection() as connection:
            connection.execute(
                f"BEGIN ISOLATION LEVEL READ COMMITTED; {_FREE_PLANNER}", prepare=False
            )
            yield self._on(connection)
            connection.commit()

    def look(self) -> AbstractContextManager[PostgresTransaction]:
        # Behind a pooler, settings last only for a transaction.
        return self._autocommit() if self._direct else self.write()

    @contextmanager
    def write(self, queue: str | None = None, hurry: bool = False) -> Iterator[PostgresTransaction]:
        with (
            nullcontext() if queue is None else self._turn_to_lock(),
            self._connection() as connection,
        ):
            tx = self._on(connection)
            patience = f"SET LOCAL lock_timeout = {(HURRY if hurry else LOCK_TIMEOUT) * 1000:.0f}"
            planner = "" if self._direct else USE_INDEXES
            # With no parameters, several statements can share one round trip.
            begin = f"BEGIN; {self._settings(0)}; {patience}; {planner}; {tx.opening(queue)}"
            cursor = connection.execute(begin, prepare=False)
            while cursor.nextset():
                pass
            tx.opened(cursor.fetchall())
            yield tx
            connection.commit()

    @contextmanager
    def publish(self, single_statement: bool, hurry: bool = False) -> Iterator[PostgresTransaction]:
        quick = single_statement and self._durable_by_default
        with self._autocommit() if quick else self.write(hurry=hurry) as tx:
            try:
                yield tx
            except (psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable) as error:
                if hurry or isinstance(error, psycopg.errors.DeadlockDetected):
                    raise Contended(str(self.explain(error))) from error
                raise
        if self._direct and time.monotonic() > self._notified_at + NOTIFY_INTERVAL:
            self._notified_at = time.monotonic()
            with suppress(StoreError), self._autocommit() as tx:  # the messages are stored anyway
                tx.run("notify", channel=self._channel)

    @contextmanager
    def lend(self, need: Need, timeout: float, loop: Any) -> Iterator[PostgresLoan]:
        # Apart from the pool, so that slow handlers cannot starve the heartbeat.
        idle = self._idle_loans.setdefault((need, loop), [])
        loan = self._take_idle(idle) or self._new_loan(need, loop)
        try:
            with loan.opened(self._settings(timeout)):
                yield loan
        finally:
            idle.append(loan)

    def end_loans(self, loop: Any) -> None:
        for need in Need:
            for loan in self._idle_loans.pop((need, loop), []):
                loan.close()

    def refuse_inside_loan(self) -> None:
        """A publish has its own connection, and waits for nothing."""

    def identify(self, worker: str, lease: float) -> None:
        self._thread.worker = (worker, lease)

    def watch(self, wake: Callable[[], None], stop: threading.Event) -> None:
        # Behind PgBouncer, LISTEN would subscribe some other client's session.
        while self._direct and not stop.is_set():
            with suppress(psycopg.Error), self._connect() as connection:
                connection.execute(f'LISTEN "{self._channel}"')
                wake()
                while not stop.is_set():
                    for _ in connection.notifies(timeout=0.5):
                        wake()
            stop.wait(1)

    def poll_interval(self, idle_for: float) -> float:
        # A publish in the caller's transaction does not notify, so polling never stops.
        return min(max(idle_for / 2, NOTIFY_INTERVAL / 2), SLOWEST_POLL)

    def tidy(self, settled: int) -> None:
        # Claims walk over deleted index entries, and autovacuum looks only once a minute.
        self._unvacuumed += settled
        if self._unvacuumed >= VACUUM_EVERY:
            self._unvacuumed = 0
            tables = ", ".join(f'"{self.address.schema}".{t}' for t in ("messages", "batches"))
            with self._connection() as connection:
                connection.execute(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {tables}", prepare=False)

    def script(self, version: int) -> str:
        create = f'CREATE SCHEMA IF NOT EXISTS "{self.address.schema}";\n' if version == 0 else ""
        return f"BEGIN;\n{create}{schema.script(self.address, version)}\nCOMMIT;"

    def grant(self, role: str) -> None:
        with self._connection() as connection:
            connection.execute(schema.grants(self.address, role), prepare=False)

    def grant_script(self, role: str) -> str:
        return schema.grants(self.address, role)

    def close(self) -> None:
        with self._opening:
            pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def transaction(self, execute: Execute) -> PostgresTransaction:
        return PostgresTransaction(execute, self.address.schema, self.clock)

    def explain(self, error: Exception) -> StoreError:
        cause = " ".join(str(error).split())
        if isinstance(error, PoolTimeout):
            cause = f"no connection within {CONNECT_TIMEOUT:g} s. Check that the server is up"
        elif isinstance(error, psycopg.errors.LockNotAvailable):
            cause = (
                f"another transaction has held a lock for {LOCK_TIMEOUT:g} s. If it is this "
                "program's own, pass its connection as publish(..., connection=)"
            )
        return StoreError(f"Cannot use the store {self.name}: {cause.rstrip('.')}.")

    @contextmanager
    def _autocommit(self) -> Iterator[PostgresTransaction]:
        with self._connection() as connection:
            yield self._on(connection)

    def _on(self, connection: Connection) -> PostgresTransaction:
        # A cursor is dear to make, and remembers how to convert its types.
        cursor = self._cursors.get(connection)
        if cursor is None:
            self._cursors = {c: kept for c, kept in self._cursors.copy().items() if not c.closed}
            cursor = self._cursors[connection] = connection.cursor(binary=True)
        execute = partial(_execute, cursor)
        return PostgresTransaction(execute, self.address.schema, self.clock, cursor.copy)

    def _settings(self, handler_timeout: float) -> str:
        """The last two end a worker's transaction if the worker freezes or is cut off."""
        worker, lease = getattr(self._thread, "worker", ("", 30))
        patience = max(lease, 10) + handler_timeout
        name = Literal(f"thresher {worker}".strip()).as_string()
        return (
            f"{_SETTINGS}; SET LOCAL application_name = {name}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {min(patience, 2e6) * 1000:.0f}"
        )

    @contextmanager
    def _turn_to_lock(self) -> Iterator[None]:
        if not self._lock_waiters.acquire(timeout=CONNECT_TIMEOUT):
            raise self.explain(PoolTimeout())
        try:
            yield
        finally:
            self._lock_waiters.release()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            pool = self._pool or self._open()
            connection = pool.getconn()
            while _has_hung_up(connection):
                connection.close()
                pool.putconn(connection)
                connection = pool.getconn()
            try:
                yield connection
            except BaseException:
                with suppress(psycopg.Error):
                    connection.rollback()
                raise
            finally:
                pool.putconn(connection)
        except psycopg.Error as error:
            raise self.explain(error) from error

    def _open(self) -> ConnectionPool[Connection]:
        if not self._opening.acquire(timeout=CONNECT_TIMEOUT):
            raise PoolTimeout
        try:
            self._pool = self._pool or self._new_pool()
            return self._pool
        finally:
            self._opening.release()

    def _new_pool(self) -> ConnectionPool[Connection]:
        with self._connect() as connection:  # a pool would hide why it cannot connect
            [(pid, synchronous, encoding)] = connection.execute(
                "SELECT pg_backend_pid(), current_setting('synchronous_commit'), "
                "current_setting('server_encoding')"
            )
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise ConfigError(f"{self.name} is a {encoding} database. Use a UTF8 one.")
            schema.migrate(connection, self.address)
            [self.identity] = self.transaction(partial(_execute, connection.cursor())).run(
                "identity"
            )
            self._direct = pid == connection.info.backend_pid  # a pooler makes up its own
            self._durable_by_default = synchronous != "off"
        return ConnectionPool(
            kwargs={**self.address.options, "autocommit": True, "prepare_threshold": None},
            configure=self._configure,
            min_size=1,
            max_size=POOL_SIZE,
            timeout=CONNECT_TIMEOUT,
            reconnect_timeout=2,  # then the next caller starts over, with no long backoff
            max_idle=60,
            name="thresher",
            open=True,
        )

    def _configure(self, connection: Connection) -> None:
        if self._direct:  # PgBouncer before 1.22 has no prepared statements
            connection.prepare_threshold = 2
            connection.execute("; ".join(f"SET {n} = {v}" for n, v in PLANNER.items()))

    def _connect(self) -> Connection:
        return psycopg.connect(**self.address.options, autocommit=True, prepare_threshold=None)

    def _take_idle(self, idle: list[PostgresLoan]) -> PostgresLoan | None:
        with suppress(IndexError):
            while _has_hung_up((loan := idle.pop()).connection):
                loan.close()
            return loan
        return None

    def _new_loan(self, need: Need, loop: Any) -> PostgresLoan:
        driver = psycopg.Connection if need is Need.PSYCOPG else psycopg.AsyncConnection
        threshold = 5 if self._direct else None
        try:
            opening = driver.connect(**self.address.options, prepare_threshold=threshold)
            return PostgresLoan(finish(opening, loop), loop, self.transaction)
        except psycopg.Error as error:
            raise self.explain(error) from error


def _execute(cursor: psycopg.Cursor[Any], text: str, parameters: dict[str, Any]) -> list[Record]:
    cursor.execute(text, parameters)
    return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []


def _has_hung_up(connection: psycopg.BaseConnection[Any]) -> bool:
    """An idle connection has something to read only if its server has ended it."""
    if connection.closed:
        return True
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    return bool(poll.poll(0))
