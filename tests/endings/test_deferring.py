"""`Outcome.defer`."""

from collections import Counter

import pytest

import thresher
from tests.support import own
from tests.support.messages import Job, by_key, jobs
from tests.support.stepper import Stepper
from thresher.core.times import to_datetime
from thresher.stores.queue import leases
from thresher.testing import Sandbox

HOUR = 3600


class Provider:
    """A batch API whose jobs take two hours. It refuses some items the first time."""

    def __init__(self, now, refused=(), **options):
        self.jobs, self.handled, self.calls, self.refused = [], [], [], set(refused)

        @thresher.batch(**{"size": 200, "max_wait": 0, **options})
        def work(items: list[Job], batch: thresher.BatchContext, outcome: thresher.Outcome):
            self.calls.append(batch)
            if batch.checkpoint is None:
                self.jobs.append((now() + 2 * HOUR, [item.n for item in items]))
                return outcome.defer(600, {"job": len(self.jobs) - 1})
            ready_at, submitted = self.jobs[batch.checkpoint["job"]]
            assert {item.n for item in items} <= set(submitted)
            if now() < ready_at:
                return outcome.defer(600, batch.checkpoint)
            self.collect(items)
            for item in items:
                if item.n in self.refused:
                    outcome.retry(item, 60)
                else:
                    self.handled.append(item.n)
            self.refused.difference_update(submitted)
            return None

        self.handler = work

    def collect(self, items):
        pass


def test_three_jobs_for_500_and_a_kill_between_polls_submits_nothing_twice(make_app, clock):
    refused = [3, 150, 250, 401, 499]
    provider = Provider(clock.now, refused)
    app = make_app(provider.handler)
    app.publish_many(jobs(500))
    began, first = to_datetime(clock.now()), Stepper(app)
    first.run(HOUR)
    status = app.status()["work"]
    assert (status.pending, status.deferred, status.retrying, status.state) == (500, 500, 0, "ok")
    assert (status.oldest_age, app.messages.count(state="deferred")) == (None, 500)
    assert abs(status.deferred_since - began).total_seconds() < 1
    clock.advance(600)
    assert first.claim()  # and it is killed during that poll
    leases.retire(app.runtime.database, first.context.id)
    second = Stepper(app)
    second.run(2 * HOUR, until=lambda: len(provider.handled) == 495)
    assert [len(items) for _, items in provider.jobs] == [200, 200, 100]
    assert len({batch.id for batch in provider.calls}) == 3
    assert max(batch.attempt for batch in provider.calls) == 2  # only the kill has counted
    second.run(3 * HOUR)
    assert sorted(n for _, items in provider.jobs[3:] for n in items) == refused
    assert Counter(provider.handled) == Counter(range(500))


def test_its_keys_stay_held_and_other_batches_go_on(make_app, clock):
    provider = Provider(clock.now, order_by=by_key)
    app = make_app(provider.handler)
    app.publish(Job(0, "a"))
    assert app.drain().left == 1  # a drain does not wait for it
    app.publish_many([Job(1, "a"), Job(2, "b")])
    app.resume("work")  # nor does this end its delay
    app.drain()
    assert (len(provider.calls), [items for _, items in provider.jobs]) == (2, [[0], [2]])
    assert app.messages.retry(ids=[next(app.messages.find()).id]) == 1
    app.drain()
    assert len(provider.calls) == 3


def test_the_parts_of_a_call_that_fails_keep_the_checkpoint(make_app, clock):
    provider = Provider(clock.now)

    def collect(items):
        if any(item.bad for item in items):
            raise ValueError

    provider.collect = collect
    app = make_app(provider.handler)
    app.publish_many(jobs(20, bad=[4, 13]))
    Stepper(app).run(5 * HOUR)
    assert (len(provider.jobs), len(provider.handled), app.dead_letters.count()) == (1, 18, 2)
    app.dead_letters.replay()
    app.drain()
    assert provider.jobs[1][1] == [4, 13]


def test_an_item_that_fails_in_every_job_dies(make_app, clock):
    submitted = []

    @thresher.handler(max_attempts=3)
    def work(job: Job, batch: thresher.BatchContext, outcome: thresher.Outcome):
        if batch.checkpoint:
            outcome.fail(job, ValueError())
        else:
            submitted.append(job.n)
            outcome.defer(HOUR, True)

    app = make_app(work)
    app.publish(Job(0))
    Stepper(app).run(24 * HOUR)
    assert (submitted, app.dead_letters.count()) == ([0, 0, 0], 1)


