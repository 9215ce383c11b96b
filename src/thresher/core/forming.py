"""Which waiting rows make the next batches."""

import math
from collections.abc import Mapping
from operator import attrgetter

from msgspec import Struct

from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Hold, Members, Position, Row, position

MAX_BYTES = 64 * 2**20

_expiry, _hold, _size = attrgetter("expires_at"), attrgetter("hold"), attrgetter("size")


class NewBatch(Struct, gc=False):
    rows: list[Row]
    items: list[Members]
    absorbed: tuple[str, ...] = ()  # keys whose suspect has joined


class BatchBuilder:
    """Takes a scope's rows in queue order, until it has closed `most` batches.

    Each batch is a prefix of the rows that may run, so no row overtakes an older one of its key.
    The batches may run at once, so no key is in two. Keyed rows from `until` on are left alone.
    """

    def __init__(
        self, handler: AnyHandler, size: int, most: int, now: float, until: Position | None = None
    ) -> None:
        self.closed: list[NewBatch] = []  # no further row can join these
        self.open = NewBatch([], [])
        self.blocked: list[int] = []  # rows that must wait for their key
        self.expired: list[Row] = []
        self.expires_at = math.inf  # of the first row to expire in any batch
        self.bytes = 0
        self.stopped = False  # it takes no further row
        self.exhausted = False  # no further row can run now
        self._keyed = handler.key_by is not None
        self._coalesce = handler.coalesce_by is not None
        self._max_weight = handler.max_weight
        self._size = size
        self._most = most
        self._now = now
        self._until = until
        self._closed_keys: set[str | None] = set()
        self._unheld_keys: set[str | None] = set()
        self._open_bytes = 0
        self._open_weight = 0.0
        self._item_of: dict[str | None, Members] = {}
        self._weight_of: dict[str | None, float] = {}

    @property
    def open_is_full(self) -> bool:
        heavy = self._max_weight is not None and self._open_weight >= self._max_weight
        return heavy or len(self.open.items) >= self._size

    @property
    def passed_over(self) -> int:
        return len(self.blocked) + len(self.expired)

    @property
    def orphaned_keys(self) -> set[str | None]:
        """Keys whose oldest row is blocked behind nothing. A newer row held it back, and then
        became ready again without being settled."""
        taken = (row.key for batch in (*self.closed, self.open) for row in batch.rows)
        return self._unheld_keys and self._unheld_keys.difference(taken)

    def add(self, rows: list[Row], suspects: Mapping[str | None, list[Row]]) -> None:
        """`suspects` are the rows of idle suspects that a newer value of their key may replace."""
        if self._slice(rows):
            return
        for row in rows:
            if row.expires_at and row.has_expired(self._now):
                self.expired.append(row)
            elif self._until and row.key is not None and position(row) >= self._until:
                self.exhausted = True
                return
            else:
                while not (self.stopped or self._place(row, suspects)):
                    self._close()
                # A coalesced batch of `size` items still has room for newer values of its keys.
                if len(self.open.items) >= self._size and not self._coalesce:
                    self._close()
                if self.stopped:
                    return

    def _slice(self, rows: list[Row]) -> bool:
        """The usual case, at a fraction of the cost: each row is an item, and may run."""
        if self._coalesce or self._max_weight or self._until or self.bytes:
            return False
        size, rows = self._size, rows[: self._size * self._most]
        if self._keyed and (self._most > 1 or any(map(_hold, rows))):
            return False
        if (total := sum(map(_size, rows))) > MAX_BYTES or any(map(_expiry, rows)):
            return False
        items = [[row.seq] for row in rows]
        whole = len(rows) - len(rows) % size
        self.closed = [
            NewBatch(rows[at : at + size], items[at : at + size]) for at in range(0, whole, size)
        ]
        self.open = NewBatch(rows[whole:], items[whole:])
        self.bytes, self._open_bytes = total, sum(map(_size, self.open.rows))
        self.stopped = len(self.closed) == self._most
        return True

    def _place(self, row: Row, suspects: Mapping[str | None, list[Row]]) -> bool:
        """Put the row in the open batch, or pass it over. Says False if the batch has no room."""
        batch, key, older = self.open, row.key, None
        stands_alone = self._coalesce and row.ordered and key is not None
        if row.hold or key in self._closed_keys or (stands_alone and key in self._item_of):
            older = None if stands_alone else suspects.get(key)
            if self._must_wait(row, older):
                self.blocked.append(row.seq)
                if stands_alone:
                    self._closed_keys.add(key)
                if row.hold == Hold.BEHIND:
                    self._unheld_keys.add(key)
                return True
        item = self._item_of.get(key)
        if batch.rows and (
            (item is None and len(batch.items) >= self._size)
            or len(batch.rows) >= MAX_MEMBERS
            or self._open_bytes + row.size > MAX_BYTES
        ):
            return False
        if self._max_weight is not None and not self._add_weight(row, self._max_weight):
            return False
        if item is not None:
            item.append(row.seq)
        else:
            item = self._absorb(row, older) if older else [row.seq]
            batch.items.append(item)
            if stands_alone:  # the key's later rows wait for it
                self._closed_keys.add(key)
            elif self._coalesce and key is not None:
                self._item_of[key] = item
        batch.rows.append(row)
        self._open_bytes += row.size
        self.bytes += row.size
        if row.expires_at:
            self.expires_at = min(self.expires_at, row.expires_at)
        return True

    def _close(self) -> None:
        if self._keyed:
            self._closed_keys.update([row.key for row in self.open.rows if row.key is not None])
        self.closed.append(self.open)
        self.open, self._open_bytes, self._open_weight = NewBatch([], []), 0, 0.0
        self._item_of, self._weight_of = {}, {}
        self.stopped = len(self.closed) >= self._most or self.bytes > MAX_BYTES

    def _must_wait(self, row: Row, suspect: list[Row] | None) -> bool:
        if row.hold & Hold.BEHIND or suspect is None or row.key in self._closed_keys:
            return True
        if row.key in self._item_of:
            return False
        # Without this, a key whose every value fails would grow one item without bound.
        return 2 * len(suspect) > MAX_MEMBERS or 2 * sum(map(_size, suspect)) > MAX_BYTES

    def _absorb(self, row: Row, older: list[Row]) -> Members:
        assert row.key is not None
        self.open.absorbed += (row.key,)
        self.open.rows += older
        self._open_bytes += sum(map(_size, older))
        self.expires_at = min([self.expires_at, *filter(None, map(_expiry, older))])
        return [member.seq for member in (*older, row)]

    def _add_weight(self, row: Row, max_weight: float) -> bool:
        replaces = row.key in self._item_of
        weight = self._open_weight + (row.weight or 0) - self._weight_of.get(row.key, 0) * replaces
        if weight > max_weight and len(self.open.items) > replaces:
            return False
        self._open_weight = weight
        self._weight_of[row.key] = row.weight or 0
        return True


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
