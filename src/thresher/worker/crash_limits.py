"""Narrowing down which call kills a process.

A batch that has been under several crashes may run only beside few other calls, in any handler.
"""

import math
from collections.abc import Iterable, Sequence

from thresher.worker.call import Call
from thresher.worker.call_queue import CallQueue


class CrashLimits:
    def __init__(self, queues: Iterable[CallQueue], most_calls: int | None) -> None:
        self.is_exact = True  # or else other lanes may be leasing calls that cannot be counted yet
        self._queues = list(queues)
        self._most_calls = most_calls or math.inf
        self._running: dict[Call, int] = {}
        self._awaited: tuple[str, int] | None = None

    def __bool__(self) -> bool:
        return bool(self._running or self._awaited)

    def held(self) -> float:
        """How many calls the process has."""
        return sum([len(calls.leased) for calls in self._queues]) if self.is_exact else math.inf

    def room_for(self, queue: str, ended: Sequence[Call]) -> float:
        """How many more calls the process may hold after an exchange that settles these."""
        most, awaited = self._most_calls, self._awaited
        if not (self or most < math.inf):
            return most
        most = min([most, *(its for call, its in self._running.items() if call not in ended)])
        if awaited:
            most = min(most, awaited[1] if awaited[0] == queue else 0)
        return most if most == math.inf else max(0, most - self.held() + len(ended))

    def await_room(self, queue: str, most_calls: int) -> None:
        """No other queue leases until this one has had the room."""
        self._awaited = queue, most_calls

    def had_room(self, queue: str) -> bool:
        """Ends the queue's wait for room, and says whether it had one.

        The room may go unused, for another worker may have taken the batch meanwhile.
        """
        if was_awaited := bool(self._awaited and self._awaited[0] == queue):
            self._awaited = None
        return was_awaited

    def add(self, call: Call, most_calls: int) -> None:
        self._running[call] = most_calls

    def remove(self, calls: Iterable[Call]) -> None:
        for call in calls if self._running else ():
            self._running.pop(call, None)
