"""What the failure policy remembers. The stores keep `Batch` and `Health` as JSON."""

import hashlib
from enum import Enum, auto

from msgspec import Struct, field

from thresher.core.messages import Row

# An item is the `seq`s of its members.
Members = list[int]


class Batch(Struct, omit_defaults=True):
    """Items that were leased together, and how far their probe has come."""

    root: str
    items: list[Members]
    whole: bool = True  # no item has left
    failures: int = 0  # of the whole batch, before the probe
    probing: bool = False
    failed: int = 0  # the first `failed` items are what remains of a call that failed
    stride: int = 0  # items to try while `failed` is 0; 0 is all of them
    gap: int | None = None  # items passed since the last one that failed alone
    blame: int = 0  # failures of a single item, each after a pass in its scope
    suspect: bool = False
    tick: int = 0  # the scope's `tick` after the last failure
    by_chance: bool = False  # that failure was not part of a long run
    failing_since: float | None = None  # when `give_up_after` began to run
    solo: bool = False  # its process once died, so it runs with no other call beside it
    due_at: float = 0


class Kind(Enum):
    """The kinds of call. The first four take turns, in this order."""

    FRESH = "fresh"  # a new batch
    RESUME = "resume"  # a retry, or the next step of a probe
    SUSPECT = "suspect"  # a suspect, after a pass in its scope
    SCOUT = "scout"  # one item, to tell an outage from bad messages
    RECHECK = "recheck"  # a suspect, on a timer
    OVERDUE = "overdue"  # a suspect's last chance
    RECOVER = "recover"  # no call: the judgement of one whose worker is gone


class Health(Struct, omit_defaults=True):
    """How the calls of a scope, or of a whole handler, have lately gone."""

    # A logical clock: wall time cannot order two calls on different machines.
    tick: int = 0  # failures ever
    proof: int = 0  # the latest `tick` at which a call began that then handled something
    flakiness: float = 0  # the recent share of passes that followed a failure of the same items
    # Since the last pass:
    failures: int = 0
    scouts: int = 0
    paced: int = 0
    failing: list[str] = field(default_factory=list)  # a handler's first few failing scopes
    down: bool = False
    next_try: float = 0
    newest_tried: float = 0
    paused_until: float = 0
    scouting: bool = False  # scouts pass, and so far nothing else has
    turn: Kind = Kind.FRESH
    error: str | None = None


class Lease(Struct):
    """The right to make one call, and all that is needed to judge it."""

    id: str
    queue: str
    scope: str
    kind: Kind
    batch: Batch
    count: int  # the call takes the batch's first `count` items
    rows: list[Row]  # their members, in queue order
    keys: dict[int, str]  # under `order_by`, the keys of all the batch's members
    began_at: float
    tick: int
    proven: bool  # since the batch last failed, another call began and handled something
    flakiness: float
    hung: bool = False  # with RECOVER: the call was seen to outlast its timeout

    @property
    def items(self) -> list[Members]:
        return self.batch.items[: self.count]

    @property
    def call_id(self) -> str:
        """The same for the same members of the same batch."""
        if self.batch.whole and self.count == len(self.batch.items):
            return self.batch.root
        members = f"{self.batch.root}{[row.seq for row in self.rows]}"
        return hashlib.blake2b(members.encode(), digest_size=16).hexdigest()


class Signal(Enum):
    """What a call shows about its scope."""

    NOTHING = auto()
    PASSED = auto()
    RECOVERED = auto()  # items passed that had failed
    FAILED = auto()


class Death(Struct):
    error: BaseException | str
    reason: str


class Verdict(Struct):
    """The fate of every member of a batch after one call."""

    signal: Signal = Signal.NOTHING
    counted: bool = True  # whether the call adds to its members' attempts
    error: BaseException | None = None
    handled: list[int] = field(default_factory=list)
    discarded: list[int] = field(default_factory=list)
    dead: dict[int, Death] = field(default_factory=dict)
    retry: dict[int, float] = field(default_factory=dict)  # when each is due
    backoff_until: float | None = None  # of retries that a drain sits out, as it does attempts
    requeued: list[int] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    pause: float | None = None
    pause_all: bool = False
