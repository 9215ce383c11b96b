"""`Outcome.fail`, `retry` and `used`, and what follow-ups inherit."""

import asyncio
import logging
import sqlite3
from dataclasses import dataclass
from uuid import uuid4

import psycopg
import pytest

import thresher
from tests.support.messages import Job, by_key, dead, jobs
from tests.support.stepper import Stepper
from thresher import BatchContext, Drained, Item, Limit, On, Outcome, Poison, Probe, RetryLater


@dataclass
class Receipt:
    n: int


class Bulk:
    """A handler in front of a bulk API. `errors` makes an item's error, by its number."""

    def __init__(self, errors, **options):
        self.errors, self.calls, self.ids, self.handled = errors, [], [], []

        @thresher.batch(**{"max_wait": 0, **options})
        def work(items: list[Job], batch: BatchContext, outcome: Outcome):
            self.calls.append([job.n for job in items])
            self.ids.append(batch.id)
            for job in items:
                if job.n in self.errors:
                    outcome.fail(job, self.errors[job.n]())
                else:
                    self.handled.append(job.n)

        self.handler = work


def test_failed_items_are_suspects_with_no_probe_and_are_tried_together(make_app, caplog):
    bulk = Bulk({3: lambda: ValueError("no such field"), 7: lambda: KeyError("index")})
    app = make_app(bulk.handler)
    app.publish_many(jobs(10))
    assert app.drain() == Drained(handled=8, left=2)
    assert bulk.calls == [list(range(10)), [3, 7], [3, 7]]
    status = app.status()["work"]
    assert (status.state, status.suspects) == ("degraded", 2)
    assert [(m.message.n, m.error_type) for m in app.messages.find(suspect=True)] == [
        (3, "ValueError"),
        (7, "KeyError"),
    ]
    worker = Stepper(app)
    app.publish(Job(10))  # or it might be an outage that began in the first call
    worker.run(3590)
    assert dead(app) == []
    worker.run(15)
    assert [(d.message.n, d.error) for d in app.dead_letters.find()] == [
        (3, "no such field"),
        (7, "'index'"),
    ]
    assert set(map(tuple, bulk.calls[1:])) == {(3, 7), (10,)}
    assert len(bulk.calls) <= 30
    for error in ("ValueError: no such field", "KeyError: 'index'"):
        told = [line for line in caplog.messages if error in line]
        assert ["is a suspect" in line for line in told] == [True, False]


def test_a_failed_item_whose_error_looks_transient_outlives_retry_for(make_app):
    bulk = Bulk({0: ConnectionError, 1: ValueError})
    app = make_app(bulk.handler)
    app.publish_many(jobs(3))
    worker = Stepper(app)
    worker.run(10)
    app.publish(Job(3))
    worker.run(7200)
    bulk.errors.clear()
    worker.run(3600)
    assert (dead(app), bulk.handled) == ([1], [2, 3, 0])


def test_rules_and_poison_apply_to_each_failed_item(make_app, clock):
    errors = {0: ValueError, 1: KeyError, 2: OSError, 3: Poison, 4: IndexError}
    rules = [
        On(ValueError).isolate(),
        On(KeyError).discard(),
        On(OSError).dead_letter(),
        On(IndexError).retry(40, 50),
    ]
    bulk = Bulk(errors, rules=rules)
    app = make_app(bulk.handler)
    app.publish_many(jobs(6))
    start = clock.now()
    assert app.drain() == Drained(handled=1, dead=3, discarded=1, left=1)
    assert (dead(app), bulk.calls[1:]) == ([0, 2, 3], [[4], [4]])
    assert clock.now() - start == pytest.approx(90, abs=1)


def test_a_failed_item_may_pause_its_scope(make_app):
    bulk = Bulk({0: lambda: RetryLater(60)})
    app = make_app(bulk.handler)
    app.publish_many(jobs(2))
    assert app.drain() == Drained(handled=1, left=1)
    assert app.status()["work"].state == "paused"


def test_failed_items_die_after_their_attempts_under_a_probe_that_does_not_wait(make_app):
    bulk = Bulk({1: ValueError, 2: ValueError}, probe=Probe.none(attempts=2))
    app = make_app(bulk.handler)
    app.publish_many(jobs(4))
    assert app.drain() == Drained(handled=2, dead=2)
    assert bulk.calls[1:] == [[1, 2]]


