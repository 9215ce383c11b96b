"""How often a message is tried in a quiet queue, and `max_attempts`."""

import logging
from itertools import pairwise

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, dead, jobs
from tests.support.stepper import Stepper
from tests.support.trouble import Trial, outage
from thresher import Drained, On, Probe, RetryLater
from thresher.stores.queue import leases

HOUR, DAY = 3600, 86_400


def too_many():
    error = RuntimeError()
    error.status = 429
    return error


@pytest.mark.parametrize("error", [ValueError, ConnectionError, too_many])
@pytest.mark.parametrize("reports", [None, "fail", "retry"])
def test_few_tries_for_a_lone_bad_message(url, error, reports):
    with Trial(error=error, reports=reports, store=url) as trial:
        trial.publish(1, bad=[0])
        trial.run(HOUR)
        assert len(trial.calls) <= 30
        is_outage = error is not ValueError and reports != "retry"
        assert trial.status.state == ("down" if is_outage else "degraded")
        trial.run(3 * DAY - HOUR - 1)
        assert trial.dead == []
        trial.run(2)
        assert trial.dead == [0]
        times = [call.at - trial.calls[0].at for call in trial.calls]
        assert all(later >= 1.39 * at for at, later in pairwise(times[:-1]))
        assert len(times) <= 42


@pytest.mark.parametrize("seconds", [30, 600, 7 * HOUR])
@pytest.mark.parametrize("reports", [None, "fail", "retry"])
def test_few_tries_a_quiet_queue_notices_the_end_within_half_the_outage(seconds, reports):
    with Trial(outage(0, seconds), reports=reports) as trial:
        trial.publish(3)
        trial.finish()
        assert len(trial.handled_at) == 3
        assert trial.ended_at <= 1.5 * seconds + 1


@pytest.mark.parametrize("reports", [None, "fail", "retry"])
def test_few_tries_the_first_pass_brings_the_others_back_at_once(url, reports):
    with Trial(outage(0, 5000), reports=reports, store=url, max_wait=0) as trial:
        trial.publish(3)
        trial.run(5000)
        trial.publish(1)
        trial.run(20)
        assert len(trial.handled_at) == 4


def test_few_tries_tenants_with_one_message_each_hear_of_each_others_recovery(url):
    with Trial(outage(0, 2000), error=ConnectionError, store=url) as trial:
        trial.publish(30, tenant=lambda job: str(job.n))
        trial.finish()
        first = min(trial.handled_at.values())
        assert trial.ended_at <= max(first, 2000 + 2000 / 8) + 1


def test_few_tries_an_operator_brings_one_forward(url):
    with Trial(outage(0, 5000), store=url) as trial:
        trial.publish(1)
        trial.run(5000)
        trial.app.resume("work")
        trial.run(1)
        assert list(trial.handled_at) == [0]


def test_few_tries_retrying_every_item_backs_off_and_says_so_once(url, caplog):
    caplog.set_level(logging.INFO, "thresher")
    with Trial(outage(0, 600), reports="retry", store=url) as trial:
        trial.publish(300)
        trial.run(55)
        assert (trial.status.state, caplog.messages) == ("ok", [])
        trial.run(545)
        status = trial.status
        assert (status.state, status.suspects, status.retrying) == ("degraded", 0, 300)
        assert "Outcome.retry" in status.reason
        assert len(trial.calls) <= 3 * 24
        [record] = caplog.messages
        assert "is degraded" in record
        trial.finish()
        assert (trial.status.state, len(trial.handled_at)) == ("ok", 300)


def test_a_retry_with_its_own_delay_is_no_trouble_and_no_attempt(make_app):
    @thresher.handler(max_attempts=2)
    def poll(job: Job, outcome: thresher.Outcome):
        outcome.retry(job, 30)

    app = make_app(poll)
    app.publish(Job(0))
    Stepper(app).run(600)
    assert (app.status()["poll"].state, dead(app)) == ("ok", [])


@pytest.mark.parametrize("most", [1, 3, 7])
@pytest.mark.parametrize("reports", [None, "fail", "retry"])
@pytest.mark.parametrize("error", [ValueError, ConnectionError])
def test_max_attempts_is_how_often_a_lone_message_runs(url, most, reports, error):
    with Trial(error=error, reports=reports, store=url, max_attempts=most) as trial:
        trial.publish(1, bad=[0])
        trial.run(60)
        [letter] = trial.app.dead_letters.find()
        assert (len(trial.calls), letter.attempts) == (most, most)
        assert f"max_attempts={most}" in letter.reason


def test_max_attempts_of_the_app_is_the_default_and_beats_a_rules_delays(make_app):
    plain, own = Spy(rules=[On(ValueError).retry(*[1] * 9)]), Spy(name="own", max_attempts=2)
    app = make_app(plain.handler, own.handler, max_attempts=3)
    app.publish(Job(0, bad=True))
    assert app.drain() == Drained(dead=2)
    assert (len(plain.calls), len(own.calls)) == (3, 2)


def test_max_attempts_leaves_out_a_batch_mates_failures(make_app):
    spy = Spy(max_attempts=2)
    app = make_app(spy.handler)
    app.publish_many(jobs(16, bad=[5]))
    Stepper(app).run(10)
    assert (dead(app), len(spy.handled), spy.calls.count([5])) == ([5], 15, 2)


def test_max_attempts_leaves_out_pauses_and_shared_crashes(make_app):
    def act(items):
        if len(spy.calls) < 4:
            raise RetryLater(1)

    spy = Spy(act, size=1, concurrency=2, max_attempts=1)
    app = make_app(spy.handler)
    app.publish(Job(0))
    crashing = Stepper(app)
    assert crashing.claim()
    leases.retire(app.runtime.database, crashing.context.id)
    Stepper(app).run(10)
    assert (spy.handled, dead(app)) == ([0], [])


def test_max_attempts_counts_a_batch_that_is_never_split(make_app):
    spy = Spy(probe=Probe.none(retry_for=HOUR), max_attempts=4)
    app = make_app(spy.handler)
    app.publish_many(jobs(3, bad=[1]))
    Stepper(app).run(10)
    assert (dead(app), len(spy.calls)) == ([0, 1, 2], 4)


def test_max_attempts_starts_again_for_a_keys_newer_value(make_app):
    spy = Spy(coalesce_by=by_key, max_attempts=5, max_wait=0)
    app = make_app(spy.handler)
    app.publish(Job(0, "k", bad=True))
    worker = Stepper(app)
    worker.run(5, until=lambda: len(spy.calls) == 4)
    app.publish(Job(1, "k", bad=True))
    worker.run(60)
    assert (dead(app), spy.calls) == ([0, 1], [[0]] * 4 + [[1]] * 5)


@pytest.mark.parametrize("value", [0, -1, 2.5, "3"])
def test_max_attempts_must_be_a_count(value):
    with pytest.raises(thresher.ConfigError, match="max_attempts must be a whole number"):
        Spy(max_attempts=value)
    with pytest.raises(thresher.ConfigError, match="max_attempts must be a whole number"):
        thresher.App([], max_attempts=value)
