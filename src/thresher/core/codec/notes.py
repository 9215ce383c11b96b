"""What a stored body says of itself, where its fields alone would not give the message back.

The note is a last key, so a body stays JSON:

    {"id":1,"email":null,"$thresher":{"set":{"":["id"]}}}
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from thresher.core.codec import classes

_KEY = b'"$thresher":'
_WRAPPER = b'{"$value":'  # around JSON that is no object


class Note(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, frozen=True):
    own: bool = False  # it is read by `reading.by_own_rules`, with the next two
    by_name: bool = False
    convert: bool = False
    set: dict[str, list[str]] = {}  # `model_fields_set`, by a model's path
    wrapped: bool = False


BLANK = Note()

_decode = msgspec.json.Decoder(Note).decode


def attach(body: bytes, note: Note) -> bytes:
    if note == BLANK:  # a space keeps a message's own last key from being taken for a note
        return body if detach(body)[0] is body else body + b" "
    body = body.strip()
    if body.endswith(b"}"):
        start = body[:-1].rstrip()
    else:
        start, note = _WRAPPER + body, msgspec.structs.replace(note, wrapped=True)
    return b"".join((start, b"," if start != b"{" else b"", _KEY, msgspec.json.encode(note), b"}"))


def detach(body: bytes) -> tuple[bytes, Note]:
    if not body.endswith(b"}}") or (place := body.rfind(_KEY)) < 0:
        return body, BLANK
    try:
        note = _decode(body[place + len(_KEY) : -1])
    except msgspec.DecodeError:  # the key is part of the message
        return body, BLANK
    start = body[:place].rstrip().removesuffix(b",")  # a hook may have written it anew
    return start.removeprefix(_WRAPPER) if note.wrapped else start + b"}", note


def fields_set(sent: Any, got: Any) -> dict[str, list[str]]:
    """Which fields were set, for each model that would otherwise arrive with others set."""
    arrived = {path: model.model_fields_set for path, model in _models(got, "")}
    return {
        path: sorted(model.model_fields_set)
        for path, model in _models(sent, "")
        if model.model_fields_set != arrived.get(path, model.model_fields_set)
    }


def restore_fields_set(message: Any, noted: dict[str, list[str]]) -> None:
    for path, model in _models(message, ""):
        if path in noted:
            known = {*model.__dict__, *(model.__pydantic_extra__ or ())}
            model.model_fields_set.clear()
            model.model_fields_set.update(known.intersection(noted[path]))


def _models(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if classes.is_model(type(value)):
        yield path, value
        if not value.__pydantic_extra__ and _all_scalars(value.__dict__.values()):
            return
    elif isinstance(value, list | tuple | set | frozenset) and _all_scalars(value):
        return
    parts = classes.parts(value)
    for step, part in enumerate(parts.values()) if isinstance(value, dict) else parts.items():
        if type(part) not in classes.SCALARS:
            yield from _models(part, f"{path}.{step}")


def _all_scalars(values: Any) -> bool:
    return classes.SCALARS.issuperset(map(type, values))
