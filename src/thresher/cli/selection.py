"""What the commands on messages share: filters, questions, and a message in full."""

import base64
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import click
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from thresher.app import App
from thresher.cli.arguments import AppCommand, json_option, moment, no_such, open_app, text
from thresher.cli.loading import app_argument
from thresher.cli.output import cell, console, progress_bar, table, to_json
from thresher.core.keys import TypedKey

T = TypeVar("T")
Function = Callable[..., None]

_TIME = "A UTC time such as 2026-03-01T09:30, or an age such as 2h."

dry_run_option = click.option("--dry-run", is_flag=True, help="Count, and change nothing.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def _once(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    """click would keep the last, and a discard would then take more than was asked."""
    if len(values) > 1:
        raise click.BadParameter("give it once.")
    return values[0] if values else None


def _key(value: str) -> TypedKey:
    return TypedKey(text(value))


filter_option = partial(click.option, multiple=True, callback=_once)
error_type_option = filter_option(
    "--error-type", type=text, help="Only this class of error, as in KeyError."
)


def limit_option(which: str, most: int = 10_000) -> Callable[[Function], Function]:
    help = f"How many of the {which} to list (10)."
    return click.option("--limit", type=click.IntRange(0, most), default=10, help=help)


def commands(
    group: click.Group, timed: str, *more: Callable[[Function], Function]
) -> Callable[[str], Callable[[Function], click.Command]]:
    """A decorator for the group's commands. `timed` is what --since and --until are about."""
    shared = [
        app_argument,
        click.argument("named", metavar="[ID]...", nargs=-1, type=text),
        filter_option("--handler", type=text, help="Only this handler's."),
        filter_option("--tenant", type=text, help="Only this tenant's."),
        filter_option("--key", type=_key, metavar="KEY", help="Only those with this key."),
        filter_option("--bundle", type=text, metavar="ID", help="Only this bundle's."),
        *more,
        click.option(
            "--id", "ids", type=text, multiple=True, help="Only this message. May repeat."
        ),
        filter_option(
            "--since", type=moment, metavar="TIME", help=f"{timed} then or later. {_TIME}"
        ),
        filter_option("--until", type=moment, metavar="TIME", help=f"{timed} before then."),
        json_option,
    ]

    def decorate(name: str, function: Function) -> click.Command:
        for parameter in reversed(shared):
            function = parameter(function)
        return group.command(name, cls=AppCommand)(function)

    return lambda name: partial(decorate, name)


def select(
    spec: str, named: tuple[str, ...], ids: tuple[str, ...], **given: Any
) -> tuple[App, Any]:
    """The app, and the filters as its Python calls take them."""
    app = open_app(spec)
    handler = given["handler"]
    if handler is not None and handler not in app.handlers and handler not in app.status():
        raise no_such("queue", handler, app.status())
    return app, {**given, "ids": [*named, *ids] or None}


def confirm(question: str, refusal: str) -> None:
    try:
        if sys.stdin is not None and click.confirm(question, err=True):
            return
    except (click.Abort, OSError):  # also when there is no input to read
        click.echo(err=True)
    raise click.ClickException(f"{refusal} Answer y, or pass --yes.")


def with_progress(description: str, total: int, steps: Iterator[int]) -> int:
    """Run an action's steps, and add up their counts."""
    done = 0
    with progress_bar(description, total) as update:
        for count in steps:
            done += count
            update(completed=done)
    return done


def print_some(rows: Table, which: str, total: int) -> None:
    """A table of a few messages, whose first column has their ids."""
    if rows.row_count:
        rows.columns[0].no_wrap = True  # it is there to be copied
        console().print(f"\nThe {which} {rows.row_count:,} of {total:,}:\n")
        console().print(rows)


def show_each(
    found: Iterable[T], as_json: bool, fields: Callable[[T], object], show: Callable[[T], None]
) -> int:
    """One at a time, so that an export of any size fits in memory. Returns how many."""
    shown = 0
    for shown, one in enumerate(found, start=1):
        if as_json:
            click.echo(f"{'[' if shown == 1 else ','}{to_json(fields(one))}")
        else:
            show(one)
    if as_json:
        click.echo("]" if shown else "[]")
    return shown


def body_fields(body: bytes) -> dict[str, str]:
    try:
        return {"body": body.decode(), "body_encoding": "utf-8"}
    except UnicodeError:
        return {"body": base64.b64encode(body).decode(), "body_encoding": "base64"}


def print_in_full(facts: Sequence[tuple[str, str | None]], **blocks: str) -> None:
    """Facts and blocks that are empty are left out. The blocks must be escaped already."""
    screen, rows = console(), table("", "")
    rows.show_header = False
    for name, value in facts:
        if value:
            rows.add_row(Text(name, "bold"), cell(value, limit=5_000))
    screen.print(Padding(rows, (0, 0, 1, 0), expand=False))
    for name, block in blocks.items():
        if block:
            screen.print(name.capitalize(), style="bold")
            click.echo(f"{block}\n")
