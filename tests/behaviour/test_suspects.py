"""`retry_for`, `Retry-After`, exception groups, crashes, and calls that never began."""

import asyncio
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

import thresher
from tests.support.messages import Job, Spy, dead, jobs, refuse_bad
from tests.support.stepper import Stepper
from thresher import Drained, On, Poison, Probe, RetryLater
from thresher.core.policy.state import Kind
from thresher.stores.admin import pausing
from thresher.stores.queue import leases
from thresher.stores.queue.exchange import exchange


class TooMany(Exception):
    def __init__(self, retry_after):
        self.response = SimpleNamespace(status_code=429, headers={"Retry-After": retry_after})


@pytest.mark.parametrize(
    ("probe", "victims"), [(Probe.bisect, [1]), (Probe.individually, [1]), (Probe.none, [0, 1, 2])]
)
def test_every_probe_keeps_trying_for_retry_for(make_app, probe, victims):
    spy = Spy(probe=probe(retry_for=timedelta(minutes=5)))
    app = make_app(spy.handler)
    app.publish_many(jobs(3, bad=[1]))
    assert app.drain().left == len(victims)
    assert app.status()["work"].suspects == len(victims)
    worker = Stepper(app)
    worker.run(295)
    assert dead(app) == []
    worker.run(21)
    assert dead(app) == victims
    assert spy.calls[-1] == victims


@pytest.mark.parametrize("value", [-1, "1h", float("nan")])
def test_retry_for_must_be_a_duration(value):
    with pytest.raises(thresher.ConfigError, match="retry_for must be seconds"):
        Probe.bisect(retry_for=value)


@pytest.mark.parametrize(("retry_for", "lives"), [(0, 0), (60, 7200)])
def test_an_error_that_looks_transient_kills_at_give_up_after(make_app, retry_for, lives):
    def act(items):
        if any(job.bad for job in items):
            raise RuntimeError from ConnectionResetError()

    app = make_app(Spy(act, probe=Probe.bisect(retry_for=retry_for), give_up_after=7200).handler)
    app.publish_many(jobs(4, bad=[1]))
    worker = Stepper(app)
    worker.run(lives - 1)
    assert dead(app) == []
    worker.run(5)
    assert dead(app) == [1]


def test_a_rule_and_resume_decide_a_suspect_at_once(open_app, shared_url, clock):
    app = open_app(shared_url, Spy().handler, clock=clock)
    app.publish_many(jobs(4, bad=[1]))
    assert app.drain().left == 1
    app = open_app(shared_url, Spy(rules=[On(ValueError).isolate()]).handler, clock=clock)
    assert app.drain().left == 1
    pausing.resume(app.runtime.database, "work")
    assert app.drain() == Drained(dead=1)


@pytest.mark.parametrize(("asked", "wait"), [("120", 120), ("86400", 3600)])
@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize("count", [1, 5])
def test_failed_items_wait_as_long_as_retry_after_asks(
    make_app, clock, asked, wait, attempts, count
):
    times = []

    def act(items):
        if items[0].n < count:
            times.append(clock.now())
            if len(times) == 1:
                raise TooMany(asked)

    spy = Spy(act, probe=Probe.bisect(attempts))
    app = make_app(spy.handler)
    app.publish_many(jobs(count))
    assert app.drain().left == count
    app.publish(Job(9))
    Stepper(app).run(4000)
    assert spy.handled == [9, *range(count)]
    assert times[1] - times[0] == pytest.approx(wait, abs=1)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("how", ["resume", "give_up"])
def test_a_retry_after_can_be_cut_short(make_app, clock, how, count):
    def act(items):
        if len(spy.calls) == 1:
            raise TooMany("3600")

    spy, start = Spy(act, probe=Probe.bisect(attempts=1)), clock.now()
    app = make_app(spy.handler)
    app.publish_many(jobs(count))
    assert app.drain().left == count
    if how == "resume":
        pausing.resume(app.runtime.database, "work")
    assert app.drain(give_up=how == "give_up").handled == count
    assert clock.now() < start + 5


def test_a_coalesced_key_that_keeps_being_published_bad_still_dies(make_app):
    app = make_app(Spy(coalesce_by=lambda job: job.key).handler)
    worker = Stepper(app)
    for n in range(7):
        app.publish_many([Job(n, "key", bad=True), Job(100 + n)])
        worker.run(550)
    assert dead(app) == list(range(7))


def test_retry_after_changes_nothing_for_a_probe_that_does_not_wait(make_app):
    def act(items):
        raise TooMany("120")

    app = make_app(Spy(act, probe=Probe.individually()).handler)
    app.publish_many(jobs(2))
    assert app.drain() == Drained(dead=2)


def in_a_task_group(errors, **options):
    """A handler whose first call raises these, each from a task of its own."""
    calls = []

    async def fail(error):
        raise error

    @thresher.batch(max_wait=0, **options)
    async def work(items: list[Job]):
        calls.append([job.n for job in items])
        async with asyncio.TaskGroup() as group:
            for error in errors(items) if len(calls) == 1 else ():
                group.create_task(fail(error))

    return work, calls


def test_every_poison_in_a_group_counts(make_app):
    work, calls = in_a_task_group(
        lambda items: [Poison(items[0]), OSError(), Poison(items[2], reason="r")]
    )
    app = make_app(work)
    app.publish_many(jobs(4))
    assert app.drain() == Drained(handled=2, dead=2)
    assert calls == [[0, 1, 2, 3], [1, 3]]
    assert [(d.message.n, d.error_type) for d in app.dead_letters.find()] == [
        (0, "Poison"),
        (2, "Poison"),
    ]


