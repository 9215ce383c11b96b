import logging

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.orders import Order
from tests.support.stepper import Stepper


def test_the_counts_are_disjoint(make_app, clock):
    app = make_app(Spy(size=4, order_by=by_key).handler)
    app.publish(Job(0, bad=True))
    app.drain(give_up=True)
    app.publish_many([Job(1, "k", True), Job(2, "k")])
    app.drain()
    app.publish_many(jobs(6))
    app.publish(Job(0), delay=100)
    assert Stepper(app).claim()
    clock.advance(10)
    status = app.status()["work"]
    counts = (status.waiting, status.running, status.retrying, status.scheduled, status.dead)
    assert counts == (3, 4, 1, 1, 1)
    assert status.oldest_age == pytest.approx(10, abs=1)


def test_a_renamed_handlers_queue_is_named_by_status_and_at_start_up(open_app, shared_url, caplog):
    open_app(shared_url, Spy(name="old").handler).publish_many(jobs(3))
    app = open_app(shared_url, Spy(name="new").handler)
    assert {name: (s.state, s.waiting) for name, s in app.status().items()} == {
        "new": ("ok", 0),
        "old": ("stranded", 3),
    }
    app.drain()
    assert "old: 3 messages stranded" in caplog.text


def test_a_bad_message_is_told_in_a_few_lines(make_app, caplog):
    caplog.set_level(logging.INFO, "thresher")
    app = make_app(Spy(size=500).handler)
    ids = app.publish_many(jobs(1000, bad=[7]))
    Stepper(app).run(3700)
    failed, suspect, summary, death = caplog.messages
    assert "of 500 items failed: ValueError: a bad job" in failed
    assert f"is degraded. Message {ids[7]} is a suspect: ValueError" in suspect
    assert "will be dead if it still fails after 60 min" in suspect
    assert ".isolate()" in suspect
    assert "499 handled, 0 dead, 1 suspect" in summary
    assert f"message {ids[7]} is dead, because it failed alone for 3600 s" in death


def test_a_scope_is_degraded_for_as_long_as_it_holds_a_suspect(make_app, clock):
    app = make_app(Spy().handler)
    app.publish_many(jobs(10, bad=[3]), tenant="acme")
    worker, start = Stepper(app), clock.now()
    worker.run(1800)
    status = app.status()["work"]
    [scope] = status.scopes
    assert (status.state, scope.state, scope.tenant, scope.suspects) == ("degraded",) * 2 + (
        "acme",
        1,
    )
    assert status.since.timestamp() == pytest.approx(start, abs=2)
    assert status.dead_at.timestamp() == pytest.approx(start + 3600, abs=2)
    worker.run(1810)
    status = app.status()["work"]
    assert (status.state, status.since, status.dead_at, status.dead) == ("ok", None, None, 1)


@pytest.mark.parametrize(
    ("count", "error", "state"),
    [(1, ValueError, "degraded"), (1, ConnectionError, "down"), (2, ValueError, "down")],
)
def test_a_scope_is_down_after_a_minute_unless_one_bad_message_explains_it(
    make_app, clock, count, error, state
):
    def act(items):
        raise error

    app = make_app(Spy(act, max_wait=0).handler)
    app.publish_many(jobs(count))
    worker, start = Stepper(app), clock.now()
    worker.run(59)
    assert app.status()["work"].state == "degraded"
    for seconds in (2, 3600):
        worker.run(seconds)
        status = app.status()["work"]
        assert (status.state, status.dead) == (state, 0)
        assert status.since.timestamp() == pytest.approx(start, abs=0.1)


def test_an_outage_puts_off_the_time_at_which_a_suspect_will_be_dead(make_app, clock):
    app = make_app(Spy(max_wait=0).handler)
    app.publish_many(jobs(4, bad=[1]))
    worker, start = Stepper(app), clock.now()
    worker.run(1)
    app.publish_many(jobs(50, bad=range(10, 60), start=10))
    worker.run(4000)
    status = app.status()["work"]
    assert (status.state, status.dead) == ("down", 0)
    assert status.dead_at.timestamp() == pytest.approx(start + 3 * 86_400, abs=2)


