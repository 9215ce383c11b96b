"""`thresher migrate`."""

import os

import click

from thresher.cli.loading import load_app
from thresher.clock import Clock
from thresher.stores import check_url, open_store


@click.command()
@click.argument("target", metavar="[APP | URL]", envvar="THRESHER_APP", required=False)
@click.option("--print", "show", is_flag=True, help="Print the SQL, and connect to nothing.")
@click.option(
    "--after",
    type=click.IntRange(0),
    default=0,
    help="With --print: the version that the store has already.",
)
def migrate(target: str | None, show: bool, after: int) -> None:
    """Create the store's tables, or bring them up to date.

    An app does this by itself on first use, if its role may create tables. With no argument, the
    store is THRESHER_APP's, or THRESHER_STORE.
    """
    target = target or os.environ.get("THRESHER_STORE")
    if not target:
        raise click.UsageError("Name an APP or a store's URL, or set THRESHER_STORE.")
    store = open_store(check_url(target), Clock()) if "://" in target else load_app(target)._store
    if show:
        click.echo(store.database.script(after))
        return
    store.now()
    store.close()
    click.echo(f"{store.database.name} is up to date.")
