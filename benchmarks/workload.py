"""The message that every system carries, and the handler that checks each one arrives."""

import resource
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import msgspec

SIZE = 500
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
    """Counts each message's deliveries, and times the calls."""

    def __init__(self, count: int) -> None:
        self.seen = bytearray(count)
        self.handled = self.calls = 0
        self._first_at = self._last_at = 0.0
        self._first_size = 0
        self._done = threading.Event()

    def handle(self, items: Sequence[Event]) -> None:
        seen = self.seen
        for item in items:
            seen[item.number] += 1
        self._last_at = time.monotonic()
        if not self.handled:
            self._first_at, self._first_size = self._last_at, len(items)
        self.calls += 1
        self.handled += len(items)
        if self.handled >= len(seen):
            self._done.set()

    def wait(self) -> None:
        self._done.wait()

    def finished(self) -> bool:
        return self._done.is_set()

    def verify(self) -> None:
        check(bytes(self.seen).count(1), len(self.seen), "messages handled exactly once")

    def rate_between_calls(self) -> float:
        return (self.handled - self._first_size) / (self._last_at - self._first_at)


class PoisonError(Exception):
    pass


class PoisonedTally(Tally):
    """Fails each call that holds the poison, and gives a worker a fixed time to cope."""

    PATIENCE = 1.5

    def __init__(self) -> None:
        super().__init__(SIZE)
        self._deadline = 0.0

    def handle(self, items: Sequence[Event]) -> None:
        if any(item.number == POISON for item in items):
            self.calls += 1
            raise PoisonError
        super().handle(items)

    def wait(self) -> None:
        time.sleep(self.PATIENCE)

    def finished(self) -> bool:
        self._deadline = self._deadline or time.monotonic() + self.PATIENCE
        return time.monotonic() > self._deadline

    def outcome(self, left: int, dead: int = 0) -> dict[str, object]:
        handled = [number for number, times in enumerate(self.seen) if times]
        return {"calls": self.calls, "handled": handled, "left": left, "dead": dead}


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would count the memory of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
