"""Each schedule's next tick. Publishing a tick moves it on, in the same transaction.

A schedule has a row for each queue that it may publish to. So two apps with their own handlers
never meet, and while a deploy adds a handler, each queue still gets each tick once.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from thresher.core.messages import Draft
from thresher.core.schedules import Timer
from thresher.core.times import to_datetime
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue import publish

# A schedule whose tick has been due for this long is taken to have been removed from its app.
FORGET_AFTER = 90 * 86_400


@dataclass(frozen=True)
class ScheduleStatus:
    description: str
    handlers: tuple[str, ...] | None  # None if a function makes the message
    next_tick: datetime | None  # None until a worker has run with it, and in the past if it is late


def read_schedules(database: Database, timers: Sequence[Timer]) -> list[ScheduleStatus]:
    """The app's schedules, in its order. It writes nothing."""
    if not timers:
        return []
    with database.read() as tx:
        stored = _read(tx, timers)
    return [
        ScheduleStatus(
            timer.description,
            None if timer.function else tuple(timer.queues),
            to_datetime(min(stored[timer])) if stored[timer] else None,
        )
        for timer in timers
    ]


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
        publish.insert(tx, [draft for draft in drafts if draft.queue in queues])


def forget_removed(database: Database, kept: Sequence[Timer]) -> None:
    with database.write() as tx:
        tx.run("forget_schedules", before=tx.now - FORGET_AFTER, keys=[t.key for t in kept])


def _read(tx: Transaction, timers: Sequence[Timer]) -> dict[Timer, list[float]]:
    """For each timer, the next tick of each of its queues that has a row."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for key, queue, due_at in tx.run("next_ticks", keys=[timer.key for timer in timers]):
        rows[key][queue] = due_at
    return {t: [rows[t.key][queue] for queue in t.queues if queue in rows[t.key]] for t in timers}
