"""Amazon SQS, with standard and FIFO queues. A request holds ten messages, so many go at once."""

import hashlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, Unpack
from urllib.parse import urlsplit

from thresher import brokers
from thresher.brokers import Outgoing, Record, Refused, SenderOptions, SourceOptions
from thresher.brokers.common import GRACE, ID_HEADER, TIMEOUT, extra
from thresher.brokers.sending import Destination
from thresher.core.errors import ConfigError, error_text
from thresher.core.handlers import AnyHandler, KeyFunction
from thresher.core.keys import encode_key

with extra("sqs"):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import ClientError, HTTPClientError

CONNECTIONS = 10
# SQS takes whole seconds. A longer poll would save requests, but hold up a worker that is stopping.
LONG_POLL = 1
FILL_TIME = 0.5  # after this a fetch asks for no more, since its first records are getting old
FETCH_BYTES = 16 * 2**20
FIRST_PAUSE = 0.05  # before a delete is made again

# These limits are SQS's own.
MAX_ENTRIES = 10
MAX_ATTRIBUTES = 10
MAX_BYTES = 2**20  # of a message, and of a request's messages together
MAX_VISIBILITY = 12 * 3600

_QUEUE_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.-]+)*/[\w-]+(\.fifo)?", re.ASCII)
_AWS_HOST = re.compile(r"(?:^|\.)sqs(?:-fips)?\.([a-z0-9-]+)\.(vpce\.)?(?:amazonaws\.com|api\.aws)")
_OLDER_HOST = re.compile(r"(?:([a-z0-9-]+)\.)?queue\.amazonaws\.com(\.cn)?")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.)(?=.{1,256}$)[\w-]+(\.[\w-]+)*", re.ASCII | re.I)
_GROUP_ID = re.compile(r"[!-~]{1,128}")
_BAD_MESSAGE = ("InvalidParameterValue", "InvalidMessageContents", "BatchRequestTooLong")
_BAD_LOGIN = re.compile("Signature|Token|UnrecognizedClient")
_COUNTS = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]

# Clients may be shared between threads, but the session that makes them may not.
_session, _session_lock = cache(boto3.Session), threading.Lock()


