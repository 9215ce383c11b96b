"""Keeps worker processes running. It never imports the user's code, so that code cannot harm it.

Each worker reports on a pipe. To replace one, it kills its process group, and then frees its
leases. A worker's `Role` says whether it takes the batches that run apart after crashes, or asks
on that pipe for a process that does. If the supervisor dies, the pipe closes and the worker ends.
"""

import math
import os
import signal
import time
from multiprocessing.connection import wait

from thresher.clock import Clock
from thresher.core.errors import StoreError, ThresherError
from thresher.core.policy.state import Loss
from thresher.stores import open_store
from thresher.stores.queue.leases import Phase, retire
from thresher.stores.store import Store
from thresher.worker.context import Contact
from thresher.worker.process import Ending, Entry, Failure, Pulse, Ready, WorkerProcess
from thresher.worker.records import log
from thresher.worker.relay import Logged, Relay
from thresher.worker.totals import Drained

LEAST_PATIENCE = 2.0  # before silence means frozen, however short the lease
# A worker that dies this young, with no call to blame, is one that cannot start.
INFANCY = 5.0
SLOWEST_RESTART = 30.0
FAILED_STARTS_IN_A_DRAIN = 5
# Processes for batches that run apart, one for each queue. Memory may be why workers have died.
MOST_APART = 4
STUCK_AFTER = 300.0  # far longer than the supervisor waits for a store that is away
# It is not ready once no worker has taken work for this long, or for so many times the first start.
LONGEST_VACANCY, SLOW_START = 60.0, 3


class Display:
    """What the supervisor shows to people."""

    def started(self, ready: Ready) -> None: ...

    def progressed(self, totals: Drained) -> None: ...

    def line(self, text: str) -> None: ...


