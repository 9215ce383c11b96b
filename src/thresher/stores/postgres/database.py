"""A pool of connections to PostgreSQL, direct or through PgBouncer in transaction mode."""

import math
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from thresher.clock import Clock
from thresher.core.diagnosis import causes
from thresher.core.errors import ConfigError, StoreError
from thresher.core.signatures import Need
from thresher.stores.postgres import schema
from thresher.stores.postgres.connection import AsyncConnection, Connection, Silent
from thresher.stores.postgres.handler_transaction import PostgresHandlerTransaction, finish
from thresher.stores.postgres.pipeline import (
    ExchangeTransaction,
    Pipeline,
    PipelinedTransaction,
    idle_cursors,
)
from thresher.stores.postgres.transaction import (
    PLANNER,
    Execute,
    PostgresTransaction,
    set_locally,
)
from thresher.stores.protocol import Contended, Record

POOL_SIZE = 16  # connections are opened as they are needed
CONNECT_TIMEOUT = 5.0
LOCK_TIMEOUT = 30.0
NOWAIT_TIMEOUT = 0.1
# A commit that notifies takes a cluster-wide lock, so a process does it at most this often.
# A worker polls faster than this just after it has been woken, and so misses nothing.
NOTIFY_INTERVAL = 0.02
SLOWEST_POLL = 0.2
POLL_AFTER_REQUEST = 0.001
VACUUM_EVERY = 100_000
# The queue's lock needs a newer snapshot for each statement, whatever the server's default.
_ISOLATION = "ISOLATION LEVEL READ COMMITTED"
_WRONG_SERVER = (Silent, psycopg.errors.ReadOnlySqlTransaction)
# For reports, which scan and sort.
_FREE_PLANNER = "; ".join(f"SET LOCAL {name} TO DEFAULT" for name in PLANNER)


