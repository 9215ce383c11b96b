"""A worker process as its supervisor sees it, and what it sends on their pipe."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from thresher.stores.queue.batches import new_id
from thresher.stores.queue.leases import Phase
from thresher.worker.context import Contact
from thresher.worker.totals import Drained

PULSE_INTERVAL = 0.5


class Ready(NamedTuple):
    """What a worker sends once it has entered its lifespans and reached its store."""

    url: str
    store: str
    handlers: list[str]
    lease: float
    pending: int
    has_log_handlers: bool  # the app has set up logging of its own


class Pulse(NamedTuple):
    counts: Drained
    hung: list[str]  # leases whose calls have outlasted their timeout
    finished: bool = False  # with its calls, but for those that are hung
    phase: Phase = Phase.WORKING
    store_answers: bool = True
    due_apart: Sequence[str] = ()  # queues with a batch due that needs a process of its own
    contact: Contact | None = None


class Ending(NamedTuple):
    """The worker is to be killed if it takes longer to exit. The app's code may never let it."""

    seconds: float


class Failure(NamedTuple):
    text: str


# Runs in the new process, given the worker's id, the contact that it carries on, its `apart`, and
# its end of the pipe. It must make itself the leader of a process group.
Entry = Callable[[str, Contact | None, str | None, Connection], None]


class WorkerProcess:
    """Making one starts it. With `apart`, it runs only that queue's batches that need a process."""

    def __init__(self, entry: Entry, contact: Contact | None, apart: str | None = None) -> None:
        self.id, self.apart = new_id(), apart
        self.heard_at = time.monotonic()
        self.ready_at: float | None = None
        self.kill_at = math.inf
        self.pulse = Pulse(Drained(), [])
        self.failure: str | None = None
        self.is_replaced = self.is_told_to_stop = False
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=entry, args=(self.id, contact, apart, theirs))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def messages(self) -> Iterator[object]:
        """Those that have come."""
        try:
            while not self.pipe.closed and self.pipe.poll():
                message = self.pipe.recv()
                self.heard_at = time.monotonic()
                yield message
        except (EOFError, OSError):
            self.pipe.close()

    def is_silent_for(self, seconds: float) -> bool:
        if self.ready_at is None or time.monotonic() < self.heard_at + seconds:
            return False
        # Ctrl-Z stops this process too, so give the worker a moment to wake as well.
        return self.pipe.closed or not self.pipe.poll(2 * PULSE_INTERVAL)

    def signal_group(self, number: int) -> None:
        """The worker, and whatever its handlers have started."""
        assert self.pid
        with suppress(ProcessLookupError, PermissionError):  # none is left, or only zombies
            os.killpg(self.pid, number)

    def describe_end(self) -> str:
        if (code := self.process.exitcode) is not None and code < 0:
            return f"it was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"it exited with code {code}"
