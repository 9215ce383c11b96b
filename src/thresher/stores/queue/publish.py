"""Storing drafts, less the repeats of an id."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import msgspec

from thresher.core.errors import StoreError
from thresher.core.messages import Draft
from thresher.core.routing import CHUNK_BYTES
from thresher.stores.protocol import Transaction

SPOOL_IN_MEMORY = 16 * 2**20

_dedupe_key = attrgetter("dedupe_key")
_body = attrgetter("body")
_decode_chunk = msgspec.msgpack.Decoder(list[Draft]).decode


def is_one_statement(chunks: Iterable[list[Draft]]) -> bool:
    return isinstance(chunks, list) and len(chunks) == 1 and not _has_ids(chunks[0])


def insert_chunks(tx: Transaction, chunks: Iterable[list[Draft]]) -> int:
    """Gives the number of drafts that were dropped as repeats."""
    if isinstance(chunks, list):
        return sum(insert(tx, drafts) for drafts in chunks)
    repeats = 0
    for has_ids, run in groupby(chunks, _has_ids):
        if has_ids:
            repeats += sum(insert(tx, drafts) for drafts in run)
        else:
            tx.insert_stream(run)
    return repeats


def _has_ids(drafts: Sequence[Draft]) -> bool:
    return any(map(_dedupe_key, drafts))


def insert(tx: Transaction, drafts: Sequence[Draft]) -> int:
    return len(drafts) - begin_insert(tx, drafts)()


def begin_insert(
    tx: Transaction, drafts: Sequence[Draft], nowait: bool = False
) -> Callable[[], int]:
    """Send the drafts' ids. What it returns stores and counts those that are no repeats."""
    if not _has_ids(drafts):
        return lambda: _insert_in_parts(tx, drafts)
    if nowait:
        tx.send("stop_waiting")
    first: dict[tuple[str | None, str], Draft] = {}
    for draft in drafts:
        if draft.dedupe_key:
            first.setdefault((draft.dedupe_key, draft.queue), draft)
    # An id is pending until every handler's copy has been settled.
    by_copies = defaultdict(list)
    for dedupe_key, copies in Counter(dedupe_key for dedupe_key, _ in first).items():
        by_copies[copies].append(dedupe_key)
    sent = [remember_ids(tx, listed, copies) for copies, listed in by_copies.items()]

    def store() -> int:
        new = set[str]().union(*(remembered() for remembered in sent))
        kept = [
            d
            for d in drafts
            if not d.dedupe_key or (d.dedupe_key in new and first[d.dedupe_key, d.queue] is d)
        ]
        return _insert_in_parts(tx, kept)

    return store


def remember_ids(
    tx: Transaction, dedupe_keys: Iterable[Any], copies: int
) -> Callable[[], set[str]]:
    """Note these as pending. Gives those that were not known already."""
    listed = sorted(dedupe_keys)  # publishers that lock in the same order seldom deadlock
    tx.send("forget_ids", dedupe_keys=listed)
    new = tx.send("remember_ids", dedupe_keys=listed, copies=copies)
    return lambda: {dedupe_key for (dedupe_key,) in new()}


def purge_ids(tx: Transaction, limit: int) -> int:
    return len(tx.run("purge_ids", limit=limit))


def _insert_in_parts(tx: Transaction, drafts: Sequence[Draft]) -> int:
    """One call's follow-ups may be gigabytes, which no statement can take."""
    start = 0
    if sum(map(len, map(_body, drafts))) > 2 * CHUNK_BYTES:
        size = 0
        for end, draft in enumerate(drafts):
            if size > CHUNK_BYTES:
                tx.insert(drafts[start:end])
                tx.run("wait")  # or the parts would pile up in memory, unsent
                start, size = end, 0
            size += len(draft.body)
    if drafts:
        tx.insert(drafts[start:])
    return len(drafts)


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
