"""Storing drafts, less the repeats of an id."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec

from thresher.core.bundles import NewBundle
from thresher.core.errors import StoreError
from thresher.core.messages import Draft
from thresher.core.routing import CHUNK_BYTES
from thresher.stores.protocol import Transaction
from thresher.stores.queue import bundles, ids
from thresher.stores.queue.listeners import LISTENERS

SPOOL_IN_MEMORY = 16 * 2**20

_dedupe_key = attrgetter("dedupe_key")
_body = attrgetter("body")
_decode_chunk = msgspec.msgpack.Decoder(list[Draft]).decode


def is_one_statement(chunks: Iterable[list[Draft]]) -> bool:
    return isinstance(chunks, list) and len(chunks) == 1 and not _has_ids(chunks[0])


def insert_chunks(
    tx: Transaction, chunks: Iterable[list[Draft]], bundle: NewBundle | None = None
) -> int:
    """Gives the number of drafts that were dropped as repeats."""
    given = repeats = 0

    def counted() -> Iterator[list[Draft]]:
        nonlocal given
        for drafts in chunks:
            given += len(drafts)
            yield drafts

    if bundle:
        bundles.begin(tx, [bundle])
    for has_ids, run in groupby(counted(), _has_ids):
        if has_ids or isinstance(chunks, list):
            repeats += sum(insert(tx, drafts) for drafts in run)
        else:
            tx.insert_stream(run)
    if bundle:
        insert(tx, bundles.fill(tx, bundle, given - repeats))
    return repeats


def _has_ids(drafts: Sequence[Draft]) -> bool:
    return any(map(_dedupe_key, drafts))


def insert(tx: Transaction, drafts: Sequence[Draft]) -> int:
    return len(drafts) - len(begin_insert(tx, drafts)())


def begin_insert(tx: Transaction, drafts: Sequence[Draft]) -> Callable[[], Sequence[Draft]]:
    """Send the drafts' ids. What it returns stores and gives those that are no repeats."""
    if not _has_ids(drafts):
        return lambda: _insert_in_parts(tx, drafts)
    by_queue = defaultdict(set)
    for draft in drafts:
        if draft.dedupe_key:
            by_queue[draft.queue].add(draft.dedupe_key)
    remembered = ids.remember(tx, by_queue)

    def store() -> Sequence[Draft]:
        new, kept = remembered(), []
        for draft in drafts:
            if not draft.dedupe_key:
                kept.append(draft)
            elif draft.dedupe_key in new[draft.queue]:
                new[draft.queue].remove(draft.dedupe_key)  # a later one here is a repeat too
                kept.append(draft)
        for listener in LISTENERS:
            listener.published(tx, kept)
        return _insert_in_parts(tx, kept)

    return store


def _insert_in_parts(tx: Transaction, drafts: Sequence[Draft]) -> Sequence[Draft]:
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
    return drafts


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
