"""The work that a batch costs, counted by the database itself, does not grow with the backlog."""

import tracemalloc
from unittest.mock import Mock

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, jobs, poisoning
from tests.support.stepper import Stepper
from thresher.stores.admin import dead
from thresher.stores.postgres import database as postgres
from thresher.stores.postgres.pipeline import Pipeline

HOUR = 3600
SHAPES = ["ready", "keyed", "blocked", "delayed", "paused"]


def build(open_app, url, clock, shape, backlog):
    """An app with a backlog of this shape, and behind or within it, batches that can run."""

    @thresher.batch(size=20, max_wait=0, order_by=lambda job: job.key, name=f"{shape}{backlog}")
    def work(items: list[Job], outcome: thresher.Outcome):
        if items[0].bad and shape == "paused":
            raise thresher.RetryLater(HOUR)
        if items[0].bad:
            outcome.retry(items[0], delay=HOUR)

    app = open_app(url, work, clock=clock)
    if shape in ("ready", "keyed"):
        app.publish_many(jobs(backlog, keys=backlog if shape == "keyed" else 0))
        return app
    app.publish_many(
        [Job(0, "stuck", bad=True)] * backlog,
        tenant="paused" if shape == "paused" else None,
        delay=HOUR if shape == "delayed" else None,
    )
    assert app.drain().left == backlog
    app.publish_many(jobs(200, keys=200))
    return app


def run_batches(app):
    """Two workers, so that one finds the other's batch in its way."""
    for _ in range(3):
        workers = [Stepper(app), Stepper(app)]
        calls = [worker.claim() for worker in workers]
        for worker, call in zip(workers, calls, strict=True):
            assert len(worker.finish(call).settlement.verdict.handled) == 20


@pytest.mark.parametrize("shape", SHAPES)
def test_bounded_steps_and_memory_on_sqlite(open_app, clock, shape):
    def cost(backlog):
        app, steps = build(open_app, "memory://", clock, shape, backlog), []
        app.runtime.database._writer.set_progress_handler(lambda: steps.append(0), 100)
        tracemalloc.start()
        run_batches(app)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return len(steps), peak

    (few_steps, little_memory), (steps, memory) = cost(200), cost(20_000)
    assert steps <= 1.1 * few_steps
    assert memory <= 2 * little_memory


def test_bounded_steps_for_each_message_of_one_publish_behind_a_stuck_key(open_app, clock):
    """They all have one place, so a search by place alone would read them all for each."""

    @thresher.batch(size=20, max_wait=0, order_by=lambda job: job.key)
    def work(items: list[Job], outcome: thresher.Outcome):
        outcome.retry(items[0], delay=HOUR)

    def cost(backlog):
        app, steps = open_app("memory://", work, clock=clock), []
        app.publish_many([Job(0, "stuck")] * backlog)
        app.runtime.database._writer.set_progress_handler(lambda: steps.append(0), 100)
        assert app.drain().left == backlog
        return len(steps) / backlog

    assert cost(12_000) <= 2 * cost(1_000)


def scans(plan):
    if "Relation Name" in plan and plan["Node Type"] != "ModifyTable":
        yield plan
    for child in plan.get("Plans", ()):
        yield from scans(child)


@pytest.mark.parametrize("statistics", ["never analysed", "analysed empty", "analysed full"])
@pytest.mark.parametrize("shape", SHAPES)
def test_bounded_every_hot_statement_keeps_to_its_index_on_postgres(
    open_app, postgres_url, clock, monkeypatch, shape, statistics
):
    database = open_app(postgres_url).runtime.database
    table = f'"{database.address.schema}".messages'
    with database._connection() as connection:
        connection.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
        if statistics == "analysed empty":
            connection.execute(f"VACUUM ANALYZE {table}")
        app = build(open_app, postgres_url, clock, shape, 20_000)
        if statistics == "analysed full":
            connection.execute(f"ANALYZE {table}")

    send, explained = Pipeline.send, []

    def explain_first(pipeline, text, parameters):
        query = text.rpartition("CURSOR FOR ")[2]
        if table in query:
            limited = {**parameters, "limit": 20} if query != text else parameters
            send(pipeline, "SAVEPOINT explaining", None)
            [([found],)] = send(pipeline, f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", limited)()
            send(pipeline, "ROLLBACK TO explaining", None)
            explained.extend((query, scan) for scan in scans(found["Plan"]))
        return send(pipeline, text, parameters)

    def explain_scan_first(cursor, text, parameters):
        if table in text:
            [([found],)] = execute(cursor, f"EXPLAIN (ANALYZE, FORMAT JSON) {text}", parameters)
            explained.extend((text, scan) for scan in scans(found["Plan"]))
        return execute(cursor, text, parameters)

    execute = postgres._execute
    monkeypatch.setattr(Pipeline, "send", explain_first)
    monkeypatch.setattr(postgres, "_execute", explain_scan_first)
    run_batches(app)
    assert len(explained) > 50
    for query, scan in explained:
        read = (scan["Actual Rows"] + scan.get("Rows Removed by Filter", 0)) * scan["Actual Loops"]
        assert scan["Node Type"].startswith("Index"), query
        assert read <= 100, query


def rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([own, *map(rows_read, plan.get("Plans", ()))])


def test_bounded_a_replay_reads_only_the_letters_of_its_keys(
    open_app, postgres_url, clock, monkeypatch
):
    spy = Spy(poisoning(*range(2_000))[0], coalesce_by=by_key, size=2_000)
    app, execute, read = open_app(postgres_url, spy.handler, clock=clock), postgres._execute, []
    app.publish_many(jobs(2_000, keys=2_000), id=lambda job: str(job.n))
    app.drain()

    def explain_first(cursor, text, parameters):
        if "superseded = 0" in text:
            [([found],)] = execute(cursor, f"EXPLAIN (ANALYZE, FORMAT JSON) {text}", parameters)
            read.append(rows_read(found["Plan"]))
        return execute(cursor, text, parameters)

    monkeypatch.setattr(postgres, "_execute", explain_first)
    assert app.dead_letters.replay(ids=["5"]) == 1
    assert max(read) < 10


def test_bounded_a_dry_run_reads_each_letter_once(open_app, memory_url, monkeypatch):
    app = open_app(memory_url, Spy(poisoning(*range(100))[0], coalesce_by=by_key).handler)
    app.publish_many(jobs(100, keys=2))
    app.drain()
    monkeypatch.setattr(dead, "PAGE", 10)
    monkeypatch.setattr(dead, "read", read := Mock(wraps=dead.read))
    assert app.dead_letters.replay(dry_run=True) == 100
    assert sum(len(numbers) for _, numbers in (call.args for call in read.mock_calls)) == 100
