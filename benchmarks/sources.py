"""From a broker, through Thresher's SQLite store, to the handler. A plain client publishes."""

import uuid

import amqp
from redis import Redis

from benchmarks import engine
from benchmarks.places import rabbitmq_channel
from benchmarks.workload import Event, Place, check, encode, events

GROUP = "bench"


def fill(place: Place, count: int) -> None:
    (_fill_redis if place.redis else _fill_rabbitmq)(place, count)


def drain(place: Place, count: int) -> dict[str, float]:
    return (_drain_redis if place.redis else _drain_rabbitmq)(place, count)


def _fill_redis(place: Place, count: int) -> None:
    with Redis.from_url(place.redis) as client, client.pipeline(transaction=False) as pipeline:
        for event in events(count):
            pipeline.xadd(place.name, {"body": encode(event)})
            if len(pipeline) == 5_000:
                pipeline.execute()
        pipeline.execute()


def _drain_redis(place: Place, count: int) -> dict[str, float]:
    from thresher.brokers.redis import Source

    source = Source(place.redis, place.name, Event, group=GROUP)
    figures = engine.drain(place, count, sources=[source])
    with Redis.from_url(place.redis) as client:
        check(client.xpending(place.name, GROUP)["pending"], 0, "entries not acknowledged")
    return figures


def _fill_rabbitmq(place: Place, count: int) -> None:
    with rabbitmq_channel(place.rabbitmq) as channel:
        channel.queue_declare(place.name, durable=True, auto_delete=False)
        for event in events(count):
            # Persistent and with an id, as Celery's are. So Thresher pays for dropping repeats.
            message = amqp.Message(encode(event), delivery_mode=2, message_id=str(uuid.uuid4()))
            channel.basic_publish(message, routing_key=place.name)
        while channel.queue_declare(place.name, passive=True).message_count < count:
            pass


def _drain_rabbitmq(place: Place, count: int) -> dict[str, float]:
    from thresher.brokers.rabbitmq import Source

    figures = engine.drain(place, count, sources=[Source(place.rabbitmq, place.name, Event)])
    with rabbitmq_channel(place.rabbitmq) as channel:
        check(channel.queue_declare(place.name, passive=True).message_count, 0, "messages left")
    return figures
