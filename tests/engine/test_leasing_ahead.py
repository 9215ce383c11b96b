"""Quick calls are leased before a slot is free. None of that may show but in the speed."""

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, dead, jobs
from tests.support.stepper import Stepper
from thresher.stores.admin import pausing
from thresher.stores.queue import leases


def warmed_up(app, calls_ahead=16, seconds=0.0):
    """A worker that has seen its calls pass, and now holds that many beyond its slots."""
    worker = Stepper(app, leases_ahead=True)
    calls = worker.dispatcher.queues["work"]
    for _ in range(8):
        worker.dispatcher.step()
        if len(calls.waiting) >= calls.handler.concurrency + calls_ahead:
            break
        for call in iter(calls.take, None):
            worker.end(call)
            app.runtime.clock.advance(seconds)
    return worker, calls


def test_many_calls_share_each_exchange(make_app, monkeypatch):
    spy = Spy(size=1, concurrency=10)
    app, exchanges = make_app(spy.handler), []
    database = app.runtime.database
    monkeypatch.setattr(
        database,
        "exchange",
        lambda *given, real=database.exchange: exchanges.append(1) or real(*given),
    )
    app.publish_many(jobs(3000), tenant=lambda job: str(job.n % 300))
    Stepper(app, leases_ahead=True).run(10, until=lambda: len(spy.handled) == 3000)
    assert sorted(spy.handled) == list(range(3000))
    assert len(exchanges) < 15


def test_slow_calls_are_not_leased_ahead(make_app, clock):
    app = make_app(Spy(lambda items: clock.advance(0.06), size=1).handler)
    app.publish_many(jobs(50))
    _, calls = warmed_up(app)
    assert calls.ahead == 0


@pytest.mark.parametrize(("age", "taken"), [(0, 4), (0.06, 6)])
def test_a_new_message_is_left_for_a_worker_with_a_free_slot(make_app, clock, age, taken):
    app = make_app(Spy(lambda items: clock.advance(0.01), size=1, concurrency=4).handler)
    app.publish_many(jobs(8))
    worker = Stepper(app, leases_ahead=True)
    worker.run(1)
    calls = worker.dispatcher.queues["work"]
    assert calls.ahead >= 2
    app.publish_many(jobs(6))
    clock.advance(age)
    worker.dispatcher.step()
    assert len(calls.leased) == taken
    assert len(list(iter(Stepper(app).claim, None))) == 6 - taken


