"""`thresher pause`, `resume`, `move` and `forget-versions`."""

import click

from thresher.cli.arguments import AppCommand, json_option, no_such, open_app, text
from thresher.cli.loading import app_argument
from thresher.cli.output import progress_bar, report
from thresher.cli.selection import filter_option
from thresher.core.display import counted
from thresher.core.errors import ConfigError
from thresher.core.keys import TypedKey, describe_scope, encode_scope
from thresher.filters import check_target
from thresher.stores.admin import move as moving
from thresher.stores.queue import versions

_tenant_option = filter_option("--tenant", type=text, help="Only this tenant, in all its groups.")


@click.command(cls=AppCommand)
@app_argument
@click.argument("handler", type=text)
@_tenant_option
@json_option
def pause(spec: str, handler: str, tenant: str | None, as_json: bool) -> None:
    """Hold a handler on every worker. Running calls finish."""
    open_app(spec).pause(handler, tenant)
    name = describe_scope(handler, encode_scope(tenant, None))
    sentence = f"Paused {name}. Running calls finish, and messages wait for `thresher resume`."
    report(as_json, sentence, paused=handler, tenant=tenant)


@click.command(cls=AppCommand)
@app_argument
@click.argument("handler", type=text)
@_tenant_option
@json_option
def resume(spec: str, handler: str, tenant: str | None, as_json: bool) -> None:
    """End a handler's pauses. What is failing is tried at once."""
    app = open_app(spec)
    app.resume(handler, tenant)
    sentence = f"Resumed {describe_scope(handler, encode_scope(tenant, None))}."
    if tenant and (queue := app.status().get(handler)) and queue.paused:
        sentence += f" All of {handler} is still paused: resume it with no --tenant."
    report(as_json, sentence, resumed=handler, tenant=tenant)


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
    check_target(app.runtime, old, None)
    with progress_bar("Moving", None):
        moved = moving.move(app.runtime.store, old, app.handlers[new], force)
    what = f"{counted(moved.messages, 'message')} and {counted(moved.dead, 'dead letter')}"
    report(as_json, f"Moved {what} from {old} to {new}.", **moved._asdict())


@click.command("forget-versions", cls=AppCommand)
@app_argument
@click.argument("handler", type=text)
@_tenant_option
@filter_option("--key", type=text, help="Only this key.")
@json_option
def forget_versions(
    spec: str, handler: str, tenant: str | None, key: str | None, as_json: bool
) -> None:
    """Forget the versions that a handler has handled, so that lower ones run again."""
    runtime = open_app(spec).runtime
    keys = None if key is None else TypedKey(key).spellings()
    count = versions.forget(runtime.database, *check_target(runtime, handler, tenant), keys)
    name = describe_scope(handler, encode_scope(tenant, None))
    report(as_json, f"Forgot {counted(count, 'version')} of {name}.", forgotten=count)
