import asyncio
import secrets
import threading

import thresher
from tests.support import own
from tests.support.messages import Job, Spy, jobs
from tests.support.processes import eventually
from tests.support.stepper import Stepper
from thresher.stores.queue import leases


def test_fenced_the_loser_of_a_lease_can_settle_nothing(make_app, clock):
    calls = []

    @thresher.batch(max_wait=0)
    def work(items: list[Job], outcome: thresher.Outcome):
        calls.append(items)
        outcome.dead_letter(items[0], "no")
        outcome.publish(Job(9), delay=1000)

    app = make_app(work)
    app.publish_many(jobs(2))
    loser, winner = Stepper(app), Stepper(app)
    stale = loser.claim()
    clock.advance(31)
    leases.reap(app.runtime.database)
    winner.finish(winner.claim())  # judges the lost call
    running = winner.claim()
    before = app.status()
    assert loser.finish(stale) is None
    assert app.status() == before
    winner.finish(running)
    status = app.status()["work"]
    assert (len(calls), status.dead, status.pending) == (2, 1, 1)


def test_fenced_a_lease_that_ran_out_holds_until_another_worker_takes_it(make_app, clock):
    app = make_app(Spy(max_wait=0).handler)
    app.publish(Job(0))
    slow = Stepper(app)
    call = slow.claim()
    clock.advance(31)
    assert leases.reap(app.runtime.database)
    assert slow.finish(call).settlement.verdict.handled


def test_fenced_nobody_is_reaped_for_a_stall_that_all_have_shared(make_app, clock):
    app = make_app(Spy(max_wait=0).handler)
    app.publish(Job(0))
    busy, idle = Stepper(app), Stepper(app)
    busy.heartbeat.beat()
    idle.heartbeat.beat()
    busy.claim()
    clock.advance(300)
    idle.heartbeat.beat()
    assert idle.claim() is None


def test_fenced_a_call_that_blocks_the_loop_for_three_leases_runs_once(open_app, shared_url):
    lease, calls, release = 1.0, [], threading.Event()

    @thresher.batch(max_wait=0, name="work")
    async def blocking(items: list[Job]):
        calls.append(items)
        release.wait()

    busy = open_app(shared_url, blocking, lease=lease)
    busy.publish(Job(0))
    draining = threading.Thread(target=busy.drain)
    draining.start()
    eventually(lambda: calls)
    rival_spy = Spy(max_wait=0)
    rival = open_app(shared_url, rival_spy.handler, lease=lease)

    def three_leases_have_passed():
        ages = [w.seen_at - w.started_at for w in rival.status()["work"].workers]
        return len(ages) == 2 and min(ages).total_seconds() > 3 * lease

    async def compete():
        async with rival.running():
            await asyncio.to_thread(eventually, three_leases_have_passed)

    try:
        asyncio.run(compete())
    finally:
        release.set()
        draining.join()
    assert (len(calls), rival_spy.calls, rival.status()["work"].pending) == (1, [], 0)


def test_fenced_a_handlers_own_writes_roll_back_once_its_lease_is_lost(open_app, shared_url, clock):
    @thresher.handler(name="work")
    def work(job: Job, connection: own.connection_type(shared_url)):
        connection.execute(f"INSERT INTO {table} VALUES (1)")

    table = f"written_{secrets.token_hex(6)}"
    app = open_app(shared_url, work, clock=clock)
    app.publish(Job(0))
    own.run(shared_url, f"CREATE TABLE {table} (n integer)")
    loser, winner = Stepper(app), Stepper(app)
    stale = loser.claim()
    leases.release_unknown(app.runtime.database, loser.context.id, list)
    winner.finish(winner.claim())  # judges the lost call
    winner.finish(winner.claim())
    loser.finish(stale)
    assert own.run(shared_url, f"SELECT n FROM {table}") == [(1,)]
    assert app.history.count() == 1
