"""Flow control's promises hold where its options meet."""

from dataclasses import dataclass
from unittest.mock import Mock

import pytest

import thresher
from tests.support import own
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.postgres import schema_of
from tests.support.processes import eventually
from tests.support.stepper import Stepper
from thresher import Limit
from thresher.stores.queue import leases, scan
from thresher.worker import lane


@dataclass
class Note:
    n: int


def test_a_tenants_light_group_does_not_starve_its_heavy_one(make_app):
    limit = Limit("api", weight=100, per=1, per_tenant=True)
    spy = Spy(size=1, group_by=by_key, weigh=lambda job: 90 if job.n < 0 else 3, limits=[limit])
    app = make_app(spy.handler)
    app.publish_many([Job(n, "light") for n in range(400)], tenant="t")
    worker = Stepper(app)
    worker.run(2, latency=0.02)
    app.publish(Job(-1, "heavy"), tenant="t")
    worker.run(5, latency=0.02)
    assert -1 in spy.handled


def test_a_debounced_live_edit_does_not_wait_for_the_backfill_that_follows_it(make_app):
    spy = Spy(size=10, coalesce_by=by_key, debounce=3, max_wait=300)
    app = make_app(spy.handler)
    app.publish_many(jobs(500, keys=500), priority=-1)
    app.publish(Job(-1, "edited"))
    worker = Stepper(app)
    worker.run(1)
    app.publish(Job(-2, "edited"), priority=-1)
    worker.run(10, latency=1)
    assert -2 in spy.handled


@pytest.mark.parametrize("option", ["order_by", "coalesce_by"])
def test_a_backfills_retry_comes_along_with_a_live_message_of_its_key(make_app, clock, option):
    def fail_once(items):
        if len(spy.calls) == 1:
            raise OSError

    spy = Spy(fail_once, size=2, max_wait=0, **{option: by_key})
    app = make_app(spy.handler)
    app.publish_many(jobs(200, keys=200), priority=-1, tenant=lambda job: f"t{job.n % 50:02}")
    worker = Stepper(app)
    worker.finish(worker.claim())
    clock.advance(5)  # the retry is due
    app.publish(Job(-1, "k0"), tenant="t00")
    worker.run(100, latency=1, until=lambda: -1 in spy.handled)
    assert len(spy.calls) <= 4


def test_a_version_that_arrives_within_the_day_is_skipped_however_long_it_waits(make_app, clock):
    spy = Spy(coalesce_by=by_key, version_by=lambda job: job.n)
    app = make_app(spy.handler)
    app.publish(Job(7, "k"))
    app.drain()
    clock.advance(3_600)
    app.publish(Job(6, "k"), priority=-1)
    clock.advance(86_400)  # behind a backfill, a daily limit or a pause
    app.runtime.store.purge(["work"])
    app.drain()
    assert spy.calls == [[7]]


def test_under_a_limit_the_lower_priorities_share_one_call_in_ten(make_app):
    spy = Spy(size=1, limits=[Limit("api", calls=1, per=1)])
    app = make_app(spy.handler)
    for level in range(11):
        app.publish_many(jobs(60, start=100 * level), priority=-level)
    Stepper(app).run(100, until=lambda: len(spy.calls) >= 50)
    assert sum(n >= 100 for n in spy.handled) <= 7


def test_a_live_message_is_in_one_of_the_next_two_calls_of_a_single_handler(make_app):
    seen = []

    @thresher.handler
    def work(job: Job):
        seen.append(job.n)

    app = make_app(work)
    app.publish_many(jobs(1_000), priority=-1)
    worker = Stepper(app, leases_ahead=True)
    while len(seen) < 100:
        worker.end(worker.claim())
    app.publish(Job(-1))
    worker.clock.advance(0.1)
    worker.dispatcher.step()  # as the publish would wake it
    while -1 not in seen:
        worker.end(worker.claim())
    assert seen.index(-1) - 100 < 2


def test_a_call_does_not_cost_a_scan_of_every_priority(make_app, monkeypatch):
    monkeypatch.setattr(scan, "page", page := Mock(wraps=scan.page))
    spy = Spy(size=1)
    app = make_app(spy.handler)
    for priority in range(50):
        app.publish_many(jobs(20), priority=priority)
    Stepper(app).run(4, latency=0.2)
    assert page.call_count <= 50 + 5 * len(spy.calls)


def test_two_handlers_in_one_worker_keep_a_shared_concurrency_busy(make_app):
    calls, limits = [], [Limit("api", concurrency=1)]

    @thresher.handler(limits=limits)
    def work(job: Job):
        calls.append(job)

    @thresher.handler(limits=limits)
    def note(note: Note):
        calls.append(note)

    app = make_app(work, note)
    app.publish_many([*jobs(100), *map(Note, range(100))])
    Stepper(app).run(1, latency=0.01)
    assert len(calls) >= 90


def test_a_hot_keys_rows_do_not_each_read_past_its_settled_ones(open_app, quiet_postgres_url):
    url, schema = quiet_postgres_url, schema_of(quiet_postgres_url)
    app = open_app(url, Spy(concurrency=4, coalesce_by=by_key).handler)
    app.publish_many(jobs(51_000, keys=1))
    assert app.drain().handled == 51_000
    app.close()

    others = "SELECT 1 FROM pg_stat_activity WHERE client_port > 0 AND pid <> pg_backend_pid()"
    eventually(lambda: not own.run(url, others))  # a connection reports its counts as it ends
    [(read,)] = own.run(
        url,
        "SELECT idx_tup_read FROM pg_stat_user_indexes "
        f"WHERE schemaname = '{schema}' AND indexrelname = 'messages_keys'",
    )
    assert 0 < read < 20 * 51_000


def test_a_worker_rests_while_coalesced_rows_wait_beside_a_suspect(make_app):
    spy = Spy(size=10, max_wait=60, coalesce_by=by_key)
    app = make_app(spy.handler)
    app.publish_many(jobs(10, keys=10, bad=[0]))
    worker = Stepper(app)
    worker.run(100)
    app.publish_many([*jobs(9, keys=10, start=11), Job(21, "other")])  # the scope is well
    worker.run(0.1)
    app.publish_many(Job(n, "hot") for n in range(100, 110))  # `size` rows, but only one item
    for _ in range(50):
        worker.dispatcher.step()
    assert worker.dispatcher.next_at > worker.clock.monotonic()


def test_coalesced_rows_that_wait_for_max_wait_are_not_gathered_again_and_again(
    make_app, monkeypatch
):
    monkeypatch.setattr(lane, "exchange", exchange := Mock(wraps=lane.exchange))
    app = make_app(Spy(size=10, max_wait=60, coalesce_by=by_key).handler)
    app.publish_many(jobs(10, keys=2))
    Stepper(app).run(10)
    assert exchange.call_count <= 20


def test_a_crashed_batch_makes_progress_while_two_sizes_run_side_by_side(
    open_app, shared_url, clock
):
    large, small = Spy(size=4, max_wait=0), Spy(size=2, max_wait=0)
    new, old = (open_app(shared_url, spy.handler, clock=clock) for spy in (large, small))
    new.publish_many(jobs(4))
    crashed, survivor = Stepper(new), Stepper(old)
    crashed.claim()
    leases.retire(new.runtime.database, crashed.context.id)
    survivor.finish(survivor.claim())  # it notes the crash
    survivor.dispatcher.step()  # the batch is too large for it
    batch = Stepper(new).claim().lease.batch
    assert (len(batch.items), batch.crashes) == (2, 1)
