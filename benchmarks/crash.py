"""How many finished calls one `kill -9` leaves unrecorded, so that they run again."""

import mmap
import threading
import time
from contextlib import nullcontext
from random import Random

from benchmarks import singles
from benchmarks.children import killed_afterwards
from benchmarks.distance import far_from
from benchmarks.engine import open_app, warm_up
from benchmarks.processes import pending, serve
from benchmarks.workload import Event, Place

CALL_SECONDS = 0.002
KILLS = 7
LAST_COMMIT = 0.1  # seconds, for what a worker sent before it died to reach the store

fill = singles.fill


def kill(place: Place, count: int, far: bool) -> dict[str, float]:
    """Kill one busy worker after another, and give the most that one left."""
    finished, random, repeats = mmap.mmap(-1, count), Random(0), []

    def handle(event: Event) -> None:
        time.sleep(CALL_SECONDS)
        finished[event.number] += 1

    def calls() -> int:
        return sum(bytes(finished))

    def work() -> None:
        with open_app(reached, *handlers) as app:
            serve(app, threading.Event().wait)

    handlers = singles.handlers(handle)
    warm_up()
    with far_from(place) if far else nullcontext(place) as reached:
        for _ in range(KILLS):
            goal = calls() + random.uniform(0.5, 1) * count / (2 * KILLS)
            with killed_afterwards(work):
                while calls() < goal:
                    time.sleep(0.01)
            time.sleep(LAST_COMMIT)
            with open_app(place, *handlers) as app:
                repeats.append(calls() - (count - pending(app)) - sum(repeats))
    return {"repeats": max(repeats)}
