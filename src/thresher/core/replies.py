"""The reply that a request gets."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from thresher.core.codec import MAX_BODY, causes, classes, writing
from thresher.core.errors import storable


class Reply(Struct, frozen=True, gc=False):
    body: str  # JSON: the handler's value, or a `Failure`
    failed: int = 0


class Failure(Struct, omit_defaults=True):
    """The fields of `RequestFailed`. `reason` completes "The request failed: ..."."""

    reason: str
    handled: bool = False
    error_type: str = ""
    error: str = ""


NONE = Reply("null")


class Replies(dict[int, Reply]):
    """By `seq`, what the requests of a call get if they are handled."""

    def __init__(self, asked: Iterable[int], redacting: bool) -> None:
        super().__init__(dict.fromkeys(asked, NONE))
        self.redacting = redacting  # then no reply has an error's text


def failed(reason: str, handled: bool = False, error_type: str = "", error: str = "") -> Reply:
    return Reply(msgspec.json.encode(Failure(reason, handled, error_type, error)).decode(), 1)


def encode(value: Any, redacting: bool) -> Reply:
    """It never raises. The handler's work is done, and to fail the call would repeat it."""
    try:
        body = (writing.by_msgspec if _is_flat(value) else writing.by_own_rules)(value)
        if len(body) > MAX_BODY:
            cause = (
                f"it takes {len(body):,} bytes, over the limit of {MAX_BODY >> 20} MiB. Keep the "
                "data elsewhere and reply with a reference to it"
            )
        elif (b"null" in body or b"*****" in body) and _loses_a_value(value):
            cause = "it holds NaN, an infinity or a secret, which JSON would replace"
        else:
            return Reply(body.decode())
    except RecursionError:
        cause = "it is nested too deeply, or contains itself"
    except Exception as error:  # its text may quote the value
        cause = type(error).__name__ if redacting else causes.failure(value, error, "reply")
    return failed(f"it was handled, but its reply cannot be stored: {storable(cause, 500)}", True)


def _is_flat(value: Any) -> bool:
    """The usual reply is a score or a vector, which needs no walk in Python."""
    if type(value) is list:
        return classes.SCALARS.issuperset(map(type, value))
    return type(value) in classes.SCALARS


def _loses_a_value(value: Any) -> bool:
    if type(value) in classes.SCALARS:
        return type(value) is float and not math.isfinite(value)
    is_secret = hasattr(type(value), "get_secret_value")
    return is_secret or any(map(_loses_a_value, classes.parts(value).values()))
