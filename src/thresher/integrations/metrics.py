"""The catalogue of metrics, and the observer that records them. `otel.instrument` sets it up."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args
from weakref import WeakSet

from opentelemetry.metrics import (
    CallbackOptions,
    Histogram,
    Meter,
    MeterProvider,
    Observation,
    get_meter,
)

from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow
from thresher.core.policy.state import Kind
from thresher.stores.admin.findings import Cause, State
from thresher.stores.admin.status import QueueStatus
from thresher.stores.store import Store
from thresher.worker.observer import Observer, Report


class Metric(NamedTuple):
    name: str
    unit: str
    description: str
    buckets: tuple[float, ...] = ()


# The conventions' own boundaries, and then more for work that takes minutes.
_SHORT = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_LONG = (*_SHORT, 30, 60, 300, 600, 3_600, 86_400)
_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1_000, 5_000, 50_000)

CATALOGUE = (
    SENT := Metric("messaging.client.sent.messages", "{message}", "Messages published."),
    PUBLISHING := Metric("messaging.client.operation.duration", "s", "Time to publish.", _SHORT),
    CONSUMED := Metric("messaging.client.consumed.messages", "{message}", "Members of all calls."),
    PROCESSING := Metric("messaging.process.duration", "s", "Time in the handler.", _LONG),
    OUTCOMES := Metric("thresher.outcomes", "{message}", "Messages, by what became of them."),
    SIZE := Metric("thresher.batch.size", "{message}", "Members in a call.", _SIZES),
    ITEMS := Metric("thresher.batch.items", "{item}", "Items in a call.", _SIZES),
    COALESCED := Metric("thresher.coalesced", "{message}", "Messages handled in another's item."),
    PROBES := Metric("thresher.probe.calls", "{call}", "Calls made to find bad messages."),
    WAIT := Metric("thresher.wait", "s", "Time from when a message is due to its call.", _LONG),
    BACKLOG := Metric("thresher.backlog", "{message}", "Messages in the store, by state."),
    AGE := Metric("thresher.backlog.age", "s", "Age of the oldest message that is due."),
    STATE := Metric("thresher.queue.state", "{queue}", "1 for the queue's state, else 0."),
    CAUSE := Metric("thresher.queue.cause", "{queue}", "1 for each cause in its account, else 0."),
    SINCE := Metric("thresher.queue.since", "s", "Unix time when its trouble began, or 0."),
    SUSPECTS := Metric("thresher.suspects", "{item}", "Items that fail alone, and are retried."),
)

OUTCOME_NAMES = ("handled", "dead", "discarded", "expired", "outdated", "retried", "paused")
BACKLOG_STATES = ("waiting", "running", "retrying", "scheduled", "deferred", "dead")
# Counting reads the whole store. A worker does it this often, or less if it takes over 2% of that.
BACKLOG_INTERVAL = 10.0

Attributes = dict[str, str]
PUBLISH = {"messaging.system.name": "thresher", "messaging.operation.name": "publish"}
PROCESS = {"messaging.system.name": "thresher", "messaging.operation.name": "process"}
DESTINATION = "messaging.destination.name"


class Metrics(Observer):
    """Attributes come from the code alone, never from a message, so series stay few."""

    def __init__(
        self,
        provider: MeterProvider | None,
        queues: Mapping[str, AnyHandler],
        status: Callable[[], Mapping[str, QueueStatus]],
    ) -> None:
        meter = get_meter("thresher", meter_provider=provider)
        self._provider = provider
        self._queues, self._status = queues, status
        self._sent = meter.create_counter(*SENT[:3])
        self._consumed = meter.create_counter(*CONSUMED[:3])
        self._outcomes = meter.create_counter(*OUTCOMES[:3])
        self._coalesced = meter.create_counter(*COALESCED[:3])
        self._probes = meter.create_counter(*PROBES[:3])
        self._publishing = _histogram(meter, PUBLISHING)
        self._processing = _histogram(meter, PROCESSING)
        self._size = _histogram(meter, SIZE)
        self._items = _histogram(meter, ITEMS)
        self._wait = _histogram(meter, WAIT)
        gauges = {
            BACKLOG: self._backlog, AGE: self._age, STATE: self._state,
            CAUSE: self._cause, SINCE: self._since, SUSPECTS: self._suspects,
        }  # fmt: skip
        for metric, read in gauges.items():
            meter.create_observable_gauge(metric.name, [read], metric.unit, metric.description)
        self._statuses: Mapping[str, QueueStatus] = {}
        self._count_at = self._stale_at = -math.inf
        _recorders.add(self)

    def published(self, copies: Mapping[str, int], seconds: float, error: str | None) -> None:
        failed = {"error.type": error} if error else {}
        self._publishing.record(seconds, PUBLISH | failed)
        self._count_sent(copies, failed)

    def settled(self, reports: Sequence[Report]) -> None:
        for report in reports:
            self._settled(report)

    def _settled(self, report: Report) -> None:
        lease, verdict = report.lease, report.settlement.verdict
        queue = {DESTINATION: lease.queue}
        ended = {"handled": verdict.handled, "dead": verdict.dead, "discarded": verdict.discarded}
        counts = {outcome: len(members) for outcome, members in ended.items()}
        if verdict.pause is not None or verdict.counted:
            left = len(lease.rows) - sum(counts.values())
            counts["retried" if verdict.pause is None else "paused"] = left
        for outcome, count in counts.items():
            if count:
                self._outcomes.add(count, queue | {"thresher.outcome": outcome})
        self._count_sent(Counter(draft.queue for draft in report.settlement.follow_ups), {})
        if report.size is not None:
            self._called(report, report.size, queue)

    def expired(self, handler: AnyHandler, scope: str, count: int) -> None:
        self._outcomes.add(count, {DESTINATION: handler.name, "thresher.outcome": "expired"})

    def outdated(self, handler: AnyHandler, count: int) -> None:
        self._outcomes.add(count, {DESTINATION: handler.name, "thresher.outcome": "outdated"})

    def rejected(self, letters: Sequence[DeadRow]) -> None:
        for queue, count in Counter(letter.queue for letter in letters).items():
            self._outcomes.add(count, {DESTINATION: queue, "thresher.outcome": "dead"})

    def flush(self, store: Store) -> None:
        clock = store.database.clock
        started = clock.monotonic()
        if started < self._count_at:
            return
        if self._count_at == -math.inf:
            self._start_at_zero()
        self._count_at = started + BACKLOG_INTERVAL
        self._statuses = self._status()
        rest = max(BACKLOG_INTERVAL, 50 * (clock.monotonic() - started))
        self._count_at, self._stale_at = started + rest, time.monotonic() + 3 * rest

    def _called(self, report: Report, items: int, queue: Attributes) -> None:
        lease, verdict = report.lease, report.settlement.verdict
        members = len(lease.rows)
        has_failed = verdict.error is not None and not verdict.handled
        failed = {"error.type": type(verdict.error).__name__} if has_failed else {}
        self._consumed.add(members, PROCESS | queue)
        self._processing.record(report.seconds, PROCESS | queue | failed)
        # Retries and probes would count a batch again, and make batches look small.
        first = [row for row in lease.rows if not row.attempts] if verdict.counted else []
        if first:
            self._size.record(members, queue)
            self._items.record(items, queue)
        for row in first:
            self._wait.record(max(0, lease.began_at - row.sort_time), queue)
        if lease.batch.probing or lease.batch.suspect or lease.kind is Kind.CANARY:
            self._probes.add(1, queue)
        if items < members and (handled := set(verdict.handled)):
            merged = sum(len(item) - 1 for item in lease.items if item[-1] in handled)
            self._coalesced.add(merged, queue)

    def _count_sent(self, copies: Mapping[str, int], failed: Attributes) -> None:
        for queue, count in copies.items():
            self._sent.add(count, PUBLISH | {DESTINATION: queue} | failed)

    def _start_at_zero(self) -> None:
        """Prometheus sees no increase in a series that begins with its first dead letter."""
        for name in self._queues:
            self._probes.add(0, {DESTINATION: name})
            self._coalesced.add(0, {DESTINATION: name})
            for outcome in OUTCOME_NAMES:
                self._outcomes.add(0, {DESTINATION: name, "thresher.outcome": outcome})

    def _fresh_statuses(self) -> Iterator[tuple[Attributes, QueueStatus]]:
        """Nothing once the store or the worker is gone: an old figure would look like health."""
        for recorder in list(_recorders):
            if recorder._provider is self._provider and time.monotonic() < recorder._stale_at:
                for name, status in recorder._statuses.items():
                    yield {DESTINATION: name}, status

    def _backlog(self, options: CallbackOptions) -> Iterator[Observation]:
        for queue, status in self._fresh_statuses():
            for state in BACKLOG_STATES:
                yield Observation(getattr(status, state), queue | {"thresher.state": state})

    def _age(self, options: CallbackOptions) -> Iterator[Observation]:
        for queue, status in self._fresh_statuses():
            yield Observation(status.oldest_age or 0.0, queue)

    def _state(self, options: CallbackOptions) -> Iterator[Observation]:
        for queue, status in self._fresh_statuses():
            for state in get_args(State):
                yield Observation(int(status.state == state), queue | {"thresher.state": state})

    def _cause(self, options: CallbackOptions) -> Iterator[Observation]:
        for queue, status in self._fresh_statuses():
            causes = {finding.cause for finding in status.account}
            for cause in get_args(Cause):
                yield Observation(int(cause in causes), queue | {"thresher.cause": cause})

    def _since(self, options: CallbackOptions) -> Iterator[Observation]:
        for queue, status in self._fresh_statuses():
            yield Observation(status.since.timestamp() if status.since else 0.0, queue)

    def _suspects(self, options: CallbackOptions) -> Iterator[Observation]:
        for queue, status in self._fresh_statuses():
            yield Observation(status.suspects, queue)


# A provider keeps only the first callback of a gauge, so that one reports for all of its apps.
_recorders: WeakSet[Metrics] = WeakSet()


def _histogram(meter: Meter, metric: Metric) -> Histogram:
    return meter.create_histogram(*metric[:3], explicit_bucket_boundaries_advisory=metric.buckets)