class Supervisor:
    def __init__(self, entry: Entry, processes: int, draining: bool, display: Display) -> None:
        self.signalled: int | None = None
        self._entry = entry
        self._draining = draining
        self._display = display
        self._workers: list[WorkerProcess] = []
        self._starts = [0.0] * processes  # when each missing worker is to be started
        self._start_apart_at: dict[str, float] = {}  # by queue, after such a process has failed
        self._most_workers = 2 * processes  # with those that are leaving, which still hold memory
        self._contact: Contact | None = None  # the newest that any worker has reported
        self._failed_starts = 0
        self._ended = Drained()
        self._ready: Ready | None = None
        self._store: Store | None = None
        self._store_answers = False
        self._impatient = False
        self._told_to_stop = False
        self._fatal: str | None = None
        self._relay = Relay()
        self._stuck_at = math.inf
        self._staffed_at = time.monotonic()  # when it last had a worker that takes work
        self._longest_vacancy = LONGEST_VACANCY

    def run(self) -> Drained:
        """Until a signal, or the end of a drain. Raises if the workers cannot start."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, self._on_signal)
        signal.signal(signal.SIGTSTP, self._suspend)
        log.addFilter(self._relay)
        try:
            while self._workers or (self._starts and not self._stopping):
                self._stuck_at = time.monotonic() + STUCK_AFTER
                self._start_due()
                self._listen()
                for worker in [one for one in self._workers if not one.process.is_alive()]:
                    self._bury(worker)
                self._relay.send()
                if self._is_staffed:
                    self._staffed_at = time.monotonic()
        finally:
            self._stuck_at = math.inf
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

    def is_live(self) -> bool:
        """It mends its workers itself, and no restart would mend the store or the app's code."""
        return time.monotonic() < self._stuck_at

    def is_ready(self) -> bool:
        """It stays so while a worker is replaced, unless the next one fails or is slow to come."""
        is_overdue = time.monotonic() > self._staffed_at + self._longest_vacancy
        can_work = self._is_staffed or not (self._failed_starts or is_overdue)
        return can_work and self._store_answers and not self._stopping

    @property
    def _is_staffed(self) -> bool:
        return any(one.ready_at and not (one.is_replaced or one.apart) for one in self._workers)

    @property
    def _stopping(self) -> bool:
        return bool(self.signalled or self._fatal or self._told_to_stop)

    @property
    def _room(self) -> int:
        return self._most_workers - sum(not worker.apart for worker in self._workers)

    def _on_signal(self, number: int, frame: object) -> None:
        self._impatient = self.signalled is not None
        self.signalled = number

    def _suspend(self, number: int, frame: object) -> None:
        """Ctrl-Z reaches only the terminal's process group, and each worker has its own."""
        for worker in self._workers:
            worker.signal_group(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for worker in self._workers:
            worker.signal_group(signal.SIGCONT)

    def _start_due(self) -> None:
        now = time.monotonic()
        if self._stopping:
            return
        for at in [at for at in self._starts if at <= now][: self._room]:
            self._starts.remove(at)
            self._workers.append(WorkerProcess(self._entry, self._contact))
        apart = {worker.apart for worker in self._workers if worker.apart}
        due = {queue for one in self._workers if not one.apart for queue in one.pulse.due_apart}
        wanted = [queue for queue in due - apart if self._start_apart_at.get(queue, 0) <= now]
        for queue in sorted(wanted)[: MOST_APART - len(apart)]:
            log.info("%s: starting a process for batches that workers have died under.", queue)
            self._workers.append(WorkerProcess(self._entry, self._contact, queue))

    def _listen(self) -> None:
        pipes = [worker.pipe for worker in self._workers if not worker.pipe.closed]
        wait([*pipes, *(worker.process.sentinel for worker in self._workers)], timeout=0.25)
        for worker in self._workers:
            self._read(worker)
            if self._impatient:
                worker.process.kill()
            elif self._stopping and not worker.is_told_to_stop:
                if self.signalled:
                    log.info("Stopping worker %s. Signal again to kill it.", worker.pid)
                worker.is_told_to_stop = True
                self._relay.retire(worker.pipe)
                worker.process.terminate()
            elif time.monotonic() > worker.kill_at:
                log.warning(
                    "Worker %s is done but has not exited, so it is killed. A lifespan, a thread "
                    "or an atexit hook may have held it up.",
                    worker.pid,
                )
                worker.process.kill()
                worker.process.join()
            elif self._ready and worker.is_silent_for(max(self._ready.lease, LEAST_PATIENCE)):
                log.error("Worker %s has been silent for a whole lease.", worker.pid)
                worker.process.kill()
                worker.process.join()

    def _read(self, worker: WorkerProcess) -> None:
        for message in worker.messages():
            match message:
                case Ready():
                    self._welcome(worker, message)
                case Pulse():
                    self._take_pulse(worker, message)
                case Ending():
                    worker.kill_at = time.monotonic() + message.seconds
                    self._relay.retire(worker.pipe)
                case Failure():
                    worker.failure = message.text
                case Logged():
                    self._relay.confirm(worker.pipe)
                case str():
                    self._display.line(message)

    def _welcome(self, worker: WorkerProcess, ready: Ready) -> None:
        worker.ready_at, self._store_answers = time.monotonic(), True
        if not worker.apart:
            self._relay.join(worker.pipe, ready.has_log_handlers)
            if self._ready is None:
                self._display.started(ready)
                first_start = worker.ready_at - self._staffed_at
                self._longest_vacancy = max(LONGEST_VACANCY, SLOW_START * first_start)
            self._ready = ready
        if self._store:  # a password may be a token that expires, so use the newest
            self._store.close()
        self._store = open_store(ready.url, Clock())

    def _take_pulse(self, worker: WorkerProcess, pulse: Pulse) -> None:
        if pulse.hung and not worker.pulse.hung:  # it ends once its other calls have
            self._relay.retire(worker.pipe)
            log.error("Worker %s has a hung call. Replacing it.", worker.pid)
        worker.pulse, self._store_answers = pulse, pulse.store_answers
        self._contact = max(filter(None, [self._contact, pulse.contact]), default=None)
        if pulse.phase in (Phase.REPLACED, Phase.STOPPING) and not worker.is_replaced:
            worker.is_replaced = True
            # In a drain the next one might end first, and miss what the last calls publish.
            if not (worker.apart or self._draining):
                self._failed_starts = 0
                self._starts.append(0)
                if len(self._starts) > self._room and not self._stopping:
                    log.info("Worker %s will be replaced once a worker has ended.", worker.pid)
        live = [other.pulse.counts for other in self._workers]
        self._display.progressed(sum(live, self._ended))

    def _bury(self, worker: WorkerProcess) -> None:
        self._read(worker)
        worker.pipe.close()
        worker.signal_group(signal.SIGKILL)  # before its calls can run again
        self._relay.leave(worker.pipe)
        self._workers.remove(worker)
        self._ended += worker.pulse.counts
        had_calls = self._free_leases(worker)
        if self._stopping:
            return
        if worker.pulse.finished and not worker.failure:
            self._starts += [0] if worker.is_replaced and self._draining else []
        else:
            self._replace_dead(worker, had_calls)

    def _free_leases(self, worker: WorkerProcess) -> bool:
        hung = worker.pulse.hung
        if not self._store or (worker.pulse.finished and not hung):
            return False
        # One that was told to stop may have been killed before it could say so.
        was_stopping = worker.pulse.phase is Phase.STOPPING or worker.is_told_to_stop
        fate = Loss.CUT_OFF if was_stopping else Loss.CRASHED
        try:
            return bool(retire(self._store.database, worker.id, hung, fate))
        except StoreError:  # then they run out by themselves
            return bool(hung)

    def _replace_dead(self, worker: WorkerProcess, had_calls: bool) -> None:
        cause = worker.failure or worker.describe_end()
        young = worker.ready_at is None or time.monotonic() < worker.ready_at + INFANCY
        if worker.apart or (worker.is_replaced and not self._draining):
            log.error("Worker %s ended: %s.", worker.pid, cause.rstrip("."))
            if worker.apart and not had_calls:
                self._start_apart_at[worker.apart] = time.monotonic() + SLOWEST_RESTART
            return
        self._failed_starts = self._failed_starts + 1 if young and not had_calls else 0
        if self._ready is None or (
            self._draining and self._failed_starts >= FAILED_STARTS_IN_A_DRAIN
        ):
            self._fatal = worker.failure or f"The worker could not start: {cause}."
            return
        delay = min(2.0 ** min(self._failed_starts - 2, 9), SLOWEST_RESTART)
        delay = delay if self._failed_starts > 1 else 0
        log.error(
            "Worker %s ended: %s. Starting another%s.",
            worker.pid, cause.rstrip("."), f" in {delay:g} s" if delay else "",
        )  # fmt: skip
        if worker.ready_at is None:  # the next may fail to start too
            self._relay.write_waiting()
        self._starts.append(time.monotonic() + delay)
