"""`app.history`."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from uuid import UUID

import pytest

import thresher
from tests.support import own
from tests.support.messages import AT_ONCE, Job, Spy, by_key, jobs, poisoning
from tests.support.stepper import Stepper
from thresher.core.keys import TypedKey, decode_key, encode_key, show_key
from thresher.core.times import to_datetime
from thresher.stores.queue import history


def fates(app, **filters):
    return {ended.id: ended.fate for ended in app.history.find(**filters)}


def by_number(job):
    return str(job.n)


def test_a_record_says_how_a_message_ended(make_app, clock):
    failures = [ValueError()]

    def act(items):
        clock.advance(2)
        if failures:
            raise failures.pop()

    app = make_app(Spy(act, order_by=by_key).handler)
    sent_at = to_datetime(clock.now())
    app.publish(Job(0, "k"), id="one", tenant="acme")
    assert app.history.count() == 0
    app.drain()
    [ended] = app.history.find()
    assert sent_at + timedelta(seconds=4) <= ended.ended_at <= to_datetime(clock.now())
    assert ended == thresher.Ended(
        "one", "work", "acme", "k", "handled", sent_at, ended.ended_at, 2, 2
    )


def test_every_fate(make_app, clock):
    def act(items):
        if Job(3, "c") in items:
            raise KeyError
        if Job(4, "d") in items:
            raise ValueError

    options = {"coalesce_by": by_key, "version_by": lambda job: job.n, "size": 1, "probe": AT_ONCE}
    app = make_app(Spy(act, rules=[thresher.On(KeyError).discard()], **options).handler)
    app.publish(Job(2, "b"), id="expired", expires_in=1)
    clock.advance(2)
    for id, job in [("rule", Job(3, "c")), ("dead", Job(4, "d")), ("handled", Job(9, "a"))]:
        app.publish(job, id=id)
    app.drain(give_up=True)
    for id, job in [("outdated", Job(1, "a")), ("removed", Job(5, "e")), ("ended", Job(6, "f"))]:
        app.publish(job, id=id)
    app.messages.discard(ids=["removed"])
    app.messages.dead_letter(key="f")
    app.drain()
    assert fates(app) == {
        **{fate: fate for fate in ("expired", "dead", "handled", "outdated")},
        **{"rule": "discarded", "removed": "discarded", "ended": "dead"},
    }
    assert {e.id for e in app.history.find() if e.seconds is None and not e.attempts} == {
        "expired", "outdated", "removed", "ended",
    }  # fmt: skip
    assert app.dead_letters.replay(key="f") == 1
    app.drain()
    assert [ended.fate for ended in app.history.find(ids=["ended"])] == ["dead", "handled"]


def test_filters_and_discarding(make_app, clock):
    other = Spy(name="other")
    app = make_app(Spy(order_by=by_key).handler, other.handler)
    app.publish_many(jobs(20, keys=4), id=by_number, tenant="a", bundle=thresher.Bundle("b"))
    app.drain()
    clock.advance(10)
    middle = to_datetime(clock.now())
    app.publish_many(jobs(10, keys=4, start=20), id=by_number)
    app.drain()
    expected = [
        ({}, 60), ({"handler": other.handler}, 30), ({"tenant": "a"}, 40), ({"key": "k1"}, 8),
        ({"ids": ["1"]}, 2), ({"ids": "1"}, 2), ({"ids": ["1", "25", "x"]}, 4), ({"ids": []}, 0),
        ({"ids": list(map(str, range(15)))}, 30), ({"bundle": "b"}, 40), ({"bundle": "c"}, 0),
        ({"fate": "dead"}, 0), ({"since": middle}, 20), ({"until": middle}, 40),
        ({"key": "k1", "bundle": "b", "ids": ["1", "2", "21"]}, 1),
    ]  # fmt: skip
    for filters, count in expected:
        assert app.history.count(**filters) == len(list(app.history.find(**filters))) == count
    before = list(app.history.find())
    assert app.history.discard(key="k1") == 8
    assert list(app.history.find()) == [ended for ended in before if ended.key != "k1"]
    assert (app.history.discard(tenant="a"), app.history.count()) == (35, 17)
    with pytest.raises(thresher.ConfigError, match="The fates are handled, outdated"):
        app.history.count(fate="done")


@pytest.mark.parametrize("id", ['quote"d', "back\\slash", "line\nbreak", "日本語", "%_", "\x7f"])
def test_any_id_is_found(make_app, id):
    app = make_app(Spy().handler)
    app.publish_many(jobs(3), id=lambda job: id + "x" * job.n)
    app.drain()
    assert list(fates(app, ids=[id])) == list(fates(app, ids=[id, "other"])) == [id]


def test_it_is_kept_for_its_time_and_no_more_than_the_newest(make_app, clock, monkeypatch):
    monkeypatch.setattr(history, "MOST_KEPT", 25)
    app = make_app(Spy(size=10).handler, Spy(name="other").handler, history=100)
    app.publish_many(jobs(20), id=by_number)
    app.drain()
    for start in (20, 30):
        clock.advance(30)
        app.publish_many(jobs(10, start=start), id=by_number)
        app.drain(only="work")
    app.runtime.store.purge([])
    assert list(fates(app, handler="work")) == list(map(str, range(20, 40)))
    assert app.history.count(handler="other") == 20
    clock.advance(75)
    assert list(fates(app)) == list(map(str, range(30, 40)))
    app.runtime.store.purge([])
    with app.runtime.database.read() as tx:
        assert tx.run("history_to_trim", most=0) == [("work", 10)]


def test_none_is_kept_if_none_is_wanted(make_app):
    app = make_app(Spy().handler, history=0)
    app.publish(Job(0))
    assert (app.drain().handled, app.history.count()) == (1, 0)


def test_an_app_that_redacts_stores_no_key(make_app):
    app = make_app(Spy(order_by=by_key).handler, on_dead_letter=lambda letter: None)
    app.publish(Job(0, "secret"))
    app.drain()
    assert [found.key for found in history.find(app.runtime.database, {})] == [None]


@pytest.mark.parametrize("by_operator", [False, True])
def test_a_dead_message_has_the_id_and_tenant_of_its_redacted_letter(make_app, by_operator):
    def redact(letter):
        return replace(
            letter, id=f"x{letter.message.n}", tenant=[None, "anon"][letter.message.n % 2]
        )

    app = make_app(Spy(poisoning(0, 1, 2)[0]).handler, on_dead_letter=redact)
    app.publish_many(jobs(3), id=lambda job: f"secret {job.n}", tenant="secret")
    if by_operator:
        app.messages.dead_letter(handler="work")
    app.drain()
    found = sorted((ended.id, ended.tenant) for ended in app.history.find())
    assert found == [("x0", None), ("x1", "anon"), ("x2", None)]


def test_a_list_of_bundles_is_stored_once_for_all_that_end_together(open_app, sqlite_url):
    @thresher.batch(size=100, max_wait=0)
    def work(items: list[Job], outcome: thresher.Outcome):
        outcome.publish_many([Job(job.n, "follows") for job in items if not job.key])

    app = open_app(sqlite_url, work)
    for n in range(50):
        app.publish_many([Job(n)], bundle=thresher.Bundle(f"b{n}"))
    worker = Stepper(app)
    worker.finish(worker.claim())
    app.publish(Job(50, "apart"), id="apart")
    app.drain()
    [(stored,)] = own.run(sqlite_url, "SELECT sum(length(bundles)) FROM thresher_endings")
    assert stored < 5000  # each of 50 refs is there twice
    assert app.history.count(bundle="b7") == 51
    assert app.history.discard(ids=[next(app.history.find(bundle="b0")).id, "apart"]) == 2
    assert (app.history.count(bundle="b0"), app.history.count(bundle="b7")) == (50, 51)


def test_a_call_whose_lease_was_taken_over_is_not_recorded(make_app, clock):
    app = make_app(Spy(max_wait=0).handler)
    app.publish(Job(0))
    slow = Stepper(app)
    call = slow.claim()
    clock.advance(100)
    assert app.drain().handled == 1
    assert slow.finish(call) is None
    assert app.history.count() == 1


KEYS = [7, -7, "7", "", "a:b", ("a", 1, None), UUID(int=5), b"\x00", date(2027, 1, 2)]


@pytest.mark.parametrize("key", [*KEYS, datetime(2027, 1, 2, tzinfo=UTC)], ids=repr)
def test_a_key_comes_back_and_can_be_typed_as_it_is_shown(key):
    assert decode_key(text := encode_key(key)) == key
    assert text in TypedKey(show_key(text)).spellings()


def test_a_long_key_is_found_by_its_value(make_app):
    @dataclass
    class Page:
        url: str

    @thresher.batch(order_by=lambda page: page.url)
    def crawl(pages: list[Page]): ...

    app = make_app(crawl)
    app.publish(Page(url := "https://example.com/" + "x" * 200))
    assert app.messages.count(key=url) == 1
    app.drain()
    assert app.history.count(key=url) == 1
