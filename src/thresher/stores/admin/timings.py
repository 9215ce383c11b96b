"""How long each queue's calls take and its messages wait, over the last hour.

Percentiles of several workers cannot be added up, so they store counts, in buckets a fifth apart.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from msgspec import Struct

from thresher.stores.protocol import Database, Transaction

SHORTEST, PER_DOUBLING = 1e-4, 4
MINUTES, RECENT_MINUTES = 60, 15

Timed = Literal["call", "wait"]


@dataclass(frozen=True)
class Timing:
    """In seconds, each to within a tenth."""

    median: float
    p95: float


class _Count(Struct):
    minute: int
    queue: str
    kind: str
    bucket: int
    count: int


def bucket_of(seconds: float) -> int:
    return round(PER_DOUBLING * math.log2(max(seconds, SHORTEST) / SHORTEST))


def add(tx: Transaction, counts: Mapping[tuple[str, Timed, int], int]) -> None:
    """By queue, kind and bucket. Workers that lock in the same order cannot deadlock."""
    tx.send_many("add_timings", [_Count(_minute(tx), *key, counts[key]) for key in sorted(counts)])


def trim(tx: Transaction) -> None:
    tx.send("trim_timings", minute=_minute(tx) - MINUTES)


def recent(tx: Transaction) -> dict[tuple[str, Timed], Timing]:
    """By queue and kind."""
    return _summed(tx.run("recent_timings", minute=_minute(tx) - RECENT_MINUTES))


def by_minute(database: Database, queue: str) -> dict[tuple[int, Timed], Timing]:
    with database.read() as tx:
        return _summed(tx.run("timings_by_minute", queue=queue, minute=_minute(tx) - MINUTES))


def _minute(tx: Transaction) -> int:
    return int(tx.now // 60)


def _summed(records: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, Timed], Timing]:
    counts: dict[tuple[Any, Timed], Counter[int]] = defaultdict(Counter)
    for group, kind, bucket, count in records:
        counts[group, kind][bucket] += int(count)
    return {key: Timing(_share(its, 0.5), _share(its, 0.95)) for key, its in counts.items()}


def _share(counts: Counter[int], share: float) -> float:
    buckets, wanted = sorted(counts), share * counts.total()
    totals = zip(buckets, accumulate(map(counts.__getitem__, buckets)), strict=True)
    return SHORTEST * 2 ** (
        next(bucket for bucket, total in totals if total >= wanted) / PER_DOUBLING
    )