def test_it_ends_at_give_up_after(make_app, clock):
    provider = Provider(clock.now, give_up_after=1000)
    app = make_app(provider.handler)
    app.publish_many(jobs(2))
    Stepper(app).run(1001)
    reasons = [letter.reason for letter in app.dead_letters.find()]
    assert (reasons, len(provider.calls)) == (["it was still deferred after give_up_after"] * 2, 3)


def test_a_checkpoint_commits_with_the_handlers_writes(make_app, url, clock):
    seen = []

    @thresher.handler
    def work(
        job: Job,
        batch: thresher.BatchContext,
        outcome: thresher.Outcome,
        db: own.connection_type(url),
    ):
        seen.append((batch.id, batch.checkpoint))
        if not batch.checkpoint:
            outcome.defer(HOUR, "job-1")

    app = make_app(work)
    app.publish(Job(0))
    worker = Stepper(app)
    worker.end(worker.claim())  # and it dies before its next exchange
    leases.retire(app.runtime.database, worker.context.id)
    clock.advance(100 * HOUR)  # past give_up_after, it still gets its last call
    Stepper(app).run(1)
    assert app.status()["work"].pending == 0
    assert seen == [(seen[0][0], None), (seen[0][0], "job-1")]


@pytest.mark.parametrize("order_by", [None, lambda job: job.n % 2])
def test_so_does_that_of_a_part_and_the_rest_does_not_get_it(make_app, url, clock, order_by):
    submitted, collected = [], {}

    @thresher.batch(max_wait=0, order_by=order_by)
    def work(
        items: list[Job],
        batch: thresher.BatchContext,
        outcome: thresher.Outcome,
        db: own.connection_type(url),
    ):
        if len(items) > 2:
            raise ValueError
        if batch.checkpoint is None:
            submitted.extend(item.n for item in items)
            outcome.defer(10, [item.n for item in items])
        else:
            collected.update({item.n: batch.checkpoint for item in items})

    app = make_app(work)
    app.publish_many(jobs(4))
    worker = Stepper(app)
    while not submitted:
        clock.advance(1)
        if call := worker.claim():
            worker.end(call)
    leases.retire(app.runtime.database, worker.context.id)  # before its next exchange
    Stepper(app).run(HOUR)
    assert submitted == list(collected) == [0, 1, 2, 3]
    assert all(n in checkpoint for n, checkpoint in collected.items())


def test_a_committed_checkpoint_outlasts_an_operator_who_trims_its_lost_call(make_app, url):
    seen = []

    @thresher.batch(max_wait=0)
    def work(
        items: list[Job],
        batch: thresher.BatchContext,
        outcome: thresher.Outcome,
        db: own.connection_type(url),
    ):
        seen.append((len(items), batch.checkpoint))
        if not batch.checkpoint:
            outcome.defer(HOUR, "job-1")

    app = make_app(work)
    app.publish_many(jobs(3), id=lambda job: str(job.n))
    worker = Stepper(app)
    worker.end(worker.claim())
    leases.retire(app.runtime.database, worker.context.id)
    app.messages.discard(ids=["0"])
    assert app.drain().handled == 2
    assert seen == [(3, None), (2, "job-1")]


@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda o, job: o.defer(1, object()), "must be a JSON value"),
        (lambda o, job: o.defer(1, "x" * 2**20), "over the limit"),
        (lambda o, job: o.defer(-1), "delay must be"),
        (lambda o, job: (o.defer(1), o.retry(job)), "all of a call's items"),
        (lambda o, job: (o.dead_letter(job, "no"), o.defer(1)), "all of a call's items"),
    ],
)
def test_misuse_is_named(act, error):
    @thresher.handler
    def work(job: Job, outcome: thresher.Outcome):
        act(outcome, job)

    with Sandbox() as sandbox:
        harness = sandbox.harness(thresher.App([work]))
        harness.publish(Job(0))
        with pytest.raises(thresher.ThresherError, match=error):
            harness.drain()


def test_in_the_harness():
    with Sandbox() as sandbox:
        provider = Provider(lambda: harness.now.timestamp())
        harness = sandbox.harness(thresher.App([provider.handler]))
        harness.publish(*jobs(3))
        assert harness.drain() == thresher.Drained(left=3)
        assert harness.advance(2 * HOUR + 1).handled == 3


