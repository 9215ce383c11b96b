"""Dead letters as messages, for the handlers of `DeadLetter`.

A copy's body is the letter's fields. In place of its `message`, which may be of any class, it has
the `kind` that the letter's own handler needs to decode that anew.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import msgspec

from thresher.core.codec import codec_for
from thresher.core.errors import DecodeError
from thresher.core.handlers import AnyHandler
from thresher.core.keys import encode_scope
from thresher.core.letters import to_letter
from thresher.core.messages import DeadLetter, DeadRow, Draft
from thresher.core.routing import locate


class _Kind(msgspec.Struct):
    kind: str | None = None


_decode_kind = msgspec.json.Decoder(_Kind).decode


def with_letters_decoded(handlers: Mapping[str, AnyHandler]) -> dict[str, AnyHandler]:
    """An app's handlers. Those of `DeadLetter` get the means to decode the others' messages."""
    if not any(DeadLetter in handler.codecs for handler in handlers.values()):
        return dict(handlers)
    plain = codec_for(DeadLetter)

    def decode(body: bytes) -> DeadLetter:
        letter: DeadLetter = plain.decode(body)
        if (kind := _decode_kind(body).kind) and letter.handler in handlers:
            with suppress(DecodeError):
                return replace(letter, message=handlers[letter.handler].decode(kind, letter.body))
        return letter

    codec = copy.copy(plain)
    codec.decode = decode
    return {name: handler.with_codec(DeadLetter, codec) for name, handler in handlers.items()}


def copies_of(handlers: Mapping[str, AnyHandler], row: DeadRow) -> list[Draft]:
    """None for a letter of such a handler itself, or one that failed would feed itself."""
    if row.queue not in handlers or DeadLetter in handlers[row.queue].codecs:
        return []
    if row.hidden:  # `on_dead_letter` has failed to redact it. A kind may hold a record's key.
        row = msgspec.structs.replace(row, body=b"", headers=None, kind="")
    body = msgspec.json.encode({**msgspec.to_builtins(to_letter(row, None)), "kind": row.kind})
    scope, drafts = encode_scope(row.tenant, None), []
    for handler in handlers.values():
        if DeadLetter in handler.codecs:
            kind = handler.kind_of(DeadLetter)
            drafts.append(Draft(handler.name, scope, row.id, kind, body, priority=row.priority))
            # It goes without a key rather than not at all, as when `message` is None.
            with suppress(Exception):
                locate(drafts[-1], handler, handler.decode(kind, body), row.tenant)
    return drafts
