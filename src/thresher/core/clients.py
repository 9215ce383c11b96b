"""What Thresher knows of client libraries' errors: the table `KNOWN`, and where headers are kept.

No library is imported. A row names classes by a pattern, which is searched for in `module.Class`
of the error's class and of each of its bases. To teach Thresher a library, add a row here, a case
to tests/policy/test_client_errors.py, and a line to docs/errors.md.
"""

import errno
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# A dotted path of attributes and keys, or a function of the error. Either may fail.
Place = str | Callable[[Any], object]


@dataclass(frozen=True)
class Transient:
    """Classes whose errors look transient, with no need of a code."""

    classes: str


@dataclass(frozen=True)
class Code:
    """Where some classes keep a code, and which of its values look transient."""

    label: str
    classes: str
    places: Sequence[Place]
    # Codes are stored and logged, so a value that is out of this range, or does not match this
    # pattern, is no code: it may be private text.
    valid: range | str
    transient: str = ""
    overrules_class: bool = False


ANY_CLASS = ""
WORD = r"[A-Za-z][A-Za-z0-9_.]{0,63}"
STATUSES = range(100, 600)
TRANSIENT_STATUS = r"408|429|(?!501|505)5.."  # those two say that the server never can


def _http(classes: str, *places: Place) -> Code:
    return Code("HTTP", classes, places, valid=STATUSES, transient=TRANSIENT_STATUS)


def _psycopg_without_answer(error: Exception) -> str | None:
    """psycopg raises a bare `OperationalError` when it has no answer from the server. It does so
    too for a query with more parameters than it can send, which only the text tells apart."""
    bare = type(error).__name__ == "OperationalError"
    return "none" if bare and "between 0 and 65535" not in str(error) else None


def _mildest_refusal(error: Any) -> object:
    """A mail goes out once any of its recipients is accepted."""
    return min(code for code, _ in error.recipients.values())


def _worst_item_status(error: Any) -> object:
    """A bulk call passes only once all of its items do."""
    statuses = [result["status"] for item in error.errors for result in item.values()]
    lasting = [status for status in statuses if not re.fullmatch(TRANSIENT_STATUS, str(status))]
    return min(lasting or statuses)


def _mongodb_label(error: Any) -> object:
    return next(filter(error.has_error_label, ["TransientTransactionError", "RetryableWriteError"]))


# Of the rows with one label, the first that finds a code counts. The HTTP rows come last, because
# policy/throttling.py knows a rate limit by a signature that ends in "HTTP 429".
KNOWN: Sequence[Transient | Code] = (
    # Networks and timeouts, in any library. `\w*$` keeps a module's name from matching.
    Transient(r"(Timed?[Oo]ut|DeadlineExceeded|Deadlock|Disconnect|NetworkError)\w*$"),
    Transient(r"Connect(ion)?(Error|Failure|Lost|Closed|Loss)\w*$"),
    Transient(r"(RemoteProtocolError|IncompleteRead|SSLEOFError)\w*$|\.gaierror$"),
    Code(
        "errno",
        r"^builtins\.OSError$",
        [lambda error: errno.errorcode[error.errno]],
        valid=WORD,
        transient="ENETDOWN|ENETUNREACH|ENETRESET|EHOSTDOWN|EHOSTUNREACH",
    ),
    # Databases
    Code(
        "SQLSTATE",
        ANY_CLASS,
        ["sqlstate", "pgcode"],
        valid="[0-9A-Z]{5}",
        # 25006 is a write to a server that a failover has made a standby.
        transient="08...|25006|40001|40P01|53300|55P03|57014|57P0[123]",
    ),
    Code("SQLSTATE", r"^psycopg", [_psycopg_without_answer], valid="none", transient="none"),
    Code("SQLite", ANY_CLASS, ["sqlite_errorname"], valid=WORD, transient="SQLITE_(BUSY|LOCKED).*"),
    Code(
        "MySQL",
        r"\.OperationalError$",
        [lambda error: error.args[0]],
        valid=range(1000, 10_000),
        transient="1040|1205|1213|2002|2003|2006|2013",
    ),
    Code("MongoDB", r"^pymongo\.", ["code"], valid=range(1, 2**31)),
    Code("label", r"^pymongo\.", [_mongodb_label], valid=WORD, transient=".+"),
    Transient(r"^redis\..*\.(ReadOnly|TryAgain|ClusterDown|MasterDown)Error$"),
    # Services
    Code(
        "AWS",
        r"^botocore\.",
        ["response.Error.Code"],
        valid=WORD,
        transient=r".*Throttl.*|SlowDown|TooManyRequestsException|RequestTimeout(Exception)?"
        r"|ProvisionedThroughputExceededException|(Request|Bandwidth)LimitExceeded"
        r"|LimitExceededException|PriorRequestNotComplete|TransactionInProgressException",
    ),
    Code(
        "gRPC",
        r"^grpc\.RpcError$|^google\.api_core\.",
        ["grpc_status_code.name", lambda error: error.code().name],
        valid=WORD,
        transient="UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|ABORTED",
    ),
    Code(  # Gmail, Drive and BigQuery throttle with HTTP 403
        "Google",
        r"^googleapiclient\.|^google\.api_core\.",
        [lambda error: error.error_details[0]["reason"], lambda error: error.errors[0]["reason"]],
        valid=WORD,
        transient="rateLimitExceeded|userRateLimitExceeded|RATE_LIMIT_EXCEEDED",
    ),
    Code(
        "SMTP",
        r"^smtplib\.",
        ["smtp_code", _mildest_refusal],
        valid=STATUSES,
        transient="4..",
        overrules_class=True,  # an SMTPConnectError may be a refusal for good
    ),
    # HTTP
    Transient(r"^requests\..*\.RetryError$|^aiohttp\..*\.ClientPayloadError$"),
    _http(ANY_CLASS, "status_code", "status", "response.status_code", "response.status"),
    _http(ANY_CLASS, "http_status"),  # stripe
    _http(ANY_CLASS, "response.ResponseMetadata.HTTPStatusCode"),  # botocore
    _http(r"HTTP\w*$|^google\.api_core\.", "code"),
    _http(r"\.BulkIndexError$", _worst_item_status),  # elasticsearch
)

HEADERS: Sequence[Place] = (
    "headers",
    "response.headers",
    "response.ResponseMetadata.HTTPHeaders",  # botocore
    "meta.headers",  # elasticsearch
    "resp",  # googleapiclient
)