class Source(brokers.Source):
    """A record's headers are its message attributes, and its key is its group id."""

    # A FIFO queue holds a group back while any of it is out, and a standard one has no order.
    partitioned = True
    counts_deliveries = True

    def __init__(
        self,
        queue_url: str,
        message_type: Any,
        *,
        client: Mapping[str, Any] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        _check_url(queue_url)
        super().__init__(queue_url, message_type, **options)
        self._reader = partial(_Reader, queue_url, client or {})

    def open(self, lease: float, alone: bool) -> brokers.Reader:
        return self._reader(lease)


def sender(
    queue_url: Destination,
    message_type: Any,
    *,
    group: Callable[[Any], str] | None = None,
    client: Mapping[str, Any] | None = None,
    **options: Unpack[SenderOptions],
) -> AnyHandler:
    """A handler that sends its messages. On a FIFO queue, each `group(message)` keeps its order."""
    if group is not None and not callable(group):
        raise ConfigError("group takes a function, as in group=lambda m: str(m.account).")
    folder, to, maybe_fifo = "", queue_url, True
    if not callable(queue_url):
        _check_url(queue_url)
        to = queue_url.rpartition("/")[2]  # it goes into the handler's name
        folder, maybe_fifo = queue_url.removesuffix(to), to.endswith(".fifo")
    key = options.get("order_by") or options.get("coalesce_by")
    if maybe_fifo and not key:
        options["order_by"] = group
    writer = partial(_Writer, folder, client or {}, group, key)
    return brokers.sender("sqs", writer, to, message_type, drops_repeats=maybe_fifo, **options)


def _check_url(url: object) -> None:
    """The error never quotes the URL, which may hold a password."""
    if not (isinstance(url, str) and _QUEUE_URL.fullmatch(url)):
        raise ConfigError(
            "A queue's URL must look like https://sqs.eu-west-1.amazonaws.com/123456789012/orders. "
            "Credentials go in the environment, or in client={}."
        )


def _connect(queue_url: str, client: Mapping[str, Any]) -> Any:
    parts = urlsplit(queue_url)
    aws = _AWS_HOST.search(parts.netloc)
    settings: dict[str, Any] = {"region_name": aws[1]} if aws else {}
    if older := _OLDER_HOST.fullmatch(parts.netloc):
        settings["region_name"] = older[1] or "us-east-1"
    elif not parts.netloc.startswith("sqs.") or not aws:  # otherwise boto3's own settings choose
        settings["endpoint_url"] = f"{parts.scheme}://{parts.netloc}"
    config = Config(
        connect_timeout=TIMEOUT,
        read_timeout=TIMEOUT + LONG_POLL,
        retries={"total_max_attempts": 1},  # the worker tries again, and shows that it has to
        max_pool_connections=CONNECTIONS,
    )
    settings |= {**client, "config": config.merge(client.get("config") or Config())}
    with _session_lock:
        return _session().client("sqs", **settings)


def _call(operation: Callable[..., Any], **request: Any) -> Any:
    """Two errors quote the request's headers, and with them a session token."""
    try:
        return operation(**request)
    except ClientError as error:
        if not _BAD_LOGIN.search(_code(error)):
            raise
        cause = error_text(error).partition("\n")[0]
    except HTTPClientError as error:
        if "Invalid header value" not in str(error):
            raise
        cause = "They hold a line end. Remove it."
    _session.cache_clear()  # it would never read a file of credentials again
    raise PermissionError(f"The credentials are refused. {cause}")


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code")).removesuffix("Exception")


def _tens(count: int) -> list[range]:
    return [range(at, min(at + MAX_ENTRIES, count)) for at in range(0, count, MAX_ENTRIES)]


class _Reader:
    def __init__(self, url: str, client: Mapping[str, Any], lease: float) -> None:
        self._url = url
        self._sqs = _connect(url, client)
        self._pool = ThreadPoolExecutor(CONNECTIONS, "thresher-sqs")
        self._visibility = min(math.ceil(lease + FILL_TIME), MAX_VISIBILITY)
        self._fetched: dict[str, Any] = {}
        self._opened_at = time.time()
        self._left = self._count()  # of what the queue held then, roughly
        self._found_none = self._found_only_new = False

    def fetch(self, limit: int, wait: float) -> Sequence[Record]:
        if not limit:
            time.sleep(wait)
            return []
        self._fetched = {}
        self._keep(self._receive(min(limit, MAX_ENTRIES), LONG_POLL))
        if len(self._fetched) == MAX_ENTRIES:
            self._fill(limit)
        sent = [int(m["Attributes"]["SentTimestamp"]) / 1000 for m in self._fetched.values()]
        self._left -= len(sent)
        self._found_none = not sent
        self._found_only_new = bool(sent) and min(sent) > self._opened_at
        return [*map(_record, self._fetched.values())]

    def acknowledge(self) -> None:
        handles = [message["ReceiptHandle"] for message in self._fetched.values()]
        self._fetched = {}
        requests = [
            [{"Id": str(n), "ReceiptHandle": handles[n]} for n in ten]
            for ten in _tens(len(handles))
        ]
        if refused := [one for ten in self._pool.map(self._delete, requests) for one in ten]:
            raise _entry_error(refused[0], "DeleteMessageBatch")

    def caught_up(self) -> bool:
        """A queue has no end to read to, and its counts lag, so neither sign is trusted alone."""
        if self._found_only_new:
            return self._left <= 0
        return self._found_none and not self._count()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._sqs.close()

    def _fill(self, limit: int) -> None:
        """Each request is paid for, so more are made at once only while they come back well filled.

        A FIFO group is in one answer at most, so the order of the answers does not matter.
        """
        until, width = time.monotonic() + FILL_TIME, 1
        while time.monotonic() < until:
            had, size = len(self._fetched), sum(len(m["Body"]) for m in self._fetched.values())
            room = min(limit, FETCH_BYTES * had // max(size, 1)) - had
            asked = max(0, min(room, width * MAX_ENTRIES))
            answers = [self._pool.submit(self._receive, len(ten), 0) for ten in _tens(asked)]
            for answer in answers:
                # Keep what the others brought. If the trouble lasts, the next request raises.
                self._keep([] if answer.exception() else answer.result())
            if 2 * (len(self._fetched) - had) <= asked:
                return
            width = min(2 * width, CONNECTIONS)

    def _keep(self, messages: list[Any]) -> None:
        # Of a message that comes twice, only the latest receipt handle deletes it.
        self._fetched |= {message["MessageId"]: message for message in messages}

    def _receive(self, count: int, seconds: int) -> list[Any]:
        reply = _call(
            self._sqs.receive_message,
            QueueUrl=self._url,
            MaxNumberOfMessages=count,
            WaitTimeSeconds=seconds,
            VisibilityTimeout=self._visibility,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["SentTimestamp", "MessageGroupId"],
        )
        return list(reply.get("Messages", ()))

    def _delete(self, entries: list[dict[str, str]]) -> list[Any]:
        """The failures that will not pass, such as that of a handle that has expired.

        Others are tried again, since a record that stays holds its FIFO group back for a lease.
        """
        until, pause, refused = time.monotonic() + GRACE, FIRST_PAUSE, []
        while True:
            try:
                reply = _call(self._sqs.delete_message_batch, QueueUrl=self._url, Entries=entries)
                refused += [one for one in reply.get("Failed", ()) if one["SenderFault"]]
                passing = {one["Id"]: one for one in reply.get("Failed", ()) if one not in refused}
                if not (entries := [entry for entry in entries if entry["Id"] in passing]):
                    return refused
                raise _entry_error(passing[entries[0]["Id"]], "DeleteMessageBatch")
            except Exception:
                if time.monotonic() + pause > until:
                    raise
            time.sleep(pause)
            pause *= 2

    def _count(self) -> int:
        reply = _call(self._sqs.get_queue_attributes, QueueUrl=self._url, AttributeNames=_COUNTS)
        return sum(int(reply["Attributes"][name]) for name in _COUNTS)


def _record(message: Any) -> Record:
    headers = {
        name: value.get("StringValue", value.get("BinaryValue"))
        for name, value in message.get("MessageAttributes", {}).items()
    }
    body = message["Body"].encode(errors="surrogatepass")
    group = message["Attributes"].get("MessageGroupId")
    return Record(body, message["MessageId"], headers, key=group)


def _entry_error(failure: Any, operation: str) -> Exception:
    error: Exception = ClientError({"Error": failure}, operation)
    return error


class _Entry(NamedTuple):
    at: int  # among the messages of its `send`
    size: int
    fields: dict[str, Any]


class _Writer:
    """A queue's URL is `folder` and a message's destination. `key` stands in for a `group`."""

    def __init__(
        self,
        folder: str,
        client: Mapping[str, Any],
        group: Callable[[Any], str] | None,
        key: KeyFunction | None,
    ) -> None:
        self._folder, self._client, self._group, self._key = folder, client, group, key
        self._clients: dict[str, Any] = {}  # by host
        self._pool = ThreadPoolExecutor(CONNECTIONS, "thresher-sqs")

    def send(self, messages: Sequence[Outgoing]) -> list[Exception | None]:
        """No two messages of one call have an order between them, so requests go side by side."""
        results: dict[int, Exception | None] = {}
        queues: dict[str, list[_Entry]] = {}
        for at, message in enumerate(messages):
            try:
                entry = self._entry(at, message)
                queues.setdefault(self._folder + message.to, []).append(entry)
            except Exception as error:
                results[at] = Refused(error_text(error))
        away: dict[Any, Exception] = {}  # by client
        requests = [
            (self._client_for(url), url, entries, away)
            for url, listed in queues.items()
            for entries in _requests(listed)
        ]
        for answers in self._pool.map(lambda request: _send(*request), requests):
            results |= answers
        # Raising has all of them sent again, and a standard queue would keep both copies.
        if away and None not in results.values():
            raise next(iter(away.values()))
        return [results[at] for at in range(len(messages))]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for client in self._clients.values():
            client.close()

    def _client_for(self, url: str) -> Any:
        if (host := urlsplit(url).netloc) not in self._clients:
            self._clients[host] = _connect(url, self._client)
        return self._clients[host]

    def _entry(self, at: int, message: Outgoing) -> _Entry:
        """One bad entry can fail a whole request, so SQS's rules are checked here."""
        _check_url(self._folder + message.to)
        member, headers = message.member, dict(message.headers)
        if len(headers) < MAX_ATTRIBUTES or ID_HEADER in headers:
            headers[ID_HEADER] = member.id
        body = message.body.decode(errors="surrogateescape")
        _check_text("Its body", body)
        attributes = _attributes(headers)
        size = len(message.body) + sum(len(f"{n}String{v}".encode()) for n, v in headers.items())
        if size > MAX_BYTES:
            raise Refused(f"It takes {size:,} bytes, over SQS's limit of {MAX_BYTES >> 20} MiB.")
        fields = {"Id": str(at), "MessageBody": body, "MessageAttributes": attributes}
        if message.to.endswith(".fifo"):
            # An id is unique only within a tenant and a class, and may be used again later.
            kind = type(member.message).__name__
            own = _digest(member.tenant, kind, member.id, member.sent_at, body)
            key = self._key and encode_key(self._key(member.message))
            group = own if key is None else _digest(member.tenant, key)
            fields |= {"MessageDeduplicationId": own, "MessageGroupId": group}
        if self._group:
            group = fields["MessageGroupId"] = self._group(member.message)
            if not (isinstance(group, str) and _GROUP_ID.fullmatch(group)):
                raise Refused("group must return 1 to 128 ASCII letters, digits or punctuation.")
        return _Entry(at, size, fields)


def _attributes(headers: dict[str, str]) -> dict[str, dict[str, str]]:
    if len(headers) > MAX_ATTRIBUTES:
        raise Refused(f"It has {len(headers)} headers, and SQS carries {MAX_ATTRIBUTES}.")
    for name, value in headers.items():
        if not _ATTRIBUTE_NAME.fullmatch(name):
            raise Refused(
                f"SQS cannot carry a header named {name!r:.60}. Use up to 256 letters, digits, _, "
                "- and single dots between them, and do not begin with AWS. or Amazon."
            )
        _check_text(f"Its header {name}", value)
    return {name: {"DataType": "String", "StringValue": value} for name, value in headers.items()}


def _check_text(what: str, text: str) -> None:
    if not text:
        raise Refused(f"{what} is empty, which SQS does not allow.")
    if _FORBIDDEN.search(text):
        raise Refused(f"{what} is not text that SQS carries. Encode it, as with base64.")


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def _requests(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    request: list[_Entry] = []
    for entry in entries:
        if len(request) == MAX_ENTRIES or sum(e.size for e in request) + entry.size > MAX_BYTES:
            yield request
            request = []
        request.append(entry)
    yield request


def _send(
    sqs: Any, url: str, entries: list[_Entry], away: dict[Any, Exception]
) -> dict[int, Exception | None]:
    """A host that is `away` is not asked again, or each request would wait out its timeout."""
    if sqs in away:
        return {entry.at: away[sqs] for entry in entries}
    try:
        reply = _call(sqs.send_message_batch, QueueUrl=url, Entries=[e.fields for e in entries])
    except ClientError as error:  # SQS has answered
        return {entry.at: _verdict(error, shared=len(entries) > 1) for entry in entries}
    except Exception as error:
        away[sqs] = error
        return {entry.at: error for entry in entries}
    results: dict[int, Exception | None] = {int(e["Id"]): None for e in reply.get("Successful", ())}
    for failure in reply.get("Failed", ()):
        results[int(failure["Id"])] = _verdict(_entry_error(failure, "SendMessageBatch"), False)
    return results


def _verdict(error: Any, shared: bool) -> Exception:
    is_bad = _code(error).endswith(_BAD_MESSAGE)
    return Refused(error_text(error), shared) if is_bad else error
