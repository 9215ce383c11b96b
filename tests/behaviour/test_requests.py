"""What a request is answered with, whatever its handler does."""

import asyncio
import pickle
import sqlite3
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partialmethod

import psycopg
import pydantic
import pytest

import thresher
from tests.support import own, postgres
from tests.support.messages import Job, Spy, by_key
from tests.support.processes import eventually
from tests.support.stepper import Stepper
from tests.support.working import working
from thresher import RequestFailed
from thresher.core import replies
from thresher.stores.admin.move import move
from thresher.stores.postgres.transaction import PostgresTransaction
from thresher.stores.queue import leases
from thresher.stores.queue import replies as stored_replies
from thresher.stores.sqlite.transaction import SQLiteTransaction


@thresher.handler
def double(job: Job):
    if job.bad:
        raise thresher.Poison(job)
    return 2 * job.n


def pending(app):
    return sum(queue.pending for queue in app.status().values())


def answers(app, *messages, then=None, **options):
    """What each request returns or raises, when they all wait for one drain."""

    async def ask():
        expected, asked = pending(app), []
        for message in messages:
            asked.append(asyncio.create_task(app.request_async(message, **options)))
            expected += len(app.runtime.router.handlers_of(type(message)))
        await asyncio.to_thread(eventually, lambda: pending(app) == expected)
        await asyncio.to_thread(then or app.drain)
        return await asyncio.gather(*asked, return_exceptions=True)

    return asyncio.run(ask())


def kept(url):
    """How many replies the store holds."""
    table = "thresher_replies" if "sqlite:" in url else f"{postgres.schema_of(url)}.replies"
    return own.run(url, f"SELECT count(*) FROM {table}")[0][0]


@contextmanager
def nothing(batch):
    yield


