"""Fits a value that a person wrote to an annotation, ahead of its class's own rules.

Those rules pass over a key that they do not know, and most refuse "3" for a number. Here the key is
refused and the text converted. What cannot be converted is left for the class to take or refuse.
"""

import json
import math
import re
import reprlib
import typing
from collections import abc
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from typing import Any, Literal

import msgspec
from msgspec import Raw

from thresher.core.codec import classes
from thresher.core.errors import MessageError, printable

# A fraction stays as it was written, so that a Decimal gets every digit.
PARSER = json.JSONDecoder(parse_float=Raw, parse_constant=Raw)

_LISTS = (list, set, frozenset, abc.Sequence, abc.Collection, abc.Set, abc.MutableSet)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_WHOLE = re.compile(r"(-?\d+)(\.0+)?")
_FORMS = {
    int: "a whole number in plain digits, such as 1234",
    float: "a number such as 1234.5, with no unit or thousands separator",
    Decimal: "a number such as 1234.5, with no unit or thousands separator",
    bool: "true, false, 1 or 0",
    date: "a date such as 2026-03-01",
    datetime: "a time such as 2026-03-01 09:30",
}


class Fitting:
    """For one message. `decimal` is the decimal mark of numbers in text, or None if unknown."""

    def __init__(self, ignore_unknown: bool, decimal: str | None) -> None:
        self.advice: dict[str, str] = {}  # by path, for each value that could not be converted
        self._ignore_unknown = ignore_unknown
        self._decimal = decimal

    def fit(self, given: Any, value: Any, path: str = "$") -> Any:
        if type(value) is given or value is None or given is Any:
            return value
        members = classes.members(given)
        if members == [int, float] or members == [float, int]:
            whole = isinstance(value, int) or (isinstance(value, str) and value.isdigit())
            members = [int if whole else float]
        if len(members) != 1 or type(value) is members[0]:
            return value
        annotation = members[0]
        cls, arguments = classes.origin(annotation), typing.get_args(annotation)
        if cls is Literal or (isinstance(cls, type) and issubclass(cls, Enum)):
            options = arguments or [member.value for member in annotation]
            is_int = all(type(option) is int for option in options)
            return self._scalar(int, value, path) if is_int else value
        if cls in _FORMS:
            return self._scalar(cls, value, path)
        if not (cls in (tuple, *_LISTS, *_MAPPINGS) or classes.has_fields(cls)):
            return value
        if isinstance(value, str) and value.startswith(("[", "{")) and path != "$":
            with suppress(ValueError):  # as in a table's cell
                value = PARSER.decode(value)
        if isinstance(value, dict) and classes.has_fields(cls):
            return self._object(annotation, value, path)
        if isinstance(value, dict) and cls in _MAPPINGS and arguments:
            return {k: self.fit(arguments[1], v, f"{path}[...]") for k, v in value.items()}
        if isinstance(value, list) and arguments and (cls in _LISTS or arguments[-1] is ...):
            return [self.fit(arguments[0], v, f"{path}[{n}]") for n, v in enumerate(value)]
        return value

    def _object(self, annotation: Any, value: dict[str, Any], path: str) -> dict[str, Any]:
        if (keys := classes.json_keys(annotation)) is None:
            return value
        if not value.keys() <= keys.keys():
            self._check_unknown(classes.origin(annotation).__name__, keys, value, path)
        return {
            name: self.fit(keys[name].annotation, part, f"{path}.{name}")
            for name, part in value.items()
            if name in keys
        }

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

    def _scalar(self, cls: type, value: Any, path: str) -> Any:
        if isinstance(value, str):
            text = value.strip()
            if cls in (int, float, Decimal):
                text = self._with_point(text, cls, path)
        elif isinstance(value, Raw) and cls is int:
            text = bytes(value).decode()
            return int(whole[1]) if (whole := _WHOLE.fullmatch(text)) else value
        elif type(value) is int and cls is bool:
            text = str(value)
        else:
            return value
        with suppress(ValueError, msgspec.ValidationError):
            return _convert(text, cls)
        self.advice[path] = f"It is {shown(value)}. Write {_FORMS[cls]}"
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


def _convert(text: str, cls: Any) -> Any:
    if cls in (date, datetime):  # msgspec would take a spreadsheet's count of days for seconds
        return cls.fromisoformat(text)
    if cls is int:  # a float would lose digits, and a spreadsheet's 1.23457E+11 has lost them
        return int(whole[1] if (whole := _WHOLE.fullmatch(text)) else text)
    value = msgspec.convert(text, cls, strict=False)
    if cls is float and not math.isfinite(value):  # it would be written as null
        raise ValueError(text)
    return value
