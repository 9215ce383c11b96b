"""Counts what a worker settles and what still waits, for the dashboard's charts."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow
from thresher.core.policy.state import Kind
from thresher.stores.admin import charts
from thresher.stores.admin.charts import Tally
from thresher.stores.admin.timings import Timed, bucket_of
from thresher.stores.store import Store
from thresher.worker.observer import Observer, Report

# After counting a backlog, rest this many times as long. A large one is then counted less often.
REST = 500
# What the first count will cost is unknown, so a worker that starts flat out puts it off.
FLAT_OUT = 1_000
FIRST_REST = 60
TRIM_INTERVAL = 300
SAMPLE, ROWS_TIMED = 32, 8  # of an exchange's calls, and of each one's rows


class Charts(Observer):
    def __init__(self, queues: Iterable[str]) -> None:
        self._lock = threading.Lock()
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._timed = Counter[tuple[str, Timed, int]]()
        self._count_at = dict.fromkeys(queues, -math.inf)
        self._sample_at = self._trim_at = -math.inf

    def settled(self, reports: Sequence[Report]) -> None:
        verdicts = [report.settlement.verdict for report in reports]
        called = [report.size for report in reports if report.size is not None]
        with self._lock:
            tally = self._tallies[reports[0].lease.queue]
            tally.handled += sum([len(verdict.handled) for verdict in verdicts])
            tally.dead += sum([len(verdict.dead) for verdict in verdicts])
            tally.calls += len(called)
            tally.items += sum(called)
            self._time(reports)

    def _time(self, reports: Sequence[Report]) -> None:
        """From a sample, because to time every message would slow quick calls."""
        queue, timed, step = reports[0].lease.queue, self._timed, len(reports) // SAMPLE + 1
        for report in reports[step // 2 :: step]:
            if report.size is not None:
                timed[queue, "call", bucket_of(report.seconds)] += step
                lease, skip = report.lease, len(report.lease.rows) // ROWS_TIMED + 1
                for row in lease.rows[skip // 2 :: skip] if lease.kind is Kind.FRESH else ():
                    timed[queue, "wait", bucket_of(lease.began_at - row.sort_time)] += step * skip

    def outdated(self, handler: AnyHandler, count: int) -> None:
        with self._lock:
            self._tallies[handler.name].handled += count

    def rejected(self, letters: Sequence[DeadRow]) -> None:
        with self._lock:
            for letter in letters:
                self._tallies[letter.queue].dead += 1

    def flush(self, store: Store) -> None:
        database = store.database
        now = database.clock.monotonic()
        with self._lock:
            tallies, self._tallies = self._tallies, defaultdict(Tally)
            timed, self._timed = self._timed, Counter()
        if self._sample_at == -math.inf and sum(t.handled for t in tallies.values()) >= FLAT_OUT:
            self._count_at = dict.fromkeys(self._count_at, now + FIRST_REST)
        if now >= self._sample_at:
            self._sample_at = now + charts.SLOT
            for queue in self._count_at:  # even an empty tally shows that a worker was up
                tallies[queue].backlog = self._backlog(store, queue)
        if tallies:
            charts.add(database, tallies, timed)
        if now >= self._trim_at:
            self._trim_at = now + TRIM_INTERVAL
            charts.trim(database)

    def _backlog(self, store: Store, queue: str) -> int | None:
        clock = store.database.clock
        started = clock.monotonic()
        if started < self._count_at[queue]:
            return None
        backlog = charts.count_backlog(store.database, queue)
        self._count_at[queue] = started + REST * (clock.monotonic() - started)
        return backlog
