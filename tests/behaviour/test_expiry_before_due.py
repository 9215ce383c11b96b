"""A message that would expire before it is due could never run, so publishing it raises."""

from datetime import UTC, datetime

import pytest

import thresher
from tests.support.messages import Job, Spy


@pytest.fixture(params=["delay", "at"])
def due_in(request, clock):
    if request.param == "delay":
        return lambda seconds: {"delay": seconds}
    return lambda seconds: {"at": datetime.fromtimestamp(clock.now() + seconds, UTC)}


def test_it_is_refused(make_app, due_in):
    app = make_app(Spy().handler)
    for publish in (app.publish, app.request, lambda job, **o: app.publish_many([job], **o)):
        with pytest.raises(thresher.ConfigError, match="expire after 10 s, and is not due for 60"):
            publish(Job(1), expires_in=10, **due_in(60))
    assert app.status()["work"].pending == 0


def test_one_that_would_expire_just_as_it_is_due_is_refused(make_app):
    with pytest.raises(thresher.ConfigError, match="could never run"):
        make_app(Spy().handler).publish(Job(1), delay=60, expires_in=60)


@pytest.mark.parametrize("wait", [0, 9])
def test_one_that_is_due_in_time_runs(make_app, clock, due_in, wait):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish(Job(1), expires_in=10, **due_in(wait))
    clock.advance(9.5)
    app.drain()
    assert spy.handled == [1]


def test_such_a_follow_up_fails_its_call(make_app, due_in):
    @thresher.handler(rules=[thresher.On(thresher.ConfigError).dead_letter()])
    def work(job: Job, outcome: thresher.Outcome):
        outcome.publish(Job(2), expires_in=10, **due_in(60))

    app = make_app(work)
    app.publish(Job(1))
    app.drain()
    [letter] = app.dead_letters.find()
    assert "could never run" in letter.error
