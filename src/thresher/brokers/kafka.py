"""Kafka topics, through a consumer group."""

import logging
import operator
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Unpack
from zlib import crc32

from thresher import brokers
from thresher.brokers import Outgoing, Record, Refused, SenderOptions, SourceOptions
from thresher.brokers.common import GRACE, ID_HEADER, TIMEOUT, check_names, extra
from thresher.brokers.sending import Destination
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler
from thresher.worker.threads import start_thread

with extra("kafka"):
    from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

log = logging.getLogger("thresher")

TOMBSTONE = "It is a tombstone, and this letter's body is its key. Give the source a tombstone=."
SHORTEST_SESSION = 6.0  # a broker's default for group.min.session.timeout.ms
LONGEST_SESSION = 300.0  # the client's default for max.poll.interval.ms

# The partitions have moved. Their new owner reads those records again, and they are dropped.
_REBALANCED = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError._ASSIGNMENT_LOST,
)
_BAD_MESSAGE = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError.TOPIC_EXCEPTION,
)


class Source(brokers.Source):
    """`tombstone(key)` makes a message of a record with no value, which otherwise is dead."""

    partitioned = True

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        message_type: Any,
        *,
        group: str = "thresher",
        tombstone: Callable[[bytes], Any] | None = None,
        client: Mapping[str, Any] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        check_names(topic=topic, group=group)
        self._settings = _settings(servers, client)
        address = f"kafka://{self._settings['bootstrap.servers']} {topic} ({group})"
        super().__init__(address, message_type, **options)
        self._topic = topic
        self._group = group
        self._tombstone = tombstone

    def open(self, lease: float, alone: bool) -> brokers.Reader:
        session = int(1000 * min(max(lease, SHORTEST_SESSION), LONGEST_SESSION))
        defaults: dict[str, Any] = {"auto.offset.reset": "earliest"}
        if self._settings.get("group.protocol") != "consumer":  # there the broker sets these
            defaults |= {"session.timeout.ms": session, "heartbeat.interval.ms": 1000}
        required = {
            "group.id": self._group,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
        }
        return _Reader({**defaults, **self._settings, **required}, self._topic)

    def message(self, record: Record) -> Any:
        if record.fault == TOMBSTONE and self._tombstone:
            return self._tombstone(record.body)
        return super().message(record)


def sender(
    servers: str | Sequence[str],
    topic: Destination,
    message_type: Any,
    *,
    key: Callable[[Any], str | bytes | None] | None = None,
    client: Mapping[str, Any] | None = None,
    **options: Unpack[SenderOptions],
) -> AnyHandler:
    """A handler that produces its messages. `key(message)` chooses the partition."""
    if key is not None and not callable(key):
        raise ConfigError("key takes a function, as in key=lambda m: str(m.account).")
    settings = {
        "enable.idempotence": True,
        "partitioner": "murmur2_random",  # Java's, so that a key has one partition for everyone
        "message.timeout.ms": int(1000 * TIMEOUT),
        **_settings(servers, client),
    }
    writer = partial(_Writer, settings, key)
    return brokers.sender("kafka", writer, topic, message_type, **options)


def _settings(servers: str | Sequence[str], client: Mapping[str, Any] | None) -> dict[str, Any]:
    listed = ",".join(map(str, servers)) if isinstance(servers, list | tuple) else servers
    if not isinstance(listed, str) or not listed or "@" in listed:
        raise ConfigError("servers looks like 'host:9092,other:9092'. Credentials go in client={}.")
    # Otherwise the client writes to stderr.
    logger = logging.getLogger("thresher.kafka")
    return {"logger": logger, "log_level": 2, **(client or {}), "bootstrap.servers": listed}


