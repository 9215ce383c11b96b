"""Dropping the redeliveries of a broker's log, with one row for each fetch.

A receipt lists the identities of the records that a fetch stored. Their range of positions only
serves to find the few receipts worth reading, and for a fetch of new records there are none.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from thresher.core.intake import identity
from thresher.core.sources import Record
from thresher.stores.protocol import Database, Transaction

PURGE_CHUNK = 2_000
KEPT = 3600.0  # at the least


class Overtaken(Exception):
    """Some of the records have been stored since they were sifted. Nothing was stored."""


class Receipt(NamedTuple):
    source: str
    log: str
    low: int
    high: int
    identities: dict[str, Record]


def sift(
    database: Database, source: str, records: Sequence[Record]
) -> tuple[Sequence[Record], list[Receipt]]:
    """The records that are not known to be redeliveries, and the receipts to store with them."""
    logs: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.position is not None and record.id:
            logs[record.log].append(record)
    receipts = []
    for log, listed in logs.items():
        positions = [record.position or 0 for record in listed]
        new = {identity(record): record for record in reversed(listed)}  # the first of each
        receipt = Receipt(source, log, min(positions), max(positions), new)
        with database.read() as tx:
            for seen in _seen(tx, receipt):
                del new[seen]
        if new:
            receipts.append(receipt)
    if sum(len(receipt.identities) for receipt in receipts) < sum(map(len, logs.values())):
        kept = {id(r): True for receipt in receipts for r in receipt.identities.values()}
        records = [r for r in records if r.position is None or not r.id or kept.pop(id(r), False)]
    return records, receipts


def add(tx: Transaction, receipts: Sequence[Receipt]) -> None:
    if receipts:
        tx.lock(f"receipts\n{receipts[0].source}")  # no handler can have this name
    for receipt in receipts:
        if _seen(tx, receipt):
            raise Overtaken
        packed = zlib.compress("\n".join(receipt.identities).encode(), level=1)
        tx.run("add_receipt", **{**receipt._asdict(), "identities": packed})


def purge(database: Database, source: str) -> None:
    """Call it only once the source has been read for long enough to bring any redelivery."""
    _delete(database, "purge_receipts", source=source, kept=KEPT)


def trim(database: Database, source: str, redelivery_time: float) -> None:
    """Forget what each log has been read well past. It is safe at any time.

    A redelivery that is due comes ahead of its log's new records. So a receipt from much later
    shows that an earlier one's records were delivered again, if they were to be. The worker that
    got them may have died too, so it takes a second receipt, `redelivery_time` later still.
    """
    with database.read() as tx:
        logs = tx.run("logs_read_past", source=source, margin=redelivery_time)
    for log, read_at in logs:
        before = read_at - max(KEPT, redelivery_time)
        _delete(database, "trim_receipts", source=source, log=log, before=before)


def _delete(database: Database, query: str, **parameters: str | float) -> None:
    while True:
        with database.write() as tx:
            if len(tx.run(query, limit=PURGE_CHUNK, **parameters)) < PURGE_CHUNK:
                return


def _seen(tx: Transaction, receipt: Receipt) -> set[str]:
    source, log, low, high, identities = receipt
    seen: set[str] = set()
    for (packed,) in tx.run("receipts_within", source=source, log=log, low=low, high=high):
        seen |= identities.keys() & zlib.decompress(packed).decode().split("\n")
    return seen
