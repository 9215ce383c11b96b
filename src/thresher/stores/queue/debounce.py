"""`debounce` under `coalesce_by`: a key runs once it has been quiet, or has waited for `max_wait`.

A key's newest row stays in line, and gathers the others once it is old enough. They are blocked
meanwhile, with a timer for `max_wait`. So each is written once, however long it waits.

Without `coalesce_by` the whole scope must be quiet, which `pacing.ripe_at` sees to.
"""

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.coalescing import Coalescer
from thresher.core.messages import Hold, Row
from thresher.stores.protocol import Transaction
from thresher.stores.queue import keys
from thresher.stores.queue.rows import Line


class _Restless(Struct):
    """The ready rows of a key from one place on, and before its newest row."""

    queue: str
    scope: str
    key: str | None
    since: float
    place: float
    seq: int
    wake_at: float


def quiet_rows(tx: Transaction, builder: Coalescer, line: Line, head: list[Row]) -> list[Row]:
    """Those whose key may run. The builder learns of the others."""
    handler, now = line.handler, tx.now
    quiet_since = now - (handler.debounce or 0)
    old = [row for row in head if row.arrived_at(now) <= quiet_since]
    if len(old) < len(head):
        first_new = min(at for row in head if (at := row.arrived_at(now)) > quiet_since)
        builder.ripe_at = first_new + (handler.debounce or 0)
    first = {row.key: row for row in reversed(old) if row.hold & Hold.NOT_ALONE}
    asked = [k for k, row in first.items() if row.hold & Hold.SUSPECT or not row.hold & Hold.TAKEN]
    found = tx.run("key_times", queue=handler.name, scope=line.scope, keys=asked) if asked else []
    restless, lagging = {}, []
    for key, oldest, newest, place, seq, priority in found:
        if newest > quiet_since and now < (wake_at := oldest + handler.max_wait):
            since = first[key].sort_time
            restless[key] = _Restless(handler.name, line.scope, key, since, place, seq, wake_at)
            # The newest row must come up in this line, and not at the back of a lower priority's.
            if priority < line.priority:
                lagging.append(replace(first[key], sort_time=place, seq=seq + 1))
    tx.send_many("block_until", list(restless.values()))
    keys.promote(tx, line, lagging)
    quiet = [row for row in old if row.key not in restless] if restless else old
    builder.restless += len(old) - len(quiet)
    return quiet
