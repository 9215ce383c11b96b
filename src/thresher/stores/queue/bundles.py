"""Counting a bundle's members, and publishing its `then`.

A bundle's row is updated once by each transaction that adds or ends members, just before it
commits. The counts go with the fence, so a call that is repeated is not counted twice. Whoever
takes `pending` to zero has the row's lock, and deletes the stored `then` to publish it, so that
happens once.

A member of an inner bundle lists the outer ones too. So does the inner one's `then`, which counts
as pending in them from the start. An outer bundle therefore cannot reach zero first.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thresher.core.bundles import BundleExists, NewBundle, Progress
from thresher.core.endings import Fate
from thresher.core.messages import Draft
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database, Record, Transaction
from thresher.stores.queue.listener import Changes, Listener, purge_by

PAGE = 500

_bundles = attrgetter("bundles")
_decode_draft = msgspec.json.Decoder(Draft).decode


class Stored(NamedTuple):
    id: str
    created_at: datetime
    progress: Progress


class _New(Struct, gc=False):
    ref: str
    id: str
    created_at: float


class _Then(Struct, gc=False):
    ref: str
    number: int
    queue: str
    draft: str


class _Counts(Struct, gc=False):
    """What is to be added to a bundle's."""

    ref: str
    now: float
    pending: int = 0
    handled: int = 0
    dead: int = 0
    discarded: int = 0


def begin(tx: Transaction, new: Sequence[NewBundle]) -> None:
    """Raises `BundleExists` if any id is in use."""
    by_id = sorted(new, key=attrgetter("id"))  # two that meet the same ids then cannot deadlock
    tx.send_many("begin_bundles", [_New(bundle.ref, bundle.id, tx.now) for bundle in by_id])
    known = {ref for (ref,) in tx.run("known_bundles", refs=[bundle.ref for bundle in new])}
    if refused := [bundle for bundle in new if bundle.ref not in known]:
        raise BundleExists(refused)
    thens = [
        _Then(bundle.ref, number, draft.queue, msgspec.json.encode(draft).decode())
        for bundle in new
        for number, draft in enumerate(bundle.thens)
    ]
    tx.send_many("add_thens", thens)


def fill(tx: Transaction, bundle: NewBundle, members: int) -> list[Draft]:
    """Count those that a publisher has stored. Gives its `then` if there were none."""
    return _add(tx, [_Counts(bundle.ref, tx.now, members)])


def progress(database: Database, id: str) -> Stored | None:
    with database.read_indexed() as tx:
        return next(map(_stored, tx.run("bundle", id=id)), None)


def of_member(database: Database, refs: str | None) -> list[Stored]:
    """The oldest first, less those that have been forgotten."""
    with database.read_indexed() as tx:
        return list(map(_stored, tx.run("bundles_by_ref", refs=(refs or "").split())))


def newest(database: Database, unfinished: bool = False) -> Iterator[Stored]:
    before = "~"
    while True:
        with database.read() as tx:
            page = tx.run("newest_bundles", before=before, unfinished=unfinished, limit=PAGE)
        yield from map(_stored, page)
        if len(page) < PAGE:
            return
        before = page[-1][0]


def _closing(tx: Transaction, changes: Changes) -> list[Draft]:
    counts = {bundle.ref: _Counts(bundle.ref, tx.now) for bundle in changes.bundles}

    def members(rows: Iterable[object]) -> Iterator[tuple[_Counts, int]]:
        for refs, count in Counter(filter(None, map(_bundles, rows))).items():
            for ref in refs.split():
                yield counts.get(ref) or counts.setdefault(ref, _Counts(ref, tx.now)), count

    thens = [draft for bundle in changes.bundles for draft in bundle.thens]
    for bundle, count in members([*changes.follow_ups, *thens]):
        bundle.pending += count
    for bundle, count in members(changes.replayed):
        bundle.pending += count
        bundle.dead -= count
    for ending in changes.endings:
        for bundle, count in members(ending.rows):
            bundle.pending -= count
            if ending.fate is Fate.DEAD:
                bundle.dead += count
            elif ending.fate in (Fate.HANDLED, Fate.OUTDATED):
                bundle.handled += count
            else:
                bundle.discarded += count
    return _add(tx, [counts[ref] for ref in sorted(counts)])  # locks in one order


def _add(tx: Transaction, counts: list[_Counts]) -> list[Draft]:
    """Gives the `then` of each bundle that this has ended."""
    tx.send_many("count_members", counts)
    if not (may_end := [bundle.ref for bundle in counts if bundle.pending <= 0]):
        return []
    taken = sorted(tx.run("take_thens", refs=may_end))
    return [replace(_decode_draft(draft), queue=queue) for _, _, queue, draft in taken]


def _moved(tx: Transaction, old: str, new: str) -> None:
    tx.send("move_thens", old=old, new=new)


def _stored(record: Record) -> Stored:
    _, id, created_at, pending, handled, dead, discarded, finished_at = record
    total, finished = pending + handled + dead + discarded, finished_at and to_datetime(finished_at)
    return Stored(
        id, to_datetime(created_at), Progress(total, pending, handled, dead, discarded, finished)
    )


LISTENER = Listener(closing=_closing, purge=purge_by("purge_bundles"), moved=_moved)
