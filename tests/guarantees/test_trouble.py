"""Patient, Gentle and Fair, with their numbers. The stream is 20 messages a second."""

import math

import pytest

from tests.support import trouble
from tests.support.trouble import Trial


@pytest.mark.parametrize(
    ("seconds", "error"), [(60, RuntimeError), (600, KeyError), (6 * 3600, ConnectionError)]
)
def test_patient_one_shard_is_down(seconds, error):
    with Trial(trouble.shard_down(8, seconds), error=error) as trial:
        trial.stream(20, 120)
        trial.finish()
        assert (trial.dead, len(trial.handled_at)) == ([], 2400)
        assert trial.longest_wait(lambda n: n % 8) <= 30
        held = [trial.handled_at[n] for n, at in trial.sent_at.items() if at < seconds]
        assert max(held) <= seconds + max(30, seconds / 5)


def test_patient_on_every_store_and_the_suspects_return_together(url):
    with Trial(trouble.shard_down(4, 100), store=url, size=50) as trial:
        trial.publish(200)
        trial.run(99)
        assert (trial.status.state, trial.status.suspects) == ("degraded", 50)
        trial.finish(31)
        assert (trial.status.state, len(trial.handled_at)) == ("ok", 200)
        assert max(len(call.jobs) for call in trial.calls if call.passed and call.at > 100) > 3


def test_patient_a_few_messages_are_early():
    with Trial(trouble.early(50, 5, lambda n: trial.sent_at[n])) as trial:
        trial.stream(20, 120)
        trial.finish()
        assert (trial.dead, len(trial.handled_at)) == ([], 2400)
        assert trial.longest_wait() <= 30


@pytest.mark.parametrize("seed", range(3))
def test_patient_most_calls_fail_for_a_minute(seed):
    with Trial(trouble.brownout(0.8, 60, seed), seed=seed) as trial:
        trial.stream(20, 120)
        trial.finish()
        assert (trial.dead, len(trial.handled_at)) == ([], 2400)
        assert all(trial.handled_at[n] <= max(at, 60) + 30 for n, at in trial.sent_at.items())


def test_patient_an_error_that_others_recover_from_kills_nothing_after_retry_for():
    early = trouble.early(10, 3, lambda n: trial.sent_at[n])
    with Trial(early, lambda now, jobs: now < 9000 and any(j.n == 1 for j in jobs)) as trial:
        for _ in range(10):
            trial.publish(10)
            trial.run(1000)
        trial.finish()
        assert (trial.dead, len(trial.handled_at)) == ([], 100)


@pytest.mark.parametrize(("idle_first", "dead_after"), [(True, 6600), (False, 8000)])
def test_patient_only_idle_time_after_a_recovery_extends_it(idle_first, dead_after):
    with Trial(lambda now, jobs: jobs[0].n == 10 and now < trial.sent_at[10] + 3) as trial:
        trial.publish(10, bad=[0])
        trial.run(20)
        for is_idle in (idle_first, not idle_first):
            if is_idle:
                trial.app.runtime.clock.advance(3000 if idle_first else 5000)
            else:
                trial.run(1)
                trial.publish(1)  # it fails as the bad one does, and then passes
            trial.run(20)
        trial.run(dead_after - trial.now)
        assert (trial.dead, len(trial.handled_at)) == ([], 10)
        trial.run(200 if idle_first else dead_after / 2)  # only one try is ever made early for that
        assert trial.dead == [0]


def test_patient_a_shard_may_come_back_with_another_error():
    def error():
        return ConnectionError() if trial.now < 7200 else RuntimeError("starting up")

    with Trial(trouble.shard_down(8, 9000), error=error) as trial:
        trial.publish(40)
        trial.finish()
        assert (trial.dead, len(trial.handled_at)) == ([], 40)


