"""Reading a scope's rows into batches, by the rules of `core.forming` and `core.coalescing`."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby, starmap
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.coalescing import Coalescer, too_large_to_replace
from thresher.core.forming import BatchBuilder
from thresher.core.handlers import MAX_MEMBERS, AnyHandler
from thresher.core.messages import Hold, Row
from thresher.stores.protocol import Transaction
from thresher.stores.queue import keys, rows
from thresher.stores.queue.rows import Line
from thresher.stores.queue.states import MAX_CHORES

PAGE = 1_000


class _Restless(Struct):
    queue: str
    scope: str
    key: str | None
    since: float
    newest: float
    wake_at: float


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
        waiting = deque(_quiet(tx, builder, line, head) if debounce else head)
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


def _quiet(tx: Transaction, builder: Coalescer, line: Line, head: list[Row]) -> list[Row]:
    """The rows whose key has been quiet for `debounce`, or has waited for `max_wait`.

    A key's newest row stays in line, and gathers the others once it is old enough. They are
    blocked meanwhile, with a timer for `max_wait`. So each is written once, however long it waits.
    """
    handler, now = line.handler, tx.now
    debounce = handler.debounce or 0
    old = [row for row in head if not _is_new(row.sort_time, handler, now)]
    if len(old) < len(head):
        new = (row for row in head if _is_new(row.sort_time, handler, now))
        builder.ripe_at = next(new).sort_time + debounce
    first = {row.key: row for row in reversed(old) if row.hold & Hold.NOT_ALONE}
    asked = [k for k, row in first.items() if row.hold & Hold.SUSPECT or not row.hold & Hold.TAKEN]
    found = tx.run("key_times", queue=handler.name, scope=line.scope, keys=asked) if asked else []
    restless = {
        key: _Restless(
            handler.name, line.scope, key, first[key].sort_time, newest, oldest + handler.max_wait
        )
        for key, oldest, newest, _ in found
        if _is_new(newest, handler, now) and now < oldest + handler.max_wait
    }
    tx.send_many("block_until", list(restless.values()))
    # The newest row must come up in this line, and not at the back of a lower priority's.
    lagging = [key for key, *_, priority in found if key in restless and priority < line.priority]
    keys.promote(tx, line, [replace(first[key], sort_time=now + 1) for key in lagging])
    quiet = [row for row in old if row.key not in restless] if restless else old
    builder.restless += len(old) - len(quiet)
    return quiet


def _is_new(sort_time: float, handler: AnyHandler, now: float) -> bool:
    clock_went_back = sort_time > now + 1
    return now < sort_time + (handler.debounce or 0) and not clock_went_back
