"""Keys and scopes as text that is the same in every process."""

import hashlib
import json
from contextlib import suppress
from datetime import UTC, date, datetime
from enum import Enum
from uuid import UUID

from thresher.core.errors import MessageError, printable

# Longer keys are stored as a digest, so that an index entry stays small.
MAX_PLAIN_KEY = 100


def encode_key(key: object) -> str | None:
    """Equal keys give equal text, and different keys different text."""
    if key is None:
        return None
    text = _spell(key)
    if len(text) <= MAX_PLAIN_KEY and text.isprintable():
        return text
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=20)
    return f"#{digest.hexdigest()}"


def _spell(key: object) -> str:
    match key:
        case int():
            return str(int(key))
        case str():
            return "".join(("'", key))  # an f-string would give a str enum's name
        case tuple():
            return json.dumps([None if part is None else _spell(part) for part in key])
        case UUID():
            return f"uuid:{key}"
        case bytes():
            return f"bytes:{key.hex()}"
        case Enum():
            return f"enum:{type(key).__name__}.{key.name}"
        case datetime() if key.utcoffset() is not None:
            return f"date:{key.astimezone(UTC).isoformat()}"
        case date():
            return f"date:{key.isoformat()}"
    raise MessageError(
        f"A key function returned a {type(key).__name__}. Return a str, int, bytes, UUID, enum, "
        "date, None, or a tuple of them."
    )


def decode_key(text: str | None) -> object:
    """The key, as far as its text has it. An enum's or a digest stays text."""
    if text is None or text.startswith("'"):
        return text and text[1:]
    if text.startswith("["):
        return tuple(map(decode_key, json.loads(text)))
    match text.partition(":"):
        case "uuid", _, value:
            return UUID(value)
        case "bytes", _, value:
            return bytes.fromhex(value)
        case "date", _, value:
            return (datetime if "T" in value else date).fromisoformat(value)
    return text.removeprefix("enum:") if text.startswith(("#", "enum:")) else int(text)


def show_key(text: str | None) -> str | None:
    """For people, who can give it back as a `TypedKey`."""
    key = decode_key(text)
    return None if key is None else text if isinstance(key, tuple | bytes) else str(key)


class TypedKey(str):
    """A key as a person has typed it, which does not say whether 7 is a number."""

    def spellings(self) -> list[str]:
        keys: list[object] = [str(self)]
        for parse in (int, UUID, date.fromisoformat, datetime.fromisoformat, _parse_tuple):
            with suppress(ValueError, MessageError, RecursionError):
                encode_key(key := parse(self))
                keys.append(key)
        stored = [str(self)] if self.startswith(("#", "[", "bytes:")) else [f"enum:{self}"]
        return [*filter(None, map(encode_key, keys)), *stored]


def _parse_tuple(text: str) -> object:
    return tuple(parts) if isinstance(parts := json.loads(text), list) else None


def tenant_prefix(tenant: str) -> str:
    """How all of a tenant's scopes begin."""
    return encode_scope(tenant, None).removesuffix("null]")


def encode_scope(tenant: str | None, group: str | None) -> str:
    if tenant is None and group is None:
        return ""
    return json.dumps([tenant, group], separators=(",", ":"))


def decode_scope(scope: str) -> tuple[str | None, str | None]:
    """The tenant, and the group's encoded key."""
    tenant, group = json.loads(scope) if scope else (None, None)
    return tenant, group


def describe_scope(queue: str, scope: str) -> str:
    """A scope's name for people: `index (tenant acme, group 7)`."""
    tenant, group = decode_scope(scope)
    parts = [] if tenant is None else [f"tenant {tenant}"]
    if group is not None:
        parts.append("group " + group.removeprefix("'"))
    return printable(f"{queue} ({', '.join(parts)})" if parts else queue)
