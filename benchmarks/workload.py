"""The message that every system carries, and the handler that checks each one arrives."""

import resource
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

import msgspec

SIZE = 500
SMALL_TENANT = 3
ACCOUNTS = 10_000
POISON = 250


@dataclass
class Event:
    """About 95 bytes as JSON."""

    number: int
    account: int
    kind: str
    amount: float
    at: float


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Event).decode


@dataclass
class Place:
    """Where one measurement keeps its messages. `name` is its stream or queue on a broker."""

    name: str
    sqlite: str = ""
    postgres: str = ""
    redis: str = ""
    rabbitmq: str = ""

    @property
    def store(self) -> str:
        return self.postgres or f"sqlite:///{self.sqlite}"


def events(count: int, first: int = 0) -> Iterator[Event]:
    random = Random(first).random
    for number in range(first, first + count):
        yield Event(number, int(random() * ACCOUNTS), "invoice.paid", 129.95, time.time())


def check(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what}: {found}, expected {expected}")


class Tally:
    """Counts each message's deliveries, and times the calls.

    Threads may share it. It takes no lock, since threads that queue for one would slow the system
    being measured: each message has a byte of its own, and each call makes one atomic append.
    """

    def __init__(self, count: int) -> None:
        self.seen = bytearray(count)
        self._calls: list[tuple[float, int]] = []  # when each ended, and its size

    def handle(self, items: Sequence[Event]) -> None:
        seen = self.seen
        for item in items:
            seen[item.number] += 1
        self._calls.append((time.monotonic(), len(items)))

    @property
    def calls(self) -> int:
        return len(self._calls)

    @property
    def handled(self) -> int:
        return sum(size for _, size in self._calls)

    def wait(self) -> None:
        while not self.finished():
            time.sleep(0.05)

    def finished(self) -> bool:
        return self.seen.find(b"\0") < 0

    def verify(self) -> None:
        check(bytes(self.seen).count(1), len(self.seen), "messages handled exactly once")
        # Two threads that had the same message at once may have raised its byte only once.
        check(max(0, self.handled - len(self.seen)), 0, "repeats")

    def rate_between_calls(self, start: float = 0, end: float = 1) -> float:
        """The rate over a part of the run, given as shares of its messages."""
        times, sizes = zip(*sorted(self._calls), strict=True)
        totals = list(accumulate(sizes))
        first, last = (bisect_left(totals, share * totals[-1]) for share in (start, end))
        return (totals[last] - totals[first]) / (times[last] - times[first])


class PoisonError(Exception):
    pass


class PoisonedTally(Tally):
    """Fails each call that holds the poison, and gives a worker a fixed time to cope."""

    PATIENCE = 1.5

    def __init__(self) -> None:
        super().__init__(SIZE)
        self._deadline = 0.0
        self._failures = 0

    def handle(self, items: Sequence[Event]) -> None:
        if any(item.number == POISON for item in items):
            self._failures += 1
            raise PoisonError
        super().handle(items)

    def wait(self) -> None:
        time.sleep(self.PATIENCE)

    def finished(self) -> bool:
        self._deadline = self._deadline or time.monotonic() + self.PATIENCE
        return time.monotonic() > self._deadline

    def outcome(self, left: int, dead: int = 0) -> dict[str, object]:
        handled = [number for number, times in enumerate(self.seen) if times]
        calls = self.calls + self._failures
        return {"calls": calls, "handled": handled, "left": left, "dead": dead}


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would count the memory of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
