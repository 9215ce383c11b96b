"""The one place where a message leaves its queue, and the features hear of it."""

from collections.abc import Sequence

from msgspec.structs import replace

from thresher.core.endings import Fate, Recording
from thresher.core.messages import DeadRow, Draft, Stub
from thresher.stores.protocol import Transaction
from thresher.stores.queue import bundles, ids, publish, states
from thresher.stores.queue.listener import Changes, Ending
from thresher.stores.queue.listeners import LISTENERS


class Journal:
    """A transaction that ends or replays messages has one, and closes it just before its commit."""

    def __init__(self, tx: Transaction, recording: Recording) -> None:
        self.tx = tx
        self.changes = Changes(recording)

    def end(self, endings: Sequence[Ending]) -> None:
        """All of one queue. The caller stores any dead letters first, and frees the rows' keys
        afterwards."""
        if endings := [ending for ending in endings if ending.rows]:
            rows = [row for ending in endings for row in ending.rows]
            if taken := ids.taken_over(self.tx, rows):
                endings = [_disowned(ending, taken) for ending in endings]
            for listener in LISTENERS:
                listener.ended(self.tx, endings[0].queue, endings)
            states.remove(self.tx, [row.seq for row in rows])
            self.changes.endings += endings

    def reject(self, letters: Sequence[DeadRow]) -> None:
        """These were dead as they came in, and never had a row."""
        for one in letters:
            row = Stub(0, one.id, None, None, None, one.sent_at, None, 0, None)
            self.changes.endings.append(
                Ending(one.queue, one.scope, Fate.DEAD, [row], letters={0: one})
            )

    def follow_up(self, stored: Sequence[Draft]) -> None:
        """Note the calls' follow-ups, and begin the bundles that they make."""
        self.changes.follow_ups += stored
        if self.changes.bundles:
            bundles.begin(self.tx, self.changes.bundles)

    def close(self) -> list[Draft]:
        """Gives what it has published, such as a bundle's `then`."""
        drafts = [draft for one in LISTENERS for draft in one.closing(self.tx, self.changes)]
        publish.insert(self.tx, drafts)
        return drafts


def _disowned(ending: Ending, taken: set[int]) -> Ending:
    """The id of such a row, and the address of its reply, are a later message's now."""
    rows = [
        replace(row, dedupe_key=None, reply_to=None) if row.seq in taken else row
        for row in ending.rows
    ]
    return replace(ending, rows=rows)
