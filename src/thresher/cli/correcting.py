"""The corrected message for `thresher dead replay --body` and `--edit`."""

from contextlib import suppress
from typing import Any, BinaryIO

import click
import msgspec

from thresher.core.codec import MAX_BODY, Codec
from thresher.core.errors import ConfigError, MessageError, ThresherError
from thresher.core.handlers import AnyHandler
from thresher.core.intake import read_body
from thresher.stores.admin.dead import Stored


def corrected(letter: Stored, handler: AnyHandler, file: BinaryIO | None) -> Any:
    """The message in the file. With no file, the user edits the letter's own."""
    codec = _codec(letter, handler)
    body = file.read(MAX_BODY + 1) if file else _edited(letter, handler, codec)
    try:
        return read_body(body, codec)
    except MessageError as error:
        raise MessageError(
            f"The new body: {str(error).rstrip('.')}. Nothing was changed."
        ) from None


def _codec(letter: Stored, handler: AnyHandler) -> Codec:
    codecs = list(handler.codecs.values())
    if found := [codec for codec in codecs if len(codecs) == 1 or codec.name == letter.class_name]:
        return found[0]
    raise ConfigError(
        f"{handler.name} takes several classes, and this letter is of none of them. In Python, use "
        "app.dead_letters.replay(ids=[id], message=)."
    )


def _edited(letter: Stored, handler: AnyHandler, codec: Codec) -> bytes:
    if letter.row.hidden:
        raise click.ClickException(
            "on_dead_letter failed to redact this letter, so its body is hidden. Give the new one "
            "with --body."
        )
    body = letter.row.body
    with suppress(ThresherError):  # a stored body may carry a note that is for the store alone
        body = codec.export(handler.decode(letter.row.kind, body))
    with suppress(msgspec.DecodeError, RecursionError):
        body = msgspec.json.format(body) + b"\n"
    # Not require_save: it goes by the file's time, and misses a quick edit.
    edited = click.edit(body, extension=".json", require_save=False)
    if not edited or edited == body:
        raise click.ClickException("The body was not edited, so nothing was replayed.")
    return edited
