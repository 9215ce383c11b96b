"""`thresher messages`."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import click

from thresher.app import App
from thresher.cli import history
from thresher.cli.output import cell, console, report, table, to_json
from thresher.cli.selection import (
    body_fields,
    commands,
    confirm,
    dry_run_option,
    error_type_option,
    filter_option,
    limit_option,
    print_in_full,
    print_some,
    select,
    show_each,
    with_progress,
    yes_option,
)
from thresher.core.display import STILL_HOLDS, body_text, counted, due, lines, stamp
from thresher.core.keys import encode_key, show_key
from thresher.core.times import to_datetime
from thresher.messages import STATES, PendingMessage, checked, dead_letter_steps, discard_steps
from thresher.stores.admin import pending, steering
from thresher.stores.admin.pending import Group, Selection

_HIDDEN = "The body, headers and error text are hidden, because this app has on_dead_letter."
_IN_FULL_ONLY = ("message", "body", "headers", "traceback")


@click.group()
def messages() -> None:
    """List, show, discard, dead-letter and retry pending messages."""


_command = commands(
    messages,
    "Sent",
    filter_option("--state", type=click.Choice(STATES), help="Only those in this state."),
    click.option("--suspect", is_flag=True, help="Only those that fail alone."),
    error_type_option,
)


def _select(suspect: bool, **selection: Any) -> tuple[App, Any]:
    return select(**selection, suspect=suspect or None)


@_command("list")
@limit_option("oldest")
def list_messages(as_json: bool, limit: int, **selection: Any) -> None:
    """Count the pending messages by state and error, and list the oldest."""
    app, filters = _select(**selection)
    groups = pending.groups(app.runtime.database, checked(filters))
    oldest = list(map(_summary, islice(app.messages.find(**filters), limit)))
    total = sum(group.messages for group in groups)
    if as_json:
        plain = [
            {"handler": handler, "state": state, "error_type": error_type, "count": count}
            for handler, state, error_type, count in groups
        ]
        click.echo(to_json({"count": total, "groups": plain, "messages": oldest}))
        return
    if not groups:
        click.echo("No pending messages match." if checked(filters) else "No pending messages.")
        return
    _print_groups(groups)
    rows, now = table("Id", "Handler", "Tenant", "State", "Next try", "Error"), _now(app)
    for one in oldest:
        rows.add_row(
            *map(cell, (one["id"], one["handler"], one["tenant"])),
            cell("suspect" if one["suspect"] else one["state"]),
            cell(one["next_try"] and due(one["next_try"], now)),
            cell(_error(one["error_type"], one["error"]), limit=120),
        )
    print_some(rows, "oldest", total)


def _print_groups(groups: list[Group]) -> None:
    rows = table("Count", "Handler", "State", "Error", numbers=["Count"])
    for handler, state, error_type, count in groups:
        rows.add_row(cell(count), cell(handler), cell(state), cell(error_type, "red"))
    console().print(rows)


def _summary(message: PendingMessage) -> dict[str, Any]:
    names = (field.name for field in fields(message) if field.name not in _IN_FULL_ONLY)
    return {name: getattr(message, name) for name in names}


def _error(error_type: str | None, error: str | None) -> str | None:
    return f"{error_type}: {error}" if error else error_type


def _now(app: App) -> datetime:
    return to_datetime(app.runtime.store.now())


@_command("show")
@click.option(
    "--limit", type=click.IntRange(1, 2**31), help="How many: the oldest 1, or all with an ID."
)
def show(as_json: bool, limit: int | None, **selection: Any) -> None:
    """Show pending messages in full, oldest first, or how those with an ID ended."""
    app, filters = _select(**selection)
    found = islice(app.messages.find(**filters), limit or (None if filters["ids"] else 1))
    hidden = app.runtime.hook is not None
    shown = show_each(found, as_json, partial(_fields, hidden), partial(_print, hidden, _now(app)))
    ended = [] if as_json else history.sentences(app, filters["ids"])
    if not shown and (not ended or app.messages.count(ids=filters["ids"])):
        raise _no_match(app, filters["ids"])
    for sentence in ended:
        console().print(cell(sentence, limit=2_000))


def _fields(hidden: bool, message: PendingMessage) -> dict[str, object]:
    contents = {"headers": message.headers, **body_fields(message.body)}
    return {
        **_summary(message),
        "traceback": message.traceback,
        "hidden": hidden,
        **(dict.fromkeys(contents) if hidden else contents),
    }


def _print(hidden: bool, now: datetime, message: PendingMessage) -> None:
    def when(moment: datetime | None) -> str | None:
        return f"{due(moment, now)}, at {stamp(moment)}" if moment else None

    headers = {} if hidden else message.headers
    facts = [
        ("Id", message.id),
        ("Handler", message.handler),
        ("Tenant", message.tenant),
        ("Key", show_key(encode_key(message.key))),
        ("State", f"{message.state}, a suspect" if message.suspect else message.state),
        ("Sent", stamp(message.sent_at)),
        ("Attempts", f"{message.attempts:,}"),
        ("Failing since", stamp(message.failing_since) if message.failing_since else None),
        ("Next try", when(message.next_try)),
        ("Dead", f"{when(message.dead_at)}, if it keeps failing" if message.dead_at else None),
        ("Error", _error(message.error_type, message.error)),
        *(("Header", f"{name}: {value}") for name, value in headers.items()),
    ]
    body = _HIDDEN if hidden else body_text(message.body)
    print_in_full(facts, body=body, traceback=lines(message.traceback or ""))


def _no_match(app: App, ids: list[str] | None) -> click.ClickException:
    hint = "`thresher messages list` shows them all."
    if ids and app.messages.count(ids=ids):
        hint = "That id is pending, but the other filters leave it out."
    elif ids:
        hints = history.sentences(app, ids)
        hints += ["That id is a dead letter: see `thresher dead show`."] * bool(
            app.dead_letters.count(ids=ids)
        )
        hint = " ".join(hints) or "That id was never published, or ended before the history begins."
    return click.ClickException(f"No pending message matches. {hint}")


class _Action(NamedTuple):
    verb: str
    doing: str
    done: str
    steps: Callable[[App, Selection], Iterator[int]]


_DISCARD = _Action(
    "discard", "Discarding", "discarded", lambda app, s: discard_steps(app.runtime, s)
)
_DEAD_LETTER = _Action(
    "dead-letter", "Giving up", "dead-lettered", lambda app, s: dead_letter_steps(app.runtime, s)
)
_RETRY = _Action(
    "retry", "Retrying", "retried", lambda app, s: steering.retry(app.runtime.database, s)
)


@_command("discard")
@yes_option
@dry_run_option
def discard(**options: Any) -> None:
    """Delete pending messages for good. It asks first."""
    _act(_DISCARD, **options)


@_command("dead-letter")
@yes_option
@dry_run_option
def dead_letter(**options: Any) -> None:
    """Give up on pending messages, and keep them as dead letters. It asks first."""
    _act(_DEAD_LETTER, **options)


@_command("retry")
@dry_run_option
def retry(**options: Any) -> None:
    """End pending messages' delays and backoffs."""
    _act(_RETRY, yes=True, **options)


