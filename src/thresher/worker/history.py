"""Counts what a worker settles, for the dashboard's charts."""

import threading
from collections import Counter, defaultdict

from thresher.stores.store import Store
from thresher.worker.setup import Observer, Report


class History(Observer):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def settled(self, report: Report) -> None:
        verdict = report.settlement.verdict
        with self._lock:
            counts = self._counts[report.lease.queue]
            counts["handled"] += len(verdict.handled)
            counts["dead"] += len(verdict.dead)
            counts["calls"] += report.items is not None
            counts["items"] += len(report.items or ())

    def flush(self, store: Store) -> None:
        with self._lock:
            counts, self._counts = self._counts, defaultdict(Counter)
        if counts:
            with store.database.write() as tx:
                for queue, count in sorted(counts.items()):
                    tx.run("add_history", queue=queue, slot=int(tx.now // 10), **count)
                    tx.run("trim_history", queue=queue, slot=int(tx.now // 10) - 360)
