"""Handlers that ask for a connection."""

import asyncio
import sqlite3
from contextlib import suppress
from dataclasses import dataclass

import psycopg
import pytest
from psycopg.rows import dict_row

import thresher
from tests.support import own
from tests.support.postgres import schema_of

ERRORS = (sqlite3.Error, psycopg.Error, thresher.ThresherError)


@dataclass
class Entry:
    number: int


@dataclass
class Receipt:
    number: int


class OnLoop:
    """An async connection, for a thread to use as it would a plain one."""

    def __init__(self, connection):
        self._connection, self._loop = connection, asyncio.get_running_loop()

    def __getattr__(self, name):
        def call(*arguments):
            coroutine = getattr(self._connection, name)(*arguments)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

        return call


class Books:
    """A ledger table, and an app whose handler hands its connection to `work`."""

    def __init__(self, kind, url, open_app, clock):
        self.kind, self.url = kind, url
        self.receipts = []
        self._open = lambda *handlers: open_app(url, *handlers, clock=clock)
        own.run(
            url,
            "CREATE TABLE accounts (id integer PRIMARY KEY)",
            "INSERT INTO accounts VALUES (1)",
            "CREATE TABLE ledger (number integer NOT NULL, note text, account integer DEFAULT 1 "
            "REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)",
        )

    def app(self, work, **options):
        def on_sqlite(items: list[Entry], db: sqlite3.Connection, outcome: thresher.Outcome):
            work(items, db, outcome)

        def on_psycopg(items: list[Entry], db: psycopg.Connection, outcome: thresher.Outcome):
            work(items, db, outcome)

        async def on_async(
            items: list[Entry], db: psycopg.AsyncConnection, outcome: thresher.Outcome
        ):
            await asyncio.to_thread(work, items, OnLoop(db), outcome)

        @thresher.handler
        def mail(receipt: Receipt):
            self.receipts.append(receipt.number)

        post = {"sqlite": on_sqlite, "psycopg": on_psycopg, "async": on_async}[self.kind]
        return self._open(thresher.batch(name="post", **options)(post), mail)

    def numbers(self):
        return [n for (n,) in own.run(self.url, "SELECT number FROM ledger ORDER BY number")]


def enter(items, db, outcome=None):
    for item in items:
        db.execute(f"INSERT INTO ledger (number) VALUES ({item.number})")
        if outcome:
            outcome.publish(Receipt(item.number))


@pytest.fixture(params=["sqlite", "psycopg", "async"])
def books(request, open_app, clock):
    url = request.getfixturevalue("sqlite_url" if request.param == "sqlite" else "postgres_url")
    return Books(request.param, url, open_app, clock)


def only(*kinds):
    return pytest.mark.parametrize("books", kinds, indirect=True)


def test_atomic_writes_and_follow_ups_of_failed_calls_vanish(books):
    def work(items, db, outcome):
        enter(items, db, outcome)
        if Entry(5) in items:
            raise ValueError

    app = books.app(work)
    app.publish_many(map(Entry, range(8)))
    assert app.drain(give_up=True).dead == 1
    assert books.numbers() == sorted(books.receipts) == [0, 1, 2, 3, 4, 6, 7]


def send(statement):
    return lambda db: db.execute(statement)


def with_block(db):
    if isinstance(db, OnLoop):
        db.__aexit__(None, None, None)
    else:
        with db:
            pass


def autocommit(db):
    if isinstance(db, sqlite3.Connection):
        db.isolation_level = None
    else:
        db.set_autocommit(True)


