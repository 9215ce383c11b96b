import asyncio
import sqlite3
import threading
import traceback
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest

import thresher
from thresher import BatchContext, ConfigError, Drained, On, Outcome, Poison, RetryLater


@dataclass
class Order:
    n: int


@dataclass
class Receipt:
    n: int


def orders(count):
    return [Order(n) for n in range(count)]


def times(test, start, handler=None):
    calls = test.calls_of(handler) if handler else test.calls
    return [round((call.at - start).total_seconds(), 2) for call in calls]


@thresher.batch(size=3, max_wait=10)
def accept(items: list[Order]):
    pass


@thresher.batch
def picky(items: list[Order]):
    if Order(2) in items:
        raise ValueError("not two")


@thresher.handler
def file(receipt: Receipt):
    pass


def test_calls_are_recorded(harness):
    test = harness(accept)
    ids = test.publish(*orders(4), tenant="acme", headers={"by": "me"})
    assert test.calls == []
    assert test.drain() == Drained(handled=4)
    assert [call.items for call in test.calls] == [orders(3), [Order(3)]]
    last = test.calls[-1]
    assert (last.handler, last.tenant, last.error) == ("accept", "acme", None)
    assert [(m.id, m.headers) for m in last.members] == [(ids[3], {"by": "me"})]


def test_max_wait_ends_at_its_second(harness):
    test = harness(accept)
    start = test.now
    test.publish(Order(1))
    assert test.advance(9.99) == Drained(left=1)
    assert test.advance(0.01) == Drained(handled=1)
    assert times(test, start) == [10]


def test_a_full_batch_needs_no_time(harness):
    test = harness(accept)
    test.publish(*orders(4))
    assert test.advance(0) == Drained(handled=3, left=1)


def test_delays_and_expiry(harness):
    test = harness(accept)
    start = test.now
    test.publish(Order(1), delay=timedelta(days=2))
    test.publish(Order(2), expires_in=5)
    assert test.advance(timedelta(days=30)) == Drained(handled=1, discarded=1)
    assert times(test, start) == [2 * 86_400 + 10]
    assert test.now - start == timedelta(days=30)


def test_coalescing_storm_waits_out_a_long_max_wait(harness):
    @thresher.batch(size=3, max_wait=3600, coalesce_by=lambda m: 0)
    def latest(items: list[Order]):
        pass

    test = harness(latest)
    test.publish(*orders(10))
    assert test.advance(3599).handled == 0
    assert test.advance(1).handled == 10
    assert [(call.items, len(call.members)) for call in test.calls] == [([Order(9)], 10)]


def test_pauses_are_honoured(harness):
    @thresher.handler
    def limited(order: Order):
        if len(test.calls) < 3:
            raise RetryLater(60)

    test = harness(limited)
    start = test.now
    test.publish(Order(1))
    assert test.advance(3600).handled == 1
    assert times(test, start) == [0, 60, 120, 180]


def test_advance_waits_out_retry_for(harness):
    test = harness(picky)
    test.publish(Order(2))
    with test.expect(ValueError):
        assert test.drain() == Drained(left=1)
        assert test.app.status()["picky"].suspects == 1
        test.publish(Order(3))
        assert test.advance(3590) == Drained(handled=1, left=1)
        assert test.advance(20) == Drained(dead=1)
    assert [(d.message, d.error) for d in test.dead_letters] == [(Order(2), "not two")]


@pytest.mark.parametrize("advance_first", [0, 60])
def test_drain_does_not_wait_out_retry_for(harness, advance_first):
    test = harness(picky)
    test.publish(*orders(4))
    start = test.now
    with test.expect(ValueError):
        test.advance(advance_first)
        assert test.drain().dead == 1
    assert (test.now - start).total_seconds() < advance_first + 1


