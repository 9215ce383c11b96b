"""Tables, JSON and progress bars. Users' text is escaped, and never read as markup."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import click
import msgspec
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from thresher.core.errors import printable


def console() -> Console:
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 2_000  # a row stays on one line, for grep
    return plain


def table(*headings: str, numbers: Sequence[str] = ()) -> Table:
    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    return made


def cell(value: str | int | None, style: str = "", limit: int = 600) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}", style if value else "dim")
    return Text(printable(value, limit), style) if value else Text("-", "dim")


def to_json(value: object) -> str:
    # json.dumps writes ASCII, so no control character of any kind reaches a terminal.
    return json.dumps(msgspec.to_builtins(value))


def report(as_json: bool, sentence: str, **facts: object) -> None:
    click.echo(to_json(facts) if as_json else printable(sentence, 2_000))


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Gives a function that takes `Progress.update`'s keywords. Only a terminal shows the bar."""
    errors = Console(stderr=True)
    progress = Progress(console=errors, transient=True, redirect_stdout=False)
    with progress if errors.is_terminal else nullcontext():
        task = progress.add_task(description, total=total)
        yield lambda **changes: progress.update(task, **changes)
