"""A worker that a test moves by hand: the real dispatcher and calls, with no threads."""

import math
from collections import deque
from contextlib import contextmanager
from random import Random
from threading import Event

from thresher.core.policy.state import Mode, Role
from thresher.worker.dispatcher import Dispatcher
from thresher.worker.heartbeat import Heartbeat
from thresher.worker.log import LogObserver

# What the store's work costs a `TimedStepper`, in seconds. They are about SQLite's.
PER_STATEMENT, PER_ROW = 50e-6, 10e-6


class Stepper:
    """Its calls take no time, so it would lease ahead without bound. It does so only if asked."""

    def __init__(self, app, seed=0, leases_ahead=False, role=Role.ALL):
        self.log = LogObserver(shows_errors=app.runtime.hook is None)
        self.context = app.runtime.worker_context(Mode(role=role), [self.log])
        self.context.random = Random(seed)
        self.clock = app.runtime.clock
        self.woken = Event()
        self.dispatcher = Dispatcher(self.context, self.woken.set, leases_ahead=leases_ahead)
        self.heartbeat = Heartbeat(self.context, self.dispatcher, lambda: None)

    def take(self):
        """A call that has been leased already."""
        return next(filter(None, (calls.take() for calls in self.dispatcher.queues.values())), None)

    def claim(self):
        """The next call, or None if none is due."""
        while not (call := self.take()):
            self.dispatcher.step()
            if self.dispatcher.next_at > self.clock.monotonic():
                return self.take()
        return call

    def end(self, call):
        """Run the call. Returns the items that its handler was given, if it was called."""
        call.run()
        items = None if call.size is None else call.items
        self.dispatcher.queues[call.handler.name].finish(call)
        return items

    def finish(self, call):
        """Run and settle the call. Returns its report, or None if its lease was lost."""
        self.end(call)
        return next(iter(self.dispatcher.step(leasing=False)), None)

    def run(self, seconds, latency=0.001, until=lambda: False):
        """Work for this much virtual time, with as many calls at once as the handlers allow."""
        end = self.clock.now() + seconds
        while self.clock.now() < end and not until():
            calls = list(iter(self.claim, None))
            wait = latency if calls else min(self.dispatcher.next_at, end) - self.clock.now()
            self.clock.advance(wait + 1e-6)
            for call in calls:
                self.end(call)
        self.dispatcher.step(leasing=False)


class TimedStepper(Stepper):
    """Time passes as it does for a real worker, so it leases ahead as one does.

    Each call holds a slot for its latency, and calls go on while the dispatcher is with the store.
    It polls only as a `run` begins, so a timer that the scheduler loses is not made up for.
    """

    def __init__(self, app, seed=0):
        super().__init__(app, seed, leases_ahead=True)
        self._running = {calls: deque() for calls in self.dispatcher.queues.values()}
        self._latency, self._is_stepping = 0, False
        database = self.context.store.database
        for name in ("read", "read_indexed", "write", "exchange"):
            setattr(database, name, self._charging(getattr(database, name)))

    def run(self, seconds, latency=0.001, until=lambda: False):
        """Calls that are under way at the end go on in the next run."""
        end, self._latency = self.clock.now() + seconds, latency
        self._step(polls=True)
        while self.clock.now() < end and not until():
            if self.woken.is_set() or self.dispatcher.next_at <= self.clock.now():
                self._step(polls=False)
            else:
                self._pass(min(self.dispatcher.next_at, self._next_end, end) - self.clock.now())
        if until():
            self._step(leasing=False)

    def _step(self, **options):
        self.woken.clear()
        self._is_stepping = True
        try:
            self.dispatcher.step(**options)
        finally:
            self._is_stepping = False
        self._pass(0)

    @property
    def _next_end(self):
        return min((slots[0][0] for slots in self._running.values() if slots), default=math.inf)

    def _pass(self, seconds):
        """Let time pass, in which calls end and others take their slots."""
        end = self.clock.now() + max(0, seconds)
        while True:
            for calls, slots in self._running.items():
                while slots and slots[0][0] <= self.clock.now():
                    _, started_at, call = slots.popleft()
                    call.run()
                    call.started_at, call.seconds = started_at, self.clock.now() - started_at
                    calls.finish(call)
                while len(slots) < calls.slots and (call := calls.take()):
                    slots.append((self.clock.now() + self._latency, self.clock.now(), call))
            if self.clock.now() > end:
                return
            self.clock.advance(min(self._next_end, end) - self.clock.now() + 1e-6)  # past rounding

    def _charging(self, begin):
        @contextmanager
        def charged(*arguments, **options):
            with begin(*arguments, **options) as tx:
                is_free = not self._is_stepping or isinstance(tx, _Charged)
                yield tx if is_free else _Charged(tx, self._pass)

        return charged


class _Charged:
    """A transaction that spends time on each statement, and on each row that it returns."""

    def __init__(self, tx, spend):
        self._tx, self._spend = tx, spend

    def __getattr__(self, name):
        return getattr(self._tx, name)

    def run(self, name, /, **parameters):
        self._spend(PER_STATEMENT)
        return self._fetched(self._tx.run(name, **parameters))

    def send(self, name, /, **parameters):
        self._spend(PER_STATEMENT)
        pending = self._tx.send(name, **parameters)
        return lambda: self._fetched(pending())

    def send_many(self, name, records):
        self._spend(PER_STATEMENT)
        self._tx.send_many(name, records)

    def run_each(self, *arguments, **where):
        self._spend(PER_STATEMENT)
        found = self._tx.run_each(*arguments, **where)
        return {scope: self._fetched(rows) for scope, rows in found.items()}

    @contextmanager
    def stream(self, name, /, **parameters):
        self._spend(PER_STATEMENT)
        with self._tx.stream(name, **parameters) as fetch:
            yield lambda count: self._fetched(fetch(count))

    def _fetched(self, rows):
        if rows:
            self._spend(PER_ROW * len(rows))
        return rows
