"""`thresher run`."""

import logging
import math
import sys
from collections import deque
from contextlib import nullcontext
from functools import partial

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from thresher.cli import child, probes
from thresher.cli.arguments import address, size
from thresher.cli.loading import app_argument
from thresher.cli.logs import log_to
from thresher.cli.reload import run_reloading
from thresher.core.policy.state import Mode, Role
from thresher.worker.process import Ready
from thresher.worker.supervisor import Display, Supervisor
from thresher.worker.totals import Drained

log = logging.getLogger("thresher")


@click.command()
@app_argument
@click.option("--processes", type=click.IntRange(1, 1000), default=1, help="Worker processes.")
@click.option("--only", metavar="A,B", multiple=True, help="Run only these handlers.")
@click.option("--except", "exclude", metavar="A,B", multiple=True, help="Run all but these.")
@click.option(
    "--max-calls",
    type=click.IntRange(1),
    metavar="N",
    help="Replace a worker after this many calls.",
)
@click.option(
    "--max-memory",
    type=size,
    metavar="SIZE",
    help="Replace a worker that has used more, as in 512M.",
)
@click.option(
    "--health-port",
    type=address,
    metavar="[HOST:]PORT",
    help="Answer /live and /ready, on loopback unless a host is given.",
)
@click.option("--drain", is_flag=True, help="Stop when nothing more can be finished.")
@click.option("--give-up", is_flag=True, help="With --drain: dead-letter what fails alone.")
@click.option("--reload", is_flag=True, help="Restart when the source changes. For development.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def run(
    spec: str,
    processes: int,
    only: tuple[str, ...],
    exclude: tuple[str, ...],
    max_calls: int | None,
    max_memory: int | None,
    health_port: tuple[str, int] | None,
    drain: bool,
    give_up: bool,
    reload: bool,
    log_level: str,
) -> None:
    """Run the app's handlers, and replace a worker that crashes or hangs."""
    if give_up and not drain:
        raise click.UsageError("--give-up needs --drain.")
    if reload and drain:
        raise click.UsageError("--reload does not go with --drain.")
    console = Console(stderr=True)
    show_bar = drain and console.is_terminal
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True)
    with progress if show_bar else nullcontext():
        log_to(logging.StreamHandler(), log_level)  # in here, it writes above the bar
        options = child.Options(
            spec, Mode(drain, give_up, role=Role.ALL if drain else Role.COMMON), only or None,
            exclude, max_calls or math.inf, max_memory or math.inf, log_level, show_bar,
        )  # fmt: skip
        display, supervisors = _Terminal(progress, processes), deque[Supervisor](maxlen=1)

        def supervise() -> Supervisor:
            supervisors.append(Supervisor(partial(child.main, options), processes, drain, display))
            return supervisors[0]

        if health_port:
            checks = {
                "/live": lambda: all(one.is_live() for one in list(supervisors)),
                "/ready": lambda: any(one.is_ready() for one in list(supervisors)),
            }
            click.get_current_context().with_resource(probes.serving(*health_port, checks))
        if reload:
            run_reloading(spec, supervise)
            return
        supervisor = supervise()
        totals = supervisor.run()
    if drain:
        click.echo(
            f"{totals.handled:,} handled, {totals.dead:,} dead, {totals.discarded:,} discarded, "
            f"{totals.left:,} left"
        )
        if supervisor.signalled:
            sys.exit(128 + supervisor.signalled)
        if totals.unread_sources:
            raise click.ClickException("A broker was away, so its source was not read to its end.")


class _Terminal(Display):
    def __init__(self, progress: Progress, processes: int) -> None:
        self._progress = progress
        self._processes = processes
        self._task = progress.add_task("Draining", total=None)
        self._total = 0

    def started(self, ready: Ready) -> None:
        handlers = ", ".join(ready.handlers) or "no handlers"
        workers = f"{self._processes} processes" if self._processes > 1 else "1 process"
        log.info("Serving %s from %s with %s.", handlers, ready.store, workers)
        self._total = ready.pending

    def progressed(self, totals: Drained) -> None:
        done = totals.handled + totals.dead + totals.discarded
        self._progress.update(self._task, completed=done, total=max(self._total, done))

    def line(self, text: str) -> None:
        self._progress.console.out(text, highlight=False)
