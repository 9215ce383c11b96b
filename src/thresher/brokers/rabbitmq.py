"""RabbitMQ queues and exchanges, which must exist already."""

import hashlib
import socket
import ssl
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from typing import Any, Unpack
from urllib.parse import unquote

from thresher import brokers
from thresher.brokers import Outgoing, Record, Refused, SenderOptions, SourceOptions
from thresher.brokers.common import GRACE, TIMEOUT, check_names, extra, public, split_url
from thresher.brokers.sending import Destination
from thresher.core.errors import ConfigError, error_text
from thresher.core.handlers import AnyHandler

with extra("rabbitmq"):
    import amqp  # type: ignore[import-untyped]
    from amqp.method_framing import frame_handler  # type: ignore[import-untyped]

# Deliveries come one by one. A fetch ends at a lull this long, or when it has lasted this long.
LULL = 0.005
GATHER = 0.1
MAX_SHORT_TEXT = 255  # AMQP's limit on a message id or a routing key, in bytes
PERSISTENT = 2
FRAME = struct.Struct(">BHI")  # a frame begins with its type, channel and size
CONTENT_HEADER = 2  # the type of the frame that holds a message's properties
HEARTBEAT = 8  # the type of a frame that only says that the server is there
# A quorum queue adds these when it delivers a message again.
COUNTERS = ("x-delivery-count", "x-acquired-count")
# Records that have been given back this often are taken one at a time.
TOO_OFTEN = 3
# RabbitMQ reads these as lists of routing keys, and closes the channel if one holds text.
ROUTING_HEADERS = ("CC", "BCC")
# How many routing keys a connection tries with care. Each costs a round trip, once.
CAREFUL_KEYS = 100


