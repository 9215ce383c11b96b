"""A body that a person wrote, for each kind of class."""

import enum
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

import attrs
import msgspec
import pydantic
import pytest

from thresher.core.codec import codec_for
from thresher.core.errors import MessageError
from thresher.core.written import read_body


@dataclass
class Plain:
    count: int
    active: bool = True


class Struct(msgspec.Struct, tag=True):
    count: int
    active: bool = True


@attrs.define
class Attrs:
    count: int
    active: bool = True


class Model(pydantic.BaseModel, strict=True):
    count: int
    active: bool = True


def read(annotation, text):
    holder = msgspec.defstruct("Holder", [("value", annotation)])
    return read_body(b'{"value": %b}' % text.encode(), codec_for(holder)).value


@pytest.mark.parametrize("cls", [Plain, Struct, Attrs, Model])
def test_values_are_converted_and_unknown_keys_refused_at_any_depth(cls):
    body, expected = '{"count": "3", "active": 0}', cls(count=3, active=False)
    assert read_body(body.encode("utf-8-sig"), codec_for(cls)) == expected
    assert read(dict[str, list[cls | None]], f'{{"a": [{body}, null]}}') == {"a": [expected, None]}
    with pytest.raises(MessageError, match=r"no field 'activ', at `\$.value\[0\]`. Write 'active'"):
        read(list[cls], '[{"count": 3, "activ": false}]')


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (int, "9007199254740993.0", 9007199254740993),
        (Decimal, "0.10000000000000000000010", Decimal("0.10000000000000000000010")),
        (int | float, '"1.5"', 1.5),
        (int | str, '"3"', "3"),
        (str, '" [007]"', " [007]"),
        (Literal[1, 2], '"2"', 2),
        (enum.IntEnum("Level", "LOW HIGH"), '"2"', 2),
        (datetime, '"2026-03-01 09:30"', datetime(2026, 3, 1, 9, 30)),
    ],
)
def test_conversion_loses_nothing(annotation, text, expected):
    assert str(read(annotation, text)) == str(expected)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(bool, "2"), (int, "true"), (float | None, '"inf"'), (datetime, '"45000"'), (str, "3")],
)
def test_what_would_be_a_guess_is_refused(annotation, text):
    with pytest.raises(MessageError, match="not a valid Holder"):
        read(annotation, text)


def from_hex(value):
    return int(value, 16) if isinstance(value, str) else value


@attrs.define
class Converted:
    code: int = attrs.field(converter=from_hex)


class Validated(pydantic.BaseModel):
    code: Annotated[int, pydantic.BeforeValidator(from_hex)]


@pytest.mark.parametrize("cls", [Converted, Validated])
def test_a_classs_own_converter_gets_the_text(cls):
    assert read_body(b'{"code": "10"}', codec_for(cls)).code == 16
