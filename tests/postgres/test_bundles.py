"""Bundles beside other transactions, and in large tables."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import pytest

import thresher
from tests.support import own
from tests.support.messages import Job, Spy, jobs
from tests.support.stepper import Stepper
from thresher import Bundle
from thresher.stores.postgres.transaction import PLANNER, statements


def rows_read(plan):
    """Of the bundles' table."""
    is_scan = "Scan" in plan["Node Type"] and plan.get("Relation Name") == "bundles"
    rows = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0) if is_scan else 0
    return rows * plan["Actual Loops"] + sum(map(rows_read, plan.get("Plans", [])))


def test_a_plan_from_when_bundles_were_few_reads_only_those_it_counts(open_app, postgres_url):
    app = open_app(postgres_url, Spy().handler)
    app.publish_many(jobs(1), bundle=Bundle("first"))
    schema = app.runtime.database.address.schema
    counts = {"now": 0, "pending": 1, "handled": 0, "dead": 0, "discarded": 0}
    records = json.dumps([{"ref": str(n), **counts} for n in range(1, 11)])
    with own.connect(postgres_url, autocommit=True) as db:
        for name, value in PLANNER.items():
            db.execute(f"SET {name} = {value}")
        db.execute(f"ALTER TABLE {schema}.bundles SET (autovacuum_enabled = off)")
        db.execute(f"VACUUM ANALYZE {schema}.bundles")
        db.execute(f"PREPARE p(text) AS {statements(schema)['count_members'] % {'records': '$1'}}")
        db.execute("EXECUTE p('[]')")
        db.execute(
            f"INSERT INTO {schema}.bundles (ref, id, created_at) "
            "SELECT n, n, 0 FROM generate_series(1, 2000) AS n"
        )
        [([explained],)] = db.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) EXECUTE p('{records}')")
    assert 10 <= rows_read(explained["Plan"]) <= 100


@dataclass
class Part:
    n: int


@thresher.handler(concurrency=3)
def split(job: Job, outcome: thresher.Outcome):
    outcome.publish_many([Part(job.n)], bundle=Bundle(f"parts of {job.n}"))


@thresher.handler
def finish(part: Part):
    pass


@pytest.mark.parametrize("commits", [False, True])
def test_a_bundle_that_waits_for_its_id_holds_up_no_other_call(
    open_app, postgres_url, clock, commits
):
    app = open_app(postgres_url, split, finish, clock=clock)
    app.publish_many(jobs(12))
    worker = Stepper(app)
    with own.connect(postgres_url) as mine:
        app.publish_many([Part(1)], bundle=Bundle("parts of 1"), connection=mine)
        worker.run(1)
        assert app.status()["split"].pending == 1
        if not commits:
            mine.rollback()
    worker.run(2)
    errors = [message.error_type for message in app.messages.find(handler="split")]
    assert errors == ["BundleExists"] * commits
    assert app.bundles.get("parts of 1").total == 1


def test_a_call_with_new_ids_still_waits_its_turn_at_a_bundles_row(open_app, postgres_url, clock):
    app = open_app(postgres_url, split, finish, clock=clock)
    app.publish_many(jobs(1), bundle=Bundle("outer"))
    worker = Stepper(app)
    call = worker.claim()
    waited = (
        "SELECT 1 FROM pg_locks WHERE waitstart < clock_timestamp() - interval '0.2 s' "
        "AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    )
    with ThreadPoolExecutor(1) as pool, own.connect(postgres_url) as other:
        other.execute(f"SELECT FROM {app.runtime.database.address.schema}.bundles FOR UPDATE")
        report = pool.submit(worker.finish, call)
        while not (wait([report], 0.02).done or other.execute(waited).fetchall()):
            pass
    assert report.result()
