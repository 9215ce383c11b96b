"""Each library's own rules, from a publisher and from a source."""

import json
import math
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr

import thresher
from tests.brokers.test_consumer import Listed
from tests.support.classes import TWICE, collector, view
from tests.support.messages import Job
from thresher import ConfigError, MessageError
from thresher.brokers import Record
from thresher.core.codec import codec_for

T = TypeVar("T")


class Patch(BaseModel):
    id: int
    name: str | None = None
    email: str | None = None


class LoosePatch(BaseModel):
    kind: Literal["patch"] = "patch"
    name: str = None
    email: str | None = None
    id: UUID = Field(default_factory=uuid4)


class Patches(pydantic.RootModel[list[Patch]]): ...


class Open(BaseModel, extra="allow"): ...


class Aliased(BaseModel):
    a: int = Field(validation_alias="A")
    b: int = Field(serialization_alias="B")


@pydantic.dataclasses.dataclass
class Line:
    qty: int = Field(gt=0)


class Pair(NamedTuple):
    line: Line
    n: int = 0


class Keyed(TypedDict):
    line: Line


@dataclass
class Box(Generic[T]):
    value: T


@dataclass
class LineBox(Box[list[Line]]): ...


@dataclass
class Tree:
    line: Line
    children: "list[Tree]"


class Left(msgspec.Struct, tag=True):
    line: Line


class Right(Left): ...


@attrs.define
class Private:
    _cents: int = attrs.field(converter=lambda euros: euros * 100)
    double: int = attrs.Factory(lambda self: 2 * self._cents, takes_self=True)


@attrs.define
class Converted:
    n: str = attrs.field(converter=int)
    jobs: list[Job] = attrs.field(converter=tuple)
    day: date = attrs.field(converter=date.fromisoformat)


@dataclass
class Holder:
    value: Any = None
    moment: datetime | None = None
    moments: frozenset[datetime] = frozenset()
    by_moment: dict[datetime, int] = field(default_factory=dict)
    paths: dict[Path, Path] = field(default_factory=dict)
    ratio: float = 0.0


@dataclass
class Shapes:
    pair: Pair
    keyed: Keyed
    either: Left | Right | int
    limited: Annotated[list[Line], msgspec.Meta(min_length=1)]
    price: Decimal = Decimal(0)


@dataclass
class Parcel:
    blob: bytes
    contents: int | Left


class Shipment(BaseModel, arbitrary_types_allowed=True):
    parcels: list[Parcel]


@pytest.fixture
def arrive(open_app, clock):
    def send(message):
        seen = []
        app = open_app("memory://", collector(type(message), seen), clock=clock)
        app.publish(message)
        assert app.drain().handled == 1
        return seen[0]

    return send


