"""What a worker is made from, and what it tells those who watch it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from random import Random
from typing import Any

from thresher.core.context import BatchContext
from thresher.core.handlers import AnyHandler
from thresher.core.intake import Intake
from thresher.core.letters import Hook
from thresher.core.messages import DeadRow
from thresher.core.policy.state import Lease, Mode, Policy
from thresher.core.routing import Router
from thresher.core.rules import Rule
from thresher.stores.records import new_id
from thresher.stores.settle import HealthChange, Settlement
from thresher.stores.store import Store

Middleware = Callable[
    [BatchContext], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
]


@dataclass(frozen=True)
class Report:
    """One lease, once it has been settled."""

    handler: AnyHandler
    lease: Lease
    settlement: Settlement
    change: HealthChange
    items: Sequence[Any] | None  # what the handler was given, or None if it was not called
    seconds: float


class Observer:
    """Override what you need. It is called from any of a worker's threads, and must be quick."""

    def settled(self, report: Report) -> None:
        """A verdict has been committed."""

    def expired(self, handler: AnyHandler, scope: str, count: int) -> None:
        """Messages were discarded as their batch formed."""

    def rejected(self, letters: Sequence[DeadRow]) -> None:
        """A source's records were dead-lettered as they came in."""

    def flush(self, store: Store) -> None:
        """About once a second, and as the worker ends. This one may take its time."""


@dataclass
class Setup:
    store: Store
    handlers: Sequence[AnyHandler]
    router: Router
    lease: float
    rules: Sequence[Rule] = ()
    middleware: Sequence[Middleware] = ()
    hook: Hook | None = None
    intakes: Sequence[Intake] = ()
    observers: Sequence[Observer] = ()
    mode: Mode = field(default_factory=Mode)
    id: str = field(default_factory=new_id)
    random: Random = field(default_factory=Random)
    state: Any = None  # what `lifespan` yielded
    loop: asyncio.AbstractEventLoop | None = None  # where coroutines run

    @property
    def queues(self) -> list[str]:
        return [handler.name for handler in self.handlers]

    def policy(self, handler: AnyHandler) -> Policy:
        return Policy(handler, (*handler.rules, *self.rules), self.mode)
