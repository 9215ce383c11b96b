"""How many of a process's threads each handler may use.

A share is a number of slots, and a lane leases by its slots. So no call is leased that would then
wait for a thread, out of the reach of other workers.
"""

from collections.abc import Container, Iterable, Sequence

from thresher.worker.call_queue import CallQueue


class ThreadShares:
    def __init__(self, threads: int, queues: Iterable[CallQueue]) -> None:
        self._queues = [calls for calls in queues if calls.handler.takes_thread]
        concurrencies = [calls.handler.concurrency for calls in self._queues]
        self.total = max([threads, *concurrencies])
        self.are_short = sum(concurrencies) > self.total  # or else each keeps its `concurrency`

    def share_out(self, serving: Sequence[CallQueue], leasing: Container[CallQueue]) -> None:
        """Those with calls get equal shares, as far as they need them, and as threads come free.
        What is left goes to those that are about to be served. Each has one slot in any case.

        Queues in `leasing` are with the store, and may fill the slots that they had.
        """
        used = {
            calls: max(
                calls.threads,
                calls.slots if calls in leasing else min(calls.slots, len(calls.leased)),
            )
            for calls in self._queues
            if calls.leased or calls in leasing
        }
        free, unshared = self.total - sum(used.values()), self.total
        slots: dict[CallQueue, int] = {}

        def grant(calls: CallQueue, wanted: int) -> None:
            nonlocal free
            has = max(used.get(calls, 0), slots.get(calls, 0))
            slots[calls] = max(1, min(wanted, has + max(0, free)))
            free -= max(0, slots[calls] - has)

        for number, calls in enumerate(sorted(used, key=_needed)):
            share = min(_needed(calls), max(1, unshared // (len(used) - number)))
            unshared -= share
            grant(calls, share)
        for calls in serving:
            if calls.handler.takes_thread and not (calls.is_behind and calls in used):
                grant(calls, calls.handler.concurrency)
        for calls, count in slots.items():
            calls.resize(count)


def _needed(calls: CallQueue) -> int:
    """With no slot to spare, a lane would not look for new messages."""
    most = calls.handler.concurrency
    return most if calls.is_behind else min(most, len(calls.leased) + 1)
