"""Keys and scopes as text that is the same in every process."""

import hashlib
import json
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