def test_a_call_whose_items_all_fail_is_a_failed_call(make_app):
    bulk = Bulk(dict.fromkeys(range(500), ValueError))
    app = make_app(bulk.handler)
    app.publish_many(jobs(500))
    worker = Stepper(app)
    worker.run(60)
    assert len(bulk.calls) <= 60
    worker.run(2 * 3600)
    assert (app.status()["work"].state, dead(app)) == ("down", [])
    bulk.errors.clear()
    app.publish(Job(500))
    worker.run(20)
    assert sorted(bulk.handled) == list(range(501))


def test_a_failed_item_holds_back_its_key_and_no_other(make_app):
    bulk = Bulk({2: ValueError, 4: ValueError}, order_by=by_key)
    app = make_app(bulk.handler)
    app.publish_many(jobs(8, keys=2))
    assert app.drain() == Drained(handled=5, left=3)
    assert app.status()["work"].suspects == 1
    bulk.errors.clear()
    Stepper(app).run(10)
    assert [n for call in bulk.calls[3:] for n in call] == [2, 4, 6]


def test_a_newer_value_replaces_one_of_several_failed_items(make_app):
    bulk = Bulk({0: ValueError, 1: ValueError}, coalesce_by=by_key)
    app = make_app(bulk.handler)
    app.publish_many(jobs(3, keys=3))
    app.drain()
    app.publish(Job(3, "k0"))
    assert app.drain() == Drained(handled=2, left=1)


def test_fail_takes_an_exception(make_app):
    app = make_app(Bulk({0: lambda: "text"}).handler)
    app.publish(Job(0))
    app.drain(give_up=True)
    assert "Outcome.fail takes an exception" in next(app.dead_letters.find()).error


def test_a_request_hears_its_own_items_fate(open_app, shared_url):
    bulk = Bulk({0: KeyError}, rules=[On(KeyError).discard()], size=2, max_wait=60)
    app = open_app(shared_url, bulk.handler)

    async def main():
        async with app.running():
            asked = (app.request_async(job) for job in jobs(2))
            return await asyncio.gather(*asked, return_exceptions=True)

    discarded, handled = asyncio.run(main())
    assert (discarded.error_type, handled) == ("KeyError", None)


@pytest.mark.parametrize("delay", [None, 5])
@pytest.mark.parametrize("options", [{}, {"coalesce_by": by_key}])
def test_a_batch_that_is_retried_whole_keeps_its_id(make_app, delay, options):
    calls = []

    @thresher.batch(size=5, **options)
    def work(items: list[Job], batch: BatchContext, outcome: Outcome):
        calls.append((tuple(job.n for job in items), batch.id, batch.root_id))
        for job in items:
            outcome.retry(job, delay)

    app = make_app(work)
    app.publish_many(jobs(10, keys=10))
    Stepper(app).run(100)
    assert len(calls) > 20
    assert len(set(calls)) == len({id for _, id, _ in calls}) == 2


@pytest.mark.parametrize(("redacts", "shown"), [(False, "no such account"), (True, "Outcome")])
def test_the_log_gives_a_dead_letters_reason_unless_the_app_redacts(
    make_app, caplog, redacts, shown
):
    @thresher.handler
    def work(job: Job, outcome: Outcome):
        outcome.dead_letter(job, "no such account")

    app = make_app(work, on_dead_letter=(lambda letter: letter) if redacts else None)
    app.publish(Job(0))
    app.drain()
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert record.getMessage().endswith(f"its handler dead-lettered it: {shown}")


def receipts():
    seen = []

    @thresher.handler(concurrency=1)
    def send(receipt: Receipt, batch: BatchContext):
        seen.append((receipt.n, batch.priority))

    return send, seen


