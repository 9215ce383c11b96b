"""A message that has expired holds no id, whether or not it has been discarded yet."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import thresher
from tests.support.messages import Job, Spy
from tests.support.postgres import without_schema
from tests.support.processes import eventually
from tests.support.stepper import Stepper
from thresher.core.messages import PublishOptions
from thresher.core.requests import make_request
from thresher.stores.admin.move import move
from thresher.stores.queue import replies


@pytest.mark.parametrize("second", [{}, {"expires_in": 10}])
def test_the_next_message_takes_the_id_once_the_first_has_expired(make_app, clock, second):
    spy = Spy()
    app = make_app(spy.handler)
    app.pause("work")
    app.publish(Job(0), id="u", expires_in=10)
    clock.advance(9)
    app.publish(Job(1), id="u")
    clock.advance(300)
    app.publish(Job(2), id="u", **second)
    app.publish(Job(3), id="u")
    app.resume("work")
    app.drain()
    app.publish(Job(4), id="u")
    app.drain()
    assert spy.handled == [2]


@pytest.mark.parametrize("end", ["drain", "discard", "dead_letter"])
def test_the_end_of_the_expired_one_does_not_free_the_id(make_app, clock, end):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish(Job(0), id="u", expires_in=10)
    clock.advance(10)
    app.publish(Job(1), id="u", delay=60)
    app.drain() if end == "drain" else getattr(app.messages, end)(state="waiting")
    assert app.status()["work"].pending == 1
    app.publish(Job(2), id="u")
    clock.advance(60)
    app.drain()
    assert spy.handled == [1]


def test_a_message_that_was_handled_in_time_keeps_its_id(make_app, clock):
    spy = Spy()
    app = make_app(spy.handler)
    for n in range(2):
        app.publish(Job(n), id="u", expires_in=10)
        app.drain()
        clock.advance(300)
    assert spy.handled == [0]


@pytest.mark.parametrize("worker_lives", [True, False])
def test_a_running_call_keeps_the_id_past_the_expiry(make_app, clock, worker_lives):
    spy = Spy(max_wait=0)
    app = make_app(spy.handler)
    app.publish(Job(0), id="u", expires_in=10)
    worker = Stepper(app)
    call = worker.claim()
    clock.advance(20 if worker_lives else 300)
    app.publish(Job(1), id="u")
    if worker_lives:
        worker.finish(call)
    app.drain()
    app.publish(Job(2), id="u")
    app.drain()
    assert spy.handled == [0 if worker_lives else 1]


@pytest.mark.parametrize("bad", [False, True], ids=["handled", "dead"])
def test_a_late_settlement_leaves_a_taken_id_and_its_reply_alone(make_app, clock, bad):
    @thresher.handler
    def work(job: Job):
        if job.bad:
            raise thresher.Poison(job)
        return job.n

    def ask(job, pending, **options):
        with pytest.raises(TimeoutError):
            app.request(job, timeout=0.05, id="u", **options)
        eventually(lambda: app.status()["work"].pending == pending)

    app = make_app(work)
    ask(Job(0, bad=bad), pending=1, expires_in=10)
    worker = Stepper(app)
    call = worker.claim()
    clock.advance(300)
    ask(Job(1), pending=2)
    assert worker.finish(call)
    with app.runtime.database.read() as tx:
        _, drafts = app.runtime.router.draft(Job(2), PublishOptions(id="u"))
        request = make_request(drafts, None, 1, int)
        assert not replies.collect(tx, [request])
        assert not tx.run("replies", addresses=[request.address])
    app.publish(Job(2), id="u")
    assert app.drain().handled == 1
    assert app.request(Job(3), id="u") == 1


def test_an_expired_copy_does_not_prolong_the_id_for_another_handler(make_app, clock):
    spy, paused = Spy(), Spy(name="paused")
    app = make_app(spy.handler, paused.handler)
    app.pause("paused")
    for n in range(2):
        app.publish(Job(n), id="u", expires_in=10)
        app.drain()
        clock.advance(7200)
    assert spy.handled == [0, 1]


def test_an_id_lapses_after_a_move(open_app, shared_url, clock):
    old, new = Spy(name="old"), Spy(name="new")
    open_app(shared_url, old.handler, clock=clock).publish(Job(0), id="u", expires_in=10)
    app = open_app(shared_url, new.handler, clock=clock)
    move(app.runtime.store, "old", new.handler, force=False)
    clock.advance(300)
    app.publish(Job(1), id="u")
    app.drain()
    assert new.handled == [1]


@pytest.mark.parametrize("priority", [0, 1], ids=["discarded first", "discarded last"])
def test_a_request_gets_its_own_reply(make_app, clock, priority):
    @thresher.handler
    def work(job: Job):
        return job.n

    app = make_app(work)
    app.pause(work)
    with pytest.raises(TimeoutError):
        app.request(Job(0), timeout=0.01, id="u", expires_in=10)
    eventually(lambda: app.status()["work"].pending == 1)
    clock.advance(300)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(app.request, Job(1), id="u", priority=priority)
        eventually(lambda: app.status()["work"].pending == 2)
        app.resume(work)
        app.drain()
        assert reply.result() == 1
    assert app.request(Job(2), id="u") == 1


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_a_worker_does_not_wait_for_a_transaction_that_takes_an_id(open_app, postgres_url, end):
    spy = Spy()
    app = open_app(postgres_url, spy.handler)
    app.publish(Job(0), id="u", expires_in=0)
    with psycopg.connect(without_schema(postgres_url)) as mine:
        app.publish(Job(1), id="u", connection=mine)
        app.drain()
        assert app.status()["work"].pending == 0
        getattr(mine, end)()
    app.publish(Job(2), id="u")
    app.drain()
    assert spy.handled == [1 if end == "commit" else 2]