def test_a_groups_leaves_are_answers_or_expected_errors(harness):
    @thresher.batch
    def grouped(items: list[Order]):
        if len(items) > 1:
            raise ExceptionGroup("", [Poison(items[0]), *[KeyError()] * items[0].n])

    test = harness(grouped)
    test.publish(*orders(2))
    assert test.drain() == Drained(handled=1, dead=1)
    test.publish(Order(1), Order(2))
    with pytest.raises(ExceptionGroup):
        test.drain()
    test.publish(Order(3))
    test.drain()
    test.publish(Order(1), Order(2))
    with test.expect(KeyError):
        assert test.drain() == Drained(handled=1, dead=1)


@pytest.mark.parametrize("way", ["fails", "pauses", "retries"])
@pytest.mark.parametrize("count", [1, 20])
def test_three_days_take_few_calls(harness, way, count):
    @thresher.batch(max_wait=0)
    def stuck(items: list[Order], outcome: Outcome):
        if way != "retries":
            raise OSError("down") if way == "fails" else RetryLater(10)
        for item in items:
            outcome.retry(item)

    test = harness(stuck)
    test.publish(*orders(count))
    with test.expect(OSError) if way == "fails" else nullcontext():
        assert test.advance(timedelta(days=3, minutes=-1)) == Drained(left=count)
        assert test.advance(timedelta(hours=1)) == Drained(dead=count)
    assert all("give_up_after" in letter.reason for letter in test.dead_letters)
    assert len(test.calls) < 1000


def test_skipping_repeats_delays_no_other_handler_and_exact_skips_none(harness):
    @thresher.handler
    def limited(order: Order):
        raise RetryLater(10)

    test = harness(limited, file)
    start = test.now
    test.publish(Order(1))
    test.publish(Receipt(1), delay=50_000)
    test.advance(2005, exact=True)
    assert len(test.calls) == 201
    test.advance(100_000)
    assert times(test, start, file) == [50_000]


def test_work_resumes_after_a_long_outage(harness):
    test = harness(accept)
    test.stub(accept, lambda items: 1 / 0)
    test.publish(*orders(60))
    with test.expect(ZeroDivisionError):
        test.advance(timedelta(days=1))
    assert test.app.status()["accept"].state == "down"
    test.stub(accept)
    assert test.advance(20) == Drained(handled=60)


def test_drain_agrees_with_a_real_worker(open_app, clock, request):
    @thresher.batch(size=4, probe=thresher.Probe.bisect(retry_for=0))
    def mixed(items: list[Order], outcome: Outcome, batch: BatchContext):
        seen.append([item.n for item in items])
        if Order(2) in items:
            raise ValueError
        if Order(9) in items and batch.attempt < 3:
            outcome.retry(items[items.index(Order(9))])

    results = []
    for make in (
        lambda: open_app("memory://", mixed, clock=clock),
        lambda: request.getfixturevalue("harness")(mixed),
    ):
        seen, runner = [], make()
        getattr(runner, "app", runner).publish_many(orders(10))
        with runner.expect(ValueError) if results else nullcontext():
            results.append((runner.drain(), seen.count([9])))
    assert results == [(Drained(handled=9, dead=1), 2)] * 2


def test_follow_ups_are_listed_once_and_only_if_their_call_passed(harness):
    @thresher.batch
    def bill(items: list[Order], outcome: Outcome):
        for item in items:
            outcome.publish(Receipt(item.n))
            if item.n == 1:
                raise Poison(item)

    test = harness(bill, file, thresher.handler(name="copy")(file.function))
    test.publish(*orders(3))
    assert test.drain() == Drained(handled=6, dead=1)
    assert test.follow_ups == [Receipt(0), Receipt(2)]
    assert test.published == [*orders(3), *test.follow_ups]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_is_raised_with_the_handlers_traceback(harness, is_async):
    async def picky_async(items: list[Order]):
        picky(items)

    test = harness(thresher.batch(picky_async) if is_async else picky)
    test.publish(Order(2))
    with pytest.raises(ValueError, match="not two") as caught:
        test.drain()
    frames = traceback.extract_tb(caught.tb)
    assert frames[-1].line == 'raise ValueError("not two")'
    assert not [frame for frame in frames if "/worker/" in frame.filename]
    assert "expect(ValueError)" in caught.value.__notes__[0]
    assert len(test.calls) == 1


