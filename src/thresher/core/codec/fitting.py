"""Fits a value that a person wrote to an annotation, ahead of its class's own rules.

Those rules pass over a key that they do not know, and most refuse "3" for a number. Here the key is
refused and the text converted. What cannot be converted is left for the class to take or refuse.
"""

import json
import math
import re
import reprlib
import typing
from collections import Counter, abc
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from thresher.core.codec import classes, shapes
from thresher.core.codec.classes import origin
from thresher.core.codec.reading import by_own_rules
from thresher.core.errors import MessageError, printable


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise MessageError(f"it has the key {shown(key)} more than once. Keep one")
    return found


# A fraction stays as it was written, so that a Decimal gets every digit.
PARSER = json.JSONDecoder(parse_float=Raw, parse_constant=Raw, object_pairs_hook=_without_repeats)

_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WHOLE = re.compile(r"([-+]?\d+)(\.0+)?")
_NUMBER = re.compile(r"[-+]?(\d+)([.,]\d*)?")
# Text for a union takes the first of these that it can be.
_FORMS = {
    int: "a whole number in plain digits, such as 1234",
    Decimal: "a number such as 1234.5, with no unit or thousands separator",
    float: "a number such as 1234.5, with no unit or thousands separator",
    bool: "true, false, 1 or 0",
    date: "a date such as 2026-03-01",
    datetime: "a time such as 2026-03-01 09:30",
    time: "a time of day such as 09:30",
}


class Fitting:
    """For one message. `decimal` is the decimal mark of numbers in text, or None if unknown."""

    def __init__(self, ignore_unknown: bool, decimal: str | None) -> None:
        self.advice: dict[str, str] = {}  # by path, for each value that could not be converted
        self._ignore_unknown = ignore_unknown
        self._decimal = decimal
        self._in_pydantic = False  # which picks the best member of a union by itself

    def fit(self, given: Any, value: Any, path: str = "$") -> Any:
        if type(value) is given or value is None:
            return value
        return self._fit(shapes.members(given), value, path)

    def _fit(self, members: list[Any], value: Any, path: str) -> Any:
        if Any in members or type(value) in members:
            return value
        if isinstance(value, str):
            if any(_takes_text(member, value) for member in members):
                return value
            if value.startswith(("[", "{")) and path != "$" and any(map(_has_parts, members)):
                with suppress(json.JSONDecodeError):  # as in a table's cell
                    return self._fit(members, PARSER.decode(value), path)
        if isinstance(value, dict):
            return self._object(members, value, path)
        if isinstance(value, list):
            return self._array(members, value, path)
        return self._scalar(members, value, path)

    def _array(self, members: list[Any], value: list[Any], path: str) -> list[Any]:
        rows = [shapes.items(m, len(value)) for m in members if shapes.is_array(origin(m))]
        if not rows:
            return value
        fitted = []
        for n, (part, first, *others) in enumerate(zip(value, *rows, strict=True)):
            given = typing.Union[first, *others] if others else first
            fitted.append(self.fit(given, part, f"{path}[{n}]"))
        return fitted

    def _object(self, members: list[Any], value: dict[str, Any], path: str) -> dict[str, Any]:
        if (annotation := self._meant(members, value)) is None:
            return value
        cls = origin(annotation)
        if shapes.is_mapping(cls):
            inner = [*typing.get_args(annotation), Any, Any][1]
            return {key: self.fit(inner, part, f"{path}[...]") for key, part in value.items()}
        if (keys := shapes.json_keys(annotation)) is None:
            return value
        fitted = {}
        if not value.keys() <= keys.keys():
            if shapes.keeps_extras(cls):
                fitted = dict(value)
            else:
                self._check_unknown(cls.__name__, keys, value, path)
        outer, self._in_pydantic = self._in_pydantic, self._in_pydantic or classes.is_pydantic(cls)
        fitted |= {
            name: self.fit(keys[name].annotation, part, f"{path}.{name}")
            for name, part in value.items()
            if name in keys
        }
        self._in_pydantic = outer
        if not outer:
            _check_choice(members, cls, fitted, path)
        return fitted

    def _meant(self, members: list[Any], value: dict[str, Any]) -> Any:
        """The member that an object is nearest to, or None to leave it to the class."""
        objects = [m for m in members if shapes.has_keys(origin(m)) or shapes.is_mapping(origin(m))]
        if len(objects) < 2:
            return next(iter(objects), None)
        distances = [_distance(member, value) for member in objects]
        least = min(distances)
        is_refused = least.unknown_keys and not self._ignore_unknown  # whichever is meant
        if distances.count(least) > 1 and not is_refused:
            return None
        return objects[distances.index(least)]

    def _check_unknown(
        self, name: str, keys: abc.Collection[str], value: dict[str, Any], path: str
    ) -> None:
        unknown = [key for key in value if key not in keys]
        if self._ignore_unknown and (path != "$" or len(unknown) < len(value)):
            return
        for key in unknown if path == "$" else ():
            first = value[key][0] if isinstance(value[key], list) and value[key] else None
            if isinstance(first, dict) and not first.keys().isdisjoint(keys):
                raise MessageError(
                    f"it is no {name}, but holds a list of them under {shown(key)}. Give that "
                    "list by itself"
                )
        raise UnknownKey(name, unknown[0], keys, "" if path == "$" else f", at `{path}`")

    def _scalar(self, members: list[Any], value: Any, path: str) -> Any:
        kinds = {type(option) for member in members for option in _options(member)}
        forms = [form for form in _FORMS if form in members or form in kinds]
        has_fractions = float in forms or Decimal in forms
        if isinstance(value, Raw) and int in forms and not has_fractions:
            return int(whole[1]) if (whole := _WHOLE.fullmatch(bytes(value).decode())) else value
        if type(value) is int and forms == [bool]:
            return self._text(forms, str(value), value, path)
        if not (isinstance(value, str) and forms):
            return value
        text = value.strip()
        if has_fractions and not text.lstrip("+-").isdigit():
            forms = [form for form in forms if form is not int]
        return self._text(forms, text, value, path)

    def _text(self, forms: list[Any], text: str, value: Any, path: str) -> Any:
        for cls in forms:
            is_number = cls in (int, float, Decimal)
            given = self._with_point(text, cls, path) if is_number else text
            with suppress(ValueError, msgspec.ValidationError):
                return _convert(given, cls)
        fix = f"Write {_FORMS[forms[0]]}"
        # pydantic would take a spreadsheet's count of days for seconds since 1970.
        if forms[0] in (date, datetime) and (n := _NUMBER.fullmatch(text)) and len(n[1]) < 9:
            raise MessageError(f"`{printable(path)}` is {shown(text)}, a number. {fix}")
        self.advice[path] = f"It is {shown(value)}. {fix}"
        return value

    def _with_point(self, text: str, cls: type, path: str) -> str:
        if self._decimal == "," and "." in text:
            cause = "but the decimal mark is a comma. Write it with no point"
        elif _MAYBE_THOUSANDS.fullmatch(text) and cls is int:
            cause = "whose mark may separate thousands. Write it in plain digits"
        elif _MAYBE_THOUSANDS.fullmatch(text) and self._decimal is None:
            cause = "whose mark may separate thousands. Name the decimal mark with --decimal"
        else:
            return text if self._decimal == "." else text.replace(",", ".")
        raise MessageError(f"`{printable(path)}` is {shown(text)}, {cause}")


