"""Narrowing down which call kills a process.

A batch that has been under several crashes may run only beside few other calls, in any handler.
"""

import math
from collections.abc import Iterable

from thresher.worker.call import Call


class CrashLimits:
    def __init__(self) -> None:
        self._running: dict[Call, int] = {}
        self._awaited: tuple[str, int] | None = None

    def __bool__(self) -> bool:
        return bool(self._running or self._awaited)

    def most_calls(self, queue: str, ended: list[Call]) -> float:
        """How many calls the process may hold after this queue's exchange, which settles these."""
        limits = [most for call, most in self._running.items() if call not in ended]
        if self._awaited:
            limits.append(self._awaited[1] if self._awaited[0] == queue else 0)
        return min(limits, default=math.inf)

    def await_room(self, queue: str, most_calls: int) -> None:
        """No other queue leases until this one has had the room."""
        self._awaited = queue, most_calls

    def had_room(self) -> None:
        """Whether or not it was used: another worker may have taken the batch meanwhile."""
        self._awaited = None

    def add(self, call: Call, most_calls: int) -> None:
        self._running[call] = most_calls

    def remove(self, calls: Iterable[Call]) -> None:
        for call in calls if self._running else ():
            self._running.pop(call, None)
