"""pgmq through its Python client. It has no worker, so this is the loop that a user writes."""

import time
from dataclasses import asdict

import psycopg
from pgmq import PGMQueue
from pgmq.install import install_pgmq_from_sql
from psycopg_pool import ConnectionPool

from benchmarks.workload import SIZE, Event, Place, PoisonError, Tally, events

QUEUE = "events"


def pool_for(place: Place) -> ConnectionPool:
    # Autocommit spares each call a BEGIN and a COMMIT.
    return ConnectionPool(place.postgres, min_size=1, kwargs={"autocommit": True}, open=False)


def fill(place: Place, count: int) -> None:
    # The extension is this same SQL, so its absence from the server costs nothing.
    with psycopg.connect(place.postgres) as connection:
        install_pgmq_from_sql(conn=connection)
    with pool_for(place) as pool:
        client = PGMQueue(pool=pool, init_extension=False)
        client.create_queue(QUEUE)
        client.send_batch(QUEUE, [asdict(event) for event in events(count)])


def work(place: Place, tally: Tally) -> int:
    with pool_for(place) as pool:
        client = PGMQueue(pool=pool, init_extension=False)
        while not tally.finished():
            if not (batch := client.read_batch(QUEUE, vt=1, batch_size=SIZE)):
                time.sleep(0.05)
                continue
            try:
                tally.handle([Event(**message.message) for message in batch])
            except PoisonError:
                continue  # the batch comes back after its visibility timeout
            client.delete_batch(QUEUE, [message.msg_id for message in batch])
        return client.metrics(QUEUE).queue_length