class UnknownKey(MessageError):
    def __init__(self, name: str, key: str, keys: abc.Collection[str], where: str = "") -> None:
        close = get_close_matches(key[:100].lower(), keys, 1)
        fix = f"Write {close[0]!r} if that was meant" if close else f"It has {', '.join(keys)}"
        super().__init__(f"{name} has no field {shown(key)}{printable(where)}. {fix}")


def shown(value: object) -> str:
    return printable(reprlib.repr(value))


def _check_choice(members: list[Any], meant: type, value: dict[str, Any], path: str) -> None:
    """A union is read as the first member that can be, which may pass over the keys of a later."""
    if len(rivals := [member for member in members if classes.has_fields(origin(member))]) < 2:
        return
    try:
        read = by_own_rules(typing.Union[*rivals], False, True)
        chosen = type(read(msgspec.json.encode(value)))
    except (ValueError, TypeError, msgspec.DecodeError):  # reading the message will say why
        return
    if chosen is not meant and chosen in map(origin, rivals):
        raise MessageError(
            f"`{printable(path)}` has the keys of {meant.__name__}, but would be read as "
            f"{chosen.__name__}. Give each class of that union a tag"
        )


def _options(member: Any) -> list[Any]:
    """The values of a `Literal` or an enum, as JSON has them."""
    is_enum = isinstance(member, type) and issubclass(member, Enum)
    options = member if is_enum else typing.get_args(member) if origin(member) is Literal else ()
    return [option.value if isinstance(option, Enum) else option for option in options]


def _has_parts(member: Any) -> bool:
    cls = origin(member)
    return shapes.has_keys(cls) or shapes.is_mapping(cls) or shapes.is_array(cls)


def _takes_text(member: Any, text: str) -> bool:
    """Whether the text may be meant as it is."""
    if member is type(None) or origin(member) in _FORMS:
        return False
    return text in options if (options := _options(member)) else not _has_parts(member)


class _Distance(NamedTuple):
    wrong_tags: int = 0
    missing_keys: int = 0
    unknown_keys: int = 0


def _distance(member: Any, value: dict[str, Any]) -> _Distance:
    if (keys := shapes.json_keys(member) if shapes.has_keys(origin(member)) else None) is None:
        return _Distance()
    given = {name: keys[name] for name in value if name in keys}
    tags = {name: _options(classes.unwrap(key.annotation)) for name, key in given.items()}
    required = {id(key) for key in keys.values() if key.required}
    return _Distance(
        sum(value[name] not in options for name, options in tags.items() if options),
        len(required - set(map(id, given.values()))),
        0 if shapes.keeps_extras(origin(member)) else len(value) - len(given),
    )


def _convert(text: str, cls: Any) -> Any:
    if cls in (date, datetime, time):
        # Only 20260301 is ISO 8601 for sure. 1701011200000 ms would be read as 12 January 1701.
        if _NUMBER.fullmatch(text) and (len(text) != 8 or cls is time):
            raise ValueError(text)
        return cls.fromisoformat(text)
    if cls is int:  # a float would lose digits, and a spreadsheet's 1.23457E+11 has lost them
        return int(whole[1] if (whole := _WHOLE.fullmatch(text)) else text)
    if cls is not float:
        return msgspec.convert(text, cls, strict=False)
    if not math.isfinite(number := float(text)):  # it would be written as null
        raise ValueError(text)
    return number
