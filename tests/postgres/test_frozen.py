"""A worker that is frozen inside a transaction holds up the others for its lease, and no longer."""

import os
import signal
import sys

import pytest

from tests.support import own, postgres
from tests.support.processes import eventually

WORKER = """
    import asyncio, dataclasses, signal, sys, psycopg, thresher
    from thresher.stores.postgres.database import Postgres
    from thresher.stores.postgres.transaction import PostgresTransaction

    url, freeze_after = sys.argv[1:]
    counter = url.rpartition("schema=")[2] + "_counter"

    def reached(point):
        global freeze_after
        if point == freeze_after:
            freeze_after = None
            signal.raise_signal(signal.SIGSTOP)

    def send(self, name, /, send=PostgresTransaction.send, **parameters):
        rows = send(self, name, **parameters)
        rows()
        if name != "renew_worker" or opened:
            reached(name)
        return rows

    def settings(self, timeout, settings=Postgres._settings, **others):
        return settings(self, 3600, **others)  # so that the server's own timeout does not end it

    opened, PostgresTransaction.send, Postgres._settings = False, send, settings

    @dataclasses.dataclass
    class Note:
        number: int

    @thresher.handler
    def count(note: Note, db: psycopg.Connection):
        db.execute(f"UPDATE {counter} SET total = total + 1")
        reached("handler")

    async def main():
        global opened
        app = thresher.App([count], store=url, lease=1)
        app.publish_many(map(Note, range(12)))
        async with app.running():
            opened = True
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("point", "forgotten"),
    [
        ("add_leases", False),  # with the queue's lock
        ("purge_scopes", False),  # the same, on another thread
        ("handler", False),  # with the lock on the counter's row
        ("handler", True),  # the same, and already given up for dead once
        ("remove", False),  # with both
        ("renew_worker", False),  # with the lock on its own row
    ],
)
def test_a_frozen_worker_does_not_stall_the_others(project, postgres_url, point, forgotten):
    schema = postgres.schema_of(postgres_url)
    own.run(postgres_url, f"CREATE TABLE {schema}_counter AS SELECT 0 AS total")
    project.write("worker.py", WORKER)
    frozen = project.start(sys.executable, "worker.py", postgres_url, point)
    assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1]), project.lines("log")
    if forgotten:
        renewing = f"SELECT pid FROM pg_locks WHERE relation = '{schema}.workers'::regclass"
        ending = f"SELECT pg_terminate_backend(pid) FROM ({renewing}) AS renewing"
        own.run(postgres_url, ending, f"DELETE FROM {schema}.workers")
    project.start(sys.executable, "worker.py", postgres_url, "nowhere")

    def state():
        counts = (
            f"(SELECT count(*) FROM {schema}.messages), (SELECT count(*) FROM {schema}.workers)"
        )
        return own.run(postgres_url, f"SELECT total, {counts} FROM {schema}_counter")[0]

    eventually(lambda: state() == (24, 0, 1), timeout=30)
    frozen.send_signal(signal.SIGCONT)
    eventually(lambda: state() == (24, 0, 2))  # it is back at work, and has counted nothing twice
