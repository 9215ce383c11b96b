"""The last error of each pending message, for operators. The failure policy never reads it.

A row names its failure, and a failure is named by a digest of its texts. So an outage stores one
traceback, however many calls it fails, and a row that fails in the same way again is not rewritten.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from thresher.core.settlement import Settlement
from thresher.stores.protocol import Transaction


class _Failure(Struct):
    id: str
    queue: str
    error_type: str
    error: str
    traceback: str


class _Noted(Struct):
    id: str
    seq: int
    now: float


def record(tx: Transaction, queue: str, settlements: Iterable[Settlement]) -> None:
    failed: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for s in settlements:
        for texts, seqs in s.failures:
            failed[texts] += seqs
    new = [_Failure(_digest(queue, *texts), queue, *texts) for texts in failed]
    tx.send_many("add_failures", new)
    noted = zip(new, failed.values(), strict=True)
    tx.send_many("note_failures", [_Noted(f.id, seq, tx.now) for f, seqs in noted for seq in seqs])


def purge(tx: Transaction, queue: str) -> None:
    """Delete those that no message names any more. The transaction holds the queue's lock."""
    tx.send("purge_failures", queue=queue)


def _digest(*texts: str) -> str:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=12).hexdigest()
