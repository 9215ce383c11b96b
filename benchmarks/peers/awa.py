"""awa on its queue storage, filled by COPY. It calls the handler once for each job."""

import asyncio

import uvloop
from awa import AsyncClient, Job

from benchmarks.workload import Event, Place, Tally, events

QUEUE = "events"
WORKERS = 1_000  # enough to fill its claims of 512. The default of 50 would hold it back.


def fill(place: Place, count: int) -> None:
    async def run() -> None:
        client = AsyncClient(place.postgres)
        await client.migrate()
        await client.install_queue_storage()  # COPY is refused until this is active
        await client.enqueue_many_copy(list(events(count)), queue=QUEUE)
        await client.close()

    uvloop.run(run())


def work(place: Place, tally: Tally) -> int:
    async def run() -> int:
        client = AsyncClient(place.postgres)

        @client.task(Event, queue=QUEUE)
        async def handle(job: Job) -> None:
            tally.handle([job.args])

        await client.start([(QUEUE, WORKERS)])
        await asyncio.to_thread(tally.wait)
        await client.shutdown()
        await client.flush_admin_metadata()
        left = sum(queue.total_queued for queue in await client.queue_stats())
        await client.close()
        return left

    return uvloop.run(run())
