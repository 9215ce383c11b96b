"""What a worker asks of a claim, and the three ways in which a claim answers."""

from collections.abc import Container, Sequence
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from msgspec import Struct

from thresher.core.messages import FRONT, Position
from thresher.core.policy.state import Lease

MAX_ROWS = 5_000  # read in one round of claims, unless one batch needs more
START_WITHIN = 1.0  # or else a call that was leased ahead goes back
MAX_BYTES_AHEAD = 16 * 2**20


class Claimant(NamedTuple):
    id: str
    lease: float
    random: Random


class Turn(NamedTuple):
    """The lines of one priority that are to be claimed from, in order."""

    priority: int
    # By scope, where to read ready rows from. None if the next call is probably no new batch.
    heads: dict[str, Position | None]
    calls_each: int
    trusted: Container[str] = ()  # the scopes whose calls this worker has lately seen pass
    eager: bool = False  # a lower priority has a call due


class Leased(Struct, gc=False):
    leases: Sequence[Lease]
    more: bool = True  # the line may have another call at once
    head: Position | None = None  # for its next turn
    bytes: int = 0
    most_calls: int | None = None  # while this runs, the process may hold no more


class Reason(Enum):
    NOT_DUE = auto()  # as a scan can tell too
    FILLING = auto()  # its rows make no full batch, though there may be enough of them
    TENANT_LIMIT = auto()
    LIMIT = auto()  # this holds for the handler's other lines too
    BREAKER = auto()  # so does the handler's breaker or throttle, for most of them
    NO_SLOT = auto()  # its next call may not be leased ahead
    CROWDED = auto()  # its next call has been under crashes, and must run beside fewer


class Wait(Struct, gc=False):
    reason: Reason
    seconds: float = 0
    newest: float | None = None  # with FILLING, when the last of those rows arrived
    most_calls: int = 0  # with CROWDED


class AskAgain(Struct, gc=False):
    """There was work to do first, such as blocking rows or discarding them."""

    head: Position | None = FRONT


Answer = Leased | Wait | AskAgain


class Room(Struct):
    """How many calls a worker will take."""

    slots: int  # to start at once
    ahead: int = 0  # to wait for a slot
    running: float = 0  # the calls that its process holds already
    busy: Container[str] = ()  # scopes that must not be leased ahead
    bytes: int = 0
    least_age: float = 0  # of a message that is leased ahead

    @property
    def is_used_up(self) -> bool:
        return self.slots + self.ahead <= 0

    def take(self, answer: Answer) -> None:
        if isinstance(answer, Leased):
            count = len(answer.leases)
            ahead = sum([lease.start_by is not None for lease in answer.leases])
            self.slots, self.ahead = max(0, self.slots - count + ahead), self.ahead - ahead
            self.running += count
            self.bytes += answer.bytes
        if not isinstance(answer, AskAgain) and answer.most_calls:
            self.slots = self.ahead = 0
        needs_slot = isinstance(answer, Wait) and answer.reason is Reason.NO_SLOT
        if needs_slot or self.bytes > MAX_BYTES_AHEAD:
            self.ahead = 0
