"""One transaction settles and leases many calls."""

import os
import sqlite3
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psycopg
import pytest

import thresher
from benchmarks.proxy import CountingProxy
from tests.support import own
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.postgres import schema_of, without_schema
from tests.support.stepper import Stepper
from thresher import Drained, On
from thresher.stores.postgres import database
from thresher.stores.postgres.pipeline import Pipeline
from thresher.stores.queue import leases, rows, states
from thresher.stores.queue.exchange import exchange
from thresher.worker.dispatcher import Dispatcher


@dataclass
class Note:
    text: str


@thresher.batch
def file(notes: list[Note]):
    pass


def test_fenced_a_lost_lease_voids_no_other_in_its_exchange(make_app):
    spy = Spy(size=1, concurrency=2)
    app = make_app(spy.handler)
    app.publish_many(jobs(2), tenant=lambda job: str(job.n))
    worker = Stepper(app)
    kept, lost = worker.claim(), worker.claim()
    leases.release_unknown(app.runtime.database, worker.context.id, lambda: [kept.lease.id])
    Stepper(app).claim()  # takes it over
    worker.end(lost)
    worker.end(kept)
    assert [report.lease for report in worker.dispatcher.step()] == [kept.lease]
    assert app.status()["work"].pending == 1


def test_atomic_a_settlement_whose_reply_is_lost_is_not_repeated(make_app, monkeypatch):
    @thresher.handler(concurrency=3, name="work")
    def work(job: Job, outcome: thresher.Outcome):
        outcome.publish(Note(str(job.n)), delay=60)
        outcome.dead_letter(job, "no")

    @contextmanager
    def lose_the_reply(*arguments):
        with exchange(*arguments) as opened:
            yield opened
        raise thresher.StoreError("the connection broke during the commit")

    app = make_app(work, file)
    app.publish_many(jobs(3))
    worker = Stepper(app)
    first, *others = iter(worker.claim, None)
    worker.end(first)
    with monkeypatch.context() as patch, pytest.raises(thresher.StoreError):  # noqa: PT012
        patch.setattr("thresher.worker.lane.exchange", lose_the_reply)
        worker.dispatcher.step()
    for call in others:
        worker.end(call)
    assert len(worker.dispatcher.step()) == 2
    assert (app.dead_letters.count(), app.status()["file"].pending) == (3, 3)


@pytest.mark.parametrize("keys", [{}, {"order_by": by_key}, {"coalesce_by": by_key}])
@pytest.mark.parametrize("fate", ["handled", "dead", "retried", "followed"])
def test_a_batch_takes_three_round_trips(
    open_app, quiet_postgres_url, clock, monkeypatch, keys, fate
):
    @thresher.batch(size=100, max_wait=0, name="work", **keys)
    def work(items: list[Job], outcome: thresher.Outcome):
        for job in items:
            if fate == "dead":
                outcome.dead_letter(job, f"no account {job.n}")
            elif fate == "retried":
                outcome.retry(job, 1000 + job.n)
            elif fate == "followed":
                outcome.publish(Note("done"), id=str(job.n), delay=60)

    app = open_app(quiet_postgres_url, work, file, clock=clock)
    app.publish_many(jobs(1000, keys=1000), id=lambda job: str(job.n))
    worker, trips, counts = Stepper(app), [], []
    worker.dispatcher = Dispatcher(replace(worker.context, handlers=[work]), leases_ahead=False)
    worker.end(worker.claim())
    waits = [(psycopg.Pipeline, "sync"), (psycopg.Pipeline, "__exit__"), (database, "_execute")]
    for cls, name in waits:
        real = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, real=real: trips.append(1) or real(*a))
    for seconds in (0, 0, 0, 1):  # after a second, a scan is due as well
        clock.advance(seconds)
        worker.end(worker.claim())
        counts.append(len(trips))
        trips.clear()
    assert counts == [3, 3, 3, 5]


def test_large_follow_ups_are_stored_in_parts(open_app, postgres_url, monkeypatch):
    @thresher.batch
    def work(items: list[Job], outcome: thresher.Outcome):
        for job in items:
            outcome.publish(Note(f"{job.n:02}" * 500_000), id=str(job.n), delay=60)

    sizes, send = [], Pipeline.send

    def measure(pipeline, text, parameters):
        sizes.append(len((parameters or {}).get("drafts", "")))
        return send(pipeline, text, parameters)

    monkeypatch.setattr(Pipeline, "send", measure)
    app = open_app(postgres_url, work, file)
    app.publish_many(jobs(40))
    assert app.drain() == Drained(handled=40, left=40)
    assert max(sizes) < 12 * 2**20


def test_a_follow_up_that_waits_for_an_id_holds_up_no_other_call(open_app, postgres_url, clock):
    @thresher.handler(concurrency=3, name="work")
    def work(job: Job, outcome: thresher.Outcome):
        outcome.publish(Note("follows"), id=str(job.n), delay=60)

    app = open_app(postgres_url, work, file, clock=clock)
    app.publish_many(jobs(12))
    worker = Stepper(app)
    with own.connect(postgres_url) as mine:
        app.publish(Note("mine"), id="1", delay=60, connection=mine)
        worker.run(1)
        assert app.status()["work"].pending == 1
    worker.run(1)
    assert [status.pending for status in app.status().values()] == [0, 12]