@pytest.mark.parametrize(
    "message",
    [
        Patch(id=1, name="x"),
        Patch(id=1, email=None),
        LoosePatch(email=None),
        Patches([Patch(id=1), Patch(id=2, name="x")]),
        Aliased(A=1, b=2),
        Line(1),
        LineBox([Line(1)]),
        Tree(Line(1), [Tree(Line(2), [])]),
        Shipment(parcels=[Parcel(b"abcd", Left(Line(1))), Parcel(b"", 2)]),
        Private(5),
        Converted("7", [Job(1)], "2026-01-02"),
        Holder(moment=TWICE),
        Holder(moment=TWICE.replace(fold=1)),
        Holder(moment=datetime(2026, 3, 29, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"))),
        Holder(paths={Path("a"): Path("/b")}),
        Open(**{"$thresher": {"own": True}}),
        Shapes(Pair(Line(1)), {"line": Line(2)}, Right(Line(3)), [Line(4)]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_it_arrives_as_it_was(arrive, message):
    assert view(arrive(message)) == view(message)


def test_a_repeated_hour_arrives_in_sets_and_keys(arrive):
    got = arrive(Holder(moments=frozenset([TWICE]), by_moment={TWICE.replace(fold=1): 1}))
    assert got.moments == {datetime(2026, 10, 25, 0, 30, tzinfo=UTC)}
    assert got.by_moment == {datetime(2026, 10, 25, 1, 30, tzinfo=UTC): 1}


@pytest.mark.parametrize("value", [Job(1), Aliased(A=1, b=2)], ids=type)
def test_a_generic_class_is_read_by_its_arguments(open_app, value):
    seen = []
    app = open_app("memory://", collector(Box[type(value)], seen))
    app.publish(Box(value))
    app.drain()
    assert seen == [Box(value)]


def test_a_record_of_a_union_is_validated_by_pydantic(take_in):
    records = [json.dumps({"type": "Right", "line": {"qty": qty}}) for qty in (-5, 1)]
    calls, letters = take_in(Left | Right, *records)
    assert (calls[1], len(letters)) == ([Right(Line(1))], 1)


def test_an_unset_field_keeps_its_value_when_its_default_changes(open_app, sqlite_url):
    old = pydantic.create_model("Plan", seats=(int, 1), gone=(int, 0))
    new = pydantic.create_model("Plan", seats=(int, 2), added=(int, 3))
    open_app(sqlite_url, collector(old, [])).publish(old(gone=1))
    seen = []
    open_app(sqlite_url, collector(new, seen)).drain()
    assert [(dict(plan), plan.model_fields_set) for plan in seen] == [
        ({"seats": 1, "added": 3}, set())
    ]


def test_other_programs_get_every_field_and_no_note():
    assert codec_for(Patch).export(Patch(id=1)) == b'{"id":1,"name":null,"email":null}'
    assert codec_for(Aliased).export(Aliased(A=1, b=2)) == b'{"a":1,"B":2}'
    assert codec_for(Line).export(Line(1)) == b'{"qty":1}'


class Login(BaseModel):
    password: SecretStr
    id: UUID = Field(default_factory=uuid4)


class Hidden(BaseModel):
    token: str = Field("", exclude=True)
    _cache: int = 0


class Doubling(BaseModel):
    n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]


def with_cache():
    model = Hidden()
    model._cache = 1
    return model


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (Login(password="hunter2"), "Login.password is a SecretStr, which hides"),
        (Holder(SecretStr("hunter2")), "Holder.value is a SecretStr, which hides"),
        (Hidden(token="hunter2"), "Hidden.token has exclude=True"),
        (with_cache(), "Hidden has a private attribute"),
        (Doubling(n=1), "Doubling.n would come back with another value"),
        (Holder(ratio=math.nan), "Holder.ratio is NaN"),
        (Holder(ratio=-math.inf), "Holder.ratio is infinite"),
        (Holder(ratio="1"), "Expected `float`, got `str` - at `$.ratio`"),
        (Holder([1, object()]), "no form for a object, at Holder.value[1]"),
        (Holder({1: 2}), "Holder.value would lose the key 1"),
        (Holder(Path("a")), "name PosixPath in its annotation"),
        (
            Holder(moment=TWICE.replace(tzinfo=timezone(timedelta(seconds=30)))),
            "Holder.moment has a UTC offset with seconds",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause_and_no_other(arrive, message, cause):
    with pytest.raises(MessageError) as refusal:
        arrive(message)
    assert cause in str(refusal.value)
    assert ("NaN" in str(refusal.value)) == ("NaN" in cause)
    assert "hunter2" not in str(refusal.value)


def test_a_model_that_contains_itself_is_refused(arrive):
    model = Open(inner=[])
    model.inner.append(model)
    with pytest.raises(MessageError, match="contains itself"):
        arrive(model)


def test_a_hook_can_redact_a_private_field(open_app, clock):
    @thresher.handler
    def work(message: Private):
        raise ValueError

    def redact(letter):
        letter.message._cents = 0

    app = open_app("memory://", work, on_dead_letter=redact, clock=clock)
    app.publish(Private(5))
    app.drain(give_up=True)
    assert [letter.message._cents for letter in app.dead_letters.find()] == [0]


def test_a_class_of_several_forms_is_held_to_the_limits(arrive):
    tree = Tree(Line(1), [])
    for _ in range(62):
        tree = Tree(Line(1), [tree])
    assert arrive(tree) == tree
    with pytest.raises(MessageError, match="128 levels"):
        arrive(Tree(Line(1), [Tree(Line(1), [tree])]))
    tree.children.append(tree)
    with pytest.raises(MessageError, match="contains itself"):
        arrive(tree)


@pytest.fixture
def take_in(open_app, clock):
    """Gives what each of two attempts saw of the records, and the dead letters."""

    def run(cls, *records):
        calls = []

        def work(items):
            calls.append(items)
            if len(calls) == 1:
                raise ConnectionError

        work.__annotations__["items"] = list[cls]
        source = Listed([Record(record.encode()) for record in records], cls)
        app = open_app("memory://", thresher.batch(work), sources=[source], clock=clock)
        app.drain()
        return calls, list(app.dead_letters.find())

    return run


@pytest.mark.parametrize(
    ("cls", "shape", "path"),
    [
        (Line, "%s", "qty"),
        (LineBox, '{"value": [%s]}', "$.value[0]"),
        (Left, '{"line": %s}', "$.line"),
    ],
)
def test_a_record_is_validated_by_pydantic_wherever_its_class_is(take_in, cls, shape, path):
    calls, letters = take_in(cls, shape % '{"qty": -5}', shape % "{}", shape % '{"qty": "1"}')
    assert [len(items) for items in calls] == [1, 1]
    assert "Line(qty=1)" in repr(calls[1])
    assert [path in letter.error for letter in letters] == [True, True]


def test_a_record_goes_through_converters_once(take_in):
    assert take_in(Private, '{"cents": 5}')[0] == [[Private(5)]] * 2
    record = '{"n": "7", "jobs": [{"n": 1}], "day": "2026-01-02"}'
    assert take_in(Converted, record)[0] == [[Converted("7", [Job(1)], "2026-01-02")]] * 2


def test_a_record_keeps_msgspecs_rules_around_another_librarys_class(take_in):
    line = {"qty": 1}
    good = {"pair": [line], "keyed": {"line": line}, "either": 1, "limited": [line]}
    bad = [{"limited": []}, {"either": {"line": line}}, {"keyed": {}}, {"pair": []}]
    exact = json.dumps(good)[:-1] + ', "price": 0.10000000000000000001}'
    calls, letters = take_in(Shapes, exact, *(json.dumps(good | change) for change in bad))
    assert [shapes.price for shapes in calls[1]] == [Decimal("0.10000000000000000001")]
    assert len(letters) == len(bad)


@dataclass
class Stamped:
    id: UUID = field(default_factory=uuid4)


class StampedStruct(msgspec.Struct, omit_defaults=True):
    inner: list[Stamped]
    id: UUID = msgspec.field(default_factory=uuid4)


@attrs.define
class StampedAttrs:
    _id: UUID = attrs.Factory(uuid4)


@pydantic.dataclasses.dataclass
class StampedLine:
    id: UUID = Field(default_factory=uuid4, validation_alias="ID")


@dataclass
class StampedLater:
    id: UUID | None = None

    def __post_init__(self):
        self.id = self.id or uuid4()


@pytest.mark.parametrize(
    ("cls", "record"),
    [
        (Stamped, " {}\n"),
        (StampedStruct, '{"inner": [{}]}'),
        (StampedAttrs, "{}"),
        (StampedLine, "{}"),
        (StampedLater, '{"id": null}'),
        (LoosePatch, '{"email": null}'),
        (Login, '{"password": "hunter2"}'),
    ],
)
def test_a_value_that_a_record_lacks_is_made_up_once(take_in, cls, record):
    (first, second), _ = take_in(cls, record)
    assert view(first) == view(second)
    if issubclass(cls, BaseModel):
        assert first[0].model_dump(exclude={"id"}, exclude_unset=True).keys() == {
            *json.loads(record)
        }


def test_a_filled_record_keeps_the_fields_that_its_class_does_not_know():
    codec, record = codec_for(StampedStruct), b'{"inner": [{"later": 1.10}]}'
    assert b'"later":1.10' in codec.keep(record, codec.read(record))


def test_a_record_with_nan_is_dead_by_that_name(take_in):
    _, [letter] = take_in(Holder, json.dumps({"ratio": math.nan}))
    assert "JSON has no NaN" in letter.error


@pytest.mark.parametrize("name", ["delay", "expires_in"])
@pytest.mark.parametrize("value", [10**400, -(10**5000), math.nan, "1"], ids=type)
def test_a_wrong_duration_is_named(open_app, name, value):
    with pytest.raises(ConfigError, match=f"^{name} must be"):
        open_app("memory://", collector(Job, [])).publish(Job(1), **{name: value})


@pytest.mark.parametrize("delay", [1e300, timedelta.max])
def test_a_delay_past_the_calendar_is_only_long(make_app, delay):
    app = make_app(collector(Job, []))
    app.publish(Job(1), delay=delay, expires_in=1e301)
    assert (app.drain().left, app.status()["work"].scheduled) == (1, 1)


@pytest.mark.parametrize("weight", ["3", None, 1j, 10**5000, Decimal("sNaN"), -1], ids=type)
def test_a_wrong_weight_is_named(open_app, weight):
    @thresher.batch(weigh=lambda job: weight, max_weight=1)
    def work(jobs: list[Job]): ...

    with pytest.raises(MessageError, match=r"^weigh returned"):
        open_app("memory://", work).publish(Job(1))
