"""PgQueuer as its tuning guide has it: one asyncpg connection, uvloop, its autovacuum settings.

It fetches 500 jobs at a time and calls the handler once for each. Durability is the default.
"""

import asyncio

import asyncpg
import uvloop
from pgqueuer.db import AsyncpgDriver
from pgqueuer.models import Job
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries

from benchmarks.workload import SIZE, Place, Tally, decode, encode, events


def fill(place: Place, count: int) -> None:
    async def run() -> None:
        connection = await asyncpg.connect(place.postgres)
        queries = Queries(AsyncpgDriver(connection))
        await queries.install()
        await queries.optimize_autovacuum()
        await queries.enqueue(["handle"] * count, list(map(encode, events(count))), [0] * count)
        await connection.close()

    uvloop.run(run())


def work(place: Place, tally: Tally) -> int:
    async def run() -> int:
        connection = await asyncpg.connect(place.postgres)
        queries = Queries(AsyncpgDriver(connection))
        manager = QueueManager(queries)

        @manager.entrypoint("handle")
        async def handle(job: Job) -> None:
            tally.handle([decode(job.payload)])

        running = asyncio.create_task(manager.run(batch_size=SIZE))
        await asyncio.to_thread(tally.wait)
        manager.shutdown.set()
        await running
        left = sum(row.count for row in await queries.queue_size())
        await connection.close()
        return left

    return uvloop.run(run())
