"""The messages that a question has shown, as its form carries them to the action.

They travel with the form, because the answer may reach another process.
"""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection
from itertools import accumulate, pairwise

import msgspec
from starlette.exceptions import HTTPException

MOST_SHOWN = 1_000_000


def pack(seqs: Collection[int]) -> str:
    """As the steps between them, which are mostly 1 and so take next to no room."""
    steps = [seq - before for before, seq in pairwise([0, *sorted(seqs)])]
    return urlsafe_b64encode(zlib.compress(msgspec.msgpack.encode(steps))).decode()


def unpack(text: str) -> set[int]:
    try:
        steps = zlib.decompressobj().decompress(urlsafe_b64decode(text), 10 * MOST_SHOWN)
        return set(accumulate(msgspec.msgpack.decode(steps, type=list[int])))
    except (ValueError, zlib.error, msgspec.DecodeError):
        raise HTTPException(400, "This post does not say which messages it was shown.") from None