def test_follow_ups_inherit_the_priority_unless_they_name_their_own(make_app):
    @thresher.batch
    def work(items: list[Job], outcome: Outcome):
        for job in items:
            outcome.publish(Receipt(job.n), **({"priority": 0} if job.n == 5 else {}))

    send, seen = receipts()
    app = make_app(work, send)
    app.pause(send)
    app.publish_many(jobs(100), priority=-10)
    app.drain()
    app.publish(Job(100))
    app.drain()
    app.resume(send)
    app.drain()
    assert seen[:3] == [(5, 0), (100, 0), (0, -10)]


def test_a_follow_up_is_published_once_however_often_its_parent_runs(make_app):
    failures = [ValueError(), ValueError()]

    @thresher.batch(order_by=by_key)
    def work(items: list[Job], outcome: Outcome):
        for job in items:
            outcome.publish(Receipt(job.n), parent=job)
            if job.n == 0 and failures:
                outcome.fail(job, failures.pop())

    send, seen = receipts()
    app = make_app(work, send)
    app.publish_many(jobs(3, keys=2))
    app.drain()
    assert [n for n, _ in seen] == [1, 0, 2]


def test_a_parent_must_be_an_item_of_the_call(make_app):
    @thresher.handler
    def work(job: Job, outcome: Outcome):
        outcome.publish(Job(1), parent=Job(0))

    app = make_app(work)
    app.publish(Job(0))
    app.drain(give_up=True)
    assert "not an item of this call" in next(app.dead_letters.find()).error


def test_atomic_a_call_whose_items_all_fail_commits_nothing(make_app, url):
    connection_type = psycopg.Connection if url.startswith("postgres") else sqlite3.Connection
    counts = []

    @thresher.handler
    def work(job: Job, outcome: Outcome, connection: connection_type):
        connection.execute(f"CREATE TABLE written_{id(counts)} (n integer)")  # only once
        outcome.publish(Receipt(0))
        counts.append(job.n)
        if len(counts) < 3:
            outcome.fail(job, ValueError())

    send, seen = receipts()
    app = make_app(work, send)
    app.publish(Job(0))
    assert app.drain() == Drained(handled=2)
    assert (len(counts), len(seen)) == (3, 1)


@pytest.mark.parametrize(("real", "calls"), [(None, 10), (20, 46), (250, 4)])
@pytest.mark.parametrize("raises", [False, True])
def test_used_corrects_what_a_call_is_charged(make_app, real, calls, raises):
    made = []

    @thresher.handler(
        limits=[Limit("tokens", weight=1000)],
        weigh=lambda job: 100,
        concurrency=1,
        rules=[On(ValueError).discard()],
    )
    def work(job: Job, outcome: Outcome):
        made.append(job.n)
        if real is not None:
            outcome.used(weight=real)
        if raises:
            raise ValueError

    app = make_app(work)
    app.publish_many(jobs(100))
    Stepper(app).run(50)
    assert len(made) == calls


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "5"])
def test_used_takes_a_weight(make_app, weight):
    @thresher.handler
    def work(job: Job, outcome: Outcome):
        outcome.used(weight=weight)

    app = make_app(work)
    app.publish(Job(0))
    app.drain(give_up=True)
    assert "takes a weight of 0 or more" in next(app.dead_letters.find()).error


@pytest.mark.parametrize("how", ["fail", "retry"])
def test_an_item_that_waits_for_one_of_its_keys_holds_back_the_others(make_app, how):
    calls, handled = [], []

    def batcher(members):
        groups = [[m for m in members if m.message.n in ns] for ns in ([0], [1, 2], [3])]
        return [Item([m.message.n for m in group], group) for group in groups if group]

    @thresher.batch(order_by=by_key, batcher=batcher, message_type=Job)
    def work(items: list[list], outcome: Outcome):
        calls.append(items)
        for item in items:
            if len(calls) == 1 or (0 in item and len(calls) < 6):
                outcome.fail(item, ConnectionError()) if how == "fail" else outcome.retry(item)
            else:
                handled.extend(item)

    app = make_app(work)
    app.publish_many([Job(0, "a"), Job(1, "a"), Job(2, "b"), Job(3, "b")])
    Stepper(app).run(100)
    assert [n for n in handled if n < 2] == [0, 1]
    assert [n for n in handled if n >= 2] == [2, 3]


