"""`thresher dead`."""

import base64
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click
import msgspec
from rich.padding import Padding
from rich.text import Text

from thresher.app import App
from thresher.cli.arguments import AppCommand, json_option, moment, no_such, open_app, text
from thresher.cli.loading import app_argument
from thresher.cli.output import cell, console, progress_bar, report, table, to_json
from thresher.core.codec import decode_headers
from thresher.core.display import body_text, counted, lines, span, stamp
from thresher.core.times import to_datetime
from thresher.dead_letters import _checked
from thresher.stores.admin import browse
from thresher.stores.admin import dead as letters
from thresher.stores.admin.browse import Group
from thresher.stores.admin.dead import Filters, Stored

_TIME = "A UTC time such as 2026-03-01T09:30, or an age such as 2h."


def _once(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    """click would keep the last, and a discard would then take more than was asked."""
    if len(values) > 1:
        raise click.BadParameter("give it once.")
    return values[0] if values else None


_filter = partial(click.option, multiple=True, callback=_once)
_SHARED = [
    app_argument,
    click.argument("named", metavar="[ID]...", nargs=-1, type=text),
    _filter("--handler", type=text, help="Only this handler's."),
    _filter("--tenant", type=text, help="Only this tenant's."),
    _filter("--error-type", type=text, help="Only this class of error, as in KeyError."),
    click.option("--id", "ids", type=text, multiple=True, help="Only this message. May repeat."),
    _filter("--since", type=moment, metavar="TIME", help=f"Failed then or later. {_TIME}"),
    _filter("--until", type=moment, metavar="TIME", help="Failed before then."),
    json_option,
]
_dry_run = click.option("--dry-run", is_flag=True, help="Count, and change nothing.")


@click.group()
def dead() -> None:
    """List, show, replay and discard dead letters."""


def _command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    def decorate(function: Callable[..., None]) -> click.Command:
        for parameter in reversed(_SHARED):
            function = parameter(function)
        return dead.command(name, cls=AppCommand)(function)

    return decorate


def _select(
    spec: str, named: tuple[str, ...], ids: tuple[str, ...], **given: Any
) -> tuple[App, Filters]:
    app = open_app(spec)
    handler = given["handler"]
    if handler is not None and handler not in app.handlers and handler not in app.status():
        raise no_such("queue", handler, app.status())
    given["ids"] = [*named, *ids] or None
    return app, _checked(given)  # type: ignore[arg-type]


@_command("list")
@click.option(
    "--limit",
    type=click.IntRange(0, 10_000),
    default=10,
    help="How many of the newest to list (10).",
)
def list_letters(as_json: bool, limit: int, **selection: Any) -> None:
    """Count the dead letters by error, and list the newest."""
    app, filters = _select(**selection)
    database = app.runtime.database
    groups = browse.groups(database, filters)
    newest = list(browse.newest(database, filters, groups, limit))
    total = sum(group.letters for group in groups)
    if as_json:
        listed = [{k: v for k, v in letter._asdict().items() if k != "number"} for letter in newest]
        click.echo(to_json({"count": total, "groups": [*map(_plain, groups)], "letters": listed}))
        return
    if not groups:
        click.echo("No dead letters match." if filters else "No dead letters.")
        return
    screen = console()
    _print_groups(app, groups)
    if newest:
        rows = table("Id", "Handler", "Tenant", "Error")
        rows.columns[0].no_wrap = True  # it is there to be copied
        for letter in newest:
            error = f"{letter.error_type}: {letter.error}"
            rows.add_row(
                *map(cell, (letter.id, letter.handler, letter.tenant)), cell(error, "", 120)
            )
        screen.print(f"\nThe newest {len(newest):,} of {total:,}:\n")
        screen.print(rows)


def _plain(group: Group) -> dict[str, object]:
    return {
        "handler": group.handler,
        "error_type": group.error_type,
        "count": group.letters,
        "last_id": group.id,
        "last_error": group.error,
        "last_failed_at": group.failed_at,
    }


def _print_groups(app: App, groups: list[Group]) -> None:
    now = to_datetime(app.runtime.store.now())
    rows = table("Count", "Handler", "Error", "Last", "Last text", numbers=["Count"])
    for column in rows.columns[:4]:
        column.no_wrap = True
    for group in groups:
        rows.add_row(
            cell(group.letters),
            cell(group.handler),
            cell(group.error_type, "red"),
            cell(f"{span((now - group.failed_at).total_seconds())} ago"),
            cell(group.error, limit=120),
        )
    console().print(rows)


@_command("show")
@click.option(
    "--limit", type=click.IntRange(1, browse.END), help="How many: the newest 1, or all with an ID."
)
def show(as_json: bool, limit: int | None, **selection: Any) -> None:
    """Show dead letters in full, newest first."""
    app, filters = _select(**selection)
    found = _letters(app, filters, limit or (browse.END if "ids" in filters else 1))
    shown = 0
    for shown, letter in enumerate(found, start=1):
        if as_json:  # one at a time, so that an export of any size fits in memory
            click.echo(f"{'[' if shown == 1 else ','}{to_json(_fields(letter))}")
        else:
            _print_letter(letter)
    if as_json:
        click.echo("]" if shown else "[]")
    if not shown:
        raise click.ClickException("No dead letter matches. `thresher dead list` shows them all.")


def _letters(app: App, filters: Filters, limit: int) -> Iterator[Stored]:
    database = app.runtime.database
    for summary in browse.newest(database, filters, browse.groups(database, filters), limit):
        if letter := browse.letter(database, summary.number):
            yield letter


def _fields(letter: Stored) -> dict[str, object]:
    row = letter.row
    try:
        body, encoding = row.body.decode(), "utf-8"
    except UnicodeError:
        body, encoding = base64.b64encode(row.body).decode(), "base64"
    stored = msgspec.structs.asdict(row)
    same = ("id", "tenant", "error_type", "error", "traceback", "reason", "attempts")
    return {
        "handler": row.queue,
        **{name: stored[name] for name in same},
        "headers": decode_headers(row.headers),
        "sent_at": to_datetime(row.sent_at),
        "failed_at": to_datetime(row.failed_at),
        "redacted": bool(row.redacted),
        "superseded": letter.superseded,
        "body": body,
        "body_encoding": encoding,
    }


def _print_letter(letter: Stored) -> None:
    row, screen = letter.row, console()
    facts = table("", "")
    facts.show_header = False
    for name, value in [
        ("Id", row.id),
        ("Handler", row.queue),
        ("Class", letter.class_name),
        ("Tenant", row.tenant),
        ("Sent", stamp(to_datetime(row.sent_at))),
        ("Failed", f"{stamp(to_datetime(row.failed_at))}, after {counted(row.attempts, 'call')}"),
        ("Dead because", row.reason),
        ("Error", f"{row.error_type}: {row.error}"),
        ("Replay", letter.obstacle and f"needs --force, because {letter.obstacle}"),
        *(("Header", f"{name}: {value}") for name, value in decode_headers(row.headers).items()),
    ]:
        if value:
            facts.add_row(Text(name, "bold"), cell(value, limit=5_000))
    screen.print(Padding(facts, (0, 0, 1, 0), expand=False))
    for name, block in (("Body", body_text(row.body)), ("Traceback", lines(row.traceback))):
        if block:
            screen.print(name, style="bold")
            click.echo(f"{block}\n")


@_command("replay")
@click.option("--force", is_flag=True, help="Also those that were redacted or have been overtaken.")
@_dry_run
def replay(as_json: bool, force: bool, dry_run: bool, **selection: Any) -> None:
    """Queue dead letters again, under their own ids."""
    app, filters = _select(**selection)
    groups, filters = _pin(app, filters)
    total, replayed = sum(group.letters for group in groups), 0
    redraft = app.runtime.redraft
    with progress_bar("Checking" if dry_run else "Replaying", total) as update:
        database = app.runtime.database
        for count in letters.replay(database, filters, app.handlers, redraft, force, dry_run):
            replayed += count
            update(completed=replayed)
    sentence = f"{'Would replay' if dry_run else 'Replayed'} {counted(replayed, 'dead letter')}."
    if skipped := total - replayed:
        why = "A source or a key function still refuses them."
        if not force:
            why = (
                "They were redacted, their key has a newer value, or a source or a key function "
                "still refuses them. --force replays the first two kinds."
            )
        sentence += f" Skipped {skipped:,}. {why}"
    report(as_json, sentence, replayed=replayed, skipped=skipped, dry_run=dry_run)


@_command("discard")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@_dry_run
def discard(as_json: bool, yes: bool, dry_run: bool, **selection: Any) -> None:
    """Delete dead letters for good. It asks first."""
    app, filters = _select(**selection)
    groups, filters = _pin(app, filters)
    total = sum(group.letters for group in groups)
    if groups and not as_json and (dry_run or not yes):
        _print_groups(app, groups)
    if dry_run:
        sentence = f"Would discard {counted(total, 'dead letter')}."
        return report(as_json, sentence, discarded=total, dry_run=True)
    if total and not yes and not _confirm(f"Discard {counted(total, 'dead letter')} for good?"):
        raise click.ClickException("Nothing was discarded. Answer y, or pass --yes.")
    discarded = 0
    with progress_bar("Discarding", total) as update:
        for count in letters.discard(app.runtime.database, filters):
            discarded += count
            update(completed=discarded)
    sentence = f"Discarded {counted(discarded, 'dead letter')}."
    return report(as_json, sentence, discarded=discarded, dry_run=False)


def _pin(app: App, filters: Filters) -> tuple[list[Group], Filters]:
    """What matches now, and filters that leave alone whatever dies later."""
    groups = browse.groups(app.runtime.database, filters)
    if "ids" in filters and not groups:
        raise click.ClickException("No dead letter matches. `thresher dead list` shows them all.")
    return groups, {**filters, "through": max((group.number for group in groups), default=0)}


def _confirm(question: str) -> bool:
    try:
        return sys.stdin is not None and click.confirm(question, err=True)
    except (click.Abort, OSError):  # also when there is no input to read
        click.echo(err=True)
        return False
