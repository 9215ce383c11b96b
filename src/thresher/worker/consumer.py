"""Copies one source into the store: fetch, store, and only then acknowledge."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from thresher.core.errors import StoreError, error_text, printable
from thresher.core.intake import Intake
from thresher.core.messages import DeadRow
from thresher.core.sources import Reader, Record
from thresher.stores.sources import intake as sources
from thresher.stores.sources import receipts
from thresher.stores.sources.intake import SourceState
from thresher.worker.context import WorkerContext
from thresher.worker.hook import through_hook
from thresher.worker.records import Repeats, fields, log

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

FIRST_FETCH = 500
LARGEST_FETCH = 2_000
FETCH_BYTES = 16 * 2**20
WAIT = 0.2  # for a record; also how soon a consumer sees that it is to stop
SHORT_WAIT = 0.02
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 15.0
STEADY = 3.0  # an idle connection that has lasted this long ends the backoff
STORE_RETRY = 0.5
STAGGER = (0.1, 0.5)  # the least and the most that a worker's first fetch is put off
COUNT_LIFE = 1.0  # an older count of the store is good for one more fetch
PURGE_INTERVAL = 60.0
SLOWEST_REPORT = 2.0
# A drain leaves a broker that has failed this often in a row, over at least this many seconds.
DRAIN_TRIES = 3
DRAIN_PATIENCE = 1.0
# Beyond two leases, how long a drain waits for records that another consumer holds.
DRAIN_STALL = 15.0


class _Stopped(Exception):
    """The worker is stopping, and the store is away."""


class SourceConsumer:
    """`run` takes a thread of its own. `wake` tells the worker to look at the store."""

    def __init__(
        self,
        context: WorkerContext,
        intake: Intake,
        wake: Callable[[], None],
        stop: threading.Event,
    ) -> None:
        self.finished = False
        self.gave_up = False  # a drain has left the source short of its end
        self._context = context
        self._intake = intake
        self._source = intake.source
        self._redelivery_time = 2 * context.lease + PURGE_INTERVAL
        self._alone = intake.ordered and not intake.source.partitioned
        self._wake = wake
        self._stop = stop
        self._state: SourceState = "stopped"
        self._error: str | None = None
        self._reported: tuple[SourceState, float] = ("stopped", -math.inf)
        self._failures = 0
        self._failing_since = 0.0
        self._fetch_size = FIRST_FETCH
        self._allowance = 0  # how many more may be stored before the store is counted again
        self._count_at = self._count_lapses_at = self._trim_at = 0.0
        self._storing = False
        self._repeats = Repeats()

    def run(self) -> None:
        try:
            with suppress(_Stopped):
                self._stagger()
                while not self._stop.is_set() and not self._attempt():
                    pass
            with suppress(StoreError):
                self._save("stopped")
        finally:
            self._repeats.sum_up(math.inf)
            self.finished = True
            self._wake()

    def is_full(self) -> bool:
        """If so, the worker has been woken for all that filled the store."""
        return self._count_room() <= 0 and not self._storing

    def _stagger(self) -> None:
        """A call that killed the last worker runs again as this one starts. A fetch that always
        came at the same moment could be cut short every time, until the broker dropped it."""
        if self._source.counts_deliveries and self._with_store(self._was_read_before):
            self._stop.wait(self._context.random.uniform(*STAGGER))

    def _was_read_before(self) -> bool:
        name = self._source.name
        with self._context.store.database.read() as tx:
            return sources.read_sources(tx, [name])[name].seen_at is not None

    def _attempt(self) -> bool:
        """Read through one connection. Says whether a drain is done with this source."""
        try:
            reader = self._source.open(self._context.lease, self._alone)
            try:
                done = self._read(reader)
                if self._state != "standby":
                    with suppress(Exception):  # then the broker delivers them again
                        self._store_sent_ahead(reader)
                return done
            finally:
                with suppress(Exception):
                    reader.close()
        except _Stopped:
            raise
        except Exception as error:
            return self._failed(error)

    def _read(self, reader: Reader) -> bool:
        draining = self._context.mode.draining
        opened_at = unbroken_since = moved_at = checked_at = time.monotonic()
        has_fetched = False
        while not self._stop.is_set():
            limit = self._with_store(self._limit)
            records: Sequence[Record] = ()
            if self._with_store(self._take_turn, limit):
                has_fetched = True
                records = reader.fetch(limit, SHORT_WAIT if draining or not limit else WAIT)
                if records:
                    self._store(records)
                reader.acknowledge()
            elif has_fetched:  # another worker took over: give back what the broker has sent
                return False
            else:
                reader.fetch(0, WAIT)  # keeps the connection alive
            self._succeeded(bool(records) or time.monotonic() > opened_at + STEADY)
            now = time.monotonic()
            self._repeats.sum_up(now)
            if not limit or self._state != "reading":
                unbroken_since = now
            elif now > unbroken_since + self._redelivery_time:
                unbroken_since = now  # whatever was to be delivered again has been
                self._purge()
            if records and now >= self._trim_at:  # back-pressure may break every run of reading
                self._trim_at = now + PURGE_INTERVAL
                self._trim()
            if not draining:
                continue
            if records or self._state != "reading":
                moved_at = now
            if len(records) < limit or now > checked_at + 1:
                checked_at = now
                if reader.caught_up():
                    self._purge()
                    return True
            if now > moved_at + 2 * self._context.lease + DRAIN_STALL:
                return self._give_up("its records are held by another consumer")
        return False

    def _store_sent_ahead(self, reader: Reader) -> None:
        """Give nothing back on a clean stop: some brokers drop what comes back too often."""
        while records := reader.fetch(0, SHORT_WAIT):
            self._store(records)
            reader.acknowledge()
        reader.acknowledge()

    def _store(self, records: Sequence[Record]) -> None:
        self._storing = True
        try:
            while True:
                with suppress(receipts.Overtaken):
                    self._store_new(records)
                    break
            self._wake()
        finally:
            self._storing = False
        self._wake()  # a drain may have looked just now
        size = sum([len(record.body) for record in records]) / len(records)
        self._fetch_size = max(1, min(LARGEST_FETCH, int(FETCH_BYTES / (size + 1))))

    def _store_new(self, records: Sequence[Record]) -> None:
        context, database, handlers = (
            self._context,
            self._context.store.database,
            self._intake.handlers,
        )
        records, fresh = self._with_store(receipts.sift, database, self._source.name, records)
        taken = self._intake.take(records)
        now = self._with_store(context.store.now) if taken.letters else 0
        for at, (dedupe_key, row) in enumerate(taken.letters):
            row.sent_at = row.failed_at = row.sort_time = now
            taken.letters[at] = dedupe_key, through_hook(context, handlers[row.queue], [row])[0]
        dead = self._with_store(
            sources.store_records, database, handlers, taken, fresh, context.recording
        )
        self._allowance -= len(taken.drafts)
        if dead:
            for observer in context.observers:
                observer.rejected(dead)
            self._tell_dead(dead[0], len(dead))

    def _tell_dead(self, first: DeadRow, count: int) -> None:
        name, kind = self._source.name, first.error_type
        topic = printable(f"dead messages from {name} ({kind})")
        if self._repeats.allow(first.queue, topic, first.id, time.monotonic(), count=True):
            # As elsewhere, with a hook only the letters hold an error's text.
            cause = kind if self._context.hook else f"{kind}: {first.error}"
            log.warning(
                "%s: %d dead, the first for %s", name, count, printable(cause),
                extra=fields(first.queue, first.scope, message_id=first.id),
            )  # fmt: skip

    def _purge(self) -> None:
        with suppress(StoreError):
            receipts.purge(self._context.store.database, self._source.name)

    def _trim(self) -> None:
        with suppress(StoreError):
            receipts.trim(self._context.store.database, self._source.name, self._redelivery_time)

    def _limit(self) -> int:
        """How many records to ask for. Counting the store is a scan, so it is done seldom."""
        # A broker may have sent a fetch or two ahead, so a fetch is small beside `max_pending`.
        step = min(self._fetch_size, math.ceil(self._source.max_pending / 10))
        now = time.monotonic()
        if now > self._count_lapses_at:  # others may have filled the store since
            self._allowance = min(self._allowance, step)
        if self._allowance < step and now >= self._count_at:
            room = self._count_room()
            rest = 20 * (time.monotonic() - now)
            # Other sources and workers see the same room, so each takes a part of it.
            self._allowance = min(room, max(2 * step, room // 10))
            self._count_lapses_at = now + max(rest, COUNT_LIFE)
            if room < step:
                self._count_at = now + min(rest, 2)
        return max(0, min(step, self._allowance))

    def _count_room(self) -> int:
        most = self._source.max_pending
        return most - self._context.store.count_pending(list(self._intake.handlers), most)

    def _take_turn(self, limit: int) -> bool:
        """Report in, and say whether this worker may fetch."""
        wanted: SourceState = "reading" if limit else "full"
        last, at = self._reported
        age = time.monotonic() - at
        # A store that hovers at its limit must not cost a write for every fetch.
        changed = wanted != last and (age > WAIT or last not in ("reading", "full"))
        if changed or age > min(self._context.lease / 4, SLOWEST_REPORT):
            self._save(wanted)
        return self._state != "standby"

    def _save(self, state: SourceState) -> None:
        context, name = self._context, self._source.name
        self._state = sources.report(
            context.store.database, name, context.id, state, self._error, self._alone
        )
        self._reported = state, time.monotonic()

    def _with_store(self, operation: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Hold on to what was fetched: some brokers drop a record that comes back too often."""
        while True:
            try:
                return operation(*arguments)
            except StoreError as error:
                log.debug("%s: waiting for the store: %s", self._source.name, printable(str(error)))
                if self._stop.wait(STORE_RETRY):
                    raise _Stopped from None

    def _succeeded(self, steadily: bool) -> None:
        if self._error:
            self._error, self._reported = None, ("down", -math.inf)
        if self._failures and steadily:
            self._failures = 0
            log.info("%s: is back.", self._source.name)

    def _failed(self, error: Exception) -> bool:
        text = printable(f"{type(error).__name__}: {error_text(error)}".removesuffix(": "))
        if not self._failures:
            self._failing_since = time.monotonic()
            log.error("%s: cannot be read. The worker keeps trying. %s", self._source.name, text)
        self._failures, self._error = self._failures + 1, text
        with suppress(StoreError):
            self._save("down")
        patient = time.monotonic() < self._failing_since + DRAIN_PATIENCE
        if self._context.mode.draining and self._failures >= DRAIN_TRIES and not patient:
            return self._give_up(text)
        backoff = min(FIRST_BACKOFF * 2.0 ** min(self._failures - 1, 10), MAX_BACKOFF)
        self._stop.wait(backoff * self._context.random.uniform(0.75, 1))
        return False

    def _give_up(self, reason: str) -> bool:
        log.error("%s: was not read to its end: %s", self._source.name, reason)
        self.gave_up, self._error = True, reason
        return True
