"""Isolated, Outage-proof, Flake-proof and Unblocked, with their numbers."""

import os
from collections import Counter
from random import Random

import pytest

from tests.support.messages import AT_ONCE, Job, Spy, dead, jobs, refuse_bad
from tests.support.stepper import Stepper
from tests.support.trouble import Trial, brownout, outage
from thresher import Drained, Probe

SOAK = bool(os.environ.get("THRESHER_SOAK"))


class Service:
    """A dependency that a test can take down."""

    def __init__(self, clock):
        self.up = True
        self.failed_at = []
        self._clock = clock

    def __call__(self, items):
        if not self.up or any(job.key == "broken" for job in items):
            self.failed_at.append(self._clock.now())
            raise ConnectionError("refused")
        refuse_bad(items)


def isolate(app, spy, position):
    app.publish_many(jobs(500, bad=[position]))
    assert app.drain() == Drained(handled=499, left=1)
    assert sorted(spy.handled) == [n for n in range(500) if n != position]
    assert len(spy.calls) <= 16
    worker = Stepper(app, position)
    worker.run(3590)
    assert dead(app) == []
    worker.run(15)
    assert dead(app) == [position]
    assert len(spy.calls) <= 40


@pytest.mark.parametrize("position", [0, 1, 250, 498, 499])
def test_isolated_one_poison_in_500_is_set_aside_within_16_calls_and_dead_within_40(
    make_app, position
):
    spy = Spy(size=500)
    isolate(make_app(spy.handler), spy, position)


@pytest.mark.soak
def test_isolated_at_any_position(open_app, clock):
    for position in range(0, 500, 1 if SOAK else 13):
        spy = Spy(size=500)
        isolate(open_app("memory://", spy.handler, clock=clock), spy, position)


@pytest.mark.parametrize("bad", [[0, 1], [0, 99], [98, 99], [10, 50, 51]])
def test_isolated_several_poison_messages_cost_only_themselves(make_app, bad):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish_many(jobs(100, bad))
    assert app.drain().handled == 100 - len(bad)
    app.publish(Job(100))
    Stepper(app).run(3610)
    assert dead(app) == bad


def test_isolated_poison_alone_waits_and_dies_once_healthy_messages_flow(make_app):
    spy = Spy(max_wait=0)
    app = make_app(spy.handler)
    app.publish(Job(0, bad=True))
    worker = Stepper(app)
    worker.run(4000)
    assert (dead(app), app.status()["work"].state) == ([], "degraded")
    app.publish_many(jobs(50, start=1))
    worker.run(0.01)
    assert spy.calls[-2:] == [list(range(1, 51)), [0]]
    worker.run(80)
    assert dead(app) == [0]


@pytest.mark.parametrize(
    ("size", "concurrency", "tenants", "backlog"),
    [(500, 1, 1, 3000), (100, 1, 1, 5), (1, 10, 1, 150), (1, 10, 3, 150), (10, 4, 2, 300),
     (10, 1, 60, 300), (1, 10, 150, 150)],
)  # fmt: skip
def test_outage_proof_few_calls_no_deaths_and_a_prompt_return(
    make_app, clock, size, concurrency, tenants, backlog
):
    service = Service(clock)
    spy = Spy(service, size=size, concurrency=concurrency)
    app = make_app(spy.handler)
    worker = Stepper(app)
    app.publish_many(jobs(backlog), tenant=lambda job: str(job.n % tenants))
    service.up = False
    for second in range(61):  # messages keep coming
        app.publish(Job(backlog + second), tenant=str(second % tenants))
        worker.run(1)
    assert sum(at < service.failed_at[0] + 60 for at in service.failed_at) <= 60
    assert app.status()["work"].state == "down"
    worker.run(60)
    before = len(service.failed_at)
    worker.run(150)
    assert len(service.failed_at) - before <= 11 * (tenants if tenants < 4 else 1)
    service.up = True
    worker.run(20)
    assert spy.handled
    # A scope with nothing else to send hears of the end from the others, and follows more slowly.
    worker.run(271 / 8 if tenants == backlog else 0)
    assert sorted(spy.handled) == list(range(backlog + 61))


@pytest.mark.parametrize("first_failing_call", range(15))
def test_outage_proof_an_outage_in_mid_probe_kills_only_the_poison(make_app, first_failing_call):
    def act(items):
        if len(spy.calls) > first_failing_call and outage:
            raise ConnectionError
        refuse_bad(items)

    spy, outage = Spy(act, size=128, max_wait=0), [True]
    app = make_app(spy.handler)
    app.publish_many(jobs(128, bad=[77]))
    worker = Stepper(app)
    worker.run(100)
    outage.clear()
    worker.run(40)
    assert sorted(spy.handled) == [n for n in range(128) if n != 77]
    assert dead(app) in ([], [77])


def test_outage_proof_for_all_of_give_up_after(make_app, clock):
    service = Service(clock)
    app = make_app(Spy(service).handler)
    app.publish_many(jobs(20))
    service.up, worker, end = False, Stepper(app), clock.now() + 3 * 86_400
    while clock.now() < end - 4000:
        worker.run(20)
        clock.advance(3600)
    clock.advance(end - 30 - clock.now())
    worker.run(29)
    service.up = True
    worker.run(20)
    assert (dead(app), app.status()["work"].pending) == ([], 0)


@pytest.mark.parametrize("broken", [1, 3, 12])
def test_outage_proof_failing_tenants_do_not_slow_the_others(make_app, clock, broken):
    spy = Spy(Service(clock), size=10, max_wait=0)
    app = make_app(spy.handler)
    worker = Stepper(app)
    app.publish_many([Job(-n, "broken") for n in range(300)], tenant=lambda j: str(j.n % broken))
    for n, quiet in enumerate([0, 0.5, 5, 60, 600], start=1):
        worker.run(quiet)
        app.publish(Job(n), tenant="healthy")
        worker.run(0.1)
        assert spy.handled[-1:] == [n]


