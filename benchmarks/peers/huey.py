"""huey on SQLite. It has no batches, and deletes a task before running it: one commit for each."""

from collections.abc import Callable

from huey import SqliteHuey

from benchmarks.workload import Event, Place, Tally, events


def build(place: Place, fsync: bool, tally: Tally | None = None) -> tuple[SqliteHuey, Callable]:
    huey = SqliteHuey(filename=place.sqlite, fsync=fsync, results=False, cache_mb=16)

    @huey.task()
    def handle(event: Event) -> None:
        tally.handle([event])

    return huey, handle


def fill(place: Place, count: int) -> None:
    _, send = build(place, fsync=False)  # not timed
    for event in events(count):
        send(event)


def work(place: Place, tally: Tally) -> int:
    huey, _ = build(place, fsync=True, tally=tally)
    consumer = huey.create_consumer(workers=1, periodic=False, check_worker_health=False)
    consumer.start()
    tally.wait()
    consumer.stop(graceful=True)
    return huey.pending_count()