@pytest.mark.parametrize("limiter", trouble.RATE_LIMITS)
@pytest.mark.parametrize("latency", [0.002, 0.03])
@pytest.mark.parametrize(
    ("most", "per", "cost"), [(2, 1, "calls"), (60, 60, "calls"), (200, 1, "items")]
)
def test_gentle_behind_a_rate_limit(limiter, latency, most, per, cost):
    limit = limiter(most, per, len) if cost == "items" else limiter(most, per)
    with Trial(limit, latency=latency) as trial:
        trial.publish(20_000)
        trial.finish()
        fewest = 200
        least = ((20_000 if cost == "items" else fewest) / most - 1) * per
        assert (trial.dead, len(trial.handled_at)) == ([], 20_000)
        assert trial.ended_at <= 2 * least
        assert len(trial.calls) <= 3 * fewest


@pytest.mark.parametrize("latency", [0.001, 0.05])
def test_gentle_poison_that_shares_the_limits_error_is_still_isolated(latency):
    bad = range(7, 20_000, 5_000)
    with Trial(trouble.token_bucket(2, 1), latency=latency) as trial:
        trial.publish(20_000, bad)
        trial.finish(but=len(bad))
        assert len(trial.calls) <= 3 * 200 + 200 * len(bad)
        trial.run(3 * 3600)
        assert (trial.dead, len(trial.handled_at)) == (list(bad), 20_000 - len(bad))


def test_gentle_a_drain_works_through_a_rate_limit(url):
    with Trial(trouble.fixed_window(2, 1), size=10, store=url) as trial:
        trial.publish(300)
        drained = trial.app.drain()
        assert (drained.dead, drained.left) == (0, trial.status.retrying)
        assert drained.handled >= 290


@pytest.mark.parametrize(("most", "size"), [(100, 500), (124, 500), (7, 100)])
def test_gentle_finds_a_size_that_passes_and_later_tries_larger_ones(most, size):
    limited = trouble.size_limit(most)
    with Trial(lambda now, jobs: now < 1000 and limited(now, jobs), size=size) as trial:
        trial.publish(200 * most)
        trial.run(1000)
        assert len(trial.handled_at) == 200 * most
        assert len(trial.calls) <= 2 * 200
        trial.publish(40 * size)
        trial.finish()
        assert max(len(call.jobs) for call in trial.calls if call.passed) == size


def test_gentle_a_size_limit_is_shared_through_the_store(url):
    with Trial(trouble.size_limit(10), size=40, store=url) as trial:
        trial.publish(1000)
        assert trial.app.drain().handled == 1000
        assert len(trial.calls) <= 2 * 100


@pytest.mark.parametrize("known", [False, True], ids=["new", "known"])
def test_fair_thousands_of_failing_tenants_do_not_hold_up_a_healthy_one(known):
    failing = 3000
    with Trial(latency=0.02, size=20) as trial:
        if known:
            trial.stream(100, 1, tenant="healthy")
        bad = range(len(trial.sent_at), len(trial.sent_at) + failing)
        trial.publish(failing, bad, tenant=lambda job: str(job.n))
        trial.stream(100, 8, tenant="healthy")
        trial.run(1)
        assert trial.longest_wait(lambda n: n not in bad) < 1 + 0.25  # and `max_wait`
        sizes = [len(call.jobs) for call in trial.calls if call.passed]
        assert sum(size == 20 for size in sizes) >= math.floor(0.9 * len(sizes))


@pytest.mark.parametrize("have_passed", [False, True], ids=["new", "trusted"])
@pytest.mark.parametrize(
    ("latency", "size", "concurrency", "rate"),
    [(0.002, 20, 1, 0.5), (0.02, 100, 4, 1), (0.02, 20, 1, 20), (0.1, 1, 10, 5)],
)
def test_fair_thousands_of_tenants_begin_to_fail_beside_one_that_has_been_passing(
    have_passed, latency, size, concurrency, rate
):
    def tenant(job):
        return str(job.n % 2000)

    with Trial(latency=latency, size=size, concurrency=concurrency, seed=size) as trial:
        trial.publish(500 * have_passed, tenant=tenant)
        trial.finish()
        trial.stream(rate, 2, tenant="healthy")
        bad = range(len(trial.sent_at), len(trial.sent_at) + 2000)
        trial.publish(2000, bad, tenant)
        trial.stream(rate, 6, tenant="healthy")
        trial.run(1)
        assert trial.longest_wait(lambda n: n >= 500 * have_passed and n not in bad) < 1