@pytest.mark.parametrize("retried_first", [False, True])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "refuse",
    [
        lambda outcome, item: outcome.retry(item),
        lambda outcome, item: outcome.retry(item, 60),
        lambda outcome, item: outcome.fail(item, ValueError()),
    ],
    ids=["retry", "delay", "fail"],
)
def test_items_that_all_start_afresh_get_a_new_id(make_app, refuse, count, retried_first):
    submitted, busy = [], [True] * retried_first

    @thresher.batch(max_wait=0)
    def work(items: list[Job], batch: thresher.BatchContext, outcome: thresher.Outcome):
        if busy and busy.pop():
            for item in items:
                outcome.retry(item, 60)
        elif not batch.checkpoint:
            submitted.append(batch.id)
            outcome.defer(10, len(submitted))
        elif batch.checkpoint < 3:
            for item in items:
                refuse(outcome, item)

    app = make_app(work)
    app.publish_many(jobs(count))
    Stepper(app).run(HOUR)
    assert app.history.count(fate="handled") == count
    assert len(set(submitted)) == len(submitted) >= 3


def polling(make_app, clock, act, **options):
    """200 items of 10 keys, in one job of two hours. Every call goes through `act` first."""
    submitted, handled = [], []

    @thresher.batch(**{"size": 200, "max_wait": 0, "order_by": by_key, **options})
    def work(items: list[Job], batch: thresher.BatchContext, outcome: thresher.Outcome):
        act(items, batch)
        if not batch.checkpoint:
            submitted.extend(items)
            outcome.defer(600, clock.now() + 2 * HOUR)
        elif clock.now() < batch.checkpoint:
            outcome.defer(600, batch.checkpoint)
        else:
            handled.extend(items)

    app = make_app(work)
    app.publish_many(jobs(200, keys=10))
    return app, submitted, handled


def one_each(messages):
    return [thresher.Item(one.message, [one]) for one in messages]


def in_key_order(items):
    return sorted(items, key=by_key)


@pytest.mark.parametrize("order_by", [by_key, None])
@pytest.mark.parametrize("outage", [0.5, 30, 300])
def test_an_outage_while_polling_submits_nothing_again(make_app, clock, outage, order_by):
    begins, calls = clock.now() + 600, []

    def act(items, batch):
        calls.append(items)
        if begins <= clock.now() < begins + outage:
            raise ConnectionError

    app, submitted, handled = polling(make_app, clock, act, order_by=order_by)
    Stepper(app).run(3 * HOUR)
    assert len(submitted) == len(handled) == 200
    assert len(calls) < 1000  # it has not been broken into items that each poll alone
    assert not order_by or in_key_order(handled) == in_key_order(submitted)


def test_the_items_behind_one_that_dies_keep_the_checkpoint(make_app, clock):
    def act(items, batch):
        if batch.checkpoint and clock.now() > batch.checkpoint and Job(13, "k3") in items:
            raise ValueError

    app, submitted, handled = polling(make_app, clock, act)
    Stepper(app).run(4 * HOUR)
    assert [letter.message.n for letter in app.dead_letters.find()] == [13]
    assert len(submitted) == 200
    assert in_key_order(handled) == in_key_order(job for job in submitted if job.n != 13)


@pytest.mark.parametrize(
    "shape", [{}, {"order_by": by_key}, {"batcher": one_each, "message_type": Job}]
)
@pytest.mark.parametrize(
    "lowered", [{"size": 7}, {"limits": [thresher.Limit("api", items=7, per=60)]}]
)
def test_a_deploy_that_allows_fewer_items_keeps_the_checkpoint(
    open_app, shared_url, clock, lowered, shape
):
    before, after = Provider(clock.now, **shape), Provider(clock.now, **shape, **lowered)
    app = open_app(shared_url, before.handler, clock=clock)
    app.publish_many(jobs(20, keys=3))
    app.drain()
    after.jobs, sizes = before.jobs, []
    after.collect = lambda items: sizes.append(len(items))
    Stepper(open_app(shared_url, after.handler, clock=clock)).run(3 * HOUR)
    assert (len(after.jobs), sorted(sizes)) == (1, [6, 7, 7])
    assert (after.handled if "order_by" in shape else sorted(after.handled)) == list(range(20))
