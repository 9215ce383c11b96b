"""A bundle: a set of messages and all that they lead to, such as one import.

A row lists the `ref` of each bundle that it is in. An id may be used again once its bundle is
forgotten, and a `ref` never is, so an old dead letter cannot be counted in a new bundle.
"""

import hashlib
import secrets
from base64 import urlsafe_b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec import Struct

from thresher.core.errors import ThresherError
from thresher.core.messages import Draft


@dataclass(frozen=True, slots=True)
class Bundle:
    """For `publish_many(bundle=)`. `then` is a message, to publish when nothing is pending."""

    id: str
    then: object = None


@dataclass(frozen=True, slots=True)
class Progress:
    """Counts of a bundle's messages. Each handler's copy is one, and `total` is their sum."""

    total: int
    pending: int
    handled: int
    dead: int
    discarded: int
    finished_at: datetime | None  # None while any is pending


class NewBundle(Struct, gc=False):
    id: str
    ref: str
    thens: list[Draft]  # each handler's copy of `then`


class BundleExists(ThresherError):
    """A bundle's id is in use. Nothing was stored."""

    def __init__(self, refused: Sequence[NewBundle]) -> None:
        self.refs = {bundle.ref for bundle in refused}
        super().__init__(
            f"There is already a bundle {refused[0].id!r}, so nothing was published. An id is in "
            "use until a week after its bundle ends. Give this one another."
        )


def new_ref(id: str, now: float) -> str:
    """It begins with the time, so that bundles which are worked on together lie together."""
    return f"{int(now * 1e6):013x}{secrets.token_hex(2)}{mark_of(id)}"


def mark_of(id: str) -> str:
    """How the `ref` of every bundle with this id ends."""
    digest = hashlib.blake2b(id.encode(errors="surrogatepass"), digest_size=9).digest()
    return f".{urlsafe_b64encode(digest).decode()}"


def united(lists: Iterable[str | None]) -> str | None:
    """One list of `ref`s that has those of all."""
    return " ".join(sorted({ref for refs in set(lists) if refs for ref in refs.split()})) or None
