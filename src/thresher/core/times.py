"""Durations and times, between the public form and the seconds used inside."""

import sys
from datetime import UTC, datetime, timedelta

from thresher.core.errors import ConfigError, printable

Duration = float | timedelta

_LAST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def seconds(value: Duration, name: str, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    valid = isinstance(number, int | float) and 0 <= number <= sys.float_info.max
    if not valid or (positive and number == 0):
        least = "above 0" if positive else "0 or more"
        raise ConfigError(f"{name} must be seconds or a timedelta, {least}; got {shown(value)}.")
    return float(number)


def shown(value: object) -> str:
    """A wrong argument, for an error's text. `repr` raises for an int of many digits."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return "a number too large for a float"
    return printable(repr(value), 100)


def to_datetime(timestamp: float) -> datetime:
    """A wait may end after the last year that a `datetime` can hold."""
    return datetime.fromtimestamp(min(timestamp, _LAST), UTC)


def to_timestamp(moment: datetime, name: str) -> float:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigError(f"{name} must be an aware datetime, such as datetime.now(UTC).")
    return moment.timestamp()
