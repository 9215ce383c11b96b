"""Replies to requests. Each is written in the transaction that removes its request's row."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from thresher.core.diagnosis import leaves
from thresher.core.endings import Fate
from thresher.core.errors import error_text, printable
from thresher.core.replies import NONE, Reply, failed
from thresher.core.requests import Request
from thresher.core.routing import CHUNK_BYTES
from thresher.core.settlement import Settlement
from thresher.stores.protocol import Transaction
from thresher.stores.queue.listener import Ending, Listener, purge_by

# A repeat of an id may be waiting in another process, so its reply outlives the first reading.
KEEP_AFTER_READING = 60

_HANDLED_BEFORE = failed(
    "a message with its id has been handled already, and no reply to that one is kept", True
)
_GONE = failed("a message with its id has left the queue, and no reply to that one is kept")


class _Stored(Struct, gc=False):
    address: str
    expires_at: float
    failed: int
    body: str


def collect(tx: Transaction, requests: Sequence[Request]) -> dict[str, Reply]:
    """By address, the replies that have come. The requests' messages must have been stored."""
    addresses = [request.address for request in requests if not request.dedupe_key]
    # The ids are read first. Once one is no longer pending, its reply is there or never will be.
    found = _ended_ids(tx, [request for request in requests if request.dedupe_key])
    if addresses or found:
        for address, body, has_failed in tx.run("replies", addresses=[*addresses, *found]):
            found[address] = Reply(body, has_failed)
    return {address: reply for address, reply in found.items() if reply}


def discard(tx: Transaction, requests: Sequence[Request]) -> None:
    """Their replies have been read."""
    if addresses := [request.address for request in requests if not request.dedupe_key]:
        tx.send("delete_replies", addresses=addresses)
    if addresses := [request.address for request in requests if request.dedupe_key]:
        tx.send("expire_replies", addresses=addresses, seconds=KEEP_AFTER_READING)


def _ended(tx: Transaction, queue: str, endings: Sequence[Ending]) -> None:
    asked = [(one, row.seq, row.reply_to) for one in endings for row in one.rows if row.reply_to]
    if not asked:
        return
    part: dict[str, _Stored] = {}
    size = 0
    for ending, seq, reply_to in asked:
        if size > CHUNK_BYTES:  # one call's replies may be more than a statement can take
            tx.send_many("add_replies", list(part.values()))
            tx.run("wait")
            part, size = {}, 0
        (address, keep), reply = reply_to.split(" "), _reply(ending, seq)
        part[address] = _Stored(address, tx.now + float(keep), reply.failed, reply.body)
        size += len(reply.body)
    tx.send_many("add_replies", list(part.values()))


def _reply(ending: Ending, seq: int) -> Reply:
    call = ending.call
    match ending.fate:
        case Fate.HANDLED | Fate.OUTDATED:
            return call.replies[seq] if call and call.replies else NONE
        case Fate.EXPIRED:
            return failed("it expired")
        case Fate.DISCARDED if call:
            return failed("a rule discarded it", False, *_error(call, seq))
        case Fate.DISCARDED:
            return failed("an operator discarded it")
        case Fate.DEAD:  # its letter has been through `on_dead_letter`, unlike the verdict's error
            letter = ending.letters[seq]
            reason = f"it is a dead letter, because {letter.reason}"
            return failed(reason, False, letter.error_type, letter.error)


def _error(call: Settlement, seq: int) -> tuple[str, str]:
    """The type and text of what a member failed with: its item's own error, or the call's."""
    if call.replies and (own := call.verdict.errors.get(seq)) is not None:
        first, *_ = leaves(own)
        return type(first).__name__, "" if call.replies.redacting else printable(error_text(first))
    error_type, _, text = (call.error or "").partition(": ")
    return error_type, text


def _ended_ids(tx: Transaction, requests: Sequence[Request]) -> dict[str, Reply | None]:
    """Those whose id is not pending in their queue, each with what to say if it has no reply.

    That is None while another queue has the id, for `thresher move` may have taken it there.
    """
    if not requests:
        return {}
    pending: dict[str | None, dict[str, bool]] = defaultdict(dict)  # by dedupe key and queue
    dedupe_keys = list({request.dedupe_key for request in requests})
    for dedupe_key, queue, is_pending in tx.run("requested_ids", dedupe_keys=dedupe_keys):
        pending[dedupe_key][queue] = is_pending
    ended: dict[str, Reply | None] = {}
    for request in requests:
        queues = pending[request.dedupe_key]
        if request.queue not in queues:
            ended[request.address] = None if any(queues.values()) else _GONE
        elif not queues[request.queue]:
            ended[request.address] = _HANDLED_BEFORE
    return ended


LISTENER = Listener(_ended, purge=purge_by("purge_replies"))
