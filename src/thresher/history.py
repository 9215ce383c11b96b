"""`app.history`: how messages ended."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import TypedDict, Unpack

from thresher.core.endings import Ended, Fate
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler
from thresher.filters import OnStep, check_filters, total
from thresher.runtime import Runtime
from thresher.stores.queue import history


class Filters(TypedDict, total=False):
    """A record must match all that are given. `since` and `until` bound its `ended_at`."""

    ids: Iterable[str] | None
    handler: str | AnyHandler | None
    tenant: str | None
    key: object
    bundle: str | None
    fate: str | None
    since: datetime | None
    until: datetime | None


class History:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def find(self, **filters: Unpack[Filters]) -> Iterator[Ended]:
        """The matching records, oldest first. They are read a page at a time."""
        return (ended for ended, _, _ in found(self._runtime, filters))

    def count(self, **filters: Unpack[Filters]) -> int:
        return history.counts(self._runtime.database, checked(filters)).total()

    def discard(self, *, progress: OnStep | None = None, **filters: Unpack[Filters]) -> int:
        """Delete the matching records for good."""
        return total(history.discard(self._runtime.database, checked(filters)), progress)


def found(
    runtime: Runtime, filters: Filters, newest_first: bool = False
) -> Iterator[history.Found]:
    listed = history.find(runtime.database, checked(filters), newest_first)
    if runtime.recording.keeps_keys:
        return listed
    # The hook may be newer than a record.
    return (one._replace(ended=replace(one.ended, key=None), key=None) for one in listed)


def checked(filters: Filters) -> history.Filters:
    given = check_filters(filters, Filters.__annotations__)
    if given.get("fate", Fate.DEAD) not in list(Fate):
        raise ConfigError(f"There is no fate {given['fate']!r}. The fates are {', '.join(Fate)}.")
    return given