class _Reader:
    def __init__(self, settings: dict[str, Any], topic: str) -> None:
        self._topic = topic
        self._failure: KafkaError | None = None
        self._cause: KafkaError | None = None
        self._subscribed = False
        self._paused: set[int] = set()
        self._offsets: dict[int, int] = {}  # to commit, by partition
        self._ends: dict[int, int | None] | None = None  # None where no leader has told it yet
        self._leaderless: set[int] = set()
        self._busy = threading.Lock()
        self._consumer: Any = Consumer({**settings, "error_cb": self._note})
        try:
            self._find_leaders()
            self._consumer.poll(0)
            self._failure = None  # it is from before the cluster answered
        except BaseException:
            with suppress(TimeoutError):
                self.close()
            raise

    def fetch(self, limit: int, wait: float) -> Sequence[Record]:
        consumer = self._consumer
        if limit and not self._subscribed:
            consumer.subscribe([self._topic])
            self._subscribed = True
        # A consumer that stopped polling would be put out of its group.
        if not limit:
            self._pause()
        elif self._paused:
            self._resume()
        first = consumer.poll(wait)
        messages = [] if first is None else [first, *consumer.consume(max(limit - 1, 0), 0)]
        if self._failure:
            raise KafkaException(self._failure)
        if messages:
            self._heard_at = time.monotonic()
        elif time.monotonic() > self._heard_at + TIMEOUT:
            self._find_leaders()  # raises unless the topic is only idle
        records = []
        for message in messages:
            partition, offset, error = message.partition(), message.offset(), message.error()
            if error is None:
                records.append(self._record(message))
                self._offsets[partition] = offset + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self._offsets[partition] = offset  # past any transaction's closing marker
            else:
                raise KafkaException(error)
        return records

    def acknowledge(self) -> None:
        # Every fetch is committed before the next poll, so a revocation finds nothing left to do.
        offsets, self._offsets = self._offsets, {}
        if not offsets:
            return
        positions = [TopicPartition(self._topic, *position) for position in offsets.items()]
        try:
            self._within(TIMEOUT, self._consumer.commit, offsets=positions, asynchronous=False)
        except KafkaException as error:
            if error.args[0].code() not in _REBALANCED:
                raise
            kept = {position.partition for position in self._consumer.assignment()}
            self._offsets = {p: offset for p, offset in offsets.items() if p in kept}

    def caught_up(self) -> bool:
        if self._ends is None:
            self._ends = self._find_ends()
        ends = self._ends
        if asked := [TopicPartition(self._topic, p) for p, end in ends.items() if end]:
            for position in self._consumer.committed(asked, TIMEOUT):
                if position.offset >= ends[position.partition]:
                    del ends[position.partition]
        if ends and not any(ends.values()):  # all the others have been read
            raise ConnectionError(f"No leader answers for the partitions {sorted(ends)}.")
        return not ends

    def close(self) -> None:
        self._within(GRACE, self._consumer.close)

    def _within(self, seconds: float, call: Callable[..., object], **arguments: Any) -> None:
        """For the client's calls that take no timeout. One that is late goes on by itself."""
        ended: Future[object] = Future()

        def run() -> None:
            with self._busy:  # a close must not free the consumer under a commit
                try:
                    ended.set_result(call(**arguments))
                except Exception as error:
                    ended.set_exception(error)

        start_thread("kafka", run).join(seconds)
        if not ended.done():
            raise TimeoutError("Kafka did not answer.")
        ended.result()

    def _pause(self) -> None:
        assigned = self._consumer.assignment()
        self._consumer.pause(assigned)
        self._paused.update(position.partition for position in assigned)

    def _resume(self) -> None:
        """A partition that was taken away is still paused when it comes back, however late."""
        held = [p for p in self._consumer.assignment() if p.partition in self._paused]
        self._consumer.resume(held)
        self._paused.difference_update(position.partition for position in held)

    def _note(self, error: KafkaError) -> None:
        """The client retries in silence for ever. These are what `status` should show."""
        if error.fatal():
            self._failure = error
        elif error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._failure = self._cause or error
        else:
            self._cause = error  # a refused connection, say, or a failed login

    def _find_topic(self) -> Any:
        """Asks for longer each time, so that a cluster that is plainly down is reported soon."""
        wait, deadline = 0.5, time.monotonic() + TIMEOUT
        while True:
            try:
                return self._consumer.list_topics(self._topic, wait).topics[self._topic]
            except KafkaException as error:
                if not self._subscribed:  # or else a poll could take a record
                    self._consumer.poll(0)
                if self._failure or time.monotonic() > deadline:
                    raise KafkaException(self._failure or self._cause or error.args[0]) from None
                wait = min(2 * wait, max(deadline - time.monotonic(), 0.1))

    def _find_leaders(self) -> dict[int, int]:
        """The broker that leads each partition, or -1."""
        topic = self._find_topic()
        if topic.error:
            raise KafkaException(topic.error)
        self._heard_at = time.monotonic()
        leaders = {number: partition.leader for number, partition in topic.partitions.items()}
        leaderless = {number for number, leader in leaders.items() if leader < 0}
        if leaderless == leaders.keys():
            raise ConnectionError("No partition has a leader.")
        if new := sorted(leaderless - self._leaderless):
            log.warning("%s: the partitions %s have no leader, and must wait.", self._topic, new)
        self._leaderless = leaderless
        return leaders

    def _find_ends(self) -> dict[int, int | None]:
        """Where each partition that may hold anything ends."""
        ends: dict[int, int | None] = {}
        away = {-1}
        for partition, leader in self._find_leaders().items():
            marks = None
            if leader not in away:
                with suppress(KafkaException):
                    position = TopicPartition(self._topic, partition)
                    marks = self._consumer.get_watermark_offsets(position, TIMEOUT)
            if marks is None:
                away.add(leader)
                ends[partition] = None
            elif marks[1] > marks[0]:
                ends[partition] = marks[1]
        return ends

    def _record(self, message: Any) -> Record:
        value, key = message.value(), message.key() or b""
        headers, fault = None, None
        try:
            # For such a name the client returns a broken list, with an error set. A direct call,
            # once Python has optimized it, misses the error, and the process would crash.
            headers = operator.call(message.headers)
        except (UnicodeError, SystemError):
            fault = "A header's name is not UTF-8, so the client cannot read its headers."
        return Record(
            key if value is None else value,
            f"{self._topic}:{message.partition()}:{message.offset()}",
            headers and dict(headers),
            # Offsets start again when a topic is deleted and made again.
            f"{message.timestamp()[1]}.{crc32(key):x}",
            fault or (TOMBSTONE if value is None else None),
            message.offset(),
            str(message.partition()),
            message.key(),
        )


