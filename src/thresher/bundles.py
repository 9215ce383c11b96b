"""`app.bundles`: how far a bundle has got."""

import asyncio
import math
import time

from thresher.core.bundles import Progress
from thresher.core.errors import StoreError, ThresherError, storable
from thresher.core.times import Duration, seconds
from thresher.runtime import Runtime
from thresher.stores.queue import bundles

# The pause between two looks is a tenth of the wait so far, within these bounds.
FASTEST_POLL, SLOWEST_POLL = 0.005, 0.5


class Bundles:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def get(self, id: str) -> Progress | None:
        """None if there is no such bundle, or it ended over a week ago."""
        stored = bundles.progress(self._runtime.database, storable(str(id), 1_000))
        return stored and stored.progress

    def wait(self, id: str, timeout: Duration | None = None) -> Progress:
        """Until nothing of it is pending. Raises `TimeoutError` if `timeout` passes first."""
        watch = Watch(self, id, timeout)
        while not (progress := watch.finished()):
            time.sleep(watch.pause())
        return progress

    async def wait_async(self, id: str, timeout: Duration | None = None) -> Progress:
        """As `wait`."""
        watch = Watch(self, id, timeout)
        while not (progress := await asyncio.to_thread(watch.finished)):
            await asyncio.sleep(watch.pause())
        return progress


class Watch:
    """One wait. Once it has seen its bundle, it outlasts a store that is away."""

    def __init__(self, of_app: Bundles, id: str, timeout: Duration | None) -> None:
        self.progress: Progress | None = None
        self.timeout = math.inf if timeout is None else seconds(timeout, "timeout")
        self._bundles, self._id, self._began = of_app, id, time.monotonic()
        self._error: StoreError | None = None

    def finished(self) -> Progress | None:
        try:
            self.progress, self._error = self._bundles.get(self._id), None
        except StoreError as error:
            if self.progress is None:
                raise
            self._error = error
        if self.progress is None:
            raise unknown(self._id)
        return self.progress if self.progress.finished_at else None

    def pause(self) -> float:
        """Before the next look. It raises once the time is up."""
        if (waited := time.monotonic() - self._began) >= self.timeout:
            raise self.timed_out() from self._error
        return min(max(waited / 10, FASTEST_POLL), SLOWEST_POLL, self.timeout - waited)

    def timed_out(self) -> TimeoutError:
        assert self.progress
        return TimeoutError(
            f"The bundle {self._id!r} still has {self.progress.pending:,} of "
            f"{self.progress.total:,} messages pending after {self.timeout:g} s."
        )


def unknown(id: str) -> ThresherError:
    return ThresherError(
        f"There is no bundle {id!r}. It was never published, or ended over a week ago."
    )
