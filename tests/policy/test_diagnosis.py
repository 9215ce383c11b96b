"""Errors as the client libraries really raise them."""

import errno
import smtplib
import socket
import sqlite3
import urllib.error
from email.message import Message
from types import SimpleNamespace

import httpx
import psycopg
import pytest
import redis
import sqlalchemy

from thresher.core.diagnosis import looks_transient, retry_after, signature

NOW = 1_800_000_000  # Fri, 15 Jan 2027 08:00:00 GMT


def http(status, **headers):
    request = httpx.Request("GET", "http://service.invalid")
    response = httpx.Response(
        status, request=request, headers={k.replace("_", "-"): v for k, v in headers.items()}
    )
    return httpx.HTTPStatusError("refused", request=request, response=response)


def urllib_error(status, wait=None):
    headers = Message()
    if wait:
        headers["retry-after"] = wait
    return urllib.error.HTTPError("http://service.invalid", status, "refused", headers, None)


def caused(cause, link="__cause__"):
    error = RuntimeError("wrapped")
    setattr(error, link, cause)
    return error


def with_attributes(**attributes):
    error = Exception()
    vars(error).update(attributes)
    return error


def boto(status, **headers):
    return with_attributes(
        response={"ResponseMetadata": {"HTTPStatusCode": status, "HTTPHeaders": headers}}
    )


class OperationalError(Exception):
    """As the MySQL drivers have it."""


class Hostile(Exception):
    @property
    def response(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        socket.gaierror(-3, "Temporary failure in name resolution"),
        OSError(errno.EHOSTUNREACH, "No route to host"),
        smtplib.SMTPServerDisconnected(),
        httpx.ReadTimeout(""),
        httpx.ConnectError(""),
        httpx.ReadError(""),
        httpx.RemoteProtocolError(""),
        redis.ConnectionError(),
        *map(http, [408, 429, 500, 503]),
        urllib_error(502),
        boto(503),
        with_attributes(status=429),
        psycopg.errors.DeadlockDetected(),
        psycopg.errors.AdminShutdown(),
        psycopg.OperationalError("server closed the connection unexpectedly"),
        sqlalchemy.exc.TimeoutError(),
        OperationalError(1213, "Deadlock found"),
        caused(caused(BrokenPipeError())),
        caused(TimeoutError(), "__context__"),
        caused(ExceptionGroup("", [KeyError(), TimeoutError()])),
        ExceptionGroup("", [KeyError(), ExceptionGroup("", [caused(http(503))])]),
    ],
    ids=repr,
)
def test_transient(error):
    assert looks_transient(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("Timeout: connection lost, HTTP 503"),
        FileNotFoundError(errno.ENOENT, "no such file"),
        *map(http, [400, 404, 422]),
        urllib_error(404),
        httpx.UnsupportedProtocol(""),
        with_attributes(code=500),
        with_attributes(status="failed", sqlstate=5),
        psycopg.errors.UniqueViolation(),
        psycopg.errors.ProgramLimitExceeded(),
        OperationalError(1054, "Unknown column"),
        Hostile(),
    ],
    ids=repr,
)
def test_not_transient(error):
    assert not looks_transient(error)
    assert retry_after(error, NOW) == 0


def test_a_locked_sqlite_file_is_transient_and_a_missing_table_is_not(tmp_path):
    holder, other = (sqlite3.connect(tmp_path / "db", timeout=0) for _ in range(2))
    with pytest.raises(sqlite3.OperationalError) as missing:
        other.execute("SELECT * FROM nowhere")
    holder.execute("BEGIN EXCLUSIVE")
    with pytest.raises(sqlite3.OperationalError) as locked:
        other.execute("BEGIN IMMEDIATE")
    assert (looks_transient(locked.value), looks_transient(missing.value)) == (True, False)


def test_a_cycle_of_causes_ends():
    error = caused(None)
    error.__cause__ = caused(error)
    assert not looks_transient(error)


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (http(429, Retry_After="30"), 30),
        (caused(http(503, retry_after="1.5")), 1.5),
        (urllib_error(429, "7"), 7),
        (boto(503, **{"retry-after": "9"}), 9),
        (http(429, Retry_After="Fri, 15 Jan 2027 08:02:00 GMT"), 120),
        (http(429, Retry_After="Fri, 15 Jan 2027 07:00:00 GMT"), 0),
        (ExceptionGroup("", [http(429, Retry_After="3"), http(429, Retry_After="8")]), 8),
        *((http(429, Retry_After=text), 0) for text in ["soon", "", "-5", "nan"]),
        (with_attributes(response=SimpleNamespace(headers=None)), 0),
    ],
)
def test_retry_after(error, seconds):
    assert retry_after(error, NOW) == seconds


def test_errors_are_the_same_by_class_and_code_and_never_by_text():
    assert signature(KeyError("alice")) == signature(KeyError("bob")) == "KeyError"
    assert signature(http(429)) == "HTTPStatusError HTTP 429" != signature(http(400))
    assert signature(ExceptionGroup("", [KeyError(), KeyError()])) == "KeyError"
