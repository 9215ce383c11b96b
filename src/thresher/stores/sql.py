"""Reads the named statements and the numbered migrations."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from thresher.core.errors import ConfigError

_NAME = re.compile(r"^-- name: (\w+)\n", re.MULTILINE)
_COMMENT = re.compile(r"\s*-- .*|^--$", re.MULTILINE)
_encode = msgspec.json.Encoder().encode


def load_statements(dialect: str, macros: Mapping[str, str]) -> dict[str, str]:
    """The shared statements and the dialect's own, with each macro's pattern replaced."""
    source: dict[str, str] = {}
    for folder in ("queries", dialect):
        for file in (files(__package__) / folder).iterdir():
            if file.name.endswith(".sql"):
                _, *parts = _NAME.split(file.read_text())
                source.update(zip(parts[::2], parts[1::2], strict=True))
    statements = {}
    for name, text in source.items():
        # A statement may include another, as {name}.
        text = re.sub(r"\{(\w+)\}", lambda match: source[match[1]], text)
        text = _COMMENT.sub("", text).strip()
        for pattern, replacement in macros.items():
            text = re.sub(pattern, replacement, text)
        statements[name] = text
    return statements


def bind(
    statements: Mapping[str, str], name: str, parameters: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """A statement's text and parameters. A list travels as JSON, whatever its length or driver."""
    text = statements[name]
    if "MATCHES" in text:
        tests = filter(None, (statements.get(f"dead_if_{given}") for given in parameters))
        text = text.replace("MATCHES", " AND ".join(tests) or "true")
    for given, value in parameters.items():
        if type(value) is list:
            parameters[given] = _encode(value).decode()
    return text, parameters


@cache
def migrations(dialect: str) -> list[str]:
    folder = files(__package__) / dialect / "migrations"
    return [file.read_text() for file in sorted(folder.iterdir(), key=lambda file: file.name)]


def pending_migrations(dialect: str, version: int, store: str) -> list[str]:
    """What brings a store at this version up to date. Each migration records its own number."""
    known = migrations(dialect)
    if version > len(known):
        raise ConfigError(
            f"The store {store} was written by a newer release of Thresher: its format is version "
            f"{version}, and this release reads up to {len(known)}. Upgrade Thresher."
        )
    return known[version:]
