"""How errors are read. Each client library's own errors are in test_client_errors.py."""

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
        http(403, Retry_After="0"),
        http(400, retry_after_ms="20"),
        psycopg.errors.ReadOnlySqlTransaction(),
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
        *map(http, [400, 404, 422, 501, 505]),
        urllib_error(404),
        httpx.UnsupportedProtocol(""),
        with_attributes(code=500),
        with_attributes(status="failed", sqlstate=5),
        psycopg.errors.UniqueViolation(),
        psycopg.errors.ProgramLimitExceeded(),
        OperationalError(1054, "Unknown column"),
        Hostile(),
        http(403, Retry_After="soon"),
        type("RetryError", (Exception,), {})(),
        type("ReadOnlyError", (Exception,), {})(),
        type("Invalid", (Exception,), {"__module__": "shop.Timeouts"})(),
        psycopg.errors.PipelineAborted(),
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
        (http(429, retry_after_ms="250"), 0.25),
        (http(429, retry_after_ms="1500", Retry_After="2"), 1.5),
        (http(429, retry_after_ms="soon", Retry_After="2"), 2),
        (with_attributes(headers={"RETRY-AFTER": 4}), 4),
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


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (caused(http(400)), "RuntimeError HTTP 400"),
        (caused(caused(http(429))), "RuntimeError HTTP 429"),
        (caused(TimeoutError()), "RuntimeError TimeoutError"),
        (caused(KeyError(), "__context__"), "RuntimeError"),
        (http(403, Retry_After="5"), "HTTPStatusError Retry-After HTTP 403"),
        (http(429, Retry_After="5"), "HTTPStatusError HTTP 429"),
    ],
)
def test_a_signature_holds_what_tells_a_transient_error_from_a_lasting_one(error, expected):
    assert signature(error) == expected


def test_the_signature_of_a_429_always_ends_with_it():
    error = type("Long" * 100, (OSError,), {"status": 429, "sqlstate": "53300"})(errno.EIO, "")
    error.__cause__ = http(503)
    assert signature(error).endswith(" HTTP 429")


def test_text_in_the_place_of_a_code_stays_out_of_the_signature():
    text = "no user ann@example.com"
    places = ["sqlstate", "pgcode", "sqlite_errorname", "status", "http_status"]
    assert signature(with_attributes(**dict.fromkeys(places, text))) == "Exception"
    assert signature(OperationalError("1234")) == "OperationalError"
