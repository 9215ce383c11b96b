"""Finding and counting pending messages.

No index serves these filters, for it would slow every publish. So a search reads the whole table,
with no lock, and lists only `seq`s. The rows are then read a page at a time, and checked again.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from thresher.core.errors import ConfigError
from thresher.core.keys import decode_scope, tenant_prefix
from thresher.core.messages import Stub
from thresher.core.policy.state import FOREVER, WELL, Batch
from thresher.stores.admin.paging import bounded
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import healths, leases

PAGE = 2_000
# `find` lists this many at first, for most callers want a screenful, and then the most.
FIRST_LISTING, LONGEST_LISTING = 200, 250_000

MessageState = Literal["waiting", "running", "retrying", "scheduled", "deferred"]
Filters = dict[str, Any]  # only those that were given

_decode_batch = msgspec.json.Decoder(Batch).decode


class StoredBatch(NamedTuple):
    id: str
    scope: str
    key: str | None
    batch: Batch


class Leased(NamedTuple):
    lease: leases.Stored
    batch: Batch
    alive: bool  # its worker may yet settle it
    running: bool  # the row is in the call, and not in the rest of a probe's batch


class Pending(Stub, gc=False):
    """A message's row, without its contents, and what holds it."""

    queue: str
    scope: str
    state: MessageState
    held: bool
    wake_at: float | None
    stored: StoredBatch | None = None
    lease: Leased | None = None

    @property
    def ref(self) -> str:
        return _ref(self.seq, self.sent_at)

    @property
    def batch(self) -> Batch | None:
        holder = self.lease or self.stored
        return holder.batch if holder else None

    @property
    def is_suspect(self) -> bool:
        return bool(self.batch and self.batch.suspect and self.batch.suspects)

    @property
    def is_taken(self) -> bool:
        """Whether a worker may yet settle it. That goes for all the batch of a running probe."""
        return bool(self.lease and self.lease.alive)


class Contents(NamedTuple):
    kind: str
    headers: str | None
    body: bytes
    first_failed_at: float | None
    error_type: str | None
    error: str | None
    traceback: str | None
    priority: int
    version: str | None
    sort_time: float


class Found(NamedTuple):
    row: Pending
    contents: Contents
    next_try: float | None


class Group(NamedTuple):
    """A handler's messages in one state, with one type of error or none."""

    handler: str
    state: MessageState
    error_type: str | None
    messages: int


class Selection(NamedTuple):
    """What an action is to take, as far as it still matches by then."""

    filters: Filters
    pages: Iterable[tuple[str, list[int]]]  # a queue and some of its `seq`s


class Shown(NamedTuple):
    """The messages that a question is about, all from one reading."""

    groups: list[Group]  # the largest first
    seqs: set[int]
    newest: float  # the last `sent_at`. SQLite may give one of the `seqs` to a later message.
    paused: set[int]  # those that wait for `resume`
    waiting: set[int]


def count(database: Database, filters: Filters) -> int:
    with database.read() as tx:
        return int(tx.run("count_matching", **parameters(tx, filters))[0][0])


def groups(database: Database, filters: Filters) -> list[Group]:
    """The largest first."""
    with database.read() as tx:
        found = tx.run("pending_groups", **parameters(tx, filters))
    return [Group._make((*head, int(messages))) for *head, messages in found]


def shown(database: Database, filters: Filters, most: int) -> Shown:
    with database.read() as tx:
        rows = tx.run("pending_shown", limit=most, **parameters(tx, filters))
        scopes = defaultdict(set)
        for _, _, scope, queue, *_ in rows:
            scopes[queue].add(scope)
        opens = {queue: opens_at(tx, queue, names) for queue, names in scopes.items()}
    return Shown(
        [
            Group._make((*group, count))
            for group, count in Counter(row[3:] for row in rows).most_common()
        ],
        {row[0] for row in rows},
        max((row[1] for row in rows), default=0),
        {seq for seq, _, scope, queue, *_ in rows if opens[queue][scope] >= FOREVER},
        {seq for seq, _, _, _, state, _ in rows if state == "waiting"},
    )


def find(database: Database, filters: Filters) -> Iterator[Found]:
    """Oldest first."""
    limit = FIRST_LISTING
    while True:
        with database.read() as tx:
            listed = tx.run("oldest_pending", limit=limit, **parameters(tx, filters))
        for page in bounded(listed, PAGE):
            seqs = [seq for seq, _, _ in page]
            with database.read() as tx:
                found = {one.row.seq: one for one in _with_contents(tx, read(tx, seqs, filters))}
            yield from (found[seq] for seq in seqs if seq in found)
        if len(listed) < limit:
            return
        seq, _, sent_at = listed[-1]
        filters, limit = {**filters, "after": _ref(seq, sent_at)}, LONGEST_LISTING


def select(database: Database, filters: Filters, among: Container[int] | None = None) -> Selection:
    """It leaves out what is published later. Its pages are listed as they are needed."""
    with database.read() as tx:
        filters = {**filters, "through": tx.now}
    return Selection(filters, _pages(database, filters, among))


