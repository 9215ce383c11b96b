"""An item stands for its key's whole backlog, and with `version_by`, for the highest version."""

import gzip
import json
import sqlite3
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.stepper import Stepper
from thresher.core.versions import encode_version, rank
from thresher.stores.admin.move import move
from thresher.stores.queue import gather

FLIGHTS = Path(__file__).parents[2] / "examples" / "flights" / "flights-2013-01.jsonl.gz"
DAY = 86_400


def versioned(act=lambda items: None, **options):
    """A job's number is its version."""
    return Spy(act, coalesce_by=by_key, version_by=lambda job: job.n, **options)


def remembered(app):
    with app.runtime.database.read() as tx:
        return tx.run("versions_in_both", old="work", new="work")


def test_a_backlog_over_more_keys_than_size_gives_one_item_for_each(open_app, shared_url):
    spy = Spy(size=500, coalesce_by=by_key)
    app = open_app(shared_url, spy.handler)
    app.publish_many(jobs(100_000, keys=5_000))
    assert app.drain() == thresher.Drained(handled=100_000)
    assert list(map(len, spy.calls)) == [500] * 10
    assert spy.handled == list(range(95_000, 100_000))


def test_januarys_flights_give_one_item_for_each_plane(open_app, shared_url):
    with gzip.open(FLIGHTS) as lines:
        flights = [Job(n, json.loads(line)["tailnum"]) for n, line in enumerate(lines)]
    spy = Spy(size=100, coalesce_by=by_key)
    app = open_app(shared_url, spy.handler)
    app.publish_many(flights)
    assert app.drain() == thresher.Drained(handled=len(flights))
    last = {flight.key: flight.n for flight in flights if flight.key}
    assert len(last) == 3_148
    assert sorted(spy.handled) == sorted([*last.values(), *(f.n for f in flights if not f.key)])
    assert {len(call) for call in spy.calls[:-1]} == {100}


def test_keys_that_come_in_runs_still_fill_their_batches(make_app):
    spy = Spy(size=10, coalesce_by=by_key)
    app = make_app(spy.handler)
    app.publish_many(Job(n, f"k{n // 100}") for n in range(3_000))
    app.drain()
    assert spy.calls == [list(range(first + 99, first + 1_000, 100)) for first in (0, 1_000, 2_000)]


def test_at_the_cap_on_members_a_key_waits_whole_for_the_next_call(make_app, monkeypatch):
    monkeypatch.setattr(gather, "MAX_MEMBERS", 30)
    spy = Spy(coalesce_by=by_key)
    app = make_app(spy.handler)
    app.publish_many(jobs(60, keys=5))
    app.drain()
    assert spy.calls == [[55, 56], [57, 58], [59]]


def test_members_are_in_the_order_of_publishing_and_a_delayed_one_stays_out(make_app):
    spy = versioned()
    app = make_app(spy.handler)
    app.publish_many([Job(5, "a"), Job(1, "b"), Job(2, "a"), Job(3, None)])
    app.publish(Job(9, "a"), delay=60)
    assert app.drain() == thresher.Drained(handled=4, left=1)
    assert spy.calls == [[5, 1, 3]]
    assert [member.message.n for member in spy.contexts[0].members] == [5, 1, 2, 3]


def test_7_then_6_in_one_batch_ends_on_7(make_app):
    spy = versioned()
    app = make_app(spy.handler)
    app.publish_many([Job(7, "a"), Job(6, "a")])
    assert app.drain() == thresher.Drained(handled=2)
    assert spy.calls == [[7]]


def test_7_then_6_in_two_batches_ends_on_7(make_app):
    spy = versioned()
    app = make_app(spy.handler)
    for version in (7, 6):
        app.publish(Job(version, "a"), id=str(version))
        assert app.drain() == thresher.Drained(handled=1)
    assert spy.calls == [[7]]
    app.publish(Job(6, "a"), id="6")
    assert app.status()["work"].pending == 0, "its id counts as handled"


@pytest.mark.parametrize("how", ["a failed batch", "a suspect", "an outcome"])
def test_6_while_7_is_in_a_retry_ends_on_7(make_app, clock, how):
    words, failing = [], [True]

    @thresher.batch(coalesce_by=by_key, version_by=lambda job: job.n, max_wait=0)
    def work(items: list[Job], outcome: thresher.Outcome):
        words.append(items[0].n)
        if failing and how == "an outcome":
            outcome.retry(items[0], delay=5)
        elif failing:
            raise ValueError

    app = make_app(work)
    app.publish(Job(7, "a"))
    worker = Stepper(app)
    worker.run(2 if how == "a suspect" else 0.01)
    assert app.status()["work"].suspects == (how == "a suspect")
    app.publish(Job(6, "a"))
    failing.clear()
    worker.run(60)
    assert set(words) == {7}
    assert app.status()["work"].pending == 0


