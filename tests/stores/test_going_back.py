"""A store that goes back to an earlier state, under a worker that lives on."""

import sqlite3
import threading
import time
from contextlib import closing

import pytest

from tests.support import own, servers
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.processes import eventually
from tests.support.slow_link import SlowLink
from tests.support.working import working


class Failover:
    """Like each way back, it has the store's `url`, and `go_back` returns to the last `mark`."""

    def __init__(self, primary, standby, proxy):
        self._primary, self._standby, self._proxy = primary, standby, proxy
        self.url = proxy.url

    def mark(self):
        servers.fall_behind(self._standby, self._primary)

    def go_back(self):
        self._proxy.cut()
        [(last,)] = own.run(self._primary.url, "SELECT txid_current()")
        self._primary.crash()
        servers.promote(self._standby)
        # On a busy server the transaction ids have soon caught up, and give no hint of the loss.
        with own.connect(self._standby.url, autocommit=True) as connection:
            while connection.execute("SELECT txid_current()").fetchone()[0] < last + 300:
                pass
        self._proxy.redirect(self._standby.url)
        self._proxy.mend()


class PgRestore:
    def __init__(self, url):
        self.url = url

    def mark(self):
        self._backup = servers.dump(self.url)

    def go_back(self):
        servers.restore(self.url, self._backup)


class SqliteRestore:
    def __init__(self, folder, in_place):
        self._store, self._backup = folder / "store.db", folder / "backup.db"
        self._in_place = in_place
        self.url = f"sqlite:///{self._store}"

    def mark(self):
        self._copy(self._store, self._backup)

    def go_back(self):
        if self._in_place:
            self._copy(self._backup, self._store)
        else:
            self._backup.replace(self._store)

    def _copy(self, source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)


@pytest.fixture(params=["failover", "pg_restore", "sqlite .restore", "sqlite file moved"])
def store(request, tmp_path):
    if request.param.startswith("sqlite"):
        yield SqliteRestore(tmp_path, in_place=request.param == "sqlite .restore")
        return
    with servers.private_postgres() as primary:
        if request.param == "pg_restore":
            yield PgRestore(primary.url)
            return
        with servers.standby_of(primary) as standby, closing(SlowLink(primary.url)) as proxy:
            yield Failover(primary, standby, proxy)


def test_never_stale_revived_messages_run_before_a_newer_one_of_their_key(store, open_app):
    spy = Spy(max_wait=0, order_by=by_key)
    app = open_app(store.url, spy.handler)
    app.publish_many(jobs(3, keys=1))
    store.mark()
    with working(app):
        # Traffic that will be lost takes the worker well past the messages that will be revived.
        for job in jobs(10, keys=1, start=100):
            app.publish(job)
            eventually(lambda job=job: job.n in spy.handled)
            time.sleep(0.05)
        eventually(lambda: app.status()["work"].pending == 0)
        spy.handled.clear()
        store.go_back()
        open_app(store.url, spy.handler).publish(Job(3, "k0"))
        eventually(lambda: 3 in spy.handled, timeout=20)
    assert spy.handled == [0, 1, 2, 3]


def test_durable_a_revived_call_runs_again_though_its_worker_still_lives(store, open_app):
    marked = threading.Event()
    spy = Spy(lambda _: marked.wait(60), size=1, max_wait=0, order_by=by_key)
    app = open_app(store.url, spy.handler, lease=2)
    app.publish(Job(0, "key"))
    with working(app):
        eventually(lambda: spy.calls)
        store.mark()
        marked.set()
        eventually(lambda: app.status()["work"].pending == 0)
        store.go_back()
        later = open_app(store.url, spy.handler)
        later.publish(Job(1, "key"))
        eventually(lambda: later.status()["work"].pending == 0, timeout=20)
    assert spy.handled == [0, 0, 1]