@pytest.mark.parametrize("hook", [None, lambda letter: None])
def test_an_error_that_kills_many_is_stored_once_and_goes_with_the_last(open_app, sqlite_url, hook):
    def refuse(items):
        raise ValueError("x" * 3000)

    spy = Spy(refuse, size=1000, rules=[On(ValueError).dead_letter()])
    app = open_app(sqlite_url, spy.handler, on_dead_letter=hook)
    app.publish_many(jobs(3000), id=lambda job: str(job.n))
    assert app.drain().dead == 3000
    app.close()
    assert os.path.getsize(app.runtime.database.path) < 3000 * 1000
    assert app.dead_letters.discard(ids=map(str, range(2999))) == 2999
    [letter] = app.dead_letters.find()
    assert (letter.error, "ValueError: xxx" in letter.traceback) == ("x" * 3000, True)
    assert app.dead_letters.replay() == 1
    assert own.run(sqlite_url, "SELECT count(*) FROM thresher_errors") == [(0,)]


@pytest.mark.parametrize("keys", [{}, {"order_by": by_key}])
def test_work_begins_before_all_that_is_due_has_been_woken(make_app, clock, monkeypatch, keys):
    clock.advance(1800000000.1234689 - clock.now())  # in microseconds, this time rounds up
    monkeypatch.setattr(states, "MAX_CHORES", 20)
    spy = Spy(size=100, **keys)
    app = make_app(spy.handler)
    app.publish_many(jobs(500, keys=7), delay=60)
    clock.advance(61)
    app.publish_many(jobs(7, keys=7, start=504))
    worker = Stepper(app)
    worker.finish(worker.claim())
    with app.runtime.database.read() as tx:
        assert rows.count_ready(tx, rows.Line(spy.handler, 0, ""), 1000) < 100
    worker.run(5)
    assert len(spy.handled) == 507
    for key in range(7) if keys else ():
        handled = [n for n in spy.handled if n % 7 == key]
        assert handled == sorted(handled)


def test_fenced_a_worker_that_starts_after_an_outage_lets_the_others_renew(make_app, clock):
    spy = Spy(max_wait=0)
    app = make_app(spy.handler)
    app.publish(Job(0))
    live = Stepper(app)
    live.heartbeat.beat()
    call = live.claim()
    clock.advance(300)
    new = Stepper(app)
    for _ in range(2 if app.runtime.database.one_writer else 15):
        new.heartbeat.beat()
        assert new.claim() is None
        clock.advance(new.heartbeat.interval)
    live.heartbeat.beat()
    new.heartbeat.beat()
    assert new.claim() is None
    assert live.finish(call)


@pytest.mark.parametrize("steps", [1, 2])
def test_crash_proof_other_handlers_go_on_once_a_rival_takes_the_batch_that_awaits_room(
    make_app, steps
):
    spy = Spy(max_wait=0)
    app = make_app(spy.handler, thresher.batch(file.function, max_wait=0))
    app.publish(Note("keeps the worker busy"))
    worker = Stepper(app)
    busy = worker.claim()
    app.publish(Job(0))
    for _ in range(2):
        victim = Stepper(app)
        victim.claim()
        leases.retire(app.runtime.database, victim.context.id)
        judge = Stepper(app)
        judge.finish(judge.claim())
    for _ in range(steps):
        assert worker.claim() is None
    Stepper(app).run(1)
    assert spy.handled == [0]
    worker.finish(busy)
    app.publish(Note("comes later"))
    worker.run(1)
    assert app.status()["file"].pending == 0


def test_fair_also_for_a_handler_that_takes_a_connection(open_app, clock):
    handled = []

    @thresher.batch(max_wait=0)
    def work(items: list[Job], db: sqlite3.Connection):
        if items[0].bad:
            raise ValueError
        handled.append(clock.now())

    app = open_app("memory://", work, clock=clock)
    worker = Stepper(app)
    app.publish(Job(0), tenant="healthy")
    worker.run(1)
    for n in range(1, 5):
        app.publish(Job(n), tenant="healthy")
        sent_at = clock.now()
        app.publish_many(jobs(300, bad=range(300)), tenant=lambda job, n=n: f"a{n} {job.n}")
        worker.run(2, latency=0.01)
        assert handled[n] < sent_at + 1


def test_a_call_that_takes_a_connection_waits_for_five_round_trips(open_app, postgres_url):
    """Two begin its transaction, and three settle it and commit."""
    readings = []

    @thresher.handler(concurrency=1)
    def work(job: Job, connection: psycopg.Connection):
        pass

    with CountingProxy(without_schema(postgres_url)) as proxy:
        app = open_app(f"{proxy.url}&schema={schema_of(postgres_url)}", work)
        app.publish_many(jobs(3))
        worker = Stepper(app)
        for _ in range(3):
            call, before = worker.claim(), proxy.trips
            worker.end(call)
            readings.append(proxy.trips - before)
        assert app.history.count(fate="handled") == 3
        app.close()
    assert readings[1:] == [5, 5]
