"""`thresher bundles`."""

import time
from dataclasses import asdict
from itertools import islice

import click
from rich.progress_bar import ProgressBar

from thresher.app import App
from thresher.bundles import Watch, unknown
from thresher.cli.arguments import AppCommand, duration, json_option, open_app, text
from thresher.cli.loading import app_argument
from thresher.cli.output import cell, console, progress_bar, report, table, to_json
from thresher.core.bundles import Progress
from thresher.core.display import stamp
from thresher.stores.queue.bundles import Stored, newest, progress

_COUNTS = ("Total", "Pending", "Handled", "Dead", "Discarded")


@click.group()
def bundles() -> None:
    """See how far a bundle has got, or wait for its end."""


@bundles.command("list")
@app_argument
@click.option("--unfinished", is_flag=True, help="Only those with messages pending.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=20, help="How many (20).")
@json_option
def list_bundles(spec: str, unfinished: bool, limit: int, as_json: bool) -> None:
    """List the newest bundles."""
    found = list(islice(newest(open_app(spec).runtime.database, unfinished), limit))
    if as_json:
        click.echo(to_json(list(map(_fields, found))))
    elif found:
        _print(found)
    else:
        click.echo("No bundles match." if unfinished else "No bundles.")


@bundles.command(cls=AppCommand)
@app_argument
@click.argument("id", type=text)
@json_option
def show(spec: str, id: str, as_json: bool) -> None:
    """Show a bundle's progress."""
    if not (found := progress(open_app(spec).runtime.database, id)):
        raise unknown(id)
    if as_json:
        click.echo(to_json(_fields(found)))
    else:
        _print([found])


@bundles.command(cls=AppCommand)
@app_argument
@click.argument("id", type=text)
@click.option("--timeout", type=duration, metavar="DURATION", help="Exit with 1 after this long.")
@json_option
def wait(spec: str, id: str, timeout: float | None, as_json: bool) -> None:
    """Wait until nothing of a bundle is pending."""
    ended = watch(open_app(spec), id, timeout)
    report(as_json, describe(id, ended), **asdict(ended))


def watch(app: App, id: str, timeout: float | None) -> Progress:
    """As `app.bundles.wait`, with a progress bar."""
    watching = Watch(app.bundles, id, timeout)
    with progress_bar("Waiting", None) as update:
        while not (ended := watching.finished()):
            if now := watching.progress:
                update(completed=now.total - now.pending, total=now.total)
            try:
                time.sleep(watching.pause())
            except TimeoutError as error:
                raise click.ClickException(str(error)) from None
    return ended


def describe(id: str, ended: Progress) -> str:
    return (
        f"The bundle {id} has ended: {ended.handled:,} handled, {ended.dead:,} dead, "
        f"{ended.discarded:,} discarded."
    )


def _fields(bundle: Stored) -> dict[str, object]:
    return {"id": bundle.id, "created_at": bundle.created_at, **asdict(bundle.progress)}


def _print(found: list[Stored]) -> None:
    rows = table("Id", "Progress", "", *_COUNTS, "Finished", numbers=("", *_COUNTS))
    for id, _, its in found:
        share = 1 - its.pending / its.total if its.total else 1
        rows.add_row(
            cell(id),
            ProgressBar(1, share, width=12),
            cell(f"{int(100 * share)}%"),
            *map(cell, (its.total, its.pending, its.handled)),
            cell(its.dead, "red"),
            cell(its.discarded),
            cell(stamp(its.finished_at) if its.finished_at else None),
        )
    console().print(rows)
