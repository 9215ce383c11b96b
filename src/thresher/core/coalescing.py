"""Forming batches under `coalesce_by`, where an item is all the waiting rows of one key.

Keys go in the order of their oldest rows. The store reads the head of the queue, `choose` picks the
first row of each key there, the store gathers those keys' other rows from the whole backlog, and
`add` makes the items.
"""

from collections import deque
from collections.abc import Mapping
from itertools import accumulate, filterfalse, takewhile
from operator import attrgetter

from thresher.core.forming import MAX_BYTES, Builder
from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Hold, Row
from thresher.core.versions import by_version, is_outdated

_key, _size, _expiry = attrgetter("key"), attrgetter("size"), attrgetter("expires_at")
_ordered, _handled_version = attrgetter("ordered"), attrgetter("handled_version")


class Coalescer(Builder):
    def __init__(self, handler: AnyHandler, size: int, most: int, now: float) -> None:
        super().__init__(handler, size, most, now)
        self.gathered: set[str] = set()  # keys whose rows have all been looked at
        self.members = 0  # in all of its batches

    def choose(self, line: deque[Row]) -> list[Row]:
        """Take rows off the head of the line. Gives the first of each key that may yet fit."""
        if not (self._closed_keys or any(map(_handled_version, line))) and self._slice(list(line)):
            self.members = len(line)
            self.gathered.update(filter(None, map(_key, line)))
            line.clear()
            return []
        batches = self._most - len(self.closed)
        # Chosen keys may turn out to be outdated or expired. Choosing as many as have been passed
        # over so far doubles each read, so a long run of them takes few reads.
        count = max(batches * self._size - len(self.open.items), self.passed_over)
        weight = max(0, batches * (self._max_weight or 0) - self._open_weight)
        chosen: list[Row] = []
        while line and len(chosen) < count and weight >= 0:
            row = line.popleft()
            if row.key in self.gathered:
                continue
            if row.key in self._closed_keys or _must_wait(row):
                self._wait(row)
            else:
                chosen.append(row)
                weight -= (row.weight or 0) if self._max_weight else 0
                if row.key is not None:
                    (self._closed_keys if row.ordered else self.gathered).add(row.key)
        return chosen

    def keep_waiting(self, keys: set[str | None]) -> None:
        self._closed_keys |= keys

    def add(self, rows: list[Row], suspect: list[Row]) -> None:
        """Make an item of one key's rows, in queue order, and of the suspect that they replace."""
        if len(rows) > 1 or rows[0].expires_at or rows[0].handled_version:
            rows = self._runnable(rows)
        if not rows:
            return
        if rows[0].ordered:
            suspect = []
        members = [*suspect, *rows]
        if self._handler.version_by and len(members) > 1:
            members = by_version(members)
        size, weight = sum(map(_size, members)), members[-1].weight
        if not self._has_room(size, weight):
            self._close()
        if self.stopped:
            return
        self.open.rows += members
        self.open.items.append(tuple([row.seq for row in members]))
        if suspect and rows[0].key:
            self.open.absorbed += (rows[0].key,)
        self.expires_at = min([self.expires_at, *filter(None, map(_expiry, members))])
        self.members += len(members)
        self._count(size, weight)

    def stop(self) -> None:
        """The next key's rows would pass the cap on members."""
        if self.open.rows:
            self._close()
        self.stopped = True

    def _wait(self, row: Row) -> None:
        if row.has_expired(self._now):
            self._expire(row)
        else:
            self._block(row)

    def _runnable(self, rows: list[Row]) -> list[Row]:
        """The oldest rows that can be one item."""
        if any(map(_expiry, rows)):
            self.expired += [row for row in rows if row.has_expired(self._now)]
            rows = [row for row in rows if not row.has_expired(self._now)]
        if self._handler.version_by and any(map(_handled_version, rows)):
            self.outdated += filter(is_outdated, rows)
            rows = list(filterfalse(is_outdated, rows))
        if any(map(_ordered, rows)):  # published under `order_by`, so each must be seen
            rows = list(takewhile(lambda row: not row.ordered, rows)) or rows[:1]
        if sum(map(_size, rows)) > MAX_BYTES:
            fitting = sum(total <= MAX_BYTES for total in accumulate(map(_size, rows)))
            rows = rows[: max(1, fitting)]
        return rows


def too_large_to_replace(suspects: Mapping[str | None, list[Row]]) -> set[str | None]:
    """Without this, a key whose every value fails would grow one item without bound."""
    return {
        key
        for key, rows in suspects.items()
        if 2 * len(rows) > MAX_MEMBERS or 2 * sum(map(_size, rows)) > MAX_BYTES
    }


def _must_wait(row: Row) -> bool:
    """An older row of its key that is merely waiting is no obstacle: that is gathered too."""
    if row.ordered:
        return bool(row.hold & ~Hold.NOT_ALONE)
    return row.hold & (Hold.TAKEN | Hold.SUSPECT) == Hold.TAKEN
