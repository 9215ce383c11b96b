"""Keeps worker processes running. It never imports the user's code, so that code cannot harm it."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from thresher.clock import Clock
from thresher.core.errors import StoreError, ThresherError
from thresher.stores import open_store
from thresher.stores.queue.batches import new_id
from thresher.stores.queue.leases import retire
from thresher.stores.store import Store
from thresher.worker.records import log
from thresher.worker.relay import Logged, Relay
from thresher.worker.totals import Drained

PULSE_INTERVAL = 0.5
LEAST_PATIENCE = 2.0  # before silence means frozen, however short the lease
# A worker that dies this young, with no call to blame, is one that cannot start.
INFANCY = 5.0
SLOWEST_RESTART = 30.0
FAILED_STARTS_IN_A_DRAIN = 5


class Ready(NamedTuple):
    """What a worker sends once it has reached its store."""

    url: str
    store: str
    handlers: list[str]
    lease: float
    pending: int
    has_log_handlers: bool  # the app has set up logging of its own


class Pulse(NamedTuple):
    counts: Drained
    hung: list[str]  # leases whose calls have outlasted their timeout
    finished: bool = False


class Failure(NamedTuple):
    text: str


# Runs in the new process, given the worker's id and its end of the pipe.
Entry = Callable[[str, Connection], None]


class Display:
    """What the supervisor shows to people."""

    def started(self, ready: Ready) -> None: ...

    def progressed(self, totals: Drained) -> None: ...

    def line(self, text: str) -> None: ...


@dataclass
class _Child:
    id: str
    process: BaseProcess
    pipe: Connection
    heard_at: float = field(default_factory=time.monotonic)
    ready_at: float | None = None
    pulse: Pulse = field(default_factory=lambda: Pulse(Drained(), []))
    failure: str | None = None
    replaced: bool = False


class Supervisor:
    def __init__(self, entry: Entry, processes: int, draining: bool, display: Display) -> None:
        self.signalled: int | None = None
        self._entry = entry
        self._draining = draining
        self._display = display
        self._children: list[_Child] = []
        self._starts = [0.0] * processes  # when each missing worker is to be started
        self._failed_starts = 0
        self._ended = Drained()
        self._ready: Ready | None = None
        self._store: Store | None = None
        self._impatient = False
        self._told_to_stop = False
        self._fatal: str | None = None
        self._relay = Relay()

    def run(self) -> Drained:
        """Until a signal, or the end of a drain. Raises if the workers cannot start."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, self._on_signal)
        log.addFilter(self._relay)
        try:
            while self._children or (self._starts and not self._stopping):
                self._start_due()
                self._listen()
                for child in [child for child in self._children if not child.process.is_alive()]:
                    self._bury(child)
                self._relay.send()
        finally:
            log.removeFilter(self._relay)
            self._relay.write_waiting()
        if self._store:
            if self._draining and self._ready and self._ready.url != "memory://":
                try:
                    self._ended.left = self._store.count_pending(self._ready.handlers)
                except StoreError as error:  # the drain is done, though its password has expired
                    log.warning("The messages that are left could not be counted. %s", error)
            self._store.close()
        if self._fatal:
            raise ThresherError(self._fatal)
        return self._ended

    def stop(self) -> None:
        """End `run` once the running calls have finished. May be called from any thread."""
        self._told_to_stop = True

    @property
    def _stopping(self) -> bool:
        return bool(self.signalled or self._fatal or self._told_to_stop)

    def _on_signal(self, number: int, frame: object) -> None:
        self._impatient = self.signalled is not None
        self.signalled = number

    def _start_due(self) -> None:
        now = time.monotonic()
        while self._starts and min(self._starts) <= now and not self._stopping:
            self._starts.remove(min(self._starts))
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            worker_id = new_id()
            process = context.Process(target=self._entry, args=(worker_id, theirs))
            process.start()
            theirs.close()
            self._children.append(_Child(worker_id, process, ours))

    def _listen(self) -> None:
        pipes = [child.pipe for child in self._children if not child.pipe.closed]
        wait([*pipes, *(child.process.sentinel for child in self._children)], timeout=0.25)
        for child in self._children:
            self._read(child)
            if self._impatient:
                child.process.kill()
            elif self._stopping and not child.replaced:
                if self.signalled:
                    log.info("Stopping worker %s. Signal again to kill it.", child.process.pid)
                child.replaced = True
                self._relay.retire(child.pipe)
                child.process.terminate()
            elif self._is_frozen(child):
                log.error("Worker %s has been silent for a whole lease.", child.process.pid)
                child.process.kill()
                child.process.join()

    def _is_frozen(self, child: _Child) -> bool:
        if child.ready_at is None or self._ready is None:
            return False
        if time.monotonic() < child.heard_at + max(self._ready.lease, LEAST_PATIENCE):
            return False
        # Ctrl-Z stops this process too, so give the worker a moment to wake as well.
        return child.pipe.closed or not child.pipe.poll(2 * PULSE_INTERVAL)

    def _read(self, child: _Child) -> None:
        try:
            while not child.pipe.closed and child.pipe.poll():
                message = child.pipe.recv()
                child.heard_at = time.monotonic()
                self._handle(child, message)
        except (EOFError, OSError):
            child.pipe.close()

    def _handle(self, child: _Child, message: object) -> None:
        match message:
            case Ready():
                child.ready_at = time.monotonic()
                if message.has_log_handlers:
                    self._relay.join(child.pipe)
                if self._ready is None:
                    self._display.started(message)
                if self._store:  # a password may be a token that expires, so use the newest
                    self._store.close()
                self._ready, self._store = message, open_store(message.url, Clock())
            case Pulse():
                child.pulse = message
                if message.hung and not child.replaced:  # it ends once its other calls have
                    log.error("Worker %s has a hung call. Replacing it.", child.process.pid)
                    child.replaced = True
                    self._starts.append(0)
                live = [other.pulse.counts for other in self._children]
                self._display.progressed(sum(live, self._ended))
            case Failure():
                child.failure = message.text
            case Logged():
                self._relay.confirm(child.pipe)
            case str():
                self._display.line(message)

    def _bury(self, child: _Child) -> None:
        self._read(child)
        child.pipe.close()
        self._relay.leave(child.pipe)
        self._children.remove(child)
        self._ended += child.pulse.counts
        leases = 0
        if self._store and not (child.pulse.finished and not child.pulse.hung):
            try:
                leases = retire(self._store.database, child.id, child.pulse.hung)
            except StoreError:  # then the leases run out by themselves
                leases = len(child.pulse.hung)
        if child.replaced and leases and self._draining:
            self._starts.append(0)  # its replacement may have left already
        if child.replaced or self._stopping or (child.pulse.finished and self._draining):
            return
        cause = child.failure or _describe_exit(child.process.exitcode)
        young = child.ready_at is None or time.monotonic() < child.ready_at + INFANCY
        self._failed_starts = self._failed_starts + 1 if young and not leases else 0
        if self._ready is None or (
            self._draining and self._failed_starts >= FAILED_STARTS_IN_A_DRAIN
        ):
            self._fatal = child.failure or f"The worker could not start: {cause}."
            return
        delay = min(2.0 ** min(self._failed_starts - 2, 9), SLOWEST_RESTART)
        delay = delay if self._failed_starts > 1 else 0
        log.error(
            "Worker %s ended: %s. Starting another%s.",
            child.process.pid, cause.rstrip("."), f" in {delay:g} s" if delay else "",
        )  # fmt: skip
        if child.ready_at is None:  # the next may fail to start too
            self._relay.write_waiting()
        self._starts.append(time.monotonic() + delay)


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"it was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"it exited with code {code}"