ENDINGS = {
    "commit": lambda db: db.commit(),
    "rollback": lambda db: db.rollback(),
    "close": lambda db: db.close(),
    "with": with_block,
    "autocommit": autocommit,
    "COMMIT": send("COMMIT"),
    "END": send("END"),
    "ROLLBACK": send("ROLLBACK"),
    "script": lambda db: getattr(db, "executescript" if hasattr(db, "lent") else "execute")(
        "SELECT 1; COMMIT"
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_atomic_handler_cannot_commit_early(books, ending):
    """Not even if it ignores the refusal, writes again and commits again."""

    def work(items, db, outcome):
        enter(items, db)
        if items == [Entry(1)]:
            for step in [ENDINGS[ending], lambda db: enter(items, db), lambda db: db.commit()]:
                with suppress(*ERRORS):
                    step(db)
            raise ValueError

    app = books.app(work, size=1, probe=thresher.Probe.none(attempts=1))
    app.publish_many([Entry(1), Entry(2)])
    assert app.drain() == thresher.Drained(handled=1, dead=1)
    assert books.numbers() == [2]


@pytest.mark.parametrize("ending", ["commit", "with", "COMMIT"])
def test_atomic_early_commit_fails_the_call_and_says_why(books, ending):
    def work(items, db, outcome):
        enter(items, db)
        ENDINGS[ending](db)

    app = books.app(work, probe=thresher.Probe.none(attempts=1))
    app.publish(Entry(1))
    app.drain()
    [letter] = app.dead_letters.find()
    assert "A handler cannot commit" in letter.error + letter.traceback
    assert books.numbers() == []


def test_atomic_handler_that_hides_a_spoiled_transaction_has_failed(books):
    spoil = "INSERT OR ROLLBACK" if books.kind == "sqlite" else "INSERT"

    def work(items, db, outcome):
        enter(items, db, outcome)
        for statement in [
            f"{spoil} INTO ledger (number) VALUES (NULL)",
            "INSERT INTO ledger (number) VALUES (2)",
            "WITH three AS (SELECT 3) INSERT INTO ledger (number) SELECT * FROM three",
        ]:
            with suppress(*ERRORS):
                db.execute(statement)

    app = books.app(work, probe=thresher.Probe.none(attempts=1))
    app.publish(Entry(1))
    assert app.drain() == thresher.Drained(dead=1)
    assert books.numbers() == books.receipts == []


def test_atomic_savepoints_work(books):
    def work(items, db, outcome):
        for item in items:
            db.execute("SAVEPOINT item")
            try:
                db.execute(f"INSERT INTO ledger (number) VALUES (nullif({item.number}, 2))")
            except ERRORS as error:
                db.execute("ROLLBACK TO item")
                outcome.dead_letter(item, error)
            db.execute("RELEASE item")

    app = books.app(work)
    app.publish_many(map(Entry, [1, 2, 3]))
    assert app.drain() == thresher.Drained(handled=2, dead=1)
    assert books.numbers() == [1, 3]


@only("psycopg")
def test_atomic_transaction_block_is_a_savepoint(books):
    def work(items, db, outcome):
        with db.transaction():
            enter(items, db)
        assert books.numbers() == []

    app = books.app(work)
    app.publish(Entry(1))
    assert app.drain().handled == 1
    assert books.numbers() == [1]


def test_atomic_deferred_constraint_is_the_handlers_failure(books):
    def work(items, db, outcome):
        for item in items:
            account = 404 if item.number == 2 else 1
            db.execute(f"INSERT INTO ledger (number, account) VALUES ({item.number}, {account})")

    app = books.app(work)
    app.publish_many(map(Entry, [1, 2, 3]))
    assert app.drain(give_up=True) == thresher.Drained(handled=2, dead=1)
    [letter] = app.dead_letters.find()
    assert (letter.message, "foreign key" in letter.error.lower()) == (Entry(2), True)
    assert books.numbers() == [1, 3]


@only("sqlite")
@pytest.mark.parametrize("method", ["publish", "publish_many", "publish_async"])
def test_atomic_app_publish_inside_names_outcome_publish(books, method):
    def work(items, db, outcome):
        result = getattr(app, method)([Receipt(1)] if "many" in method else Receipt(1))
        asyncio.run(result)

    app = books.app(work, probe=thresher.Probe.none(attempts=1))
    app.publish(Entry(1))
    app.drain()
    [letter] = app.dead_letters.find()
    assert (letter.error_type, "Outcome.publish" in letter.error) == ("ConfigError", True)


@only("sqlite", "psycopg")
def test_atomic_publish_on_the_lent_connection_commits_with_the_batch(books):
    failures = [ValueError]

    def work(items, db, outcome):
        app.publish(Receipt(1), connection=db)
        if failures:
            raise failures.pop()

    app = books.app(work)
    app.publish(Entry(1))
    app.drain()
    assert books.receipts == [1]


@only("sqlite", "psycopg")
def test_atomic_row_factory_reaches_neither_the_settlement_nor_the_next_call(books):
    rows = []

    def work(items, db, outcome):
        rows.append(db.execute("SELECT 1 AS one").fetchone())
        db.row_factory = (lambda cursor, row: {}) if books.kind == "sqlite" else dict_row
        enter(items, db, outcome)

    app = books.app(work, size=1)
    app.publish_many([Entry(1), Entry(2)])
    assert app.drain().handled == 4
    assert rows == [(1,), (1,)]


@only("psycopg")
def test_atomic_handler_may_take_a_role_with_no_rights_to_the_store(books):
    def work(items, db, outcome):
        enter(items, db)
        db.execute("SET LOCAL ROLE pg_monitor")

    app = books.app(work)
    app.publish(Entry(1))
    assert app.drain().handled == 1


@only("psycopg", "async")
def test_atomic_lost_lease_rolls_the_writes_back(books, caplog):
    """On SQLite no other worker can take a lease, for the call holds the write lock."""
    calls = []

    def work(items, db, outcome):
        enter(items, db, outcome)
        calls.append(items)
        if len(calls) == 1:  # what another worker does to a lease that has run out
            own.run(books.url, f"UPDATE {schema_of(books.url)}.batches SET state = 'lost'")
            app_of_other_worker.drain()

    app, app_of_other_worker = books.app(work), books.app(work)
    app.publish(Entry(1))
    app.drain()
    assert len(calls) == 2
    assert "this result is void" in caplog.text
    assert books.numbers() == books.receipts == [1]


@pytest.mark.parametrize("wrapped", [False, True])
def test_atomic_full_disk_blames_nobody(books, clock, wrapped):
    full = True

    def write_to_full_disk(db):
        if books.kind != "sqlite":
            db.execute("DO $$ BEGIN RAISE disk_full; END $$")
        db.execute("PRAGMA max_page_count = 1")  # no more pages than the file has
        try:
            db.execute("INSERT INTO ledger (number, note) VALUES (0, zeroblob(1e7))")
        finally:
            db.execute("PRAGMA max_page_count = 1000000")

    def work(items, db, outcome):
        enter(items, db)
        try:
            if full:
                write_to_full_disk(db)
        except ERRORS as error:
            if wrapped:
                raise RuntimeError("could not post") from error
            raise

    app = books.app(work, probe=thresher.Probe.none(attempts=1))
    app.publish(Entry(1))
    for _ in range(3):
        assert app.drain() == thresher.Drained(left=1)
        clock.advance(10)
    full = False
    assert app.drain() == thresher.Drained(handled=1)
    assert books.numbers() == [1]


def test_atomic_async_call_that_times_out_in_a_statement_is_rolled_back(postgres_url, open_app):
    own.run(postgres_url, "CREATE TABLE ledger (number integer)")
    calls = []

    @thresher.handler(timeout=1)
    async def post(entry: Entry, db: psycopg.AsyncConnection):
        calls.append(entry)
        await db.execute("INSERT INTO ledger VALUES (%s)", [len(calls)])
        if len(calls) == 1:
            await db.execute("SELECT pg_sleep(600)")

    app = open_app(postgres_url, post)
    app.publish(Entry(1))
    assert app.drain().handled == 1
    assert own.run(postgres_url, "SELECT number FROM ledger") == [(len(calls),)]
