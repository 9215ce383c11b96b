"""`app.dead_letters`: find, count, replay and discard."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import TypedDict, Unpack

from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler, Handler
from thresher.core.letters import to_letter
from thresher.core.messages import DeadLetter
from thresher.core.times import to_timestamp
from thresher.runtime import Runtime
from thresher.stores.admin import dead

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
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def find(self, **filters: Unpack[Filters]) -> Iterator[DeadLetter]:
        """The matching letters, oldest first. They are read a page at a time."""
        rows = dead.find(self._runtime.database, _checked(filters))
        return (to_letter(row, self._runtime.handlers.get(row.queue)) for row in rows)

    def count(self, **filters: Unpack[Filters]) -> int:
        return dead.count(self._runtime.database, _checked(filters))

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
            self._runtime.database,
            _checked(filters),
            self._runtime.handlers,
            self._runtime.redraft,
            force,
            dry_run,
        )
        return _total(steps, progress)

    def discard(self, *, progress: Progress | None = None, **filters: Unpack[Filters]) -> int:
        """Delete the matching letters for good."""
        return _total(dead.discard(self._runtime.database, _checked(filters)), progress)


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
