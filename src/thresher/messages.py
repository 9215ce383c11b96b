"""`app.messages`: find, count, discard, dead-letter and retry pending messages."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from inspect import isawaitable
from typing import Any, TypedDict, Unpack, get_args

from thresher.core.codec import decode_headers
from thresher.core.errors import ConfigError, DecodeError, ThresherError
from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_key, decode_scope
from thresher.core.letters import apply_hook
from thresher.core.messages import DeadLetter, DeadRow
from thresher.core.times import to_datetime
from thresher.filters import OnStep, check_filters, total
from thresher.runtime import Runtime
from thresher.stores.admin import pending, steering
from thresher.stores.admin.pending import MessageState
from thresher.worker.invoke import fully

STATES = get_args(MessageState)


@dataclass(frozen=True, slots=True)
class PendingMessage:
    """A message that is still in its queue. `message` is None if `body` does not decode.

    The error is that of its last failed call. An app with `on_dead_letter` keeps only its type.
    """

    id: str
    handler: str
    tenant: str | None
    state: MessageState
    message: Any
    body: bytes
    headers: Mapping[str, str]
    attempts: int
    sent_at: datetime
    failing_since: datetime | None
    next_try: datetime | None  # if it is retrying or scheduled, and not paused by hand
    error_type: str | None
    error: str | None
    traceback: str | None
    suspect: bool  # it has failed alone, and not just in a batch
    dead_at: datetime | None  # when a suspect will be dead, if nothing changes
    ref: str  # names it in the store, where an id may repeat
    key: Any = None


class Filters(TypedDict, total=False):
    """A message must match all that are given. `since` and `until` bound its `sent_at`."""

    handler: str | AnyHandler | None
    tenant: str | None
    state: MessageState | None
    error_type: str | type[BaseException] | None
    ids: Iterable[str] | None
    key: object
    bundle: str | None
    suspect: bool | None
    since: datetime | None
    until: datetime | None
    scope: str | None  # a `ScopeStatus.scope`
    ref: str | None  # a `PendingMessage.ref`


class Messages:
    """The actions need a filter, skip what a worker holds, and return a count.

    `progress` is given the count of each step.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def find(
        self, *, after: str | None = None, **filters: Unpack[Filters]
    ) -> Iterator[PendingMessage]:
        """The matching messages, oldest first. With a `ref` as `after`, those that follow it."""
        given = checked(filters)
        if after is not None:
            pending.parse_ref(after)
            given["after"] = after
        return map(self._to_message, pending.find(self._runtime.database, given))

    def count(self, **filters: Unpack[Filters]) -> int:
        return pending.count(self._runtime.database, checked(filters))

    def discard(
        self, *, dry_run: bool = False, progress: OnStep | None = None, **filters: Unpack[Filters]
    ) -> int:
        """Delete the matching messages for good. Their ids may be published again at once."""
        return self._act(partial(discard_steps, self._runtime), filters, dry_run, progress)

    def dead_letter(
        self, *, dry_run: bool = False, progress: OnStep | None = None, **filters: Unpack[Filters]
    ) -> int:
        """Give up on the matching messages. Each goes through `on_dead_letter`, in this process."""
        return self._act(partial(dead_letter_steps, self._runtime), filters, dry_run, progress)

    def retry(
        self, *, dry_run: bool = False, progress: OnStep | None = None, **filters: Unpack[Filters]
    ) -> int:
        """End their delays and backoffs. A pause by hand, `max_wait`, debounce and limits stand."""
        return self._act(
            partial(steering.retry, self._runtime.database), filters, dry_run, progress
        )

    def _act(
        self,
        action: Callable[[pending.Selection], Iterator[int]],
        filters: Filters,
        dry_run: bool,
        progress: OnStep | None,
    ) -> int:
        if not (given := checked(filters)):
            raise ConfigError(
                "Without a filter this would take every pending message. Give handler=, tenant=, "
                "state=, error_type= or ids=."
            )
        chosen = pending.select(self._runtime.database, given)
        steps = steering.rehearse(self._runtime.database, chosen) if dry_run else action(chosen)
        return total(steps, progress)

    def _to_message(self, found: pending.Found) -> PendingMessage:
        row, contents, next_try = found
        message = None
        keeps_text = self._runtime.hook is None  # the hook may be newer than the text
        if handler := self._runtime.handlers.get(row.queue):
            with suppress(DecodeError):
                message = handler.decode(contents.kind, contents.body)
        return PendingMessage(
            id=row.id,
            handler=row.queue,
            tenant=decode_scope(row.scope)[0],
            state=row.state,
            message=message,
            body=contents.body,
            headers=decode_headers(contents.headers),
            attempts=row.attempts,
            sent_at=to_datetime(row.sent_at),
            failing_since=_moment(contents.first_failed_at),
            next_try=_moment(next_try),
            error_type=contents.error_type,
            error=contents.error if keeps_text else None,
            traceback=contents.traceback if keeps_text else None,
            suspect=row.is_suspect,
            dead_at=_moment(row.batch.dead_at if row.batch and row.is_suspect else None),
            ref=row.ref,
            key=decode_key(row.key) if keeps_text else None,
        )


def discard_steps(runtime: Runtime, chosen: pending.Selection) -> Iterator[int]:
    return steering.discard(runtime.database, chosen, runtime.recording)


def dead_letter_steps(runtime: Runtime, chosen: pending.Selection) -> Iterator[int]:
    handlers, hook = runtime.handlers, runtime.hook
    with _awaiting() as resolve:

        def through_hook(row: DeadRow) -> DeadRow:
            if hook is None:
                return row
            letter, error = apply_hook(lambda x: resolve(hook(x)), row, handlers.get(row.queue))
            if error is None:
                return letter
            if not isinstance(error, Exception):  # as on Ctrl-C
                raise error
            # A worker has to store the letter as it is. Here it can wait until it is redacted.
            raise ThresherError(
                f"on_dead_letter raised {type(error).__name__} for the message {row.id}, so "
                "this stopped, and that message is still pending. Fix the hook, or discard it."
            ) from error

        yield from steering.dead_letter(
            runtime.database, chosen, runtime.recording, handlers, through_hook
        )


def checked(filters: Filters) -> pending.Filters:
    """The filters as `stores.admin.pending` takes them."""
    given = check_filters(filters, Filters.__annotations__)
    if given.get("suspect", "True") != "True":
        raise ConfigError("The filter suspect takes True. For all messages, leave it out.")
    if given.get("state", STATES[0]) not in STATES:
        raise ConfigError(
            f"There is no state {given['state']!r}. The states are {', '.join(STATES)}."
        )
    if "ref" in given:
        pending.parse_ref(given["ref"])
    return given


def _moment(timestamp: float | None) -> datetime | None:
    return to_datetime(timestamp) if timestamp else None


@contextmanager
def _awaiting() -> Iterator[Callable[[Any], DeadLetter | None]]:
    """Gives what resolves a hook's result. It uses a thread, for the caller may run a loop."""
    runner = asyncio.Runner()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield lambda x: thread.submit(runner.run, fully(x)).result() if isawaitable(x) else x
        finally:
            thread.submit(runner.close).result()
