"""A replay or a discard, on a thread, because a million letters outlast a request."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from thresher.core.errors import error_text

log = logging.getLogger("thresher")

# A request waits this long for its job, and then the pages show its progress.
PATIENCE = 2.0
REMEMBERED = 120


@dataclass
class Job:
    action: str
    total: int
    done: int = 0
    running: bool = False
    error: str | None = None


class Jobs:
    """Each step of a job is a transaction, so a server that stops halfway loses nothing."""

    def __init__(self) -> None:
        self._long: list[tuple[Job, float]] = []
        self._lock = threading.Lock()

    def start(self, job: Job, steps: Iterable[int]) -> bool:
        """Says whether the job has ended already. If not, it is among `long()`."""
        job.running = True
        thread = threading.Thread(
            target=_work, args=(job, steps), name="thresher-dashboard", daemon=True
        )
        thread.start()
        thread.join(PATIENCE)
        if not thread.is_alive():
            return True
        with self._lock:
            self._long.append((job, time.monotonic()))
        return False

    def long(self) -> list[Job]:
        """Those that are running, or have lately ended."""
        with self._lock:
            now = time.monotonic()
            self._long = [
                (job, now if job.running else seen)
                for job, seen in self._long
                if job.running or now < seen + REMEMBERED
            ]
            return [job for job, _ in self._long]


def _work(job: Job, steps: Iterable[int]) -> None:
    try:
        for count in steps:
            job.done += count
    except Exception as error:
        log.exception("The dashboard's %s stopped.", job.action)
        job.error = error_text(error)
    finally:
        job.running = False
