"""`thresher migrate`."""

import os
from contextlib import closing
from typing import Any

import click

from thresher.cli.arguments import open_app
from thresher.clock import Clock
from thresher.stores import check_url, open_store
from thresher.stores.sqlite.database import SQLite


@click.command()
@click.argument("target", metavar="[APP | URL]", envvar="THRESHER_APP", required=False)
@click.option("--print", "show", is_flag=True, help="Print the SQL, and connect to nothing.")
@click.option("--grant", "role", metavar="ROLE", help="Let this PostgreSQL role use the tables.")
@click.option(
    "--after", type=click.IntRange(0), help="With --print: the version that the store has already."
)
def migrate(target: str | None, show: bool, role: str | None, after: int | None) -> None:
    """Create the store's tables, or bring them up to date.

    An app does this by itself on first use, if its role may create tables. With no argument, the
    store is THRESHER_APP's, or THRESHER_STORE.

    It also mends sequences that a copy has left behind, and shrinks a nearly empty SQLite file.
    """
    target = target or os.environ.get("THRESHER_STORE")
    if not target:
        raise click.UsageError("Name an APP or a store's URL, or set THRESHER_STORE.")
    if after is not None and not show:
        raise click.UsageError("--after needs --print.")
    store = (
        open_store(check_url(target), Clock())
        if "://" in target
        else open_app(target).runtime.store
    )
    if role and isinstance(store.database, SQLite):
        raise click.UsageError("--grant is for PostgreSQL. SQLite has no roles.")
    database: Any = store.database
    if show:
        click.echo(database.script(after or 0))
        if role:
            click.echo(database.grant_script(role))
        return
    with closing(store):
        if isinstance(database, SQLite):
            database.shrink()
        else:
            with database.write() as tx:
                if tx.run("may_mend_sequences") == [(True,)]:
                    tx.run("mend_sequences")
                else:
                    click.echo("Sequences were not checked: that takes their owner.", err=True)
        if role:
            database.grant(role)
    click.echo(f"{database.name} is up to date.")
