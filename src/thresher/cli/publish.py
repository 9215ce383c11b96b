"""`thresher publish`."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import BinaryIO

import click

from thresher.app import App
from thresher.cli import bundles
from thresher.cli.arguments import (
    AppCommand,
    InputFile,
    duration,
    json_option,
    no_such,
    open_app,
    text,
)
from thresher.cli.loading import app_argument, describe
from thresher.cli.message_file import MessageFile
from thresher.cli.output import progress_bar, report
from thresher.core.bundles import Bundle
from thresher.core.codec import codec_for
from thresher.core.display import counted
from thresher.core.errors import ConfigError, MessageError
from thresher.core.messages import Draft, PublishOptions


def _header(value: str) -> tuple[str, str]:
    name, equals, content = value.partition("=")
    if not (name and equals):
        raise click.BadParameter("Write NAME=VALUE.")
    return name, content


def _time(value: str) -> datetime:
    try:
        parsed = datetime.fromisoformat(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a time such as 2026-03-01T09:30.") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _encoding(value: str) -> str:
    try:
        "".encode(value)
    except (LookupError, ValueError):
        raise click.BadParameter(f"{value!r} is not an encoding such as cp1252.") from None
    return value


@click.command(cls=AppCommand)
@app_argument
@click.argument("name", metavar="CLASS")
@click.argument("file", type=InputFile("rb"), default="-")
@click.option("--encoding", type=_encoding, default="UTF-8", metavar="NAME", help="If not UTF-8.")
@click.option("--decimal", type=click.Choice(".,"), help="The decimal mark of numbers in text.")
@click.option("--ignore-unknown", is_flag=True, help="Leave out keys and columns that CLASS lacks.")
@click.option("--tenant", help="The tenant of every message.")
@click.option("--id-field", metavar="FIELD", help="Take ids from this field. Repeats are ignored.")
@click.option("--delay", type=duration, metavar="DURATION", help="Hold them back, as in 15m.")
@click.option("--at", type=_time, metavar="TIME", help="Hold them until then. UTC, unless it says.")
@click.option("--priority", type=int, default=0, help="Higher goes first. Use -1 for a backfill.")
@click.option("--expires-in", type=duration, metavar="DURATION", help="Discard them after this.")
@click.option("--header", type=_header, metavar="NAME=VALUE", multiple=True, help="May repeat.")
@click.option(
    "--bundle", type=text, metavar="ID", help="Make them a bundle, whose end can be awaited."
)
@click.option("--wait", is_flag=True, help="With --bundle: wait until nothing of it is pending.")
@json_option
def publish(
    spec: str,
    name: str,
    file: BinaryIO,
    encoding: str,
    decimal: str | None,
    ignore_unknown: bool,
    tenant: str | None,
    id_field: str | None,
    delay: float | None,
    at: datetime | None,
    priority: int,
    expires_in: float | None,
    header: tuple[tuple[str, str], ...],
    bundle: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Publish CLASS messages from FILE, or from standard input.

    It holds JSON objects, one JSON array, or CSV or TSV with a header, and may be gzipped. If any
    message is bad, nothing is stored.
    """
    if wait and bundle is None:
        raise click.UsageError("--wait needs --bundle.")
    app = open_app(spec)
    cls = _find_class(app, name)
    if app.runtime.database.name == "memory://":
        raise ConfigError(
            "A memory:// store ends with this command, so the messages would be lost. Give the "
            "app a SQLite or PostgreSQL store."
        )
    app.runtime.store.now()  # a store that is away is better found before a long read
    reader = MessageFile(file, codec_for(cls), encoding, decimal, ignore_unknown)
    with progress_bar("Reading", reader.size) as update, app.runtime.around_publish(None):
        id = partial(_id_of, id_field) if id_field else None
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, dict(header))
        new, options = app.runtime.router.bundle(
            None if bundle is None else Bundle(bundle), options
        )
        chunks = app.runtime.chunks(reader, options)
        copies = app.runtime.publish_chunks(_naming_the_place(reader, chunks, update), new)
    repeats = copies // len(app.runtime.router.handlers_of(cls))
    published = reader.count - repeats
    sentence = f"Published {counted(published, f'{cls.__name__} message')}."
    if repeats:
        sentence += f" Ignored {counted(repeats, 'repeat')} of an id."
    ended = {}
    if wait and bundle is not None:
        click.echo(f"{sentence} Waiting for the workers. Ctrl-C withdraws nothing.", err=True)
        progress = bundles.watch(app, bundle, None)
        sentence, ended = bundles.describe(bundle, progress), {"bundle": progress}
    report(as_json, sentence, published=published, repeats=repeats, **ended)


def _find_class(app: App, name: str) -> type:
    classes = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in app.runtime.router.classes}
    found = [full for full in classes if f".{full}".endswith(f".{name.replace(':', '.')}")]
    if len(found) > 1:
        raise ConfigError(f"{name} could be {' or '.join(found)}. Give its full name.")
    if not found:
        raise no_such("message class", name, {cls.__name__ for cls in classes.values()})
    return classes[found[0]]


def _id_of(field: str, message: object) -> str:
    if (value := getattr(message, field, None)) is None:
        raise MessageError(f"it has no value for {field}, which --id-field names")
    return str(value)


def _naming_the_place(
    reader: MessageFile, chunks: Iterator[list[Draft]], update: Callable[..., None]
) -> Iterator[list[Draft]]:
    """Encoding and key functions can fail too, each while its message is the last one read."""
    try:
        for chunk in chunks:
            update(completed=reader.position)
            yield chunk
    except Exception as error:
        if not reader.place:
            raise
        cause = " ".join([describe(error), *getattr(error, "__notes__", ())]).rstrip(".")
        raise MessageError(f"{reader.place}: {cause}. Nothing was stored.") from None
    update(description="Storing", completed=reader.position)