class Postgres:
    one_writer = False

    def __init__(self, url: str, clock: Clock, login: Callable[[], dict[str, Any]]) -> None:
        self.clock = clock
        self.address = schema.parse_url(url)
        self.name = self.address.name
        self.identity: Record | None = None  # what a caller's connection is checked against
        self._options = {**self.address.options, "login": login}
        self._channel = f"thresher {self.address.schema}"
        self._pool: ConnectionPool[Connection] | None = None
        self._opening = threading.Lock()
        self._patience = CONNECT_TIMEOUT + self.address.detour
        self._refusal = ""  # why the pool's last attempt to connect failed
        self._thread = threading.local()
        self._handler_connections: dict[tuple[Need, Any], list[PostgresHandlerTransaction]] = {}
        self._distrust_before = 0.0  # connections that were opened earlier are not used again
        self._direct = False
        self._durable_by_default = False
        self._notified_at = 0.0
        self._requested_at = -math.inf
        self._unvacuumed = 0

    @contextmanager
    def read(self) -> Iterator[PostgresTransaction]:
        with self._connection() as connection:
            connection.execute(f"BEGIN {_ISOLATION}; {_FREE_PLANNER}", prepare=False)
            yield self._on(connection)
            connection.commit()

    def read_indexed(self) -> AbstractContextManager[PostgresTransaction]:
        # Behind a pooler, settings last only for a transaction.
        return self._autocommit() if self._direct else self.write()

    @contextmanager
    def write(
        self, queue: str | None = None, nowait: bool = False
    ) -> Iterator[PostgresTransaction]:
        with self._connection() as connection:
            tx = self._on(connection)
            settings = self._own_settings(NOWAIT_TIMEOUT if nowait else LOCK_TIMEOUT)
            # With no parameters, several statements can share one round trip.
            begin = f"BEGIN {_ISOLATION}; {settings}; {tx.opening(queue)}"
            cursor = connection.execute(begin, prepare=False)
            while cursor.nextset():
                pass
            tx.opened(cursor.fetchall())
            yield tx
            connection.commit()

    @contextmanager
    def exchange(self, queue: str, waits: bool = True) -> Iterator[ExchangeTransaction]:
        with self._connection() as connection:
            try:
                with connection.pipeline() as mode:
                    pipeline = Pipeline(connection, mode.sync)
                    pipeline.send(f"BEGIN {_ISOLATION}", None)
                    pipeline.send(self._own_settings(LOCK_TIMEOUT), None)
                    yield ExchangeTransaction(
                        pipeline, self.address.schema, self.clock, queue, waits
                    )
                    pipeline.send("COMMIT", None)
                pipeline.collect()
            except (psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable) as error:
                raise Contended(str(self.explain(error))) from error

    @contextmanager
    def publish(
        self, single_statement: bool, nowait: bool = False
    ) -> Iterator[PostgresTransaction]:
        quick = single_statement and self._durable_by_default
        with self._autocommit() if quick else self.write(nowait=nowait) as tx:
            try:
                yield tx
            except (psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable) as error:
                if nowait or isinstance(error, psycopg.errors.DeadlockDetected):
                    raise Contended(str(self.explain(error))) from error
                raise
        if self._direct and time.monotonic() > self._notified_at + NOTIFY_INTERVAL:
            self._notified_at = time.monotonic()
            with suppress(StoreError), self._autocommit() as tx:  # the messages are stored anyway
                tx.run("notify", channel=self._channel)

    @contextmanager
    def handler_transaction(
        self, need: Need, timeout: float, loop: Any
    ) -> Iterator[PostgresHandlerTransaction]:
        # Apart from the pool, so that slow handlers cannot starve the heartbeat.
        idle = self._handler_connections.setdefault((need, loop), [])
        handler_tx = self._take_idle(idle) or self._connect_handler(need, loop)
        if isinstance(handler_tx.connection, AsyncConnection):
            handler_tx.connection.patience = timeout + LOCK_TIMEOUT
        try:
            with handler_tx.opened(f"SET TRANSACTION {_ISOLATION}; {self._settings(timeout)}"):
                yield handler_tx
        finally:
            idle.append(handler_tx)

    def close_handler_connections(self, loop: Any) -> None:
        for need in Need:
            for handler_tx in self._handler_connections.pop((need, loop), []):
                handler_tx.close()

    def refuse_inside_handler_transaction(self) -> None:
        """A publish has its own connection, and waits for nothing."""

    def tag_connection(self, worker: str, lease: float) -> None:
        self._thread.worker = (worker, lease)

    def end_expired_transactions(self) -> None:
        # Without the right, the server's own timeout for an idle transaction ends them.
        with self._autocommit() as tx, suppress(psycopg.errors.InsufficientPrivilege):
            if pids := [pid for (pid,) in tx.run("expired_transactions")]:
                tx.run("terminate", pids=pids)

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

    def expect_requests(self) -> None:
        self._requested_at = time.monotonic()

    def poll_interval(self, idle_for: float) -> float:
        # A publish in the caller's transaction does not notify, so polling never stops.
        after_request = max((time.monotonic() - self._requested_at) / 5, POLL_AFTER_REQUEST)
        return min(max(idle_for / 2, NOTIFY_INTERVAL / 2), after_request, SLOWEST_POLL)

    def tidy(self, settled: int) -> None:
        # Claims walk over deleted index entries, and autovacuum looks only once a minute.
        self._unvacuumed += settled
        if self._unvacuumed >= VACUUM_EVERY:
            self._unvacuumed = 0
            tables = ", ".join(f'"{self.address.schema}".{t}' for t in ("messages", "leases"))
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
        # Cleaning up after a silent connection may have raised something else.
        error = next((cause for cause in causes(error) if isinstance(cause, Silent)), error)
        cause = str(error)
        if isinstance(error, PoolTimeout):
            why = f"The last attempt ended with: {self._refusal}" if self._refusal else ""
            cause = f"no connection within {self._patience:g} s. Check that the server is up. {why}"
        elif isinstance(error, psycopg.errors.LockNotAvailable):
            cause = (
                f"another transaction has held a lock for {LOCK_TIMEOUT:g} s. If it is this "
                "program's own, pass its connection as publish(..., connection=)"
            )
        elif isinstance(error, psycopg.errors.UniqueViolation):
            cause += " If the store was copied without its sequences, run `thresher migrate`"
        cause = " ".join(cause.split()).rstrip(".")
        return StoreError(f"Cannot use the store {self.name}: {cause}.")

    @contextmanager
    def _autocommit(self) -> Iterator[PostgresTransaction]:
        with self._connection() as connection:
            yield self._on(connection)

    def _on(self, connection: Connection) -> PostgresTransaction:
        cursors = idle_cursors(connection)
        cursor = cursors[""] = cursors.get("") or connection.cursor(binary=True)
        execute = partial(_execute, cursor)
        return PostgresTransaction(execute, self.address.schema, self.clock, cursor.copy)

    def _settings(self, handler_timeout: float, **others: str) -> str:
        """A statement that makes the transaction durable, and ends it if its worker freezes."""
        worker, lease = getattr(self._thread, "worker", ("", 30))
        patience = min(max(lease, 10) + handler_timeout, 2e6)
        settings = set_locally(
            application_name=f"thresher {worker}".strip(),
            idle_in_transaction_session_timeout=f"{patience * 1000:.0f}",
            **others,
        )
        return (
            f"{settings}, CASE WHEN current_setting('synchronous_commit') = 'off' "
            "THEN set_config('synchronous_commit', 'on', true) END"
        )

    def _own_settings(self, lock_timeout: float) -> str:
        planner = {} if self._direct else PLANNER  # behind a pooler, no setting lasts
        return self._settings(0, lock_timeout=f"{lock_timeout * 1000:.0f}", **planner)

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            pool = self._pool or self._open()
            connection = pool.getconn()
            while _has_hung_up(connection) or connection.opened_at < self._distrust_before:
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
            # After a failover the other connections lead to the same silent or demoted server.
            if any(isinstance(cause, _WRONG_SERVER) for cause in causes(error)):
                self._distrust_before = time.monotonic()
            raise self.explain(error) from error

    def _open(self) -> ConnectionPool[Connection]:
        if not self._opening.acquire(timeout=self._patience):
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
        options = {**self._options, "report": partial(setattr, self, "_refusal")}
        return ConnectionPool(
            kwargs={**options, "autocommit": True, "prepare_threshold": None},
            connection_class=Connection,
            configure=self._configure,
            min_size=1,
            max_size=POOL_SIZE,
            timeout=self._patience,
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
        return Connection.connect(**self._options, autocommit=True, prepare_threshold=None)

    def _take_idle(
        self, idle: list[PostgresHandlerTransaction]
    ) -> PostgresHandlerTransaction | None:
        with suppress(IndexError):
            while _has_hung_up((handler_tx := idle.pop()).connection):
                handler_tx.close()
            return handler_tx
        return None

    def _connect_handler(self, need: Need, loop: Any) -> PostgresHandlerTransaction:
        driver = Connection if need is Need.PSYCOPG else AsyncConnection
        threshold = 5 if self._direct else None
        try:
            opening = driver.connect(**self._options, prepare_threshold=threshold)
            settling = partial(PipelinedTransaction, schema=self.address.schema, clock=self.clock)
            return PostgresHandlerTransaction(finish(opening, loop), loop, settling)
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
