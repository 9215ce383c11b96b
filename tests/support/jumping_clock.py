"""A virtual clock whose wall time can be set, while its monotonic time goes on."""

from thresher.clock import VirtualClock


class JumpingClock(VirtualClock):
    ahead = 0  # of the monotonic time

    def now(self):
        return self.monotonic() + self.ahead
