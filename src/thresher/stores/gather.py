"""Reads a scope's ready rows into a `Former`, with what holds their keys back."""

from collections.abc import Iterable, Iterator
from itertools import chain, starmap
from typing import Any

from thresher.core.forming import Former, Hold
from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Row
from thresher.stores import parking, records
from thresher.stores.protocol import Record, Transaction

PAGE = 1_000


class Gatherer:
    """`running` are keys of batches whose rows are still in the ready index."""

    def __init__(
        self, tx: Transaction, handler: AnyHandler, scope: str, running: Iterable[str] = ()
    ) -> None:
        self._tx = tx
        self._handler = handler
        self._where = {"queue": handler.name, "scope": scope}
        self._holds: dict[str | None, Hold] = dict.fromkeys(running, Hold(True, None, None))
        self._looked_up = {None, *self._holds}
        self._parked = parking.parked_keys(tx, handler.name, scope) if handler.key_by else set()

    def gather(self, statement: str, size: int, most_passed: int, **parameters: Any) -> Former:
        """A batch of the statement's rows. If it is not `closed` or `exhausted`, too many were
        passed over."""
        tx = self._tx
        parameters.update(self._where)
        former = Former(self._handler, size, tx.now)
        guess = former.wanted + (size // 3 if self._holds else 0)
        if guess <= PAGE and self._add(former, tx.run(statement, limit=guess, **parameters), guess):
            return former
        # Start over, so that all come from one snapshot. A second one might show a key's new row
        # and miss an older one that was committed in between.
        former = Former(self._handler, size, tx.now)
        with tx.stream(statement, limit=MAX_MEMBERS + most_passed + PAGE, **parameters) as fetch:
            wanted = min(2 * guess, PAGE)
            while not self._add(former, fetch(wanted), wanted) and former.passed < most_passed:
                wanted = min(2 * wanted, PAGE)
        return former

    def _add(self, former: Former, found: list[Record], asked_for: int) -> bool:
        rows = list(starmap(Row, found))
        if self._parked is None or self._parked:
            keys = {row.key for row in rows} - self._looked_up
            self._looked_up |= keys
            self._holds.update(self._look_up(keys if self._parked is None else keys & self._parked))
        former.add(rows, self._holds)
        former.exhausted = len(rows) < asked_for
        return former.closed or former.exhausted

    def _look_up(self, keys: set[Any]) -> Iterator[tuple[str, Hold]]:
        found = self._tx.run("holds", keys=list(keys), **self._where) if keys else []
        for key, held, place, seq, suspect in found:
            older = suspect and rows_of(self._tx, records.read_batch(suspect).items)
            yield key, Hold(bool(held), None if seq is None else (place, seq), older)


def rows_of(tx: Transaction, items: list[list[int]]) -> list[Row]:
    found = tx.run("rows", seqs=list(chain.from_iterable(items)))
    return sorted(starmap(Row, found), key=position)


def position(row: Row) -> tuple[float, int]:
    return row.place, row.seq
