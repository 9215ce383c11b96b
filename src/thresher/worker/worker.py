"""The worker's loop: claim what is due, hand it to a thread, and wait for a reason to look."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from thresher.core.errors import StoreError
from thresher.core.keys import describe_scope
from thresher.stores import pausing
from thresher.stores.settle import LeaseLost
from thresher.worker.call import Call
from thresher.worker.heartbeat import Heartbeat
from thresher.worker.pump import Pump
from thresher.worker.scheduler import Scheduler
from thresher.worker.setup import Report, Setup
from thresher.worker.story import Story
from thresher.worker.threads import Pool, start_thread
from thresher.worker.totals import Totals

log = logging.getLogger("thresher")

STORE_RETRY = 0.5
# A drain raises once its store has been away for this long. Any other worker waits for ever.
DRAIN_PATIENCE = 60.0
RELAY_PATIENCE = 0.05
PURGE_INTERVAL = 60.0
# Time for a cancelled coroutine to unwind, or a thread that is only just late to return.
HUNG_GRACE = 2.0
# A pump may be stuck on a broker that does not answer. What it holds will be delivered again.
PUMP_GRACE = 5.0


class Worker:
    """`open`, then `run` on a thread of its own. The rest may be called from anywhere."""

    def __init__(self, setup: Setup) -> None:
        self._totals = Totals()
        self._story = Story()
        setup.observers = [self._totals, self._story, *setup.observers]
        self.setup = setup
        self.counts = self._totals.counts
        self._store = setup.store
        self._database = setup.store.database
        self._clock = self._database.clock
        self._scheduler = Scheduler(setup)
        self._scheduling = threading.Lock()
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._heartbeat = Heartbeat(setup, self._wake.set)
        self._pools = {handler.name: Pool(handler.name) for handler in setup.handlers}
        self._pumps = [Pump(setup, i, self._wake.set, self._stopping) for i in setup.intakes]
        self._finished: deque[tuple[Call, Report | None]] = deque()
        self._strays = False  # the store may hold leases that no call here stands for
        self._unsettled: list[str] = []  # those of them whose calls ran
        self._store_down_since: float | None = None
        self._linger_until = 0.0

    def open(self) -> None:
        """Reach the store, so that a wrong set-up fails at once."""
        self._heartbeat.beat()
        self.setup.mode = self.setup.mode._replace(started_at=self._store.now())
        for queue in self.setup.queues:
            pausing.skip_waits(self._database, queue, self.setup.mode)
        self._story.stranded(self._store.stranded(self.setup.queues))

    def stop(self) -> None:
        """Claim no more. `run` returns when the running calls have been settled."""
        self._stopping.set()
        self._wake.set()

    def calls(self) -> list[Call]:
        ended = [call for call, _ in list(self._finished)]  # but not yet collected
        return [call for call in list(self._scheduler.running.values()) if call not in ended]

    def hung_calls(self) -> list[Call]:
        return [call for call in self.calls() if call.overdue_by() > HUNG_GRACE]

    def run(self) -> None:
        setup = self.setup
        self._database.identify(setup.id, setup.lease)
        with ExitStack() as stack:
            stack.callback(self._retire)
            chores = [self._heartbeat.run, self._keep_up]
            if not setup.mode.draining:
                chores.append(partial(self._database.watch, self._wake.set))
            ended = threading.Event()
            for chore in chores:
                stack.callback(self._start("chores", partial(chore, ended)).join)
            stack.callback(ended.set)
            for pump in self._pumps:
                stack.callback(self._start("source", pump.run).join, PUMP_GRACE)
            stack.callback(self._finish_calls)
            self._loop()
        if setup.mode.draining:
            self.counts.left = self._store.count_pending(setup.queues)
            self.counts.unread_sources = sum(pump.gave_up for pump in self._pumps)

    def _start(self, name: str, job: Callable[[], None]) -> threading.Thread:
        """On a thread whose transactions end with the lease, so a frozen worker stalls no other."""

        def run() -> None:
            self._database.identify(self.setup.id, self.setup.lease)
            job()

        return start_thread(name, run)

    def _loop(self) -> None:
        woken_at = time.monotonic()
        while not self._stopping.is_set():
            if self._wake.is_set():
                self._wake.clear()
                woken_at = time.monotonic()
            try:
                with self._scheduling:
                    wait = self._dispatch()
                    idle = self.setup.mode.draining and not self._scheduler.running
                fed = idle and wait == math.inf and self._is_being_fed()
            except StoreError as error:
                self._strays = True  # a claim may have committed unheard
                self._store_failed(error)
                self._stopping.wait(STORE_RETRY)
                continue
            if not self._scheduler.running:  # or else a settlement will show it
                self._store_answered()
            if fed or not idle:
                self._story.hung(self.hung_calls())
                poll = self._database.poll_interval(time.monotonic() - woken_at)
                self._wake.wait(min(wait, poll))
            elif wait < math.inf:
                self._clock.wait(self._wake, wait)
            else:
                return

    def _dispatch(self) -> float:
        """Start all that is due. Returns the seconds until more is."""
        setup, scheduler = self.setup, self._scheduler
        self._collect()
        self._release_strays()
        while not self._stopping.is_set() and (call := scheduler.claim()):
            name = call.handler.name
            self._pools[name].submit(partial(self._work, call), scheduler.busy[name])
            if self._finished:
                return 0
        now = self._clock.monotonic()
        wait = max(0, scheduler.next_at - now)
        if not setup.mode.draining or scheduler.running:
            return wait
        if self._linger_until:
            wait = min(wait, max(0, self._linger_until - now))
            self._linger_until = self._linger_until if self._linger_until > now else 0
        # A batch whose worker may be dead can still be finished, once its lease has run out.
        if self._store.has_unconfirmed_leases(setup.id, setup.queues, setup.mode.started_at):
            if self._clock.virtual:
                self._heartbeat.beat()
            wait = min(wait, self._heartbeat.interval / 4)
        return wait

    def _release_strays(self) -> None:
        if self._strays:
            self._store.release(self.setup.id, self._scheduler.running, self._unsettled)
            self._strays, self._unsettled = False, []

    def _is_being_fed(self) -> bool:
        """Whether a source may yet give a drain more. With a full store and no call, none can."""
        if any(not pump.finished and not pump.is_full() for pump in self._pumps):
            return True
        return bool(self._pumps) and self._wake.is_set()  # a pump stored since the last claim

    def _collect(self) -> None:
        while self._finished:
            call, report = self._finished.popleft()
            self._scheduler.finish(call, report)
            if report is None:
                self._strays = True
                self._unsettled.append(call.lease.id)
            elif (until := report.settlement.verdict.backoff_until) is not None:
                wait = until - report.change.at
                self._linger_until = max(self._linger_until, self._clock.monotonic() + wait)

    def _work(self, call: Call | None) -> None:
        self._database.identify(self.setup.id, self.setup.lease)
        while call:
            call = self._perform(call)

    def _perform(self, call: Call) -> Call | None:
        """Run and settle the call. Returns the next for this thread, if it has leased one."""
        report = following = None
        where = partial(describe_scope, call.lease.queue, call.lease.scope)
        try:
            call.execute()
            following = self._relay(call)
            if report := self._commit(call):
                for observer in self.setup.observers:
                    observer.settled(report)
        except LeaseLost:
            log.warning("%s: another worker took over a batch, so this result is void.", where())
        except Exception:
            log.exception("%s: a batch could not be settled.", where())
        if not following:
            self._finished.append((call, report))
        has_room = self._scheduler.busy[call.handler.name] < call.handler.concurrency
        if not following or has_room or (report and report.settlement.follow_ups):
            self._wake.set()
        return following

    def _relay(self, call: Call) -> Call | None:
        """In a backlog, this spares each batch one commit and two changes of thread."""
        if not call.went_plainly or not self._scheduling.acquire(timeout=RELAY_PATIENCE):
            return None
        try:
            return None if self._stopping.is_set() else self._scheduler.relay(call)
        except StoreError:
            self._strays = True  # the claim may have committed unheard
            return None
        finally:
            self._scheduling.release()

    def _commit(self, call: Call) -> Report | None:
        """The handler has run, so keep its result for as long as the worker lives."""
        while True:
            try:
                report = call.commit()
                self._store_answered()
                return report
            except StoreError as error:
                if self._stopping.is_set():
                    return None
                self._store_down_since = self._store_down_since or time.monotonic()
                self._story.store_failed(error)
                self._stopping.wait(STORE_RETRY)

    def _store_failed(self, error: StoreError) -> None:
        since = self._store_down_since = self._store_down_since or time.monotonic()
        too_long = time.monotonic() > since + DRAIN_PATIENCE
        # On SQLite, a handler of this very worker may be what holds the store.
        at_work = any(call.running_since is not None for call in self.calls())
        if self.setup.mode.draining and too_long and not at_work:
            raise error
        self._story.store_failed(error)

    def _store_answered(self) -> None:
        if self._store_down_since is not None:
            self._store_down_since = None
            self._story.store_is_back()

    def _keep_up(self, ended: threading.Event) -> None:
        purged_at, settled = -math.inf, 0
        while True:
            last = ended.wait(1)
            with suppress(StoreError):
                for observer in self.setup.observers:
                    observer.flush(self._store)
                before, settled = settled, self.counts.handled + self.counts.discarded
                if not last:
                    self._database.tidy(settled - before)
                if time.monotonic() > purged_at + PURGE_INTERVAL and not self._store_down_since:
                    purged_at = time.monotonic()
                    self._store.purge(self.setup.queues)
            if last:
                return

    def _finish_calls(self) -> None:
        self._stopping.set()
        for pool in self._pools.values():
            pool.close()
        self._collect()

    def _retire(self) -> None:
        self._database.end_loans(self.setup.loop)
        with suppress(StoreError):  # then its leases run out by themselves
            self._release_strays()
            self._store.retire(self.setup.id)
