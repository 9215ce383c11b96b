"""`app.dead_letters`: find, count, replay and discard."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from thresher.core.codec import Codec
from thresher.core.errors import ConfigError, MessageError, ThresherError
from thresher.core.handlers import AnyHandler
from thresher.core.letters import to_letter
from thresher.core.messages import DeadLetter, DeadRow, Draft
from thresher.filters import OnStep, check_filters, total
from thresher.runtime import Runtime
from thresher.stores.admin import dead
from thresher.stores.admin.replay import Redraft, replay


class Filters(TypedDict, total=False):
    """A letter must match all that are given. `since` is inclusive, and `until` is not."""

    handler: str | AnyHandler | None
    tenant: str | None
    error_type: str | type[BaseException] | None
    ids: Iterable[str] | None
    key: object
    bundle: str | None
    since: datetime | None
    until: datetime | None


class DeadLetters:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def find(self, **filters: Unpack[Filters]) -> Iterator[DeadLetter]:
        """The matching letters, oldest first. They are read a page at a time."""
        rows = dead.find(self._runtime.database, checked(filters))
        return (to_letter(row, self._runtime.handlers.get(row.queue)) for row in rows)

    def count(self, **filters: Unpack[Filters]) -> int:
        return dead.count(self._runtime.database, checked(filters))

    def replay(
        self,
        *,
        message: object = None,
        force: bool = False,
        dry_run: bool = False,
        progress: OnStep | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Queue the matching letters as newly published, under their own ids.

        Unless `force` is set, it skips letters that were redacted, and those that would take a
        coalesced key back to an older value. `progress` is given the count of each step.

        With `message`, `ids` names one letter, and that is queued in place of the letter's own.
        """
        runtime, given = self._runtime, checked(filters)
        redraft: Redraft = runtime.redraft
        if message is not None:
            letter = dead.only(runtime.database, given)
            draft = corrected(runtime, letter.row, message)
            given, redraft = {**given, "number": letter.number}, lambda row: draft
        steps = replay(runtime.database, given, runtime.handlers, redraft, force, dry_run)
        return total(steps, progress)

    def discard(self, *, progress: OnStep | None = None, **filters: Unpack[Filters]) -> int:
        """Delete the matching letters for good."""
        return total(dead.discard(self._runtime.database, checked(filters)), progress)


def corrected(runtime: Runtime, row: DeadRow, message: object) -> Draft:
    """What is queued in place of a letter's own message."""
    handler, cls = handler_of(runtime, row), type(message)
    if cls not in handler.codecs:
        taken = " or ".join(known.__name__ for known in handler.classes)
        raise ConfigError(f"{row.queue} takes a {taken}, and message= is a {cls.__name__}.")
    body = handler.codecs[cls].encode(message)
    if draft := runtime.redraft(replace(row, kind=handler.kind_of(cls), body=body)):
        return draft
    raise MessageError(f"A key or weigh function of {row.queue} raises for this message.")


def codec_of(letter: dead.Stored, handler: AnyHandler) -> Codec:
    codecs = list(handler.codecs.values())
    if found := [codec for codec in codecs if len(codecs) == 1 or codec.name == letter.class_name]:
        return found[0]
    raise ConfigError(
        f"{handler.name} takes several classes, and this letter is of none of them. In Python, use "
        "app.dead_letters.replay(ids=[id], message=)."
    )


def editable_body(letter: dead.Stored, handler: AnyHandler) -> bytes:
    body, codec = letter.row.body, codec_of(letter, handler)
    with suppress(ThresherError):  # a stored body may carry a note that is for the store alone
        body = codec.export(handler.decode(letter.row.kind, body))
    with suppress(msgspec.DecodeError, RecursionError):
        body = msgspec.json.format(body) + b"\n"
    return body


def handler_of(runtime: Runtime, row: DeadRow) -> AnyHandler:
    """A corrected message needs a handler to encode it."""
    if row.queue not in runtime.handlers:
        raise ConfigError(
            f"This app has no handler {row.queue}. If it was renamed, use `thresher move` first."
        )
    return runtime.handlers[row.queue]


def checked(filters: Filters) -> dead.Filters:
    return check_filters(filters, Filters.__annotations__)
