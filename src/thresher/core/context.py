"""What a handler can ask for beside its items: `BatchContext` and `Outcome`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic

from msgspec import Struct
from typing_extensions import TypeVar

from thresher.core.bundles import Bundle, NewBundle
from thresher.core.errors import ThresherError, error_text
from thresher.core.limits import MAX_COUNT
from thresher.core.messages import Draft, Envelope, PerMessage, PublishOptions
from thresher.core.rules import Death, Said
from thresher.core.times import Duration, seconds, shown

if TYPE_CHECKING:
    from thresher.core.routing import Router

MAX_CHECKPOINT = 2**20
_DEFERS_ALL = (
    "Outcome.defer puts all of a call's items aside, so none can be given a fate in that call. "
    "Do that when they come back."
)

T = TypeVar("T")
Message = TypeVar("Message", default=Any)
State = TypeVar("State", default=Any)


@dataclass(frozen=True)
class BatchContext(Generic[Message, State]):
    """Facts about a call. `id` is the same for as long as the batch stays whole.

    `BatchContext[Order, Clients]` tells a type checker what `members` and `state` hold.
    """

    id: str
    root_id: str
    handler: str
    attempt: int
    tenant: str | None
    group: Any
    priority: int
    state: State
    _members: Callable[[], tuple[Envelope[Message], ...]] = field(repr=False, compare=False)
    _stopping: Callable[[], bool] = field(default=bool, repr=False, compare=False)
    checkpoint: Any = None  # what `Outcome.defer` was last given

    @property
    def stopping(self) -> bool:
        """Whether a long call should end now: its worker has been told to stop, its `timeout` has
        passed or its lease is lost. To return would say that its items are handled, so raise."""
        return self._stopping()

    @property
    def members(self) -> tuple[Envelope[Message], ...]:
        """Every original message, coalesced or not, in queue order."""
        return self._members()


class Items:
    """The values that a call was given, looked up by identity."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self._positions: dict[int, list[int]] = {}

    def find(self, item: object, named_by: str) -> list[int]:
        if not self._positions:
            for position, value in enumerate(self._values):
                self._positions.setdefault(id(value), []).append(position)
        if id(item) not in self._positions:
            raise ThresherError(
                f"{named_by} named a {type(item).__name__} that is not an item of this call. "
                "Items match by identity: pass the object that the handler was given, not a copy."
            )
        return self._positions[id(item)]


class FollowUps(Struct, gc=False):
    parent: list[int]  # its positions, or none for the whole call
    drafts: list[Draft]
    bundle: NewBundle | None = None


class Told(Struct, gc=False):
    """What a handler has told its `Outcome`. Items are known by their position in the call."""

    said: dict[int, Said]
    follow_ups: list[FollowUps]
    weight: float | None = None
    deferral: tuple[float, str] | None = None  # the delay, and the checkpoint as JSON


