"""NATS JetStream, through a durable pull consumer. The stream must exist already."""

import asyncio
import hashlib
import itertools
import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, Unpack

import msgspec

from thresher import brokers
from thresher.brokers import Outgoing, Record, Refused, SenderOptions, SourceOptions
from thresher.brokers.common import GRACE, ID_HEADER, TIMEOUT, check_names, extra, public, split_url
from thresher.brokers.sending import Destination
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler

with extra("nats"):
    from nats import errors
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.js import api
    from nats.js.errors import APIError, NotFoundError

T = TypeVar("T")

# All workers share this limit, and the server's default of 1,000 is less than one fetch.
MAX_ACK_PENDING = 20_000
# A server hangs up on a client that has 64 MB waiting.
PULL_BYTES = 40 * 2**20
# Statuses that only end a pull: no messages, its time is up, or it has met a limit.
_PULL_ENDED = ("404", "408", "409")
_TOO_LARGE = (10054, 10097)  # JetStream's codes for a message, and for its headers
_TOO_MANY_PENDING = 10121  # and for a max_ack_pending above what a stream or an account allows
# After this long without a confirmation, a sender asks whether any stream takes the subject.
DOUBT = 0.5
NO_STREAM = "No stream takes the subject, or its server is away."
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Source(brokers.Source):
    """`subject` narrows a new consumer to a part of the stream."""

    def __init__(
        self,
        url: str,
        stream: str,
        message_type: Any,
        *,
        durable: str = "thresher",
        subject: str | None = None,
        client: Mapping[str, Any] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        check_names(stream=stream, durable=durable)
        address, settings = _settings(url, client)
        super().__init__(f"{address} {stream} ({durable})", message_type, **options)
        self._reader = partial(_Reader, settings, stream, durable, subject)

    def open(self, lease: float, alone: bool) -> brokers.Reader:
        return self._reader(lease, alone)


def sender(
    url: str,
    subject: Destination,
    message_type: Any,
    *,
    client: Mapping[str, Any] | None = None,
    **options: Unpack[SenderOptions],
) -> AnyHandler:
    """A handler that publishes its messages to the stream that takes `subject`."""
    _, settings = _settings(url, client)
    writer = partial(_Writer, settings)
    return brokers.sender("nats", writer, subject, message_type, drops_repeats=True, **options)


def _settings(url: str, client: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    address = public(split_url(url, "nats", "tls"))
    settings = {
        "servers": [url],
        "connect_timeout": TIMEOUT,
        **(client or {}),
        # Reconnecting is left to the caller, who reports it and backs off.
        "allow_reconnect": False,
        "max_reconnect_attempts": 1,
        "reconnect_time_wait": 0,
    }
    return address, settings


def _start(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that may be given up on. asyncio would log an error of its that nobody has read."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


class _Connection:
    """The client is asynchronous, so it gets a loop of its own, which runs during each call."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._loop = asyncio.new_event_loop()
        self._client = Client()
        self._jetstream = self._client.jetstream(timeout=TIMEOUT)
        self._last_error: Exception | None = None
        try:
            self._run(self._client.connect(**{"error_cb": self._note, **settings}))
            self._run(self._prepare())
        except BaseException as error:
            self.close()
            if isinstance(error, errors.NoServersError) and self._last_error:
                raise self._last_error from None
            raise

    def close(self) -> None:
        try:
            self._run(self._hang_up())
        finally:
            self._loop.close()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._loop.run_until_complete(coroutine)

    async def _prepare(self) -> None: ...

    async def _answers(self, *futures: asyncio.Future[Any]) -> None:
        if await self._unanswered(*futures):
            raise self._client.last_error or TimeoutError("NATS did not answer.")

    async def _unanswered(self, *futures: asyncio.Future[Any]) -> set[asyncio.Future[Any]]:
        """Wait for them all, for as long as the server keeps talking. Raises if it hangs up."""
        waiting, heard, heard_at = set(futures), -1, 0.0
        while waiting and (waiting := (await asyncio.wait(waiting, timeout=0.25))[1]):
            if self._client.stats["in_msgs"] != heard:
                heard, heard_at = self._client.stats["in_msgs"], time.monotonic()
            if self._client.is_closed:
                raise self._client.last_error or ConnectionError("NATS closed the connection.")
            if time.monotonic() > heard_at + TIMEOUT:
                break
        return waiting

    async def _note(self, error: Exception) -> None:
        self._last_error = error

    async def _hang_up(self) -> None:
        if self._client.is_connected:
            await asyncio.wait([_start(self._client.close())], timeout=GRACE)
        # The client swallows a cancellation while it waits to write, and then waits again.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.01)


class _Reader(_Connection):
    """It makes its own pull requests. The client's `fetch` leaves one open when it times out, and
    takes a message with a header named Status for the server's own."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        stream: str,
        durable: str,
        subject: str | None,
        lease: float,
        alone: bool,
    ) -> None:
        self._where = (stream, durable)
        self._config = api.ConsumerConfig(
            durable_name=durable,
            filter_subject=subject,
            ack_wait=lease,
            max_ack_pending=MAX_ACK_PENDING,
        )
        self._first_pull_at: float | None = None if alone else 0
        self._messages: list[Msg] = []
        self._wanted = 0
        self._status: Mapping[str, str] = {}
        self._pulled = asyncio.Event()
        super().__init__(settings)

    def fetch(self, limit: int, wait: float) -> Sequence[Record]:
        self._run(self._pull(limit, wait))
        records = []
        for message in self._messages:
            tokens = message.reply.split(".")
            # Newer servers put a domain and an account in front. Sequences start again when a
            # stream is made again, and the time of storing tells those apart.
            sequence, _, stored_at = tokens[5:8] if len(tokens) == 9 else tokens[7:10]
            name = f"{self._where[0]}:{sequence}"
            record = Record(message.data, name, message.headers, stored_at, None, int(sequence))
            record.key = message.subject
            records.append(record)
        return records

    def acknowledge(self) -> None:
        if self._messages:
            self._run(self._acknowledge())

    def caught_up(self) -> bool:
        info = self._run(self._jetstream.consumer_info(*self._where))
        floor = info.ack_floor.stream_seq if info.ack_floor else 0
        return floor >= self._end or not (info.num_pending or info.num_ack_pending)

    async def _prepare(self) -> None:
        stream, durable = self._where
        self._end = (await self._jetstream.stream_info(stream)).state.last_seq
        try:
            info = await self._jetstream.consumer_info(stream, durable)
        except NotFoundError:
            info = await self._add_consumer()
        config = info.config
        if config.deliver_subject or config.ack_policy != api.AckPolicy.EXPLICIT:
            raise ConfigError(
                f"{durable} is not a pull consumer with explicit acks. Use another durable=."
            )
        if config.headers_only:
            raise ConfigError(f"{durable} delivers headers only. Use another durable=.")
        subject = self._config.filter_subject
        if subject is not None and [subject] != (config.filter_subjects or [config.filter_subject]):
            raise ConfigError(
                f"{durable} was made for other subjects. Leave out subject= to read those, or use "
                "another durable=."
            )
        # The server refuses a pull past the consumer's limits, which the client's config omits.
        reply = await self._client.request(self._api("CONSUMER.INFO"), timeout=TIMEOUT)
        self._limits = json.loads(reply.data).get("config", {})
        self._inbox = self._client.new_inbox()
        await self._client.subscribe(self._inbox, cb=self._received)

    async def _add_consumer(self) -> api.ConsumerInfo:
        try:
            return await self._jetstream.add_consumer(self._where[0], self._config)
        except APIError as error:
            if error.err_code != _TOO_MANY_PENDING:
                raise
        config = self._config.evolve(max_ack_pending=None)  # the server keeps to its own limit
        return await self._jetstream.add_consumer(self._where[0], config)

    def _api(self, operation: str) -> str:
        return ".".join([api.DEFAULT_PREFIX, operation, *self._where])

    def _at_most(self, limit: str, wanted: int) -> int:
        most: int = self._limits.get(limit, 0)
        return min(wanted, most) if most > 0 else wanted

    async def _pull(self, limit: int, wait: float) -> None:
        if limit and self._first_pull_at is None:
            # The server resends what the last worker left only after ack_wait, but then first.
            info = await self._jetstream.consumer_info(*self._where)
            delay = (info.config.ack_wait or 30) + 0.5 if info.num_ack_pending else 0
            self._first_pull_at = time.monotonic() + delay
        if not limit or time.monotonic() < (self._first_pull_at or 0):
            return await asyncio.sleep(wait)
        self._wanted = self._at_most("max_batch", self._at_most("max_ack_pending", limit))
        self._status = {}
        self._pulled.clear()
        request = {
            "batch": self._wanted,
            "max_bytes": self._at_most("max_bytes", max(PULL_BYTES, 2 * self._client.max_payload)),
            "no_wait": True,  # with `expires`: wait for the first message, but not for more
            "expires": self._at_most("max_expires", int(wait * 1e9)),
        }
        subject = self._api("CONSUMER.MSG.NEXT")
        await self._client.publish(subject, json.dumps(request).encode(), self._inbox)
        await self._answers(asyncio.create_task(self._pulled.wait()))
        code, reason = self._status.get("Status"), self._status.get("Description", "")
        if code and (code not in _PULL_ENDED or (code == "409" and not self._messages)):
            raise ConnectionError(f"NATS refused a pull: {code} {reason}")
        return None

    async def _received(self, message: Msg) -> None:
        if message.reply:
            self._messages.append(message)
        else:
            self._status = message.headers or {}
        if self._status or len(self._messages) >= self._wanted:
            self._pulled.set()

    async def _acknowledge(self) -> None:
        (*others, last), self._messages = self._messages, []
        for message in others:
            await message.ack()
        confirmed = _start(last.ack_sync(TIMEOUT))  # a plain ack is not
        await self._answers(confirmed)
        confirmed.result()


class _Answer(msgspec.Struct):
    stream: str | None = None
    error: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not (self.stream or self.error):
            raise ValueError("This is not from a stream.")


class _Writer(_Connection):
    """It reads its own answers. The client's `publish_async` never reports a stream's refusal."""

    def send(self, messages: Sequence[Outgoing]) -> list[Exception | None]:
        return self._run(self._send(messages))

    async def _prepare(self) -> None:
        self._inbox = self._client.new_inbox()
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Exception | None]] = {}
        await self._client.subscribe(f"{self._inbox}.*", cb=self._received)

    async def _send(self, messages: Sequence[Outgoing]) -> list[Exception | None]:
        publishing = _start(self._publish_all(messages))
        await self._answers(publishing)  # the client waits for ever on a server that does not read
        answers = publishing.result()
        asking = _start(self._fail_streamless(messages, answers))
        unanswered = await self._unanswered(*answers)
        asking.cancel()
        self._waiting.clear()
        if unanswered:
            await self._client.flush(math.ceil(TIMEOUT))  # raises unless the server is there
        silence = TimeoutError("NATS did not confirm it.")
        return [answer.result() if answer.done() else silence for answer in answers]

    async def _fail_streamless(
        self, messages: Sequence[Outgoing], answers: Sequence[asyncio.Future[Exception | None]]
    ) -> None:
        """The server says that nothing takes a subject only if no plain subscriber does either."""
        await asyncio.sleep(DOUBT)
        waiting = defaultdict(list)
        for message, answer in zip(messages, answers, strict=True):
            if not answer.done():
                waiting[message.to].append(answer)
        for subject, its_answers in waiting.items():
            try:
                await self._jetstream.find_stream_name_by_subject(subject)
            except NotFoundError:
                for answer in its_answers:
                    if not answer.done():
                        answer.set_result(ConnectionError(NO_STREAM))
            except errors.Error:  # this login may not ask, so the wait runs its course
                return

    async def _publish_all(
        self, messages: Sequence[Outgoing]
    ) -> list[asyncio.Future[Exception | None]]:
        return [await self._publish(message) for message in messages]

    async def _publish(self, message: Outgoing) -> asyncio.Future[Exception | None]:
        to, body, given, member = message
        # Headers named Nats-... are orders to the server, and may have come in with a record.
        headers = {k: v for k, v in given.items() if not k.lower().startswith("nats-")}
        # The stream drops a repeat of this, so it must differ where only the id is the same.
        identity = ascii((to, member.tenant, member.id, member.sent_at.timestamp())).encode()
        headers["Nats-Msg-Id"] = hashlib.blake2b(identity + body, digest_size=16).hexdigest()
        headers[ID_HEADER] = member.id
        answer = self._loop.create_future()
        if fault := _fault(to, headers, self._client.max_payload - len(body)):
            answer.set_result(Refused(fault))
        else:
            reply = f"{self._inbox}.{next(self._numbers)}"
            self._waiting[reply] = answer
            await self._client.publish(to, body, reply, headers)
        return answer

    async def _received(self, message: Msg) -> None:
        # A plain subscriber to the subject may answer too, and that confirms nothing.
        with suppress(msgspec.DecodeError, KeyError, asyncio.InvalidStateError):
            result = _explain(message)
            self._waiting.pop(message.subject).set_result(result)


def _fault(subject: str, headers: Mapping[str, str], room: int) -> str | None:
    """For most of these the server would hang up, on the other messages too."""
    if len(subject.encode()) > 1000 or subject.split() != [subject]:
        return "Its subject is empty, holds white space or is over 1,000 bytes."
    if len("".join(f"{k}: {v}\r\n" for k, v in headers.items()).encode()) + 12 > room:
        return "With its headers it is larger than the server's max_payload."
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or "\r" in value or "\n" in value:
            return f"NATS cannot carry the header {name!r}: its name or a line break is at fault."
    return None


def _explain(message: Msg) -> Exception | None:
    if (message.headers or {}).get("Status") == "503":
        return ConnectionError(NO_STREAM)
    error = msgspec.json.decode(message.data, type=_Answer).error
    if error and error.get("err_code") in _TOO_LARGE:
        return Refused(f"NATS refused it: {error.get('description')}")
    return ConnectionError(error.get("description")) if error else None
