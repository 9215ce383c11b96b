"""From a value to JSON. These are the counterparts of the readers in `reading.py`."""

import copy
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from thresher.core.codec import classes
from thresher.core.codec.reading import read_array, read_object

# msgspec writes only these exact classes. A subclass, such as Django's `SafeString`, is stored as
# its base. Each function is the base's own, because the subclass may have overridden it.
_AS_BASE: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: memoryview,
    Decimal: Decimal.__str__,
    datetime: datetime.isoformat,
    date: date.isoformat,
    time: time.isoformat,
    timedelta: timedelta.__pos__,
}


class NoForm(TypeError):
    """JSON has no form for the value."""

    def __init__(self, value: Any) -> None:
        super().__init__(f"JSON has no form for a {type(value).__name__}")
        self.value = value


def dump_model(model: Any, by_alias: bool = True, **options: Any) -> bytes:
    text: str = model.model_dump_json(by_alias=by_alias, round_trip=True, warnings=False, **options)
    return text.encode()


def _to_plain(value: Any) -> Any:
    if classes.is_model(type(value)):
        return Raw(dump_model(value))
    if isinstance(value, classes.AS_TEXT):
        return str(value)
    for base in type(value).__mro__:
        if base in _AS_BASE:
            return _AS_BASE[base](value)
    raise NoForm(value)


by_msgspec = msgspec.json.Encoder(enc_hook=_to_plain).encode


def by_own_rules(value: Any, by_name: bool = False, sparse: bool = False) -> bytes:
    """`by_name` passes over pydantic's aliases, and `sparse` leaves out its defaults."""

    def prepare(value: Any) -> Any:
        cls: Any = type(value)
        if cls in classes.SCALARS or isinstance(value, Enum):
            return value
        if classes.is_pydantic(cls):
            return Raw(_dump(value, by_name, sparse))
        if classes.is_struct(cls):
            twin = copy.copy(value)  # so that its names, its tag and the like apply
            for name, part in classes.parts(value).items():
                msgspec.structs.force_setattr(twin, name, prepare(part))
            return twin
        if classes.has_fields(cls) or isinstance(value, dict):
            found = classes.parts(value).items()
            return {key: prepare(part) for key, part in found if part is not msgspec.UNSET}
        if isinstance(value, list | tuple | set | frozenset):
            return [*map(prepare, value)]
        return value

    return by_msgspec(prepare(value))


def _dump(value: Any, by_name: bool, sparse: bool) -> bytes:
    options: dict[str, Any] = {"by_alias": not by_name, "exclude_defaults": sparse}
    if classes.pydantic_reads_names():
        options["fallback"] = partial(_stranger, by_name, sparse)
    cls: Any = type(value)
    if classes.is_model(cls):
        return dump_model(value, **options)
    return bytes(classes.adapter(cls).dump_json(value, round_trip=True, warnings=False, **options))


def _stranger(by_name: bool, sparse: bool, value: Any) -> Any:
    return msgspec.json.decode(by_own_rules(value, by_name, sparse))


def fill(record: bytes, written: bytes) -> bytes:
    """The record, with what it lacks or has as null taken from `written`."""
    kinds = record.lstrip()[:1] + written[:1]
    if record == b"null":
        return written
    if record == written or kinds not in (b"{{", b"[["):
        return record
    given: dict[Any, Raw]
    known: dict[Any, Raw]
    if kinds == b"{{":
        given, known = read_object(record), read_object(written)
    else:
        given, known = dict(enumerate(read_array(record))), dict(enumerate(read_array(written)))
    filled = given | {
        key: Raw(fill(bytes(given[key]), bytes(part))) if key in given else part
        for key, part in known.items()
    }
    if filled == given:
        return record
    return msgspec.json.encode(filled if kinds == b"{{" else [*filled.values()])
