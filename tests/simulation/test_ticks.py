"""Schedules under crashes, freezes, deploys, slow functions and a store that fails."""

from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from random import Random

import pytest

import thresher
from tests.simulation.test_worlds import GROUPS, play
from tests.support.ticking import ticker_of
from thresher.clock import VirtualClock

STARTS = [1_774_742_400, 1_792_886_400]  # an hour before Oslo's clocks change in 2026
# Each schedule, the seconds between its ticks, and how far they are from a multiple of that.
TIMINGS = [
    (lambda message, name: thresher.Every(7, message, name=name, expires_in=5), 7, None),
    (lambda message, name: thresher.Every(600, message, name=name), 600, None),
    (
        lambda message, name: thresher.Cron("* * * * *", message, name=name, skip_if_pending=True),
        60,
        0,
    ),
    (
        lambda message, name: thresher.Cron("5 * * * *", message, "Europe/Oslo", name=name),
        3600,
        300,
    ),
]


@dataclass
class Tick:
    schedule: int
    at: float


class TickingWorld:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.clock = VirtualClock(random.choice(STARTS) + random.randrange(600))
        self.fault_rate = random.choice([0, 0.1, 0.4])
        self.app = thresher.App([], store="memory://")
        self.app.runtime.clock = self.clock
        database = self.app.runtime.database
        self._publish, database.publish = database.publish, self._publish_or_fail
        self.began = {}  # by schedule, when a worker first had it
        self.ticks = defaultdict(list)  # by schedule and queue
        self.making = []  # functions that have been started, and have yet to return
        self.workers = {}  # each with its schedules and queues
        self.start_worker()

    def __str__(self):
        return f"faults at a rate of {self.fault_rate}"

    def play(self, steps=150):
        actions = {self.step: 10, self.make: 8, self.wait: 5, self.start_worker: 1, self.crash: 0.7}
        for _ in range(steps):
            self.random.choices(list(actions), list(actions.values()))[0]()
        self.calm_down()

    # What can happen

    def start_worker(self):
        """Of any release: it has some of the schedules, and some of the handlers."""
        random = self.random
        numbers = random.sample(range(len(TIMINGS)), random.randint(1, len(TIMINGS)))
        queues = ["a", *random.sample("bc", random.randint(0, 2))]
        schedules = [TIMINGS[n][0](self._function(n), str(n)) for n in numbers]
        app = thresher.App(map(_handler, queues), schedules=schedules)
        app.runtime.opened = self.app.runtime.opened
        self.workers[ticker_of(app, self.making.append, self._check_error)] = numbers, queues
        for n in numbers:
            self.began.setdefault(n, self.clock.now())

    def crash(self):
        if self.workers:
            del self.workers[self.random.choice(list(self.workers))]

    def step(self):
        """A worker that is not picked for a while is as good as frozen."""
        if self.workers:
            self._step(self.random.choice(list(self.workers)))

    def make(self):
        if self.making:
            self.making.pop(self.random.randrange(len(self.making)))()

    def wait(self):
        self.clock.advance(self.random.choice([0.5, 3, 7, 20, 60, 700, 3600]))

    def calm_down(self):
        """With no more misfortunes, every tick is published."""
        self.fault_rate = 0
        self.start_worker()
        self._work(70, step=7)  # past any backoff
        before, since = {key: len(ticks) for key, ticks in self.ticks.items()}, self.clock.now()
        self._work(140, step=7)
        for numbers, queues in self.workers.values():
            for key in [(n, queue) for n in numbers for queue in queues]:
                new = self.ticks[key][before.get(key, 0) :]
                assert new == self._ticks_between(key[0], since, self.clock.now()), "a tick is lost"

    # What must hold

    def check_published(self, worker):
        numbers, queues = self.workers[worker]
        with self.app.runtime.database.write():
            taken = "DELETE FROM thresher_messages RETURNING queue, kind, body"
            rows = (writer := self.app.runtime.database.writer).execute(taken).fetchall()
            writer.execute("UPDATE thresher_ids SET expires_at = 1e12")  # as if they were handled
        for queue, kind, body in rows:
            tick = _DECODER.decode(kind, body)
            n, earlier = tick.schedule, self.ticks[tick.schedule, queue]
            assert n in numbers
            assert queue in queues
            assert self.began[n] < tick.at <= self.clock.now(), "it is early"
            assert self._ticks_between(n, tick.at - 1, tick.at) == [tick.at], "it is no tick"
            assert not earlier or tick.at > earlier[-1], "a tick is doubled, or goes back in time"
            earlier.append(tick.at)

    def _check_error(self, error):
        assert isinstance(error, ConnectionError | TimeoutError), error

    # The machinery

    def _ticks_between(self, n, after, until):
        _, period, offset = TIMINGS[n]
        offset = self.began[n] if offset is None else offset
        first, last = (int((moment - offset) // period) for moment in (after, until))
        return [offset + period * count for count in range(first + 1, last + 1)]

    def _work(self, seconds, step):
        for _ in range(seconds // step):
            self.clock.advance(step)
            for worker in list(self.workers) * 3:  # to end an older tick, begin one and end it
                self._step(worker)
                while self.making:
                    self.make()

    def _step(self, worker):
        before = len(self.making)
        with suppress(thresher.StoreError):
            worker.step()
        for make in self.making[before:]:
            *_, timer, attempt = make.args
            later = self._ticks_between(int(timer.schedule.name), attempt.tick, self.clock.now())
            assert not later, "missed ticks did not become one"
        self.check_published(worker)

    def _function(self, n):
        def tick(at):
            self._maybe_raise(ConnectionError)
            return Tick(n, at.timestamp())

        return tick

    @contextmanager
    def _publish_or_fail(self, *arguments):
        with self._publish(*arguments) as tx:
            yield tx
            self._maybe_raise(thresher.StoreError)
        self._maybe_raise(thresher.StoreError)  # it has committed, and the worker does not hear

    def _maybe_raise(self, error):
        if self.random.random() < self.fault_rate:
            raise error


def _handler(name):
    @thresher.batch(name=name)
    def work(ticks: list[Tick]): ...

    return work


_DECODER = _handler("any")


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_no_tick_is_early_doubled_or_lost(group):
    play(TickingWorld, group, 40, 5_000)
