"""`app.dead_letters`: find, count, replay and discard."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from thresher.core.errors import ConfigError, DecodeError
from thresher.core.handlers import AnyHandler, Handler
from thresher.core.intake import RAW, Intake, take_again
from thresher.core.keys import encode_scope
from thresher.core.letters import to_letter
from thresher.core.messages import DeadLetter, DeadRow, Draft
from thresher.core.routing import locate
from thresher.core.times import to_timestamp
from thresher.stores.admin import dead
from thresher.stores.protocol import Database

Progress = Callable[[int], object]


class Filters(TypedDict, total=False):
    """A letter must match all that are given. `since` is inclusive, and `until` is not."""

    handler: str | AnyHandler | None
    tenant: str | None
    error_type: str | type[BaseException] | None
    ids: Iterable[str] | None
    since: datetime | None
    until: datetime | None


class DeadLetters:
    def __init__(
        self,
        database: Callable[[], Database],
        handlers: Mapping[str, AnyHandler],
        intakes: Sequence[Intake],
    ) -> None:
        self._database = database
        self._handlers = handlers
        self._intakes = intakes

    def find(self, **filters: Unpack[Filters]) -> Iterator[DeadLetter]:
        """The matching letters, oldest first. They are read a page at a time."""
        rows = dead.find(self._database(), _checked(filters))
        return (to_letter(row, self._handlers.get(row.queue)) for row in rows)

    def count(self, **filters: Unpack[Filters]) -> int:
        return dead.count(self._database(), _checked(filters))

    def replay(
        self,
        *,
        force: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Queue the matching letters as newly published, under their own ids.

        Unless `force` is set, it skips letters that were redacted, and those that would take a
        coalesced key back to an older value. `progress` is given the count of each step.
        """
        steps = dead.replay(
            self._database(), _checked(filters), self._handlers, self._redraft, force, dry_run
        )
        return _total(steps, progress)

    def discard(self, *, progress: Progress | None = None, **filters: Unpack[Filters]) -> int:
        """Delete the matching letters for good."""
        return _total(dead.discard(self._database(), _checked(filters)), progress)

    def _redraft(self, row: DeadRow) -> Draft | None:
        """The letter with the keys that today's handler gives it, or None if it can give none."""
        draft = Draft(
            row.queue, row.scope, row.id, row.kind, row.body, row.key,
            headers=row.headers, sent_at=row.sent_at,
        )  # fmt: skip
        handler = self._handlers.get(row.queue)
        if row.kind.startswith(RAW):
            return take_again(row, handler, self._intakes) if handler else None
        if handler is None:
            return draft
        try:
            message = handler.decode(row.kind, row.body)
        except DecodeError:
            return draft  # it returns to the dead letters, unless the worker is newer than this
        draft.key, draft.scope = None, encode_scope(row.tenant, None)
        try:
            locate(draft, handler, message, row.tenant)
        except Exception:
            return None
        return draft


def _checked(filters: Filters) -> dead.Filters:
    if unknown := filters.keys() - Filters.__optional_keys__:
        known = ", ".join(Filters.__annotations__)
        raise ConfigError(f"There is no filter {min(unknown)!r}. The filters are {known}.")
    checked: dead.Filters = {}
    for name, value in filters.items():
        if value is None:
            continue
        if name in ("since", "until"):
            checked[name] = to_timestamp(value, name)  # type: ignore[arg-type]
        elif name == "ids":
            checked[name] = [value] if isinstance(value, str) else list(map(str, value))  # type: ignore[call-overload]
        elif isinstance(value, Handler):
            checked[name] = value.name
        else:
            checked[name] = value.__name__ if isinstance(value, type) else str(value)
    return checked


def _total(steps: Iterable[int], progress: Progress | None) -> int:
    total = 0
    for count in steps:
        total += count
        if progress:
            progress(count)
    return total
