import enum
import math
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

import thresher
from tests.support.classes import Classes, collector, view
from tests.support.messages import Job, Spy, jobs
from thresher import MessageError


class Colour(enum.Enum):
    RED = "red"


class Model(pydantic.BaseModel):
    when: datetime
    full_name: str = pydantic.Field(alias="fullName")
    score: float = 0


@dataclass
class Rich:
    blob: bytes
    price: Decimal
    id: UUID
    day: date
    wait: timedelta
    colour: Colour
    pair: tuple[int, str]
    tags: set[str]
    counts: dict[int, float]
    model: Model
    big: int


class Struct(msgspec.Struct, rename="camel"):
    first_name: str
    job: Job | None = None


@attrs.define
class Attrs:
    values: list[float]


@dataclass(eq=False)
class NoEquality:
    value: float


@dataclass
class Loose:
    value: Any = None
    maybe: float | None = None
    count: int = 0


NOW = datetime(2026, 1, 2, 3, 4, 5, 678901, UTC)
MODEL = Model(when=NOW, fullName="é")
RICH = Rich(
    b"\0\xff", Decimal("1.10"), UUID(int=7), NOW.date(), timedelta(0.5), Colour.RED, (1, "\0"),
    {"a"}, {1: 0.1}, MODEL, 2**63 + 1,
)  # fmt: skip


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_same_message_for_every_kind_of_class(make_app):
    seen, sent = [], [RICH, MODEL, Struct("a", Job(1)), Attrs([1e-320]), Loose(nested(120))]
    app = make_app(collector(Rich | Model | Struct | Attrs | Loose | NoEquality, seen))
    app.publish_many([*sent, NoEquality(1.5)])
    app.drain()
    assert seen.pop().value == 1.5
    assert seen == sent


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (Loose(maybe=math.nan), "Loose.maybe"),
        (Loose(value=[math.inf]), r"Loose.value\[0\]"),
        (Loose(value=(1, 2)), "is a tuple"),
        (Loose(value=NOW), "is a datetime"),
        (Loose(value={1: 2}), "Loose.value"),
        (Loose(value=object()), "no form for a"),
        (Loose(value="\ud800"), "Loose.value holds a lone surrogate"),
        (Loose(count="7"), "count"),
        (Loose(count=None), "count"),
        (Loose(nested(129)), "128 levels"),
        (Loose(nested(100_000)), "128 levels"),
        (NoEquality(math.nan), "NaN"),
        (Model(when=NOW, fullName="", score=math.nan), "score"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_same_message_or_publish_raises(open_app, message, cause):
    app = open_app("memory://", collector(type(message), []))
    with pytest.raises(MessageError, match=cause):
        app.publish(message)
    assert app.status()["work"].pending == 0


def test_same_message_for_random_values(open_app):
    random, seen, sent = Random(0), [], []
    atoms = [None, True, 0, -(2**63), 0.1, math.nan, "", '"[\\', "🌾", b"x", NOW, (), Colour.RED]

    def value(depth):
        kind = random.randrange(3 if depth else 1)
        parts = [value(depth - 1) for _ in range(random.randrange(4) if kind else 0)]
        return [random.choice(atoms), parts, {str(n): part for n, part in enumerate(parts)}][kind]

    app = open_app("memory://", collector(Loose, seen))
    for message in (Loose(value(3)) for _ in range(500)):
        try:
            app.publish(message)
        except MessageError:
            continue
        sent.append(message)
    app.drain()
    assert 100 < len(sent) < 500
    assert repr(seen) == repr(sent)


@pytest.mark.parametrize("seed", range(8))
def test_same_message_for_random_classes_of_every_kind(open_app, seed):
    classes = Classes(Random(seed))
    for _ in range(15):
        cls, make = classes.record(depth=3)
        seen, sent = [], [make() for _ in range(5)]
        app = open_app("memory://", collector(cls, seen))
        app.publish_many(sent)
        app.drain()
        assert view(seen) == view(sent)


def test_same_message_identity_through_retries_probes_and_replay(make_app, clock):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish_many(jobs(8, bad=[3]), tenant="a", headers=lambda job: {"n": str(job.n)})
    app.drain()
    clock.advance(100)
    app.dead_letters.replay()
    app.drain()
    views = [m for context in spy.contexts for m in context.members if m.message.n == 3]
    assert len(views) > 6
    assert len({(m.id, m.tenant, m.headers["n"], m.sent_at) for m in views}) == 1


def test_same_message_after_fields_were_added_removed_or_the_class_renamed(open_app, shared_url):
    old = make_dataclass("Order", [("id", int), ("gone", str)])
    new = make_dataclass("Purchase", [("id", int), ("added", str, field(default="default"))])
    open_app(shared_url, collector(old, [])).publish(old(1, "x"))
    seen = []
    open_app(shared_url, collector(new, seen)).drain()
    assert seen == [new(1)]


def test_isolated_a_body_that_no_longer_decodes_is_dead_alone(open_app, shared_url):
    old, new = (make_dataclass("Order", [("id", kind)]) for kind in (int | str, int))
    lenient, strict = [], []
    before = open_app(shared_url, collector(old, lenient))
    before.publish_many([old(1), old("two"), old(3)])
    after = open_app(shared_url, collector(new, strict))
    assert after.drain() == thresher.Drained(handled=2, dead=1)
    [letter] = after.dead_letters.find()
    assert (letter.message, letter.body, letter.attempts) == (None, b'{"id":"two"}', 0)
    assert "$.id" in letter.error
    assert before.dead_letters.replay() == 1
    before.drain()
    assert (lenient, strict) == ([old("two")], [new(1), new(3)])


def test_a_class_that_left_a_union_is_not_taken_for_the_one_that_stayed(open_app, shared_url):
    upsert, delete = (make_dataclass(name, [("id", int)]) for name in ("Upsert", "Delete"))
    open_app(shared_url, collector(upsert | delete, [])).publish_many([delete(1), upsert(2)])
    seen = []
    assert open_app(shared_url, collector(upsert, seen)).drain().dead == 1
    assert seen == [upsert(2)]
