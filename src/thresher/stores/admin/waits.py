"""Why messages wait when no call fails: a limit, a debounce, a priority, a time or crashes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from thresher.core.allowance import GRACE
from thresher.core.display import counted, listed
from thresher.core.errors import printable
from thresher.core.handlers import AnyHandler
from thresher.core.limits import Limit
from thresher.core.policy.state import Batch
from thresher.core.times import to_datetime
from thresher.stores.admin.account import late
from thresher.stores.admin.findings import Finding
from thresher.stores.protocol import Transaction
from thresher.stores.queue import leases, scan
from thresher.stores.queue.schedules import ScheduleStatus

MOST_TENANTS = 10
MOST_NAMED = 3  # of a queue's batches that run apart
APART_WITHIN = 300  # seconds in which such a batch should have begun


def read_waits(
    tx: Transaction, handlers: Mapping[str, AnyHandler], schedules: Iterable[ScheduleStatus]
) -> dict[str, list[Finding]]:
    waits = defaultdict(list)
    limits = (limit for handler in handlers.values() for limit in handler.limits)
    for queue, wait in _limits(tx, {limit.name: limit for limit in limits}):
        waits[queue].append(wait)
    for queue, state in scan.states(tx, list(handlers)).items():
        waits[queue] += _debounce(tx, handlers[queue])
        waits[queue] += _priorities(tx, queue) if len(state.priorities) > 1 else ()
        for (at,) in tx.run("next_scheduled", queue=queue):
            detail = "Scheduled messages wait for their time."
            waits[queue].append(Finding("delay", detail, to_datetime(at)))
    for queue, wait in _apart(tx):
        waits[queue].append(wait)
    for schedule in (schedule for schedule in schedules if not late(schedule, tx.now)):
        wait = Finding(
            "schedule", f"A schedule publishes {schedule.description}.", schedule.next_tick
        )
        for queue in schedule.handlers:
            waits[queue].append(wait)
    return waits


def _limits(tx: Transaction, limits: Mapping[str, Limit]) -> Iterator[tuple[str, Finding]]:
    """A worker that a limit has turned away leaves word of it, and of when it will be back."""
    waiting: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for queue, account, at in tx.run("all_waiters", due_after=tx.now - GRACE):
        name, _, tenant = account.partition("\n")
        waiting[queue, name][tenant] = at
    for (queue, name), by_tenant in sorted(waiting.items()):
        tenants = sorted(filter(None, by_tenant))
        noun = "tenants" if tenants[1:] else "tenant"
        whose = f" for {noun} {listed(tenants, MOST_TENANTS)}" if tenants else ""
        limit, until = limits.get(name), to_datetime(max(tx.now, min(by_tenant.values())))
        allows = limit.describe() if limit else None
        if limit and not limit.has_rate:  # nothing says when a running call will end
            detail = f"The limit {name} has all its calls running{whose}."
            yield queue, Finding("limit", detail, allows=allows)
        else:
            yield (
                queue,
                Finding("limit", f"The limit {name} is used up{whose}.", until, allows=allows),
            )


def _apart(tx: Transaction) -> Iterator[tuple[str, Finding]]:
    found: dict[str, list[tuple[Batch, str]]] = defaultdict(list)
    for queue, calls in tx.run("running_retries"):
        found[queue] += [(call, "is running") for call in leases.decode_calls(calls)]
    for queue, batch in tx.run("batches_apart"):
        found[queue].append((leases.decode_call(batch), "waits to run"))
    for queue, batches in found.items():
        apart = [(batch, verb) for batch, verb in batches if batch.runs_apart and batch.items]
        for batch, verb in apart[:MOST_NAMED]:
            first, *others = batch.members
            for (message_id,) in tx.run("id_of_row", seq=first):
                more = f" and {len(others):,} more" if others else ""
                detail = (
                    f"Batch {batch.root[:8]} (message {printable(message_id)}{more}) {verb} apart "
                    f"from other calls, as {batch.crashes} workers have died under it."
                )
                finding = Finding("crashes", detail)
                if batch.due_at and verb != "is running" and tx.now > batch.due_at + APART_WITHIN:
                    detail += " The worker's log says if its process cannot start."
                    title = f"A batch of {queue} has had no process of its own"
                    finding = Finding("crashes", detail, None, "fault", title)
                yield queue, finding
        if (left_out := len(apart) - MOST_NAMED) > 0:
            yield queue, Finding("crashes", f"So it is with {left_out:,} more.")


def _debounce(tx: Transaction, handler: AnyHandler) -> Iterator[Finding]:
    if handler.debounce and tx.run("any_restless", queue=handler.name, debounce=handler.debounce):
        what = "key" if handler.coalesce_by else "scope"
        yield Finding(
            "debounce",
            f"Messages wait until their {what} has been quiet for {handler.debounce:g} s, and at "
            f"most {handler.max_wait:g} s.",
        )


def _priorities(tx: Transaction, queue: str) -> Iterator[Finding]:
    counts: Counter[int] = Counter(dict(tx.run("count_by_priority", queue=queue)))
    if len(counts) > 1:
        highest = max(counts)
        lower = counted(counts.total() - counts[highest], "message")
        yield Finding("priority", f"Priority {highest} goes before {lower} of a lower one.")
