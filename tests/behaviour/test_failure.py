"""Probes, rules, `Poison`, `RetryLater` and timeouts."""

import asyncio
import dataclasses
import threading

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, dead, jobs, refuse_bad
from tests.support.processes import eventually
from tests.support.stepper import Stepper
from thresher import On, Poison, Probe, RetryLater

THREE = jobs(3, bad=[1])


def raising(*errors):
    """Raises each of these in turn, and then passes."""
    left = list(errors)

    def act(items):
        if left:
            raise left.pop(0)

    return act


def always(error):
    def act(items):
        raise error

    return act


def test_individually_runs_the_whole_batch_three_times_and_then_each_item(make_app):
    spy, letters = Spy(probe=Probe.individually(attempts=3)), []
    app = make_app(spy.handler, on_dead_letter=letters.append)
    ids = app.publish_many(THREE)
    assert app.drain() == thresher.Drained(handled=2, dead=1)
    assert spy.calls == [[0, 1, 2]] * 3 + [[0], [1], [2]]
    assert [(letter.id, letter.message, letter.attempts) for letter in letters] == [
        (ids[1], THREE[1], 4)
    ]


def test_nothing_is_probed_if_the_third_run_passes(make_app):
    spy = Spy(raising(OSError(), OSError()), probe=Probe.individually(attempts=3))
    app = make_app(spy.handler)
    app.publish_many(THREE)
    assert app.drain().handled == 3
    assert spy.calls == [[0, 1, 2]] * 3


@pytest.mark.parametrize("probe", [Probe.individually(), Probe.bisect(), Probe.none()])
def test_isolate_probes_at_once(make_app, probe):
    spy = Spy(probe=probe, rules=[On(ValueError).isolate()])
    app = make_app(spy.handler)
    app.publish_many(THREE)
    app.drain()
    assert spy.calls == [[0, 1, 2], [0], [1], [2]]
    assert dead(app) == [1]


def test_isolate_needs_no_evidence_and_is_not_paced(make_app):
    app = make_app(Spy().handler, rules=[On(ValueError).isolate()])
    app.publish_many(jobs(80, bad=range(80)))
    assert app.drain() == thresher.Drained(dead=80)


def test_a_batch_of_one_gets_its_attempts(make_app):
    spy = Spy(probe=Probe.individually(attempts=2))
    app = make_app(spy.handler)
    app.publish(Job(0, bad=True))
    assert app.drain().dead == 1
    assert spy.calls == [[0], [0]]


def test_none_dead_letters_the_batch_whole(make_app):
    spy = Spy(probe=Probe.none(attempts=2))
    app = make_app(spy.handler)
    app.publish_many(THREE)
    assert app.drain().dead == 3
    assert len(spy.calls) == 2


def test_bisect_halves_from_the_left(make_app):
    spy = Spy(probe=Probe.bisect(attempts=1, retry_for=0))
    app = make_app(spy.handler)
    app.publish_many(jobs(8, bad=[5]))
    app.drain()
    assert spy.calls == [list(range(8)), [0, 1, 2, 3], [4, 5, 6, 7], [4, 5], [4], [5], [6, 7]]
    assert dead(app) == [5]


def test_poison_kills_a_coalesced_keys_members_and_the_rest_run_again(make_app):
    def act(items):
        if len(items) > 1:
            raise Poison(items[0], reason="no such account")

    spy = Spy(act, coalesce_by=by_key)
    app = make_app(spy.handler)
    app.publish_many([Job(1, "A"), Job(2, "A"), Job(3, "A"), Job(4, "B")])
    app.drain()
    assert spy.calls == [[3, 4], [4]]
    assert dead(app) == [1, 2, 3]
    assert {(d.error_type, d.error) for d in app.dead_letters.find()} == {
        ("Poison", "no such account")
    }
    assert spy.contexts[0].id != spy.contexts[1].id


@pytest.mark.parametrize(
    ("named", "hint"),
    [(lambda job: [dataclasses.replace(job)], "identity"), (lambda _: [], "no item")],
)
def test_poison_that_names_something_else_is_an_ordinary_failure(make_app, named, hint):
    def act(items):
        raise Poison(*named(items[0]))

    spy = Spy(act, probe=Probe.none(attempts=2))
    app = make_app(spy.handler)
    app.publish_many(THREE)
    app.drain()
    assert len(spy.calls) == 2
    assert hint in next(app.dead_letters.find()).error


