"""celery-batches on RabbitMQ: late acks, prefetch above the batch size, no results or gossip."""

import os
import signal
import threading
import time
import warnings
from dataclasses import asdict

from celery import Celery, Task, signals
from celery.exceptions import SecurityWarning
from celery.worker.consumer import Consumer
from celery_batches import Batches, SimpleRequest

from benchmarks.workload import SIZE, Event, Place, Tally, events


def build(place: Place, tally: Tally | None = None) -> tuple[Celery, Task]:
    app = Celery(broker=place.rabbitmq)
    app.conf.update(
        task_default_queue=place.name,
        task_ignore_result=True,
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
    )

    @app.task(name="handle", base=Batches, flush_every=SIZE, flush_interval=1, acks_late=True)
    def handle(requests: list[SimpleRequest]) -> None:
        tally.handle([Event(**request.kwargs) for request in requests])

    return app, handle


def fill(place: Place, count: int) -> None:
    app, task = build(place)
    with app.producer_or_acquire() as producer:
        for event in events(count):
            task.apply_async(kwargs=asdict(event), producer=producer)
        while producer.channel.queue_declare(place.name, passive=True).message_count < count:
            pass


def work(place: Place, tally: Tally) -> int:
    app, _ = build(place, tally)

    def stop_when_done() -> None:
        tally.wait()
        time.sleep(0.5)  # for the last acknowledgements
        os.kill(os.getpid(), signal.SIGTERM)

    @signals.worker_ready.connect
    def ready(sender: Consumer, **_: object) -> None:
        sender.timer.call_repeatedly(0.1, lambda: None)  # an idle loop is slow to see a signal
        threading.Thread(target=stop_when_done, daemon=True).start()

    warnings.simplefilter("ignore", SecurityWarning)  # about running as root, as in a container
    # The solo pool spares each batch a trip to a child process.
    app.Worker(
        pool="solo",
        concurrency=1,
        loglevel="CRITICAL",
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
    with app.connection() as connection:
        return connection.channel().queue_declare(place.name, passive=True).message_count
