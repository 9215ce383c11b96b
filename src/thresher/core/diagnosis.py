"""What can be read from an error: whether it looks transient, what makes it the same as another,
and how long it asks to wait. What is known of each library is in `clients.py`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from typing import Any, NamedTuple

from thresher.core.clients import HEADERS, KNOWN, Code, Place, Transient


class _Finding(NamedTuple):
    """What one error says by itself, apart from its causes."""

    error: BaseException
    codes: list[str]
    transient: bool


def leaves(error: BaseException) -> list[BaseException]:
    """The error itself, or all that an exception group holds."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for part in error.exceptions for leaf in leaves(part)]
    return [error]


def causes(error: BaseException | None) -> list[BaseException]:
    """The error, and those that led to it."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return list(chain.values())


def signature(error: BaseException) -> str:
    """What two errors share if they are "the same": the class and any codes, as in `ApiError HTTP
    429`. The text is left out, because it usually names the message, and may be secret."""
    return min(map(_signature, leaves(error)))


def looks_transient(error: BaseException) -> bool:
    return any(_examine(cause).transient for cause in _all_causes(error))


def retry_after(error: BaseException, now: float) -> float:
    """The seconds that a `Retry-After` or `retry-after-ms` header asks for, or 0."""
    return max([0.0, *(wait for cause in _all_causes(error) for wait in _waits(cause, now))])


def _all_causes(error: BaseException) -> list[BaseException]:
    return [part for leaf in leaves(error) for cause in causes(leaf) for part in leaves(cause)]


def _signature(leaf: BaseException) -> str:
    """One class often wraps many errors, as Django's `OperationalError` does. So the codes are
    those of the nearest cause that looks transient, or else of the nearest that has any."""
    findings = [_examine(cause) for cause in _all_causes(leaf)]
    transient = [found for found in findings if found.transient]
    telling = (transient or [found for found in findings if found.codes] or findings)[0]
    named = [leaf] if telling.codes or telling.error is leaf else [leaf, telling.error]
    return " ".join([*(type(error).__name__[:100] for error in named), *telling.codes])


def _examine(error: BaseException) -> _Finding:
    codes: dict[str, str] = {}
    by_class = by_code = overruled = False
    for row in _rows(type(error).__mro__):
        if isinstance(row, Transient):
            by_class = True
        elif row.label not in codes and (code := _code(error, row)):
            codes[row.label] = f"{row.label} {code}"
            by_code |= bool(re.fullmatch(row.transient, code))
            overruled |= row.overrules_class
    transient = by_code or (by_class and not overruled)
    if not transient and list(_waits(error, now=0)):
        # The header is all that tells this error from a lasting one with the same status.
        return _Finding(error, ["Retry-After", *codes.values()], True)
    return _Finding(error, list(codes.values()), transient)


@lru_cache(maxsize=256)
def _rows(classes: tuple[type, ...]) -> list[Transient | Code]:
    names = [f"{cls.__module__}.{cls.__name__}" for cls in classes]
    return [row for row in KNOWN if any(re.search(row.classes, name) for name in names)]


def _code(error: BaseException, row: Code) -> str | None:
    for place in row.places:
        value = _read(error, place)
        if isinstance(row.valid, range):
            if isinstance(value, int) and int(value) in row.valid:
                return str(int(value))  # it may be an enum's member
        elif isinstance(value, str) and (match := re.fullmatch(row.valid, value)):
            return match[0]
    return None


def _waits(error: BaseException, now: float) -> Iterator[float]:
    for place in HEADERS:
        with suppress(Exception):  # no headers, no such header, or one that is not a time
            headers = {name.lower(): str(text) for name, text in _read(error, place).items()}
            yield _wait(headers, now)


def _wait(headers: dict[str, str], now: float) -> float:
    with suppress(KeyError, ValueError):  # where both are sent, this one is the more exact
        return float(headers["retry-after-ms"]) / 1000
    date = parsedate_tz(headers["retry-after"])
    return mktime_tz(date) - now if date else float(headers["retry-after"])


def _read(value: Any, place: Place) -> Any:
    """What is at that place, or None. A user's property may raise anything."""
    try:
        if callable(place):
            return place(value)
        for name in place.split("."):
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    except BaseException:
        return None
    return value
