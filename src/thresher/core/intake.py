"""From a broker's records to drafts, or to dead letters. Nothing in a record can stop it."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from zlib import crc32

from thresher.core.codec import (
    MAX_HEADERS,
    codec_for,
    decode_headers,
    encode_headers,
)
from thresher.core.errors import (
    ConfigError,
    DecodeError,
    MessageError,
    printable,
    storable,
)
from thresher.core.handlers import AnyHandler
from thresher.core.keys import encode_scope
from thresher.core.letters import RAW as RAW
from thresher.core.letters import Origin, describe
from thresher.core.messages import DeadRow, Draft
from thresher.core.routing import Router, locate, tenant_scope
from thresher.core.sources import Record, Source, as_text, header_text

MAX_PLAIN_ID = 300
MAX_KEPT_HEADER = 500  # of each header, when together they are over the limit


class Taken(NamedTuple):
    drafts: list[Draft]
    # Each with the dedupe key that drops a repeat of it. The caller fills in their times.
    letters: list[tuple[str | None, DeadRow]]


class Intake:
    """A source, joined to the handlers that it feeds."""

    def __init__(self, source: Source, router: Router) -> None:
        self.source = source
        self._routes = {
            cls: (codec_for(cls), [(h, h.kind_of(cls)) for h in router.handlers_of(cls)])
            for cls in source.classes
        }
        self.handlers = {h.name: h for _, targets in self._routes.values() for h, _ in targets}
        self.ordered = any(handler.key_by for handler in self.handlers.values())
        self._prefix = _digest(source.name.encode())[:16]

    def take(self, records: Sequence[Record]) -> Taken:
        """This loop runs once for each record, so a plain one passes through few calls."""
        taken = Taken([], [])
        source, routes, add = self.source, self._routes, taken.drafts.append
        only = routes[source.classes[0]] if source.plain else None
        fresh = secrets.token_hex(12)
        for number, record in enumerate(records):
            body, message_id, dedupe_key = record.body, record.id, None
            if not message_id:
                message_id = f"{fresh}-{number}"
            elif record.position is None:
                dedupe_key = self._prefix + identity(record)
            if len(message_id) > MAX_PLAIN_ID or not message_id.isprintable():
                message_id = printable(message_id)
            tenant, scope, headers = None, "", None
            try:
                if record.headers:
                    if source.tenant_header:
                        tenant = _tenant(record.headers, source.tenant_header)
                        scope = tenant_scope(tenant)
                    headers = encode_headers(as_text(record.headers))
                if only and not record.fault:
                    codec, targets = only
                    message = codec.read(body)
                    body = codec.keep(body, message)
                else:
                    message = source.message(record)
                    codec, targets = routes.get(type(message)) or self._refuse(message)
                    body = codec.encode(message)
            except (Exception, SystemExit) as error:
                for name in self.handlers:
                    draft = Draft(name, scope, message_id, "", body, dedupe_key=dedupe_key)
                    self._reject(taken, record, draft, tenant if scope else None, error)
                continue
            for handler, kind in targets:
                draft = Draft(
                    handler.name, scope, message_id, kind, body, None, None, headers, dedupe_key,
                    priority=source.priority,
                )  # fmt: skip
                if handler.key_by or handler.group_by or handler.weigh:
                    try:
                        locate(draft, handler, message, tenant)
                    except (Exception, SystemExit) as error:
                        self._reject(taken, record, draft, tenant, error)
                        continue
                add(draft)
        return taken

    def _refuse(self, message: object) -> Any:
        known = " or ".join(cls.__name__ for cls in self._routes)
        raise DecodeError(f"A record was decoded to a {type(message).__name__}. Return a {known}.")

    def _reject(
        self, taken: Taken, record: Record, draft: Draft, tenant: str | None, error: BaseException
    ) -> None:
        # A key function's letter is an ordinary one, if the handler can read the broker's bytes.
        kind = draft.kind if draft.body is record.body else ""
        row = DeadRow(
            draft.queue, encode_scope(tenant, None), tenant, draft.id,
            kind or Origin(self.source.name, record.fault, record.key).kind, None,
            _kept_headers(record.headers or {}, self.source.tenant_header), *describe(error),
            f"it could not be taken in from {self.source.name}", 0, 0, 0, 0, record.body,
        )  # fmt: skip
        taken.letters.append((draft.dedupe_key and f"{draft.dedupe_key} {draft.queue}", row))


def identity(record: Record) -> str:
    """One printable line, the same only for a redelivery."""
    text = f"{record.id} {record.stamp} {crc32(record.body)}"
    if len(text) > MAX_PLAIN_ID or not text.isprintable():
        return _digest(text.encode(errors="surrogatepass"))
    return text


def intakes_for(sources: Iterable[Source], router: Router) -> list[Intake]:
    listed = list(sources) if isinstance(sources, Iterable) else [None]
    intakes = []
    for source in listed:
        if not isinstance(source, Source):
            raise ConfigError("App's sources takes a list, as in sources=[redis.Source(...)].")
        intakes.append(Intake(source, router))
    for name, count in Counter(intake.source.name for intake in intakes).items():
        if count > 1:
            raise ConfigError(
                f"{count} sources read {name}, and each would get some of its records. List it "
                "once, with a union as its message_type. If they do differ, give each a name=."
            )
    return intakes


def take_again(row: DeadRow, handler: AnyHandler, intakes: Iterable[Intake]) -> Draft | None:
    """The draft that today's source makes of a raw letter, or None if it still can make none."""
    name, fault, key = Origin.of(row.kind)
    feeding = {i.source.name: i for i in intakes if handler.name in i.handlers}
    if name not in feeding and len(feeding) == 1:  # the only source has moved, or been renamed
        [name] = feeding
    if name not in feeding:
        return None
    headers = decode_headers(row.headers)
    record = Record(row.body, row.id, headers, fault=fault, key=key)
    if row.tenant and (tenant_header := feeding[name].source.tenant_header):
        headers[tenant_header] = row.tenant  # on_dead_letter may have removed the header
    drafts = feeding[name].take([record]).drafts
    # A record of a union may turn out to be for other handlers, whose own letters stand for it.
    draft = next((draft for draft in drafts if draft.queue == handler.name), None)
    if draft:
        draft.dedupe_key, draft.headers, draft.sent_at = None, row.headers, row.sent_at
    return draft


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=20).hexdigest()


def _tenant(headers: Mapping[Any, Any], name: str) -> str | None:
    value = headers.get(name, headers.get(name.encode()))
    if value is None:
        return None
    tenant = value.decode(errors="replace") if isinstance(value, bytes) else header_text(value)
    if "\N{REPLACEMENT CHARACTER}" in tenant:  # a client may have put it there already
        raise MessageError(f"The tenant, in the header {name}, is not UTF-8.")
    return tenant


def _kept_headers(headers: Mapping[Any, Any], tenant_header: str | None) -> str | None:
    """All of a dead record's headers, or as much of them as the limit allows."""
    try:
        text = as_text(headers)
    except (RecursionError, ValueError):
        text = {
            header_text(n): header_text(v)
            for n, v in headers.items()
            if not isinstance(v, dict | list)
        }
    try:
        return encode_headers(text)
    except MessageError:
        kept, room = {}, MAX_HEADERS
        for name in sorted(text, key=lambda name: (name != tenant_header, len(text[name]))):
            pair = storable(name, MAX_KEPT_HEADER), storable(text[name], MAX_KEPT_HEADER)
            if (room := room - len(json.dumps(pair))) > 0:
                kept[pair[0]] = pair[1]
        return encode_headers(kept)