class _Writer:
    def __init__(self, settings: dict[str, Any], key: Callable[[Any], Any] | None) -> None:
        self._producer: Any = Producer(settings)
        self._key = key
        # The client reports each message once its own timeout is up, unless that is 0.
        own = settings.get("delivery.timeout.ms", settings["message.timeout.ms"])
        self._patience = (float(own) / 1000 or TIMEOUT) + GRACE

    def send(self, messages: Sequence[Outgoing]) -> list[Exception | None]:
        results: list[Exception | None] = [TimeoutError("Kafka did not answer.")] * len(messages)

        def answered(at: int, error: KafkaError | None, _: object) -> None:
            # A broker refuses a whole request's records for the fault of one.
            results[at] = None if error is None else _explain(error, shared=True)

        for at, (to, body, headers, member) in enumerate(messages):
            try:
                self._producer.produce(
                    to,
                    body,
                    self._key(member.message) if self._key else None,
                    headers={**headers, ID_HEADER: member.id},
                    on_delivery=partial(answered, at),
                )
            except BufferError as error:
                results[at] = error
            except KafkaException as error:
                if error.args[0].code() == KafkaError._FATAL:
                    raise
                results[at] = _explain(error.args[0], shared=False)
            except Exception as error:
                results[at] = Refused(f"It has no key of str, bytes or None: {error!r}")
        if self._producer.flush(self._patience):
            raise TimeoutError("Kafka did not answer.")
        if messages and all(map(_timed_out, results)):
            # One topic may be in trouble. This raises if the cluster is.
            self._producer.list_topics(messages[0].to, GRACE)
        return results

    def close(self) -> None:
        self._producer.purge()
        self._producer.flush(0)


def _timed_out(result: Exception | None) -> bool:
    return isinstance(result, KafkaException) and result.args[0].code() == KafkaError._MSG_TIMED_OUT


def _explain(error: KafkaError, shared: bool) -> Exception:
    if error.code() in _BAD_MESSAGE:
        return Refused(f"Kafka refused it: {error.str()}", shared)
    return KafkaException(error)
