"""Each schedule's next tick. Publishing a tick moves it on, in the same transaction.

A schedule has a row for each queue that it may publish to. So two apps with their own handlers
never meet, and while a deploy adds a handler, each queue still gets each tick once.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from thresher.core.endings import Fate
from thresher.core.messages import Draft
from thresher.core.schedules import SHORT_KEY, TICK, Timer
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import publish

# A schedule whose tick has been due for this long is taken to have been removed from its app.
FORGET_AFTER = 90 * 86_400


@dataclass(frozen=True)
class Run:
    """A schedule's last tick, in one queue. With no fate, its message is pending."""

    handler: str
    published_at: datetime
    fate: Fate | None = None
    ended_at: datetime | None = None
    id: str | None = None


@dataclass(frozen=True)
class ScheduleStatus:
    description: str
    handlers: tuple[str, ...]  # for a function, those that it is known to publish to
    next_tick: datetime | None  # None until a worker has run with it, and in the past if it is late
    runs: tuple[Run, ...] = ()
    error: str | None = None  # why its function has failed to make the message that is due


def read_schedules(
    tx: Transaction, timers: Sequence[Timer], redacts: bool = False
) -> list[ScheduleStatus]:
    """The app's schedules, in its order."""
    if not timers:
        return []
    stored, found = (
        defaultdict(list),
        tx.run("pending_ticks", tick=TICK, length=len(TICK) + SHORT_KEY),
    )
    pending = {(start.removeprefix(TICK), queue): sent_at for start, queue, sent_at in found}
    for key, queue, due_at, error, published_at, id, fate, sent_at, ended_at in tx.run(
        "schedules", keys=[timer.key for timer in timers], short=SHORT_KEY
    ):
        run = None
        if published_at is not None:
            # A tick may publish several messages, and has ended once they all have.
            is_pending = pending.get((key[:SHORT_KEY], queue), -math.inf) >= published_at
            has_ended = fate is not None and sent_at >= published_at and not is_pending
            ending = (Fate(fate), to_datetime(ended_at), id) if has_ended else ()
            run = Run(queue, to_datetime(published_at), *ending)
        shown = error.partition(":")[0] if error and redacts else error
        stored[key].append(_Row(queue, due_at, shown, run))
    return [_status(t, [row for row in stored[t.key] if row.queue in t.queues]) for t in timers]


class _Row(NamedTuple):
    queue: str
    due_at: float
    error: str | None
    run: Run | None


def _status(timer: Timer, rows: list[_Row]) -> ScheduleStatus:
    runs = [row.run for row in rows if row.run]
    is_known = not timer.function or len(timer.queues) == 1
    return ScheduleStatus(
        timer.description,
        tuple(timer.queues if is_known else [run.handler for run in runs]),
        to_datetime(min(row.due_at for row in rows)) if rows else None,
        tuple(runs),
        next((row.error for row in rows if row.error), None),
    )


def note_failure(database: Database, timer: Timer, tick: float, error: str) -> None:
    """Unless another worker has published the tick meanwhile."""
    with database.write(f"schedule\n{timer.key}") as tx:
        tx.send("note_tick_failure", key=timer.key, tick=tick, error=error)


def next_ticks(database: Database, timers: Sequence[Timer]) -> tuple[float, dict[Timer, float]]:
    """The store's time, and when each is due. A schedule that is new to the store begins now."""
    with database.read() as tx:
        now, stored = tx.now, _read(tx, timers)
    if new := [timer for timer in timers if len(stored[timer]) < len(timer.queues)]:
        with database.write("schedules\n") as tx:  # no handler can have this lock's name
            for timer, others in _read(tx, new).items():
                due_at = min(others) if others else timer.schedule.tick_after(tx.now)
                tx.run("begin_schedule", key=timer.key, queues=timer.queues, due_at=due_at)
                stored[timer] = [due_at]
            now = tx.now
    for timer, times in stored.items():
        if _is_ahead(timer, max(times), now):
            with database.write(f"schedule\n{timer.key}") as tx:
                if _is_ahead(timer, max(times), tx.now):  # by a time that was read after the rows
                    due_at = timer.schedule.tick_after(tx.now)
                    tx.run("rewind_schedule", key=timer.key, due_at=due_at, seen=max(times))
                    times.append(due_at)
    return now, {timer: min(times) for timer, times in stored.items()}


def _is_ahead(timer: Timer, due_at: float, now: float) -> bool:
    """Whether the clock has gone back by over a tick. A shorter step must not repeat that tick."""
    coming = timer.schedule.tick_after(now)
    return due_at > coming and due_at > timer.schedule.tick_after(coming)


def publish_tick(database: Database, timer: Timer, tick: float, drafts: Sequence[Draft]) -> None:
    """Store the drafts, in the queues that have had neither this tick nor a later one."""
    following = timer.schedule.tick_after(tick)
    with database.publish(False) as tx:
        tx.lock(f"schedule\n{timer.key}")  # or two workers could lock its rows in two orders
        taken = tx.run(
            "take_tick", key=timer.key, queues=timer.queues, tick=tick, following=following
        )
        queues = {queue for (queue,) in taken}
        if dedupe_keys := [draft.dedupe_key for draft in drafts if draft.dedupe_key]:
            tx.send("forget_handled_ticks", dedupe_keys=dedupe_keys)
        stored = publish.begin_insert(tx, [draft for draft in drafts if draft.queue in queues])()
        tx.send("note_published", key=timer.key, queues=[draft.queue for draft in stored])


def forget_removed(database: Database, kept: Sequence[Timer]) -> None:
    with database.write() as tx:
        tx.run("forget_schedules", before=tx.now - FORGET_AFTER, keys=[t.key for t in kept])
        tx.run("forget_ticks", short=SHORT_KEY)


def _read(tx: Transaction, timers: Sequence[Timer]) -> dict[Timer, list[float]]:
    """For each timer, the next tick of each of its queues that has a row."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for key, queue, due_at in tx.run("next_ticks", keys=[timer.key for timer in timers]):
        rows[key][queue] = due_at
    return {t: [rows[t.key][queue] for queue in t.queues if queue in rows[t.key]] for t in timers}
