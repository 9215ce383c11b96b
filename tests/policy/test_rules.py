"""The policy's functions, called directly, with no store."""

from random import Random

import pytest
from msgspec.structs import replace

from tests.support.messages import Spy
from thresher import On, Probe, RetryLater
from thresher.core.messages import Row
from thresher.core.policy import breaker, health, pacing, probing, suspects
from thresher.core.policy.state import (
    Batch,
    Health,
    Kind,
    Lease,
    Mode,
    Policy,
    Probing,
    Retrying,
    Run,
    Scope,
    Signal,
    Suspect,
    Suspicion,
    Throttle,
    Verdict,
)  # fmt: skip
from thresher.core.policy.verdicts import Judge

NOW = 1e6
HOUR = 3600
WELL = Health()
OUTAGE = Health(run=Run(NOW - 100, failures=40, scopes=("",), tries=9), next_try=NOW + 10)


def policy(**options):
    handler = Spy(**options).handler
    return Policy(handler, handler.rules, Mode())


def batch(count, **fields):
    return Batch("root", [(n,) for n in range(count)], **{"count": count, **fields})


def lease(batch, scope=WELL, queue=WELL, kind=Kind.RESUME):
    seqs = [seq for item in batch.items[: batch.count] for seq in item]
    rows = [Row(n, 0, str(n), "Job", 0, 0, b"{}", 2) for n in seqs]
    return Lease("id", "work", "", kind, batch, rows, {}, NOW, scope, queue)


def suspect(age, **fields):
    since = NOW - age
    record = Suspicion(
        since, "KeyError", **{"retry_from": since, "singled_out_at": since, **fields}
    )
    return batch(1, stage=Suspect(), error="KeyError", failure_seq=1, suspicions={0: record})


def fail(lease, error=KeyError, **options):
    return Judge(lease, policy(**options), NOW, Random(0)).raised(error())


@pytest.mark.parametrize(
    ("item", "scope", "error", "dies"),
    [
        (suspect(HOUR), WELL, KeyError, True),
        (suspect(HOUR - 1), WELL, KeyError, False),
        (suspect(HOUR, singled_out_at=None), WELL, KeyError, False),
        (suspect(HOUR), WELL, TimeoutError, False),
        (suspect(9 * HOUR, retry_from=None), WELL, KeyError, False),
        (suspect(9 * HOUR), Health(recovered={"KeyError": NOW - HOUR + 1}), KeyError, False),
        (suspect(9 * HOUR), Health(recovered={"KeyError": NOW - HOUR}), KeyError, True),
        (suspect(9 * HOUR), Health(recovered={"OSError": NOW}), KeyError, True),
        (suspect(9 * HOUR), OUTAGE, KeyError, False),
        (suspect(72 * HOUR, singled_out_at=None), OUTAGE, TimeoutError, True),
    ],
    ids=[
        "all three hold", "too young", "nothing passed", "transient", "was transient",
        "lately recovered", "recovered long ago", "another error recovered", "scope is down",
        "give_up_after",
    ],
)  # fmt: skip
def test_when_a_suspect_is_dead(item, scope, error, dies):
    verdict = fail(lease(item, scope), error)
    assert (bool(verdict.dead), bool(verdict.batches)) == (dies, not dies)


@pytest.mark.parametrize(
    ("passed", "last_pass_seq", "dies"), [(1, 5, True), (1, 4, False), (0, 5, False)]
)
def test_with_no_retry_for_it_takes_two_failures_of_its_own_with_a_pass_between(
    passed, last_pass_seq, dies
):
    item = batch(1, stage=Probing(failed=1, passed=passed), failure_seq=5)
    verdict = fail(
        lease(item, Health(last_pass_seq=last_pass_seq)),
        TimeoutError,
        probe=Probe.bisect(retry_for=0),
    )
    assert bool(verdict.dead) == dies


@pytest.mark.parametrize("age", [0, 10, 100, 1000, 10_000])
def test_a_suspect_waits_half_its_age_and_an_eighth_once_woken(age):
    [aside] = fail(lease(suspect(age)), TimeoutError).batches
    half = max(age / 2, 1)
    assert 0.8 * half <= aside.due_at - NOW <= half
    assert (aside.stage.soon_at - NOW, aside.stage.pass_at) == (half / 4, None)


def test_suspects_join_only_as_far_as_their_weight_allows():
    woken = [
        Batch("root", [(n,)], stage=Suspect(), suspicions={n: Suspicion(0, "KeyError", weight=4)})
        for n in range(5)
    ]
    heavy = policy(weigh=lambda job: 4, max_weight=12)
    assert suspects.join(woken, "new", WELL, heavy, NOW).items == [(0,), (1,), (2,)]
    assert suspects.may_share(woken[0], True, heavy)
    assert not suspects.may_share(replace(woken[0], crashes=2), True, heavy)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 20),
        ({"stage": Probing(failed=9)}, 4),
        ({"stage": Probing(stride=3)}, 3),
        ({"stage": Probing(failed=9, retest=True), "failure_seq": 1}, 4),
        ({"stage": Probing(failed=9, retest=True)}, 20),
    ],
)
def test_how_many_items_a_call_takes(fields, count):
    assert probing.next_call(batch(20, **fields), WELL, policy(), NOW).count == count


