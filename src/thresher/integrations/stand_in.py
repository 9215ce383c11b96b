"""A store in memory that stands in for the application's own database, in tests.

It cannot join that database's transactions, so it follows them. What is published on a Django or
SQLAlchemy connection is held until that commits, and dropped if it rolls back. Neither library
reports every such step, so the methods that take them are wrapped.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from thresher.clock import Clock
from thresher.core.bundles import BundleExists, NewBundle
from thresher.core.errors import ConfigError
from thresher.core.messages import Draft
from thresher.stores.queue import bundles
from thresher.stores.sqlite.database import SQLite
from thresher.stores.store import Store


@dataclass(eq=False)
class _Transaction:
    held: list[Callable[[], None]] = field(default_factory=list)  # each stores one publish
    savepoints: dict[str, int] = field(default_factory=dict)  # how many were held before each


_open: dict[object, _Transaction] = {}  # by the driver's connection


class StandIn(SQLite):
    """A store in memory. `alias` names the Django database that holds the real one, if any.

    With `for_harness`, a publish need not wait for a Django test's own transaction.
    """

    def __init__(self, clock: Clock, alias: str | None, for_harness: bool = False) -> None:
        super().__init__(None, clock)
        self._alias = alias
        self._for_harness = for_harness

    def publish_on_commit(
        self,
        library: str | None,
        connection: Any,
        chunks: Iterable[list[Draft]],
        bundle: NewBundle | None,
    ) -> None:
        """A driver's own connection cannot be followed, so its messages are stored at once."""
        if bundle and bundles.progress(self, bundle.id):
            raise BundleExists([bundle])
        store, transaction = partial(Store(self).publish, list(chunks), bundle=bundle), None
        if library == "django":
            if self._alias and _place(connection.alias) != _place(self._alias):
                raise ConfigError(
                    f"This connection is to Django's database {connection.alias!r}, but the store "
                    f"is in {self._alias!r}. To publish in a transaction, keep both in one."
                )
            transaction = _follow_django(connection, self._for_harness)
        elif library == "sqlalchemy":
            transaction = _follow_sqlalchemy(connection)
        if transaction:
            transaction.held.append(store)
        else:
            store()


def commit(raw: object) -> None:
    """Store what is held for this driver's connection."""
    if transaction := _open.pop(raw, None):
        for store in transaction.held:
            store()


def only_test_is_open(connection: Any) -> bool:
    """Whether this Django connection would be in no transaction, were this not a test."""
    blocks = connection.atomic_blocks
    return bool(blocks) and all(b._from_testcase for b in blocks) and not connection.needs_rollback


def _place(alias: str) -> object:
    """Where a Django database is. Two aliases may lead to one."""
    from django.db import connections

    alias = connections[alias].settings_dict["TEST"]["MIRROR"] or alias
    settings = connections[alias].settings_dict
    if settings["NAME"] == ":memory:":
        return alias
    return str(settings["NAME"]), settings["HOST"], settings["PORT"]


def _rollback(raw: object) -> None:
    _open.pop(raw, None)


def _savepoint(raw: object, name: str) -> None:
    if transaction := _open.get(raw):
        transaction.savepoints[name] = len(transaction.held)


def _rollback_to(raw: object, name: str) -> None:
    if transaction := _open.get(raw):  # an unknown savepoint is older than all that is held
        del transaction.held[transaction.savepoints.get(name, 0) :]


def _follow_django(given: Any, for_harness: bool) -> _Transaction | None:
    from django.db import connections
    from django.utils.connection import ConnectionProxy

    db = connections[given.alias] if isinstance(given, ConnectionProxy) else given
    db.validate_no_broken_transaction()
    if db.connection is None or db.autocommit or (for_harness and only_test_is_open(db)):
        return None
    if "commit" not in vars(db):
        _after(db, "commit", lambda _: commit(db.connection))
        _after(db, "rollback", lambda _: _rollback(db.connection))
        _after(db, "savepoint", lambda name: _savepoint(db.connection, name))
        _after(db, "savepoint_rollback", lambda _, sid: _rollback_to(db.connection, sid))
    return _open.setdefault(db.connection, _Transaction())


def _follow_sqlalchemy(given: Any) -> _Transaction | None:
    connection = sqlalchemy_connection(given)
    if connection._is_autocommit_isolation():
        return None

    def raw(connection: Any) -> object:
        return connection.connection.dbapi_connection

    dialect = connection.dialect
    if "do_commit" not in vars(dialect):
        dialect.do_commit = partial(_commit_or_drop, dialect.do_commit)
        _after(dialect, "do_rollback", lambda _, pooled: _rollback(pooled.dbapi_connection))
        _after(dialect, "do_savepoint", lambda _, on, name: _savepoint(raw(on), name))
        _after(dialect, "do_rollback_to_savepoint", lambda _, on, name: _rollback_to(raw(on), name))
    transaction = _open.setdefault(raw(connection), _Transaction())
    if connection is not given:
        _follow_sessions()
        given.info.setdefault(_Transaction, {})[raw(connection)] = transaction
    return transaction


def _commit_or_drop(do_commit: Callable[[Any], None], pooled: Any) -> None:
    """After a commit that fails, SQLAlchemy may send no rollback."""
    raw = pooled.dbapi_connection
    try:
        do_commit(pooled)
        commit(raw)
    finally:
        _rollback(raw)


@cache
def _follow_sessions() -> None:
    """A session's commit counts even inside a test's transaction, where no COMMIT is sent."""
    from sqlalchemy import event
    from sqlalchemy.orm import Session

    @event.listens_for(Session, "after_commit")
    def committed(session: Session) -> None:
        if not session.in_nested_transaction():
            for raw, transaction in session.info.pop(_Transaction, {}).items():
                if _open.get(raw) is transaction:  # or the pool has lent it to another
                    commit(raw)


def sqlalchemy_connection(given: Any) -> Any:
    """The `Connection` of a session, or the one given, in a transaction."""
    connection = given if hasattr(given, "exec_driver_sql") else given.connection()
    if not connection.in_transaction():
        connection.begin()  # or its commit() would not reach the driver
    return connection


def _after(owner: Any, name: str, then: Callable[..., None]) -> None:
    """Call `then` with the result and the arguments, whenever this object's method returns."""
    method = getattr(owner, name)

    def followed(*arguments: Any, **named: Any) -> Any:
        result = method(*arguments, **named)
        then(result, *arguments, **named)
        return result

    setattr(owner, name, followed)