@pytest.mark.parametrize("poison", [False, True])
def test_the_longest_pause_in_a_group_is_obeyed(make_app, clock, poison):
    def errors(items):
        nested = ExceptionGroup("", [KeyError()])
        return [RetryLater(5), nested, ValueError(), *[Poison(items[0])] * poison]

    work, _ = in_a_task_group(errors, rules=[On(ValueError).dead_letter(), On(KeyError).pause(50)])
    app = make_app(work)
    app.publish_many(jobs(3))
    assert app.drain() == Drained(dead=poison, left=3 - poison)
    assert app.status()["work"].next_try.timestamp() == pytest.approx(clock.now() + 50, abs=0.1)


@pytest.mark.parametrize(
    ("rule", "errors", "result"),
    [
        (On(LookupError).discard(), [KeyError(), IndexError()], Drained(discarded=3)),
        (On(KeyError).discard(), [KeyError(), OSError()], Drained(handled=3)),
        (On(ExceptionGroup).dead_letter(), [KeyError()], Drained(dead=3)),
        (On(ExceptionGroup).pause(9), [KeyError()], Drained(left=3)),
    ],
)
def test_a_rule_takes_a_group_if_it_matches_every_leaf(make_app, rule, errors, result):
    app = make_app(in_a_task_group(lambda items: errors, rules=[rule])[0])
    app.publish_many(jobs(3))
    assert app.drain() == result
    assert app.status()["work"].last_error == "KeyError"


@pytest.mark.parametrize("given_to", ["handler", "app"])
def test_a_rule_of_40_delays_makes_41_whole_calls(make_app, given_to):
    rules = {given_to: [On(ValueError).retry(*[1] * 40)]}
    spy = Spy(refuse_bad, rules=rules.get("handler"))
    app = make_app(spy.handler, rules=rules.get("app", ()))
    app.publish_many(jobs(8, bad=[3]))
    app.drain()
    assert [len(call) for call in spy.calls[:42]] == [8] * 41 + [4]


@pytest.mark.parametrize("times", [2, 5])
def test_crash_proof_a_call_that_never_began_is_never_counted(make_app, monkeypatch, times):
    unheard = []

    @contextmanager
    def lose_the_reply(*arguments):
        with exchange(*arguments) as opened:
            yield opened
        with app.runtime.database.read() as tx:
            leased = [lease for lease in leases.of_queue(tx, "work") if lease.fate is None]
        # Each loss is followed by the lease that judges it, and then by the call's own.
        if leased and len(unheard) < 2 * times - 1:
            unheard.append(leased)
            if len(unheard) % 2:
                raise thresher.StoreError("the connection broke during the commit")

    monkeypatch.setattr("thresher.worker.lane.exchange", lose_the_reply)
    monkeypatch.setattr("thresher.worker.worker.STORE_RETRY", 0)
    spy = Spy(size=500, probe=Probe.none(attempts=1))
    app = make_app(spy.handler)
    app.publish_many(jobs(500))
    assert app.drain() == Drained(handled=500)
    assert (len(unheard[::2]), [context.attempt for context in spy.contexts]) == (times, [1])


def run_with_crashes(app, clock, seconds, hangs=False):
    """Work, and end the worker whenever it runs a bad job. Gives each time, and the calls then."""
    worker, crashes, end = Stepper(app), [], clock.now() + seconds
    while clock.now() < end:
        calls = list(iter(worker.claim, None))
        real = [call for call in calls if call.lease.kind is not Kind.RECOVER]
        deadly = [c.lease.id for c in real if any(b"true" in row.body for row in c.lease.rows)]
        if deadly:
            for call in set(calls) - set(real):
                worker.finish(call)
            crashes.append((clock.now(), len(real)))
            leases.retire(app.runtime.database, worker.context.id, hung=deadly if hangs else ())
            worker = Stepper(app)
            continue
        for call in calls:
            worker.finish(call)
        if not calls:
            clock.advance(min(worker.dispatcher.next_at, end) - clock.now() + 1e-6)
    return crashes


@pytest.mark.parametrize(("hangs", "error"), [(False, "WorkerCrashed"), (True, "TimeoutError")])
def test_crash_proof_a_suspect_that_ends_its_worker_gets_5_more_tries(
    make_app, clock, hangs, error
):
    app = make_app(Spy(max_wait=0).handler)
    app.publish_many(jobs(4, bad=[0]))
    start = clock.now()
    later = [at - start for at, _ in run_with_crashes(app, clock, 4000, hangs) if at > start + 5]
    assert later[:3] + later[4:] == pytest.approx([720, 1440, 2160, 3600], abs=5)
    assert 1.4 * 2160 < later[3] < 1.51 * 2160
    assert [(d.message.n, d.error_type) for d in app.dead_letters.find()] == [(0, error)]


def test_crash_proof_the_last_try_waits_for_a_sign_that_others_pass(make_app, clock):
    app = make_app(Spy(max_wait=0).handler)
    app.publish(Job(0, bad=True))
    start = clock.now()
    assert sum(at > start + 5 for at, _ in run_with_crashes(app, clock, 86_400)) == 4
    assert dead(app) == []
    app.publish(Job(1))
    assert len(run_with_crashes(app, clock, 60)) == 1
    assert dead(app) == [0]


def test_crash_proof_only_further_crashes_narrow_the_calls_down(open_app, clock):
    spy = Spy(size=1, concurrency=200)
    app = open_app("memory://", spy.handler, clock=clock)
    app.publish_many(jobs(200, bad=[0]))
    running = [calls for _, calls in run_with_crashes(app, clock, 60)]
    assert running[0] == 200
    assert running[1] > 25 >= running[2]
    assert running[-1] == 1
    assert sorted(spy.handled) == list(range(1, 200))