@pytest.mark.parametrize("middleware", [[], [nothing]], ids=["plain", "middleware"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_handlers_return_value_is_the_reply(make_app, is_async, middleware):
    async def double_async(job: Job):
        return 2 * job.n

    app = make_app(thresher.handler(double_async) if is_async else double, middleware=middleware)
    assert answers(app, Job(0), Job(4)) == [0, 8]


def test_a_reply_to_the_outcome_goes_before_the_return_value(make_app):
    @thresher.handler
    def work(job: Job, outcome: thresher.Outcome):
        if job.n:
            outcome.reply(job, None)
        return "returned"

    assert answers(make_app(work), Job(0), Job(1)) == ["returned", None]


def test_each_item_of_a_batch_has_its_own_fate(make_app):
    seen = []

    @thresher.batch
    def work(jobs: list[Job], outcome: thresher.Outcome):
        seen.append(len(jobs))
        buffer = []
        for job in jobs:
            buffer[:] = [job.n, len(seen)]
            if job.n != 1:
                outcome.reply(job, buffer)
            if job.n == 2:
                outcome.dead_letter(job, "no such account")
            if job.n == 3 and len(seen) == 1:
                outcome.retry(job)
        return "of no item"

    app = make_app(work)
    app.publish(Job(9))
    replied, silent, dead, retried = answers(app, *map(Job, range(4)))
    assert (replied, silent, retried, seen) == ([0, 1], None, [3, 2], [5, 1])
    [letter] = app.dead_letters.find()
    for error in (dead, pickle.loads(pickle.dumps(dead))):
        assert (error.id, error.error, error.handled) == (letter.id, "no such account", False)
        assert "dead letter" in str(error)


def test_the_replies_of_a_call_that_raises_are_void(make_app):
    @thresher.batch
    def work(jobs: list[Job], outcome: thresher.Outcome):
        for job in jobs:
            outcome.reply(job, len(jobs))
        if bad := [job for job in jobs if job.bad]:
            raise thresher.Poison(*bad)

    good, bad = answers(make_app(work), Job(0), Job(1, bad=True))
    assert (good, bad.error_type) == (1, "Poison")


def test_every_member_of_a_coalesced_item_gets_its_reply(make_app):
    @thresher.batch(coalesce_by=by_key)
    def work(jobs: list[Job], outcome: thresher.Outcome):
        for job in jobs:
            outcome.reply(job, job.n)

    assert answers(make_app(work), Job(1, "a"), Job(2, "b"), Job(3, "a")) == [3, 2, 3]


def test_every_member_of_a_batchers_item_gets_its_reply(make_app):
    def total(members):
        return [thresher.Item([sum(member.message.n for member in members)], members)]

    @thresher.batch(batcher=total, message_type=Job)
    def work(totals: list[list[int]], outcome: thresher.Outcome):
        outcome.reply(totals[0], totals[0][0])

    assert answers(make_app(work), Job(1), Job(2), Job(3)) == [6, 6, 6]


def test_a_handler_with_a_connection_replies_in_its_transaction(make_app, url):
    def on_sqlite(job: Job, db: sqlite3.Connection):
        return db.execute("SELECT 7").fetchone()[0]

    def on_postgres(job: Job, db: psycopg.Connection):
        return db.execute("SELECT 7").fetchone()[0]

    async def on_postgres_async(job: Job, db: psycopg.AsyncConnection):
        return (await (await db.execute("SELECT 7")).fetchone())[0]

    for function in [on_postgres, on_postgres_async] if "postgres" in url else [on_sqlite]:
        assert answers(make_app(thresher.handler(function)), Job(1)) == [7]


def test_a_call_whose_lease_was_lost_gives_no_reply(make_app, clock):
    values = ["second", "first"]

    @thresher.handler
    def work(job: Job):
        return values.pop()

    def take_over():
        slow, other = Stepper(app), Stepper(app)
        call = slow.claim()
        clock.advance(31)
        leases.reap(app.runtime.database)
        other.finish(other.claim())  # judges the lost call
        assert slow.finish(call) is None
        other.run(1)

    app = make_app(work)
    assert answers(app, Job(1), then=take_over) == ["second"]


def test_a_rule_that_discards_fails_the_request(make_app):
    @thresher.handler(rules=[thresher.On(KeyError).discard()])
    def work(job: Job):
        raise KeyError("gone")

    [error] = answers(make_app(work), Job(1))
    assert (error.error_type, error.error) == ("KeyError", "'gone'")
    assert "discarded" in str(error)


@pytest.mark.parametrize("hook", [None, lambda letter: None], ids=["plain", "redacting"])
def test_a_discarded_request_gets_its_own_items_error(make_app, hook):
    @thresher.batch(rules=[thresher.On(LookupError).discard()])
    def work(items: list[Job], outcome: thresher.Outcome):
        for job in items:
            outcome.fail(job, IndexError("of alice") if job.n == 1 else LookupError("of bob"))

    errors = answers(make_app(work, on_dead_letter=hook), Job(1), Job(2))
    assert [error.error_type for error in errors] == ["IndexError", "LookupError"]
    assert [error.error for error in errors] == (["", ""] if hook else ["of alice", "of bob"])


def test_an_expired_message_fails_its_request(make_app, clock):
    app = make_app(double)
    [error] = answers(app, Job(1), expires_in=5, then=lambda: clock.advance(6) or app.drain())
    assert "it expired" in str(error)


def test_a_waiter_hears_of_an_operators_discard(make_app):
    app = make_app(double)
    [error] = answers(app, Job(1), then=lambda: app.messages.discard(handler="double"))
    assert "an operator discarded it" in str(error)


def test_an_outdated_request_counts_as_handled(make_app):
    spy = Spy(coalesce_by=by_key, version_by=lambda job: job.n)
    app = make_app(spy.handler)
    app.publish(Job(2, "a"))
    app.drain()
    assert answers(app, Job(1, "a")) == [None]
    assert spy.handled == [2]


def test_a_waiter_hears_of_an_operators_dead_letter_as_of_any_other(make_app):
    app = make_app(Spy().handler)

    def give_up():
        app.drain()
        app.messages.dead_letter(suspect=True)

    [failure] = answers(app, Job(1, bad=True), then=give_up)

    assert "a dead letter, because an operator gave up on it" in str(failure)
    assert (failure.error_type, failure.error) == ("ValueError", "a bad job")


@pytest.mark.parametrize("id", [None, "job-1"])
def test_a_waiter_follows_its_message_to_a_renamed_handler(open_app, shared_url, monkeypatch, id):
    old = open_app(shared_url, Spy(name="old").handler)
    new = open_app(shared_url, double)
    polls, collect = [], stored_replies.collect
    monkeypatch.setattr(stored_replies, "collect", lambda *a: polls.append(1) or collect(*a))

    def rename():
        move(new.runtime.store, "old", double, force=False)
        polls.clear()
        eventually(lambda: len(polls) > 1)  # it has looked while the message is pending there
        new.drain()

    assert answers(old, Job(4), id=id, then=rename) == [8]


def test_the_hook_redacts_what_a_waiter_is_told(make_app):
    class Leaky(pydantic.BaseModel):
        @pydantic.model_serializer
        def write(self):
            raise ValueError("secret")

    @thresher.handler(rules=[thresher.On(KeyError).discard(), thresher.On(OSError).dead_letter()])
    def work(job: Job):
        if job.n == 2:
            return Leaky()
        raise [OSError, KeyError][job.n]("secret")

    app = make_app(work, on_dead_letter=lambda letter: replace(letter, error="scrubbed"))
    errors = answers(app, Job(0), Job(1), Job(2))
    assert [(e.error_type, e.error) for e in errors[:2]] == [
        ("OSError", "scrubbed"),
        ("KeyError", ""),
    ]
    assert not any("secret" in str(error) for error in errors)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": [object()]}, "no form for a object, at reply['a'][0]"),
        ([1.0, float("nan")], "NaN"),
        (Login(password="x"), "secret"),
        ("\ud800", "surrogate"),
        (circular(), "contains itself"),
        ("x" * 2**20, "over the limit"),
    ],
    ids=["object", "nan", "secret", "surrogate", "circular", "large"],
)
def test_a_value_with_no_json_fails_only_its_waiter(open_app, monkeypatch, value, cause):
    monkeypatch.setattr(replies, "MAX_BODY", 2**20)
    calls = []

    @thresher.handler
    def work(job: Job):
        calls.append(job.n)
        return value

    app = open_app("memory://", work)
    app.publish(Job(0))
    [error] = answers(app, Job(1))
    assert error.handled
    assert cause in str(error)
    assert (sorted(calls), pending(app), app.dead_letters.count()) == ([0, 1], 0, 0)


