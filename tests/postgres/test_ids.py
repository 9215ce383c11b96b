"""A publish waits for an open transaction that has published the same id. Nothing else does."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import thresher
from tests.support.messages import Job, Spy, jobs
from tests.support.postgres import without_schema
from tests.support.processes import eventually


@pytest.fixture
def mine(postgres_url):
    with psycopg.connect(without_schema(postgres_url)) as connection:
        yield connection


def is_waited_for(connection):
    waiting = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    return connection.execute(waiting).fetchone()


def test_other_publishers_pass_one_that_waits(open_app, postgres_url, mine):
    app = open_app(postgres_url, Spy().handler)
    app.publish(Job(0), id="x", connection=mine)
    with ThreadPoolExecutor() as threads:
        repeat = threads.submit(app.publish, Job(1), id="x")
        eventually(lambda: is_waited_for(mine))
        app.publish(Job(2))
        assert not repeat.done()
        mine.commit()
    assert (repeat.result(), app.drain().handled) == ("x", 2)


def test_other_async_publishers_pass_one_that_waits(open_app, postgres_url, mine):
    async def main():
        repeat = asyncio.create_task(app.publish_async(Job(1), id="x"))
        await app.publish_async(Job(2))
        assert not repeat.done()
        mine.rollback()
        await repeat

    spy = Spy()
    app = open_app(postgres_url, spy.handler)
    app.publish(Job(0), id="x", connection=mine)
    asyncio.run(main())
    app.drain()
    assert sorted(spy.handled) == [1, 2]


def test_a_queue_moves_while_a_follow_up_waits(open_app, postgres_url, mine):
    handled = []

    @thresher.handler
    def work(job: Job, outcome: thresher.Outcome):
        if job.n == 1:
            outcome.publish(Job(-1), id="x")
        handled.append(job.n)

    async def main():
        async with app.running():
            await asyncio.to_thread(eventually, lambda: is_waited_for(mine))
            await app.publish_async(Job(2))
            await asyncio.to_thread(eventually, lambda: 2 in handled, 20)
            mine.commit()

    app = open_app(postgres_url, work)
    app.publish(Job(0), id="x", connection=mine)
    app.publish(Job(1))
    asyncio.run(main())
    app.drain()
    assert sorted(handled) == [0, 1, 2]


def test_transactions_that_wait_for_an_id_leave_its_holder_a_thread(open_app, postgres_url):
    async def request(n):
        async with await psycopg.AsyncConnection.connect(without_schema(postgres_url)) as own:
            await app.publish_async(Job(-1), id="x", connection=own)
            await app.publish_async(Job(n), connection=own)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await asyncio.gather(*map(request, range(5)))

    app = open_app(postgres_url, Spy().handler)
    asyncio.run(main())
    assert app.drain().handled == 6


def test_bulk_publishes_of_the_same_ids_in_opposite_orders_both_succeed(open_app, postgres_url):
    app = open_app(postgres_url, Spy().handler)

    def load(messages):
        return len(app.publish_many(messages, id=lambda job: str(job.n)))

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(load, [jobs(8000), jobs(8000)[::-1]])) == [8000, 8000]
    assert app.status()["work"].waiting == 8000
