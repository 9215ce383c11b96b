"""Reading messages' rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import NamedTuple

from thresher.core.handlers import AnyHandler
from thresher.core.messages import Row, position
from thresher.stores.protocol import ExchangeTransaction, Transaction


class Expired(NamedTuple):
    seq: int
    key: str | None
    dedupe_key: str | None


def ready(
    tx: ExchangeTransaction, handler: AnyHandler, scopes: list[str], each: int, total: int
) -> Callable[[], dict[str, list[Row]]]:
    """The first rows of each scope that no lease holds. Scopes past about `total` are left out."""
    statement = "ready_keyed_rows" if handler.key_by else "ready_rows"
    found = tx.send_each(statement, handler.name, scopes, each, total)
    return lambda: {scope: list(starmap(Row, records)) for scope, records in found().items()}


@contextmanager
def stream_ready(
    tx: Transaction, handler: AnyHandler, scope: str, limit: int, key: str | None = None
) -> Iterator[Callable[[int], list[Row]]]:
    """As `ready`, a page at a time. All the pages come from one snapshot: a second one might show
    a key's new row, and miss an older one that was committed in between."""
    statement = "ready_keyed_rows" if handler.key_by else "ready_rows"
    statement = statement if key is None else "ready_rows_of_key"
    with tx.stream(statement, queue=handler.name, scope=scope, limit=limit, key=key) as fetch:
        yield lambda count: list(starmap(Row, fetch(count)))


def count_ready(tx: Transaction, queue: str, scope: str, limit: int) -> int:
    return int(tx.run("count_ready", queue=queue, scope=scope, limit=limit)[0][0])


def from_newest(tx: Transaction, queue: str, scope: str, skip: int) -> Row:
    return Row(*tx.run("ready_row_from_newest", queue=queue, scope=scope, skip=skip)[0])


def by_seq(tx: Transaction, seqs: Iterable[int]) -> Callable[[], list[Row]]:
    """In queue order. A large body is None."""
    found = tx.send("rows", seqs=list(seqs))
    return lambda: sorted(starmap(Row, found()), key=position)


def bodies(tx: Transaction, seqs: list[int]) -> Callable[[], dict[int, bytes]]:
    found = tx.send("bodies", seqs=seqs)
    return lambda: dict(found())


def keys(tx: Transaction, seqs: list[int]) -> Callable[[], dict[int, str]]:
    found = tx.send("keys", seqs=seqs)
    return lambda: dict(found())


def expired(tx: Transaction, seqs: list[int]) -> Callable[[], list[Expired]]:
    found = tx.send("expired_rows", seqs=seqs)
    return lambda: list(map(Expired._make, found()))
