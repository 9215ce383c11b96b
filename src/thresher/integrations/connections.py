"""`publish(..., connection=)`: finds the driver's connection under whatever the caller holds."""

import asyncio
import re
import sqlite3
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from thresher.core.bundles import NewBundle
from thresher.core.errors import ConfigError
from thresher.core.messages import Draft
from thresher.integrations.stand_in import StandIn, sqlalchemy_connection
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue import publish
from thresher.stores.queue.committer import on_own_thread
from thresher.stores.sqlite.database import SQLite
from thresher.stores.sqlite.join import join as join_sqlite

Chunks = Iterable[list[Draft]]

_PSYCOPG = ("psycopg", "psycopg2")


def publish_in(
    database: Database, connection: Any, chunks: Chunks, bundle: NewBundle | None = None
) -> None:
    if _is_async(connection):
        raise ConfigError("This connection is async. Use `await app.publish_async(...)` with it.")
    if isinstance(database, StandIn) and not database.is_at(connection, ""):
        database.publish_on_commit(_library(connection), connection, chunks, bundle)
    else:
        _insert(_join(database, connection, None), chunks, bundle)


async def publish_in_async(
    database: Database, connection: Any, chunks: Chunks, bundle: NewBundle | None = None
) -> None:
    library = _library(connection)
    if library == "sqlalchemy" and _is_async(connection):
        if getattr(database, "identity", ...) is None:  # PostgreSQL, not yet reached
            await asyncio.to_thread(_connect, database)  # run_sync runs on the loop
        session = connection if hasattr(connection, "run_sync") else connection()
        await session.run_sync(lambda plain: publish_in(database, plain, chunks, bundle))
    elif library == "django":
        from asgiref.sync import sync_to_async

        await sync_to_async(publish_in)(database, connection, chunks, bundle)
    elif library in _PSYCOPG and isinstance(database, StandIn):
        database.publish_on_commit(library, connection, chunks, bundle)
    elif library in _PSYCOPG:
        loop = asyncio.get_running_loop()
        sending = on_own_thread(_insert, _join(database, connection, loop), chunks, bundle)
        try:
            await asyncio.shield(sending)
        except asyncio.CancelledError:
            # No statement may follow the caller's rollback, into a transaction of its own.
            await asyncio.wait([sending])
            raise
    else:  # these belong to the thread that made them
        publish_in(database, connection, chunks, bundle)


def _connect(database: Database) -> None:
    with database.read():
        pass


def _insert(
    joined: AbstractContextManager[Transaction], chunks: Chunks, bundle: NewBundle | None
) -> None:
    with joined as tx:
        publish.insert_chunks(tx, chunks, bundle)


def _join(database: Database, given: Any, loop: Any) -> AbstractContextManager[Transaction]:
    library, raw, execute = _library(given), given, None
    if library == "sqlalchemy":
        connection = sqlalchemy_connection(given)
        vendor, raw = connection.dialect.name, connection.connection.dbapi_connection
        execute = partial(_execute_sqlalchemy, connection)
    elif library == "django":
        given.validate_no_broken_transaction()
        given.ensure_connection()
        vendor, raw = given.vendor, given.connection
    elif isinstance(given, sqlite3.Connection):
        vendor = "sqlite"
    elif library in _PSYCOPG:
        vendor = "postgresql"
    else:
        package = type(given).__module__.partition(".")[0]
        name = f"{package}.{type(given).__name__}".removeprefix("builtins.")
        raise ConfigError(
            f"connection= cannot be a {name}. Pass a sqlite3 or psycopg connection (psycopg2 "
            "too), a SQLAlchemy Connection or Session, or django.db.connection."
        )
    if vendor != ("sqlite" if isinstance(database, SQLite) else "postgresql"):
        raise ConfigError(
            f"This connection is to a {vendor} database, but the store is {database.name}. To "
            "publish in a transaction, keep both in one database."
        )
    if isinstance(database, SQLite):
        return join_sqlite(database, raw)
    from thresher.stores.postgres.database import Postgres
    from thresher.stores.postgres.join import join as join_postgres

    assert isinstance(database, Postgres)
    info = getattr(getattr(raw, "driver_connection", raw), "info", None)
    outside_transaction = raw.autocommit and not getattr(info, "transaction_status", 0)
    return join_postgres(database, execute or partial(_execute, raw, loop), outside_transaction)


def _execute(connection: Any, loop: Any, statement: str, parameters: Any) -> list[Record]:
    from thresher.stores.postgres.handler_transaction import execute

    if _library(connection) == "psycopg":
        return execute(connection, loop, statement, parameters)
    from psycopg2.extensions import cursor as plain

    with connection.cursor(cursor_factory=plain) as cursor:  # the caller's may give dicts
        cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


def _execute_sqlalchemy(connection: Any, statement: str, parameters: Any) -> list[Record]:
    from sqlalchemy import text

    result = connection.execute(text(re.sub(r"%\((\w+)\)s", r":\1", statement)), parameters)
    return [tuple(row) for row in result] if result.returns_rows else []


def _library(connection: object) -> str | None:
    """Told by name, so that nobody has to install a library that they do not use."""
    if not hasattr(connection, "commit"):  # an engine, a pool or a cursor
        return None
    packages = {cls.__module__.partition(".")[0] for cls in type(connection).__mro__}
    return next((name for name in ("sqlalchemy", "django", *_PSYCOPG) if name in packages), None)


def _is_async(connection: object) -> bool:
    names = {cls.__name__ for cls in type(connection).__mro__}
    return bool(names & {"AsyncConnection", "AsyncSession", "async_scoped_session"})
