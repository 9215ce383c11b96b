"""A worker's threads: one steps the dispatcher, and the others keep its leases and wake it.

- One steps the dispatcher. On PostgreSQL, an app with several handlers serves their lanes on more.
- One writes the heartbeat, and one does upkeep, such as deleting expired ids and replies.
- One watches for publishes, by SQLite's `data_version` or PostgreSQL's `LISTEN`. The worker polls
  as well.
- One publishes the ticks of any schedules, and one for each broker source copies its records.
- Up to `App(threads=)` run `def` calls, as `thread_shares` deals them out. A coroutine takes none.
- Each call of a handler that asks for a connection has a thread and a transaction.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from thresher.core.errors import StoreError
from thresher.core.schedules import Timer
from thresher.stores.admin import pausing
from thresher.stores.queue import leases
from thresher.stores.queue.leases import Phase
from thresher.worker.call import Call
from thresher.worker.consumer import SourceConsumer
from thresher.worker.context import WorkerContext
from thresher.worker.dispatcher import Dispatcher
from thresher.worker.heartbeat import Heartbeat
from thresher.worker.log import LogObserver
from thresher.worker.records import log
from thresher.worker.runners import Tasks, Threads
from thresher.worker.threads import start_thread
from thresher.worker.ticker import Ticker
from thresher.worker.totals import Totals

STORE_RETRY = 0.5
STOPPING_POLL = 0.2
# A drain raises once its store has been away for this long. Any other worker waits for ever.
DRAIN_PATIENCE = 60.0
LONGEST_REST = 300.0  # between steps, or the worker would look stuck
PURGE_INTERVAL = 60.0
PURGE_AFTER = 500_000  # messages, or the history would far outgrow its bound in that time
# Time for a cancelled coroutine to unwind, or a thread that is only just late to return.
HUNG_GRACE = 2.0
HUNG_CHECK_INTERVAL = 0.25
# A consumer may be stuck on a broker that does not answer. What it holds will be delivered again.
CONSUMER_GRACE = 5.0
# How long a worker that is stopping waits for a transaction that holds a follow-up's id.
CONTENDED_GRACE = 30.0


class Worker:
    """`open`, then `run` on a thread of its own. The rest may be called from anywhere."""

    def __init__(self, context: WorkerContext) -> None:
        self._totals = Totals()
        self._log = LogObserver(shows_errors=context.hook is None)
        context.observers = [self._totals, self._log, *context.observers]
        self.context = context
        self.counts = self._totals.counts
        self._store = context.store
        self._database = context.store.database
        self._clock = self._database.clock
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._consumers = [
            SourceConsumer(context, intake, self._announce, self._stopping)
            for intake in context.intakes
        ]
        self._ticker = Ticker(context, self._tick_failed) if context.timers else None
        self._dispatcher: Dispatcher
        self.heartbeat: Heartbeat
        self._unheard = False  # an exchange may have committed without our hearing of it
        self._store_down_since: float | None = None
        self._checked_at = self._poll_at = 0.0
        self._busy_at = time.monotonic()  # it polls ever less often from then on
        self.stepped_at = time.monotonic()  # when the oldest step that may be unfinished began

    def open(self) -> None:
        """Reach the store, so that a wrong set-up fails at once."""
        context = self.context
        context.mode = context.mode._replace(started_at=self._store.now())
        self._dispatcher = Dispatcher(context, self._wake_once, start=partial(self._start, "lane"))
        self.heartbeat = Heartbeat(context, self._dispatcher, self._announce)
        self.heartbeat.beat()
        for queue in context.queues:
            pausing.skip_waits(self._database, queue, context.mode)
        self._log.stranded(self._store.stranded(context.router.queues))
        if self._ticker:
            self._ticker.open()

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    def stop(self, phase: Phase) -> None:
        """Lease no more. `run` returns when the running calls have been settled."""
        if self.context.phase is not Phase.STOPPING:
            self.context.phase = phase
        self._wind_down()

    def calls(self) -> list[Call]:
        return self._dispatcher.calls()

    def hung_calls(self) -> list[Call]:
        return [call for call in self.calls() if call.overdue_by() > HUNG_GRACE]

    def run(self) -> None:
        context = self.context
        self._database.tag_connection(context.id, context.lease)
        with ExitStack() as stack:
            stack.callback(self._log.close)
            stack.callback(self._retire)
            chores = [self.heartbeat.run, self._keep_up]
            if not context.mode.draining:
                chores.append(partial(self._database.watch, self._announce))
            ended = threading.Event()
            for chore in chores:
                stack.callback(self._start("chores", partial(chore, ended)).join)
            stack.callback(ended.set)
            for consumer in self._consumers:
                stack.callback(self._start("source", consumer.run).join, CONSUMER_GRACE)
            threads = stack.enter_context(closing(Threads(context, self._dispatcher.threads.total)))
            for calls in self._dispatcher.queues.values():
                if calls.handler.takes_thread:
                    calls.wake_runner = partial(threads.wake, calls)
                else:
                    calls.wake_runner = stack.enter_context(closing(Tasks(context, calls))).wake
            if self._ticker:
                ticking = partial(self._ticker.run, self._announce)
                stack.callback(self._start("schedules", ticking).join)
            stack.callback(self._finish_calls)
            self._loop()
        if context.mode.draining:
            self.counts.left = self._store.count_pending(context.queues)
            self.counts.unread_sources = sum(consumer.gave_up for consumer in self._consumers)

    def _start(self, name: str, job: Callable[[], None]) -> threading.Thread:
        """On a thread whose transactions end with the lease, so a frozen worker stalls no other."""

        def run() -> None:
            self._database.tag_connection(self.context.id, self.context.lease)
            job()

        return start_thread(name, run)

    def _wind_down(self) -> None:
        self._stopping.set()
        if self._ticker:
            self._ticker.stop()
        self._dispatcher.close()
        self._wake.set()

    def _wake_once(self) -> None:
        if not self._wake.is_set():  # thousands of calls may end between two steps
            self._wake.set()

    def _announce(self) -> None:
        """Something may have been published."""
        self._poll_at, self._busy_at = 0, time.monotonic()
        self._wake.set()

    def _loop(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            is_draining, now = self.context.mode.draining, time.monotonic()
            polls = now >= self._poll_at
            if is_draining and not self._dispatcher.has_calls:
                # It ends after one look at every queue, for which all its lanes must be back.
                polls = self._dispatcher.is_idle
            if polls or now >= self._poll_at:
                self._poll_at = now + self._database.poll_interval(now - self._busy_at)
            try:
                wait = self._step(leasing=True, polls=polls)
                if self.context.calls_left <= 0 and self._dispatcher.has_started_all:
                    log.info("Worker %s has reached --max-calls.", os.getpid())
                    self.stop(Phase.REPLACED)
                idle = is_draining and self._dispatcher.is_idle
                wait = (self._drain_wait(wait) if polls else 0) if idle else wait
                fed = idle and wait == math.inf and self._is_being_fed()
            except StoreError as error:
                self._store_failed(error)
                self._stopping.wait(STORE_RETRY)
                continue
            if fed or not idle:
                self._wake.wait(min(wait, self._poll_at - time.monotonic()))
            elif wait == math.inf:
                return
            elif wait:
                self._clock.wait(self._wake, min(wait, LONGEST_REST))

    def _finish_calls(self) -> None:
        self._wind_down()
        context, give_up_at, announced = self.context, math.inf, Phase.WORKING
        context.calls_left = math.inf
        while not self._dispatcher.is_idle:
            self._wake.clear()
            # A call may be waiting for a reply that no other worker is there to give.
            self._dispatcher.close(but=(awaited := context.awaited()))
            if announced is not context.phase:
                announced = context.phase
                with suppress(StoreError):
                    self.heartbeat.renew()
            try:
                wait = self._step(leasing=bool(awaited), polls=True)
            except StoreError:
                give_up_at = wait = 0
            if self._dispatcher.is_contended:
                give_up_at = min(give_up_at, time.monotonic() + CONTENDED_GRACE)
            if time.monotonic() > give_up_at:
                self._dispatcher.abandon()
                give_up_at = math.inf
            if not self._dispatcher.is_idle:
                self._wake.wait(min(wait, STOPPING_POLL))

    def _step(self, leasing: bool, polls: bool = False) -> float:
        """Returns the seconds until the next step is due."""
        dispatcher, now = self._dispatcher, time.monotonic()
        self.stepped_at = now - dispatcher.longest_away()
        if now > self._checked_at + HUNG_CHECK_INTERVAL:
            self._checked_at = time.monotonic()
            self._log.hung(self.hung_calls())
        if leasing:  # a stop must get on, even while the store is away
            self._release_unheard()
        try:
            reports = dispatcher.step(leasing, polls)
        except StoreError:
            self._unheard = True
            raise
        if reports:
            self._busy_at = now
        if self._store_down_since is not None and (reports or dispatcher.is_idle):
            self._store_down_since = None
            self._log.store_is_back()
        return max(0, dispatcher.next_at - self._clock.monotonic())

    def _drain_wait(self, wait: float) -> float:
        """How long a drain with no call waits for more. It ends if that is for ever."""
        context = self.context
        if not wait:
            return 0
        # A batch whose worker may be dead can still be finished, once its lease has run out.
        if leases.any_unconfirmed(
            self._database, context.id, context.queues, context.mode.started_at
        ):
            if self._clock.virtual:
                self.heartbeat.beat()
            wait = min(wait, self.heartbeat.interval / 4)
        return wait

    def _release_unheard(self) -> None:
        if self._unheard:
            self.heartbeat.release_unknown()
            self._unheard = False

    def _is_being_fed(self) -> bool:
        """Whether a schedule or a source may yet give a drain more. A full source cannot."""
        if self._ticker and not self._ticker.finished:
            return True
        if any(not consumer.finished and not consumer.is_full() for consumer in self._consumers):
            return True
        # One of them may have stored something since the last claim.
        return bool(self._consumers or self._ticker) and self._wake.is_set()

    def _store_failed(self, error: StoreError) -> None:
        since = self._store_down_since = self._store_down_since or time.monotonic()
        too_long = time.monotonic() > since + DRAIN_PATIENCE
        # On SQLite, a handler of this very worker may be what holds the store.
        at_work = any(call.running_since is not None for call in self.calls())
        if self.context.mode.draining and too_long and not at_work:
            raise error
        self._log.store_failed(error)

    def _tick_failed(self, timer: Timer, error: BaseException) -> None:
        self._log.schedule_failed(timer, error, self._clock.monotonic())

    def _keep_up(self, ended: threading.Event) -> None:
        purged_at, settled, purged_after = -math.inf, 0, 0
        while True:
            last = ended.wait(1)
            with suppress(StoreError):
                for observer in self.context.observers:
                    observer.flush(self._store)
                before, settled = settled, self.counts.handled + self.counts.discarded
                if not last:
                    self._database.tidy(settled - before)
                is_due = time.monotonic() > purged_at + PURGE_INTERVAL
                if (is_due or settled > purged_after + PURGE_AFTER) and not self._store_down_since:
                    purged_at, purged_after = time.monotonic(), settled
                    self._store.purge(self.context.queues)
            if last:
                return

    def _retire(self) -> None:
        self._database.close_handler_connections(self.context.loop)
        with suppress(StoreError):  # then its leases run out by themselves
            self._release_unheard()
            if self.context.phase is Phase.REPLACED:  # with no call to finish, it has not said so
                self.heartbeat.renew()
            leases.retire(self._database, self.context.id)
