"""`thresher status`."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from thresher.app import App
from thresher.cli.arguments import duration, json_option, open_app
from thresher.cli.loading import app_argument
from thresher.cli.output import cell, console, table, to_json
from thresher.core.display import TO_DECIDE_AT_ONCE, brief, listed, span, stamp
from thresher.core.errors import StoreError, printable
from thresher.stores.admin.account import late
from thresher.stores.admin.findings import Finding
from thresher.stores.admin.status import QueueStatus, Status, WorkerStatus
from thresher.stores.queue.leases import Phase
from thresher.stores.sources.intake import SourceStatus

WATCH_INTERVAL = 1.0

_COUNTS = ("Waiting", "Running", "Retrying", "Scheduled", "Dead")
_PHASES = {
    Phase.WORKING: "",
    Phase.APART: ". It runs only batches that have been under crashes.",
    Phase.REPLACED: ". It is being replaced.",
    Phase.STOPPING: ". It is stopping.",
}
_STYLES = {
    "ok": "green",
    **dict.fromkeys(["stalled", "degraded", "paused", "full", "stopped", "warning"], "yellow"),
    **dict.fromkeys(["down", "stranded", "fault"], "bold red"),
}


@click.command()
@app_argument
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--check", is_flag=True, help="Exit with 1 if a queue is stuck, and say why.")
@click.option(
    "--max-age",
    type=duration,
    metavar="DURATION",
    help="With --check: also fail if a message has waited longer, as in 15m.",
)
@json_option
def status(spec: str, watch: bool, check: bool, max_age: float | None, as_json: bool) -> None:
    """Show what is in each queue, and why it is or is not moving."""
    if watch and check:
        raise click.UsageError("--check looks once, so it cannot be used with --watch.")
    if max_age is not None and not check:
        raise click.UsageError("--max-age needs --check.")
    app = open_app(spec)
    found = app.runtime.status()
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(app, as_json)
    elif as_json:
        click.echo(to_json(found.queues))
    else:
        console().print(_view(app, found))
    if check:
        faults = [one.describe(found.at) for _, one in _findings(found) if one.level == "fault"]
        faults += [_describe(s) for s in _sources(found.queues) if s.state in ("down", "stopped")]
        faults += [
            f"{name} has a message that has waited {span(queue.oldest_age)}."
            for name, queue in found.queues.items()
            if max_age is not None and queue.oldest_age and queue.oldest_age > max_age
        ]
        for fault in faults:
            click.echo(f"Unhealthy: {printable(fault, 1_000)}", err=True)
        sys.exit(1 if faults else 0)


def _findings(found: Status) -> Iterator[tuple[str, Finding]]:
    """Each with its queue's name. A schedule's is told once, and even if its queue is not known."""
    for name, queue in found.queues.items():
        yield from (
            (name, one) for one in queue.account if one.cause not in ("schedule", "late_schedule")
        )
    yield from (("", one) for s in found.schedules if (one := late(s, found.at.timestamp())))


def _sources(queues: Mapping[str, QueueStatus]) -> list[SourceStatus]:
    return list(dict.fromkeys(source for queue in queues.values() for source in queue.sources))


def _describe(source: SourceStatus) -> str:
    return f"Source {source.name} is {source.state}{f': {source.error}' if source.error else '.'}"


def _watch(app: App, as_json: bool) -> None:
    screen = console()
    if screen.is_terminal and not as_json:
        with Live(console=screen, auto_refresh=False) as live:
            for view in _views(app, as_json):
                live.update(view, refresh=True)
        return
    for view in _views(app, as_json):
        if isinstance(view, str):
            click.echo(view)
        elif as_json:
            click.echo(view, err=True)
        else:
            screen.print(view, "")


def _views(app: App, as_json: bool) -> Iterator[RenderableType]:
    while True:
        started = time.monotonic()
        view: RenderableType
        try:
            view = to_json(app.status()) if as_json else _view(app, app.runtime.status())
        except StoreError as error:  # an outage is just when someone is watching
            view = cell(str(error), "red")
        cost = time.monotonic() - started
        yield view
        time.sleep(max(WATCH_INTERVAL, min(4 * cost, 10)))


def _view(app: App, found: Status) -> Group:
    now, queues, notes = found.at, found.queues, []
    for name, one in _findings(found):
        text = one.describe(now) if one.title else f"{name}: {one.describe(now)}"
        notes.append(cell(text, _STYLES.get(one.level, ""), 1_000))
    if any(queue.suspects for queue in queues.values()):
        notes.append(cell(f"See `thresher messages list --suspect`. {TO_DECIDE_AT_ONCE}"))
    notes += [cell(_describe(s), _STYLES.get(s.state, "")) for s in _sources(queues)]
    workers = {worker.id: worker for queue in queues.values() for worker in queue.workers}
    seen = [cell(_describe_worker(worker, app, now)) for worker in workers.values()]
    parts: list[Sequence[RenderableType]] = [
        [cell(f"{app.runtime.database.name} at {stamp(now)}", "dim")],
        [_counts(queues)],
        notes,
        [_timings(queues)] if any(queue.call_time for queue in queues.values()) else [],
        [_schedules(found)] if found.schedules else [],
        seen or [Text("No live workers.")],
    ]
    return Group(*[line for part in parts if part for line in (Text(), *part)][1:])


def _describe_worker(worker: WorkerStatus, app: App, now: datetime) -> str:
    up, seen = (span((now - at).total_seconds()) for at in (worker.started_at, worker.seen_at))
    runs_all = set(worker.handlers) >= set(app.handlers)
    pool = "" if runs_all else f" runs {listed(worker.handlers, 10)}"
    times = f"up {up}, last seen {seen} ago"
    return f"Worker {worker.pid} on {worker.host}{pool}: {times}{_PHASES[worker.phase]}"


def _timings(queues: Mapping[str, QueueStatus]) -> Table:
    headings = ("Call, median", "95%", "Wait, median", "95% ")
    rows = table("Last 15 min", *headings, numbers=headings)
    for name, queue in queues.items():
        times = [
            brief(getattr(t, part)) if t else None
            for t in (queue.call_time, queue.wait_time)
            for part in ("median", "p95")
        ]
        if any(times):
            rows.add_row(cell(name), *map(cell, times))
    return rows


def _schedules(found: Status) -> Table:
    rows = table("Schedule", "Next", "Last")
    for one in found.schedules:
        last = [f"{run.fate or 'pending'} in {run.handler}" for run in one.runs]
        at = f", from {stamp(max(run.published_at for run in one.runs))}" if last else ""
        rows.add_row(
            cell(one.description),
            cell(stamp(one.next_tick) if one.next_tick else "once a worker has run with it"),
            cell(f"{listed(last)}{at}"),
        )
    return rows


def _counts(queues: Mapping[str, QueueStatus]) -> Table:
    numbers = (*_COUNTS, "Oldest", "Workers")
    counts = table("Queue", "State", *numbers, numbers=numbers)
    counts.padding = (0, 1, 0, 0) if console().width < 100 else (0, 1)
    for name, queue in queues.items():
        counts.add_row(
            cell(name),
            cell(queue.state, _STYLES[queue.state]),
            *map(cell, (queue.waiting, queue.running, queue.retrying)),
            cell(queue.scheduled + queue.deferred),
            cell(queue.dead, "red"),
            cell(None if queue.oldest_age is None else span(queue.oldest_age)),
            cell(sum(worker.phase is Phase.WORKING for worker in queue.workers)),
        )
    return counts
