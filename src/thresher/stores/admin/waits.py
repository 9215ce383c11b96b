"""Why messages wait when no call fails: a limit, a debounce, a priority, a time or crashes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from thresher.core.allowance import GRACE
from thresher.core.display import counted, due
from thresher.core.errors import printable
from thresher.core.handlers import AnyHandler
from thresher.core.policy.state import Batch
from thresher.core.times import to_datetime
from thresher.stores.protocol import Transaction
from thresher.stores.queue import leases, scan
from thresher.stores.queue.schedules import ScheduleStatus

MOST_NAMED = 3  # of a queue's batches that run apart


@dataclass(frozen=True)
class Wait:
    """`detail` is a sentence for people. `until` is when the first message may next run."""

    cause: Literal["limit", "debounce", "priority", "delay", "schedule", "crashes"]
    detail: str
    until: datetime | None = None


def read_waits(
    tx: Transaction, handlers: Mapping[str, AnyHandler], schedules: Iterable[ScheduleStatus]
) -> dict[str, list[Wait]]:
    waits = defaultdict(list)
    limits = (limit for handler in handlers.values() for limit in handler.limits)
    for queue, wait in _limits(tx, {limit.name for limit in limits if not limit.has_rate}):
        waits[queue].append(wait)
    for queue, state in scan.states(tx, list(handlers)).items():
        waits[queue] += _debounce(tx, handlers[queue])
        waits[queue] += _priorities(tx, queue) if len(state.priorities) > 1 else ()
        for (at,) in tx.run("next_scheduled", queue=queue):
            detail = "Scheduled messages wait for their time."
            waits[queue].append(Wait("delay", detail, to_datetime(at)))
    for queue, wait in _apart(tx):
        waits[queue].append(wait)
    for schedule in schedules:
        wait = Wait("schedule", f"A schedule publishes {schedule.description}.", schedule.next_tick)
        for queue in schedule.handlers or ():
            waits[queue].append(wait)
    return waits


def describe(wait: Wait, now: datetime) -> str:
    return f"{wait.detail} Next {due(wait.until, now)}." if wait.until else wait.detail


def _limits(tx: Transaction, only_concurrency: set[str]) -> Iterator[tuple[str, Wait]]:
    """A worker that a limit has turned away leaves word of it, and of when it will be back."""
    waiting: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for queue, account, at in tx.run("all_waiters", due_after=tx.now - GRACE):
        name, _, tenant = account.partition("\n")
        waiting[queue, name][tenant] = at
    for (queue, name), by_tenant in sorted(waiting.items()):
        tenants = sorted(filter(None, by_tenant))
        whose = f" for {counted(len(tenants), 'tenant')}" if tenants else ""
        whose = f" for tenant {tenants[0]}" if len(tenants) == 1 else whose
        until = to_datetime(max(tx.now, min(by_tenant.values())))
        if name in only_concurrency:  # nothing says when a running call will end
            yield queue, Wait("limit", f"The limit {name} has all its calls running{whose}.")
        else:
            yield queue, Wait("limit", f"The limit {name} is used up{whose}.", until)


def _apart(tx: Transaction) -> Iterator[tuple[str, Wait]]:
    found: dict[str, list[tuple[Batch, str]]] = defaultdict(list)
    for queue, calls in tx.run("running_retries"):
        found[queue] += [(call, "is running") for call in leases.decode_calls(calls)]
    for queue, batch in tx.run("batches_apart"):
        found[queue].append((leases.decode_call(batch), "waits to run"))
    for queue, listed in found.items():
        apart = [(batch, verb) for batch, verb in listed if batch.runs_apart and batch.items]
        for batch, verb in apart[:MOST_NAMED]:
            first, *others = batch.members
            for (message_id,) in tx.run("id_of_row", seq=first):
                more = f" and {len(others):,} more" if others else ""
                detail = (
                    f"Batch {batch.root[:8]} (message {printable(message_id)}{more}) {verb} apart "
                    f"from other calls, as {batch.crashes} workers have died under it."
                )
                yield queue, Wait("crashes", detail)
        if (left_out := len(apart) - MOST_NAMED) > 0:
            yield queue, Wait("crashes", f"So it is with {left_out:,} more.")


def _debounce(tx: Transaction, handler: AnyHandler) -> Iterator[Wait]:
    if handler.debounce and tx.run("any_restless", queue=handler.name, debounce=handler.debounce):
        what = "key" if handler.coalesce_by else "scope"
        yield Wait(
            "debounce",
            f"Messages wait until their {what} has been quiet for {handler.debounce:g} s, and at "
            f"most {handler.max_wait:g} s.",
        )


def _priorities(tx: Transaction, queue: str) -> Iterator[Wait]:
    counts: Counter[int] = Counter(dict(tx.run("count_by_priority", queue=queue)))
    if len(counts) > 1:
        highest = max(counts)
        lower = counted(counts.total() - counts[highest], "message")
        yield Wait("priority", f"Priority {highest} goes before {lower} of a lower one.")
