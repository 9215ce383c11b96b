"""The history: how each message ended.

A row for each message would halve a drain's rate. So a row holds all that ended together, as a JSON
list for each field. A search looks for an id's text in those lists, and decodes only the rows that
have it. A million ids are about 30 MB, which needs no index.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from thresher.core.endings import Ended, Fate
from thresher.core.keys import decode_key, decode_scope
from thresher.core.messages import Draft
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue.listener import Changes, Ending, Listener

MOST_KEPT = 1_000_000  # messages of each queue
ROWS_LISTED, MESSAGES_READ, ROWS_TRIMMED = 2_000, 10_000, 500  # at once
FEW_IDS = 10  # to look for more in each row would cost more than to decode it

Filters = dict[str, Any]  # only those that were given

_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class _Row(Struct, gc=False):
    queue: str
    tenant: str | None
    fate: str
    ended_at: float
    expires_at: float
    size: int
    bundles: str
    keys: str
    ids: str
    details: str


class _Fields(NamedTuple):
    """Each has a value for every message of a row. Where they are all the same, one is stored."""

    bundles: Sequence[str | None]
    keys: Sequence[str | None]
    ids: Sequence[str]
    sent_at: Sequence[float]
    attempts: Sequence[int]
    seconds: Sequence[float | None]

    def encode(self) -> list[str]:
        """The columns `bundles`, `keys`, `ids` and `details`.

        A list of bundles may be long, so a repeat is stored as the position of its first use.
        """
        short = [
            its[:1] if its[0] == its[-1] and its.count(its[0]) == len(its) else its for its in self
        ]
        first: dict[object, int] = {}
        bundles = [
            refs if first.setdefault(refs, at) == at else first[refs]
            for at, refs in enumerate(short[0])
        ]
        return [_encode(part).decode() for part in (bundles, *short[1:3], short[3:])]

    @classmethod
    def decode(cls, row: _Row) -> "_Fields":
        listed = _decode(row.bundles)
        bundles = [listed[refs] if isinstance(refs, int) else refs for refs in listed]
        stored = [bundles, _decode(row.keys), _decode(row.ids), *_decode(row.details)]
        return cls(*[values * (row.size // len(values)) for values in stored])

    def only(self, kept: list[bool]) -> "_Fields":
        """A field that has one value for all keeps it."""
        return _Fields._make(its if len(its) == 1 else [*compress(its, kept)] for its in self)

    def matching(self, filters: Filters) -> list[bool]:
        """For each message. The statement has seen to the filters that hold for a whole row."""
        tests = [[True] * len(self.ids)]
        for name, values in [("ids", self.ids), ("key", self.keys)]:
            if name in filters:
                tests.append(list(map(set(filters[name]).__contains__, values)))
        if "bundle" in filters:
            tests.append([filters["bundle"] in (refs or "") for refs in self.bundles])
        return tests[-1] if len(tests) < 3 else list(map(all, zip(*tests, strict=True)))


class Found(NamedTuple):
    ended: Ended
    key: str | None  # as it is stored
    bundles: str | None


def find(database: Database, filters: Filters, newest_first: bool = False) -> Iterator[Found]:
    for numbers in _pages(database, filters, newest_first):
        with database.read_indexed() as tx:
            rows = _read(tx, numbers)
        for row in filter(None, map(rows.get, numbers)):
            fields, fate, ended_at = _Fields.decode(row), Fate(row.fate), to_datetime(row.ended_at)
            messages = list(compress(zip(*fields, strict=True), fields.matching(filters)))
            for refs, key, id, sent_at, attempts, seconds in messages[:: -1 if newest_first else 1]:
                ended = Ended(
                    id, row.queue, row.tenant, decode_key(key), fate, to_datetime(sent_at),
                    ended_at, attempts + (seconds is not None), seconds,
                )  # fmt: skip
                yield Found(ended, key, refs)


def counts(database: Database, filters: Filters) -> Counter[tuple[str, str]]:
    """By queue and fate."""
    found = Counter[tuple[str, str]]()
    if filters.keys().isdisjoint(["ids", "key", "bundle"]):
        with database.read() as tx:
            for queue, fate, count in tx.run("count_endings_by_fate", **filters):
                found[queue, fate] = int(count)
        return found
    for numbers in _pages(database, filters):
        with database.read_indexed() as tx:
            rows = _read(tx, numbers)
        for row in rows.values():
            found[row.queue, row.fate] += sum(_Fields.decode(row).matching(filters))
    return +found


def discard(database: Database, filters: Filters) -> Iterator[int]:
    """Yields the number discarded by each transaction."""
    for numbers in _pages(database, filters):
        discarded, emptied = 0, []
        with database.write("history\n") as tx:  # no handler can have this lock's name
            for number, row in _read(tx, numbers).items():
                fields = _Fields.decode(row)
                kept = [not matches for matches in fields.matching(filters)]
                discarded += row.size - sum(kept)
                if any(kept):
                    texts = fields.only(kept).encode()
                    columns = dict(zip(_Row.__struct_fields__[-4:], texts, strict=True))
                    tx.send("shrink_endings", number=number, size=sum(kept), **columns)
                else:
                    emptied.append(number)
            tx.send("drop_endings", numbers=emptied)
        yield discarded


def _pages(database: Database, filters: Filters, newest_first: bool = False) -> Iterator[list[int]]:
    """The numbers of the rows that may hold a matching message."""
    given = dict(filters)
    if len(ids := filters.get("ids", ())) == 1:
        given["id_text"] = _encode(ids[0]).decode()
    elif 1 < len(ids) <= FEW_IDS:
        given["id_texts"] = [_encode(id).decode() for id in ids]
    if "key" in filters:
        given["key_texts"] = [_encode(key).decode() for key in filters["key"]]
    statement, beyond = ("endings_before", 2**63 - 1) if newest_first else ("endings_after", 0)
    while True:
        with database.read() as tx:
            listed = tx.run(statement, beyond=beyond, limit=ROWS_LISTED, **given)
        page, messages = [], 0
        for number, size in listed:
            page.append(number)
            if (messages := messages + size) >= MESSAGES_READ or number == listed[-1][0]:
                yield page
                page, messages = [], 0
        if len(listed) < ROWS_LISTED:
            return
        beyond = listed[-1][0]


def _read(tx: Transaction, numbers: list[int]) -> dict[int, _Row]:
    return {number: _Row(*row) for number, *row in tx.run("endings", numbers=numbers)}


def _closing(tx: Transaction, changes: Changes) -> Sequence[Draft]:
    if (recording := changes.recording).history and changes.endings:
        times = tx.now, tx.now + recording.history
        rows = [row for one in changes.endings for row in _rows(one, times, recording.keeps_keys)]
        tx.send_many("add_endings", rows)
    return ()


def _rows(ending: Ending, times: tuple[float, float], keeps_keys: bool) -> Iterator[_Row]:
    """`attempts` is stored as the rows have it, without the call that has just ended them.

    A dead message has its letter's id and tenant, which `on_dead_letter` may have redacted.
    """
    rows = ending.rows
    letters = [ending.letters[row.seq] for row in rows] if ending.letters else []
    fields = _Fields(
        [row.bundles for row in rows],
        [row.key for row in rows] if keeps_keys else [None],
        [one.id for one in letters] or [row.id for row in rows],
        [row.sent_at for row in rows],
        [row.attempts for row in rows],
        ending.seconds or [None],
    )
    tenants = dict.fromkeys([one.tenant for one in letters] or [decode_scope(ending.scope)[0]])
    for tenant in tenants:
        its = (
            fields if len(tenants) == 1 else fields.only([one.tenant == tenant for one in letters])
        )
        yield _Row(ending.queue, tenant, ending.fate.value, *times, len(its.ids), *its.encode())


def trim(database: Database) -> None:
    with database.read() as tx:
        queues = tx.run("history_to_trim", most=MOST_KEPT)
    for queue, size in queues:
        with database.read() as tx:
            surplus = (
                tx.run("last_surplus_ending", queue=queue, most=MOST_KEPT)
                if size > MOST_KEPT
                else []
            )
            doomed = tx.run("endings_to_trim", queue=queue, last=surplus[0][0] if surplus else 0)
        for at in range(0, len(doomed), ROWS_TRIMMED):
            with database.write("history\n") as tx:
                tx.send("drop_endings", numbers=[n for (n,) in doomed[at : at + ROWS_TRIMMED]])


def _moved(tx: Transaction, old: str, new: str) -> None:
    tx.send("move_endings", old=old, new=new)


LISTENER = Listener(closing=_closing, purge=lambda database, chunk: trim(database), moved=_moved)