def test_a_retry_rule_takes_the_place_of_attempts(make_app, clock):
    times = []

    def act(items):
        times.append(clock.now())
        refuse_bad(items)

    spy = Spy(act, probe=Probe.individually(attempts=9), rules=[On(ValueError).retry(5, 60)])
    app = make_app(spy.handler)
    app.publish_many(THREE)
    app.drain()
    assert spy.calls == [[0, 1, 2]] * 3 + [[0], [1], [2]]
    assert [times[1] - times[0], times[2] - times[1]] == pytest.approx([5, 60], abs=0.01)


def test_the_handlers_rules_come_first_and_when_narrows_them(make_app):
    rules = [
        On(KeyError, when=lambda e: e.args == ("gone",)).discard(),
        On(OSError, when=lambda e: 1 / 0).discard(),
    ]
    spy = Spy(raising(KeyError("gone"), KeyError("other"), OSError()), size=2, rules=rules)
    app = make_app(spy.handler, rules=[On(Exception).dead_letter()])
    app.publish_many(jobs(8))
    assert app.drain() == thresher.Drained(handled=2, dead=4, discarded=2)
    assert dead(app) == [2, 3, 4, 5]


@pytest.mark.parametrize("error", [RetryLater(7), TimeoutError()])
def test_twenty_pauses_in_a_row_use_no_attempt_and_split_nothing(make_app, clock, error):
    spy = Spy(raising(*[error] * 20), max_wait=0, rules=[On(TimeoutError).pause(7)])
    app = make_app(spy.handler)
    app.publish_many(jobs(3))
    started = clock.now()
    Stepper(app).run(1000, until=lambda: spy.handled)
    assert spy.calls == [[0, 1, 2]] * 21
    assert clock.now() - started == pytest.approx(140, abs=0.1)
    assert {(c.id, c.attempt, c.members[0].attempts) for c in spy.contexts} == {
        (spy.contexts[0].id, 1, 1)
    }


@pytest.mark.parametrize(("all_scopes", "handled"), [(False, [9]), (True, [])])
def test_a_pause_is_obeyed_by_every_worker(make_app, clock, all_scopes, handled):
    spy = Spy(raising(RetryLater(60, all_scopes=all_scopes)), size=2)
    app = make_app(spy.handler)
    app.publish_many(jobs(4), tenant="a")
    assert app.drain().left == 4
    app.publish(Job(9), tenant="b")
    Stepper(app).run(59)
    assert spy.handled == handled
    status = app.status()["work"]
    assert (status.state, status.retrying) == ("paused", 2)
    assert status.next_try.timestamp() == pytest.approx(clock.now() + 1, abs=0.1)
    Stepper(app).run(2)
    assert [n for n in spy.handled if n != 9] == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [ValueError(), RetryLater(10)])
def test_a_message_is_dead_once_it_has_failed_for_give_up_after(make_app, error):
    app = make_app(Spy(always(error), give_up_after=100).handler)
    app.publish_many(jobs(3))
    worker = Stepper(app)
    worker.run(99)
    assert dead(app) == []
    worker.run(15)
    assert dead(app) == [0, 1, 2]
    assert "give_up_after" in next(app.dead_letters.find()).reason


def test_a_handler_that_changes_what_it_was_given_changes_no_retry(make_app):
    def act(items):
        bad = any(job.bad for job in items)
        for job in items:
            job.n, job.bad = -1, False
        items.clear()
        if bad:
            raise ValueError

    spy = Spy(act, probe=Probe.individually(attempts=2))
    app = make_app(spy.handler)
    app.publish_many(jobs(3, bad=[1]))
    assert app.drain().handled == 2
    assert spy.calls == [[0, 1, 2], [0, 1, 2], [0], [1], [2]]
    assert dead(app) == [1]


