"""Waking, idling, late commits, PgBouncer, and a server that goes away."""

import asyncio
import threading
from dataclasses import dataclass
from queue import Queue

import psycopg
import pytest

import thresher
from tests.support import own, postgres
from tests.support.messages import Job, Spy
from tests.support.processes import eventually
from tests.support.servers import pgbouncer
from tests.support.working import working
from thresher.stores.postgres import database


@dataclass
class Note:
    number: int


@pytest.fixture
def seen():
    return Queue()


@pytest.fixture
def file(seen):
    @thresher.batch(max_wait=0)
    def file(notes: list[Note]):
        for note in notes:
            seen.put(note.number)

    return file


def test_a_publish_wakes_a_worker_that_is_not_polling(
    postgres_url, open_app, file, seen, monkeypatch
):
    worker, publisher = open_app(postgres_url, file), open_app(postgres_url, file)
    asleep = threading.Event()
    monkeypatch.setattr(worker.runtime.database, "poll_interval", lambda _: asleep.set() or 600)
    listening = f"SELECT 1 FROM pg_stat_activity WHERE query ~ '^LISTEN.*{postgres_url[-12:]}'"
    with working(worker):
        eventually(lambda: own.run(postgres_url, f"{listening} AND state = 'idle'"))
        assert asleep.wait(60)
        publisher.publish(Note(1))
        assert seen.get(timeout=60) == 1


def test_an_idle_worker_sends_one_statement_a_poll_whatever_its_handlers(server, open_app):
    def handler(number):
        @thresher.batch(name=f"file_{number}")
        def file(notes: list[Note]): ...

        return file

    url = postgres.with_new_schema(server.url)
    app = open_app(f"{url}&options=-c%20log_statement%3Dall", *map(handler, range(10)))
    interval, waits, marks = app.runtime.database.poll_interval, [], []

    def spy(idle_for):
        waits.append(interval(idle_for))
        marks.append(server.log.stat().st_size)
        return waits[-1]

    app.runtime.database.poll_interval = spy
    with working(app):
        eventually(lambda: waits[-12:] == [database.SLOWEST_POLL] * 12)
        first, *_, last = marks[-6:]  # before the log is read, for the polls go on
        logged = server.log.read_bytes()[first:last].decode()
    # Five polls. The heartbeat, which runs by the clock, is all that uses transactions.
    statements = [entry for entry in logged.split("LOG:  ")[1:] if "WITH RECURSIVE q " in entry]
    others = [entry for entry in logged.split("LOG:  ")[1:] if "WITH RECURSIVE q " not in entry]
    assert len(statements) == 5
    assert len(others) <= 10 * (logged.count(".workers (id") + 1)


def test_the_heartbeat_outlives_a_wait_for_the_queues_lock(postgres_url, open_app):
    count = database.POOL_SIZE + 2
    running = threading.Barrier(count + 1)
    locked = threading.Event()

    @thresher.handler(concurrency=count)
    def file(note: Note):
        running.wait(60)
        assert locked.wait(60)

    app = open_app(postgres_url, file, lease=1)
    app.publish_many(map(Note, range(count)))
    waiters = "SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE NOT granted"
    waiters += " AND datname = current_database()"
    beat = f"SELECT seen_at FROM {postgres.schema_of(postgres_url)}.workers"
    with working(app):
        running.wait(60)
        with open_app(postgres_url, file).runtime.database.write("file"):
            locked.set()
            eventually(lambda: own.run(postgres_url, waiters))
            for _ in range(3):
                last = own.run(postgres_url, beat)
                eventually(lambda last=last: own.run(postgres_url, beat) > last, timeout=20)
    assert app.drain() == thresher.Drained()


def test_a_late_commit_is_delivered(postgres_url, open_app, file, seen):
    app = open_app(postgres_url, file)
    with working(app), own.connect(postgres_url) as slow:
        app.publish(Note(1), connection=slow)
        for number in (2, 3):
            app.publish(Note(number))
            assert seen.get(timeout=60) == number
        slow.commit()
        assert seen.get(timeout=60) == 1


def test_publish_does_not_wait_for_ever_on_an_uncommitted_id(
    postgres_url, open_app, file, monkeypatch
):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.2)
    app = open_app(postgres_url, file)
    with own.connect(postgres_url) as mine:
        app.publish(Note(1), id="one", connection=mine)
        with pytest.raises(thresher.StoreError, match="connection="):
            app.publish(Note(1), id="one")
    assert app.drain().handled == 1


def test_everything_works_behind_pgbouncer(server, open_app):
    def store(notes, outcome):
        if Note(13) in notes:
            raise thresher.Poison(notes[notes.index(Note(13))])
        return [note.number for note in notes]

    @thresher.batch(size=5, max_wait=0, order_by=lambda note: note.number % 7, concurrency=2)
    def plain(notes: list[Note], db: psycopg.Connection, outcome: thresher.Outcome):
        for number in store(notes, outcome):
            db.execute("INSERT INTO bounced VALUES ('plain', %s)", [number])

    @thresher.batch(size=5, max_wait=0)
    async def awaited(notes: list[Note], db: psycopg.AsyncConnection, outcome: thresher.Outcome):
        for number in store(notes, outcome):
            await db.execute("INSERT INTO bounced VALUES ('awaited', %s)", [number])

    own.run(server.url, "CREATE TABLE bounced (handler text, number integer)")
    with pgbouncer(server) as bouncer:
        url = postgres.with_new_schema(bouncer.url)
        first, second = open_app(url, plain, awaited), open_app(url, plain, awaited)
        with working(first), working(second), own.connect(url, prepare_threshold=None) as mine:
            for number in range(30):
                first.publish(Note(number), id=str(number))
                second.publish(Note(30 + number), connection=mine)
                mine.commit()
            eventually(lambda: first.runtime.store.count_pending(["plain", "awaited"]) == 0)
        assert [letter.message for letter in first.dead_letters.find()] == [Note(13)] * 2
        assert "ERROR" not in bouncer.log.read_text()
        # Nothing that Thresher did has stuck to the sessions that other clients will get.
        leftovers = (
            "SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels() "
            "UNION ALL SELECT name FROM pg_cursors UNION ALL SELECT name FROM pg_settings "
            "WHERE source = 'session' AND name !~ '^(application|client|transaction)_'"
        )
        assert [own.run(url, leftovers) for _ in range(12)] == [[]] * 12
    rows = own.run(server.url, "SELECT * FROM bounced ORDER BY 1, 2")
    assert rows == [(name, n) for name in ("awaited", "plain") for n in range(60) if n != 13]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(database, "CONNECT_TIMEOUT", 1.0)