@pytest.mark.parametrize("error", [OSError(), thresher.RetryLater(60)])
def test_after_a_failure_no_call_that_was_leased_ahead_starts(make_app, error):
    failing = []

    def act(items):
        if failing:
            raise error

    spy = Spy(act, size=1)
    app = make_app(spy.handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    failing.append(True)
    worker.end(calls.take())
    assert calls.take() is None
    worker.dispatcher.step(leasing=False)
    status = app.status()["work"]
    assert (status.running, status.retrying, status.waiting) == (0, 1, 99 - len(spy.handled))
    failing.clear()
    worker.run(70)
    assert sorted(spy.handled) == list(range(100))
    assert sum(context.attempt > 1 for context in spy.contexts) <= 1


def test_a_slow_call_hoards_nothing(make_app, clock):
    spy = Spy(size=1)
    app = make_app(spy.handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    slow = calls.take()
    clock.advance(1)
    worker.dispatcher.step()
    assert app.status()["work"].running == 1
    Stepper(app).run(1)
    assert len(spy.handled) == 99
    worker.finish(slow)
    assert sorted(spy.handled) == list(range(100))


def test_a_finished_call_is_committed_while_others_wait(make_app, clock):
    app = make_app(Spy(size=1).handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    worker.end(calls.take())
    assert worker.dispatcher.step() == []
    assert worker.dispatcher.next_at < clock.monotonic() + 0.1
    clock.advance(0.1)
    assert len(worker.dispatcher.step()) == 1


def test_a_message_that_expires_while_its_call_waits_is_discarded(make_app, clock):
    spy = Spy(size=1)
    app = make_app(spy.handler)
    app.publish_many(jobs(100), expires_in=0.5)
    worker, calls = warmed_up(app)
    worker.end(calls.take())
    handled = len(spy.handled)
    clock.advance(0.6)
    worker.run(1)
    assert (len(spy.handled), app.status()["work"].pending) == (handled, 0)


def test_graceful_a_worker_that_stops_gives_back_what_it_has_not_started(make_app):
    spy = Spy(size=1)
    app = make_app(spy.handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    running = calls.take()
    worker.dispatcher.close()
    assert calls.take() is None
    worker.finish(running)
    assert worker.dispatcher.is_idle
    app.drain()
    assert sorted(spy.handled) == list(range(100))
    assert {context.attempt for context in spy.contexts} == {1}


def test_no_call_starts_after_pause_has_returned(make_app):
    app = make_app(Spy(size=1).handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    worker.end(calls.take())
    pausing.pause(app.runtime.database, "work")
    assert worker.claim() is None


def test_never_stale_calls_that_are_leased_together_share_no_key(make_app):
    spy = Spy(size=1, concurrency=4, order_by=by_key)
    app = make_app(spy.handler)
    app.publish_many(jobs(600, keys=30))
    worker = Stepper(app, leases_ahead=True)
    while calls := list(iter(worker.claim, None)):
        assert len({call.lease.rows[0].key for call in calls}) == len(calls)
        for call in reversed(calls):
            worker.end(call)
    assert len(spy.handled) == 600
    for key in range(30):
        assert [n for n in spy.handled if n % 30 == key] == list(range(key, 600, 30))


@pytest.mark.parametrize("hung", [False, True])
def test_crash_proof_a_crash_kills_nothing_that_was_leased_ahead(make_app, hung):
    spy = Spy(size=1, probe=thresher.Probe.none(attempts=1))
    app = make_app(spy.handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    first = calls.take()
    if hung:  # by then the others have gone back
        app.runtime.clock.advance(600)
        worker.dispatcher.step()
    leases.retire(app.runtime.database, worker.context.id, [first.lease.id] if hung else [])
    app.drain()
    assert (len(spy.handled), len(dead(app))) == (100 - hung, hung)


def test_a_troubled_scope_gets_a_slot_beside_a_backlog_that_is_leased_ahead(make_app, clock):
    attempts = []

    @thresher.handler(concurrency=1, name="work")
    def work(job: Job):
        clock.advance(0.005)
        if job.bad:
            attempts.append(clock.now())
            raise OSError

    app = make_app(work)
    app.publish(Job(-1, bad=True), tenant="failing")
    app.publish_many(jobs(2000), tenant="busy")
    worker = Stepper(app, leases_ahead=True)
    for _ in range(400):  # stepping before the waiting calls run out
        worker.end(worker.claim())
        worker.dispatcher.step()
    assert len(attempts) >= 3
    assert attempts[2] - attempts[0] < 1


def test_a_retry_that_is_not_due_does_not_slow_its_scope(make_app):
    app = make_app(Spy(size=1, rules=[thresher.On(ValueError).retry(60)]).handler)
    app.publish_many(jobs(100, bad=[0]))
    _, calls = warmed_up(app)
    assert len(calls.waiting) > 16


def test_the_dispatcher_rests_while_a_slow_call_has_others_behind_it(make_app, clock):
    app = make_app(Spy(size=1).handler)
    app.publish_many(jobs(100))
    worker, calls = warmed_up(app)
    calls.take()
    for _ in range(5):
        clock.advance(0.1)
        worker.dispatcher.step()
        assert clock.monotonic() < worker.dispatcher.next_at < clock.monotonic() + 0.1


def test_a_step_is_due_soon_whenever_a_call_could_end_unannounced(make_app, clock):
    app = make_app(Spy(size=1, concurrency=2).handler)
    app.publish_many(jobs(2))
    worker = Stepper(app)
    worker.dispatcher.step()
    assert worker.dispatcher.next_at < clock.monotonic() + 0.1
