"""`store="django://default"`: the store in a database that Django's settings describe.

During Django's tests it is in the test database. Where Thresher's own connections cannot use that,
it is a stand-in in memory, and never the real database.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partialmethod
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from weakref import WeakSet

from asgiref.sync import AsyncToSync, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from thresher.clock import Clock
from thresher.core.errors import ConfigError
from thresher.integrations.stand_in import StandIn, only_test_is_open
from thresher.stores import MEMORY, check_url, open_store, sqlite_path
from thresher.stores.sqlite.database import SQLite
from thresher.stores.sqlite.locks import blocks_writers
from thresher.stores.store import Store

_real_names: dict[str, Any] = {}
_test_stores: WeakSet[Store] = WeakSet()


def note_real_databases() -> None:
    """Before tests replace their names, so that a real `test_site` is not taken for a test's."""
    for alias, database in connections.settings.items():
        _real_names.setdefault(alias, database["NAME"])


class DjangoStore:
    """Finds and opens the store at a django:// URL, and follows its database's `atomic` blocks."""

    def __init__(self, url: str) -> None:
        self.alias, _, self._query = url.removeprefix("django://").partition("?")
        self._locked_by: Any = None  # a connection that has been seen in a test's transaction
        self._located_in: str | None = None

    def connection_in_atomic(self) -> Any:
        """This thread's connection, if it is in an `atomic` block other than a test's own."""
        if not settings.configured:  # the harness needs no settings
            return None
        connection = self._connection()
        in_atomic = connection.in_atomic_block and not only_test_is_open(connection)
        return connection if in_atomic else None

    async def on_calling_thread(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call the function on the thread that waits for this coroutine in `async_to_sync`, if any.

        Only such a thread can have an `atomic` block around a coroutine. Without one,
        `sync_to_async` would queue behind other tasks' queries, or wait for this very thread.
        """
        if getattr(AsyncToSync.executors, "current", None):
            with suppress(RuntimeError):  # this task has outlived that thread's wait
                return await sync_to_async(function)(argument)
        return function(argument)

    def has_moved(self) -> bool:
        """Whether tests have moved the store since it was located."""
        return in_test_run() and self._database_name() != self._located_in

    def open(self, url: str, clock: Clock) -> Store:
        if url == MEMORY:
            return Store(StandIn(clock, self.alias))
        if url.startswith("sqlite:///"):
            store = Store(_SharedFile(sqlite_path(url), clock, self.alias))
        else:
            store = open_store(url, clock, self._login)
        if in_test_run():
            _test_stores.add(store)
            _close_stores_first(self._connection().creation_class)
        return store

    def locate(self) -> str:
        """The store's URL, by the settings as they are now."""
        name = self._located_in = self._database_name()
        if name is None:
            return MEMORY
        if (connection := self._connection()).vendor == "postgresql":
            return _postgres_url(connection) + (f"&{self._query}" if self._query else "")
        path = unquote(urlsplit(name).path) if name.startswith("file:") else name
        return check_url(f"sqlite:///{quote(path)}")

    def _database_name(self) -> str | None:
        """The `NAME` of the database that holds the store, or None if it must be in memory."""
        connection = self._connection()
        if connection.vendor not in ("sqlite", "postgresql"):
            raise ConfigError(
                f"Django's database {self.alias!r} is {connection.display_name}, and a store "
                "needs SQLite or PostgreSQL. Give store= the alias or the URL of one of those."
            )
        if in_test_run() and not _is_test_database(connection):  # for tests that asked for none
            return None
        if connection.vendor == "sqlite" and (
            connection.is_in_memory_db() or self._is_locked_by_test(connection)
        ):
            return None
        return str(connection.settings_dict["NAME"])

    def _login(self) -> dict[str, Any]:
        """A backend may make a new password for each connection, as for a cloud's IAM."""
        parameters = self._connection().get_connection_params()
        return {name: parameters[name] for name in ("user", "password") if name in parameters}

    def _is_locked_by_test(self, connection: Any) -> bool:
        """A `TestCase` holds SQLite's write lock to its end. Other threads cannot see that."""
        if not in_test_transaction(self._locked_by):
            self._locked_by = connection
        return in_test_transaction(self._locked_by)

    def _connection(self) -> Any:
        try:
            if self.alias in connections:
                return connections[self.alias]
        except ImproperlyConfigured as error:
            raise ConfigError(
                f"The store django://{self.alias} needs Django's settings: {error} For the "
                "command line, use `python manage.py thresher`."
            ) from None
        raise ConfigError(
            f"Django's DATABASES has no alias {self.alias!r}, only {', '.join(connections)}. "
            "Name one of those, as in django://default."
        )


class _SharedFile(SQLite):
    """A SQLite store in Django's file, which Django's own connection may have locked."""

    def __init__(self, path: Path, clock: Clock, alias: str) -> None:
        super().__init__(path, clock)
        self._alias = alias

    def refuse_inside_handler_transaction(self) -> None:
        super().refuse_inside_handler_transaction()
        raw = connections[self._alias].connection
        if raw is not None and blocks_writers(raw):
            raise ConfigError(
                f"This thread's connection to Django's database {self._alias!r} has locked the "
                "SQLite file, in a transaction or a query that is still being read. A write apart "
                "from it, such as a request or a publish with connection=False, would wait for "
                "ever. Do it afterwards, as with transaction.on_commit, or publish inside atomic."
            )


def in_test_transaction(connection: Any) -> bool:
    """Whether a `TestCase`, or pytest-django's `db`, has this connection in a transaction."""
    return connection is not None and any(b._from_testcase for b in connection.atomic_blocks)


def in_test_run() -> bool:
    """Whether `setup_test_environment` has run, as it does under every test runner."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


def _is_test_database(connection: Any) -> bool:
    """Django changes `NAME` once it has made the database. Parallel runs add a suffix."""
    name, test_name = connection.settings_dict["NAME"], connection.settings_dict["TEST"]["NAME"]
    prefix = os.path.splitext(test_name or "test_")[0]
    return str(name).startswith(prefix) and name != _real_names.get(connection.alias)


def _postgres_url(connection: Any) -> str:
    options = {
        name: value
        for name, value in connection.get_connection_params().items()
        # The others are for the driver, and libpq would refuse them.
        if isinstance(value, str | int | os.PathLike) and name != "prepare_threshold"
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        role = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -c role={role}"
    return f"postgresql://?{urlencode(options, quote_via=quote)}"


@cache
def _close_stores_first(creation: type) -> None:
    """PostgreSQL will not copy or drop a database that is in use, and Django sends no signal."""

    def close_and(self: Any, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        for store in _test_stores:
            store.close()
        return method(self, *arguments, **options)

    for name in ("clone_test_db", "destroy_test_db"):
        setattr(creation, name, partialmethod(close_and, getattr(creation, name)))
