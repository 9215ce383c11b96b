"""Storing drafts, less the repeats of an id."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec

from thresher.core.errors import StoreError
from thresher.core.messages import Draft
from thresher.stores.protocol import Transaction

SPOOL_IN_MEMORY = 16 * 2**20

_token = attrgetter("token")
_decode_chunk = msgspec.msgpack.Decoder(list[Draft]).decode


def is_one_statement(chunks: Iterable[list[Draft]]) -> bool:
    return isinstance(chunks, list) and len(chunks) == 1 and not _has_ids(chunks[0])


def insert_chunks(tx: Transaction, chunks: Iterable[list[Draft]]) -> None:
    if isinstance(chunks, list):
        for drafts in chunks:
            insert(tx, drafts)
        return
    for has_ids, run in groupby(chunks, _has_ids):
        if has_ids:
            for drafts in run:
                insert(tx, drafts)
        else:
            tx.insert_stream(run)


def _has_ids(drafts: Sequence[Draft]) -> bool:
    return any(map(_token, drafts))


def insert(tx: Transaction, drafts: Sequence[Draft]) -> None:
    if _has_ids(drafts):
        drafts = _drop_repeats(tx, drafts)
    if drafts:
        tx.insert(drafts)


def _drop_repeats(tx: Transaction, drafts: Sequence[Draft]) -> list[Draft]:
    first: dict[tuple[str, str], Draft] = {}
    for draft in drafts:
        if draft.token:
            first.setdefault((draft.token, draft.queue), draft)
    # An id is pending until every handler's copy has been settled.
    by_copies = defaultdict(list)
    for token, copies in Counter(token for token, _ in first).items():
        by_copies[copies].append(token)
    new: set[str] = set()
    for copies, tokens in by_copies.items():
        tokens.sort()  # publishers that lock in the same order seldom deadlock
        tx.run("forget_ids", tokens=tokens)
        new.update(token for (token,) in tx.run("remember_ids", tokens=tokens, copies=copies))
    return [d for d in drafts if not d.token or (d.token in new and first[d.token, d.queue] is d)]


@contextmanager
def spooled(chunks: Iterator[list[Draft]], needed: bool = True) -> Iterator[Iterable[list[Draft]]]:
    """Read all the chunks now, to be stored afterwards, in bounded memory.

    The caller's iterable may be slow, fail halfway or use the store itself, so no transaction is
    open while it runs.
    """
    first = next(chunks, None)
    second = next(chunks, None)
    if first is None or second is None:
        yield [first] if first else []
        return
    if not needed:
        yield chain([first, second], chunks)
        return
    with SpooledTemporaryFile(SPOOL_IN_MEMORY) as spool:
        sizes = []
        for chunk in chain([second], chunks):
            try:
                sizes.append(spool.write(msgspec.msgpack.encode(chunk)))
            except OSError as error:
                raise StoreError(
                    f"Cannot buffer the messages in a temporary file: {error}. Nothing was "
                    "stored. Free some space, or set TMPDIR."
                ) from error
        yield _Spool(first, spool, sizes)


@dataclass
class _Spool:
    first: list[Draft]
    file: IO[bytes]
    sizes: list[int]

    def __iter__(self) -> Iterator[list[Draft]]:
        self.file.seek(0)
        yield self.first
        for size in self.sizes:
            yield _decode_chunk(self.file.read(size))
