"""The application's own connection to the database that holds a store."""

import sqlite3
from contextlib import closing

import psycopg

from tests.support.postgres import without_schema


def connect(url, **options):
    if url.startswith("sqlite"):
        return sqlite3.connect(url.removeprefix("sqlite:///"), **{"timeout": 60, **options})
    return psycopg.connect(without_schema(url), **options)


def run(url, *statements):
    """Commit the statements, and return the last one's rows."""
    with closing(connect(url)) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else None
        connection.commit()
    return rows


def connection_type(url):
    """The annotation with which a handler asks this store for its connection."""
    return psycopg.Connection if url.startswith("postgres") else sqlite3.Connection
