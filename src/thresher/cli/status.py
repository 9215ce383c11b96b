"""`thresher status`."""

import sys
import time
from collections.abc import Iterator, Mapping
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
from thresher.core.display import TO_DECIDE_AT_ONCE, counted, due, span, stamp
from thresher.core.errors import StoreError, printable
from thresher.core.times import to_datetime
from thresher.stores.admin import waits
from thresher.stores.admin.status import QueueStatus, ScopeStatus, without_error_text
from thresher.stores.queue.leases import Phase
from thresher.stores.sources.intake import SourceStatus

WATCH_INTERVAL = 1.0
SCOPES_SHOWN = 5

_COUNTS = ("Waiting", "Running", "Retrying", "Scheduled", "Dead")
_PHASES = {
    Phase.WORKING: "",
    Phase.APART: ". It runs only batches that have been under crashes.",
    Phase.REPLACED: ". It is being replaced.",
    Phase.STOPPING: ". It is stopping.",
}
_STYLES = {
    "ok": "green",
    **dict.fromkeys(["degraded", "paused", "full", "stopped"], "yellow"),
    **dict.fromkeys(["down", "stranded"], "bold red"),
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
    queues = _read(app)
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(app, as_json)
    elif as_json:
        click.echo(to_json(queues))
    else:
        console().print(_view(app, queues))
    if check:
        faults = [fault for item in queues.items() for fault in _faults(*item, max_age)]
        faults += [_describe(s) for s in _sources(queues) if s.state in ("down", "stopped")]
        for fault in faults:
            click.echo(f"Unhealthy: {printable(fault, 1_000)}", err=True)
        sys.exit(1 if faults else 0)


def _read(app: App) -> dict[str, QueueStatus]:
    queues = app.status()
    if app.runtime.hook is None:
        return queues
    return {name: without_error_text(queue) for name, queue in queues.items()}


def _faults(name: str, queue: QueueStatus, max_age: float | None) -> Iterator[str]:
    """A pause is no fault: someone asked for it. Nor are suspects, for the rest flows."""
    if queue.state == "stranded":
        if queue.pending:
            yield f"{name} has {counted(queue.pending, 'message')} and no handler."
        return
    if down := [scope for scope in queue.scopes if scope.state == "down"]:
        yield f"{down[0].name} is down{_since(down[0])}: {down[0].last_error}"
    if queue.unattended:
        yield _no_worker(name, queue)
    if max_age is not None and (queue.oldest_age or 0) > max_age:
        yield f"{name} has a message that has waited {span(queue.oldest_age or 0)}."


def _no_worker(name: str, queue: QueueStatus) -> str:
    if queue.workers:
        return f"{name} has no worker that takes new messages."
    if queue.oldest_age is None:
        return f"{name} has no live worker, though other queues have."
    return f"{name} has messages and no live worker."


def _since(scope: ScopeStatus) -> str:
    return f" since {stamp(scope.since)}" if scope.since else ""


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
            view = to_json(_read(app)) if as_json else _view(app, _read(app))
        except StoreError as error:  # an outage is just when someone is watching
            view = cell(str(error), "red")
        cost = time.monotonic() - started
        yield view
        time.sleep(max(WATCH_INTERVAL, min(4 * cost, 10)))


def _view(app: App, queues: Mapping[str, QueueStatus]) -> Group:
    now = to_datetime(app.runtime.store.now())
    notes = [note for name, queue in queues.items() for note in _notes(name, queue, now)]
    notes += [cell(_describe(s), _STYLES.get(s.state, "")) for s in _sources(queues)]
    workers = {worker.id: worker for queue in queues.values() for worker in queue.workers}
    seen = [
        cell(
            f"Worker {worker.pid} on {worker.host}: up "
            f"{span((now - worker.started_at).total_seconds())}, last seen "
            f"{span((now - worker.seen_at).total_seconds())} ago{_PHASES[worker.phase]}"
        )
        for worker in workers.values()
    ]
    return Group(
        cell(f"{app.runtime.database.name} at {stamp(now)}", "dim"),
        "",
        _counts(queues),
        *([Text(), *notes] if notes else []),
        "",
        *(seen or [Text("No live workers.")]),
    )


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


def _notes(name: str, queue: QueueStatus, now: datetime) -> Iterator[Text]:
    if queue.state == "stranded":
        yield cell(
            f"{name} is stranded: {queue.reason}. If it was renamed, use `thresher move`.", "red"
        )
        return
    for scope in queue.scopes[:SCOPES_SHOWN]:
        when = due(scope.next_try, now) if scope.next_try else "once it is resumed"
        note = f"{scope.name} is {scope.state}{_since(scope)}, next try {when}: {scope.last_error}"
        if scope.is_pause_by_hand:
            note = f"{scope.name} is paused until `thresher resume`."
        yield cell(note, _STYLES[scope.state])
    if (more := queue.scope_count - SCOPES_SHOWN) > 0:
        yield cell(f"{name} has {counted(more, 'more scope')} in trouble. See --json.")
    for wait in queue.waits:
        yield cell(f"{name}: {waits.describe(wait, now)}")
    if queue.deferred_since:
        deferred = counted(queue.deferred, "deferred message")
        yield cell(f"{name} has {deferred}, the first since {stamp(queue.deferred_since)}.")
    if queue.unattended:
        yield cell(f"{_no_worker(name, queue)} Use `thresher run`.", "yellow")
    if queue.dead_at:
        first = "It" if queue.suspects == 1 else "The first"
        yield cell(
            f"{name} has {counted(queue.suspects, 'suspect')}. {first} will be dead "
            f"{due(queue.dead_at, now)} if it keeps failing. "
            f"See `thresher messages list --suspect`. {TO_DECIDE_AT_ONCE}"
        )
    if queue.last_error and not queue.scopes and (queue.retrying or queue.dead):
        yield cell(f"{name} last failed with {queue.last_error}")
