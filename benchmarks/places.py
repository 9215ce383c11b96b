"""A fresh database, stream or queue for each measurement, removed afterwards."""

import os
import secrets
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import amqp
import psycopg
import redis

from benchmarks.workload import Place

# The system's temporary folder may be in memory, where a sync costs nothing.
ADDRESSES = {
    "sqlite": ("THRESHER_BENCH_DIR", "."),
    "postgres": ("THRESHER_BENCH_POSTGRES", "postgresql://localhost/postgres"),
    "redis": ("THRESHER_BENCH_REDIS", "redis://localhost:6379"),
    "rabbitmq": ("THRESHER_BENCH_RABBITMQ", "amqp://guest:guest@localhost:5672/"),
}


class Missing(Exception):
    """Something that a case needs is not there."""


def address(kind: str) -> str:
    return os.environ.get(*ADDRESSES[kind])


@contextmanager
def rabbitmq_channel(url: str) -> Iterator[amqp.Channel]:
    parts = urlsplit(url)
    with amqp.Connection(
        host=f"{parts.hostname}:{parts.port or 5672}",
        userid=unquote(parts.username or "guest"),
        password=unquote(parts.password or "guest"),
        virtual_host=unquote(parts.path[1:]) or "/",
        connect_timeout=5,
    ) as connection:
        yield connection.channel()


def version(kind: str) -> str:
    """The server's name and version. Raises `Missing` if it does not answer."""
    url = address(kind)
    try:
        if kind == "sqlite":
            tempfile.TemporaryFile(dir=url).close()
            return f"SQLite {sqlite3.sqlite_version}"
        if kind == "postgres":
            with psycopg.connect(url, connect_timeout=5) as connection:
                return f"PostgreSQL {connection.info.parameter_status('server_version').split()[0]}"
        if kind == "redis":
            with redis.Redis.from_url(url, socket_connect_timeout=5) as client:
                synced = "append-only file" if client.info()["aof_enabled"] else "in memory"
                return f"Redis {client.info()['redis_version']} ({synced})"
        with rabbitmq_channel(url) as channel:
            return f"RabbitMQ {channel.connection.server_properties['version']}"
    except (OSError, ValueError, psycopg.Error, redis.RedisError, amqp.AMQPError) as error:
        # Only the error's type: its text may hold the URL's password.
        raise Missing(
            f"cannot reach {kind} ({type(error).__name__}). Set {ADDRESSES[kind][0]}."
        ) from None


@contextmanager
def _sqlite(folder: str, name: str, original: Place | None) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix=f".{name}", dir=folder) as own:
        for file in Path(original.sqlite).parent.iterdir() if original else ():
            with open(shutil.copy(file, own), "rb+") as copy:
                os.fsync(copy.fileno())  # or a timed commit would pay for writing the copy
        yield str(Path(own, "queue.db").absolute())


@contextmanager
def _postgres(url: str, name: str, original: Place | None) -> Iterator[str]:
    def execute(statement: str) -> None:
        # A whole run keeps dozens of databases. A connection held for each would starve a fleet.
        with psycopg.connect(url, autocommit=True) as admin:
            admin.execute(statement)

    parts = urlsplit(url)
    execute(f"CREATE DATABASE {name} TEMPLATE {original.name if original else 'DEFAULT'}")
    try:
        execute(f"ALTER DATABASE {name} SET synchronous_commit = on")
        yield f"postgresql://{parts.netloc}/{name}?{parts.query}".removesuffix("?")
    finally:
        execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def _redis(url: str, name: str) -> Iterator[str]:
    try:
        yield url
    finally:
        with redis.Redis.from_url(url) as client:
            client.delete(name)


@contextmanager
def _rabbitmq(url: str, name: str) -> Iterator[str]:
    try:
        yield url
    finally:
        with rabbitmq_channel(url) as channel:
            channel.queue_delete(name)
            channel.exchange_delete(name)  # Celery declares one


@contextmanager
def fresh(kinds: Iterable[str], original: Place | None = None) -> Iterator[Place]:
    """An empty place, or one whose database is a copy of the original's."""
    makers = {
        "sqlite": partial(_sqlite, original=original),
        "postgres": partial(_postgres, original=original),
        "redis": _redis,
        "rabbitmq": _rabbitmq,
    }
    name = f"thresher_bench_{secrets.token_hex(6)}"
    with ExitStack() as stack:
        made = {kind: stack.enter_context(makers[kind](address(kind), name)) for kind in kinds}
        yield Place(name, **made)


def vacuum(place: Place) -> None:
    """Do now what autovacuum would do at some moment of a timed run."""
    if place.postgres:
        with psycopg.connect(place.postgres, autocommit=True) as connection:
            tables = connection.execute("SELECT relid::regclass::text FROM pg_stat_user_tables")
            connection.execute(f"VACUUM ANALYZE {', '.join(name for (name,) in tables)}")


def store_megabytes(place: Place) -> float:
    if place.sqlite:
        return sum(file.stat().st_size for file in Path(place.sqlite).parent.iterdir()) / 1e6
    with psycopg.connect(place.postgres) as connection:
        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return float(connection.execute(query).fetchone()[0]) / 1e6


def sync_milliseconds() -> float:
    """The median time of a small write and its sync, where the SQLite files go."""
    times = []
    with tempfile.TemporaryFile(dir=address("sqlite"), buffering=0) as file:
        for _ in range(101):
            started = time.monotonic()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.monotonic() - started)
    return 1000 * statistics.median(times)
