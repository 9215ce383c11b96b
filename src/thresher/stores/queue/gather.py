"""Reading a scope's rows into batches, by the rules of `core.forming` and `core.coalescing`."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby, starmap
from operator import attrgetter

from thresher.core.coalescing import Coalescer, too_large_to_replace
from thresher.core.forming import BatchBuilder
from thresher.core.handlers import MAX_MEMBERS
from thresher.core.messages import Row
from thresher.stores.protocol import Transaction
from thresher.stores.queue import keys, rows
from thresher.stores.queue.debounce import quiet_rows
from thresher.stores.queue.rows import Line
from thresher.stores.queue.states import MAX_CHORES

PAGE = 1_000


def stream(tx: Transaction, builder: BatchBuilder, line: Line, size: int) -> None:
    """Read on until the builder is full, or too many rows have been passed over."""
    limit, wanted = MAX_MEMBERS + MAX_CHORES + PAGE, min(2 * size + 2, PAGE)
    with rows.stream_ready(tx, line, limit) as fetch:
        while not (builder.stopped or builder.exhausted or builder.passed_over >= MAX_CHORES):
            builder.add(page := fetch(wanted))
            builder.exhausted |= len(page) < wanted and not builder.stopped
            wanted = min(4 * wanted, PAGE)


def coalesce(
    tx: Transaction, builder: Coalescer, line: Line, head: list[Row], asked_for: int, debounce: bool
) -> None:
    """Fill the builder. `head` came of asking for so many of the line's first rows."""
    while True:
        waiting = deque(quiet_rows(tx, builder, line, head) if debounce else head)
        suspects = keys.replaceable_suspects(tx, line.handler, line.scope, head)
        builder.keep_waiting(too_large_to_replace(suspects))
        while waiting and not builder.stopped:
            _add(tx, builder, line, builder.choose(waiting), suspects)
        is_last = len(head) < asked_for or builder.ripe_at is not None or builder.exhausted
        builder.exhausted = is_last and not builder.stopped
        if builder.closed or is_last or builder.stopped or builder.passed_over >= MAX_CHORES:
            return
        asked_for = min(4 * asked_for, max(asked_for, MAX_CHORES))
        head = rows.ready_after(tx, line, head[-1], builder.gathered, asked_for)


def _add(
    tx: Transaction,
    builder: Coalescer,
    line: Line,
    chosen: list[Row],
    suspects: dict[str | None, list[Row]],
) -> None:
    wanted = [row.key for row in chosen if row.hold and not row.ordered]
    others = len(chosen) - len(wanted) + sum([len(suspects.get(key, ())) for key in wanted])
    limit = max(1, MAX_MEMBERS - builder.members - others)
    found = _rows_of_keys(tx, line, wanted, limit + 1)
    cut_key = found.pop().key if len(found) > limit else None
    by_key = {key: list(its) for key, its in groupby(found, attrgetter("key"))}
    for row in chosen:
        is_cut = row.key is not None and row.key == cut_key
        # Only a key that is too large for any batch is split.
        if builder.members >= MAX_MEMBERS or (is_cut and builder.members):
            builder.stop()
        elif row.hold and not row.ordered:
            if row.key in by_key:  # the cap may have left no room for even one of its rows
                builder.add(by_key[row.key], suspects.get(row.key, []))
        else:
            builder.add([row], [])
        if is_cut:
            builder.stop()
        if builder.stopped:
            return


def _rows_of_keys(
    tx: Transaction, line: Line, wanted: Sequence[str | None], limit: int
) -> list[Row]:
    """Key by key, each in queue order, whatever their priority. All come from one snapshot."""
    if not wanted:
        return []
    where = {"queue": line.handler.name, "scope": line.scope}
    return list(starmap(Row, tx.run("rows_of_keys", keys=list(wanted), limit=limit, **where)))
