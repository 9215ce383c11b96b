"""Durations and times, between the public form and the seconds used inside."""

import math
from datetime import UTC, datetime, timedelta

from thresher.core.errors import ConfigError

Duration = float | timedelta


def seconds(value: Duration, name: str, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    valid = isinstance(number, int | float) and math.isfinite(number) and number >= 0
    if not valid or (positive and number == 0):
        least = "above 0" if positive else "0 or more"
        raise ConfigError(f"{name} must be seconds or a timedelta, {least}; got {value!r}.")
    return float(number)


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def to_timestamp(moment: datetime, name: str) -> float:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigError(f"{name} must be an aware datetime, such as datetime.now(UTC).")
    return moment.timestamp()
