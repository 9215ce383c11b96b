"""Time, as something that a test can replace."""

import threading
import time


class Clock:
    """The real clock. On PostgreSQL, stored times come from the server instead."""

    virtual = False

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def wait(self, event: threading.Event, seconds: float) -> None:
        """Let time pass while nothing else is going on."""
        event.wait(seconds)


class VirtualClock(Clock):
    """Moves only when it is told to, or when a worker has nothing to do but wait."""

    virtual = True

    def __init__(self, start: float | None = None) -> None:
        self._now = time.time() if start is None else start

    def now(self) -> float:
        return self._now

    def monotonic(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def wait(self, event: threading.Event, seconds: float) -> None:
        if not event.is_set():
            self._now += seconds + 1e-6  # past any rounding, so that what was awaited is due
