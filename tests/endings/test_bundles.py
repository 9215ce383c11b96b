"""Bundles."""

import asyncio
import gzip
from dataclasses import astuple, dataclass
from pathlib import Path

import msgspec
import pytest

import thresher
from tests.support import own
from tests.support.messages import AT_ONCE, Job, Spy, by_key, jobs, poisoning
from tests.support.working import working
from thresher import Bundle, BundleExists
from thresher.testing import Sandbox

WEEK = 7 * 86_400


@dataclass
class Done:
    name: str = ""


class Last:
    """A handler of `Done`."""

    def __init__(self):
        self.seen = []

        @thresher.handler
        def last(done: Done, batch: thresher.BatchContext):
            self.seen.append((done.name, batch.tenant, batch.priority))

        self.handler = last

    @property
    def names(self):
        return [name for name, *_ in self.seen]


def counts(app, id):
    """Total, pending, handled, dead and discarded."""
    return astuple(app.bundles.get(id))[:5]


def test_then_is_published_once_nothing_is_pending_whatever_the_fates(make_app, clock):
    last = Last()
    app = make_app(Spy(probe=AT_ONCE).handler, Spy(list, name="other").handler, last.handler)
    app.publish(Job(0), id="0", tenant="a")
    options = {"id": lambda job: str(job.n), "tenant": "a", "priority": 3}
    app.publish_many(jobs(6, bad=[1]), bundle=Bundle("b", then=Done("b")), **options)
    assert counts(app, "b") == (10, 10, 0, 0, 0)  # two copies of each, but for the repeat
    assert app.messages.count(bundle="b") == 10
    app.messages.discard(ids=["2"], handler="work")
    app.drain(exclude="other", give_up=True)
    assert (counts(app, "b"), last.seen) == ((10, 5, 3, 1, 1), [])
    assert app.bundles.get("b").finished_at is None
    app.drain()
    assert (counts(app, "b"), last.seen) == ((10, 0, 8, 1, 1), [("b", "a", 3)])
    assert app.bundles.get("b").finished_at
    assert [letter.id for letter in app.dead_letters.find(bundle="b")] == ["1"]


def test_an_empty_bundle_ends_at_once_and_one_that_expires_ends_in_the_same_drain(make_app, clock):
    last = Last()
    app = make_app(last.handler, Spy().handler)
    app.publish_many([], bundle=Bundle("empty", Done("empty")))
    assert app.bundles.wait("empty", 0).total == 0
    app.drain()
    app.publish_many(jobs(2), bundle=Bundle("late", Done("late")), expires_in=1)
    clock.advance(2)
    app.drain()
    assert (last.names, counts(app, "late")) == (["empty", "late"], (2, 0, 0, 0, 2))


def test_an_id_is_in_use_until_a_week_after_the_end(make_app, clock):
    act, refused = poisoning(0)
    app = make_app(Spy(act).handler)
    app.publish_many(jobs(2), bundle=Bundle("b"))
    clock.advance(2 * WEEK)
    app.runtime.store.purge([])
    app.drain()
    clock.advance(WEEK - 1)
    app.runtime.store.purge([])
    with pytest.raises(BundleExists, match="already a bundle 'b'"):
        app.publish_many(jobs(5), bundle=Bundle("b"))
    assert app.messages.count() == 0
    clock.advance(2)
    app.runtime.store.purge([])
    assert app.bundles.get("b") is None
    app.publish_many(jobs(1, start=7), bundle=Bundle("b"))
    refused.clear()
    assert app.dead_letters.replay() == 1  # it is of the old bundle
    assert counts(app, "b") == (1, 1, 0, 0, 0)


def test_a_replayed_member_is_pending_again_and_then_is_not_repeated(make_app):
    (act, refused), last = poisoning(0), Last()
    app = make_app(Spy(act).handler, last.handler)
    app.publish_many(jobs(2), bundle=Bundle("b", Done()))
    app.drain()
    refused.clear()
    app.dead_letters.replay(bundle="b")
    assert app.bundles.get("b") == thresher.Progress(2, 1, 1, 0, 0, None)
    app.drain()
    assert (counts(app, "b"), len(last.seen)) == ((2, 0, 2, 0, 0), 1)


@dataclass
class Step:
    n: int


def test_follow_ups_join_their_parents_bundles_or_else_the_whole_calls(make_app):
    @thresher.batch(coalesce_by=by_key)
    def first(items: list[Job], outcome: thresher.Outcome):
        for item in items:
            outcome.publish(Step(item.n), parent=item)
        outcome.publish(Step(99))

    @thresher.handler
    def second(step: Step): ...

    app = make_app(first, second)
    for id, job in [("a", Job(1, "shared")), ("b", Job(2, "shared")), ("c", Job(3, "own"))]:
        app.publish_many([job], bundle=Bundle(id))
    app.drain(only=first)
    steps = {id: [one.message.n for one in app.messages.find(bundle=id)] for id in "abc"}
    assert steps == {"a": [2, 99], "b": [2, 99], "c": [3, 99]}
    assert counts(app, "a") == (3, 2, 1, 0, 0)


def test_an_outer_bundle_waits_for_an_inner_ones_then(make_app):
    @thresher.handler
    def split(job: Job, outcome: thresher.Outcome):
        name = f"inner-{job.n}"
        outcome.publish_many(map(Step, range(job.n)), bundle=Bundle(name, Done(name)))

    @thresher.handler
    def step(step: Step): ...

    last = Last()
    app = make_app(split, step, last.handler)
    app.publish_many([Job(0), Job(2)], bundle=Bundle("outer", Done("outer")))
    app.drain(exclude=last.handler)
    assert (counts(app, "inner-2"), counts(app, "outer")) == ((2, 0, 2, 0, 0), (6, 2, 4, 0, 0))
    app.drain()
    assert (sorted(last.names[:2]), last.names[2:]) == (["inner-0", "inner-2"], ["outer"])


