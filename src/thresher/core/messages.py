"""A message in each of its forms: about to be stored, stored, in a batch, and dead."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Any, Generic, TypeAlias, TypeVar

from msgspec import Struct

from thresher.core.times import Duration

T = TypeVar("T")
PerMessage: TypeAlias = T | Callable[[Any], T | None] | None
Headers = Mapping[str, str]

# The failure policy knows an item by the `seq`s of its members. Unlike a list, a tuple of numbers
# drops out of the garbage collector's sight.
Members = tuple[int, ...]
# A row's place in its queue: its `sort_time` and `seq`.
Position = tuple[float, int]
FRONT: Position = (-1e300, 0)  # before every row
position = attrgetter("sort_time", "seq")


class Hold:
    """What stands before a ready row of a key. `Row.hold` is the sum of those that apply."""

    TAKEN = 1  # the key has rows in another batch, or rows that wait to retry
    BEHIND = 2  # the key's previous row is blocked
    SUSPECT = 4  # what has taken the key is a suspect that a newer value may replace
    BEHIND_LOWER = 8  # the key's previous row has a lower priority
    BEHIND_UNREAD = 16  # it is not among the rows that were read, for any other reason
    NOT_ALONE = 32  # under `coalesce_by`, the key has other rows, older or newer


class PublishOptions(Struct, gc=False):
    """What `publish` takes beside its message."""

    tenant: PerMessage[str] = None
    id: PerMessage[str] = None
    delay: Duration | None = None
    at: datetime | None = None
    priority: int = 0
    expires_in: Duration | None = None
    headers: PerMessage[Headers] = None
    bundles: str | None = None


class Draft(Struct, gc=False, omit_defaults=True):
    """One handler's copy of a message, encoded and ready to store."""

    queue: str
    scope: str
    id: str
    kind: str
    body: bytes
    key: str | None = None
    weight: float | None = None
    headers: str | None = None
    dedupe_key: str | None = None  # the class, tenant and id, if repeats are to be dropped
    delay: float | None = None
    expires_in: float | None = None
    sent_at: float | None = None  # set by a replay; otherwise the store's clock gives it
    ordered: int | None = None  # 1 if its key is an `order_by` key
    priority: int = 0
    at: float | None = None  # in place of `delay`
    version: str | None = None
    reply_to: str | None = None  # of a request: its reply's address, and the seconds to keep that
    bundles: str | None = None  # the `ref`s of those that it is in, with spaces between


class Row(Struct, gc=False):
    """A stored message. `seq` names it in the store."""

    seq: int
    sort_time: float
    id: str
    kind: str
    sent_at: float
    attempts: int  # calls that have ended
    body: bytes
    size: int
    # A plain row has none of the rest.
    key: str | None = None
    weight: float | None = None
    headers: str | None = None
    dedupe_key: str | None = None
    reply_to: str | None = None
    expires_at: float | None = None
    bundles: str | None = None
    failing_since: float | None = None
    last_call: str | None = None  # see `repeated_call`
    ordered: int | None = None  # such a row is never coalesced, whatever its handler has become
    hold: int = 0
    version: str | None = None
    handled_version: str | None = None  # the highest that its key has lately had handled

    def arrived_at(self, now: float) -> float:
        """When it joined the queue. That is its sort time, unless the clock has been ahead: sort
        times do not follow it back. A row from that very time counts as old."""
        if self.sort_time <= now + 1:
            return self.sort_time
        return self.sent_at if self.sent_at <= now + 1 else 0

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class Stub(Struct, gc=False):
    """As much of a row as it takes to end it."""

    seq: int
    id: str
    key: str | None
    dedupe_key: str | None
    reply_to: str | None
    sent_at: float
    expires_at: float | None
    attempts: int
    bundles: str | None


def repeated_call(rows: Sequence[Row]) -> str | None:
    """The id of a call of exactly these rows, all of which its `Outcome` had run again.

    Such rows wait each by itself. `last_call` is that id, after how many they were.
    """
    if (last := rows[0].last_call) is None or any(row.last_call != last for row in rows):
        return None
    count, _, call_id = last.partition(" ")
    return call_id if int(count) == len(rows) else None


@dataclass(frozen=True, slots=True)
class Envelope(Generic[T]):
    """A member of a batch. `attempts` counts its calls, this one included."""

    id: str
    message: T
    attempts: int
    sent_at: datetime
    tenant: str | None
    headers: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Item(Generic[T]):
    """What a batcher makes: one value for the handler, and the members that share its fate."""

    value: T
    members: Sequence[Envelope[Any]]


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that was given up on. `message` is None if `body` does not decode."""

    id: str
    handler: str
    message: Any
    body: bytes
    tenant: str | None
    headers: Mapping[str, str]
    error_type: str
    error: str
    traceback: str
    attempts: int
    sent_at: datetime
    failed_at: datetime
    reason: str = ""  # why the failure was judged final


class DeadRow(Struct, gc=False):
    """A dead letter as it is stored."""

    queue: str
    scope: str
    tenant: str | None
    id: str
    kind: str
    key: str | None
    headers: str | None
    error_type: str
    error: str
    traceback: str
    reason: str
    attempts: int
    sent_at: float
    failed_at: float
    redacted: int
    body: bytes
    priority: int = 0
    version: str | None = None
    # Its `Position` in the queue that it left. A letter with none comes first.
    sort_time: float = 0
    seq: int = 0
    hidden: int = 0  # `on_dead_letter` failed, so its body and headers are not to be shown
    bundles: str | None = None