def test_fair_a_new_tenant_whose_first_batch_has_poison_is_not_lost_among_failing_ones():
    with Trial(latency=0.02, size=20) as trial:
        trial.publish(2000, range(2000), tenant=lambda job: f"failing {job.n}")
        trial.stream(20, 1, tenant="passing")
        trial.publish(20, [2025], tenant="new")
        trial.stream(20, 10, tenant=lambda job: ("passing", "new")[job.n % 2])
        trial.run(5)
        assert trial.longest_wait(lambda n: n >= 2000 and n != 2025) < 5


def test_fair_a_tenant_that_seldom_sends_is_not_held_up_by_a_stream_of_failing_ones(url):
    with Trial(max_wait=0, store=url) as trial:
        for _ in range(4):
            trial.publish(1, tenant="healthy")
            for _ in range(40):
                n = len(trial.sent_at)
                trial.publish(1, [n], tenant=str(n))
                trial.run(1)
        assert trial.longest_wait(lambda n: n % 41 == 0) < 1


def test_fair_one_tenants_rate_limit_does_not_slow_another():
    limit = trouble.token_bucket(1, 3)
    with Trial(lambda now, jobs: jobs[0].n < 2000 and limit(now, jobs), size=10) as trial:
        trial.publish(2000, tenant="limited")
        trial.stream(2, 120, tenant="healthy")
        trial.run(1)
        assert trial.longest_wait(lambda n: n >= 2000) < 1


@pytest.mark.parametrize("trusted", [False, True])
def test_fair_a_healthy_tenant_is_found_among_failing_ones_that_keep_sending(trusted):
    with Trial(max_wait=0) as trial:
        if trusted:
            trial.stream(1, 1, tenant="healthy")
        healthy = []
        for second in range(150):
            n = len(trial.sent_at)
            trial.publish(1, [n], tenant=str(second % 100))
            if second % 10 == 5:
                healthy.append(n + 1)
                trial.publish(1, tenant="healthy")
            trial.run(1)
        # An outage may have only 60 calls in its first minute.
        assert all(
            trial.handled_at[n] < max(trial.sent_at[n] + 1, 0 if trusted else 70) for n in healthy
        )


def test_fair_several_tenants_behind_limits_of_their_own_do_not_slow_another():
    limits = [trouble.token_bucket(1, 3) for _ in range(5)]
    with Trial(
        lambda now, jobs: jobs[0].n < 5000 and limits[jobs[0].n % 5](now, jobs), size=10
    ) as trial:
        trial.publish(5000, tenant=lambda job: str(job.n % 5))
        trial.stream(1, 120, tenant="healthy")
        trial.run(1)
        assert trial.longest_wait(lambda n: n >= 5000) < 1


@pytest.mark.parametrize("concurrency", [1, 4])
def test_gentle_behind_a_limit_that_sends_retry_after(concurrency):
    def error():
        refusal = RuntimeError()
        refusal.status, refusal.headers = 429, {"Retry-After": str(math.ceil(10 - trial.now % 10))}
        return refusal

    with Trial(
        trouble.fixed_window(10, 10), error=error, size=10, concurrency=concurrency
    ) as trial:
        trial.publish(1000)
        trial.finish()
        assert {len(call.jobs) for call in trial.calls} == {10}
        assert trial.ended_at <= 2 * 90
        assert len(trial.calls) <= 2 * 100
