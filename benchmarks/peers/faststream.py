"""FastStream on a Redis stream with a consumer group: msgspec, hiredis, uvloop and no log."""

import asyncio

import uvloop
from fast_depends.msgspec import MsgSpecSerializer
from faststream.redis import RedisBroker, StreamSub
from redis import Redis

from benchmarks.workload import SIZE, Event, Place, Tally, encode, events

GROUP = "bench"


def fill(place: Place, count: int) -> None:
    async def run() -> None:
        broker = RedisBroker(place.redis, logger=None)
        client = await broker.connect()
        await client.xgroup_create(place.name, GROUP, id="0", mkstream=True)
        async with client.pipeline(transaction=False) as pipeline:
            for event in events(count):
                await broker.publish(encode(event), stream=place.name, pipeline=pipeline)
                if len(pipeline) == 5_000:
                    await pipeline.execute()
            await pipeline.execute()
        await broker.stop()

    uvloop.run(run())


def work(place: Place, tally: Tally, reclaim: bool = False) -> int:
    broker = RedisBroker(place.redis, logger=None, serializer=MsgSpecSerializer())

    async def handle(items: list[Event]) -> None:
        tally.handle(items)

    stream = {"stream": place.name, "group": GROUP, "batch": True, "max_records": SIZE}
    broker.subscriber(stream=StreamSub(**stream, consumer="worker"))(handle)
    if reclaim:  # a second subscriber takes over what stays pending, an entry at a time
        broker.subscriber(stream=StreamSub(**stream, consumer="rescue", min_idle_time=100))(handle)

    async def run() -> None:
        await broker.start()
        await asyncio.to_thread(tally.wait)
        await broker.stop()

    uvloop.run(run())
    with Redis.from_url(place.redis) as client:
        [group] = client.xinfo_groups(place.name)
        unread = client.xrange(place.name, min=b"(" + group["last-delivered-id"])
        return group["pending"] + len(unread)