@pytest.mark.parametrize("how", ["fail", "retry", "delay"])
def test_atomic_an_item_behind_one_that_runs_again_is_written_once(make_app, url, how):
    connection_type = psycopg.Connection if url.startswith("postgres") else sqlite3.Connection
    calls, written, table = [], [], f"written_{uuid4().hex}"  # tests share a database

    @thresher.batch(order_by=by_key)
    def work(items: list[Job], outcome: Outcome, connection: connection_type):
        calls.append([job.n for job in items])
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (n integer)")
        for job in items:
            if job.n in (0, 4) and len(calls) < 3 - job.n // 4:
                named = {"fail": [ValueError()], "retry": [], "delay": [5]}[how]
                (outcome.fail if how == "fail" else outcome.retry)(job, *named)
                continue
            connection.execute(f"INSERT INTO {table} VALUES ({job.n})")
            outcome.publish(Receipt(job.n))
            if job.n == 3:
                outcome.dead_letter(job, "no")
        written[:] = [n for (n,) in connection.execute(f"SELECT n FROM {table}")]

    send, seen = receipts()
    app = make_app(work, send)
    app.publish_many(Job(n, key) for n, key in enumerate("aabcb"))
    Stepper(app).run(30)
    assert calls[:2] == [[0, 1, 2, 3, 4], [2, 3]]
    assert sorted(written) == sorted(n for n, _ in seen) == [0, 1, 2, 3, 4]
    assert dead(app) == [3]


@pytest.mark.parametrize(
    ("act", "published"),
    [
        (lambda outcome, job: outcome.retry(job), 1),
        (lambda outcome, job: outcome.retry(job, 1), 1),
        (lambda outcome, job: outcome.dead_letter(job, "no"), 1),
        (lambda outcome, job: outcome.fail(job, Poison()), 0),
    ],
)
def test_a_follow_up_is_published_when_its_parent_is_done(make_app, act, published):
    acts = [act, act]

    @thresher.batch
    def work(items: list[Job], outcome: Outcome):
        for job in items:
            outcome.publish(Receipt(job.n), parent=job)
            if job.n == 0 and acts:
                acts.pop()(outcome, job)

    send, seen = receipts()
    app = make_app(work, send)
    app.publish_many(jobs(2))
    Stepper(app).run(10)
    assert sorted(n for n, _ in seen) == [0] * published + [1]


def test_the_log_gives_the_error_that_discarded_or_paused(make_app, caplog):
    errors = {0: ValueError, 1: KeyError, 2: IndexError, 3: OSError}
    app = make_app(Bulk(errors, rules=[On(LookupError).discard(), On(OSError).pause(30)]).handler)
    app.publish_many(jobs(4))
    app.drain()
    told = [line.split(": ")[1:3] for line in caplog.messages]
    assert told == [
        ["discarded 1 message by rule", "KeyError"],
        ["discarded 1 message by rule", "IndexError"],
        ["paused for 30 s", "OSError"],
    ]


@pytest.mark.parametrize("beside", ["follower", "retry", "delay"])
def test_one_failed_item_is_no_outage_whatever_shares_its_call(make_app, beside):
    @thresher.batch(order_by=by_key if beside == "follower" else None)
    def work(items: list[Job], outcome: Outcome):
        for job in items:
            if job.bad:
                outcome.fail(job, ValueError())
            elif beside != "follower":
                outcome.retry(job, 86_400 if beside == "delay" else None)

    app = make_app(work)
    app.publish_many([Job(0, "k", True), Job(1, "k")])
    Stepper(app).run(600)
    assert app.status()["work"].state == "degraded"


def test_failed_items_of_a_batcher_are_joined_only_as_far_as_its_size_allows(make_app):
    def pairs(members):
        return [thresher.Item(at, members[at : at + 2]) for at in range(0, len(members), 2)]

    calls = []

    @thresher.batch(size=4, batcher=pairs, message_type=Job)
    def work(items: list[int], batch: BatchContext, outcome: Outcome):
        calls.append(len(batch.members))
        for item in items:
            outcome.retry(item)

    app = make_app(work)
    app.publish_many(jobs(16))
    Stepper(app).run(600)
    assert (max(calls), len(calls) <= 4 * 25) == (4, True)
