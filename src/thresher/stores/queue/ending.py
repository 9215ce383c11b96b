"""Rows that leave the queue with no call: expired, outdated, or taken out by an operator."""

from collections.abc import Sequence
from typing import Protocol

from thresher.core.messages import DeadRow
from thresher.stores.protocol import Transaction
from thresher.stores.queue import ids, replies, states


class Ending(Protocol):
    @property
    def seq(self) -> int: ...
    @property
    def dedupe_key(self) -> str | None: ...


def drop(tx: Transaction, queue: str, ended: Sequence[Ending], why: str | list[DeadRow]) -> None:
    """Their ids may be used again. A request fails, with this reason or its own dead letter's."""
    dedupe_keys = _remove(tx, ended)
    ids.forget(tx, queue, list(dedupe_keys.values()))
    if isinstance(why, str):
        replies.tell(tx, dedupe_keys.values(), why)
    else:
        replies.tell_dead(tx, [dedupe_keys.get(row.seq) for row in ended], why)


def count_as_handled(tx: Transaction, queue: str, ended: Sequence[Ending]) -> None:
    dedupe_keys = list(_remove(tx, ended).values())
    ids.settle(tx, queue, dedupe_keys)
    replies.tell(tx, dedupe_keys)


def _remove(tx: Transaction, ended: Sequence[Ending]) -> dict[int, str]:
    """Gives their dedupe keys by `seq`, less those that now stand for a later message."""
    dedupe_keys = {row.seq: row.dedupe_key for row in ended if row.dedupe_key}
    taken = ids.taken_over(tx, dedupe_keys)
    states.remove(tx, [row.seq for row in ended])
    return {seq: dedupe_key for seq, dedupe_key in dedupe_keys.items() if seq not in taken}