def _act(action: _Action, as_json: bool, yes: bool, dry_run: bool, **selection: Any) -> None:
    app, given = _select(**selection)
    database, filters = app.runtime.database, checked(given)
    if not filters:
        raise click.UsageError(
            f"Without a filter this would {action.verb} every pending message. Give an ID, "
            "--handler, --tenant, --state, --suspect or --error-type."
        )
    # Listed once, so that what begins to match while the question is open is left alone.
    chosen = pending.select(database, filters)
    chosen = chosen._replace(pages=list(chosen.pages))
    total = sum(len(seqs) for _, seqs in chosen.pages)
    if given["ids"] and not total:
        raise _no_match(app, given["ids"])
    if total and not as_json and (dry_run or not yes):
        _print_groups(pending.groups(database, chosen.filters))
    if total and not (yes or dry_run):
        for_good = " for good" if action is _DISCARD else ""
        question = f"{action.verb.capitalize()} {counted(total, 'message')}{for_good}?"
        confirm(question, f"Nothing was {action.done}.")
    steps = steering.rehearse(database, chosen) if dry_run else action.steps(app, chosen)
    done = with_progress("Checking" if dry_run else action.doing, total, steps)
    verb = f"Would {action.verb}" if dry_run else action.done.capitalize()
    sentence = f"{verb} {counted(done, 'message')}."
    if skipped := total - done:
        sentence += f" Skipped {skipped:,} that a worker holds, or that no longer match."
    if action is _RETRY and done:
        sentence += f" {STILL_HOLDS}"
    counts = {action.done.replace("-", "_"): done}
    report(as_json, sentence, **counts, skipped=skipped, dry_run=dry_run)
