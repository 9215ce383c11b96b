"""Which waiting rows make the next batch."""

from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple

from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Members, Row

MAX_BYTES = 64 * 2**20

_expiry = attrgetter("expires_at")


class Hold(NamedTuple):
    """What stands before a key's ready rows."""

    taken: bool  # it has rows in another batch, or rows that wait to retry
    first_blocked: tuple[float, int] | None  # the position of its oldest parked row
    suspect: list[Row] | None  # the rows of an idle suspect that a newer value may replace


class Former:
    """Takes rows in queue order until the batch is full.

    A batch is a prefix of the rows that may run, so no row overtakes an older one of its key.
    """

    def __init__(self, handler: AnyHandler, size: int, now: float) -> None:
        self.rows: list[Row] = []
        self.items: list[list[int]] = []
        self.blocked: list[int] = []
        self.expired: list[Row] = []
        self.absorbed: list[str] = []  # keys whose suspect has joined
        self.closed = False  # no further row can join
        self.exhausted = False  # no further row is ready
        self._coalesce = handler.coalesce_by is not None
        self.wanted = size + self._coalesce  # one more row shows whether it closes
        self._max_weight = handler.max_weight
        self._size = size
        self._now = now
        self._bytes = 0
        self._weight = 0.0
        self._untaken: set[str | None] = set()
        self._item_of: dict[str | None, list[int]] = {}
        self._weight_of: dict[str | None, float] = {}

    @property
    def full(self) -> bool:
        heavy = self._max_weight is not None and self._weight >= self._max_weight
        return self.closed or heavy or len(self.items) >= self._size

    @property
    def passed(self) -> int:
        return len(self.blocked) + len(self.expired)

    @property
    def stranded(self) -> set[str | None]:
        """Keys whose oldest row is parked behind nothing. A newer row held it back, and then
        became ready again without being settled."""
        return self._untaken and self._untaken - {row.key for row in self.rows}

    def add(self, rows: list[Row], holds: Mapping[str | None, Hold]) -> None:
        if not (holds or self._coalesce or self._max_weight) and self._add_all(rows):
            return
        items, taken, item_of = self.items, self.rows, self._item_of
        for row in rows:
            if row.expires_at and row.has_expired(self._now):
                self.expired.append(row)
                continue
            older = None
            if holds and (hold := holds.get(row.key)):
                if self._is_held_back(row, hold):
                    self.blocked.append(row.seq)
                    if not hold.taken:
                        self._untaken.add(row.key)
                    continue
                older = hold.suspect
            item = item_of.get(row.key) if item_of else None
            self._bytes += row.size
            if taken and (
                (item is None and len(items) >= self._size)
                or len(taken) >= MAX_MEMBERS
                or self._bytes > MAX_BYTES
            ):
                self.closed = True
                return
            if self._max_weight is not None and not self._add_weight(row, self._max_weight):
                self.closed = True
                return
            if item is not None:
                item.append(row.seq)
            else:
                item = self._absorb(row, older) if older else [row.seq]
                items.append(item)
                if self._coalesce and row.key is not None:
                    item_of[row.key] = item
            taken.append(row)
        # A coalesced batch of `size` items still has room for newer values of its keys.
        self.closed = not self._coalesce and len(items) >= self._size

    def _add_all(self, rows: list[Row]) -> bool:
        """The usual case, at a third of the cost: every row fits, and is an item."""
        size = self._bytes + _bytes(rows)
        room = self._size - len(self.items)
        if len(rows) > room or size > MAX_BYTES or any(map(_expiry, rows)):
            return False
        self.rows += rows
        self.items += [[row.seq] for row in rows]
        self._bytes, self.closed = size, len(rows) == room
        return True

    def _is_held_back(self, row: Row, hold: Hold) -> bool:
        if hold.first_blocked is not None and hold.first_blocked < (row.place, row.seq):
            return True
        if hold.suspect is None or row.key in self._item_of:
            return hold.taken and hold.suspect is None
        # Without this, a key whose every value fails would grow one item without bound.
        return 2 * len(hold.suspect) > MAX_MEMBERS or 2 * _bytes(hold.suspect) > MAX_BYTES

    def _absorb(self, row: Row, older: list[Row]) -> list[int]:
        assert row.key is not None
        self.absorbed.append(row.key)
        self.rows += older
        self._bytes += _bytes(older)
        return [member.seq for member in (*older, row)]

    def _add_weight(self, row: Row, max_weight: float) -> bool:
        replaces = row.key in self._item_of
        weight = self._weight + (row.weight or 0) - (self._weight_of[row.key] if replaces else 0)
        if weight > max_weight and len(self.items) > replaces:
            return False
        self._weight = weight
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
    return coalesced and len(items) <= handler.size


def _bytes(rows: list[Row]) -> int:
    return sum([row.size for row in rows])
