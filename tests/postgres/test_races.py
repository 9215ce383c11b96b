"""Moments that are too short to meet by chance, held open."""

import asyncio
import threading

import psycopg
import pytest

import thresher
from tests.support import postgres
from tests.support.messages import Job, Spy, by_key
from tests.support.processes import eventually
from thresher import Drained
from thresher.stores.postgres.connection import Connection
from thresher.stores.queue.exchange import Exchange


@pytest.fixture(params=["after it has ended", "while it is under way"])
def cut_off(request, monkeypatch):
    """Connections that are added to this list break at their commit, which still goes through."""
    doomed, commit = [], Connection.commit

    def lose_the_reply(connection):
        if connection not in doomed:
            return commit(connection)
        if request.param == "after it has ended":
            commit(connection)
        else:  # as when it waits for a disk or a standby
            connection.pgconn.send_query(b"SELECT pg_sleep(0.5); COMMIT")
        connection.pgconn.finish()
        raise psycopg.OperationalError("server closed the connection")

    monkeypatch.setattr(Connection, "commit", lose_the_reply)
    return doomed


def test_atomic_a_handlers_commit_whose_reply_is_lost_stands(
    open_app, postgres_url, clock, cut_off
):
    calls = []

    @thresher.handler(order_by=by_key)
    def work(job: Job, connection: psycopg.Connection):
        calls.append(job.n)
        cut_off.extend([connection] if job.n == 0 else [])

    app = open_app(postgres_url, work, clock=clock)
    app.publish_many([Job(n, "key") for n in range(3)])
    assert app.drain().left == 0
    assert calls == [0, 1, 2]


def test_atomic_so_does_the_checkpoint_that_it_has_committed(
    open_app, postgres_url, clock, cut_off
):
    checkpoints = []

    @thresher.batch(max_wait=0)
    def work(
        items: list[Job],
        connection: psycopg.Connection,
        batch: thresher.BatchContext,
        outcome: thresher.Outcome,
    ):
        checkpoints.append(batch.checkpoint)
        if len(checkpoints) == 1:
            cut_off.append(connection)
            outcome.defer(60, checkpoint="job 1")

    app = open_app(postgres_url, work, clock=clock)
    app.publish(Job(0))
    app.drain()
    clock.advance(60)
    assert app.drain().left == 0
    assert checkpoints == [None, "job 1"]


def test_never_stale_a_message_that_comes_due_during_an_exchange_holds_its_key(
    open_app, postgres_url, monkeypatch
):
    spy, claim = Spy(size=1, concurrency=4, order_by=by_key), Exchange.claim
    app = open_app(postgres_url, spy.handler)

    def claim_late(opened, *arguments):
        monkeypatch.setattr(Exchange, "claim", claim)
        app.publish(Job(1, "key"), delay=0.05)
        eventually(lambda: not app.status()["work"].scheduled)
        app.publish(Job(2, "key"))
        return claim(opened, *arguments)

    monkeypatch.setattr(Exchange, "claim", claim_late)
    app.publish(Job(0, "other"))
    assert app.drain() == Drained(handled=3)
    assert spy.handled.index(1) < spy.handled.index(2)


def test_graceful_a_stop_ends_though_a_call_outlives_the_server(open_app, server, caplog):
    began, may_end = threading.Event(), threading.Event()

    @thresher.handler
    def work(job: Job):
        began.set()
        may_end.wait()

    async def main():
        async with app.running():
            await asyncio.to_thread(began.wait)
            server.crash()
            await asyncio.to_thread(eventually, lambda: "keeps trying" in caplog.text)
            may_end.set()

    app = open_app(f"{postgres.with_new_schema(server.url)}&connect_timeout=2", work)
    app.publish(Job(0))
    asyncio.run(main())
    server.start()
    assert eventually(lambda: app.status()["work"]).pending == 1
