"""`thresher history`."""

from itertools import islice
from typing import Any

import click

from thresher.app import App
from thresher.cli.output import cell, console, table, to_json
from thresher.cli.selection import commands, filter_option, limit_option, print_some, select
from thresher.core.display import counted, span, stamp
from thresher.core.endings import Ended, Fate
from thresher.core.keys import show_key
from thresher.history import checked, found
from thresher.stores.queue.history import counts

MOST_TOLD = 20

_HOW = {
    Fate.HANDLED: "was handled",
    Fate.OUTDATED: "was skipped for a higher version",
    Fate.EXPIRED: "expired",
    Fate.DISCARDED: "was discarded",
    Fate.DEAD: "became a dead letter (see `thresher dead show`)",
}


@click.group()
def history() -> None:
    """See how messages ended."""


_command = commands(
    history,
    "Ended",
    filter_option(
        "--fate", type=click.Choice([fate.value for fate in Fate]), help="Only this fate."
    ),
)


@_command("list")
@limit_option("newest", 1_000_000)
def list_ended(as_json: bool, limit: int, **selection: Any) -> None:
    """Count the ended messages by handler and fate, and list the newest."""
    app, filters = select(**selection)
    groups = counts(app.runtime.database, checked(filters))
    newest = list(islice(found(app.runtime, filters, newest_first=True), limit))
    if as_json:
        plain = [{"handler": h, "fate": fate, "count": n} for (h, fate), n in groups.most_common()]
        listed = [one.ended for one in newest]
        click.echo(to_json({"count": groups.total(), "groups": plain, "messages": listed}))
        return
    if not groups:
        is_off = not app.runtime.recording.history
        click.echo("This app keeps no history." if is_off else "No ended messages match.")
        return
    rows = table("Count", "Handler", "Fate", numbers=["Count"])
    for (handler, fate), count in groups.most_common():
        rows.add_row(cell(count), cell(handler), cell(fate))
    console().print(rows)
    rows = table(
        "Id", "Handler", "Tenant", "Key", "Fate", "Ended", "Attempts", numbers=["Attempts"]
    )
    for ended, key, _ in newest:
        texts = (ended.id, ended.handler, ended.tenant, show_key(key), ended.fate)
        rows.add_row(*map(cell, texts), cell(stamp(ended.ended_at)), cell(ended.attempts))
    print_some(rows, "newest", groups.total())


def sentences(app: App, ids: list[str] | None) -> list[str]:
    """How the latest messages with these ids ended."""
    newest = islice(found(app.runtime, {"ids": ids}, newest_first=True), MOST_TOLD) if ids else ()
    return [_tell(one.ended) for one in newest][::-1]


def _tell(ended: Ended) -> str:
    took = span((ended.ended_at - ended.sent_at).total_seconds())
    whose = f" for tenant {ended.tenant}" if ended.tenant else ""
    return (
        f"In {ended.handler}{whose}, {ended.id} {_HOW[ended.fate]} at {stamp(ended.ended_at)}, "
        f"after {took} and {counted(ended.attempts, 'attempt')}."
    )
