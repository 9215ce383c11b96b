import time

import psycopg

from benchmarks.workload import SIZE, Place, Tally, check, decode, encode, events

SETUP = """
SET synchronous_commit = on;
CREATE TABLE IF NOT EXISTS queue (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    leased_until timestamptz NOT NULL DEFAULT '-infinity',
    body bytea NOT NULL
)
"""
LEASE = f"""
UPDATE queue SET leased_until = now() + interval '30 seconds'
WHERE id = ANY(ARRAY(
    SELECT id FROM queue WHERE leased_until < now() ORDER BY id LIMIT {SIZE} FOR UPDATE SKIP LOCKED
))
RETURNING id, body
"""
DELETE = "DELETE FROM queue WHERE id = ANY(CAST(%s AS bigint[]))"


def connect(place: Place) -> psycopg.Connection:
    connection = psycopg.connect(place.postgres, autocommit=True)
    connection.execute(SETUP)
    return connection


def fill(place: Place, count: int) -> dict[str, float]:
    messages = list(events(count))
    with connect(place) as connection:
        started = time.monotonic()
        with connection.cursor().copy("COPY queue (body) FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["bytea"])
            for message in messages:
                copy.write_row((encode(message),))
        return {"rate": count / (time.monotonic() - started)}


def publish_many(place: Place, count: int) -> dict[str, float]:
    figures = fill(place, count)
    drain(place, count)
    return figures


def publish(place: Place, count: int) -> dict[str, float]:
    messages = list(events(count))
    with connect(place) as connection:
        cursor = connection.cursor()
        started = time.monotonic()
        for message in messages:
            cursor.execute("INSERT INTO queue (body) VALUES (%b)", (encode(message),))
        seconds = time.monotonic() - started
    drain(place, count)
    return {"rate": count / seconds}


def drain(place: Place, count: int) -> dict[str, float]:
    tally = Tally(count)
    with connect(place) as connection:
        cursor = connection.cursor(binary=True)
        cursor.execute("SET enable_seqscan = off")  # stale statistics must not slow the floor
        started = time.monotonic()
        while rows := cursor.execute(LEASE).fetchall():
            tally.handle([decode(body) for _, body in rows])
            # psycopg adapts a list slowly, so write the array's text.
            cursor.execute(DELETE, (f"{{{','.join([str(row[0]) for row in rows])}}}",))
        seconds = time.monotonic() - started
        check(cursor.execute("SELECT count(*) FROM queue").fetchone()[0], 0, "messages left")
    tally.verify()
    return {"rate": count / seconds}
