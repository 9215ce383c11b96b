"""A sandbox's virtual clock, which agrees with a test that freezes time."""

import datetime as dt
from functools import cached_property

from thresher.clock import VirtualClock

# Real time that is further ahead of the virtual clock than this has been set by the test.
LONGEST_TEST = 3600.0


class SandboxClock(VirtualClock):
    """It starts when it is first read, since a test freezes time after its fixtures are set up."""

    def __init__(self) -> None:
        super().__init__(0)  # so it counts the time since its start

    def now(self) -> float:
        return self._start + super().now()

    def monotonic(self) -> float:
        return self.now()

    def translate(self, at: dt.datetime) -> dt.datetime:
        """A publish's `at`, on this clock.

        A fixture may have started the clock before the test froze time. It cannot be set then, or
        what is stored would be years early or late. So `at` counts from the frozen time.
        """
        now, frozen, due = self.now(), _time_of_test(), at.timestamp()
        if due > frozen and (due < self._start or frozen > now + LONGEST_TEST):
            return dt.datetime.fromtimestamp(now + due - frozen, dt.UTC)
        return at

    @cached_property
    def _start(self) -> float:
        return int(_time_of_test())


def _time_of_test() -> float:
    """Not `time.time`, for which freezegun gives some threads the real time."""
    return dt.datetime.now(dt.UTC).timestamp()
