"""PostgreSQL ends a handler's session. Whose fault that is depends on why."""

import select
import time
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import psycopg
import pytest

import thresher
from tests.support import own
from thresher.stores.postgres import handler_transaction


@dataclass
class Entry:
    number: int


def outlast(db):
    """Before version 17, only an idle transaction has a timeout."""
    is_17 = db.info.server_version >= 170000
    setting = "transaction_timeout" if is_17 else "idle_in_transaction_session_timeout"
    db.execute(f"SET LOCAL {setting} = 50")
    select.select([db], [], [], 30)


def swallow(db):
    with suppress(psycopg.Error):
        db.execute("SELECT 1")


NEXT_STEPS = {
    "return": lambda db: None,
    "execute": lambda db: db.execute("SELECT 1"),
    "executemany": lambda db: db.cursor().executemany("SELECT %s", [[1], [2]]),
    "swallow": swallow,
}


@pytest.fixture
def drain(postgres_url, open_app, clock):
    """Twelve entries, of which the sixth meets `trouble`."""
    own.run(postgres_url, "CREATE TABLE ledger (number integer)")

    def run(trouble):
        calls = []

        @thresher.batch
        def post(entries: list[Entry], db: psycopg.Connection):
            calls.append(entries)
            assert len(calls) < 200, "the same call is made for ever"
            db.execute("INSERT INTO ledger SELECT unnest(%s::int[])", [[e.number for e in entries]])
            if Entry(5) in entries:
                trouble(db)

        app = open_app(postgres_url, post, clock=clock)
        app.publish_many(map(Entry, range(12)))
        app.drain(give_up=True)
        entered = own.run(postgres_url, "SELECT number FROM ledger ORDER BY number")
        return [number for (number,) in entered], list(app.dead_letters.find())

    return run


@pytest.mark.parametrize("step", NEXT_STEPS)
def test_transaction_that_outlasts_the_servers_timeout_is_the_calls_failure(drain, step):
    entered, [letter] = drain(lambda db: (outlast(db), NEXT_STEPS[step](db)))
    assert entered == [n for n in range(12) if n != 5]
    assert (letter.message, "transaction_timeout" in letter.error) == (Entry(5), True)


def test_time_tells_of_a_timeout_when_the_server_does_not(drain, monkeypatch):
    passed = []
    late = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(passed))
    monkeypatch.setattr(handler_transaction, "time", late)

    def trouble(db):
        passed.append(86_400)
        db.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    entered, [letter] = drain(trouble)
    assert (len(entered), letter.message) == (11, Entry(5))
