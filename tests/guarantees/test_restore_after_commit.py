"""The store goes back to before a handler's own commit, while its worker has yet to settle."""

import sqlite3
from contextlib import closing

import pytest

import thresher
from tests.support.messages import Job
from tests.support.stepper import Stepper


@pytest.mark.parametrize("is_retry", [False, True])
def test_the_call_is_made_again(open_app, clock, is_retry):
    errors = [ConnectionError()] * is_retry

    @thresher.batch(max_wait=0)
    def work(items: list[Job], connection: sqlite3.Connection):
        if errors:
            raise errors.pop()
        connection.execute("INSERT INTO written VALUES (?)", [items[0].n])

    app = open_app("memory://", work, clock=clock)
    app.publish(Job(7))
    store, worker = app.runtime.database.writer, Stepper(app)
    store.execute("CREATE TABLE written (n)")
    if is_retry:
        worker.finish(worker.claim())
        clock.advance(60)
    call = worker.claim()
    with closing(sqlite3.connect(":memory:")) as backup:
        store.backup(backup)
        worker.end(call)
        backup.backup(store)
    for _ in range(3):
        worker.run(60)
        worker.heartbeat.beat()
    assert store.execute("SELECT n FROM written").fetchall() == [(7,)]
    assert app.status()["work"].pending == 0
