"""What a worker tells those who watch it: the log, the charts and telemetry."""

from collections.abc import Sequence

from msgspec import Struct

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow
from thresher.core.policy.state import Lease, Policy
from thresher.core.settlement import HealthChange, Settlement
from thresher.stores.store import Store


class Report(Struct, gc=False):
    """One call, once it has been settled."""

    policy: Policy
    lease: Lease
    settlement: Settlement
    change: HealthChange
    size: int | None  # how many items the handler was given, or None if it was not called
    seconds: float

    @property
    def handler(self) -> AnyHandler:
        return self.policy.handler


class Observer:
    """Override what you need. It is called from any of a worker's threads, and must be quick."""

    def settled(self, reports: Sequence[Report]) -> None:
        """These calls, all of one handler, have been committed."""

    def expired(self, handler: AnyHandler, scope: str, count: int) -> None:
        """Messages were discarded as their batch formed."""

    def outdated(self, handler: AnyHandler, count: int) -> None:
        """Messages count as handled with no call, because a higher version has been handled."""

    def rejected(self, letters: Sequence[DeadRow]) -> None:
        """A source's records were dead-lettered as they came in."""

    def flush(self, store: Store) -> None:
        """About once a second, and as the worker ends. This one may take its time."""
