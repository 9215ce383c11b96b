"""`thresher publish`."""

import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import click

from thresher.app import App
from thresher.cli.arguments import AppCommand, duration, json_option, no_such, open_app
from thresher.cli.loading import app_argument, describe
from thresher.cli.output import progress_bar, report
from thresher.core.codec import MAX_BODY, codec_for
from thresher.core.display import counted
from thresher.core.errors import ConfigError, MessageError, error_text
from thresher.core.messages import Draft


def _header(value: str) -> tuple[str, str]:
    name, equals, content = value.partition("=")
    if not (name and equals):
        raise ValueError("Write NAME=VALUE.")
    return name, content


@click.command(cls=AppCommand)
@app_argument
@click.argument("name", metavar="CLASS")
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--tenant", help="The tenant of every message.")
@click.option("--id-field", metavar="FIELD", help="Take ids from this field. Repeats are ignored.")
@click.option("--delay", type=duration, metavar="DURATION", help="Hold them back, as in 15m.")
@click.option("--expires-in", type=duration, metavar="DURATION", help="Discard them after this.")
@click.option("--header", type=_header, metavar="NAME=VALUE", multiple=True, help="May repeat.")
@json_option
def publish(
    spec: str,
    name: str,
    file: BinaryIO,
    tenant: str | None,
    id_field: str | None,
    delay: float | None,
    expires_in: float | None,
    header: tuple[tuple[str, str], ...],
    as_json: bool,
) -> None:
    """Publish JSON Lines from FILE, or from standard input.

    Each line is one CLASS message. If any line is bad, nothing is stored.
    """
    app = open_app(spec)
    cls = _find_class(app, name)
    if app.runtime.database.name == "memory://":
        raise ConfigError(
            "A memory:// store ends with this command, so the messages would be lost. Give the "
            "app a SQLite or PostgreSQL store."
        )
    app.runtime.store.now()  # a store that is away is better found before a long read
    size = os.path.getsize(file.name) if os.path.isfile(getattr(file, "name", "")) else None
    with progress_bar("Reading", size) as update, app.runtime.around_publish(None):
        reader = _Reader(file, cls, update)
        id = partial(_id_of, id_field) if id_field else None
        chunks = app.runtime.chunks(reader, tenant, id, delay, expires_in, dict(header), None)
        app.runtime.publish_chunks(reader.naming_the_line(chunks))
    repeats = ", less any repeats of an id" if id_field else ""
    sentence = f"Published {counted(reader.count, f'{cls.__name__} message')}{repeats}."
    report(as_json, sentence, published=reader.count)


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


class _Reader:
    """The messages of a file, read a line at a time."""

    def __init__(self, file: BinaryIO, cls: type, update: Callable[..., None]) -> None:
        self.count = 0
        self._line = 0
        self._read = 0
        # A byte that is not UTF-8 is let through here, so that its own line can be named.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        self._codec = codec_for(cls)
        self._update = update

    def __iter__(self) -> Iterator[Any]:
        while line := self._text.readline(MAX_BODY + 1):
            self._line += 1
            self._read += len(line)
            if len(line) > MAX_BODY:
                raise MessageError(f"it is over the limit of {MAX_BODY >> 20} MiB")
            if not line.isspace():
                yield self._decode(line)
                self.count += 1

    def naming_the_line(self, chunks: Iterator[list[Draft]]) -> Iterator[list[Draft]]:
        """Encoding and key functions can fail too, each while its line is the last one read."""
        try:
            for chunk in chunks:
                self._update(completed=self._read)
                yield chunk
        except Exception as error:
            if not self._line:
                raise
            cause = " ".join([describe(error), *getattr(error, "__notes__", ())]).rstrip(".")
            raise MessageError(f"line {self._line}: {cause}. Nothing was stored.") from None
        self._update(description="Storing", completed=self._read)

    def _decode(self, line: str) -> Any:
        try:
            return self._codec.decode(line.encode())
        except UnicodeEncodeError:
            raise MessageError("it is not UTF-8. Save the file as UTF-8") from None
        except RecursionError:
            raise MessageError("it is nested too deeply") from None
        except ValueError as error:
            cause = " ".join(error_text(error).split())
            hint = "" if line.strip()[0] + line.strip()[-1] == "{}" else _ONE_A_LINE
            raise MessageError(f"not a valid {self._codec.name}: {cause}{hint}") from None


_ONE_A_LINE = ". Each line must hold one whole JSON object"