def test_large_replies_with_any_text_arrive_whole(make_app):
    text = "\0é\\\"'%s:x" * 300_000

    @thresher.batch
    def work(jobs: list[Job], outcome: thresher.Outcome):
        for job in jobs:
            outcome.reply(job, f"{job.n}{text}")

    assert answers(make_app(work), *map(Job, range(3))) == [f"{n}{text}" for n in range(3)]


@dataclass
class Score:
    at: datetime
    raw: bytes


class Model(pydantic.BaseModel):
    top_score: Score | None = pydantic.Field(alias="topScore")


SCORE = Score(datetime(2020, 1, 1, tzinfo=UTC), b"raw")


@pytest.mark.parametrize(
    ("value", "returns"),
    [(SCORE, Score), ([Model(topScore=SCORE)], list[Model]), ((1, None), tuple[int, None])],
)
def test_returns_gives_the_reply_its_type(open_app, value, returns):
    @thresher.handler
    def work(job: Job):
        return value

    assert answers(open_app("memory://", work), Job(1), returns=returns) == [value]


def test_a_reply_that_does_not_fit_returns_says_so(open_app):
    [error] = answers(open_app("memory://", double), Job(1), returns=Score)
    assert error.handled
    assert "returns=Score" in str(error)
    assert "got `int`" in str(error)


def test_handler_picks_among_several_and_all_get_the_message(make_app):
    seen = []

    @thresher.handler
    def audit(job: Job):
        seen.append(job.n)
        return "audited"

    app = make_app(audit, double)
    assert answers(app, Job(1), handler=double) == [2]
    assert answers(app, Job(2), handler="audit") == ["audited"]
    assert seen == [1, 2]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({}, "Several handlers take a Job.*double, twin"),
        ({"handler": "other"}, "'other' does not take a Job"),
        ({"handler": double, "timeout": None}, "timeout must be seconds"),
        ({"handler": double, "timeout": 0}, "above 0"),
        ({"handler": double, "returns": 5}, "returns takes a type"),
        ({"handler": double, "returns": [int]}, "returns takes a type"),
        ({"handler": double, "returns": "int"}, "returns takes a type"),
    ],
)
def test_a_wrong_argument_stores_nothing(open_app, options, fix):
    app = open_app("memory://", double, thresher.handler(name="twin")(double.function))
    with pytest.raises(thresher.ConfigError, match=fix):
        app.request(Job(1), **{"timeout": 0.01, **options})
    assert pending(app) == 0


def time_out(app, message, **options):
    with pytest.raises(TimeoutError):
        app.request(message, timeout=0.01, **options)
    eventually(lambda: pending(app))