def _pages(
    database: Database, filters: Filters, among: Container[int] | None
) -> Iterator[tuple[str, list[int]]]:
    after = -1
    while True:
        with database.read() as tx:
            given = parameters(tx, filters)
            listed = tx.run("pending_page", after=after, limit=LONGEST_LISTING, **given)
        by_queue = defaultdict(list)
        for record in listed:
            if among is None or record[0] in among:
                by_queue[record[2]].append(record)
        for queue, records in by_queue.items():
            yield from ((queue, [seq for seq, _, _ in page]) for page in bounded(records, PAGE))
        if len(listed) < LONGEST_LISTING:
            return
        after = listed[-1][0]


def read(tx: Transaction, seqs: list[int], filters: Filters) -> list[Pending]:
    """Those of these rows that match, in queue order. It is exact under their queue's lock."""
    leased = _leased(tx)
    in_sql = {name: value for name, value in filters.items() if name != "suspect"}
    records = tx.run("pending_rows", seqs=seqs, **parameters(tx, in_sql, leased))
    found = [Pending(*record[1:]) for record in records if record[0]]
    held = defaultdict(list)
    for row in found:
        row.lease = leased.get(row.seq)
        if row.held and not row.lease and row.wake_at is None:
            held[row.queue].append(row)
    for queue, rows in held.items():
        stored = _stored_batches(tx, queue, rows)
        for row in rows:
            row.stored = stored.get(row.seq)
    return [row for row in found if row.is_suspect] if "suspect" in filters else found


def contents(tx: Transaction, rows: list[Pending]) -> dict[int, Contents]:
    found = tx.run("pending_contents", seqs=[row.seq for row in rows])
    return {record[0]: Contents._make(record[1:]) for record in found}


def parameters(
    tx: Transaction, filters: Filters, leased: dict[int, Leased] | None = None
) -> dict[str, Any]:
    """The filters as the statements take them."""
    given, leased = dict(filters), _leased(tx) if leased is None else leased
    given["leased"] = list(leased)
    given["running"] = [seq for seq, one in leased.items() if one.running]
    if "tenant" in given:
        given["tenant"] = tenant_prefix(given["tenant"])
    for name in given.keys() & {"ref", "after"}:
        given[f"{name}_seq"], given[f"{name}_sent_at"] = parse_ref(given.pop(name))
    if given.pop("suspect", False):
        stored = (_decode_batch(batch) for (batch,) in tx.run("suspect_batches"))
        given["suspects"] = [seq for batch in stored for seq in batch.members]
        given["suspects"] += [
            seq for seq, one in leased.items() if one.batch.suspect and one.batch.suspects
        ]
    return given


def _ref(seq: int, sent_at: float) -> str:
    """Names a row. Its `seq` alone would not: SQLite may give that to a later one."""
    return f"{seq}-{sent_at!r}"


def parse_ref(ref: str) -> tuple[int, float]:
    seq, _, sent_at = ref.partition("-")
    try:
        if int(seq) < 2**63:
            return int(seq), float(sent_at)
    except ValueError:
        pass
    raise ConfigError(f"{ref!r} is not the `ref` of a pending message.")


def _leased(tx: Transaction) -> dict[int, Leased]:
    """By `seq`, every row that a lease lists."""
    alive, leased = dict[str, bool](tx.run("lease_lives")), dict[int, Leased]()
    for lease in leases.read(tx, alive)():
        for batch in lease.calls:
            rest = Leased(lease, batch, bool(alive[lease.id]), running=False)
            called = rest._replace(running=lease.fate is None)
            leased.update(dict.fromkeys(batch.members, rest))
            leased.update(dict.fromkeys(chain.from_iterable(batch.items[: batch.count]), called))
    return leased


def _stored_batches(tx: Transaction, queue: str, rows: list[Pending]) -> dict[int, StoredBatch]:
    scopes, seqs = list({row.scope for row in rows}), [row.seq for row in rows]
    found = tx.run("batches_that_may_hold", queue=queue, scopes=scopes, seqs=seqs)
    # Making a batch due writes only its column.
    stored = [
        StoredBatch(id, scope, key, replace(_decode_batch(batch), due_at=due_at))
        for id, scope, key, due_at, batch in found
    ]
    return {seq: one for one in stored for seq in one.batch.members}


def _with_contents(tx: Transaction, rows: list[Pending]) -> Iterator[Found]:
    found, scopes = contents(tx, rows), defaultdict(set)
    for row in rows:
        scopes[row.queue].add(row.scope)
    opens = {queue: opens_at(tx, queue, names) for queue, names in scopes.items()}
    for row in rows:
        if row.seq in found:  # or else it was settled a moment ago
            yield Found(row, found[row.seq], _next_try(row, opens[row.queue][row.scope], tx.now))


def opens_at(tx: Transaction, queue: str, scopes: set[str]) -> dict[str, float]:
    """Until when pauses and failures hold back each scope."""
    whole, own = healths.of_queue(tx, queue), healths.of_scopes(tx, queue, scopes)()
    return {
        scope: FOREVER
        if decode_scope(scope)[0] in whole.paused_tenants
        else max(max(h.paused_until, h.next_try) for h in (whole, own.get(scope, WELL)))
        for scope in scopes
    }


def _next_try(row: Pending, opens: float, now: float) -> float | None:
    if row.state in ("waiting", "running") or opens >= FOREVER:
        return None
    return max(now, opens, row.wake_at or 0, row.stored.batch.due_at if row.stored else 0)
