"""Rows that wait behind their key, outside the index that claims read.

A blocked row always has an older row of its key that is ready or in a batch. When rows of a key
are settled, the next few are made ready, which keeps that true.
"""

from collections.abc import Iterable

from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.stores.protocol import Transaction

FEW_KEYS = 50


def parked_keys(tx: Transaction, queue: str, scope: str) -> set[str] | None:
    """The keys that have held or blocked rows, or None if they are too many to list."""
    keys = {key for (key,) in tx.run("parked_keys", queue=queue, scope=scope, limit=FEW_KEYS)}
    return keys if len(keys) < FEW_KEYS else None


def unblock(tx: Transaction, handler: AnyHandler, scope: str, keys: Iterable[str | None]) -> None:
    """Make ready about one batch of the rows behind these keys.

    Freeing them all would let another worker park them all again, once for every batch.
    """
    where = {"queue": handler.name, "scope": scope}
    if not tx.run("has_blocked", **where):
        return
    parked = parked_keys(tx, handler.name, scope)
    candidates = set(keys) - {None} if parked is None else parked.intersection(keys)
    if candidates and (blocked := tx.run("blocked_keys", keys=list(candidates), **where)):
        total = MAX_MEMBERS if handler.coalesce_by else handler.size
        each = max(1, total // len(blocked))
        tx.run("unblock", keys=[key for (key,) in blocked], each=each, **where)


def remove(tx: Transaction, seqs: list[int], tokens: list[str]) -> None:
    """Delete settled rows, and start the hour for which their ids are still ignored."""
    if seqs:
        tx.run("delete_rows", seqs=seqs)
    if tokens:
        tx.run("settle_ids", tokens=tokens)
