"""Reads the named statements and the numbered migrations."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any

import msgspec

from thresher.core.errors import ConfigError

_NAME = re.compile(r"^-- name: (\w+)\n", re.MULTILINE)
_INCLUDE = re.compile(r"\{(\w+)\}")  # of another statement, by name
_COMMENT = re.compile(r"\s*-- .*|^--$", re.MULTILINE)
# DEAD_MATCHES stands for those of the dead_if_ statements whose filter was given, and so on.
_MATCHES = re.compile(r"(([A-Z]+)_MATCHES)")
_encode = msgspec.json.Encoder().encode

Replacement = str | Callable[[re.Match[str]], str]


def load_statements(dialect: str, macros: Mapping[str, Replacement]) -> dict[str, str]:
    """The shared statements and the dialect's own, with each macro's pattern replaced.

    Each database spells these its own way. The last two end with a bracket on a line of its own.

        NOW()                   the store's time, in seconds
        THIS_MOMENT()           the same, but later than any row that the statement can see
        HAS_KEY(m.key)          the condition of the index of keys
        POSITION_OF(m)          a row's place and seq, as a bound that an index is searched for
        POSITION_IN(text, part) where a part first is, from 1, or else 0
        INTS(:x), TEXTS(:x)     a JSON list, after IN
        EACH(:x)                a JSON list, as a table with the column `value`
        PAIRS(:x)               a JSON object, as a table with the columns `key` and `value`
        RECORDS(name type, ...) the records of `send_many`, as a table
        SELECTED(...)           a subquery with a LIMIT, after IN
        SET_OF(...)             a subquery that is to be read once, after IN or NOT IN
    """
    source: dict[str, str] = {}
    for folder in ("queue", "admin", "sources", dialect):
        for file in (files(__package__) / folder).iterdir():
            if file.name.endswith(".sql"):
                _, *parts = _NAME.split(file.read_text())
                texts = [_COMMENT.sub("", text).strip() for text in parts[1::2]]
                source.update(zip(parts[::2], texts, strict=True))
    statements = {}
    for name, text in source.items():
        while _INCLUDE.search(text):
            text = _INCLUDE.sub(lambda match: source[match[1]], text)
        for pattern, replacement in macros.items():
            text = re.sub(pattern, replacement, text)
        statements[name] = text
    return statements


def bind(
    statements: Mapping[str, str], name: str, parameters: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """A statement's text and parameters. Lists and dicts travel as JSON, whatever the driver."""
    text = statements[name]
    if "MATCHES" in text:
        [(word, table)] = set(_MATCHES.findall(text))
        tests = filter(
            None, (statements.get(f"{table.lower()}_if_{given}") for given in parameters)
        )
        text = text.replace(word, " AND ".join(tests) or "true")
    for given, value in parameters.items():
        if type(value) in (list, dict):
            parameters[given] = _encode(value).decode()
    return text, parameters


@cache
def migrations(dialect: str) -> list[str]:
    """A script for each format. It is the files whose names begin with that number, in order."""
    folder = files(__package__) / dialect / "migrations"
    by_format = groupby(sorted(folder.iterdir(), key=lambda f: f.name), lambda f: f.name[:4])
    return ["\n".join(file.read_text() for file in parts) for _, parts in by_format]


def pending_migrations(dialect: str, version: int, store: str) -> list[str]:
    """What brings a store at this version up to date. Each migration records its own number."""
    known = migrations(dialect)
    if version > len(known):
        raise ConfigError(
            f"The store {store} was written by a newer release of Thresher: its format is version "
            f"{version}, and this release reads up to {len(known)}. Upgrade Thresher."
        )
    return known[version:]
