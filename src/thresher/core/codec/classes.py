"""What Thresher needs to know of dataclasses, Structs, and attrs and pydantic classes.

attrs and pydantic are optional, so each is imported only once one of its classes has been met.
"""

import dataclasses
import ipaddress
import typing
from collections.abc import Callable, Iterator
from functools import cache
from inspect import get_annotations
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

# msgspec has no form for these. `str` writes them, and the class reads that back.
AS_TEXT = (
    PurePath,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})

_CONSTANT_FACTORIES = (None, list, dict, set, frozenset, tuple, bytearray)


class Field(NamedTuple):
    name: str
    required: bool = False
    default: Any = None
    factory: Callable[..., Any] | None = None
    takes_self: bool = False
    converter: Any = None
    argument: str | None = None  # its name in `__init__`, for an attrs class


def origin(annotation: Any) -> Any:
    return typing.get_origin(annotation) or annotation


def is_model(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_validate_json")


def is_pydantic_dataclass(cls: Any) -> bool:
    return is_dataclass(cls) and "__pydantic_validator__" in vars(cls)


def is_pydantic(cls: Any) -> bool:
    return is_model(cls) or is_pydantic_dataclass(cls)


def is_dataclass(cls: Any) -> bool:
    return isinstance(cls, type) and dataclasses.is_dataclass(cls)


def is_attrs(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__attrs_attrs__")


def is_struct(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, msgspec.Struct)


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def has_fields(cls: Any) -> bool:
    return is_model(cls) or is_dataclass(cls) or is_struct(cls) or is_attrs(cls)


def pydantic_fields(cls: Any) -> dict[str, Any]:
    return dict(cls.model_fields if is_model(cls) else cls.__pydantic_fields__)


def pydantic_config(cls: Any) -> dict[str, Any]:
    return dict(cls.model_config if is_model(cls) else getattr(cls, "__pydantic_config__", {}))


@cache
def adapter(cls: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(cls)


@cache
def pydantic_reads_names() -> bool:
    """Whether pydantic has `by_name` and `fallback`."""
    import pydantic

    return tuple(map(int, pydantic.VERSION.split(".")[:2])) >= (2, 11)


@cache
def fields(cls: Any) -> list[Field]:
    if is_pydantic(cls):
        return [Field(n, factory=f.default_factory) for n, f in pydantic_fields(cls).items()]
    if is_attrs(cls):
        return [*map(_attrs_field, cls.__attrs_attrs__)]
    listed: Any = msgspec.structs.fields(cls) if is_struct(cls) else dataclasses.fields(cls)
    missing = msgspec.NODEFAULT if is_struct(cls) else dataclasses.MISSING
    return [
        Field(f.name, f.default is missing, f.default)
        if f.default_factory is missing
        else Field(f.name, factory=f.default_factory)
        for f in listed
    ]


def _attrs_field(given: Any) -> Field:
    import attrs

    default = given.default
    factory, takes_self = None, False
    if type(default) is attrs.Factory:
        factory, takes_self = default.factory, default.takes_self
    argument = given.alias if given.init else None
    required = default is attrs.NOTHING and given.init
    return Field(given.name, required, default, factory, takes_self, given.converter, argument)


def annotations(annotation: Any) -> dict[str, Any]:
    """Each field's annotation, with a generic class's arguments filled in."""
    cls = origin(annotation)
    if is_pydantic(cls):
        return {name: field.annotation for name, field in pydantic_fields(cls).items()}
    hints = typing.get_type_hints(cls, include_extras=True)
    names = [field.name for field in fields(cls)] if has_fields(cls) else list(hints)
    arguments = dict(_arguments(annotation))
    found = {}
    for name in names:
        owner = next((base for base in cls.__mro__ if name in get_annotations(base)), cls)
        found[name] = fill(hints.get(name, Any), arguments.get(owner, {}))
    return found


def _arguments(annotation: Any) -> Iterator[tuple[type, dict[Any, Any]]]:
    cls = origin(annotation)
    own = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(annotation), strict=False))
    yield cls, own
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin(base), type) and origin(base) not in (typing.Generic, typing.Protocol):
            yield from _arguments(fill(base, own) if own else base)


