"""Where a SQLite file keeps its rows, and what becomes of their space."""

from zlib import crc32

import pytest
from click.testing import CliRunner

from tests.support import own
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.processes import eventually
from tests.support.working import working
from thresher.cli import main
from thresher.stores.sqlite import database

MB = 2**20


@pytest.fixture
def spy():
    return Spy(max_wait=0)


@pytest.fixture
def app(open_app, sqlite_url, spy, monkeypatch):
    """It has drained a backlog of 4 MB, and has one message left."""
    app = open_app(sqlite_url, spy.handler)
    app.publish_many(Job(n, "x" * 40_000) for n in range(100))
    app.drain()
    app.publish(Job(100))
    app.close()
    monkeypatch.setattr(database, "LEAST_TO_FREE", MB)
    return app


@pytest.fixture
def size(tmp_path):
    return lambda: (tmp_path / "store.db").stat().st_size


def migrate(url):
    assert CliRunner().invoke(main, ["migrate", url]).exit_code == 0


def test_a_worker_gives_the_space_back_and_works_on(app, spy, size):
    assert size() > 3 * MB
    with working(app):
        eventually(lambda: size() < MB)
        app.publish(Job(101))
        eventually(lambda: spy.handled[100:] == [100, 101])


def test_only_migrate_shrinks_a_file_that_is_slow_to_copy(app, size, sqlite_url, monkeypatch):
    monkeypatch.setattr(database, "MOST_TO_COPY", 1000)
    app.runtime.database.tidy(0)
    assert size() > 3 * MB
    migrate(sqlite_url)
    assert size() < MB
    assert app.drain().handled == 1


def test_the_applications_own_database_is_never_shrunk(app, size, sqlite_url):
    own.run(sqlite_url, "CREATE TABLE orders (id)")
    app.runtime.database.tidy(0)
    migrate(sqlite_url)
    app.close()
    assert size() > 3 * MB


def test_a_publish_to_many_tenants_appends_at_fewer_places_than_are_cached(open_app, sqlite_url):
    app = open_app(sqlite_url, Spy().handler)
    app.publish_many(jobs(10_000), tenant=lambda job: f"t{job.n}")
    seqs = {seq for (seq,) in own.run(sqlite_url, "SELECT seq FROM thresher_messages")}
    [(cache_kib,)] = app.runtime.database.writer.execute("PRAGMA cache_size")
    assert sum(seq + 1 not in seqs for seq in seqs) < -cache_kib / 4


def test_a_row_follows_those_that_format_2_numbered(open_app, sqlite_url, clock):
    spy = Spy(order_by=by_key)
    app = open_app(sqlite_url, spy.handler, clock=clock)
    app.publish(Job(0, "k"), tenant="t")
    [(scope,)] = own.run(sqlite_url, "SELECT scope FROM thresher_messages")
    old_seq = (crc32(scope.encode()) >> 10 << 40) + 1
    own.run(sqlite_url, f"UPDATE thresher_messages SET seq = {old_seq}")
    app.publish(Job(1, "k"), tenant="t")
    app.drain()
    assert spy.handled == [0, 1]
