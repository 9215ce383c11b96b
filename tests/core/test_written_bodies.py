"""A body that a person wrote, for each kind of class."""

import enum
from collections.abc import MutableSequence
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import attrs
import msgspec
import pydantic
import pytest
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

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
        (int | float, '"-9007199254740993"', -9007199254740993),
        (int | bool, '"TRUE"', True),
        (int | Literal["auto"], '"3"', 3),
        (int | Literal["auto"], '"auto"', "auto"),
        (int | list[int], '"[\\"3\\"]"', [3]),
        (float, '"+.5"', 0.5),
        (time, '"09:30"', time(9, 30)),
        (date, '"20260301"', date(2026, 3, 1)),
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
    [
        (bool, "2"),
        (int, "true"),
        (float | None, '"inf"'),
        (datetime, '"45000"'),
        (str, "3"),
        (datetime, '"1701011200000"'),
        (time, '"12"'),
    ],
)
def test_what_would_be_a_guess_is_refused(annotation, text):
    with pytest.raises(MessageError, match=r"`\$.value`"):
        read(annotation, text)


def from_hex(value):
    return int(value, 16) if isinstance(value, str) else value


@attrs.define
class Converted:
    code: int = attrs.field(converter=from_hex)


class Validated(pydantic.BaseModel):
    code: Annotated[int, pydantic.BeforeValidator(from_hex)]


class MaybeValidated(pydantic.BaseModel):
    code: Annotated[int, pydantic.BeforeValidator(from_hex)] | None


@pytest.mark.parametrize("cls", [Converted, Validated, MaybeValidated])
def test_a_classs_own_converter_gets_the_text(cls):
    assert read_body(b'{"code": "10"}', codec_for(cls)).code == 16


class Dict(TypedDict, total=False):
    count: int
    active: bool


class Pair(NamedTuple):
    number: int
    plain: Plain


class Row(msgspec.Struct, array_like=True, tag=True):
    plain: Plain


class OtherStruct(msgspec.Struct, tag=True):
    count: str
    activ: bool = True


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    count: int
    active: bool = True


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    count: str
    activ: bool = True


class Other(pydantic.BaseModel):
    name: str


Root = pydantic.RootModel[list[Model]]
PLAIN = Plain(3, False)


@pytest.mark.parametrize(
    ("annotation", "layout", "expected"),
    [
        (Dict, "{%s}", {"count": 3, "active": False}),
        (Plain | str, "{%s}", PLAIN),
        (Plain | list[Plain], "[{%s}]", [PLAIN]),
        (MutableSequence[Plain], "[{%s}]", [PLAIN]),
        (tuple[int, Plain], '["1", {%s}]', (1, PLAIN)),
        (Pair, '["1", {%s}]', Pair(1, PLAIN)),
        (Row, '["Row", {%s}]', Row(PLAIN)),
        (Root, "[{%s}]", Root([Model(count=3, active=False)])),
        (OtherStruct | Struct, '{"type": "Struct", %s}', Struct(3, False)),
        (Dog | Cat, '{"kind": "cat", %s}', Cat(kind="cat", count=3, active=False)),
        (Other | Model, "{%s}", Model(count=3, active=False)),
        (list[Other] | list[Model], "[{%s}]", [Model(count=3, active=False)]),
    ],
)
def test_no_kind_of_holder_hides_a_mistyped_key(annotation, layout, expected):
    assert read(annotation, layout % '"count": "3", "active": 0') == expected
    with pytest.raises(MessageError, match="no field 'activ'"):
        read(annotation, layout % '"count": 3, "activ": false')


def test_a_key_that_is_given_twice_is_refused():
    with pytest.raises(MessageError, match=r"^it has the key 'active' more than once"):
        read(Plain, '{"active": false, "count": 3, "active": true}')


@pytest.mark.parametrize("annotation", [datetime, date | datetime, pydantic.AwareDatetime])
def test_a_model_does_not_take_a_count_of_days_for_seconds(annotation):
    codec = codec_for(pydantic.create_model("Visit", at=(annotation, ...)))
    with pytest.raises(MessageError, match=r"`\$.at` is '46082.5', a number"):
        read_body(b'{"at": "46082.5"}', codec)
    assert read_body(b'{"at": "1701011200000"}', codec).at.year == 2023


def test_a_models_own_ways_of_reading_are_left_to_it():
    class Names(TypedDict):
        first_name: str

    class Person(pydantic.BaseModel, alias_generator=to_camel):
        all_names: Names
        scores: pydantic.Json[list[int]]

    person = read_body(b'{"allNames": {"firstName": "Ann"}, "scores": "[1]"}', codec_for(Person))
    assert (person.all_names, person.scores) == ({"first_name": "Ann"}, [1])


def test_an_object_is_never_read_as_another_member_of_its_union():
    class Cat(pydantic.BaseModel):
        lives: int = 9

    class Dog(pydantic.BaseModel):
        breed: str = ""

    class Home(pydantic.BaseModel):
        pet: Cat | Dog

    with pytest.raises(MessageError, match="has the keys of Dog, but would be read as Cat"):
        read(Cat | Dog, '{"breed": "pug"}')
    assert read(Cat | Dog, '{"lives": "3"}') == Cat(lives=3)
    assert read(Home, '{"pet": {"breed": "pug"}}') == Home(pet=Dog(breed="pug"))
