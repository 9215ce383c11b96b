"""An action on many messages, on a thread, because a million of them outlast a request."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from thresher.core.errors import ThresherError, error_text, printable
from thresher.filters import OnStep

log = logging.getLogger("thresher")

# A request waits this long for its job, and then the pages show its progress.
PATIENCE = 2.0
# The same request within this time of a job's end is a double click, and shares the job.
DOUBLE_CLICK = 5.0
REMEMBERED = 120

# It tells its argument the count of each step.
Work = Callable[[OnStep], object]


@dataclass
class Job:
    action: str
    total: int
    done: int = 0
    paused: int = 0  # of `total`, those that it leaves because they wait for `resume`
    due: int = 0  # and those that a retry found to be due already
    error: str | None = None
    is_long: bool = False
    ended_at: float | None = 0  # None while it runs
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def running(self) -> bool:
        return self.ended_at is None

    def add(self, count: int) -> None:
        self.done += count

    def is_within(self, seconds: float) -> bool:
        """Whether it runs, or ended no longer ago than this."""
        return self.ended_at is None or time.monotonic() < self.ended_at + seconds


class Jobs:
    """Each step of a job is a transaction, so a server that stops halfway loses nothing."""

    def __init__(self) -> None:
        self._jobs: dict[Hashable, Job] = {}
        self._lock = threading.Lock()

    def run(self, request: Hashable, plan: Callable[[], tuple[Job, Work]]) -> Job:
        """Start the job, and wait a little for its end. If it is long, it is among `long()`."""
        with self._lock:
            self._jobs = {key: job for key, job in self._jobs.items() if job.is_within(REMEMBERED)}
            job = self._jobs.get(request)
            if job is None or job.error or not job.is_within(DOUBLE_CLICK):
                job, work = plan()
                job.ended_at, self._jobs[request] = None, job
                threading.Thread(
                    target=_work, args=(job, work), name="thresher-dashboard", daemon=True
                ).start()
        if not job.ended.wait(PATIENCE):
            job.is_long = True
        return job

    def long(self) -> list[Job]:
        """Those that are running, or have lately ended."""
        jobs = list(self._jobs.values())  # with no lock, which a plan may hold for seconds
        return [job for job in jobs if job.is_long and job.is_within(REMEMBERED)]


def _work(job: Job, work: Work) -> None:
    try:
        work(job.add)
    except Exception as error:
        job.error = error_text(error)
        # Our own errors say it all, and their cause may be a hook's error that quotes a message.
        log.error(
            "The dashboard's %s stopped. %s", job.action, printable(job.error),
            exc_info=not isinstance(error, ThresherError),
        )  # fmt: skip
    finally:
        job.ended_at = time.monotonic()
        job.ended.set()