def fill(annotation: Any, arguments: dict[Any, Any]) -> Any:
    if isinstance(annotation, typing.TypeVar):
        return arguments.get(annotation, annotation.__bound__ or Any)
    if typing.get_origin(annotation) and (open_ := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(fill(parameter, arguments) for parameter in open_)]
    return annotation


def unwrap(annotation: Any, opaque: Callable[[Any], bool] | None = None) -> Any:
    """What an alias, a `NewType` or a qualifier stands for. Metadata that is `opaque` hides it."""
    cls, arguments = origin(annotation), typing.get_args(annotation)
    if type(cls).__name__ == "TypeAliasType":
        filled = fill(cls.__value__, dict(zip(cls.__type_params__, arguments, strict=False)))
        return unwrap(filled, opaque)
    if isinstance(annotation, typing.NewType):
        return unwrap(annotation.__supertype__, opaque)
    if arguments and cls in (typing.Annotated, typing.Final, typing.Required, typing.NotRequired):
        return Any if opaque and opaque(arguments[1:]) else unwrap(arguments[0], opaque)
    return annotation


def reached(annotation: Any) -> list[type]:
    """The classes with fields that a value of this annotation may be or hold."""
    seen, waiting = [], [annotation]
    while waiting:
        if (annotation := unwrap(waiting.pop())) in seen:
            continue
        seen.append(annotation)
        cls = origin(annotation)
        if isinstance(cls, type) and (
            has_fields(cls) or is_named_tuple(cls) or typing.is_typeddict(cls)
        ):
            try:
                waiting += annotations(annotation).values()
            except (NameError, TypeError):  # the class's library will say what is wrong
                continue
        waiting += typing.get_args(annotation)
    return [cls for cls in map(origin, seen) if has_fields(cls)]


def is_misread(cls: type) -> bool:
    """Whether msgspec would take this for a plain class, and pass over its library's rules."""
    return is_pydantic_dataclass(cls) or (
        is_attrs(cls)
        and any(
            f.converter
            or f.takes_self
            or f.name.startswith("_")
            or f.argument not in (f.name, None)
            for f in fields(cls)
        )
    )


def strangers(cls: Any) -> dict[str, Any]:
    """The fields of a pydantic class that hold Structs or attrs classes, which it cannot read."""
    return {name: inner for name, inner in annotations(cls).items() if holds_stranger(inner)}


def holds_stranger(annotation: Any) -> bool:
    return any(is_struct(cls) or is_attrs(cls) for cls in reached(annotation))


def invents(cls: Any) -> bool:
    """Whether decoding runs code that may make a value up, such as `uuid4`."""
    if any(f.factory not in _CONSTANT_FACTORIES or f.converter for f in fields(cls)):
        return True
    if is_pydantic(cls):
        found = cls.__pydantic_decorators__
        annotated = [extra for field in pydantic_fields(cls).values() for extra in field.metadata]
        if found.validators or found.field_validators or found.model_validators:
            return True
        if found.root_validators or any(hasattr(extra, "func") for extra in annotated):
            return True
    hooks = ("__post_init__", "__attrs_post_init__", "__pydantic_post_init__")
    return any(getattr(cls, hook, None) for hook in hooks)


def is_object(cls: Any) -> bool:
    """Whether its JSON is an object with a key for each field."""
    if is_struct(cls):
        return not cls.__struct_config__.array_like
    return not getattr(cls, "__pydantic_root_model__", False)


def parts(value: Any) -> dict[Any, Any]:
    """What a value holds: by field name, by key, or by position."""
    cls: Any = type(value)
    if has_fields(cls):
        if is_model(cls):
            named = {name: value.__dict__.get(name) for name in cls.model_fields}
            return named | (value.__pydantic_extra__ or {})
        return {f.name: getattr(value, f.name, msgspec.UNSET) for f in fields(cls)}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):  # a set's own order differs between processes
        return dict(enumerate(sorted(value, key=repr)))
    return {}
