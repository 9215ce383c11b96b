"""`BatchContext`, `Outcome`, middleware and lifespan."""

import asyncio
import contextvars
import dataclasses
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, dead, jobs
from tests.support.stepper import Stepper
from thresher import BatchContext, Outcome, Probe


@dataclass
class Receipt:
    n: int


def test_a_retry_keeps_its_id_and_a_probes_parts_have_their_own(make_app):
    spy = Spy(probe=Probe.individually(attempts=2))
    app = make_app(spy.handler)
    app.publish_many(jobs(2, bad=[1]))
    app.drain()
    first, second, *parts = spy.contexts
    assert (first.id, first.attempt, second.attempt) == (second.id, 1, 2)
    assert len({first.id, *(part.id for part in parts)}) == 3
    assert {context.root_id for context in spy.contexts} == {first.id}
    assert [context.members[0].attempts for context in spy.contexts] == [1, 2, 3, 3]


def test_the_context_is_read_only(make_app):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish(Job(0), headers={"a": "b"})
    app.drain()
    [context] = spy.contexts
    with pytest.raises(dataclasses.FrozenInstanceError):
        context.tenant = "other"
    with pytest.raises(TypeError):
        context.members[0].headers["a"] = "c"


def test_an_outcome_sets_fates_and_follow_ups_inherit_the_tenant(make_app):
    calls, receipts = [], []

    @thresher.batch
    def work(items: list[Job], outcome: Outcome):
        calls.append([job.n for job in items])
        if len(calls) == 1:
            outcome.dead_letter(items[0], "no such account")
            outcome.retry(items[1])
            outcome.retry(items[2])
            outcome.publish(Receipt(3), headers={"why": "done"})

    @thresher.handler
    def send(receipt: Receipt, batch: BatchContext):
        receipts.append((receipt, batch.tenant, dict(batch.members[0].headers)))

    app = make_app(work, send)
    app.publish_many(jobs(4), tenant="a")
    assert app.drain() == thresher.Drained(handled=4, dead=1)
    assert calls == [[0, 1, 2, 3], [1, 2]]
    assert receipts == [(Receipt(3), "a", {"why": "done"})]
    assert [(d.message.n, d.error) for d in app.dead_letters.find()] == [(0, "no such account")]


def test_atomic_an_outcome_is_void_if_the_handler_raises(make_app):
    outcomes = []

    @thresher.batch
    def work(items: list[Job], outcome: Outcome):
        outcomes.append(outcome)
        if len(outcomes) == 1:
            outcome.dead_letter(items[0], "no")
            outcome.publish(Job(9))
            raise OSError

    app = make_app(work)
    app.publish(Job(0))
    assert app.drain() == thresher.Drained(handled=1)
    with pytest.raises(thresher.ThresherError, match="has ended"):
        outcomes[0].publish(Job(9))


def test_under_order_by_a_retry_takes_the_keys_later_items_with_it(make_app, clock):
    calls = []

    @thresher.batch(order_by=by_key)
    def work(items: list[Job], outcome: Outcome):
        calls.append([job.n for job in items])
        if len(calls) == 1:
            outcome.retry(items[2], delay=30)

    app = make_app(work)
    app.publish_many(jobs(6, keys=2))
    assert app.drain() == thresher.Drained(handled=4, left=2)
    app.publish_many(jobs(2, keys=2, start=6))
    app.drain()
    clock.advance(30)
    app.drain()
    assert calls[1] == [7]
    assert [n for call in calls[2:] for n in call] == [2, 4, 6]


@pytest.mark.parametrize("delays", [(10, 20), (20, 10)])
def test_retries_of_one_key_with_different_delays_all_run_in_order(make_app, delays):
    calls = []

    @thresher.batch(order_by=by_key)
    def work(items: list[Job], outcome: Outcome):
        calls.append([job.n for job in items])
        for job, delay in zip(items, delays, strict=True) if len(calls) == 1 else ():
            outcome.retry(job, delay)

    app = make_app(work)
    app.publish_many(jobs(2, keys=1))
    Stepper(app).run(30)
    assert [n for call in calls[1:] for n in call] == [0, 1]


@pytest.mark.parametrize("delay", [None, 0])
def test_an_item_that_is_always_retried_ends_a_drain_and_dies_in_the_end(make_app, delay):
    @thresher.handler(give_up_after=2)
    def work(job: Job, outcome: Outcome):
        outcome.retry(job, delay)

    app = make_app(work)
    app.publish(Job(0))
    assert app.drain() == thresher.Drained(left=1)
    Stepper(app).run(10)
    assert dead(app) == [0]


def test_middleware_wraps_each_call_in_order_in_the_handlers_own_thread_or_task(make_app):
    trail, seen = contextvars.ContextVar("trail", default=""), []

    def adding(letter):
        @contextmanager
        def middleware(batch):
            token = trail.set(trail.get() + letter + batch.tenant)
            yield
            trail.reset(token)

        return middleware

    @thresher.handler
    async def coroutine(job: Job):
        seen.append(trail.get())

    spy = Spy(lambda items: seen.append(trail.get()))
    app = make_app(spy.handler, coroutine, middleware=[adding("a"), adding("b")])
    app.publish(Job(0), tenant="T")
    app.drain()
    assert seen == ["aTbT", "aTbT"]


def test_middleware_that_swallows_an_error_loses_no_message(make_app):
    @thresher.handler
    async def coroutine(job: Job):
        raise ValueError

    app = make_app(Spy().handler, coroutine, middleware=[lambda batch: suppress(ValueError)])
    app.publish(Job(0, bad=True))
    assert app.drain(give_up=True) == thresher.Drained(dead=2)


def test_the_lifespan_surrounds_a_running_worker_and_gives_its_state(open_app, url):
    events, called = [], asyncio.Event()

    @asynccontextmanager
    async def lifespan(app):
        events.append("open")
        yield {"client": 1}
        events.append("close")

    @thresher.handler
    async def work(job: Job, batch: BatchContext):
        events.append(batch.state)
        called.set()

    async def main():
        app = open_app(url, work, lifespan=lifespan)
        async with app.running():
            await app.publish_async(Job(0))
            await called.wait()

    asyncio.run(main())
    assert events == ["open", {"client": 1}, "close"]
