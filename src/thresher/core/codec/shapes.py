"""What the JSON of an annotation may hold: a union's members, an object's keys, an array's items.

Where a class has code of its own that takes the raw value, the answer is `Any`.
"""

import types
import typing
from collections import abc, deque
from datetime import date, datetime
from functools import cache
from typing import Any, Literal, NamedTuple

import msgspec

from thresher.core.codec import classes
from thresher.core.codec.classes import origin

LISTS = (
    *(list, set, frozenset, deque),
    *(abc.Sequence, abc.MutableSequence, abc.Collection, abc.Set, abc.MutableSet),
)

_RAW_HOOKS = {"BeforeValidator", "PlainValidator", "WrapValidator", "Json"}
# At run time, these classes of pydantic's are no kind of date.
_PYDANTIC_DATES = {
    **dict.fromkeys(["PastDate", "FutureDate"], date),
    **dict.fromkeys(["AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"], datetime),
}


class Key(NamedTuple):
    """A key of a class's JSON object. The names of one field share one instance."""

    annotation: Any = Any
    required: bool = False


def members(annotation: Any) -> list[Any]:
    """What a value of this annotation may be, other than unset."""
    annotation = classes.unwrap(annotation, opaque=_takes_raw)
    cls = origin(annotation)
    if cls in (typing.Union, types.UnionType):
        return [member for inner in typing.get_args(annotation) for member in members(inner)]
    if getattr(cls, "__pydantic_root_model__", False):
        return members((_pydantic_keys(cls) or {}).get("root", Key()).annotation)
    if getattr(cls, "__module__", None) == "pydantic.types":
        return [_PYDANTIC_DATES.get(getattr(cls, "__name__", ""), annotation)]
    return [] if cls is msgspec.UnsetType else [annotation]


def is_typed_dict(cls: Any) -> bool:
    """`typing.is_typeddict` does not know that of typing_extensions, which pydantic asks for."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def has_keys(cls: Any) -> bool:
    return is_typed_dict(cls) or (classes.has_fields(cls) and classes.is_object(cls))


def is_mapping(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, abc.Mapping) and not is_typed_dict(cls)


def is_array(cls: Any) -> bool:
    is_row = classes.is_struct(cls) and not classes.is_object(cls)
    return cls is tuple or cls in LISTS or classes.is_named_tuple(cls) or is_row


def items(annotation: Any, count: int) -> list[Any]:
    """The annotation of each item of an array that has so many."""
    cls, found = origin(annotation), list(typing.get_args(annotation))
    if cls in LISTS or (cls is tuple and ... in found):
        found = found[:1] * count
    elif cls is not tuple:
        has_tag = classes.is_struct(cls) and cls.__struct_config__.tag_field is not None
        found = [Any] * has_tag + list((_annotations(annotation) or {}).values())
    return found[:count] + [Any] * (count - len(found))


def keeps_extras(cls: Any) -> bool:
    return classes.pydantic_config(cls).get("extra") == "allow"


@cache
def json_keys(annotation: Any) -> dict[str, Key] | None:
    """The keys of its JSON object, or None if they cannot be known."""
    cls = origin(annotation)
    if not has_keys(cls):
        return None
    if classes.is_pydantic(cls):
        return _pydantic_keys(cls)
    if (hints := _annotations(annotation)) is None or _has_aliases(cls, hints):
        return None
    if is_typed_dict(cls):
        return {name: Key(hint, name in cls.__required_keys__) for name, hint in hints.items()}
    fields = classes.fields(cls)
    keys = {f.name: Key(Any if f.converter else hints[f.name], f.required) for f in fields}
    if classes.is_struct(cls):
        config = cls.__struct_config__
        named = dict(zip(cls.__struct_encode_fields__, keys.values(), strict=True))
        return named | ({config.tag_field: Key(Literal[config.tag])} if config.tag_field else {})
    return {name: keys[f.name] for f in fields for name in (f.name, f.argument) if name}


def _annotations(annotation: Any) -> dict[str, Any] | None:
    try:
        return classes.annotations(annotation)
    except NameError:  # a model that holds the class may know names that its module lacks
        return None


def _has_aliases(cls: Any, hints: dict[str, Any]) -> bool:
    """Whether a model that holds this plain class would know its fields by other names."""
    extras = [extra for hint in hints.values() for extra in getattr(hint, "__metadata__", ())]
    if classes.is_dataclass(cls):
        extras += [field.default for field in classes.fields(cls)]
    named = any(getattr(extra, "validation_alias", None) for extra in extras)
    return named or bool(classes.pydantic_config(cls).get("alias_generator"))


def _takes_raw(metadata: abc.Iterable[Any]) -> bool:
    return any(type(extra).__name__ in _RAW_HOOKS for extra in metadata)


def _holds_plain_class(annotation: Any) -> bool:
    cls = origin(annotation)
    is_plain = is_typed_dict(cls) or (classes.is_dataclass(cls) and not classes.is_pydantic(cls))
    return is_plain or any(map(_holds_plain_class, typing.get_args(annotation)))


@cache
def _pydantic_keys(cls: Any) -> dict[str, Key] | None:
    config, found = classes.pydantic_config(cls), cls.__pydantic_decorators__
    validators = [*found.model_validators.values(), *found.root_validators.values()]
    renames = any(validator.info.mode != "after" for validator in validators)
    if renames or getattr(cls, "__pydantic_custom_init__", False):
        return None
    validators = [*found.field_validators.values(), *found.validators.values()]
    raw = {name for v in validators if v.info.mode != "after" for name in v.info.fields}
    hands_down = config.get("alias_generator") or keeps_extras(cls)  # to the plain classes in it
    keys = {name: Key() for name in found.computed_fields}  # it writes these, so files have them
    for name, field in classes.pydantic_fields(cls).items():
        is_raw = raw & {name, "*"} or _takes_raw(field.metadata)
        is_raw = is_raw or (hands_down and _holds_plain_class(field.annotation))
        key = Key(Any if is_raw else field.annotation, field.is_required())
        alias = field.validation_alias or field.alias or name
        for choice in getattr(alias, "choices", [alias]):
            first, *deeper = getattr(choice, "path", [choice])
            keys[first] = Key() if deeper else key
        if config.get("populate_by_name") or config.get("validate_by_name"):
            keys[name] = key
    return keys
