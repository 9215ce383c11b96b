"""What `version_by` returns, as text that keeps every digit. A float would round a large int.

A number is stored as Python writes it, a time as its microseconds since 1970 followed by `e-6`, and
a tuple as a JSON list of its parts. Python writes no number with that ending.

Only versions of one kind are compared. Between two kinds, as between equals, the later one wins.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from thresher.core.errors import MessageError
from thresher.core.messages import DeadRow, Row
from thresher.core.times import shown

MAX_DIGITS = 100

R = TypeVar("R", bound=Row | DeadRow)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TOO_LARGE = 10**MAX_DIGITS
_MICROSECONDS = "e-6"


class Rank(NamedTuple):
    """A version, decoded. Values of one kind can be compared with each other."""

    kind: str
    value: Any


def encode_version(version: object) -> str:
    """A time without a zone is taken to be in UTC."""
    if isinstance(version, int) and abs(version) < _TOO_LARGE:
        return str(int(version))
    if isinstance(version, date):
        moment = version if isinstance(version, datetime) else datetime.combine(version, time())
        aware = moment if moment.utcoffset() is not None else moment.replace(tzinfo=UTC)
        return f"{(aware - _EPOCH) // timedelta(microseconds=1)}{_MICROSECONDS}"
    if isinstance(version, float | Decimal):
        text = repr(float(version)) if isinstance(version, float) else str(version)
        if len(text) <= MAX_DIGITS and Decimal(text).is_finite():
            return text
    if isinstance(version, tuple) and version:
        parts = map(encode_version, version)
        return f"[{','.join(part if part[0] == '[' else json.dumps(part) for part in parts)}]"
    raise MessageError(
        f"version_by returned {shown(version)}. Return a datetime, a date, a finite number of "
        f"up to {MAX_DIGITS} digits, or a tuple of those."
    )


def rank(version: str) -> Rank:
    return _rank(json.loads(version) if version[0] == "[" else version)


def _rank(version: str | list[Any]) -> Rank:
    if isinstance(version, str):
        return Rank("t" if version.endswith(_MICROSECONDS) else "n", Decimal(version))
    kinds, values = zip(*map(_rank, version), strict=True)
    # Numbers at the end do not change a tuple's kind, so (1, 2) is below (1, 2, 1).
    return Rank(f"({''.join(kinds).rstrip('n')})", values)


def is_lower(version: str | None, other: str | None) -> bool:
    """A message that was published before its handler had `version_by` has the lowest of all."""
    if version is None or other is None:
        return other is not None
    ours, theirs = rank(version), rank(other)
    return bool(ours.kind == theirs.kind and ours.value < theirs.value)


def by_version(rows: Iterable[R]) -> list[R]:
    """Reorder rows from queue order. The winner comes last, and stays last if others expire.

    That is the highest of its kind, and of several such the latest.
    """
    listed = list(rows)
    kinds = defaultdict(list)
    for turn, row in enumerate(listed):
        if row.version is not None:
            kind, value = rank(row.version)
            kinds[kind].append((value, turn))
    # A row that came after a higher one of its kind takes that one's turn, and goes just before it.
    order = []
    for ranked in kinds.values():
        turns = [turn for _, turn in sorted(ranked, reverse=True)]
        for below, (taken, own) in enumerate(zip(accumulate(turns, min), turns, strict=True)):
            order.append((taken, -below, own))
    versionless = [row for row in listed if row.version is None]
    return versionless + [listed[turn] for *_, turn in sorted(order)]


def is_outdated(row: Row) -> bool:
    return is_lower(row.version, row.handled_version)
