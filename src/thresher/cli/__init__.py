"""The `thresher` command."""

from typing import Any

import click

from thresher.cli import (
    bundles,
    control,
    dashboard,
    dead,
    history,
    messages,
    migrate,
    publish,
    run,
    status,
)
from thresher.core.errors import ThresherError, printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ThresherError as error:  # a user's mistake needs no traceback
            raise click.ClickException(printable(str(error), 2_000)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="thresher")
def main() -> None:
    """Durable batch message processing.

    APP is module:name, as in scores:app, or is taken from THRESHER_APP.
    """


main.add_command(run.run)
main.add_command(status.status)
main.add_command(messages.messages)
main.add_command(dead.dead)
main.add_command(history.history)
main.add_command(bundles.bundles)
main.add_command(publish.publish)
main.add_command(control.pause)
main.add_command(control.resume)
main.add_command(control.move)
main.add_command(control.forget_versions)
main.add_command(dashboard.dashboard)
main.add_command(migrate.migrate)
