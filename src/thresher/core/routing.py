"""From a published value to a draft for each of its handlers."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache

from msgspec.structs import astuple, replace

from thresher.core.bundles import Bundle, NewBundle, new_ref
from thresher.core.codec import Codec, encode_headers
from thresher.core.errors import ConfigError, MessageError
from thresher.core.handlers import AnyHandler
from thresher.core.keys import encode_key, encode_scope
from thresher.core.messages import Draft, Headers, PublishOptions
from thresher.core.times import Duration, seconds, shown, to_timestamp
from thresher.core.versions import encode_version

MAX_ID = 500
MAX_TENANT = 100
MAX_PRIORITY = 100
CHUNK_DRAFTS = 2_000
CHUNK_BYTES = 4 * 2**20


class Router:
    """Routes by exact class. Every handler of a class gets its own copy."""

    def __init__(self, handlers: Iterable[AnyHandler], now: Callable[[], float]) -> None:
        self.now = now
        self.queues: list[str] = []
        self._routes: dict[type, tuple[Codec, list[tuple[AnyHandler, str]]]] = {}
        for handler in handlers:
            self.queues.append(handler.name)
            for cls, codec in handler.codecs.items():
                first, targets = self._routes.setdefault(cls, (codec, []))
                if first is not codec:
                    raise ConfigError(
                        f"{targets[0][0].name} and {handler.name} give {codec.name} different type "
                        "arguments, and messages are routed by class. Make a subclass for each."
                    )
                targets.append((handler, handler.kind_of(cls)))
        # Telemetry sets this, to add the trace context to what is published.
        self.add_headers: Callable[[], Headers] | None = None

    @property
    def classes(self) -> list[type]:
        return list(self._routes)

    def handlers_of(self, cls: type) -> list[AnyHandler]:
        return [handler for handler, _ in self._route(cls)[1]]

    def draft(self, message: object, options: PublishOptions) -> tuple[str, list[Draft]]:
        """One message's id and drafts."""
        ids: list[str] = []
        [drafts] = self.chunks([message], options, ids)
        return ids[0], drafts

    def bundle(
        self, bundle: Bundle | None, options: PublishOptions
    ) -> tuple[NewBundle | None, PublishOptions]:
        """What `publish_many` is to store of a bundle, and the options for its members."""
        if bundle is None:
            return None, options
        if not isinstance(bundle, Bundle):
            raise ConfigError('bundle takes a Bundle, as in bundle=thresher.Bundle("import-7").')
        id = _check_text(bundle.id, "bundle.id", MAX_ID)
        tenant = None if callable(options.tenant) else options.tenant
        of_then = PublishOptions(tenant, priority=options.priority)
        thens = [] if bundle.then is None else self.draft(bundle.then, of_then)[1]
        new = NewBundle(id, new_ref(id, self.now()), thens)
        return new, replace(options, bundles=new.ref)

    def check_many(self, messages: object, options: PublishOptions) -> None:
        if isinstance(options.id, str):
            raise ConfigError(
                "With one id for all, only the first message would be stored. Give publish_many a "
                "function of the message, as in id=lambda m: m.order_id."
            )
        if not isinstance(messages, Iterable) or type(messages) in self._routes:
            raise ConfigError("publish_many takes an iterable of messages. Use publish for one.")

    def chunks(
        self, messages: Iterable[object], options: PublishOptions, ids: list[str] | None = None
    ) -> Iterator[list[Draft]]:
        """Drafts in chunks of bounded size. The messages' ids are added to `ids`.

        This loop runs once for each message published, so it does per message only what may
        differ per message.
        """
        tenant, id, delay, at, priority, expires_in, headers, bundles = astuple(options)
        wait = None if delay is None else seconds(delay, "delay") or None
        life = None if expires_in is None else seconds(expires_in, "expires_in")
        due = None if at is None else _due_time(at, delay)
        if life is not None:
            _check_outlives(wait if due is None else due - self.now(), life)
        if type(priority) is not int or abs(priority) > MAX_PRIORITY:
            priority = check_priority(priority)
        added = self.add_headers() if self.add_headers else None
        varies = callable(tenant) or callable(headers)
        owner = None if callable(tenant) else tenant
        scope = tenant_scope(owner)
        encoded = None if callable(headers) else _encode_headers(headers, added)
        prefix = secrets.token_hex(12)
        chunk: list[Draft] = []
        size = 0
        for number, message in enumerate(messages):
            codec, targets = self._routes.get(type(message)) or self._route(type(message))
            body = codec.encode(message)
            if varies:
                if callable(tenant):
                    owner = tenant(message)
                    scope = tenant_scope(owner)
                if callable(headers):
                    encoded = _encode_headers(headers(message), added)
            given = None if id is None else id(message) if callable(id) else id
            if given is None:
                message_id, dedupe_key = f"{prefix}-{number}", None
            else:
                message_id = _check_text(given, "id", MAX_ID)
                dedupe_key = _dedupe_prefix(codec.name, owner) + message_id
            for handler, kind in targets:
                draft = Draft(
                    handler.name, scope, message_id, kind, body, None, None, encoded, dedupe_key,
                    wait, life, None, None, priority, due, None, None, bundles,
                )  # fmt: skip
                if handler.key_by or handler.group_by or handler.weigh:
                    locate(draft, handler, message, owner)
                chunk.append(draft)
                size += len(body)
            if ids is not None:
                ids.append(message_id)
            if size >= CHUNK_BYTES or len(chunk) >= CHUNK_DRAFTS:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def _route(self, cls: type) -> tuple[Codec, list[tuple[AnyHandler, str]]]:
        if cls in self._routes:
            return self._routes[cls]
        if issubclass(cls, list | tuple):
            raise ConfigError("publish takes one message. Use publish_many for several.")
        known = ", ".join(sorted(f"{c.__module__}.{c.__qualname__}" for c in self._routes))
        raise ConfigError(
            f"No handler takes a {cls.__module__}.{cls.__qualname__}. Messages are routed by exact "
            f"class, and this app takes: {known or 'nothing'}. List a handler for it in App([...])."
        )


