"""The store's clock jumps a day ahead for a few seconds, while real time goes on."""

from datetime import UTC, datetime

import pytest

from tests.support.messages import Job, Spy, jobs
from tests.support.stepper import Stepper
from tests.support.ticking import ticker_of
from thresher import Cron, Every, Limit
from thresher.clock import VirtualClock

DAY = 86_400
START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


class WrongClock(VirtualClock):
    ahead = 0

    def now(self):
        return self.monotonic() + self.ahead


@pytest.fixture
def clock():
    return WrongClock(START)


def ticks_under(open_app, url, clock, schedule, errors):
    """The ticks' times. Each of `errors` is how far the clock is ahead, and for how long."""
    spy = Spy(max_wait=0)
    listed = [schedule(lambda at: Job(round(at.timestamp() - START)))]
    app = open_app(url, spy.handler, clock=clock, schedules=listed)
    workers = [ticker_of(app), ticker_of(app)]
    for clock.ahead, seconds in errors:
        for _ in range(seconds // 4):
            clock.advance(4)
            for worker in workers:
                worker.step(longest_wait=4)
    open_app(url, spy.handler, clock=clock).drain()
    return sorted(spy.handled)


@pytest.mark.parametrize(
    ("schedule", "after"),
    [
        (lambda make: Every(60, make), [188, 248]),
        (lambda make: Cron("* * * * *", make), [180, 240]),
    ],
    ids=["every", "cron"],
)
def test_a_schedule_goes_on(open_app, shared_url, clock, schedule, after):
    ticks = ticks_under(open_app, shared_url, clock, schedule, [(0, 120), (DAY, 4), (0, 128)])
    assert ticks == [60, 120, *after, DAY + 120]


def test_a_step_back_over_one_tick_does_not_repeat_it(open_app, shared_url, clock):
    errors = [(0, 64), (-30, 100)]
    ticks = ticks_under(open_app, shared_url, clock, lambda make: Cron("* * * * *", make), errors)
    assert ticks == [60, 120]


def work(clock, worker, seconds):
    for _ in range(seconds * 2):
        for call in list(iter(worker.claim, None)):
            worker.end(call)
        worker.dispatcher.step(leasing=False)
        clock.advance(0.5)


@pytest.mark.parametrize("straddles", [False, True])
def test_a_limit_is_neither_used_up_nor_given_anew(open_app, shared_url, clock, straddles):
    times = []
    limits = [Limit("api", calls=5, per=10)]
    spy = Spy(lambda _: times.append(clock.monotonic() - START), size=1, max_wait=0, limits=limits)
    app = open_app(shared_url, spy.handler, clock=clock)
    app.publish_many(jobs(100))
    clock.ahead = DAY
    worker = Stepper(app)
    running = worker.claim() if straddles else None
    work(clock, worker, 4)
    clock.ahead = 0
    if running:
        worker.end(running)
    work(clock, worker, 45)
    assert len(times) >= 20
    assert all(sixth - first >= 10 for first, sixth in zip(times, times[5:], strict=False))


def test_a_handler_that_waited_in_the_future_keeps_nothing_back(open_app, shared_url, clock):
    limits = [Limit("api", calls=1, per=10)]
    gone = open_app(shared_url, Spy(name="gone", size=1, limits=limits).handler, clock=clock)
    gone.publish_many(jobs(2), priority=1)
    spy = Spy(size=1, limits=limits)
    app = open_app(shared_url, spy.handler, clock=clock)
    app.publish(Job(7))
    clock.ahead = DAY
    work(clock, Stepper(gone), 4)
    clock.ahead = 0
    work(clock, Stepper(app), 15)
    assert spy.handled == [7]