@pytest.mark.parametrize("latency", [0.001, 0.03, 0.2])
@pytest.mark.parametrize("error", [ConnectionError, RuntimeError])
def test_outage_proof_what_an_outage_split_joins_up_again(latency, error):
    for seed, seconds in enumerate([0.1, 0.33, 0.4, 0.55, 0.8, 1.3, 2, 7, 45, 1000]):
        with Trial(
            outage(0, seconds), error=error, latency=latency, max_wait=0, seed=seed
        ) as trial:
            trial.publish(20)
            trial.finish(1.5 * seconds + 20)
            assert len(trial.handled_at) == 20
            assert sum(call.passed for call in trial.calls) <= 3


@pytest.mark.parametrize("size", [1, 100])
def test_outage_proof_one_pass_in_a_long_outage_kills_nothing(size):
    def fails(now, jobs):
        return now < 15_000 and jobs[0].n != 40

    with Trial(fails, size=size) as trial:
        trial.publish(40)
        trial.run(7200)
        trial.publish(1)
        trial.finish()
        assert trial.handled_at[40] < 7260
        assert (trial.dead, len(trial.handled_at)) == ([], 41)


def test_outage_proof_a_batch_that_may_not_be_split_is_one_mail(url):
    probe = Probe.none(retry_for=600)
    with Trial(outage(0, 90), error=ConnectionError, probe=probe, store=url) as trial:
        trial.publish(20)
        trial.finish(110)
        assert len(trial.handled_at) == 20
        assert {len(call.jobs) for call in trial.calls} == {20}


@pytest.mark.parametrize(("size", "concurrency"), [(1, 1), (1, 10), (20, 1), (20, 4)])
def test_flake_proof_the_handler_keeps_half_its_rate(size, concurrency):
    calls, latency = 1500, 0.05
    with Trial(
        brownout(0.2, seed=size), latency=latency, size=size, concurrency=concurrency
    ) as trial:
        trial.publish(calls * size)
        trial.finish()
        assert len(trial.handled_at) == calls * size
        assert trial.ended_at <= 2 * calls * latency / concurrency


def test_flake_proof_the_rate_holds_when_each_batch_has_every_key():
    with Trial(brownout(0.2), size=20, order_by=lambda job: job.n % 5) as trial:
        trial.publish(10_000)
        trial.finish()
        assert trial.ended_at <= 2 * 500 * trial.latency


def test_flake_proof_for_drains_that_are_hours_apart(open_app, clock):
    spy = Spy(flaky(1), size=1, probe=Probe.bisect(attempts=1))
    app = open_app("memory://", spy.handler, clock=clock)
    for start in range(0, 2000, 400):
        app.publish_many(jobs(400, bad=[7], start=start))
        app.drain()
        clock.advance(7200)
    assert set(dead(app)) <= {7}
    assert len(spy.handled) > 1900


def flaky(seed):
    random = Random(seed)

    def act(items):
        if random.random() < 0.2:
            raise RuntimeError
        refuse_bad(items)

    return act


@pytest.mark.parametrize("size", [1, 3, 50])
def test_flake_proof_on_every_store(make_app, size):
    app = make_app(Spy(flaky(size), size=size).handler)
    app.publish_many(jobs(300))
    Stepper(app).run(600, latency=0.02)
    assert (dead(app), app.status()["work"].pending) == ([], 0)


@pytest.mark.soak
@pytest.mark.parametrize(("size", "concurrency"), [(1, 1), (1, 10), (2, 1), (500, 1)])
def test_flake_proof_nothing_dies(open_app, clock, size, concurrency):
    total = 100_000 if SOAK else 2_500
    spy = Spy(flaky(concurrency), size=size, concurrency=concurrency)
    app = open_app("memory://", spy.handler, clock=clock)
    app.publish_many(jobs(total))
    Stepper(app).run(86_400, latency=0.05)
    assert (dead(app), len(spy.handled)) == ([], total)


@pytest.mark.parametrize(("size", "good"), [(500, 1), (100, 500), (1, 100)])
def test_unblocked_good_messages_get_past_2000_bad_ones(make_app, size, good):
    spy = Spy(size=size)
    app = make_app(spy.handler)
    app.publish_many(jobs(2000 + good, bad=range(2000)))
    Stepper(app).run(5, latency=0.01, until=lambda: len(spy.handled) == good)
    assert sorted(spy.handled) == list(range(2000, 2000 + good))


def test_unblocked_when_each_bad_message_has_its_own_tenant(make_app, clock):
    spy = Spy(max_wait=0)
    app = make_app(spy.handler)
    app.publish_many(jobs(1100, bad=range(1100)), tenant=lambda job: str(job.n))
    clock.advance(0.01)
    app.publish(Job(-1), tenant="zz")
    Stepper(app).run(1, latency=0.01, until=lambda: spy.handled)
    assert spy.handled == [-1]


def test_unblocked_the_bad_ones_die_as_further_calls_succeed(make_app):
    spy = Spy(max_wait=0, probe=AT_ONCE)
    app = make_app(spy.handler)
    app.publish_many(jobs(200, bad=range(200)))
    worker = Stepper(app)
    for n in range(200, 225):
        worker.run(1)
        app.publish(Job(n))
    worker.run(1)
    assert Counter(spy.handled) == Counter(range(200, 225))
    assert dead(app) == list(range(200))
