"""Loads a month of flights, 500 at a time, into a table that refuses the cancelled ones."""

import argparse
import gzip
import logging
import sqlite3
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

import thresher

TABLES = """
CREATE TABLE flights (
    id INTEGER PRIMARY KEY, carrier TEXT, flight INTEGER, tailnum TEXT, origin TEXT, dest TEXT,
    time_hour TEXT, dep_delay INTEGER NOT NULL, distance INTEGER
);
CREATE TABLE planes (tailnum TEXT PRIMARY KEY, last_flight INTEGER NOT NULL);
"""


@dataclass
class Flight:
    id: int
    carrier: str
    flight: int
    tailnum: str | None
    origin: str
    dest: str
    time_hour: str
    dep_delay: int | None  # None if the flight was cancelled
    distance: int


# There is no error handling here. A cancelled flight fails the whole insert, and Thresher finds it.
@thresher.batch(size=500)
def load(flights: list[Flight], db: sqlite3.Connection) -> None:
    db.executemany("INSERT INTO flights VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", map(astuple, flights))


@thresher.batch(size=500, coalesce_by=lambda flight: flight.tailnum)
def track(flights: list[Flight], db: sqlite3.Connection) -> None:
    last = [(flight.tailnum, flight.id) for flight in flights if flight.tailnum]
    db.executemany("INSERT OR REPLACE INTO planes VALUES (?, ?)", last)


@dataclass
class Imported:
    """Published once, when no flight is pending."""


@thresher.handler
def index(_: Imported, db: sqlite3.Connection) -> None:
    db.execute("CREATE INDEX flights_planes ON flights (tailnum)")


def read_flights():
    with gzip.open(Path(__file__).with_name("flights-2013-01.jsonl.gz")) as lines:
        return [msgspec.json.decode(line, type=Flight) for line in lines]


def run(database: Path) -> str:
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(TABLES)

    flights = read_flights()
    calls = Counter()

    @contextmanager
    def count(batch):
        calls[batch.handler] += 1
        yield

    app = thresher.App([load, track, index], store=f"sqlite:///{database}", middleware=[count])
    with closing(app), ThreadPoolExecutor() as threads:
        app.publish_many(flights, bundle=thresher.Bundle("january", then=Imported()))
        # A one-off load, so what fails alone is dead.
        draining = threads.submit(app.drain, give_up=True)
        columns = "{task.description}", BarColumn(), MofNCompleteColumn()  # neither bar ever fills
        with Progress(*columns, console=Console(stderr=True)) as bars:
            tasks = bars.add_task("handled"), bars.add_task("dead")

            def draw(bundle):
                for task, done in zip(tasks, (bundle.handled, bundle.dead), strict=True):
                    bars.update(task, completed=done, total=bundle.total)

            while not (january := app.bundles.get("january")).finished_at and not draining.done():
                draw(january)
                time.sleep(0.05)
            draw(january)
        draining.result()
        dead = app.bundles.get("january").dead

    with closing(sqlite3.connect(database)) as db:
        [(loaded, miles)] = db.execute("SELECT count(*), sum(distance) FROM flights")
        [(planes,)] = db.execute("SELECT count(*) FROM planes")
    return (
        f"{len(flights):,} flights published\n"
        f"{loaded:,} loaded, {miles:,} miles\n"
        f"{dead:,} dead letters, the cancelled flights\n"
        f"{planes:,} planes\n"
        f"{calls['load']:,} handler calls to load, {calls['track']:,} to track"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FILE", help="keep the database, as a new file"
    )
    keep = parser.parse_args().keep
    if keep and keep.exists():
        parser.error(f"{keep} exists already. Name a new file.")
    logging.getLogger("thresher").setLevel(logging.CRITICAL)  # the summary tells of the 521
    with tempfile.TemporaryDirectory() as folder:
        print(run(keep or Path(folder, "flights.db")))
