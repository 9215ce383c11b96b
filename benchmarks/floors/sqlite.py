import json
import sqlite3
import time
from contextlib import closing

from benchmarks.workload import SIZE, Place, Tally, check, decode, encode, events

# The durability and the tuning that Thresher gives its own file.
SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = FAST;
PRAGMA cache_size = -16000;
PRAGMA wal_autocheckpoint = 4000;
CREATE TABLE IF NOT EXISTS queue (
    id INTEGER PRIMARY KEY, leased_until REAL NOT NULL DEFAULT 0, body BLOB NOT NULL
);
"""
INSERT = "INSERT INTO queue (body) VALUES (?)"
LEASE = """
UPDATE queue SET leased_until = :now + 30
WHERE id IN (SELECT id FROM queue WHERE leased_until < :now ORDER BY id LIMIT :size)
RETURNING id, body
"""
DELETE = "DELETE FROM queue WHERE id IN (SELECT value FROM json_each(?))"


def connect(place: Place) -> closing[sqlite3.Connection]:
    connection = sqlite3.connect(place.sqlite, isolation_level=None)
    connection.executescript(SETUP)
    return closing(connection)


def fill(place: Place, count: int) -> dict[str, float]:
    messages = list(events(count))
    with connect(place) as connection:
        started = time.monotonic()
        connection.execute("BEGIN IMMEDIATE")
        connection.executemany(INSERT, [(encode(message),) for message in messages])
        connection.execute("COMMIT")
        return {"rate": count / (time.monotonic() - started)}


def publish_many(place: Place, count: int) -> dict[str, float]:
    figures = fill(place, count)
    drain(place, count)
    return figures


def publish(place: Place, count: int) -> dict[str, float]:
    messages = list(events(count))
    with connect(place) as connection:
        started = time.monotonic()
        for message in messages:
            connection.execute(INSERT, (encode(message),))
        seconds = time.monotonic() - started
    drain(place, count)
    return {"rate": count / seconds}


def drain(place: Place, count: int) -> dict[str, float]:
    tally = Tally(count)
    with connect(place) as connection:
        started = time.monotonic()
        while rows := connection.execute(LEASE, {"now": time.time(), "size": SIZE}).fetchall():
            tally.handle([decode(body) for _, body in rows])
            connection.execute(DELETE, (json.dumps([row[0] for row in rows]),))
        seconds = time.monotonic() - started
        check(connection.execute("SELECT count(*) FROM queue").fetchone()[0], 0, "messages left")
    tally.verify()
    return {"rate": count / seconds}
