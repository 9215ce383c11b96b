"""Random message classes of all four kinds, nested in each other, with values for them."""

import dataclasses
import enum
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic

import thresher

TWICE = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"))


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


ATOMS = {
    int: [0, -1, 2**63 - 1],
    float: [0.0, 0.1, -1e300, 5e-324],
    bool: [False, True],
    str: ["", "é🌾", '"[\\\0', '"$thresher":{}}'],
    bytes: [b"", b"abcd"],
    Decimal: [Decimal("1.10"), Decimal("-1E+30")],
    UUID: [UUID(int=7)],
    date: [date(2026, 2, 28)],
    datetime: [TWICE, TWICE.replace(fold=1), datetime(2026, 1, 2, 3, 4, 5, 6), datetime.now(UTC)],
    timedelta: [timedelta(0), timedelta(-3, 5, 7)],
    Path: [Path("/a/b c"), Path()],
    IPv4Address: [IPv4Address("192.0.2.1")],
    Size: list(Size),
}


def collector(cls, seen):
    def work(items):
        seen.extend(items)

    work.__annotations__["items"] = list[cls]
    return thresher.batch(work)


def view(value):
    """A form to compare that is stricter than `==`: it has types, and which fields are set."""
    cls = type(value)
    if isinstance(value, pydantic.BaseModel):
        return cls, view(dict(value)), value.model_fields_set
    if isinstance(value, msgspec.Struct):
        return cls, view(msgspec.structs.asdict(value))
    if attrs.has(cls):
        return cls, view(attrs.asdict(value, recurse=False))
    if dataclasses.is_dataclass(cls):
        return cls, view(vars(value))
    if isinstance(value, dict):
        return {key: view(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return cls, [view(part) for part in value]
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC).isoformat()
    return cls, value


class Classes:
    """`annotation` and `record` give a type, and a function that makes values of it."""

    def __init__(self, random):
        self.random = random
        self.numbers = count()

    def annotation(self, depth):
        random = self.random
        shape = random.choice(["atom", "record", "record", "holder"]) if depth else "atom"
        if shape == "atom":
            cls = random.choice(list(ATOMS))
            return cls, lambda: random.choice(ATOMS[cls])
        if shape == "record":
            return self.record(depth - 1)
        inner, make = self.annotation(depth - 1)
        return random.choice(
            [
                (list[inner], lambda: [make() for _ in range(random.randrange(3))]),
                (tuple[inner, ...], lambda: (make(), make())),
                (tuple[int, inner], lambda: (1, make())),
                (dict[int, inner], lambda: {n: make() for n in range(random.randrange(3))}),
                (inner | None, lambda: random.choice([None, make()])),
            ]
        )

    def record(self, depth):
        random = self.random
        fields = {f"f_{n}": self.annotation(depth) for n in range(random.randint(1, 3))}
        kind = random.choice([self.dataclass, self.struct, self.attrs, self.model, self.validated])
        cls, arguments = kind(f"C{next(self.numbers)}", {n: f[0] for n, f in fields.items()})

        def make():
            optional = {"count": random.choice([0, 5])} if random.random() < 0.5 else {}
            return cls(**{arguments.get(n, n): f[1]() for n, f in fields.items()}, **optional)

        return cls, make

    def coin(self):
        return self.random.random() < 0.5

    def dataclass(self, name, types):
        id = "id", UUID, dataclasses.field(default_factory=uuid4)
        fields = [*types.items(), ("count", int, 0), id]
        return dataclasses.make_dataclass(name, fields, frozen=self.coin()), {}

    def struct(self, name, types):
        options = ["array_like", "omit_defaults", "forbid_unknown_fields", "frozen", "tag"]
        config = {option: self.coin() for option in options}
        fields = [*types.items(), ("count", int, 0)]
        rename = self.random.choice([None, "camel"])
        return msgspec.defstruct(name, fields, rename=rename, **config), {}

    def attrs(self, name, types):
        body = {"__annotations__": {"_" * self.coin() + n: cls for n, cls in types.items()}}
        body["__annotations__"] |= {"count": int, "double": int}
        body["count"] = attrs.field(default=0, converter=(lambda n: n + 1) if self.coin() else None)
        twice = attrs.Factory(lambda self: 2 * self.count, takes_self=True)
        body["double"] = twice if self.coin() else 0
        return attrs.define(type(name, (), body), slots=self.coin()), {}

    def pydantic_body(self, types):
        body = {"__annotations__": {**types, "count": int, "id": UUID}}
        body |= {"count": 0, "id": pydantic.Field(default_factory=uuid4)}
        arguments = {}
        for name in types:
            option = self.random.choice([None, "alias", "validation_alias", "serialization_alias"])
            body[name] = pydantic.Field(**{option: name.upper()} if option else {})
            if option in ("alias", "validation_alias"):
                arguments[name] = name.upper()
        extra = self.random.choice(["ignore", "forbid"])
        return body, pydantic.ConfigDict(arbitrary_types_allowed=True, extra=extra), arguments

    def model(self, name, types):
        body, config, arguments = self.pydantic_body(types)
        body |= {"model_config": config, "__module__": __name__}
        return type(name, (pydantic.BaseModel,), body), arguments

    def validated(self, name, types):
        body, config, arguments = self.pydantic_body(types)
        return pydantic.dataclasses.dataclass(type(name, (), body), config=config), arguments
