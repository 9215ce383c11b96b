"""Replies to requests. Each is written in the transaction that removes its request's row.

Whatever removes rows outside a settlement calls `tell` or `tell_dead`. None of the writers sends a
statement unless a row is a request.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from thresher.core import replies
from thresher.core.messages import DeadRow
from thresher.core.replies import NONE, Reply, failed, is_request
from thresher.core.requests import Request
from thresher.core.routing import CHUNK_BYTES
from thresher.core.settlement import Settlement
from thresher.stores.protocol import Transaction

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


def tell(tx: Transaction, tokens: Iterable[str | None], reason: str | None = None) -> None:
    """Tell whoever waits for these rows that they have ended without a call.

    `tokens` are the rows' `dedupe_key`s, be they requests or not. A `reason`, such as "it expired",
    raises `RequestFailed`. With none, the rows count as handled, and their reply is None.
    """
    if asked := [token for token in tokens if token and is_request(token)]:
        reply = NONE if reason is None else failed(reason)
        _add(tx, [(token, reply) for token in asked])


def tell_dead(tx: Transaction, tokens: Iterable[str | None], letters: Iterable[DeadRow]) -> None:
    """As `tell`, for rows that have become these letters."""
    pairs = zip(tokens, letters, strict=True)
    _add(tx, [(token, _of_letter(dead)) for token, dead in pairs if token and is_request(token)])


def add_settled(tx: Transaction, settlements: Sequence[Settlement]) -> None:
    _add(tx, [pair for settlement in settlements for pair in _of_settlement(settlement)])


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


def purge(tx: Transaction, limit: int) -> int:
    return len(tx.run("purge_replies", limit=limit))


def _of_settlement(settlement: Settlement) -> Iterator[tuple[str, Reply]]:
    verdict, rows = settlement.verdict, settlement.lease.rows
    # The letters have been through `on_dead_letter`, and the verdict's errors have not.
    dead = (row.seq for row in rows if row.seq in verdict.dead)
    letters = dict(zip(dead, settlement.letters, strict=True))
    discarded = set(verdict.discarded)
    for row in settlement.ended_rows():
        if not (row.dedupe_key and is_request(row.dedupe_key)):
            continue
        if letter := letters.get(row.seq):
            reply = _of_letter(letter)
        elif row.seq in discarded:
            error_type, _, error = (settlement.error or "").partition(": ")
            reply = failed("a rule discarded it", False, error_type, error)
        else:
            reply = settlement.replies.get(row.seq, NONE)
        yield row.dedupe_key, reply


def _of_letter(letter: DeadRow) -> Reply:
    reason = f"it is a dead letter, because {letter.reason}"
    return failed(reason, False, letter.error_type, letter.error)


def _add(tx: Transaction, addressed: Iterable[tuple[str, Reply]]) -> None:
    part: dict[str, _Stored] = {}
    size = 0
    for token, reply in addressed:
        if size > CHUNK_BYTES:  # one call's replies may be more than a statement can take
            tx.send_many("add_replies", list(part.values()))
            tx.run("wait")
            part, size = {}, 0
        address, keep = replies.address_of(token)
        part[address] = _Stored(address, tx.now + keep, reply.failed, reply.body)
        size += len(reply.body)
    tx.send_many("add_replies", list(part.values()))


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
