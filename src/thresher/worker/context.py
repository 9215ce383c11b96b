"""What a worker is made from."""

import asyncio
import contextvars
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from thresher.core.allowance import Durations
from thresher.core.context import BatchContext
from thresher.core.endings import Recording
from thresher.core.handlers import AnyHandler
from thresher.core.intake import Intake
from thresher.core.letters import Hook
from thresher.core.policy.state import Mode, Policy
from thresher.core.routing import Router
from thresher.core.rules import Rule
from thresher.core.schedules import Timer
from thresher.stores.queue.batches import new_id
from thresher.stores.queue.leases import Phase
from thresher.stores.store import Store
from thresher.worker.observer import Observer

Middleware = Callable[
    [BatchContext], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
]


class Contact(NamedTuple):
    """A run of heartbeats with no gap. Processes on one machine share the monotonic clock."""

    last: float
    since: float
    offset: float  # of the store's clock from the monotonic one


@dataclass
class WorkerContext:
    store: Store
    handlers: Sequence[AnyHandler]
    router: Router
    lease: float
    rules: Sequence[Rule] = ()
    max_attempts: int | None = None  # for handlers that have none
    middleware: Sequence[Middleware] = ()
    hook: Hook | None = None
    threads: int = 32
    recording: Recording = field(default_factory=Recording)
    awaited: Callable[[], set[str]] = set  # the queues that requests of this process wait for
    intakes: Sequence[Intake] = ()
    timers: Sequence[Timer] = ()
    observers: Sequence[Observer] = ()
    mode: Mode = field(default_factory=Mode)
    id: str = field(default_factory=new_id)
    durations: dict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))
    random: Random = field(default_factory=Random)
    states: Mapping[str, Any] = field(default_factory=dict)  # by handler, what its lifespan yielded
    phase: Phase = Phase.WORKING
    contact: Contact | None = None  # with the store. At first, that of the workers before it.
    calls_left: float = math.inf  # that it may lease before it is replaced
    loop: asyncio.AbstractEventLoop | None = None  # where coroutines run
    # Each call runs in a fresh copy of these.
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)

    @property
    def queues(self) -> list[str]:
        return [handler.name for handler in self.handlers]

    def wrap_callback(self, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """For `on_dead_letter` and a schedule's function. They have no batch to give middleware, so
        only one that has this method as well runs around them."""
        for middleware in reversed(self.middleware):
            if wrap := getattr(middleware, "wrap_callback", None):
                callback = wrap(callback)
        return callback

    def policy(self, handler: AnyHandler) -> Policy:
        max_attempts = handler.max_attempts or self.max_attempts
        return Policy(
            handler, (*handler.rules, *self.rules), self.mode, max_attempts, self.recording
        )
