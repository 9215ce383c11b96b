"""What goes on while a queue's lock is held, and what a worker that dies meanwhile leaves."""

import os
import random
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
import pytest

import thresher
from tests.support import own, postgres
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.processes import eventually
from tests.support.working import working
from thresher.stores.postgres.transaction import lock_number

SOON = 15  # well before a wait for the lock would time out

WORKER = """
    import asyncio, dataclasses, os, pathlib, sys, time, psycopg, thresher

    @dataclasses.dataclass
    class Job:
        n: int
        key: str

    @thresher.batch(size=2, max_wait=0, concurrency=2, order_by=lambda job: job.key)
    def work(items: list[Job], db: psycopg.Connection):
        with open("calls", "a") as calls:
            calls.write(f"{os.getpid()}\\n")
        while pathlib.Path("hold").exists():
            time.sleep(0.005)
        for job in items:
            db.execute(f"INSERT INTO {sys.argv[1]} (n) VALUES (%s)", [job.n])
        time.sleep(0.01)

    async def main():
        async with thresher.App([work], lease=1).running():
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@dataclass
class Other:
    n: int


@contextmanager
def locked(url, queue):
    with own.connect(url) as connection:
        number = lock_number(postgres.schema_of(url), queue)
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [number])
        yield


class Written:
    """The test's own table, to which handlers add their jobs' numbers."""

    def __init__(self, url):
        self._url, self.table = url, f"written_{postgres.schema_of(url)}"
        own.run(url, f"CREATE TABLE {self.table} (turn serial, n integer)")

    def __call__(self):
        return [n for (n,) in own.run(self._url, f"SELECT n FROM {self.table} ORDER BY turn")]


@pytest.fixture
def written(postgres_url):
    return Written(postgres_url)


@pytest.fixture
def start_worker(project, postgres_url, written):
    project.env["THRESHER_STORE"] = postgres_url
    project.write("worker.py", WORKER)
    return lambda: project.start(sys.executable, "worker.py", written.table)


@pytest.mark.parametrize("waits_to", ["claim", "settle"])
def test_a_locked_queue_holds_up_no_other(open_app, postgres_url, waits_to):
    is_locked, others = threading.Event(), []
    spy = Spy(lambda _: is_locked.wait(60), max_wait=0)

    @thresher.handler
    def other(message: Other):
        others.append(message.n)

    app = open_app(postgres_url, spy.handler, other)
    with working(app):
        if waits_to == "settle":
            app.publish(Job(0))
            eventually(lambda: spy.calls)
        with locked(postgres_url, "work"):
            is_locked.set()
            app.publish(Job(1))
            for n in range(10):
                app.publish(Other(n))
                eventually(lambda: app.status()["other"].pending == 0, SOON)
            assert 1 not in spy.handled
        eventually(lambda: app.status()["work"].pending == 0)
    assert others == list(range(10))
    assert spy.handled == ([0, 1] if waits_to == "settle" else [1])


@pytest.mark.parametrize("order_by", [None, by_key], ids=["plain", "order_by"])
def test_atomic_a_call_with_a_connection_commits_while_its_queue_is_locked(
    open_app, postgres_url, written, order_by
):
    began, is_locked, followed = threading.Event(), threading.Event(), []

    @thresher.handler(order_by=order_by)
    def work(job: Job, db: psycopg.Connection, outcome: thresher.Outcome):
        began.set()
        db.execute(f"INSERT INTO {written.table} (n) VALUES (%s)", [job.n])
        outcome.publish(Other(job.n))
        is_locked.wait(60)

    @thresher.handler
    def follow(message: Other):
        followed.append(message.n)

    app = open_app(postgres_url, work, follow)
    app.publish(Job(0, "key"))
    with working(app):
        assert began.wait(60)
        with locked(postgres_url, "work"):
            app.publish(Job(1, "key"))
            is_locked.set()
            eventually(lambda: written() and followed, SOON)
            assert (written(), followed, app.status()["work"].pending) == ([0], [0], 1)
        eventually(lambda: len(followed) == 2, SOON)
    assert (written(), followed) == ([0, 1], [0, 1])


def test_never_stale_a_key_moves_on_if_its_worker_dies_between_a_commit_and_the_lock(
    project, open_app, postgres_url, written, start_worker
):
    app = open_app(postgres_url, Spy(order_by=by_key).handler)
    project.write("hold", "")
    workers = {worker.pid: worker for worker in (start_worker(), start_worker())}
    app.publish_many(jobs(40, keys=1))
    [pid] = eventually(lambda: project.lines("calls"))
    # Both workers have then had to look past the key's later messages.
    eventually(lambda: len(app.status()["work"].workers) == 2)
    app.publish(Job(100, "another"))
    eventually(lambda: len(project.lines("calls")) == 2)
    with locked(postgres_url, "work"):
        (project.path / "hold").unlink()
        eventually(lambda: 0 in written(), SOON)
        project.kill(workers[int(pid)])
    eventually(lambda: app.status()["work"].pending == 0, SOON)
    assert [n for n in written() if n != 100] == list(range(40))
    assert written().count(100) == 1


def test_never_stale_no_key_is_left_stuck_as_workers_with_connections_are_killed(
    project, open_app, postgres_url, written, start_worker
):
    seed = int(os.environ.get("THRESHER_SEED", 0))
    chance, keys, published = random.Random(seed), 5, 0
    app, workers = open_app(postgres_url, Spy(order_by=by_key).handler), {}
    for _ in range(6):
        while len(workers) < 4:
            worker = start_worker()
            workers[str(worker.pid)] = worker
        seen = len(project.lines("calls"))
        # Each is published by itself, so that some arrive just as their key's call commits.
        for job in jobs(50, keys=keys, start=published):
            app.publish(job)
        published += 50
        callers = eventually(
            lambda at=seen: [p for p in project.lines("calls")[at:] if p in workers]
        )
        time.sleep(chance.uniform(0, 0.03))
        project.kill(workers.pop(callers[-1]))
    eventually(lambda: app.status()["work"].pending == 0, 30)
    numbers = written()
    for key in range(keys):
        assert [n for n in numbers if n % keys == key] == list(range(key, published, keys))
