"""Renews a worker's leases, and frees those of workers that have stopped renewing."""

import threading
from collections.abc import Callable
from contextlib import suppress

from thresher.core.errors import StoreError
from thresher.stores.queue import leases
from thresher.worker.context import WorkerContext

SLOWEST_BEAT = 2.0


class Heartbeat:
    """It runs on a thread of its own, so a handler that blocks the event loop keeps its lease."""

    def __init__(self, context: WorkerContext, on_reap: Callable[[], None]) -> None:
        self.interval = min(context.lease / 4, SLOWEST_BEAT)
        self._context = context
        self._on_reap = on_reap
        self._clock = context.store.database.clock
        self._renewed_at: float | None = None
        self._patient_until = 0.0

    def beat(self) -> None:
        """What has kept this worker from the store may have kept the others too, so after a gap
        they get time to renew. A worker that is starting cannot tell, and assumes a gap."""
        context, database = self._context, self._context.store.database
        leases.renew(database, context.id, context.queues, context.lease)
        now = self._clock.monotonic()
        if self._renewed_at is None or now - self._renewed_at > context.lease / 2:
            # With one writer there is no connection to make anew, only a lock to wait for.
            self._patient_until = now + (
                2 * self.interval if database.one_writer else context.lease
            )
        self._renewed_at = now
        if now >= self._patient_until and leases.reap(database):
            self._on_reap()

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(self.interval):
            with suppress(StoreError):  # the worker's own loop reports it
                self.beat()
