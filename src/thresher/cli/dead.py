"""`thresher dead`."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import click
import msgspec

from thresher.app import App
from thresher.cli.arguments import InputFile
from thresher.cli.correcting import corrected
from thresher.cli.output import cell, console, report, table, to_json
from thresher.cli.selection import (
    body_fields,
    commands,
    confirm,
    dry_run_option,
    error_type_option,
    limit_option,
    print_in_full,
    print_some,
    select,
    show_each,
    with_progress,
    yes_option,
)
from thresher.core.codec import decode_headers
from thresher.core.display import body_text, counted, lines, span, stamp
from thresher.core.times import to_datetime
from thresher.dead_letters import checked, handler_of
from thresher.stores.admin import browse
from thresher.stores.admin import dead as letters
from thresher.stores.admin import replay as replaying
from thresher.stores.admin.browse import Group
from thresher.stores.admin.dead import Filters, Stored

_HIDDEN = "The body and headers are hidden, because on_dead_letter failed to redact them."


@click.group()
def dead() -> None:
    """List, show, replay and discard dead letters."""


_command = commands(dead, "Failed", error_type_option)


def _select(**selection: Any) -> tuple[App, Filters]:
    app, given = select(**selection)
    return app, checked(given)


@_command("list")
@limit_option("newest")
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
    _print_groups(app, groups)
    rows = table("Id", "Handler", "Tenant", "Error")
    for letter in newest:
        error = f"{letter.error_type}: {letter.error}"
        rows.add_row(*map(cell, (letter.id, letter.handler, letter.tenant)), cell(error, "", 120))
    print_some(rows, "newest", total)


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
    if not show_each(found, as_json, _fields, _print_letter):
        raise _no_match(app, filters)


def _no_match(app: App, filters: Filters) -> click.ClickException:
    if "ids" in filters and app.messages.count(ids=filters["ids"]):
        return click.ClickException(
            "No dead letter matches. That id is still pending: see `thresher messages show`."
        )
    return click.ClickException("No dead letter matches. `thresher dead list` shows them all.")


def _letters(app: App, filters: Filters, limit: int) -> Iterator[Stored]:
    database = app.runtime.database
    for summary in browse.newest(database, filters, browse.groups(database, filters), limit):
        if letter := browse.letter(database, summary.number):
            yield letter


def _fields(letter: Stored) -> dict[str, object]:
    row = letter.row
    stored = msgspec.structs.asdict(row)
    contents = {"headers": decode_headers(row.headers), **body_fields(row.body)}
    same = ("id", "tenant", "error_type", "error", "traceback", "reason", "attempts")
    return {
        "handler": row.queue,
        **{name: stored[name] for name in same},
        "sent_at": to_datetime(row.sent_at),
        "failed_at": to_datetime(row.failed_at),
        "redacted": bool(row.redacted),
        "superseded": letter.superseded,
        "hidden": bool(row.hidden),
        **(dict.fromkeys(contents) if row.hidden else contents),
    }


def _print_letter(letter: Stored) -> None:
    row = letter.row
    headers = {} if row.hidden else decode_headers(row.headers)
    facts = [
        ("Id", row.id),
        ("Handler", row.queue),
        ("Class", letter.class_name),
        ("Tenant", row.tenant),
        ("Sent", stamp(to_datetime(row.sent_at))),
        ("Failed", f"{stamp(to_datetime(row.failed_at))}, after {counted(row.attempts, 'call')}"),
        ("Dead because", row.reason),
        ("Error", f"{row.error_type}: {row.error}"),
        ("Replay", letter.obstacle and f"needs --force, because {letter.obstacle}"),
        *(("Header", f"{name}: {value}") for name, value in headers.items()),
    ]
    body = _HIDDEN if row.hidden else body_text(row.body)
    print_in_full(facts, body=body, traceback=lines(row.traceback))


@_command("replay")
@click.option("--force", is_flag=True, help="Also those that were redacted or have been overtaken.")
@click.option("--body", type=InputFile("rb"), help="Replay one letter with the JSON in this file.")
@click.option("--edit", is_flag=True, help="Replay one letter, after editing its body in $EDITOR.")
@dry_run_option
def replay(
    as_json: bool, force: bool, body: BinaryIO | None, edit: bool, dry_run: bool, **selection: Any
) -> None:
    """Queue dead letters again, under their own ids."""
    if body and edit:
        raise click.UsageError("Give --body or --edit, not both.")
    app, given = select(**selection)
    if body or edit:
        letter = letters.only(app.runtime.database, checked(given))
        if letter.obstacle and not force:  # before any editing is wasted
            raise click.ClickException(f"This letter needs --force, because {letter.obstacle}.")
        message = corrected(letter, handler_of(app.runtime, letter.row), body)
        total = 1
        replayed = app.dead_letters.replay(message=message, force=force, dry_run=dry_run, **given)
    else:
        groups, filters = _pin(app, checked(given))
        total, runtime = sum(group.letters for group in groups), app.runtime
        steps = replaying.replay(
            runtime.database, filters, app.handlers, runtime.redraft, force, dry_run
        )
        replayed = with_progress("Checking" if dry_run else "Replaying", total, steps)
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
@yes_option
@dry_run_option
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
    if total and not yes:
        confirm(f"Discard {counted(total, 'dead letter')} for good?", "Nothing was discarded.")
    discarded = with_progress("Discarding", total, letters.discard(app.runtime.database, filters))
    sentence = f"Discarded {counted(discarded, 'dead letter')}."
    return report(as_json, sentence, discarded=discarded, dry_run=False)


def _pin(app: App, filters: Filters) -> tuple[list[Group], Filters]:
    """What matches now, and filters that leave alone whatever dies later."""
    groups = browse.groups(app.runtime.database, filters)
    if "ids" in filters and not groups:
        raise _no_match(app, filters)
    return groups, {**filters, "through": max((group.number for group in groups), default=0)}
