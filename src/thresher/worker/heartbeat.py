"""Renews a worker's leases, and frees those of workers that have stopped renewing."""

import threading
from collections.abc import Callable
from contextlib import suppress

from thresher.core.errors import StoreError
from thresher.worker.setup import Setup

SLOWEST_BEAT = 2.0


class Heartbeat:
    """It runs on a thread of its own, so a handler that blocks the event loop keeps its lease."""

    def __init__(self, setup: Setup, on_reap: Callable[[], None]) -> None:
        self.interval = min(setup.lease / 4, SLOWEST_BEAT)
        self._setup = setup
        self._on_reap = on_reap
        self._clock = setup.store.database.clock
        self._renewed_at: float | None = None
        self._patient_until = 0.0

    def beat(self) -> None:
        setup = self._setup
        setup.store.renew(setup.id, setup.queues, setup.lease)
        now = self._clock.monotonic()
        if self._renewed_at is not None and now - self._renewed_at > setup.lease / 2:
            # What kept this worker from the store may have kept the others too.
            self._patient_until = now + setup.lease / 2
        self._renewed_at = now
        if now >= self._patient_until and setup.store.reap():
            self._on_reap()

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(self.interval):
            with suppress(StoreError):  # the worker's own loop reports it
                self.beat()
