"""`thresher pause`, `resume` and `move`."""

import click

from thresher.app import App
from thresher.cli.arguments import AppCommand, json_option, no_such, open_app, text
from thresher.cli.loading import app_argument
from thresher.cli.output import progress_bar, report
from thresher.core.display import counted
from thresher.core.errors import ConfigError
from thresher.stores.admin import move as moving
from thresher.stores.admin import pausing


@click.command(cls=AppCommand)
@app_argument
@click.argument("handler", type=text)
@json_option
def pause(spec: str, handler: str, as_json: bool) -> None:
    """Hold a handler on every worker. Running calls finish."""
    app = open_app(spec)
    _check_queue(app, handler)
    pausing.pause(app.runtime.database, handler)
    sentence = f"Paused {handler}. Running calls finish, and messages wait for `thresher resume`."
    report(as_json, sentence, paused=handler)


@click.command(cls=AppCommand)
@app_argument
@click.argument("handler", type=text)
@json_option
def resume(spec: str, handler: str, as_json: bool) -> None:
    """End a handler's pauses. What is failing is tried at once."""
    app = open_app(spec)
    _check_queue(app, handler)
    pausing.resume(app.runtime.database, handler)
    report(as_json, f"Resumed {handler}.", resumed=handler)


@click.command(cls=AppCommand)
@app_argument
@click.argument("old", type=text)
@click.argument("new", type=text)
@click.option("--force", is_flag=True, help="The message class was renamed too.")
@json_option
def move(spec: str, old: str, new: str, force: bool, as_json: bool) -> None:
    """Give a renamed handler its old messages and dead letters."""
    app = open_app(spec)
    if new not in app.handlers:
        raise no_such("handler", new, app.handlers)
    if old in app.handlers:
        raise ConfigError(
            f"{old} is still a handler of this app, and would lose its messages. Rename it or "
            "take it out of App([...]) first."
        )
    _check_queue(app, old)
    with progress_bar("Moving", None):
        moved = moving.move(app.runtime.store, old, app.handlers[new], force)
    what = f"{counted(moved.messages, 'message')} and {counted(moved.dead, 'dead letter')}"
    report(as_json, f"Moved {what} from {old} to {new}.", **moved._asdict())


def _check_queue(app: App, name: str) -> None:
    """A stranded queue counts, for workers of an older release may still serve it."""
    if name not in app.handlers and name not in (queues := app.status()):
        raise no_such("queue", name, queues)
