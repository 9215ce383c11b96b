"""Which waiting rows make the next batches. `coalescing` has the same for `coalesce_by`."""

import math
from collections.abc import Mapping
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from thresher.core.handlers import AnyHandler
from thresher.core.messages import Hold, Members, Row

MAX_BYTES = 64 * 2**20

_expiry, _hold, _size = attrgetter("expires_at"), attrgetter("hold"), attrgetter("size")


class NewBatch(Struct, gc=False):
    rows: list[Row]
    items: list[Members]
    absorbed: tuple[str, ...] = ()  # keys whose suspect has joined

    def first(self, count: int) -> "NewBatch":
        """A batch of only so many of the items."""
        if count == len(self.items):
            return self
        kept = {seq for item in self.items[:count] for seq in item}
        rows = [row for row in self.rows if row.seq in kept]
        absorbed = {row.key for row in rows if row.key}.intersection(self.absorbed)
        return NewBatch(rows, self.items[:count], tuple(absorbed))


class Builder:
    """Fills batches from a scope's rows, until it has closed `most` of them.

    The batches may run at once, so no key is in two.
    """

    def __init__(self, handler: AnyHandler, size: int, most: int, now: float) -> None:
        self.closed: list[NewBatch] = []  # no further row can join these
        self.open = NewBatch([], [])
        self.blocked: list[Row] = []  # rows that must wait for their key
        self.expired: list[Row] = []
        self.promoting: list[Row] = []  # the older rows of their keys are to get their priority
        self.outdated: list[Row] = []  # a higher version of their key has been handled
        self.restless = 0  # rows whose key has not been quiet for `debounce`
        self.ripe_at: float | None = None  # when the first row that was too new may run
        self.expires_at = math.inf  # of the first row to expire in any batch
        self.bytes = 0
        self.stopped = False  # it takes no further row
        self.exhausted = False  # no further row can run now
        self._handler = handler
        self._max_weight = handler.max_weight
        self._size = size
        self._most = most
        self._now = now
        self._closed_keys: set[str | None] = set()  # their further rows must wait
        self._unheld_keys: set[str | None] = set()
        self._open_bytes = 0
        self._open_weight = 0.0

    @property
    def open_is_full(self) -> bool:
        return self._max_weight is not None and self._open_weight >= self._max_weight

    @property
    def passed_over(self) -> int:
        listed = len(self.blocked) + len(self.expired) + len(self.promoting) + len(self.outdated)
        return listed + self.restless

    @property
    def orphaned_keys(self) -> set[str | None]:
        """Keys whose oldest row is blocked behind nothing. A newer row held it back, and then
        became ready again without being settled."""
        taken = (row.key for batch in (*self.closed, self.open) for row in batch.rows)
        return self._unheld_keys and self._unheld_keys.difference(taken)

    def _slice(self, rows: list[Row]) -> bool:
        """The usual case, at a fraction of the cost: each row is an item, and may run."""
        if self._max_weight or self.bytes:
            return False
        size, rows = self._size, rows[: self._size * self._most]
        if self._handler.key_by and any(map(_hold, rows)):
            return False
        if (total := sum(map(_size, rows))) > MAX_BYTES or any(map(_expiry, rows)):
            return False
        items: list[Members] = [(row.seq,) for row in rows]
        whole = len(rows) - len(rows) % size
        self.closed = [
            NewBatch(rows[at : at + size], items[at : at + size]) for at in range(0, whole, size)
        ]
        self.open = NewBatch(rows[whole:], items[whole:])
        self.bytes, self._open_bytes = total, sum(map(_size, self.open.rows))
        self.stopped = len(self.closed) == self._most
        return True

    def _block(self, row: Row) -> None:
        self.blocked.append(row)
        self._closed_keys.add(row.key)
        if row.hold & ~Hold.NOT_ALONE == Hold.BEHIND:
            self._unheld_keys.add(row.key)

    def _expire(self, row: Row) -> None:
        self.expired.append(row)
        if row.hold:  # only this row may have shown that an older one stands before the key's next
            self._closed_keys.add(row.key)

    def _has_room(self, size: int, weight: float | None) -> bool:
        """An item that is too large for any batch has one to itself."""
        too_heavy = self._max_weight and self._open_weight + (weight or 0) > self._max_weight
        return not (self.open.rows and (too_heavy or self._open_bytes + size > MAX_BYTES))

    def _count(self, size: int, weight: float | None) -> None:
        """An item has joined the open batch."""
        self._open_bytes += size
        self._open_weight += weight or 0
        self.bytes += size
        if len(self.open.items) >= self._size:
            self._close()

    def _close(self) -> None:
        self.closed.append(self.open)
        self.open, self._open_bytes, self._open_weight = NewBatch([], []), 0, 0.0
        self.stopped = len(self.closed) >= self._most or self.bytes > MAX_BYTES


class BatchBuilder(Builder):
    """Each row is an item. A batch is a prefix of the rows that may run, so no row overtakes an
    older one of its key."""

    def add(self, rows: list[Row]) -> None:
        """Rows in queue order."""
        keyed = self._handler.key_by
        if not (keyed and (self._most > 1 or self._closed_keys)) and self._slice(rows):
            return
        for row in rows:
            if row.expires_at and row.has_expired(self._now):
                self._expire(row)
            elif row.hold & Hold.BEHIND_LOWER:
                self.promoting.append(row)
                self._closed_keys.add(row.key)
            else:
                self._place(row)
                if self.stopped:
                    return

    def _place(self, row: Row) -> None:
        if row.hold or row.key in self._closed_keys:
            self._block(row)
        elif not self._has_room(row.size, row.weight):
            self._close()
            if not self.stopped:
                self._place(row)
        else:
            self.open.rows.append(row)
            self.open.items.append((row.seq,))
            if row.expires_at:
                self.expires_at = min(self.expires_at, row.expires_at)
            self._count(row.size, row.weight)

    def _close(self) -> None:
        if self._handler.key_by:
            self._closed_keys.update([row.key for row in self.open.rows if row.key is not None])
        super()._close()


def weights(items: list[Members], rows: list[Row]) -> list[float]:
    """An item weighs what its last member does, because the handler is given that one."""
    by_seq = {row.seq: row.weight for row in rows}
    return [by_seq[item[-1]] or 0 for item in items]


def count_within_size(items: list[Members], handler: AnyHandler) -> int:
    """How many of the items, from the left, one call may take. A batcher's `size` is in members."""
    totals = accumulate(len(item) if handler.batcher else 1 for item in items)
    return max(1, sum(total <= handler.size for total in totals))


def still_fits(items: list[Members], keys: Mapping[int, str], handler: AnyHandler) -> bool:
    """Whether a stored batch suits the handler, whose options a deploy may have changed.

    An item's last member stands for the others only if they are coalesced by one key.
    """
    if handler.batcher:
        return sum(map(len, items)) <= handler.size
    merged = ({keys.get(seq) for seq in item} for item in items if len(item) > 1)
    coalesced = all(handler.coalesce_by and len(own) == 1 and None not in own for own in merged)
    last_keys = [keys[item[-1]] for item in items if item[-1] in keys]
    distinct = not handler.coalesce_by or len(set(last_keys)) == len(last_keys)
    return coalesced and distinct and len(items) <= handler.size
