"""The ids whose repeats a queue ignores: while one is pending, and for an hour once it is handled.

Each queue remembers its own. So two classes of one name, which no handler can share, never meet.

An id lapses when its message expires, though a paused queue may keep that row for long after. The
next message with the id then takes it over, and the old row ends without touching the id or its
reply. A call that has the old message may yet handle it, so the id is not taken while that runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from thresher.core.endings import Fate
from thresher.core.messages import Draft, Row, Stub
from thresher.stores.protocol import Transaction
from thresher.stores.queue import leases, rows
from thresher.stores.queue.listener import Ending, Listener, purge_by


def remember(
    tx: Transaction, by_queue: Mapping[str, Iterable[str]]
) -> Callable[[], dict[str, set[str]]]:
    """Note these dedupe keys as pending. Gives those that were not known already."""
    # Publishers that lock in the same order seldom deadlock.
    listed = {queue: sorted(by_queue[queue]) for queue in sorted(by_queue)}
    for queue, dedupe_keys in listed.items():
        tx.send("forget_expired_ids", queue=queue, queues=list(listed), dedupe_keys=dedupe_keys)
    sent = {q: tx.send("remember_ids", queue=q, dedupe_keys=keys) for q, keys in listed.items()}

    def not_known() -> dict[str, set[str]]:
        new = {queue: {key for (key,) in found()} for queue, found in sent.items()}
        for queue, dedupe_keys in listed.items():
            if repeats := [key for key in dedupe_keys if key not in new[queue]]:
                new[queue] |= _take_over_lapsed(tx, queue, repeats)
        return new

    return not_known


def taken_over(tx: Transaction, ending: Iterable[Row | Stub]) -> set[int]:
    """Of rows that are about to end, the `seq`s of those whose id a later message has taken."""
    expired = {
        str(row.seq): row.dedupe_key
        for row in ending
        if row.dedupe_key and row.expires_at is not None and row.expires_at <= tx.now
    }
    return {seq for (seq,) in tx.run("rows_of_taken_ids", by_seq=expired)} if expired else set()


def settle(tx: Transaction, queue: str, dedupe_keys: list[str]) -> None:
    """Start their last hour."""
    if dedupe_keys:
        tx.send("settle_ids", queue=queue, dedupe_keys=dedupe_keys)


def _published(tx: Transaction, drafts: Iterable[Draft]) -> None:
    """The rows are stored after this, so no id lapses later than its row."""
    alike: dict[tuple[str, float], list[str]] = defaultdict(list)
    for draft in drafts:
        if draft.dedupe_key and draft.expires_in is not None:
            alike[draft.queue, draft.expires_in].append(draft.dedupe_key)
    for (queue, seconds), dedupe_keys in alike.items():
        tx.send("set_lapses", queue=queue, dedupe_keys=dedupe_keys, seconds=seconds)


def _ended(tx: Transaction, queue: str, endings: Sequence[Ending]) -> None:
    """The id of a message that was not handled is free, so that another can take its place."""
    ended = [(one.fate, row.dedupe_key) for one in endings for row in one.rows if row.dedupe_key]
    kept = (Fate.HANDLED, Fate.OUTDATED)
    settle(tx, queue, [key for fate, key in ended if fate in kept])
    if freed := [key for fate, key in ended if fate not in kept]:
        tx.send("forget_ids", queue=queue, dedupe_keys=freed)


def _moved(tx: Transaction, old: str, new: str) -> None:
    tx.send("copy_ids", old=old, new=new)
    tx.send("forget_queues_ids", queue=old)


def _take_over_lapsed(tx: Transaction, queue: str, repeats: list[str]) -> set[str]:
    lapsed = {key for (key,) in tx.run("lapsed_ids", queue=queue, dedupe_keys=repeats)}
    if not lapsed or not (free := sorted(lapsed - _in_calls(tx, queue))):
        return set()
    tx.send("forget_lapsed_ids", queue=queue, dedupe_keys=free)
    return {key for (key,) in tx.run("remember_ids", queue=queue, dedupe_keys=free)}


def _in_calls(tx: Transaction, queue: str) -> set[str]:
    """The dedupe keys of the expired rows that live workers hold."""
    live = {lease for lease, is_live in tx.run("lease_lives") if is_live}
    calls = [call for held in leases.of_queue(tx, queue) if held.id in live for call in held.calls]
    seqs = [seq for call in calls for seq in call.members]
    return {row.dedupe_key for row in rows.expired(tx, seqs)() if row.dedupe_key}


LISTENER = Listener(_ended, purge=purge_by("purge_ids"), published=_published, moved=_moved)