class Falsy(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [
        ValueError("x" * 5_000_000),
        ValueError("\0 \ud800 \x1b[2J"),
        Unprintable(),
        Falsy(),
        SystemExit(1),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        StopIteration(),
    ],
    ids=["huge", "not text", "unprintable", "falsy", "exit", "interrupt", "cancelled", "stop"],
)
def test_any_error_is_recorded(make_app, error):
    @thresher.handler(probe=Probe.none(attempts=1))
    async def coroutine(job: Job):
        raise error

    app = make_app(Spy(always(error), probe=Probe.none(attempts=1)).handler, coroutine)
    app.publish(Job(0))
    assert app.drain().dead == 2
    [letter] = app.dead_letters.find(handler="work")
    assert letter.error_type == type(error).__name__
    assert len(letter.error) < 5000
    assert app.status()["work"].last_error.isprintable()


def test_a_coroutine_is_cancelled_at_its_timeout(open_app, url):
    @thresher.handler(timeout=0.05, probe=Probe.none(attempts=1))
    async def stuck(job: Job):
        await asyncio.Event().wait()

    app = open_app(url, stuck)
    app.publish(Job(0))
    assert app.drain().dead == 1
    [letter] = app.dead_letters.find()
    assert letter.error_type == "TimeoutError"
    assert "0.05 s" in letter.error


def test_a_late_thread_keeps_its_key_until_it_returns_and_is_then_handled(make_app, clock):
    started, release = threading.Event(), threading.Event()

    def act(items):
        if not started.is_set():
            clock.advance(11)
            started.set()
            release.wait()

    spy = Spy(act, size=1, timeout=10, order_by=by_key, concurrency=2)
    app = make_app(spy.handler, lease=1000)
    app.publish_many(jobs(2, keys=1))
    draining = threading.Thread(target=app.drain)
    draining.start()
    started.wait()
    assert Stepper(app).claim() is None
    release.set()
    draining.join()
    assert spy.calls == [[0], [1]]


def test_a_worker_stops_without_a_hung_thread_but_after_its_other_calls(make_app, clock):
    hanging, stopping, release = threading.Event(), threading.Event(), threading.Event()
    beside = threading.Event()

    def act(items):
        (beside if items[0].n else hanging).set()
        (stopping if items[0].n else release).wait()

    async def main():
        async with app.running():
            await asyncio.to_thread(hanging.wait)
            clock.advance(20)
            await app.publish_async(Job(1))
            await asyncio.to_thread(beside.wait)
            asyncio.get_running_loop().call_soon(stopping.set)

    spy = Spy(act, size=1, timeout=10, concurrency=2)
    app = make_app(spy.handler, lease=1000)
    app.publish(Job(0))
    asyncio.run(main())
    assert (spy.handled, app.status()["work"].running) == ([1], 1)
    release.set()
    eventually(lambda: not app.status()["work"].workers)


def test_a_drain_leaves_a_lone_suspect_and_giving_up_kills_it(make_app):
    app = make_app(Spy().handler)
    app.publish(Job(0, bad=True))
    assert app.drain() == thresher.Drained(left=1)
    status = app.status()["work"]
    assert (status.retrying, status.suspects, status.state) == (1, 1, "degraded")
    assert app.drain(give_up=True) == thresher.Drained(dead=1)


def test_giving_up_tries_every_message_of_a_scope_that_is_down(make_app, clock):
    app = make_app(Spy(size=20).handler)
    app.publish_many(jobs(100, bad=range(100)))
    assert app.drain() == thresher.Drained(left=100)
    clock.advance(60)
    assert app.status()["work"].state == "down"
    assert app.drain(give_up=True) == thresher.Drained(dead=100)
    assert app.status()["work"].state == "ok"


@pytest.mark.parametrize("delay", [None, 10])
def test_a_keys_later_messages_do_not_die_with_its_first(make_app, clock, delay):
    @thresher.batch(order_by=by_key, give_up_after=60, max_wait=0)
    def work(items: list[Job], outcome: thresher.Outcome):
        for item in items:
            outcome.retry(item, delay)

    app = make_app(work)
    app.publish_many(jobs(3, keys=1))
    worker = Stepper(app)
    worker.finish(worker.claim())
    clock.advance(61)
    worker.run(1)

    assert dead(app) == [0]
