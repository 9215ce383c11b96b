"""What a person has written, in a file or as a corrected body, as a message or a clear error."""

from typing import Any

import msgspec

from thresher.core.codec import (
    MAX_BODY,
    MAX_DEPTH,
    Codec,
)
from thresher.core.codec.fitting import PARSER, Fitting
from thresher.core.errors import (
    MessageError,
    error_text,
)


def to_message(
    value: Any, codec: Codec, ignore_unknown: bool = False, decimal: str | None = "."
) -> Any:
    """The message in a parsed value. Unknown keys are refused, and text takes its field's type."""
    fitting = Fitting(ignore_unknown, decimal)
    try:
        return codec.read(msgspec.json.encode(fitting.fit(codec.annotation, value)))
    except MessageError:
        raise
    except RecursionError as error:
        raise not_json(error) from None
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        cause = " ".join(error_text(error).split())
        advice = [text for path, text in fitting.advice.items() if f"`{path}`" in cause]
        raise MessageError(". ".join([f"not a valid {codec.name}: {cause}", *advice[:1]])) from None


def read_body(body: bytes, codec: Codec) -> Any:
    """The message in one JSON value that a person wrote, as `to_message` reads it."""
    if len(body) > MAX_BODY:
        raise too_large()
    text = body.decode("utf-8-sig", "surrogateescape")
    check_text(text)
    try:
        value = PARSER.decode(text)
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None
    return to_message(value, codec)


class NotText(MessageError):
    """Some bytes could not be decoded."""


def check_text(text: str) -> None:
    """For text that was decoded with `surrogateescape`."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise NotText("it is not UTF-8. Save it as UTF-8") from None


def not_json(error: Exception) -> MessageError:
    if isinstance(error, MessageError):  # the parser's hook has said what is wrong
        return error
    if isinstance(error, RecursionError):
        return MessageError(f"it is nested too deeply. The limit is {MAX_DEPTH} levels")
    cause = getattr(error, "msg", "a number is too long")
    return MessageError(f"it is not JSON: {cause.removesuffix(' at')}")


def too_large() -> MessageError:
    return MessageError(f"it is over the limit of {MAX_BODY >> 20} MiB")