def locate(draft: Draft, handler: AnyHandler, message: object, tenant: str | None) -> None:
    """Fill in the key, group and weight that the handler's functions give the message."""
    try:
        if handler.key_by:
            draft.key = encode_key(handler.key_by(message))
            draft.ordered = 1 if handler.order_by and draft.key is not None else None
            if handler.version_by and draft.key is not None:
                draft.version = encode_version(handler.version_by(message))
        if handler.group_by:
            draft.scope = encode_scope(tenant, encode_key(handler.group_by(message)))
        if handler.weigh and not handler.batcher:
            draft.weight = check_weight(handler.weigh(message))
    except Exception as error:
        error.add_note(f"Raised by a key, version or weigh function of the handler {handler.name}.")
        raise


def check_weight(weight: float) -> float:
    try:
        valid = math.isfinite(weight) and weight >= 0
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise MessageError(f"weigh returned {shown(weight)}. Return a finite number, 0 or more.")
    return float(weight)


def check_priority(priority: int) -> int:
    if not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise ConfigError(
            f"priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}; "
            f"got {shown(priority)}."
        )
    return int(priority)


def _due_time(at: datetime, delay: Duration | None) -> float:
    if delay is not None:
        raise ConfigError("at and delay both say when the message is due. Give one.")
    return to_timestamp(at, "at")


def _check_outlives(wait: float | None, life: float) -> None:
    if wait and wait >= life:
        raise ConfigError(
            f"This message would expire after {life:g} s, and is not due for {wait:g} s, so it "
            "could never run. expires_in counts from now: add the wait to it."
        )


def _encode_headers(headers: Headers | None, added: Headers | None) -> str | None:
    return encode_headers({**added, **(headers or {})} if added else headers)


def _check_text(text: str, name: str, limit: int) -> str:
    if not isinstance(text, str):
        raise MessageError(f"{name} must be a str, not {type(text).__name__}. Pass str({name}).")
    if not 0 < len(text) <= limit:
        raise MessageError(f"{name} must have 1 to {limit} characters; this has {len(text):,}.")
    if not text.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise MessageError(f"{name} holds a NUL or a lone surrogate, which stores refuse.")
    return text if type(text) is str else "".join(("", text))


def tenant_scope(tenant: str | None) -> str:
    return "" if tenant is None else _cached_scope(_check_text(tenant, "tenant", MAX_TENANT))


@lru_cache(4096)
def _cached_scope(tenant: str) -> str:
    return encode_scope(tenant, None)


@lru_cache(4096)
def _dedupe_prefix(class_name: str, tenant: str | None) -> str:
    # The id itself follows undigested: ids that arrive in order then fill the index in order.
    named = class_name + encode_scope(tenant, None)
    return hashlib.blake2b(named.encode(), digest_size=10).hexdigest()
