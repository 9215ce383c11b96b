import logging

import pytest

from tests.support.messages import Job, Spy, by_key, jobs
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


def test_a_probe_is_told_in_a_few_lines(make_app, caplog):
    caplog.set_level(logging.INFO, "thresher")
    app = make_app(Spy(size=500).handler)
    ids = app.publish_many(jobs(1000, bad=[7]))
    app.drain()
    assert "of 500 items failed: ValueError: a bad job" in caplog.messages[0]
    assert f"message {ids[7]} is dead" in caplog.text
    assert "499 handled" in caplog.text
    assert len(caplog.messages) == 3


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
    assert sum("is down" in line and "Next try in" in line for line in caplog.messages) == 1
    assert len(caplog.messages) < 8
    errors.clear()
    worker.run(20)
    assert "work (tenant acme): is back." in caplog.messages
    assert app.status()["work"].state == "ok"
    assert all(line.isprintable() for line in caplog.messages)
