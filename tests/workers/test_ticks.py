"""Schedules whose handler is behind."""

import pytest

import thresher
from tests.support.messages import Job, Spy
from tests.support.ticking import ticker_of

HOUR = 3600


def tick_for(hours, app, clock):
    ticker = ticker_of(app)
    for _ in range(hours):
        clock.advance(HOUR)
        ticker.step()
        ticker.step()


def test_no_tick_while_the_last_is_pending_in_that_queue(make_app, clock):
    broken, sound = Spy(name="broken"), Spy(name="sound")
    schedules = [thresher.Every(HOUR, Job(n), skip_if_pending=True) for n in (1, 2)]
    app = make_app(broken.handler, sound.handler, schedules=schedules)
    app.pause("broken")
    for _ in range(24):
        tick_for(1, app, clock)
        app.drain()
    app.resume("broken")
    app.drain()
    assert (broken.handled, sound.handled) == ([1, 2], [1, 2] * 24)
    tick_for(1, app, clock)
    app.drain()
    assert broken.handled == [1, 2] * 2


@pytest.mark.parametrize("skips", [False, True])
def test_a_ticks_message_expires(make_app, clock, skips):
    spy, hours = Spy(), iter(range(100))
    schedule = thresher.Cron(
        "@hourly", lambda at: Job(next(hours)), expires_in=HOUR - 1, skip_if_pending=skips
    )
    app = make_app(spy.handler, schedules=[schedule])
    tick_for(24, app, clock)
    assert app.drain() == thresher.Drained(handled=1, discarded=23)
    assert spy.handled == [23]


def test_schedules_that_share_a_timer_must_agree():
    schedules = [thresher.Every(1, Job(0)), thresher.Every(1, Job(1), expires_in=5)]
    with pytest.raises(thresher.ConfigError, match="differ in expires_in"):
        thresher.App([Spy().handler], schedules=schedules)
