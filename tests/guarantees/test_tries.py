"""How often a message is tried in a quiet queue, and `max_attempts`."""

import logging
from itertools import pairwise

import pytest

import thresher
from tests.guarantees.test_clock_jumps import work_and_beat
from tests.support.jumping_clock import JumpingClock
from tests.support.messages import Job, Spy, by_key, dead, jobs
from tests.support.stepper import Stepper
from tests.support.trouble import Trial, after, early, outage
from thresher import Drained, On, Outcome, Probe, RetryLater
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
    (worker := Stepper(app)).run(600)
    worker.heartbeat.renew()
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


def scripted(make_app, clock, script, **options):
    """One message. `script` is given the call's number and gives an error to raise, an error in a
    list to report, a delay or "retry" to retry, or None to pass."""
    times = []

    @thresher.handler(**options)
    def work(job: Job, outcome: Outcome):
        times.append(clock.now())
        match script(len(times)):
            case BaseException() as error:
                raise error
            case [error]:
                outcome.fail(job, error)
            case "retry":
                outcome.retry(job)
            case int(delay):
                outcome.retry(job, delay)

    app = make_app(work)
    app.publish(Job(0))
    return app, Stepper(app), times


def test_outage_proof_reported_items_outlive_an_outage_that_begins_in_their_call():
    with Trial(after(10, outage(0, 2 * HOUR)), reports="fail") as trial:
        trial.publish(100)
        trial.finish()
        assert trial.calls[0].passed
        assert (trial.dead, len(trial.handled_at)) == ([], 100)


def test_outage_proof_a_pass_beside_a_retried_item_does_not_single_it_out(make_app, clock):
    start = clock.now()

    @thresher.batch(max_wait=0)
    def work(items: list[Job], outcome: Outcome):
        if 10 < clock.now() - start < 2 * HOUR:
            raise ValueError
        for job in items:
            if job.bad and clock.now() - start <= 10:
                outcome.retry(job)

    app = make_app(work)
    worker = Stepper(app)
    app.publish_many(jobs(2, bad={0}))
    worker.run(3)
    app.publish(Job(2))
    worker.run(4 * HOUR)
    assert (dead(app), app.status()["work"].pending) == ([], 0)


@pytest.mark.parametrize("retries", [1, 3, 12])
@pytest.mark.parametrize("error", [ValueError(), [ValueError()]])
@pytest.mark.parametrize("rules", [[], [On(ValueError).retry(60, 300)]])
def test_retries_use_up_no_attempts_and_none_of_a_rules_delays(
    make_app, clock, retries, error, rules
):
    app, worker, times = scripted(
        make_app,
        clock,
        lambda call: "retry" if call <= retries else error,
        probe=Probe.individually(),
        rules=rules,
    )
    worker.run(HOUR)
    assert (dead(app), len(times)) == ([0], retries + 3)
    if rules:
        assert [b - a for a, b in pairwise(times[-3:])] == pytest.approx([60, 300], abs=0.1)


@pytest.mark.parametrize("every", [2, 5])
def test_a_delay_keeps_an_items_record_and_is_kept_exactly(make_app, clock, every):
    app, worker, times = scripted(
        make_app, clock, lambda call: ValueError() if call % every else 7, max_attempts=6
    )
    worker.run(HOUR)
    assert dead(app) == [0]
    assert len(times) - len(times) // every == 6
    assert times[every] - times[every - 1] == pytest.approx(7, abs=0.1)


def test_an_item_that_was_retried_first_is_logged_when_it_becomes_a_suspect(
    make_app, clock, caplog
):
    _, worker, _ = scripted(make_app, clock, lambda call: "retry" if call < 6 else ValueError())
    worker.run(600)
    [record] = [record for record in caplog.records if "is a suspect" in record.getMessage()]
    assert record.exc_info[0] is ValueError


@pytest.mark.parametrize("first", ["retry", [ValueError()]])
def test_a_pause_changes_neither_what_is_a_suspect_nor_when_it_is_dead(make_app, clock, first):
    app, worker, times = scripted(
        make_app, clock, lambda call: first if call < 5 else [RetryLater(300)]
    )
    worker.run(30)
    status = app.status()["work"]
    assert (status.state, status.suspects) == ("paused", first != "retry")
    dead_at = status.dead_at and status.dead_at.timestamp()
    assert dead_at == (None if first == "retry" else pytest.approx(times[0] + 3 * DAY, abs=1))


@pytest.mark.parametrize("act", [ValueError(), ConnectionError(), "retry"])
def test_the_time_of_death_that_is_told_allows_for_max_attempts(make_app, clock, caplog, act):
    app, worker, times = scripted(make_app, clock, lambda call: act, max_attempts=18)
    worker.run(100)
    told = app.status()["work"].dead_at
    worker.run(HOUR)
    assert dead(app) == [0]
    if act != "retry":
        assert told.timestamp() - times[0] == pytest.approx(times[-1] - times[0], rel=0.3)
    [line] = [line for line in caplog.messages if "will be dead" in line]
    assert " min" in line


def test_a_retried_scope_is_logged_once_though_other_items_recover(caplog):
    with Trial(early(1, 3, lambda n: 10 * n), reports="retry") as trial:
        trial.stream(0.1, 1500, bad=[0])
        assert len(trial.handled_at) == 149
    assert sum("has kept messages back" in line for line in caplog.messages) == 1


@pytest.mark.parametrize(("count", "most"), [(1, 25), (200, 80)])
def test_few_tries_after_the_clock_has_been_a_day_ahead(open_app, shared_url, count, most):
    def fail(_):
        raise ConnectionError

    clock, spy = JumpingClock(1e9), Spy(fail, size=1, max_wait=0)
    app = open_app(shared_url, spy.handler, clock=clock)
    app.publish_many(jobs(count))
    clock.ahead = DAY
    worker = Stepper(app)
    work_and_beat(clock, worker, 4)
    clock.ahead, before = 0, len(spy.calls)
    work_and_beat(clock, worker, 200)
    assert 5 <= len(spy.calls) - before <= most


def test_max_attempts_of_the_app_shows_in_dead_at_while_down(make_app, clock):
    def act(items):
        raise ConnectionError

    app = make_app(Spy(act, max_wait=0).handler, max_attempts=20)
    app.publish(Job(0))
    Stepper(app).run(100)
    status = app.status()["work"]
    assert status.state == "down"
    assert status.dead_at.timestamp() < clock.now() + HOUR
