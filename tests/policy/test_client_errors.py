"""The table of client libraries, against the errors that they really raise."""

import subprocess
import sys

import django.db.utils
import psycopg
import psycopg2
import pymongo.errors
import pytest
import sqlalchemy

from tests.support import clients
from tests.support.clients import raised
from thresher.core.diagnosis import looks_transient, retry_after, signature


def case(expected, make, *arguments, **options):
    return pytest.param(lambda: make(*arguments, **options), expected, id=expected)


def mongodb(code, *labels):
    reply = {"errmsg": clients.PRIVATE, "code": code, "errorLabels": labels}
    return pymongo.errors.OperationFailure(clients.PRIVATE, code, reply)


THROUGHPUT = "ProvisionedThroughputExceededException"

TRANSIENT = [
    case("ClientError AWS Throttling HTTP 400", clients.ses, "Throttling"),
    case("ClientError AWS Unheard HTTP 429", clients.ses, "Unheard", 429),
    case("ClientError AWS RequestTimeout HTTP 400", clients.s3, "RequestTimeout"),
    case(f"{THROUGHPUT} AWS {THROUGHPUT} HTTP 400", clients.dynamodb, THROUGHPUT),
    case(f"{THROUGHPUT} AWS {THROUGHPUT} HTTP 400", clients.kinesis, THROUGHPUT),
    *(
        case(f"_InactiveRpcError gRPC {code}", clients.grpc_call, code)
        for code in ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "ABORTED"]
    ),
    case("AioRpcError gRPC UNAVAILABLE", clients.grpc_async_call, "UNAVAILABLE"),
    case("Aborted gRPC ABORTED HTTP 409", clients.google_grpc, "ABORTED"),
    case("ServiceUnavailable gRPC UNAVAILABLE HTTP 503", clients.google_grpc, "UNAVAILABLE"),
    case(
        "ResourceExhausted gRPC RESOURCE_EXHAUSTED HTTP 429",
        clients.google_grpc,
        "RESOURCE_EXHAUSTED",
    ),
    case("TooManyRequests HTTP 429", clients.google_rest, 429),
    case(
        "Forbidden Google rateLimitExceeded HTTP 403", clients.google_rest, 403, "rateLimitExceeded"
    ),
    case(
        "HttpError Google userRateLimitExceeded HTTP 403",
        clients.google_discovery,
        403,
        "userRateLimitExceeded",
    ),
    case("RateLimitError HTTP 429", clients.stripe_call, 429),
    case("APIError HTTP 500", clients.stripe_call, 500),
    case("SMTPConnectError SMTP 421", clients.smtp, greeting=421),
    case("SMTPSenderRefused SMTP 451", clients.smtp, sender=451),
    case("SMTPRecipientsRefused SMTP 450", clients.smtp, 450),
    case("SMTPRecipientsRefused SMTP 450", clients.smtp, 550, 450),
    case("ApiError HTTP 429", clients.elastic, 429),
    case("BulkIndexError HTTP 429", clients.elastic_bulk, 201, 503, 429),
    case("BulkIndexError HTTP 503", clients.elastic_bulk, 503),
    case("ReadOnlyError", clients.redis_set, "READONLY"),
    case("TryAgainError", clients.redis_set, "TRYAGAIN"),
    case("ClusterDownError", clients.redis_set, "CLUSTERDOWN"),
    case("MasterDownError", clients.redis_set, "MASTERDOWN"),
    case("RetryError", clients.requests_out_of_retries),
    case("ClientPayloadError", clients.aiohttp_get, 200, {"Content-Length": 1000}),
    case("ClientResponseError HTTP 502", clients.aiohttp_get, 502),
    case(
        "OperationFailure MongoDB 112 label TransientTransactionError",
        mongodb,
        112,
        "TransientTransactionError",
    ),
]