class Source(brokers.Source):
    counts_deliveries = True

    def __init__(
        self,
        url: str,
        queue: str,
        message_type: Any,
        *,
        client: Mapping[str, Any] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        check_names(queue=queue)
        address, self._settings = _settings(url, client)
        super().__init__(f"{address} {queue}", message_type, **options)
        self._queue = queue

    def open(self, lease: float, alone: bool) -> brokers.Reader:
        # RabbitMQ gives up on a silent consumer after two or three heartbeats.
        settings = {"heartbeat": max(1, int(lease / 3)), **self._settings}
        return _Reader(settings, self._queue, lease if alone else 0)


def sender(
    url: str,
    routing_key: Destination,
    message_type: Any,
    *,
    exchange: str = "",
    client: Mapping[str, Any] | None = None,
    **options: Unpack[SenderOptions],
) -> AnyHandler:
    """A handler that publishes its messages. With no `exchange`, the routing key names a queue."""
    _, settings = _settings(url, client)
    content_type = "application/octet-stream" if options.get("encode") else "application/json"
    writer = partial(_Writer, settings, exchange, content_type, isinstance(routing_key, str))
    return brokers.sender("rabbitmq", writer, routing_key, message_type, **options)


def _settings(url: str, client: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    parts = split_url(url, "amqp", "amqps")
    host, secure = parts.hostname or "localhost", parts.scheme == "amqps"
    port = parts.port or (5671 if secure else 5672)
    settings = {
        "host": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "userid": unquote(parts.username or "guest"),
        "password": unquote(parts.password or "guest"),
        "virtual_host": unquote(parts.path[1:]) or "/",
        "connect_timeout": TIMEOUT,
        **(client or {}),
    }
    if tls := settings.get("ssl") or secure:
        # Without the host's name, the client would accept any host's certificate.
        settings["ssl"] = {"server_hostname": host, **(tls if isinstance(tls, dict) else {})}
    return public(parts), settings


class _Frames:
    """Reads in bulk. The client asks the socket nine times a message, for a quarter of the rate.

    It replaces a method of the client's, so pyproject.toml allows only the versions it has run on.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = b""
        self._at = 0

    def read(self) -> tuple[int, int, bytes]:
        while True:
            buffer, start = self._buffer, self._at + FRAME.size
            if start <= len(buffer):
                kind, channel, size = FRAME.unpack_from(buffer, self._at)
                if start + size < len(buffer):
                    self._at = start + size + 1  # past the byte that ends a frame
                    return kind, channel, buffer[start : start + size]
            try:
                received = self._socket.recv(2**18)
            except (BlockingIOError, ssl.SSLWantReadError):  # the client polls with a timeout of 0
                raise TimeoutError from None
            if not received:
                raise ConnectionError("RabbitMQ closed the connection.")
            self._buffer, self._at = buffer[self._at :] + received, 0


class _Connection(amqp.Connection):  # type: ignore[misc]
    """Every wait of the client's comes through `drain_events`, and most have no timeout."""

    def drain_events(self, timeout: float | None = None) -> None:
        usual = GRACE if self.is_closing else TIMEOUT
        wait = usual if timeout is None else timeout
        heard_at = time.monotonic()
        while True:
            with self.transport.having_timeout(wait):
                frame = self.transport.read_frame()
            if self.on_inbound_frame(frame):
                return
            if frame[0] != HEARTBEAT:
                heard_at = time.monotonic()
            elif time.monotonic() > heard_at + wait:
                raise TimeoutError("RabbitMQ did not answer.")


class _Channel:
    """A connection with one channel."""

    def __init__(self, settings: Mapping[str, Any], prepare: Callable[[], None]) -> None:
        self._connection = _Connection(**settings)
        try:
            self._connection.connect()
            self._connection.sock.settimeout(TIMEOUT)  # for writes
            self._connection.transport.read_frame = _Frames(self._connection.sock).read
            self._open_channel()
            prepare()
        except BaseException:
            self._connection.collect()
            raise

    def close(self) -> None:
        try:
            self._connection.close()
        finally:
            self._connection.collect()

    def _open_channel(self) -> None:
        self._channel = self._connection.channel()
        self._channel.auto_decode = False


class _Reader(_Channel):
    """It cancels its consumer only while the window of unacknowledged deliveries is full.

    At any other time some may be on their way. A quorum queue takes those back, counts that
    against their delivery limit, and may put them behind all the rest.

    A crash or a lost connection counts against the whole window too. So the window starts at one
    record, and widens only on a record that has not been given back `TOO_OFTEN`. It does not stay
    narrow for fewer, because a record that is given back again goes behind those that were not.
    """

    def __init__(self, settings: Mapping[str, Any], queue: str, patience: float) -> None:
        self._queue = queue
        self._patience = patience
        self._waiting_since: float | None = None
        self._consumer: str | None = None
        self._numbers = count()
        self._prefetch = 0
        self._wary = True  # until a delivery shows that a wide window is safe
        self._stopping = False  # acknowledgements are held back, to let the window fill
        self._records: list[Record] = []
        self._fault: str | None = None  # of the delivery that is being read
        self._last_tag = self._fetched_tag = self._acknowledged_tag = 0
        self._heard_at = time.monotonic()
        super().__init__({**settings, "frame_handler": self._guard}, self._find_end)

    def fetch(self, limit: int, wait: float) -> Sequence[Record]:
        self._stopping = bool(self._consumer and not limit)
        if self._stopping:  # a delivery left unacknowledged in a pause would meet consumer_timeout
            self._stop_consuming()
        else:
            if limit and not self._consumer and self._may_consume():
                self._consume(self._window(limit))
            self._gather(min(limit, self._prefetch), wait)
            if self._window(limit) > self._prefetch and self._is_full():
                self._widen(limit)
        if self._records:
            self._heard_at = time.monotonic()
        elif time.monotonic() > self._heard_at + TIMEOUT:
            self._look()  # raises unless the queue is only idle
        self._connection.heartbeat_tick()
        records, self._records, self._fetched_tag = self._records, [], self._last_tag
        return records

    def acknowledge(self) -> None:
        if self._fetched_tag > self._acknowledged_tag and not self._stopping:
            self._channel.basic_ack(self._fetched_tag, multiple=True)
            self._acknowledged_tag = self._fetched_tag

    def caught_up(self) -> bool:
        # Tags count this channel's deliveries. If others took some, the queue runs empty instead.
        if self._acknowledged_tag >= self._end:
            return True
        return self._is_empty() and self._acknowledged_tag == self._last_tag

    def _find_end(self) -> None:
        self._end: int = self._look().message_count

    def _look(self) -> Any:
        found = self._channel.queue_declare(self._queue, passive=True)
        self._heard_at = time.monotonic()
        return found

    def _is_empty(self) -> bool:
        """The second answer comes behind the deliveries that had left the queue by the first."""
        return not (self._look().message_count or self._look().message_count)

    def _may_consume(self) -> bool:
        """Where order matters, let RabbitMQ notice a dead consumer and take back what it holds."""
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() < self._waiting_since + self._patience and self._look().consumer_count:
            return False
        self._patience = 0
        return True

    def _window(self, limit: int) -> int:
        return 1 if self._wary else 2 * limit  # the next fetch arrives while one is being stored

    def _widen(self, limit: int) -> None:
        """A consumer's prefetch cannot be changed, so it takes a new consumer."""
        if self._prefetch > 1:
            self._cancel()  # the next fetch starts one, once these records are acknowledged
            return
        # The other way round, an auto-delete queue would be deleted at its first record.
        narrow = self._consumer
        self._consume(self._window(limit))
        self._channel.basic_cancel(narrow)
        self._gather(limit, LULL)

    def _consume(self, prefetch: int) -> None:
        self._prefetch = prefetch
        self._channel.basic_qos(0, prefetch, False)
        # A quorum queue takes back two consumers' records in the order of these names.
        name = f"thresher-{next(self._numbers):012}"
        try:
            # This is a queue's default priority. A stream, which has none, refuses it.
            self._consumer = self._channel.basic_consume(
                self._queue, name, callback=self._delivered, arguments={"x-priority": 0}
            )
        except amqp.PreconditionFailed as error:
            if "rabbit_stream_queue" not in str(error):
                raise
            raise ConfigError(
                f"{self._queue} is a stream, which keeps no reader's place, so messages would be "
                "skipped. Read a classic or quorum queue that has the same bindings."
            ) from None

    def _gather(self, limit: int, wait: float) -> None:
        transport, on_frame = self._connection.transport, self._connection.on_inbound_frame
        with suppress(TimeoutError):
            self._connection.drain_events(LULL if self._records else wait)
            until = time.monotonic() + GATHER
            with transport.having_timeout(LULL):
                while len(self._records) < limit and time.monotonic() < until:
                    on_frame(transport.read_frame())

    def _is_full(self) -> bool:
        return bool(self._consumer) and self._last_tag - self._acknowledged_tag >= self._prefetch

    def _cancel(self) -> None:
        self._channel.basic_cancel(self._consumer)
        self._consumer, self._stopping = None, False

    def _stop_consuming(self) -> None:
        """Either it has stopped when this returns, or there are more records to store first."""
        give_up_at = time.monotonic() + GRACE  # the queue may be serving another consumer only
        while True:
            self._gather(self._prefetch, LULL)
            if self._is_full():
                self._cancel()
            if self._records or not self._consumer:
                return
            if self._is_empty() or time.monotonic() > give_up_at:
                break
        if not self._records:
            # The window will not fill. Unlike a cancel, a close keeps a latecomer's place.
            self._stopping = False
            self.acknowledge()
            self._close_channel()

    def _close_channel(self) -> None:
        self._channel.close()
        self._open_channel()
        self._end -= self._acknowledged_tag
        self._consumer = self._fault = None
        self._last_tag = self._acknowledged_tag = 0

    def _delivered(self, message: Any) -> None:
        properties, delivery = message.properties, message.delivery_info
        body = bytes(message.body or b"")
        record = Record(body, None, properties.get("application_headers"), "", self._fault)
        record.key = delivery["routing_key"] or None
        if message_id := properties.get("message_id"):
            # An id is only the producer's word. A redelivery is the same in all else too.
            headers = {k: v for k, v in (record.headers or {}).items() if k not in COUNTERS}
            rest = {**properties, "application_headers": headers}
            route = delivery["exchange"], delivery["routing_key"]
            described = ascii((route, sorted(rest.items()))).encode()
            record.id = message_id
            record.stamp = hashlib.blake2b(described + body, digest_size=12).hexdigest()
        self._records.append(record)
        self._wary = delivery["redelivered"] and _times_given_back(record) >= TOO_OFTEN
        self._last_tag, self._fault = delivery["delivery_tag"], None

    def _guard(self, connection: Any, callback: Any) -> Callable[[tuple[int, int, bytes]], Any]:
        """A delivery that the client cannot parse would end every connection at one message."""

        def on_method(channel: int, method: Any, arguments: bytes, message: Any) -> Any:
            try:
                return callback(channel, method, arguments, message)
            except UnicodeDecodeError:
                if method != amqp.spec.Basic.Deliver:
                    raise
                return callback(channel, method, _with_readable_route(arguments), message)

        on_frame = frame_handler(connection, on_method)

        def guarded(frame: tuple[int, int, bytes]) -> Any:
            try:
                return on_frame(frame)
            except (ValueError, OverflowError, RecursionError, amqp.FrameSyntaxError) as error:
                kind, channel, payload = frame
                if kind != CONTENT_HEADER:
                    raise
                self._fault = f"Its properties or headers cannot be read: {error_text(error)}"
                return on_frame((kind, channel, payload[:12] + b"\0\0"))  # the size, and no flags

        return guarded


def _times_given_back(record: Record) -> int:
    """On a classic queue, which does not count, the header can only be the producer's own."""
    times = (record.headers or {}).get(COUNTERS[0])
    return times if isinstance(times, int) else 0


def _with_readable_route(arguments: bytes) -> bytes:
    """For a route that is not UTF-8: no routing key, and an exchange that tells it from others."""
    # Before the exchange and the routing key: the method, the consumer's tag, the tag and a flag.
    start = 4 + (1 + arguments[4]) + 8 + 1
    digest = hashlib.sha256(arguments[start:]).hexdigest().encode()
    return arguments[:start] + bytes([len(digest)]) + digest + bytes([0])


class _Writer(_Channel):
    """With `one_route`, a route that is missing or forbidden is no message's fault."""

    def __init__(
        self, settings: Mapping[str, Any], exchange: str, content_type: str, one_route: bool
    ) -> None:
        self._one_route = one_route
        self._exchange = exchange
        self._content_type = content_type
        self._results: list[Exception | None] = []
        self._unconfirmed: dict[int, int] = {}  # positions, by tag
        self._returnable: dict[tuple[str, str, bytes], deque[int]] = {}
        self._allowed: set[str] = set()  # routing keys that this login is known to be allowed
        super().__init__({**settings, "on_blocked": self._blocked}, self._confirm)
        self._channel.events["basic_ack"].add(partial(self._answered, None))
        full = ConnectionError("RabbitMQ did not accept it. The queue may be full.")
        self._channel.events["basic_nack"].add(partial(self._answered, full))
        self._channel.events["basic_return"].add(self._returned)

    def send(self, messages: Sequence[Outgoing]) -> list[Exception | None]:
        self._results = [None] * len(messages)
        self._returnable = defaultdict(deque)
        sent = 0
        try:
            for message in messages:
                # A key that is forbidden closes the channel, and the confirmations still to come
                # are lost. The messages ahead of it would then be repeated.
                careful = self._exchange and len(self._allowed) < CAREFUL_KEYS
                if careful and message.to not in self._allowed:
                    self._await_confirmations()
                self._publish(sent, message)
                if careful:
                    self._allowed.add(message.to)
                sent += 1
            self._await_confirmations()
        except (amqp.PreconditionFailed, amqp.AccessRefused) as error:  # too large, or forbidden
            for_all = self._one_route or "access to topic" not in str(error)
            if isinstance(error, amqp.AccessRefused) and for_all:
                raise  # the only route is forbidden, or the whole exchange
            self._allowed -= {messages[at].to for at in self._unconfirmed.values()}
            for at in [*self._unconfirmed.values(), *range(sent, len(messages))]:
                self._results[at] = Refused(f"RabbitMQ refused it: {error}", shared=True)
            self._confirm()  # the client has opened the channel again
        return self._results

    def _await_confirmations(self) -> None:
        while self._unconfirmed:
            self._connection.drain_events()

    def _blocked(self, reason: str) -> None:
        raise ConnectionError("RabbitMQ is blocking publishers. It is low on memory or disk space.")

    def _confirm(self) -> None:
        self._channel.confirm_select()
        self._tag, self._unconfirmed = 0, {}

    def _publish(self, at: int, outgoing: Outgoing) -> None:
        to, body, headers, member = outgoing
        if any(len(text.encode()) > MAX_SHORT_TEXT for text in (to, *headers)):
            self._results[at] = Refused("Its routing key or a header's name is over 255 bytes.")
            return
        if any(name in headers for name in ROUTING_HEADERS):
            self._results[at] = Refused("RabbitMQ reserves the headers CC and BCC. Rename it.")
            return
        message_id = member.id
        if len(message_id.encode()) > MAX_SHORT_TEXT:
            message_id = hashlib.sha256(message_id.encode()).hexdigest()
        message = amqp.Message(
            body,
            message_id=message_id,
            application_headers=headers,
            content_type=self._content_type,
            delivery_mode=PERSISTENT,
        )
        # Without `mandatory`, a message that reaches no queue is confirmed and gone.
        self._channel.basic_publish(message, self._exchange, to, mandatory=True)
        self._tag += 1
        self._unconfirmed[self._tag] = at
        self._returnable[to, message_id, body].append(at)

    def _answered(self, error: Exception | None, tag: int, multiple: bool) -> None:
        for answered in list(takewhile(tag.__ge__, self._unconfirmed)) if multiple else [tag]:
            at = self._unconfirmed.pop(answered)
            self._results[at] = self._results[at] or error

    def _returned(self, error: Exception, exchange: str, routing_key: str, message: Any) -> None:
        """It comes before the message's confirmation."""
        key = routing_key, message.properties["message_id"], bytes(message.body or b"")
        fault = f"No queue takes the routing key {routing_key!r}. Declare or bind one"
        self._results[self._returnable[key].popleft()] = (
            ConnectionError(f"{fault}.") if self._one_route else Refused(f"{fault}, and replay.")
        )
