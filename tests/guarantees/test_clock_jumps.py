"""The store's clock jumps a day ahead for a few seconds, while real time goes on."""

from datetime import UTC, datetime

import pytest

from tests.support.jumping_clock import JumpingClock
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.stepper import Stepper
from tests.support.ticking import ticker_of
from thresher import Cron, Every, Limit

DAY = 86_400
START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


@pytest.fixture
def clock():
    return JumpingClock(START)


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


def timed_spy(clock, **options):
    """A spy, and by number when each job was called, in real time."""
    at = {}
    return Spy(lambda items: at.update({j.n: clock.monotonic() for j in items}), **options), at


def work_and_beat(clock, worker, seconds):
    for _ in range(seconds):
        worker.heartbeat.beat()
        work(clock, worker, 1)


def jump_ahead_and_back(clock, app, worker):
    clock.ahead = DAY
    app.publish(Job(0, "a"))
    work_and_beat(clock, worker, 4)
    clock.ahead = 0


@pytest.mark.parametrize("keying", ["coalesce_by", "order_by", None])
def test_debounce_still_waits_for_quiet(open_app, shared_url, clock, keying):
    spy, at = timed_spy(clock, debounce=5, max_wait=60, **{keying: by_key} if keying else {})
    app = open_app(shared_url, spy.handler, clock=clock)
    worker = Stepper(app)
    jump_ahead_and_back(clock, app, worker)
    work_and_beat(clock, worker, 6)
    assert spy.handled == [0]
    for n in (1, 2, 3):
        work_and_beat(clock, worker, 3)
        app.publish(Job(n, "a"))
    last = clock.monotonic()
    work_and_beat(clock, worker, 7)
    assert spy.calls[1:] == [[3] if keying == "coalesce_by" else [1, 2, 3]]
    assert 5 <= at[3] - last <= 6


@pytest.mark.parametrize("keying", ["coalesce_by", "order_by"])
def test_max_wait_still_ends_a_debounce(open_app, shared_url, clock, keying):
    spy, at = timed_spy(clock, debounce=5, max_wait=10, **{keying: by_key})
    app = open_app(shared_url, spy.handler, clock=clock)
    worker = Stepper(app)
    jump_ahead_and_back(clock, app, worker)
    work_and_beat(clock, worker, 6)
    first = clock.monotonic()
    for n in range(1, 8):
        app.publish(Job(n, "a"))
        work_and_beat(clock, worker, 2)
    assert 10 <= at[spy.calls[1][-1]] - first <= 11


def test_a_key_that_was_restless_during_the_jump_runs(open_app, shared_url, clock):
    spy = Spy(debounce=2, max_wait=60, coalesce_by=by_key)
    app = open_app(shared_url, spy.handler, clock=clock)
    worker = Stepper(app)
    clock.ahead = DAY
    for n in range(4):
        app.publish(Job(n, "a"))
        work_and_beat(clock, worker, 1)
    clock.ahead = 0
    work_and_beat(clock, worker, 3)
    assert spy.calls == [[3]]
    assert app.status()["work"].pending == 0


@pytest.mark.parametrize("keying", ["coalesce_by", "order_by", None])
def test_a_batch_still_fills_for_max_wait_and_no_longer(open_app, shared_url, clock, keying):
    spy, at = timed_spy(clock, max_wait=10, **{keying: by_key} if keying else {})
    app = open_app(shared_url, spy.handler, clock=clock)
    worker = Stepper(app)
    jump_ahead_and_back(clock, app, worker)
    work_and_beat(clock, worker, 11)
    assert spy.handled == [0]
    first = clock.monotonic()
    for job in (Job(1, "a"), Job(2, "b")):
        app.publish(job)
        work_and_beat(clock, worker, 6)
    assert spy.calls[1:] == [[1, 2]]
    assert 10 <= at[1] - first <= 11


def test_a_call_that_fails_across_the_step_back_is_tried_again(open_app, shared_url, clock):
    def fail_once(_):
        if len(spy.calls) == 1:
            raise ConnectionError

    spy = Spy(fail_once, max_wait=0)
    app = open_app(shared_url, spy.handler, clock=clock)
    app.publish(Job(0))
    clock.ahead = DAY
    worker = Stepper(app)
    worker.heartbeat.beat()
    call = worker.claim()
    clock.ahead = 0
    work_and_beat(clock, worker, 3)
    worker.finish(call)
    work_and_beat(clock, worker, 3)
    assert spy.handled == [0]


def test_a_worker_that_died_in_the_future_loses_its_call(open_app, shared_url, clock):
    spy = Spy(max_wait=0, order_by=by_key)
    app = open_app(shared_url, spy.handler, clock=clock, lease=8)
    app.publish(Job(0, "a"))
    clock.ahead = DAY
    dead = Stepper(app)
    dead.heartbeat.beat()
    assert dead.claim()
    clock.advance(4)
    clock.ahead = 0
    app.publish(Job(1, "a"))
    worker = Stepper(app)
    work_and_beat(clock, worker, 20)
    assert spy.handled == [0, 1]
    assert [one.id for one in app.status()["work"].workers] == [worker.context.id]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_what_failed_in_the_future_is_tried_again(open_app, shared_url, clock, is_replaced):
    def fail_while_ahead(_):
        if clock.ahead:
            raise ConnectionError

    spy = Spy(fail_while_ahead, max_wait=0)
    app = open_app(shared_url, spy.handler, clock=clock, lease=8)
    worker = Stepper(app)
    jump_ahead_and_back(clock, app, worker)
    work_and_beat(clock, Stepper(app) if is_replaced else worker, 20)
    assert spy.handled == [0]


def test_an_operator_reaches_what_was_published_in_the_future(open_app, shared_url, clock):
    app = open_app(shared_url, Spy().handler, clock=clock)
    clock.ahead = DAY
    app.publish(Job(0), delay=60)
    clock.ahead = 0
    assert app.messages.retry(handler="work") == 1
    assert app.messages.discard(handler="work") == 1


def test_a_suspect_from_the_future_is_tried_ever_less_often(open_app, shared_url, clock):
    spy = Spy(max_wait=0)
    app = open_app(shared_url, spy.handler, clock=clock)
    worker = Stepper(app)
    clock.ahead = DAY
    app.publish(Job(0, bad=True))
    work_and_beat(clock, worker, 4)
    clock.ahead = 0
    work_and_beat(clock, worker, 60)
    assert len(spy.calls) < 20
