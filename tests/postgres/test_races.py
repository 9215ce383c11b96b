"""Moments that are too short to meet by chance, held open."""

import asyncio
import threading

import psycopg

import thresher
from tests.support import postgres
from tests.support.messages import Job, Spy, by_key
from tests.support.processes import eventually
from thresher import Drained
from thresher.stores.postgres.connection import Connection
from thresher.stores.queue.exchange import Exchange


def test_atomic_a_handlers_commit_whose_reply_is_lost_stands(
    open_app, postgres_url, clock, monkeypatch
):
    calls, doomed, commit = [], [], Connection.commit

    @thresher.handler(order_by=by_key)
    def work(job: Job, connection: psycopg.Connection):
        calls.append(job.n)
        doomed.extend([connection] if job.n == 0 else [])

    def lose_the_reply(connection):
        commit(connection)
        if connection in doomed:
            connection.pgconn.finish()
            raise psycopg.OperationalError("server closed the connection")

    monkeypatch.setattr(Connection, "commit", lose_the_reply)
    app = open_app(postgres_url, work, clock=clock)
    app.publish_many([Job(n, "key") for n in range(3)])
    assert app.drain().left == 0
    assert calls == [0, 1, 2]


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