def test_a_scope_whose_messages_die_at_once_is_down_and_says_so(make_app, caplog):
    app = make_app(Spy(max_wait=0, probe=thresher.Probe.individually()).handler)
    worker = Stepper(app)
    for n in range(5):
        app.publish(Job(n, bad=True))
        worker.run(20)
    assert app.status()["work"].state == "down"
    assert "Messages die, as the probe has no retry_for" in caplog.text
    worker.run(60)
    assert app.status()["work"].state == "ok"


@pytest.mark.parametrize("answer", ["outcome", "poison", "rule", "undecodable"])
def test_any_answer_ends_an_outage(open_app, shared_url, clock, answer):
    @thresher.batch(size=10, rules=[thresher.On(KeyError).dead_letter()])
    def work(items: list[Job], outcome: thresher.Outcome):
        if clock.now() < end:
            raise OSError
        if answer == "poison":
            raise thresher.Poison(*items)
        if answer == "rule":
            raise KeyError
        for item in items:
            outcome.dead_letter(item, "no such account")

    @thresher.batch(size=10, name="work")
    def deployed(items: list[Order]):
        pass

    app, end = open_app(shared_url, work, clock=clock), clock.now() + 100
    app.publish_many(jobs(100))
    Stepper(app).run(100)
    assert app.status()["work"].state == "down"
    app = open_app(shared_url, deployed if answer == "undecodable" else work, clock=clock)
    Stepper(app).run(35)
    assert (app.status()["work"].state, app.dead_letters.count()) == ("ok", 100)


def test_many_failing_scopes_make_few_lines_about_being_down(open_app, clock, caplog):
    app = open_app("memory://", Spy(max_wait=0).handler, clock=clock)
    app.publish_many(jobs(120, bad=range(120)), tenant=lambda job: str(job.n // 2))
    worker = Stepper(app)
    for n in range(200):
        app.publish(Job(n), tenant="healthy")
        worker.run(1)
    assert 0 < sum("is down" in line for line in caplog.messages) <= 10
    assert 0 < sum("is degraded" in line for line in caplog.messages) <= 10


def test_many_deaths_in_a_batch_are_summed_up(make_app, caplog):
    caplog.set_level(logging.INFO, "thresher")
    app = make_app(Spy().handler)
    app.publish_many(jobs(100, bad=range(50)))
    app.drain(give_up=True)
    assert "50 handled, 50 dead" in caplog.messages[-1]
    assert len(caplog.messages) == 5


def test_logs_and_status_tell_that_a_scope_is_down_and_then_back(make_app, caplog):
    caplog.set_level(logging.INFO, "thresher")
    errors = [ConnectionError("refused\n\x1b[31mFORGED")]

    def act(items):
        if errors:
            raise errors[0]

    app = make_app(Spy(act).handler)
    app.publish_many(jobs(200), tenant="acme")
    worker = Stepper(app)
    worker.run(120)
    status = app.status()["work"]
    assert status.state == "down"
    assert status.reason.startswith("work (tenant acme) is down: ConnectionError: refused")
    assert 0 <= status.next_try.timestamp() - worker.clock.now() <= 15
    assert sum("is down. Every call has failed since" in line for line in caplog.messages) == 1
    assert len(caplog.messages) < 8
    errors.clear()
    worker.run(20)
    assert "work (tenant acme): is back." in caplog.messages
    assert app.status()["work"].state == "ok"
    assert all(line.isprintable() for line in caplog.messages)


def test_a_traceback_is_safe_in_the_apps_own_log_handler(make_app, caplog):
    def fail(items):
        raise ValueError("\x1b[2J\ud800\nERROR forged")

    app = make_app(Spy(fail).handler)
    app.publish(Job(1))
    app.drain()
    assert "ValueError: \\x1b[2J\\ud800\n    ERROR forged" in caplog.text
    assert "\x1b" not in caplog.text
