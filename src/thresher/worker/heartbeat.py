"""Renews a worker's leases, and frees those of workers that have stopped renewing."""

import threading
from collections.abc import Callable

from thresher.core.errors import StoreError
from thresher.core.policy.state import Role
from thresher.core.policy.throttling import MAX_WAIT
from thresher.stores.admin import pausing
from thresher.stores.queue import batches, leases
from thresher.worker.context import Contact, WorkerContext
from thresher.worker.dispatcher import Dispatcher

SLOWEST_BEAT = 2.0


class Heartbeat:
    """It runs on a thread of its own, so a handler that blocks the event loop keeps its lease."""

    def __init__(
        self, context: WorkerContext, dispatcher: Dispatcher, wake: Callable[[], None]
    ) -> None:
        self.interval = min(context.lease / 4, SLOWEST_BEAT)
        self.is_answered = False  # the store has taken the last beat
        self.due_apart: list[str] = []  # the queues that need a process of `Role.APART` now
        self._context = context
        self._dispatcher = dispatcher
        self._wake = wake
        self._database = context.store.database
        self._from_the_future: set[tuple[str, str]] = set()

    def beat(self) -> None:
        """What has kept this worker from the store may have kept the others too, so after a gap
        they get time to renew. So they do after a jump of the store's clock. A worker that is
        starting assumes a gap, unless it carries on the contact of those before it."""
        context, database = self._context, self._database
        went_back = self._end_waits_from_the_future()  # first: its last beat may be the only sign
        stored_at = self.renew()
        now, before = database.clock.monotonic(), context.contact
        since, offset = now, stored_at - now
        if before and max(now - before.last, abs(offset - before.offset)) <= context.lease / 2:
            since = before.since
        context.contact = Contact(now, since, offset)
        # With one writer there is no connection to make anew, only a lock to wait for.
        patience = 2 * self.interval if database.one_writer else context.lease
        reaped = now >= since + patience and leases.reap(database)
        if self.release_unknown() or reaped or went_back:
            self._wake()
        self._tell_lost_calls()
        if context.mode.role is not Role.ALL:
            self.due_apart = batches.queues_due_apart(database, context.queues)
        self.is_answered = True

    def renew(self) -> float:
        context = self._context
        return leases.renew(
            self._database, context.id, context.queues, context.lease, context.phase
        )

    def release_unknown(self) -> bool:
        return leases.release_unknown(self._database, self._context.id, self._dispatcher.lease_ids)

    def _tell_lost_calls(self) -> None:
        if running := [call for call in self._dispatcher.calls() if call.running_since is not None]:
            with self._database.read_indexed() as tx:
                owned = set(leases.owned(tx, self._context.id))
            for call in running:
                call.is_lost = call.lease.id not in owned

    def _missed_a_beat(self) -> None:
        """Cut off for a whole lease, it must assume that another worker has its calls. With one
        writer, whatever keeps it from the store, such as its own handler, keeps them all."""
        self.is_answered, database, contact = False, self._database, self._context.contact
        silence = database.clock.monotonic() - (contact.last if contact else 0)
        if silence > self._context.lease and not database.one_writer:
            for call in self._dispatcher.calls():
                call.is_lost = True

    def _end_waits_from_the_future(self) -> bool:
        """Backoffs and pauses that were set before the store's clock went back end too late.

        The signs are in the store, since the worker that set them may be gone. A sign counts again
        as it goes, because a call that was leased then reckons its own backoff from that time.
        """
        signs = leases.from_the_future(self._database, MAX_WAIT)
        queues = {queue for _, queue in signs ^ self._from_the_future}
        for queue in sorted(queues):
            pausing.try_now(self._database, queue, None)
        self._from_the_future = signs
        return bool(queues)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(self.interval):
            try:
                self.beat()
            except StoreError:  # the worker's own loop reports it
                self._missed_a_beat()
