"""Why a message would not come back as it was, in words."""

import json
import math
import reprlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from thresher.core.codec import classes
from thresher.core.codec.writing import NoForm
from thresher.core.errors import error_text

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def difference(sent: Any, got: Any, path: str) -> str | None:
    """Name the first part that differs. This also compares classes that have no `__eq__`."""
    if type(sent) is not type(got):
        if sent == got or _comparable(sent) == _comparable(got):
            return None
        return _unstorable(sent, path) or _retyped(sent, got, path)
    if classes.is_model(type(sent)) and sent.__pydantic_private__ != got.__pydantic_private__:
        return f"{path} has a private attribute, which pydantic does not write. Make it a field"
    ours, theirs = _comparable_parts(sent), _comparable_parts(got)
    if ours.keys() != theirs.keys():
        lost = [key for key in ours if key not in theirs]
        if lost and isinstance(sent, dict):
            return (
                f"{path} would lose the key {reprlib.repr(lost[0])}. JSON's keys are text, so "
                "use str keys or annotate their type"
            )
        return f"{path} would come back with {len(theirs):,} parts, not {len(ours):,}"
    for key, part in ours.items():
        if found := difference(part, theirs[key], _step(sent, key, path)):
            if classes.is_pydantic(type(sent)) and _is_excluded(type(sent), key):
                return f"{path}.{key} has exclude=True, so pydantic does not write it. Remove that"
            return found
    if ours or classes.has_fields(type(sent)) or _comparable(sent) == _comparable(got):
        return None
    return _unstorable(sent, path) or (
        f"{path} would come back with another value. Decoding runs its class's validators and "
        "post-init again, so they must leave their own result as it is"
    )


def failure(message: Any, error: Exception, name: str) -> str:
    """Explain an error that encoding the message, or decoding it again, has raised."""
    text = error_text(error)
    for path, value in _within(message, name):
        if _is_behind(value, error, text) and (found := _unstorable(value, path)):
            return found
        if isinstance(error, NoForm) and value is error.value:
            return f"{text}, at {path}. Convert it to text, numbers, lists or a class with fields"
    return text.rstrip(".")


def constant_in(body: bytes) -> str | None:
    """The first of NaN, Infinity and -Infinity in what is otherwise JSON."""
    found: list[str] = []
    try:
        json.loads(body, parse_constant=found.append)
    except (ValueError, RecursionError):
        return None
    return next(iter(found), None)


def _is_behind(value: Any, error: Exception, text: str) -> bool:
    """A class may well store a secret or an infinity its own way, and fail of something else."""
    if isinstance(error, NoForm):
        return value is error.value
    if isinstance(value, str):
        return "surrogate" in text
    return "*****" in text if _is_secret(value) else "null" in text or "None" in text


def _unstorable(value: Any, path: str) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"{path} is {'NaN' if math.isnan(value) else 'infinite'}, which JSON lacks. Use None"
    if isinstance(value, Decimal) and value.is_nan():
        return f"{path} is NaN, which equals nothing. Use None"
    if isinstance(value, str) and any("\ud800" <= character <= "\udfff" for character in value):
        return f"{path} holds a lone surrogate, which UTF-8 lacks. Use bytes for what is not text"
    if isinstance(value, datetime) and (value.utcoffset() or timedelta()) % timedelta(minutes=1):
        return f"{path} has a UTC offset with seconds, which RFC 3339 lacks. Convert it to UTC"
    if _is_secret(value):
        return (
            f"{path} is a {type(value).__name__}, which hides its value when it is written. The "
            "store is not encrypted, so publish a reference to the secret, or else a plain value"
        )
    return None


def _retyped(sent: Any, got: Any, path: str) -> str:
    ours, theirs = type(sent).__name__, type(got).__name__
    fix = f"Give it a {theirs}, or name {ours} in its annotation"
    return f"{path} is a {ours} and would come back as {theirs}. {fix}"


def _is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def _is_excluded(cls: type, name: str) -> bool:
    return bool(getattr(classes.pydantic_fields(cls).get(name), "exclude", False))


def _comparable(value: Any) -> Any:
    """A time in the hour that a clock repeats or skips equals none in another zone. See PEP 495."""
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return datetime, value - _EPOCH
    if isinstance(value, tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, set | frozenset):
        return frozenset(map(_comparable, value))
    return value


def _comparable_parts(value: Any) -> dict[Any, Any]:
    parts = classes.parts(value)
    if isinstance(value, set | frozenset):
        parts = dict(enumerate(sorted(value, key=lambda part: repr(_comparable(part)))))
    return {_comparable(key): part for key, part in parts.items()}


def _step(holder: Any, key: Any, path: str) -> str:
    return f"{path}.{key}" if classes.has_fields(type(holder)) else f"{path}[{reprlib.repr(key)}]"


def _within(message: Any, name: str) -> Iterator[tuple[str, Any]]:
    seen, waiting = set(), [(name, message)]
    while waiting:
        path, value = waiting.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            parts = reversed(classes.parts(value).items())
            waiting += [(_step(value, key, path), part) for key, part in parts]
