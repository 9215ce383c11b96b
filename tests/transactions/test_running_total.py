"""Exactly once: a sum that would show any message counted twice, or not at all."""

import os
import random
import signal
import sys
import time
from dataclasses import dataclass

import pytest

import thresher
from tests.support import own
from tests.support.processes import eventually

ROUNDS = 100 if os.environ.get("THRESHER_SOAK") else 3
LEASE = 1
PER_ROUND = 100

BANK = """
    import asyncio, dataclasses, os, sqlite3, sys, time, psycopg, thresher

    url = os.environ["THRESHER_STORE"]
    Connection = sqlite3.Connection if url.startswith("sqlite") else psycopg.Connection

    @dataclasses.dataclass
    class Deposit:
        amount: int

    @dataclasses.dataclass
    class Booked:
        amount: int

    def add(name, items):
        with open("calls", "a") as calls:
            calls.write(f"{os.getpid()}\\n")
        return (
            f"UPDATE totals SET total = total + {sum(item.amount for item in items)}, "
            f"calls = calls + 1 WHERE name = '{name}'"
        )

    @thresher.batch(size=20, max_wait=0, concurrency=2)
    def book(items: list[Deposit], db: Connection, outcome: thresher.Outcome):
        db.execute(add("book", items))
        for item in items:
            outcome.publish(Booked(item.amount))
        time.sleep(0.01)

    if Connection is sqlite3.Connection:
        @thresher.batch(size=20, max_wait=0)
        def audit(items: list[Booked], db: Connection):
            db.execute(add("audit", items))
    else:
        @thresher.batch(size=20, max_wait=0)
        async def audit(items: list[Booked], db: psycopg.AsyncConnection):
            await db.execute(add("audit", items))

    app = thresher.App([book, audit], lease=float(sys.argv[1]))

    async def work():
        async with app.running():
            await asyncio.Event().wait()

    asyncio.run(work())
"""


@dataclass
class Deposit:
    amount: int


@thresher.batch
def book(items: list[Deposit]):
    """Stands in for the workers' handler, so that this process can publish."""


@pytest.mark.soak
def test_atomic_total_stays_exact_while_workers_are_killed_and_frozen(
    project, shared_url, open_app
):
    seed = random.randrange(2**32)
    print(f"seed {seed}")
    chance = random.Random(seed)
    own.run(
        shared_url,
        "CREATE TABLE totals (name text, total bigint, calls integer)",
        "INSERT INTO totals VALUES ('book', 0, 0), ('audit', 0, 0)",
    )
    project.env["THRESHER_STORE"] = shared_url
    project.write("bank.py", BANK)
    app, workers, expected = open_app(shared_url, book), {}, 0

    for number in range(ROUNDS):
        while len(workers) < 3:
            worker = project.start(sys.executable, "bank.py", str(LEASE))
            workers[worker.pid] = worker
        seen = len(project.lines("calls"))
        amounts = [chance.randrange(1, 10**6) for _ in range(PER_ROUND)]
        expected += sum(amounts)
        app.publish_many(map(Deposit, amounts))
        # Strike a worker that has just begun a call: in it, in its commit, or in its next claim.
        [pid, *_] = eventually(lambda seen=seen: project.lines("calls")[seen:][::-1])
        time.sleep(chance.uniform(0, 0.02))
        if number % 2:
            project.kill(workers.pop(int(pid)))
        else:
            workers[int(pid)].send_signal(signal.SIGSTOP)
            time.sleep(chance.uniform(0.5, 2.5) * LEASE)
            workers[int(pid)].send_signal(signal.SIGCONT)

    eventually(lambda: app.runtime.store.count_pending(["book", "audit"]) == 0, timeout=120)
    assert own.run(shared_url, "SELECT total FROM totals") == [(expected,), (expected,)]
    assert app.dead_letters.count() == 0
    [(committed,)] = own.run(shared_url, "SELECT sum(calls) FROM totals")
    undone = len(project.lines("calls")) - committed
    print(f"{ROUNDS} strikes; {committed} calls committed, {undone} rolled back")
    assert undone >= ROUNDS // 10, "the strikes missed the calls"