def test_a_repeated_id_gets_the_first_ones_reply_for_a_while(make_app, clock):
    app = make_app(double)
    time_out(app, Job(1), id="a")
    app.publish(Job(2), id="a")
    assert app.drain().handled == 1
    clock.advance(3000)
    assert [app.request(Job(3), id="a"), app.request(Job(3), id="a")] == [2, 2]

    def has_gone():
        clock.advance(1)  # until it has been marked as read, and then a minute
        try:
            app.request(Job(3), id="a")
        except RequestFailed as error:
            return error

    clock.advance(55)
    error = eventually(has_gone)
    assert error.handled
    assert "handled already" in str(error)
    assert pending(app) == 0


def test_waiters_in_two_apps_share_one_call(open_app, shared_url):
    apps = [open_app(shared_url, double) for _ in range(2)]

    async def ask():
        asked = asyncio.gather(*(app.request_async(Job(4), id="a") for app in apps * 2))
        await asyncio.to_thread(eventually, lambda: pending(apps[0]))
        return (await apps[0].drain_async()).handled, await asked

    assert asyncio.run(ask()) == (1, [8] * 4)


def test_an_id_that_died_is_a_new_request(make_app):
    app = make_app(double)
    time_out(app, Job(1, bad=True), id="a")
    assert app.drain().dead == 1
    assert answers(app, Job(2), id="a") == [4]


def test_an_id_that_was_only_published_has_no_reply(make_app):
    app = make_app(double)
    app.publish(Job(1), id="a")
    app.drain()
    with pytest.raises(RequestFailed, match="handled already"):
        app.request(Job(1), id="a")


def test_a_reply_is_deleted_when_read_or_expired(open_app, shared_url, clock):
    @thresher.handler
    def work(job: Job, batch: thresher.BatchContext):
        assert dict(batch.members[0].headers) == {}

    app = open_app(shared_url, work, clock=clock)
    assert answers(app, Job(1)) == [None]
    eventually(lambda: not kept(shared_url))
    time_out(app, Job(2))
    app.drain()
    app.runtime.store.purge([])
    assert kept(shared_url) == 1
    clock.advance(61)
    app.runtime.store.purge([])
    assert kept(shared_url) == 0


def test_a_replayed_request_is_a_plain_message(open_app, shared_url):
    refusals = ["not yet"]

    @thresher.handler
    def work(job: Job, outcome: thresher.Outcome):
        if refusals:
            outcome.dead_letter(job, refusals.pop())

    app = open_app(shared_url, work)
    [error] = answers(app, Job(1))
    eventually(lambda: not kept(shared_url))
    app.dead_letters.replay(ids=[error.id])
    assert (app.drain().handled, kept(shared_url)) == (1, 0)


def test_other_messages_cause_no_statement_about_replies(make_app, monkeypatch):
    app, sent = make_app(double), []
    app.publish(Job(1))
    app.publish(Job(2), id="a")
    app.publish(Job(3, bad=True), id="b")
    app.publish(Job(4), id="c", expires_in=0)

    def spy(tx, real, name, *arguments, **parameters):
        sent.append(name)
        return real(tx, name, *arguments, **parameters)

    for cls in (SQLiteTransaction, PostgresTransaction):
        for method in ("send", "send_many"):
            monkeypatch.setattr(cls, method, partialmethod(spy, getattr(cls, method)))
    Stepper(app).run(1)
    assert {"settle_ids", "forget_ids"} <= set(sent)
    assert not [name for name in sent if "repl" in name]


def test_hundreds_of_callers_each_get_their_own_replies(open_app, url):
    @thresher.batch(size=600, max_wait=0)
    def work(jobs: list[Job], outcome: thresher.Outcome):
        for job in jobs:
            outcome.reply(job, job.n + 1)

    async def twice(n):
        return await app.request_async(Job(await app.request_async(Job(n))))

    async def together():
        async with app.running():
            return await asyncio.gather(*map(twice, range(600)))

    app = open_app(url, work)
    assert asyncio.run(together()) == list(range(2, 602))


def test_a_handler_may_ask_another(open_app, url):
    @thresher.handler
    def outer(score: Score):
        return app.request(Job(len(score.raw))) + 1

    app = open_app(url, outer, double)
    with working(app):
        assert app.request(SCORE) == 7


def test_a_handler_that_holds_sqlites_lock_may_not_ask(open_app, sqlite_url):
    @thresher.handler(rules=[thresher.On(thresher.ConfigError).dead_letter()])
    def outer(score: Score, db: sqlite3.Connection):
        return app.request(Job(1))

    app = open_app(sqlite_url, outer, double)
    [error] = answers(app, SCORE)
    assert "holds SQLite's write lock" in error.error
