import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.stepper import Stepper


@pytest.mark.parametrize("options", [{}, {"coalesce_by": by_key, "size": 2}])
def test_on_time_an_arrival_does_not_restart_the_timer(make_app, clock, options):
    waits = []

    def act(items):
        waits.append(clock.now() - spy.contexts[-1].members[0].sent_at.timestamp())

    spy = Spy(act, max_wait=0.25, **options)
    app = make_app(spy.handler)
    worker = Stepper(app)
    for n in range(24):
        app.publish(Job(n, "key"))
        worker.run(0.11)
    assert len(waits) == 8
    assert waits == pytest.approx([0.25] * 8, abs=0.01)


def test_on_time_a_backlog_gives_full_batches_with_no_wait(make_app):
    one, two = (Spy(size=1000, max_wait=60, name=name) for name in ("one", "two"))
    app = make_app(one.handler, two.handler)
    app.publish_many(jobs(10_500))
    Stepper(app).run(0.1)
    assert list(map(len, one.calls)) == list(map(len, two.calls)) == [1000] * 10


def test_on_time_scopes_take_turns(make_app):
    spy = Spy(size=2)
    app = make_app(spy.handler)
    app.publish_many(jobs(18), tenant=lambda job: "abc"[job.n // 6])
    app.drain()
    assert "".join(context.tenant for context in spy.contexts) == "abcabcabc"


def test_on_time_thousands_of_scopes_take_turns(open_app, clock):
    spy = Spy(size=1)
    app = open_app("memory://", spy.handler, clock=clock)
    app.publish_many(jobs(4200), tenant=lambda job: str(job.n // 2))
    app.drain()
    assert len({context.tenant for context in spy.contexts[:2100]}) == 2100
    assert len(spy.handled) == 4200


def test_on_time_a_new_scope_gets_its_turn_beside_a_backlog(make_app):
    spy = Spy(size=1)
    app = make_app(spy.handler)
    app.publish_many(jobs(100), tenant="big")
    worker = Stepper(app)
    worker.run(0.1, latency=0.05)
    app.publish(Job(-1), tenant="small")
    worker.run(0.2, latency=0.05)
    assert -1 in spy.handled


@pytest.mark.parametrize("options", [{}, {"order_by": by_key}])
def test_on_time_an_expired_message_is_discarded_counted_and_logged(
    make_app, clock, caplog, options
):
    spy = Spy(size=3, **options)
    app = make_app(spy.handler)
    app.publish_many(jobs(7, keys=2), expires_in=10)
    app.publish_many(jobs(3, keys=2, start=7), expires_in=30)
    clock.advance(20)
    assert app.drain() == thresher.Drained(handled=3, discarded=7)
    assert spy.calls == [[7, 8, 9]]
    assert "discarded 7 messages that had expired" in caplog.text


@pytest.mark.parametrize("error", [ConnectionError(), thresher.RetryLater(3600)])
@pytest.mark.parametrize("options", [{}, {"order_by": by_key}, {"coalesce_by": by_key}])
def test_on_time_no_retry_or_probe_gets_a_message_that_has_expired(make_app, clock, error, options):
    start, late = clock.now(), []

    def act(items):
        if clock.now() > start + 60.01:
            late.extend(m.message.n for m in spy.contexts[-1].members if m.message.n < 20)
        if clock.now() < start + 600:
            raise error

    spy = Spy(act, **options)
    app = make_app(spy.handler)
    app.publish_many(jobs(20, keys=7), expires_in=60)
    app.publish_many(jobs(3, keys=3, start=20))
    Stepper(app).run(3700)
    assert (late, sorted(spy.handled)) == ([], [20, 21, 22])
    assert (app.status()["work"].pending, app.dead_letters.count()) == (0, 0)
