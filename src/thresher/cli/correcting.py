"""The corrected message for `thresher dead replay --body` and `--edit`."""

from typing import Any, BinaryIO

import click

from thresher.core.codec import MAX_BODY
from thresher.core.errors import MessageError
from thresher.core.handlers import AnyHandler
from thresher.core.written import read_body
from thresher.dead_letters import codec_of, editable_body
from thresher.stores.admin.dead import Stored


def corrected(letter: Stored, handler: AnyHandler, file: BinaryIO | None) -> Any:
    """The message in the file. With no file, the user edits the letter's own."""
    codec = codec_of(letter, handler)
    body = file.read(MAX_BODY + 1) if file else _edited(letter, handler)
    try:
        return read_body(body, codec)
    except MessageError as error:
        raise MessageError(
            f"The new body: {str(error).rstrip('.')}. Nothing was changed."
        ) from None


def _edited(letter: Stored, handler: AnyHandler) -> bytes:
    if letter.row.hidden:
        raise click.ClickException(
            "on_dead_letter failed to redact this letter, so its body is hidden. Give the new one "
            "with --body."
        )
    body = editable_body(letter, handler)
    # Not require_save: it goes by the file's time, and misses a quick edit.
    edited = click.edit(body, extension=".json", require_save=False)
    if not edited or edited == body:
        raise click.ClickException("The body was not edited, so nothing was replayed.")
    return edited
