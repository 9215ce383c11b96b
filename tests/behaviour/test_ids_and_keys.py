"""What an id stands for, and what a stored key means after a deploy."""

from dataclasses import make_dataclass

import pytest

import thresher
from tests.support.messages import AT_ONCE, Job, Spy, by_key, jobs
from tests.support.stepper import Stepper
from thresher import Drained, On
from thresher.stores.admin.move import move


def created(module, name, seen):
    cls = make_dataclass("Created", [("n", int)])
    cls.__module__ = module

    def handle(event):
        seen.append(name)

    handle.__annotations__ = {"event": cls}
    return cls(1), thresher.handler(handle, name=name)


@pytest.mark.parametrize("one_app", [True, False])
def test_two_classes_of_one_name_do_not_share_their_ids(open_app, shared_url, one_app):
    seen = []
    (order, ship), (user, greet) = created("orders", "ship", seen), created("users", "greet", seen)
    both = open_app(shared_url, ship, greet)
    for message, handler in [(order, ship), (user, greet)] * 2:
        (both if one_app else open_app(shared_url, handler)).publish(message, id="42")
    both.drain()
    assert sorted(seen) == ["greet", "ship"]

    moved, ship = created("shop.orders", "ship", seen)
    app = open_app(shared_url, ship)
    app.publish(moved, id="42")
    assert app.drain() == Drained()


def test_an_id_expires_though_a_class_of_the_same_name_has_it_pending(make_app, clock):
    seen = []
    (order, ship), (user, greet) = created("orders", "ship", seen), created("users", "greet", seen)
    app = make_app(ship, greet)
    app.publish(order, id="42", delay=86_400)
    for _ in range(2):
        app.publish(user, id="42")
        app.drain()
        clock.advance(7200)
    assert seen == ["greet", "greet"]


@pytest.mark.parametrize("end", ["dead_letter", "discard", "expiry"])
def test_a_message_that_was_not_handled_can_be_published_again(make_app, clock, end):
    spy = Spy(rules=[] if end == "expiry" else [getattr(On(ValueError), end)()])
    other = Spy(lambda items: None, name="other")
    app = make_app(spy.handler, other.handler)
    app.publish(Job(0, bad=True), id="42", expires_in=5)
    clock.advance(10 if end == "expiry" else 0)
    app.drain()
    for _ in range(2):
        app.publish(Job(1), id="42")
        app.drain()
    assert (spy.handled, other.handled) == ([1], [1] if end == "expiry" else [0])


def test_ids_move_with_their_queue(open_app, shared_url):
    old, new = Spy(name="old"), Spy(name="new")
    before, after = open_app(shared_url, old.handler), open_app(shared_url, new.handler)
    before.publish(Job(0), id="handled")
    before.drain()
    before.publish(Job(1), id="pending")
    move(after.runtime.store, "old", new.handler, force=False)
    after.publish_many([Job(0), Job(1)], id=lambda job: ["handled", "pending"][job.n])
    after.drain()
    assert new.handled == [1]


@pytest.mark.parametrize("in_a_retry", [False, True])
def test_ordered_messages_are_not_coalesced_after_a_deploy(open_app, shared_url, clock, in_a_retry):
    def refuse(items):
        raise OSError

    old = open_app(shared_url, Spy(refuse, order_by=by_key, max_wait=0).handler, clock=clock)
    old.publish_many(jobs(6, keys=2))
    if in_a_retry:
        worker = Stepper(old)
        worker.finish(worker.claim())
    failures = [OSError()] * 4

    def fail_at_first(items):
        if failures and items[0].n == 0:
            raise failures.pop()

    spy = Spy(fail_at_first, coalesce_by=by_key)
    app = open_app(shared_url, spy.handler, clock=clock)
    app.publish_many(jobs(6, keys=2, start=6))
    Stepper(app).run(120)
    assert [[n for n in spy.handled if n % 2 == key] for key in (0, 1)] == [
        [0, 2, 4, 10],
        [1, 3, 5, 11],
    ]


def test_bounded_replaying_coalesced_letters_reads_each_row_a_few_times(open_app, clock):
    def steps(count):
        spy = Spy(size=500, coalesce_by=by_key, rules=[On(ValueError).dead_letter()], probe=AT_ONCE)
        app, counted = open_app("memory://", spy.handler, clock=clock), []
        app.publish_many(jobs(count, bad=range(count), keys=count))
        app.drain()
        app.runtime.database.writer.set_progress_handler(lambda: counted.append(0), 100)
        assert app.dead_letters.replay(progress=lambda _: clock.advance(0.01)) == count
        return len(counted)

    assert steps(20_000) < 6 * steps(4_000)


def test_a_delayed_message_that_is_overdue_is_waiting_and_ages(make_app, clock):
    app = make_app(Spy().handler)
    app.publish(Job(0), delay=10)
    app.publish(Job(1), delay=1000)
    clock.advance(70)
    status = app.status()["work"]
    assert (status.waiting, status.scheduled, round(status.oldest_age)) == (1, 1, 60)