@pytest.mark.parametrize("with_connection", [False, True])
def test_a_call_that_uses_an_id_again_fails_and_its_mates_do_not(make_app, url, with_connection):
    def split(items: list[Job], outcome: thresher.Outcome):
        for job in items:
            outcome.publish_many([Step(job.n)], bundle=Bundle(job.key), parent=job)

    def write(items: list[Job], outcome: thresher.Outcome, db: own.connection_type(url)):
        split(items, outcome)

    @thresher.handler
    def step(step: Step): ...

    app = make_app(thresher.batch(name="split")(write if with_connection else split), step)
    app.publish_many([Job(0, "a"), Job(1, "b"), Job(2, "a"), Job(3, "c")])
    assert app.drain(give_up=True) == thresher.Drained(handled=6, dead=1)
    [letter] = app.dead_letters.find()
    assert (letter.message.n, letter.error_type) == (2, "BundleExists")


def test_a_bundle_is_made_in_the_callers_transaction_or_not_at_all(open_app, shared_url):
    app = open_app(shared_url, Spy().handler)
    app.status()
    with own.connect(shared_url) as db:
        app.publish_many(jobs(3), bundle=Bundle("b"), connection=db)
        db.rollback()
        assert app.bundles.get("b") is None
        app.publish_many(jobs(3), bundle=Bundle("b"), connection=db)
        with pytest.raises(BundleExists):
            app.publish_many(jobs(3), bundle=Bundle("b"), connection=db)
        db.commit()
    assert (counts(app, "b"), app.messages.count()) == ((3, 3, 0, 0, 0), 3)


def test_waiting(open_app, shared_url):
    app = open_app(shared_url, Spy(max_wait=0).handler)
    asyncio.run(app.publish_many_async(iter(jobs(5_000)), bundle=Bundle("b")))
    with pytest.raises(TimeoutError, match="still has 5,000 of 5,000"):
        app.bundles.wait("b", 0.01)
    with pytest.raises(thresher.ThresherError, match="no bundle 'c'"):
        app.bundles.wait("c", 10)
    with working(app):
        assert asyncio.run(app.bundles.wait_async("b", 60)).handled == 5_000


def test_in_the_harness_waiting_runs_the_handlers():
    last = Last()
    app = thresher.App([Spy().handler, last.handler])
    with Sandbox() as sandbox:
        app.publish_many(jobs(3), delay=3600, bundle=Bundle("b", Done()))
        with pytest.raises(TimeoutError):
            app.bundles.wait("b", 60)
        assert asyncio.run(app.bundles.wait_async("b")).handled == 3
        harness = sandbox.harness(app)
        harness.drain()
        assert (harness.published[-1], len(last.seen)) == (Done(), 1)
        assert app.history.count(bundle="b") == 3


def test_the_harness_raises_for_a_call_that_uses_an_id_again():
    @thresher.handler
    def split(job: Job, outcome: thresher.Outcome):
        outcome.publish_many([Done()], bundle=Bundle("b"))

    with Sandbox() as sandbox:
        harness = sandbox.harness(thresher.App([split, Last().handler]))
        harness.publish(Job(0), Job(1))
        with pytest.raises(BundleExists):
            harness.drain()
        assert [call.items for call in harness.calls_of(split)] == [[Job(0)], [Job(1)]]


@pytest.mark.parametrize(
    ("bundle", "error"),
    [("b", "takes a Bundle"), (Bundle(""), "1 to 500"), (Bundle("b", Done()), "No handler takes")],
)
def test_a_wrong_bundle_stores_nothing(make_app, bundle, error):
    app = make_app(Spy().handler)
    with pytest.raises(thresher.ThresherError, match=error):
        app.publish_many(jobs(1), bundle=bundle)
    assert app.messages.count() == 0


@dataclass
class Flight:
    id: int
    tailnum: str | None
    dep_delay: int | None


@dataclass
class Flown:
    id: int
    tailnum: str | None


def test_januarys_flights_with_a_follow_up_for_each(make_app):
    events = []

    @thresher.batch(size=500)
    def load(flights: list[Flight], outcome: thresher.Outcome):
        for flight in flights:
            if flight.dep_delay is None:
                outcome.dead_letter(flight, "cancelled")
            outcome.publish(Flown(flight.id, flight.tailnum), parent=flight)

    @thresher.batch(size=500, coalesce_by=lambda flown: flown.tailnum)
    def track(planes: list[Flown]):
        events.append("tracked")

    @thresher.handler
    def finish(done: Done):
        events.append("done")

    app = make_app(load, track, finish)
    with gzip.open(Path(__file__).parents[2] / "examples/flights/flights-2013-01.jsonl.gz") as file:
        flights = [msgspec.json.decode(line, type=Flight) for line in file]
    app.publish_many(flights, bundle=Bundle("january", then=Done()))
    app.drain()
    assert (events.count("done"), events[-1]) == (1, "done")
    assert counts(app, "january") == (2 * 27_004, 0, 2 * 27_004 - 521, 521, 0)
    assert {letter.message.dep_delay for letter in app.dead_letters.find(bundle="january")} == {
        None
    }