@pytest.mark.parametrize("force", [False, True])
def test_6_replayed_from_the_dead_letters_ends_on_7(make_app, force):
    def refuse_6_once(items):
        if len(spy.calls) == 1:
            raise thresher.Poison(items[0])

    spy = versioned(refuse_6_once)
    app = make_app(spy.handler)
    for version in (6, 7):
        app.publish(Job(version, "a"))
        app.drain()
    assert app.dead_letters.replay(force=force) == force
    assert app.drain() == thresher.Drained(handled=force)
    assert spy.calls == [[6], [7]]


def test_a_dead_7_can_be_replayed_after_6_was_handled(make_app):
    def refuse_7_once(items):
        if len(spy.calls) == 1:
            raise thresher.Poison(items[0])

    spy = versioned(refuse_7_once)
    app = make_app(spy.handler)
    for version in (7, 6):
        app.publish(Job(version, "a"))
        app.drain()
    assert app.dead_letters.replay() == 1
    app.drain()
    assert spy.handled == [6, 7]


def test_of_equal_versions_the_later_wins_and_runs_again(make_app):
    spy = Spy(coalesce_by=by_key, version_by=lambda job: 1)
    app = make_app(spy.handler)
    app.publish_many(jobs(2, keys=1))
    app.drain()
    app.publish(Job(2, "k0"))
    app.drain()
    assert spy.calls == [[1], [2]]


def test_each_tenant_has_its_own_versions(make_app):
    spy = versioned()
    app = make_app(spy.handler)
    for version, tenant in ((7, "x"), (6, "y")):
        app.publish(Job(version, "a"), tenant=tenant)
        app.drain()
    assert spy.calls == [[7], [6]]


def test_a_version_is_forgotten_after_a_day(make_app, clock):
    spy = versioned()
    app = make_app(spy.handler)
    app.publish_many(jobs(6_000, keys=6_000, start=10))
    app.drain()
    clock.advance(DAY - 10)
    app.publish(Job(1, "k0"))
    app.drain()
    assert len(remembered(app)) == len(spy.handled) == 6_000
    clock.advance(20)
    app.publish(Job(2, "k0"))
    app.drain()
    app.runtime.store.purge(["work"])
    assert spy.handled[6_000:] == [2]
    assert len(remembered(app)) == 1


def test_versions_move_with_their_queue(open_app, shared_url):
    old, new = versioned(name="old"), versioned(name="new")
    for spy, first, second in ((old, 7, 1), (new, 1, 7)):
        app = open_app(shared_url, spy.handler)
        app.publish_many([Job(first, "a"), Job(second, "b")])
        app.drain()
    move(app.runtime.store, "old", new.handler, False)
    app.publish_many([Job(6, "a"), Job(6, "b")])
    assert app.drain().handled == 2
    assert new.calls == [[1, 7]]


def test_a_version_commits_with_its_handlers_transaction(open_app, sqlite_url):

    seen = []

    @thresher.batch(coalesce_by=by_key, version_by=lambda job: job.n)
    def work(items: list[Job], db: sqlite3.Connection):
        seen.extend(job.n for job in items)

    app = open_app(sqlite_url, work)
    for version in (7, 6):
        app.publish(Job(version, "a"))
        app.drain()
    assert seen == [7]


def test_versions_compare_exactly():
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    for rising in (
        [-1, 0, 0.1, Decimal("0.25"), True, 2**63, 2**63 + 1],
        [date(2026, 1, 1), noon, noon + timedelta(microseconds=1), datetime(2026, 1, 1, 13)],
        [noon, datetime(2026, 1, 1, 8, tzinfo=timezone(timedelta(hours=-5)))],
        [(1,), (1, 2), (1, 2, 0.5), (1, 10), (2, 0)],
        [(noon, (9, 9)), (noon, (10, 0)), (date(2026, 1, 2), (0, 0))],
    ):
        ranks = [rank(encode_version(version)) for version in rising]
        assert ranks == sorted(set(ranks))
        assert len({one.kind for one in ranks}) == 1


@pytest.mark.parametrize(
    "version",
    ["7", None, float("nan"), Decimal("inf"), 10**200, (), (1, None), [1]],
    ids=lambda v: type(v).__name__,
)
def test_a_version_that_is_no_number_or_time_is_refused(make_app, version):
    @dataclass
    class Edit:
        n: int

    @thresher.batch(coalesce_by=lambda edit: 1, version_by=lambda edit: version)
    def work(items: list[Edit]):
        pass

    app = make_app(work)
    with pytest.raises(thresher.MessageError, match="version_by returned"):
        app.publish(Edit(1))
    assert app.status()["work"].pending == 0


def test_a_worker_logs_the_first_version_that_it_skips(make_app, caplog):
    caplog.set_level("INFO", "thresher")
    app = make_app(versioned(max_wait=0).handler)
    worker = Stepper(app)
    for version in (7, 6, 5):
        app.publish(Job(version, "a"))
        worker.run(1)
    assert caplog.text.count("skipped 1 message with a lower version") == 1