def test_a_canary_that_leaves_its_keys_other_items_behind_has_a_call_id_of_its_own():
    failed = batch(3, error="KeyError", stage=Retrying(1, unchanged=True))
    split = probing.split_canary(failed, dict.fromkeys(range(3), "key"), True, Random(0))
    assert (split.canary.items, split.rest, split.requeued) == ([(0,)], None, [1, 2])
    canary = probing.next_call(split.canary, WELL, policy(), NOW)
    assert lease(canary).call_id != lease(failed).call_id


def test_a_suspect_of_several_items_is_none_once_a_rule_isolates_them():
    whole = replace(suspect(10), items=[[1], [0]], count=2)
    [left] = fail(lease(whole), probe=Probe.none(), rules=[On(KeyError).isolate()]).batches
    assert left.stage == Probing(failed=2)


def test_a_drain_that_gives_up_does_not_wait_half_an_items_age():
    old = replace(suspect(HOUR), stage=Retrying(1))
    giving_up = policy()._replace(mode=Mode(draining=True, give_up=True))
    [again] = Judge(lease(old), giving_up, NOW, Random(0)).raised(KeyError()).batches
    assert again.due_at < NOW + 1


def test_individually_takes_one_item_however_far_apart_the_bad_ones_were():
    rest = probing.past_culprit(replace(batch(20, stage=Probing(gap=4)), count=1))
    assert probing.next_call(rest, WELL, policy(probe=Probe.individually()), NOW).count == 1


def test_a_call_takes_no_more_items_than_are_left():
    left = Batch("root", [(0,)], canary=True, stage=Probing(failed=13))
    assert probing.next_call(left, WELL, policy(), NOW).count == 1


def test_each_crash_after_the_first_leaves_an_eighth_of_the_calls():
    wide = policy(concurrency=200)
    assert [probing.most_calls(batch(1, crashes=n), wide) for n in range(5)] == [
        None,
        None,
        25,
        3,
        1,
    ]


def test_an_open_breaker_holds_all_but_a_new_message():
    old = Scope("", OUTAGE, oldest=NOW - 200, newest=NOW - 150)
    assert pacing.plan(old, WELL, policy(), NOW) == (NOW + 10, Kind.CANARY)
    assert pacing.plan(replace(old, newest=NOW), WELL, policy(), NOW).at <= NOW
    spent = replace(old, newest=NOW, health=replace(OUTAGE, spares=breaker.SPARES_IF_NEW))
    assert pacing.plan(spent, WELL, policy(), NOW).at == NOW + 10
    assert pacing.plan(old, WELL, policy(probe=Probe.individually()), NOW).at <= NOW


def test_a_handlers_breaker_lets_through_a_scope_that_has_been_passing():
    queue = replace(OUTAGE, run=replace(OUTAGE.run, scopes=tuple("abcd")))
    scope = Scope("e", WELL, oldest=NOW - 200, newest=NOW - 150)
    assert pacing.plan(scope, queue, policy(), NOW).at == NOW + 10
    assert pacing.plan(replace(scope, trusted=True), queue, policy(), NOW).at <= NOW


def cured(scope, seconds):
    """The health after a long run of failures has ended with the same call passing."""
    failing = replace(scope, run=Run(NOW - seconds, failures=12))
    verdict = Verdict(Signal.PASSED, recovered=frozenset(["KeyError"]))
    return health.ended(failing, WELL, lease(batch(9)), verdict, 100, NOW)[0]


def test_one_outage_sets_no_wait_and_a_second_sets_a_little_less_than_the_shorter():
    once = cured(WELL, 10)
    assert (once.throttle.wait, once.run) == (0, Run())
    assert cured(once, 12).throttle.wait == 9
    assert cured(cured(once, 12), 50).throttle.wait == 0


def test_behind_a_rate_limit_a_batch_stays_whole_past_its_attempts():
    limited = Health(throttle=Throttle(NOW + 1, "KeyError"))
    tired = batch(9, stage=Retrying(failures=7), failure_seq=1)
    assert not fail(lease(tired, limited)).batches[0].probing
    assert fail(lease(tired, limited), ValueError).batches[0].probing


def test_healthy_calls_change_nothing():
    passed = Verdict(Signal.PASSED, handled=[0])
    assert health.ended(WELL, WELL, lease(batch(1), kind=Kind.FRESH), passed, 100, NOW) == (
        WELL,
        WELL,
    )
    assert pacing.began(Scope("", WELL), WELL, Kind.FRESH, policy(), NOW, Random()) == (WELL, WELL)


@pytest.mark.parametrize("seed", range(20))
def test_no_input_is_changed(seed):
    random, rules = Random(seed), policy(rules=[On(OSError).isolate()])
    scope, queue, batches = WELL, WELL, [batch(30)]
    while batches:
        given = repr(inputs := (batches.pop(), scope, queue))
        call = lease(probing.next_call(*inputs[:2], rules, NOW), scope, queue)
        before = repr(call)
        judge = Judge(call, rules, NOW, random)
        error = random.choice([None, None, KeyError(), KeyError(), OSError(), RetryLater(1)])
        verdict = judge.raised(error) if error else judge.returned()
        left = repr(verdict.batches)
        scope, queue = health.ended(scope, queue, call, verdict, 100, NOW)
        assert (repr(inputs), repr(call), repr(verdict.batches)) == (given, before, left)
        batches += verdict.batches
