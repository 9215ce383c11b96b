"""Nothing reaches the real store: here, a file that must never come to exist."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import thresher
from thresher.testing import Sandbox


@dataclass
class Order:
    n: int


@thresher.batch
async def accept(items: list[Order], batch: thresher.BatchContext):
    assert batch.state in (None, asyncio.get_running_loop())


@pytest.fixture
def app(tmp_path, sqlite_url):
    yield thresher.App([accept], store=sqlite_url)
    assert not list(tmp_path.glob("store.db*"))


def test_every_way_to_publish_stays_in_memory(app):
    publish = app.publish  # as a module might have kept it
    with Sandbox() as sandbox, ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, map(Order, range(8))))
        app.close()
        app.publish_many([Order(8)])
        asyncio.run(app.publish_async(Order(9)))
        asyncio.run(app.publish_many_async([Order(10)]))
        test = sandbox.harness(app)
        assert sorted(order.n for order in test.published) == list(range(11))
        assert test.drain().handled == 11


def test_the_store_from_the_environment_is_not_used(app, sqlite_url, monkeypatch):
    monkeypatch.setenv("THRESHER_STORE", sqlite_url)
    with Sandbox() as sandbox:
        later = thresher.App([accept])
        later.publish(Order(1))
        assert sandbox.harness(later).published == [Order(1)]
        assert sandbox.harness(app).published == []


def test_an_open_store_is_left_alone_and_given_back(open_app, url):
    app = open_app(url, accept)
    app.publish(Order(1))
    with Sandbox() as sandbox:
        test = sandbox.harness(app)
        test.publish(Order(2), Order(3))
        app.close()
        assert test.drain().handled == 2
        test.publish(Order(4))
    with pytest.raises(thresher.ConfigError, match="test has ended"):
        test.drain()
    with pytest.raises(thresher.ConfigError, match="test has ended"):
        test.publish(Order(5))
    assert app.drain().handled == 1


def test_the_callers_connection_is_not_written_to(open_app, tmp_path, sqlite_url):
    app = open_app(sqlite_url, accept)
    with closing(sqlite3.connect(tmp_path / "store.db")) as db, Sandbox() as sandbox:
        app.publish(Order(1), connection=db)
        app.publish_many([Order(2)], connection=db)
        asyncio.run(app.publish_async(Order(3), connection=db))
        asyncio.run(app.publish_many_async([Order(4)], connection=db))
        db.commit()
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == []
        assert sandbox.harness(app).drain().handled == 4


def test_the_harnesss_connection_rolls_back(app):
    with Sandbox() as sandbox:
        test = sandbox.harness(app)
        for n, end in enumerate(["ROLLBACK", "COMMIT"]):
            test.connection.execute("BEGIN")
            app.publish(Order(n), connection=test.connection)
            test.connection.execute(end)
        assert test.published == [Order(1)]


def test_a_fastapi_lifespan_lends_its_loop_and_starts_no_worker(app):
    entered = []

    @asynccontextmanager
    async def own_lifespan(app):
        entered.append(app)
        yield asyncio.get_running_loop()

    app.runtime.lifespan = own_lifespan

    @asynccontextmanager
    async def lifespan(api):
        async with app.running():
            await app.publish_async(Order(0))
            yield

    api = FastAPI(lifespan=lifespan)

    @api.post("/")
    def order():
        return app.publish(Order(1))

    with Sandbox() as sandbox, TestClient(api) as client:
        client.post("/").raise_for_status()
        assert "thresher-worker" not in [thread.name for thread in threading.enumerate()]
        test = sandbox.harness(app)
        test.advance(1)
        assert [call.items for call in test.calls] == [[Order(0), Order(1)]]
    assert entered == [app]


def test_a_drain_that_would_block_the_running_loop_is_refused(app):
    async def main():
        async with app.running():
            await app.publish_async(Order(1))
            with pytest.raises(thresher.ConfigError, match="drain_async"):
                app.drain()
            return await app.drain_async()

    with Sandbox():
        assert asyncio.run(main()).handled == 1


@pytest.mark.parametrize(
    "publish",
    [
        lambda app: app.publish(Order(1)),
        lambda app: asyncio.run(app.publish_many_async([Order(1)])),
    ],
)
def test_a_thread_that_outlives_its_test_is_refused(app, publish):
    with ThreadPoolExecutor(1) as pool:
        with Sandbox():
            pool.submit(publish, app).result()
        with pytest.raises(thresher.ConfigError, match="outlived"):
            pool.submit(publish, app).result()
        with Sandbox() as sandbox:
            pool.submit(publish, app).result()
            assert sandbox.harness(app).published == [Order(1)]
