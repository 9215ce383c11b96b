"""Databases on the machine's PostgreSQL, or on the one that THRESHER_TEST_POSTGRES names."""

import os
import re
import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg
import pytest

SERVER = os.environ.get("THRESHER_TEST_POSTGRES", "postgresql:///postgres")


@contextmanager
def new_database(server=SERVER):
    try:
        admin = psycopg.connect(server, autocommit=True, connect_timeout=5)
    except psycopg.OperationalError:
        pytest.skip("No PostgreSQL server answers. Start one, or set THRESHER_TEST_POSTGRES.")
    name = f"thresher_test_{secrets.token_hex(6)}"
    parts = urlsplit(server)
    with admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield f"postgresql://{parts.netloc}/{name}" + (f"?{parts.query}" if parts.query else "")
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}"


def without_schema(url):
    """A store's URL as a driver takes it."""
    return re.sub(r"[?&]schema=\w+", "", url)


def schema_of(url):
    return re.search(r"schema=(\w+)", url)[1]


def with_new_schema(url):
    return with_option(url, f"schema=test_{secrets.token_hex(6)}")
