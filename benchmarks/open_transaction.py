"""A drain while an open transaction, such as a dump's, keeps PostgreSQL from removing dead rows."""

import psycopg

import thresher
from benchmarks import engine
from benchmarks.workload import Place, Tally

fill = engine.fill


def drain(place: Place, count: int) -> dict[str, float]:
    tally = Tally(count)
    with (
        engine.open_app(place, engine.batch(tally.handle)) as app,
        psycopg.connect(place.postgres) as elsewhere,
    ):
        elsewhere.execute("CREATE TABLE elsewhere AS SELECT 1")  # a write, left uncommitted
        rate = engine.timed_drain(app, thresher.Drained(handled=count))
    tally.verify()
    first, last = tally.rate_between_calls(0, 0.2), tally.rate_between_calls(0.8, 1)
    return {"rate": rate, "flatness": last / first}