def test_a_server_that_dies_in_mid_batch_loses_and_blames_nothing(
    server, open_app, caplog, impatient
):
    midway, crashed = threading.Barrier(4), threading.Event()
    handled, attempts = [], set()
    # Any failure that was held against a batch would kill it.
    options = {"size": 10, "probe": thresher.Probe.none(attempts=1)}

    def pause(batch):
        attempts.add(batch.attempt)
        if not crashed.is_set():
            midway.wait(60)
            assert crashed.wait(60)

    @thresher.batch(**options)
    def bare(notes: list[Note], batch: thresher.BatchContext):
        pause(batch)
        handled.extend(note.number for note in notes)

    @thresher.batch(**options)
    def plain(notes: list[Note], db: psycopg.Connection, batch: thresher.BatchContext):
        for note in notes:
            db.execute("INSERT INTO survived VALUES ('plain', %s)", [note.number])
            pause(batch)

    @thresher.batch(**options)
    async def awaited(notes: list[Note], db: psycopg.AsyncConnection, batch: thresher.BatchContext):
        for note in notes:
            await db.execute("INSERT INTO survived VALUES ('awaited', %s)", [note.number])
        await asyncio.to_thread(pause, batch)

    own.run(server.url, "CREATE TABLE survived (handler text, number integer)")
    # The outage outlasts the lease.
    app = open_app(postgres.with_new_schema(server.url), bare, plain, awaited, lease=1)
    app.publish_many(map(Note, range(30)))
    with working(app):
        midway.wait(60)
        server.crash()
        crashed.set()
        eventually(lambda: "no connection within" in caplog.text)
        server.start()
        eventually(lambda: len(own.run(server.url, "SELECT * FROM survived")) >= 60)
        eventually(lambda: len(handled) >= 30)
    assert app.drain() == thresher.Drained()
    assert app.dead_letters.count() == 0
    assert (handled, attempts) == (list(range(30)), {1})
    rows = own.run(server.url, "SELECT * FROM survived ORDER BY 1, 2")
    assert rows == [(name, n) for name in ("awaited", "plain") for n in range(30)]


def test_publish_fails_clearly_while_the_server_is_away(server, open_app, file, impatient):
    url = postgres.with_new_schema(server.url)
    used, fresh = open_app(url, file), open_app(url, file)
    used.publish(Note(1))
    server.crash()
    where = f"Cannot use the store postgresql://postgres@127.0.0.1:{server.port}/postgres"
    with pytest.raises(thresher.StoreError, match=f"{where}.*within 1 s. Check that the server"):
        used.publish(Note(2))
    with pytest.raises(thresher.StoreError, match=f"{where}.*refused"):
        asyncio.run(fresh.publish_async(Note(2)))
    server.start()
    fresh.publish(Note(3))
    with own.connect(url) as connection:
        fresh.publish(Note(4), connection=connection)
    assert fresh.drain().handled == 3


def test_the_first_publish_after_a_restart_succeeds(server, open_app, file):
    url = postgres.with_new_schema(server.url)
    app = open_app(url, file)
    for restart in (server.crash, lambda: None):
        app.publish(Note(1))
        with own.connect(url) as connection:
            app.publish(Note(2), connection=connection)
        restart()
        server.start()
    assert app.drain().handled == 4


def test_shutdown_ends_while_the_server_is_away(server, open_app, impatient, todays_clock):
    midway, crashed = threading.Event(), threading.Event()

    @thresher.batch(max_wait=0)
    def file(notes: list[Note]):
        midway.set()
        assert crashed.wait(60)

    url = postgres.with_new_schema(server.url)
    app = open_app(url, file)
    app.publish(Note(1))
    with working(app):
        assert midway.wait(60)
        server.crash()
        crashed.set()
    server.start()
    todays_clock.advance(600)  # the lease that could not be released has run out
    assert open_app(url, file, clock=todays_clock).drain() == thresher.Drained(handled=1)


def test_a_drain_ends_though_a_look_at_its_queues_outlasts_the_polls(open_app, postgres_url):
    """Each queue has a paused message, so each look takes a thread and several round trips."""
    spies = [Spy(name=f"h{n}", max_wait=0) for n in range(12)]
    app = open_app(postgres_url, *[spy.handler for spy in spies])
    app.publish(Job(0), tenant="paused")
    for name in app.handlers:
        app.pause(name, "paused")
    app.publish(Job(1))
    app.runtime.database.poll_interval = lambda idle_for: 0
    assert app.drain() == thresher.Drained(handled=12, left=12)
