"""A connection in a transaction, while a handler has it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from thresher.core.diagnosis import causes
from thresher.core.errors import StoreError, ThresherError
from thresher.stores.postgres.connection import AsyncConnection, Connection
from thresher.stores.postgres.pipeline import AnyConnection, Pipeline, new_cursor
from thresher.stores.postgres.transaction import (
    PLANNER,
    READ_CLOCK,
    PostgresTransaction,
    set_locally,
)
from thresher.stores.protocol import Record

_CANNOT_COMMIT = "A handler cannot commit: its writes commit with the batch. Remove the commit"
# A WITH HOLD cursor runs at commit, and this one fails. So no commit succeeds until it is closed.
_GUARD = (
    "DECLARE thresher_guard CURSOR WITH HOLD FOR "
    f"SELECT CAST('{_CANNOT_COMMIT}' || left(CAST(random() AS text), 0) AS integer)"
)
# The server ends a session whose transaction outlasts either of these, with a SQLSTATE for each.
_TIMEOUTS = {"25P03": "idle_in_transaction_session_timeout", "25P04": "transaction_timeout"}
_SHORTEST_TIMEOUT = (
    "SELECT date_part('epoch', min(nullif(CAST(current_setting(name, true) AS interval), '0'))) "
    f"FROM unnest(ARRAY{list(_TIMEOUTS.values())}) AS name"
)


class PostgresHandlerTransaction:
    """Drives a sync or an async connection from the call's thread."""

    def __init__(
        self,
        connection: Connection | AsyncConnection,
        loop: asyncio.AbstractEventLoop,
        transaction: Callable[[Pipeline], PostgresTransaction],
    ) -> None:
        self.connection = connection
        self._loop = loop
        self._transaction = transaction
        self._execute = partial(execute, connection, loop)
        self._settling = self._aborted = self._outlasted = False
        self._ending = ExitStack()  # what `begin_settling` has left to do
        # In a pipeline, as under `executemany`, the server's last words come as a notice.
        connection.add_notice_handler(lambda n: setattr(connection, "last_sqlstate", n.sqlstate))

    @contextmanager
    def opened(self, begin: str) -> Iterator[None]:
        """After `begin_settling` it commits when the block ends. It rolls back if that raises."""
        connection, self._settling, began_at = self.connection, False, time.monotonic()
        try:
            # Only this transaction may write. One that follows a handler's rollback has no guard.
            if connection.autocommit or not connection.read_only:
                finish(connection.set_autocommit(False), self._loop)
                finish(connection.set_read_only(True), self._loop)
            opening = f"SET TRANSACTION READ WRITE; {begin}; {_GUARD}; {_SHORTEST_TIMEOUT}"
            [(timeout,)] = self._execute(opening, None)
        except psycopg.Error as error:
            self.close()
            raise StoreError(f"Cannot begin the handler's transaction: {error}") from error
        try:
            with self._ending:
                yield
        except BaseException as error:
            self._aborted = connection.pgconn.transaction_status == TransactionStatus.INERROR
            with suppress(psycopg.Error):
                finish(connection.rollback(), self._loop)
            # The server's reason is lost if a large statement is being sent. Then the time tells.
            self._outlasted = connection.broken and (
                connection.last_sqlstate in _TIMEOUTS or time.monotonic() - began_at >= timeout
            )
            if self._outlasted and isinstance(error, psycopg.Error):
                raise TimeoutError(
                    "The server ended the handler's transaction, which outlasted its "
                    f"{' or '.join(_TIMEOUTS.values())}. Shorten the call, or raise the setting."
                ) from error
            raise
        finally:
            connection.row_factory = tuple_row

    def is_store_fault(self, error: BaseException) -> bool:
        # A deadlock or a timeout is the handler's only while the statements are its own.
        faults = psycopg.OperationalError if self._settling else psycopg.errors.DiskFull
        is_ours = self._settling or self._aborted  # and not some other database's
        return (self.connection.broken and not self._outlasted) or (
            is_ours and any(isinstance(e, faults) for e in causes(error))
        )

    def begin_settling(self) -> PostgresTransaction:
        try:
            # The handler's deferred constraints fail here, where that is still its own fault.
            closing = "CLOSE thresher_guard; SET CONSTRAINTS ALL IMMEDIATE; RESET ROLE"
            now = self._execute(f"{closing}; {set_locally(**PLANNER)}; {READ_CLOCK}", None)
        except (psycopg.errors.InvalidCursorName, psycopg.errors.InFailedSqlTransaction) as error:
            raise ThresherError(
                "The handler returned after its transaction had failed or been rolled back. To go "
                "on after an error, run the statement inside `with connection.transaction():`."
            ) from error
        self._settling = True
        tx = self._transaction(self._ending.enter_context(self._pipeline()))
        tx.opened(now)
        return tx

    def close(self) -> None:
        finish(self.connection.close(), self._loop)

    @contextmanager
    def _pipeline(self) -> Iterator[Pipeline]:
        """Its last statements share their round trip with the commit."""
        with _pipeline_mode(self.connection, self._loop) as mode:
            pipeline = Pipeline(self.connection, mode.sync, partial(finish, loop=self._loop))
            yield pipeline
            pipeline.send("COMMIT", None)
        pipeline.collect()


def execute(
    connection: AnyConnection,
    loop: asyncio.AbstractEventLoop,
    statement: str,
    parameters: dict[str, Any] | None,
) -> list[Record]:
    """Run a statement on somebody else's connection, however they have set it up."""
    cursor = new_cursor(connection)
    finish(cursor.execute(statement, parameters, prepare=False), loop)
    if connection.pgconn.pipeline_status:  # leaving a nested pipeline fetches the results
        with _pipeline_mode(connection, loop):
            pass
    while cursor.nextset():  # of several statements, the last one's rows count
        pass
    return finish(cursor.fetchall(), loop) if cursor.description else []


@contextmanager
def _pipeline_mode(connection: AnyConnection, loop: asyncio.AbstractEventLoop) -> Iterator[Any]:
    mode = connection.pipeline()
    with ExitStack() as stack:
        if isinstance(mode, AbstractContextManager):
            yield stack.enter_context(mode)
        else:
            pipeline = finish(mode.__aenter__(), loop)
            stack.push(lambda *error: finish(mode.__aexit__(*error), loop))
            yield pipeline


def finish(result: Any, loop: asyncio.AbstractEventLoop) -> Any:
    """The result of a sync call, or of an async one once the loop has run it."""
    if isinstance(result, Awaitable):
        return asyncio.run_coroutine_threadsafe(result, loop).result()  # type: ignore[arg-type]
    return result
