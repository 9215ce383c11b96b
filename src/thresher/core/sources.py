"""The protocol that a broker implements to feed an app."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

import msgspec
from msgspec import Struct

from thresher.core.codec import codec_for
from thresher.core.codec.reading import by_own_rules
from thresher.core.errors import ConfigError, DecodeError, printable
from thresher.core.routing import check_priority
from thresher.core.signatures import choices


class Record(Struct, gc=False):
    """What a broker delivered.

    A record with the `id`, `stamp` and `body` of an earlier one is a redelivery, and is dropped.
    """

    body: bytes
    id: str | None = None  # the broker's own, if it has one. It becomes the message's id.
    headers: Mapping[Any, Any] | None = None  # of any type; they are stored as text
    stamp: str = ""  # tells apart different records that may share an id
    fault: str | None = None  # why this is no ordinary record, and is to be dead-lettered
    # If the broker keeps a log: a number that rises along it, and which log it is, if there are
    # several. Redeliveries are then dropped with one write for a fetch, not one for each record.
    # They must come ahead of new records, for old receipts are trimmed as the log moves on.
    position: int | None = None
    log: str = ""
    key: str | bytes | None = None  # what the broker routes or groups by, for `from_record`


class Received(NamedTuple):
    """A record as `from_record` gets it, which is the same when its dead letter is replayed."""

    body: bytes
    headers: dict[str, str]
    key: Any  # Kafka's is bytes. A routing key, a subject or a group id is a str. It may be None.


class Reader(Protocol):
    """One connection, used by one thread. After any method raises, it is closed and replaced.

    No method may wait for ever: raise if the broker does not answer.
    """

    def fetch(self, limit: int, wait: float) -> Sequence[Record]:
        """About `limit` records at most, in order. If there are none, wait `wait` seconds for one.

        A `limit` of 0 means that the store is full: keep the connection alive, ask the broker for
        nothing more, and return what it has sent already. Before a clean `close`, it is called
        so until it returns nothing.
        """

    def acknowledge(self) -> None:
        """All that the last `fetch` returned has been stored. It follows every `fetch`."""

    def caught_up(self) -> bool:
        """Whether all that the broker held at `open` is acknowledged, by any worker."""

    def close(self) -> None:
        """Disconnect. The broker is to deliver again what was not acknowledged."""


class SourceOptions(TypedDict, total=False):
    decode: Callable[[bytes], Any] | None
    from_record: Callable[[Received], Any] | None
    tenant_header: str | None
    priority: int
    max_pending: int
    name: str | None


class Source(ABC):
    """Where records come from. A subclass implements `open`. Building one opens nothing."""

    # Set it if the broker gives all records of a key to one consumer. Otherwise, when a handler
    # depends on order, workers take turns and only one of them fetches.
    partitioned = False
    # Set it if the broker may drop a record that is given back too often.
    counts_deliveries = False

    def __init__(
        self, address: str, message_type: Any, /, **options: Unpack[SourceOptions]
    ) -> None:
        """`address` is the default name. It is shown to people, so it must hold no password."""
        if unknown := options.keys() - SourceOptions.__optional_keys__:
            raise ConfigError(
                f"A source has no option {min(unknown)!r}. Every source takes "
                f"{', '.join(SourceOptions.__annotations__)}. Put the client's own in client={{}}."
            )
        self.name = printable(options.get("name") or address)
        self.classes: tuple[type, ...] = choices(message_type)
        self.tenant_header = options.get("tenant_header")
        self.priority = check_priority(options.get("priority", 0))
        self.max_pending = options.get("max_pending", 100_000)
        if not all(isinstance(cls, type) for cls in self.classes):
            raise ConfigError(f"{self.name}: message_type takes a class, or a union of classes.")
        if not isinstance(self.max_pending, int) or self.max_pending < 1:
            raise ConfigError(f"{self.name}: max_pending must be a whole number, 1 or more.")
        if not isinstance(self.tenant_header, str | None):
            raise ConfigError(f"{self.name}: tenant_header takes the name of a header.")
        decode = options.get("decode")
        if decode is not None and not callable(decode):
            raise ConfigError(f"{self.name}: decode takes a function from bytes to a message.")
        from_record = options.get("from_record")
        if from_record is not None and (decode or not callable(from_record)):
            raise ConfigError(
                f"{self.name}: from_record takes a function from a record to a message, in place "
                "of decode."
            )
        # Then a body is already in the form that the store keeps.
        self.plain = not (decode or from_record) and len(self.classes) == 1
        self._convert: Callable[[Record], Any]
        if from_record:
            self._convert = lambda r: from_record(Received(r.body, as_text(r.headers or {}), r.key))
        else:
            read = decode or self._json_decoder(message_type)
            self._convert = lambda record: read(record.body)

    @abstractmethod
    def open(self, lease: float, alone: bool) -> Reader:
        """Connect, but take no record before the first `fetch`.

        What a dead worker left unacknowledged should come back within about `lease` seconds. With
        `alone`, no other worker fetches once this one does, and what they left must come first.
        """

    def message(self, record: Record) -> Any:
        """The record's message. If this raises, the record is dead-lettered."""
        if record.fault:
            raise DecodeError(record.fault)
        return self._convert(record)

    def __repr__(self) -> str:
        return f"<thresher source {self.name}>"

    def _json_decoder(self, message_type: Any) -> Callable[[bytes], Any]:
        if self.plain:
            return codec_for(self.classes[0]).read
        try:
            if all(issubclass(cls, Struct) for cls in self.classes):
                return by_own_rules(message_type, False, True)
            return msgspec.json.Decoder(message_type).decode
        except TypeError:
            raise ConfigError(
                f"{self.name}: JSON does not say which class of the union it is. Pass decode=, or "
                "use tagged msgspec Structs."
            ) from None


def header_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, default=header_text, skipkeys=True)
    return "" if value is None else str(value)


def as_text(headers: Mapping[Any, Any]) -> dict[str, str]:
    return {header_text(name): header_text(value) for name, value in headers.items()}
