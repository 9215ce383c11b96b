"""Connections that do not wait for ever.

A server that is frozen, or a proxy that has gone silent, keeps its connections open, so TCP notices
nothing. A statement may also be silent for good reason. So after a while a second connection asks
whether the first one's backend is still at work.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Self, TypeVar

import psycopg

T = TypeVar("T")
Steps = Generator[Any, Any, T]  # psycopg's: it yields what to wait for, and is sent what is ready

SILENCE = 5.0  # before asking
# If the answer tells nothing, as behind a pooler, this is how long a statement may be silent.
LONGEST_SILENCE = 300.0

_AT_WORK = (
    "SELECT nullif(state, 'disabled') = 'active' AND wait_event_type IS DISTINCT FROM 'Client' "
    "FROM pg_stat_activity WHERE pid = %s"
)


class Silent(psycopg.OperationalError):
    """The server has stopped answering. The connection is closed."""


class Connection(psycopg.Connection[Any]):
    opened_at = 0.0
    last_sqlstate: str | None = None  # of the server's latest error, whoever caught that
    _may_wait: Callable[[float], bool] | None = None

    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Self:
        """The option `report` is told why it failed, or "". A pool would keep that to itself."""
        opened_at, report = time.monotonic(), options.pop("report", lambda why: None)
        try:
            connection = super().connect(conninfo, **_with_login(options))
        except psycopg.Error as error:
            report(str(error))
            raise
        report("")
        connection.opened_at = opened_at
        connection._may_wait = partial(_is_at_work, options, connection.info.backend_pid)
        return connection

    def wait(self, gen: Steps[T], *arguments: Any, **options: Any) -> T:
        return super().wait(_watched(self, gen, self._may_wait), *arguments, **options)


class AsyncConnection(psycopg.AsyncConnection[Any]):
    """A handler's. Asking would block the event loop, so it has a plain limit."""

    patience = LONGEST_SILENCE
    last_sqlstate: str | None = None

    @classmethod
    async def connect(cls, conninfo: str = "", **options: Any) -> Self:
        return await super().connect(conninfo, **await asyncio.to_thread(_with_login, options))

    async def wait(self, gen: Steps[T], *arguments: Any, **options: Any) -> T:
        watched = _watched(self, gen, lambda silent_for: silent_for < self.patience)
        return await super().wait(watched, *arguments, **options)


def _with_login(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the function `login` replaced by the user and password that it gives."""
    options = dict(options)
    login = options.pop("login", dict)
    try:
        return {**options, **login()}
    except Exception as error:  # whoever makes passwords may be down, as a server may
        raise psycopg.OperationalError(
            f"getting a password raised {type(error).__name__}: {error}"
        ) from error


def _watched(
    connection: Connection | AsyncConnection,
    steps: Steps[T],
    may_wait: Callable[[float], bool] | None,
) -> Steps[T]:
    """psycopg resumes this ten times a second while it waits, with nothing ready."""
    heard_at = asked_at = time.monotonic()
    last_chance = False  # the answer may have come while we were asking
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                heard_at = asked_at = time.monotonic()
                last_chance = False
            elif last_chance:
                connection.pgconn.finish()
                raise Silent(f"the server has not answered for {time.monotonic() - heard_at:.0f} s")
            elif time.monotonic() > asked_at + SILENCE:
                last_chance = not (may_wait and may_wait(time.monotonic() - heard_at))
                asked_at = time.monotonic()
            wanted = steps.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result
    except psycopg.Error as error:
        connection.last_sqlstate = error.sqlstate or connection.last_sqlstate
        raise


def _is_at_work(options: dict[str, Any], pid: int, silent_for: float) -> bool:
    try:
        with Connection.connect("", **{**options, "autocommit": True}) as second:
            second._may_wait = None
            [(own_pid,)] = second.execute("SELECT pg_backend_pid()")
            if own_pid == second.info.backend_pid:  # a pooler makes up its own
                found = second.execute(_AT_WORK, [pid]).fetchone()
                if found != (None,):  # which means that the server will not say
                    return found == (True,)
    except (Silent, psycopg.errors.ConnectionTimeout):
        return False
    except psycopg.OperationalError:  # it answers, if only to say that it has no room
        pass
    return silent_for < LONGEST_SILENCE
