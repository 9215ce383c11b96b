"""The harness inside a Django test, whose transaction never commits.

This module imports Django only if the test has.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from typing import Any
from unittest.mock import patch

from thresher.integrations import stand_in


def _in_use() -> bool:
    return "django.db" in sys.modules


@contextmanager
def committing_inside_tests() -> Iterator[None]:
    """An `atomic` block that would be the outermost, were this not a test, counts as a commit."""
    if not _in_use():
        yield
        return
    from django.db.transaction import Atomic, get_connection

    leave = Atomic.__exit__

    def leave_and_commit(block: Any, *error: Any) -> None:
        leave(block, *error)
        connection = get_connection(block.using)
        if stand_in.only_test_is_open(connection):
            stand_in.commit(connection.connection)

    with patch.object(Atomic, "__exit__", leave_and_commit):
        yield


def without_locals() -> Context:
    """This context, less what Django keeps for each thread, such as its language and time zone.

    A worker's threads start without those, but here handlers run on the test's own.
    """
    context = Context()
    for variable, value in copy_context().items():
        if variable.name != "asgiref.local":
            context.run(variable.set, value)
    return context


def open_transactions() -> dict[str, Any]:
    """This thread's connections that are in a transaction, by alias."""
    if not _in_use():
        return {}
    from django.conf import settings
    from django.db import connections

    opened = connections.all(initialized_only=True) if settings.configured else []
    return {connection.alias: connection for connection in opened if connection.in_atomic_block}


async def open_transactions_async() -> dict[str, Any]:
    """Those of the thread that runs this coroutine's queries."""
    if not _in_use():
        return {}
    from asgiref.sync import sync_to_async

    return await sync_to_async(open_transactions)()


@contextmanager
def sharing(connections: dict[str, Any]) -> Iterator[None]:
    """Give these connections to every thread, and let no middleware close them."""
    if not connections:
        yield
        return
    from django import db

    handler = type(db.connections)
    own = handler.__getitem__
    with ExitStack() as stack:
        for connection in connections.values():
            connection.inc_thread_sharing()
            stack.callback(connection.dec_thread_sharing)
            for name in ("close", "close_if_unusable_or_obsolete"):
                stack.enter_context(patch.object(connection, name, lambda: None))
        for owner, name, replacement in [
            (handler, "__getitem__", lambda it, alias: connections.get(alias) or own(it, alias)),
            (db, "reset_queries", lambda: None),  # it would spoil assertNumQueries
        ]:
            stack.enter_context(patch.object(owner, name, replacement))
        yield
