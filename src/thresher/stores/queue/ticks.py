"""Noting how the message of a schedule's last tick ended. `schedules` reads it."""

from collections.abc import Sequence

from msgspec import Struct

from thresher.core.endings import Fate
from thresher.core.messages import Draft
from thresher.core.schedules import SHORT_KEY, TICK
from thresher.stores.protocol import Transaction
from thresher.stores.queue.listener import Changes, Listener


class _Ended(Struct):
    key: str
    queue: str
    id: str
    fate: str
    sent_at: float
    ended_at: float


def _closing(tx: Transaction, changes: Changes) -> Sequence[Draft]:
    ended = [
        _Ended(
            row.id[len(TICK) :][:SHORT_KEY], one.queue, row.id, one.fate.value, row.sent_at, tx.now
        )
        for one in changes.endings
        if one.queue in changes.recording.scheduled
        for row in one.rows
        if row.id.startswith(TICK)
    ]
    newest = {(one.key, one.queue): one for one in sorted(ended, key=_standing)}
    tx.send_many("note_ticks_ended", [newest[key] for key in sorted(newest)])
    return ()


def _standing(one: _Ended) -> tuple[float, bool, bool]:
    """The newest tick's worst fate comes last."""
    return one.sent_at, one.fate == Fate.DEAD, one.fate != Fate.HANDLED


LISTENER = Listener(closing=_closing)