LASTING = [
    case("ClientError AWS InvalidParameterValue HTTP 400", clients.ses, "InvalidParameterValue"),
    case("ClientError HTTP 400", clients.ses, f"No user {clients.PRIVATE}"),
    case("ClientError AWS ValidationException HTTP 400", clients.dynamodb, "ValidationException"),
    case("_InactiveRpcError gRPC INVALID_ARGUMENT", clients.grpc_call, "INVALID_ARGUMENT"),
    case("AioRpcError gRPC NOT_FOUND", clients.grpc_async_call, "NOT_FOUND"),
    case("AlreadyExists gRPC ALREADY_EXISTS HTTP 409", clients.google_grpc, "ALREADY_EXISTS"),
    case("MethodNotImplemented gRPC UNIMPLEMENTED HTTP 501", clients.google_grpc, "UNIMPLEMENTED"),
    case("HttpError Google forbidden HTTP 403", clients.google_discovery, 403, "forbidden"),
    case("CardError HTTP 402", clients.stripe_call, 402),
    case("SMTPConnectError SMTP 554", clients.smtp, greeting=554),
    case("SMTPRecipientsRefused SMTP 550", clients.smtp, 550),
    case("BadRequestError HTTP 400", clients.elastic, 400),
    case("BulkIndexError HTTP 400", clients.elastic_bulk, 429, 400),
    case("BulkIndexError HTTP 501", clients.elastic_bulk, 429, 501),
    case("ResponseError", clients.redis_set, "WRONGTYPE"),
    case("ClientResponseError HTTP 501", clients.aiohttp_get, 501),
    case("OperationFailure MongoDB 121", mongodb, 121),
]


@pytest.mark.parametrize(("make", "expected"), TRANSIENT)
def test_transient(make, expected):
    error = make()
    assert (signature(error), looks_transient(error)) == (expected, True)


@pytest.mark.parametrize(("make", "expected"), LASTING)
def test_not_transient(make, expected):
    error = make()
    assert (signature(error), looks_transient(error)) == (expected, False)


@pytest.mark.parametrize(
    "make", [clients.elastic, clients.google_discovery, clients.stripe_call, clients.aiohttp_get]
)
@pytest.mark.parametrize("headers", [{"Retry-After": "7"}, {"retry-after-ms": "7000"}])
def test_a_header_that_asks_for_a_wait_is_read_and_makes_any_status_transient(make, headers):
    error = make(403, headers=headers)
    assert (retry_after(error, now=0), looks_transient(error)) == (7, True)


def through_psycopg(url, query, values):
    with psycopg.connect(url) as connection:
        connection.execute(query, values)


def through_django(url, query, values):
    """By the wrapper with which Django's cursors turn a driver's errors into Django's."""

    class Backend:
        Database = psycopg

    with django.db.utils.DatabaseErrorWrapper(Backend()):
        through_psycopg(url, query, values)


def through_sqlalchemy(url, query, values):
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(url), poolclass=sqlalchemy.NullPool
    )
    with engine.connect() as connection:
        connection.exec_driver_sql(query, values)


def failing_with(state):
    return f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$"


@pytest.mark.parametrize("run", [through_psycopg, through_django, through_sqlalchemy])
def test_postgresql_errors_are_told_apart_under_any_wrapper(postgres_database, run):
    def diagnosed(query, values=()):
        error = raised(run, postgres_database, query, values)
        return signature(error).partition(" ")[2], looks_transient(error)

    assert diagnosed(failing_with("40P01")) == ("SQLSTATE 40P01", True)
    assert diagnosed(failing_with("54000")) == ("SQLSTATE 54000", False)
    assert diagnosed("SET TRANSACTION READ ONLY; CREATE TABLE t ()") == ("SQLSTATE 25006", True)
    too_many = (None,) * 65_536
    assert diagnosed(f"SELECT ARRAY[{','.join(['%s'] * len(too_many))}]", too_many) == ("", False)


def test_a_connection_that_psycopg2_has_lost_is_transient(postgres_database):
    connection = psycopg2.connect(postgres_database)
    error = raised(connection.cursor().execute, "SELECT pg_terminate_backend(pg_backend_pid())")
    connection.close()
    assert looks_transient(error)


def test_no_client_library_is_imported():
    script = "import sys, thresher.core.diagnosis; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    libraries = "aiohttp botocore elasticsearch google grpc pymongo redis requests smtplib stripe"
    assert not set(modules) & set(libraries.split())
