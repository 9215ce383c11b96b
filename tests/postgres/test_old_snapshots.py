"""While a transaction holds an old snapshot, claims skip deleted rows, and miss no live one."""

from contextlib import ExitStack
from random import Random

import pytest

import thresher
from tests.support import own
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.stepper import Stepper
from thresher.stores.postgres.pipeline import Pipeline


def test_bounded_a_claim_reads_no_more_as_deleted_rows_pile_up(
    open_app, quiet_postgres_url, clock, monkeypatch
):
    spy = Spy(size=500)
    app, send, pages = open_app(quiet_postgres_url, spy.handler, clock=clock), Pipeline.send, []

    def count_pages(pipeline, text, parameters):
        if "16384" in text:
            explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {text}"
            [([found],)] = send(pipeline, explain, parameters)()
            pages.append(found["Plan"]["Shared Hit Blocks"] + found["Plan"]["Shared Read Blocks"])
        return send(pipeline, text, parameters)

    app.publish_many(jobs(20_000))
    clock.advance(1)
    monkeypatch.setattr(Pipeline, "send", count_pages)
    with own.connect(quiet_postgres_url) as dump:
        dump.execute("SELECT txid_current()")
        Stepper(app).run(10, until=lambda: len(spy.handled) == 20_000)
    # Transactions of autovacuum's may end at any time, and each such end costs one whole read.
    assert sorted(pages[-10:])[5] < 100


@pytest.mark.parametrize("seed", range(4))
def test_never_stale_late_commits_and_returned_rows_keep_their_order(
    open_app, postgres_url, clock, seed
):
    random, handled = Random(seed), []

    @thresher.batch(size=5, max_wait=0, concurrency=2, order_by=by_key, name="work")
    def work(items: list[Job], outcome: thresher.Outcome):
        if random.random() < 0.2:
            for job in items:
                outcome.retry(job, random.choice([0.2, 2]))
        else:
            handled.extend(items)

    apps = [open_app(postgres_url, work, clock=clock) for _ in range(2)]
    workers, committed, late = [Stepper(app, seed) for app in apps], [], {}
    with ExitStack() as stack:
        for n in range(150):
            # A key has one publisher at a time, so its order is that of its commits.
            job = Job(n, random.choice([key for key in "abcdefgh" if key not in late]))
            if len(late) < 3 and random.random() < 0.15:
                connection = stack.enter_context(own.connect(postgres_url))
                apps[0].publish(job, connection=connection)
                late[job.key] = connection, job
            else:
                apps[0].publish_many([job, Job(-n - 1)])
                committed.append(job)
            if late and random.random() < 0.1:
                connection, job = late.pop(random.choice(list(late)))
                connection.commit()
                apps[0].publish(after := Job(n + 1000, job.key))
                committed += [job, after]
            random.choice(workers).run(0.05, latency=0.05)
        committed += [job for _, job in late.values()]
    for worker in workers:
        worker.run(15)
    for key in "abcdefgh":
        assert [j for j in handled if j.key == key] == [j for j in committed if j.key == key]
