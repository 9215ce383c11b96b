import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "flights" / "flights.py"


def test_january_loads_less_exactly_its_cancelled_flights(project):
    result = project.run(sys.executable, EXAMPLE, "--keep", "flights.db")
    assert result.returncode == 0, result.stderr
    for figure in (
        "27,004 flights",
        "26,483 loaded",
        "26,859,611 miles",
        "521 dead",
        "3,148 planes",
    ):
        assert figure in result.stdout
    assert (
        int(re.search(r"([\d,]+) handler calls to load", result.stdout)[1].replace(",", "")) <= 2500
    )
    with closing(sqlite3.connect(project.path / "flights.db")) as db:
        assert db.execute("SELECT sum(last_flight) FROM planes").fetchone() == (65_091_325,)
        assert db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'flights_planes'").fetchall()
        dead = "SELECT CAST(body AS TEXT) ->> '{}' AS value FROM thresher_dead"
        assert db.execute(dead.format("dep_delay")).fetchall() == [(None,)] * 521
        everything = f"SELECT origin AS value FROM flights UNION ALL {dead.format('origin')}"
        by_origin = db.execute(f"SELECT value, count(*) FROM ({everything}) GROUP BY value")
        assert dict(by_origin) == {"EWR": 9893, "JFK": 9161, "LGA": 7950}


def test_a_rate_limit_and_a_closed_airport_kill_no_flight(project):
    result = project.run(sys.executable, EXAMPLE.with_name("trouble.py"))
    assert result.returncode == 0, result.stderr
    assert re.search(r"2,000 accepted in \d+ s, 0 twice, 0 dead", result.stdout)
    assert re.search(r"calls: [\d,]+ over the limit, [1-9][\d,]* with a flight", result.stdout)