class Outcome:
    """Fates and replies for single items, and follow-ups. They take effect if the call returns."""

    def __init__(
        self,
        items: Items,
        tenant: str | None,
        priority: int,
        router: "Router",
        reply: Callable[[list[int], object], None],
    ) -> None:
        self._items = items
        self._tenant = tenant
        self._priority = priority
        self._router = router
        self._reply = reply
        self._told = Told({}, [])
        self._closed = False

    def dead_letter(self, item: object, reason: str | BaseException) -> None:
        """Dead-letter this item. The others are handled."""
        self._say(item, Death(reason, "its handler dead-lettered it"), "Outcome.dead_letter")

    def fail(self, item: object, error: BaseException) -> None:
        """Treat this item as if a call with it alone had raised `error`. The others are handled."""
        if not isinstance(error, BaseException):
            raise ThresherError(
                f"Outcome.fail takes an exception, and got a {type(error).__name__}. Make one, as "
                "in outcome.fail(item, RuntimeError(text))."
            )
        self._say(item, error, "Outcome.fail")

    def retry(self, item: object, delay: Duration | None = None) -> None:
        """Run this item again after `delay`, or by default after a backoff."""
        self._say(item, None if delay is None else seconds(delay, "delay"), "Outcome.retry")

    def used(self, *, weight: float) -> None:
        """Charge the handler's limits this weight for the call, in place of its items' own.

        It counts even if the handler then raises.
        """
        self._check_open()
        if not (isinstance(weight, int | float) and 0 <= weight <= MAX_COUNT):
            raise ThresherError(f"Outcome.used takes a weight of 0 or more; got {shown(weight)}.")
        self._told.weight = weight

    def reply(self, item: object, value: object) -> None:
        """Give this value to each request that the item stands for. Other messages ignore it."""
        self._check_open()
        self._reply(self._items.find(item, "Outcome.reply"), value)

    def publish(
        self,
        message: object,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int | None = None,
        expires_in: Duration | None = None,
        headers: Mapping[str, str] | None = None,
        parent: object = None,
    ) -> str:
        """Publish in the transaction that settles this call. Tenant and priority are inherited.

        `parent` is the item that the message comes from. If that fails, or is to run again,
        nothing is published.
        """
        positions, tenant, priority = self._origin(parent, tenant, priority)
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        message_id, drafts = self._router.draft(message, options)
        self._told.follow_ups.append(FollowUps(positions, drafts))
        return message_id

    def publish_many(
        self,
        messages: Iterable[object],
        *,
        tenant: PerMessage[str] = None,
        id: PerMessage[str] = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int | None = None,
        expires_in: Duration | None = None,
        headers: PerMessage[Mapping[str, str]] = None,
        parent: object = None,
        bundle: Bundle | None = None,
    ) -> list[str]:
        """As `publish`, for each. A `bundle` is made inside the parent's, which wait for it.

        If its id turns out to be in use, the call fails with `BundleExists`.
        """
        positions, tenant, priority = self._origin(parent, tenant, priority)
        options, ids = (
            PublishOptions(tenant, id, delay, at, priority, expires_in, headers),
            list[str](),
        )
        self._router.check_many(messages, options)
        new, options = self._router.bundle(bundle, options)
        drafts = [draft for chunk in self._router.chunks(messages, options, ids) for draft in chunk]
        self._told.follow_ups.append(FollowUps(positions, drafts, new))
        return ids

    def defer(self, delay: Duration, checkpoint: object = None) -> None:
        """Put the whole call aside, at the cost of no attempt. After `delay` the same items come
        back, with this JSON value as `batch.checkpoint`.

        Items that go back in line lose the checkpoint. Under `order_by`, they are those behind an
        item that starts afresh, or behind a part that defers with a changed checkpoint, or behind a
        failing item if a batcher's items tie them to other keys. After a deploy, they are those
        over a lower `max_weight`, and all of a batch that `coalesce_by` now groups differently.
        After a crash, they are a part that had deferred, if an operator moves or trims it first.
        """
        self._check_open()
        if self._told.said:
            raise ThresherError(_DEFERS_ALL)
        self._told.deferral = seconds(delay, "delay"), _encode_checkpoint(checkpoint)

    def _origin(
        self, parent: object, tenant: T | None, priority: int | None
    ) -> tuple[list[int], T | str | None, int]:
        """A follow-up's parent, and its tenant and priority, which it may inherit."""
        self._check_open()
        return (
            [] if parent is None else self._items.find(parent, "Outcome.publish"),
            self._tenant if tenant is None else tenant,
            self._priority if priority is None else priority,
        )

    def _say(self, item: object, fate: Said, named_by: str) -> None:
        self._check_open()
        if self._told.deferral:
            raise ThresherError(_DEFERS_ALL)
        self._told.said.update(dict.fromkeys(self._items.find(item, named_by), fate))

    def _check_open(self) -> None:
        if self._closed:
            raise ThresherError("This Outcome's call has ended. Use it before the handler returns.")

    def _close(self) -> Told:
        # `_reply` leads back to the call, whose items would then wait for the garbage collector.
        self._closed, self._reply = True, lambda positions, value: None
        return self._told


def _encode_checkpoint(checkpoint: object) -> str:
    """The standard library's encoder refuses what would come back as text, such as a UUID."""
    try:
        text = json.dumps(checkpoint, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ThresherError(f"A checkpoint must be a JSON value: {error_text(error)}.") from None
    if len(text) > MAX_CHECKPOINT:
        raise ThresherError(
            f"This checkpoint takes {len(text):,} bytes, over the limit of 1 MiB. Keep the data "
            "elsewhere, and a reference to it here."
        )
    return text
