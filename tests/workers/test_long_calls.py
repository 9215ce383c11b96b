"""Calls that outlast a deploy or their timeout, and those that workers have died under."""

import asyncio
import os
import signal
import threading

import pytest

import thresher
from tests.support.messages import Job, Spy, jobs
from tests.support.orders import Desk
from tests.support.processes import eventually
from tests.support.stepper import Stepper
from thresher.core.policy.state import Kind
from thresher.stores.protocol import Contended
from thresher.stores.queue import leases
from thresher.stores.queue.leases import Phase, retire
from thresher.worker import lane

SHOP = """
    @thresher.handler
    def export(message: Export):
        record("began", message.n)
        if message.n == 0:
            if len(open("began").readlines()) <= {crashes}:
                os._exit(1)
            hold()

    @thresher.handler
    def mail(message: Mail):
        record("mailed")

    app = thresher.App([export, mail], lease=2)
"""


def test_hard_deploys_during_a_long_call_are_no_crashes(shop):
    shop.deploy(SHOP.format(crashes=0))
    shop.publish("[Export(0)]")
    for deploy in (1, 2):
        supervisor = shop.start()
        worker = shop.wait_for("began", deploy)
        supervisor.terminate()
        eventually(lambda: shop.phases().get(worker) == "stopping")  # noqa: B023
        checked = shop.thresher("status", "--check")
        assert "export has no worker that takes new messages" in checked.stderr
        shop.project.kill(supervisor)
    shop.start()
    worker = shop.wait_for("began", 3)
    shop.publish("[Mail(0)]")
    assert shop.wait_for("mailed") == worker
    assert "apart" not in shop.thresher("status").stdout


def test_a_worker_that_is_itself_told_to_stop_and_then_killed_has_not_crashed(small_shop):
    small_shop.deploy(SHOP.format(crashes=0))
    small_shop.publish("[Export(0)]")
    small_shop.start()
    for count in (1, 2):
        os.kill(worker := small_shop.wait_for("began", count), signal.SIGTERM)
        eventually(lambda: small_shop.log.count("Finishing 1 running") == count)  # noqa: B023
        os.kill(worker, signal.SIGKILL)
    worker = small_shop.wait_for("began", 3)
    assert small_shop.phases()[worker] == "working"


def test_a_call_that_must_run_alone_gets_a_process_and_holds_up_nothing(shop):
    shop.deploy(SHOP.format(crashes=2))
    shop.publish("[Export(0)], id=lambda m: 'big-export'")
    shop.start()
    alone = shop.wait_for("began", 3)
    shop.publish("[Mail(0), Export(1)]")
    assert shop.wait_for("mailed") == shop.wait_for("began", 4) != alone
    status = " ".join(shop.thresher("status").stdout.split())
    assert "(message big-export) is running apart from other calls, as 2 workers have" in status
    shop.release()
    eventually(lambda: list(shop.phases().values()) == ["working"])
    assert shop.values("began") == [0, 0, 0, 1]


def test_a_crash_while_a_worker_is_only_being_replaced_still_counts(make_app, clock):
    app = make_app(Spy(max_wait=0).handler)
    app.publish(Job(0))
    for phase, crashes in [(Phase.STOPPING, 0), (Phase.REPLACED, 0), (Phase.WORKING, 1)]:
        worker = Stepper(app)
        if (call := worker.claim()).lease.kind.value == "recover":
            worker.finish(call)
            call = worker.claim()
        assert call.lease.batch.crashes == crashes
        worker.context.phase = phase
        worker.heartbeat.renew()
        clock.advance(31)
        assert leases.reap(app.runtime.database)


def test_a_call_that_returns_after_its_timeout_is_handled(make_app, clock):
    seen = []

    def slow(items):
        seen.append(spy.contexts[-1].stopping)
        clock.advance(7)
        seen.append(spy.contexts[-1].stopping)

    spy = Spy(slow, timeout=2)
    app = make_app(spy.handler)
    app.publish(Job(0))
    assert app.drain() == thresher.Drained(handled=1)
    assert seen == [False, True]


def test_a_coroutine_that_swallows_its_cancellation_has_not_done_its_work(open_app):
    @thresher.handler(timeout=0.05, probe=thresher.Probe.none(attempts=1))
    async def work(job: Job):
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Event().wait()

    app = open_app("memory://", work)
    app.publish(Job(0))
    assert app.drain() == thresher.Drained(dead=1)


def test_stopping_is_true_once_the_lease_is_lost(make_app):
    seen = []

    def act(items):
        worker.heartbeat.beat()
        seen.append(spy.contexts[-1].stopping)
        leases.retire(app.runtime.database, worker.context.id)
        worker.heartbeat.beat()
        seen.append(spy.contexts[-1].stopping)

    spy = Spy(act, max_wait=0)
    app = make_app(spy.handler)
    app.publish(Job(0))
    worker = Stepper(app)
    worker.finish(worker.claim())
    assert seen == [False, True]


def test_a_long_call_can_hand_its_batch_back_at_no_cost(open_app, url):
    began, attempts = threading.Event(), []

    @thresher.handler
    async def work(job: Job, batch: thresher.BatchContext):
        attempts.append(batch.attempt)
        while not began.is_set() or len(attempts) == 1:
            began.set()
            if batch.stopping:
                raise thresher.RetryLater(0)
            await asyncio.sleep(0.01)

    async def main():
        async with app.running():
            await asyncio.to_thread(began.wait)

    app = open_app(url, work)
    app.publish(Job(0))
    asyncio.run(main())
    assert app.drain() == thresher.Drained(handled=1)
    assert attempts == [1, 1]


def test_a_batch_that_must_run_alone_lines_up_for_a_lock_that_is_never_free(
    open_app, postgres_url, monkeypatch
):
    spy = Spy(size=5)
    app = open_app(postgres_url, spy.handler, Desk().handler())
    app.publish_many(jobs(5))
    for _ in range(2):
        worker = Stepper(app)
        while worker.claim().lease.kind is Kind.RECOVER:
            [call] = worker.dispatcher.calls()
            worker.end(call)
        retire(app.runtime.database, worker.context.id)
    exchange = lane.exchange

    def contended(database, policy, who, settlements, waits):
        if not waits:
            raise Contended
        return exchange(database, policy, who, settlements, waits)

    async def work():
        async with app.running():
            await asyncio.to_thread(eventually, lambda: len(spy.handled) == 5)

    monkeypatch.setattr(lane, "exchange", contended)
    asyncio.run(work())
    assert sorted(spy.handled) == list(range(5))