def test_an_expectation_covers_only_its_errors_and_its_block(harness):
    test = harness(picky, rules=[On(ValueError).discard()])
    test.publish(Order(2))
    with pytest.raises(ValueError, match="not two"), test.expect(KeyError):
        test.drain()
    with pytest.raises(AssertionError, match="No handler raised KeyError"), test.expect(KeyError):
        test.drain()
    test.publish(Order(2))
    with test.expect(ValueError):
        assert test.drain().discarded == 1
    test.publish(Order(2))
    with pytest.raises(ValueError, match="not two"):
        test.app.drain()


def test_a_lifespan_cannot_hide_an_error(harness):
    @asynccontextmanager
    async def lifespan(app):
        with suppress(Exception):
            yield

    test = harness(picky, lifespan=lifespan)
    test.publish(Order(2))
    with pytest.raises(ValueError, match="not two"):
        asyncio.run(test.drain_async())


def test_a_failing_lifespan_or_hook_fails_the_test(harness):
    @asynccontextmanager
    async def lifespan(app):
        raise KeyError("no pool")
        yield

    with pytest.raises(KeyError, match="no pool"):
        harness(picky, lifespan=lifespan).drain()
    test = harness(picky, on_dead_letter=lambda letter: letter.nothing)
    test.publish(Order(2))
    with pytest.raises(AttributeError), test.expect(ValueError):
        test.drain(give_up=True)


def test_where_handlers_run(harness):
    seen = {}

    @asynccontextmanager
    async def lifespan(app):
        yield asyncio.get_running_loop()

    @thresher.handler
    async def coroutine(order: Order, batch: BatchContext):
        assert batch.state is asyncio.get_running_loop()
        seen["loop"] = batch.state

    @thresher.handler
    def plain(order: Order):
        seen["thread"] = threading.current_thread()

    test = harness(coroutine, plain, lifespan=lifespan)
    test.publish(Order(1))
    assert test.drain().handled == 2
    assert seen["thread"] is threading.current_thread()

    async def main():
        await test.app.publish_async(Order(2), delay=5)
        assert (await test.advance_async(5)).handled == 2
        assert seen["loop"] is asyncio.get_running_loop()

    asyncio.run(main())


def test_a_sqlite_handler_commits_with_its_batch(harness):
    @thresher.batch
    def save(items: list[Order], db: sqlite3.Connection):
        db.executemany("INSERT INTO saved VALUES (?)", [(item.n,) for item in items])
        picky(items)

    test = harness(save)
    test.connection.execute("CREATE TABLE saved (n)")
    test.publish(*orders(4))
    with test.expect(ValueError):
        test.drain()
    assert sorted(test.connection.execute("SELECT n FROM saved")) == [(0,), (1,), (3,)]


def test_a_psycopg_handler_says_what_it_needs(harness):
    @thresher.batch
    def save(items: list[Order], db: psycopg.Connection):
        db.extend(items)

    test = harness(save, file, store="postgresql://127.0.0.1/unused")
    test.publish(Receipt(1))
    assert test.drain().handled == 1
    test.publish(Order(1))
    with pytest.raises(ConfigError, match=r"psycopg\.Connection.*stub"):
        test.drain()
    written = []
    test.stub(save, lambda items: save(items, written))
    assert test.drain().handled == 1
    assert written == [Order(1)]


def test_bad_arguments_are_named(harness):
    test = harness(accept)
    with pytest.raises(ConfigError, match="0 or more"):
        test.advance(-1)
    with pytest.raises(ConfigError, match="only accept"):
        test.calls_of("acept")
    with pytest.raises(ConfigError, match="exception classes"), test.expect("ValueError"):
        pass
