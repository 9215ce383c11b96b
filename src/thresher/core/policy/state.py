"""What the policy is given, and what it remembers. `Batch` and `Health` are stored as JSON."""

import hashlib
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from random import Random
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from thresher.core.allowance import Charge
from thresher.core.endings import Recording
from thresher.core.handlers import AnyHandler
from thresher.core.messages import Members, Row
from thresher.core.rules import Death, Method, Rule

# A worker holds thousands of these records. Sharing their empty parts spares the garbage collector.
_NONE: Mapping[int, Any] = MappingProxyType({})

# `resume` is the only end of a pause that lasts until this time.
FOREVER = 1e11
# Stands for the error of an item that was given to `Outcome.retry`.
RETRIED = "Outcome.retry"


class Role(Enum):
    """Which calls a worker makes. The number is the `apart` of the batches that it passes over."""

    ALL = -1  # with no supervisor, or in a drain. A batch that runs apart holds up the others.
    APART = 0  # only those of batches that run apart, in a process that was started for them
    COMMON = 1  # all the others


class Mode(NamedTuple):
    draining: bool = False
    give_up: bool = False
    started_at: float = 0
    skip_retry_for: bool = False  # as in a drain of the pytest harness
    role: Role = Role.ALL


class Policy(NamedTuple):
    """What the user chose, for one handler in one worker."""

    handler: AnyHandler
    rules: tuple[Rule, ...]  # the handler's, then the app's
    mode: Mode
    max_attempts: int | None = None  # the handler's, or else the app's
    recording: Recording = Recording()

    @property
    def retry_for(self) -> float:
        return 0 if self.mode.skip_retry_for else self.handler.probe.retry_for

    @property
    def bisects(self) -> bool:
        return self.handler.probe.method is Method.BISECT

    @property
    def patient(self) -> bool:
        """Whether an item that fails alone may wait, and calls may be held back."""
        return (self.bisects or self.retry_for > 0) and not self.mode.give_up


class Suspicion(Struct, frozen=True, omit_defaults=True):
    """The record of an item that has failed alone. It follows the item from batch to batch."""

    since: float
    error: str  # its signature
    failures: int = 0  # times that it has failed alone
    retries: int = 0  # those of them up to its last `Outcome.retry`. They use none of `attempts`.
    retry_from: float | None = None  # when `retry_for` began to run; None while it looks transient
    singled_out_at: float | None = None  # since when it is known to fail while other calls pass
    saw_pass: bool = False  # a call has passed since it began to fail
    due_at: float | None = None  # its next try
    dead_at: float = 0  # once it is a suspect: from when a failure kills it, if nothing changes
    spared: bool = False  # it has outlived such a time, because something did change
    reported: bool = False  # by an `Outcome`, so it need not run alone for its fate to be known
    recovered_at: float = 0  # when its error last went away for other items, if ever
    crashes: int = 0  # times that it was set aside for ending its worker
    size: int = 0
    weight: float = 0

    @property
    def is_retried(self) -> bool:
        """Whether it has had no error since `Outcome.retry`, also if a newer value inherits it."""
        return self.retries >= max(self.failures, 1)


class Retrying(Struct, frozen=True, omit_defaults=True, tag="retrying"):
    """The stage in which each call takes all of a batch's items. A new batch starts here."""

    failures: int = 0
    by_rule: bool = False  # a `.retry()` rule is timing them
    unchanged: bool = False  # its items are just those that failed, so a pass is a recovery
    deferred: bool = False  # its last call has put it aside, with `Outcome.defer`


class Probing(Struct, frozen=True, omit_defaults=True, tag="probing"):
    """The stage in which each call takes some of a batch's items, to find the bad ones."""

    failed: int = 0  # the first `failed` items are what remains of a call that failed
    passed: int = 0  # the items of that call that have passed since
    stride: int = 0  # items to try while `failed` is 0; 0 is all of them
    gap: int | None = None  # items passed since the last one that failed alone
    retest: bool = False  # once any call passes, all the items get one more try together
    tentative: bool = False  # it starts over if its error turns out to be a rate limit's


class Suspect(Struct, frozen=True, omit_defaults=True, tag="suspect"):
    """The stage in which what has failed alone is set aside, until it is due or is woken."""

    soon_at: float = 0  # when it is due if another message recovers from its error
    pass_at: float | None = None  # the same for a pass in its scope, if it has yet to see one


class Deferral(Struct, frozen=True, omit_defaults=True):
    """What `Outcome.defer` has left with a batch. Its retries and parts keep it."""

    since: float
    checkpoint: str = "null"  # as JSON


class Batch(Struct, frozen=True, omit_defaults=True, gc=False):
    """Items that were leased together. The package's docstring says how `stage` changes."""

    root: str
    items: list[Members]
    due_at: float = 0
    count: int = 0  # how many items its running call has taken, from the left
    priority: int = 0
    whole: bool = True  # no item has left
    canary: bool = False
    crashes: int = 0  # workers that have died under it
    error: str = ""  # the signature of its last failure, unless a rule explained that
    failure_seq: int = 0  # the scope's, at that failure
    failing_since: float | None = None  # when `give_up_after` began to run
    suspicions: Mapping[int, Suspicion] = _NONE  # by an item's last member
    stage: Retrying | Probing | Suspect = Retrying()
    deferral: Deferral | None = None
    deferring: Deferral | None = None  # what its running call has committed, for the items it took

    @property
    def members(self) -> list[int]:
        return [seq for item in self.items for seq in item]

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.stage, Retrying) and self.stage.deferred

    @property
    def runs_apart(self) -> bool:
        """From other calls, to find which one ends its process. A first crash may be chance."""
        return self.crashes > 1

    @property
    def retrying(self) -> Retrying | None:
        return self.stage if isinstance(self.stage, Retrying) else None

    @property
    def probing(self) -> Probing | None:
        return self.stage if isinstance(self.stage, Probing) else None

    @property
    def suspect(self) -> bool:
        return isinstance(self.stage, Suspect)

    @property
    def suspects(self) -> int:
        """For operators, to whom an item that `Outcome.retry` keeps back is none."""
        if self.suspect:
            return 0 if self.error == RETRIED else len(self.items)
        return sum(its.dead_at > 0 and its.error != RETRIED for its in self.suspicions.values())

    @property
    def dead_at(self) -> float:
        """For operators: when a suspect will be dead, if nothing changes. Otherwise 0."""
        item = self.suspect and self.suspicions.get(self.items[-1][-1])
        return max(item.dead_at, item.due_at or 0) if item else 0

    def only(self, items: list[Members]) -> "Batch":
        """What is left once the other items are gone. The bad one may have been among them."""
        stage = self.stage
        if isinstance(stage, Probing):
            stage = replace(stage, failed=0, passed=0)
        elif isinstance(stage, Retrying):
            stage = replace(stage, unchanged=False)
        known = {i[-1]: self.suspicions[i[-1]] for i in items if i[-1] in self.suspicions}
        return replace(self, items=items, whole=False, suspicions=known, stage=stage)


class Kind(Enum):
    """The kinds of call. The first four take turns, in this order."""

    FRESH = "fresh"  # a new batch
    RESUME = "resume"  # a retry, or the next step of a probe
    SUSPECT = "suspect"
    CANARY = "canary"
    OVERDUE = "overdue"  # a suspect's last try, at `give_up_after`
    RECOVER = "recover"  # no call: the judgement of one whose worker is gone


class Run(Struct, frozen=True, omit_defaults=True):
    """The calls that have failed in a row."""

    since: float | None = None
    latest: float = 0
    failures: int = 0
    alone: int = 0  # those that left a suspect
    only: str = ""  # the message's id, if just one has failed, with no error that looked transient
    scopes: tuple[str, ...] = ()  # the first few that they belong to
    tries: int = 0  # calls since it began to look like an outage
    newest_tried: float = 0  # the place in the queue of the newest canary


class Throttle(Struct, frozen=True, omit_defaults=True):
    """What is known of a rate limit."""

    until: float  # when it is forgotten
    error: str = ""  # failures with this signature are put down to it
    cure: float = 0  # the seconds from a failure to the next pass, when last measured
    wait: float = 0  # after a failure
    excess: int = 0  # recent failures, less passes
    spacing: float = 0  # the wait between the starts of other calls


class Health(Struct, frozen=True, omit_defaults=True):
    """How the calls of a scope, or of a whole handler, have lately gone."""

    # A logical clock, because wall time cannot tell whether a call began after another failed.
    failure_seq: int = 0  # failures ever
    last_pass_seq: int = 0  # its value at the start of the latest call that handled something
    recovered: dict[str, float] = field(default_factory=dict)  # when each error last went away
    run: Run = Run()
    throttle: Throttle | None = None
    next_try: float = 0  # obeyed while there is a throttle, or the breaker is open
    hurried: bool = False  # an operator has asked for the scope's next call, so no breaker holds it
    spares: int = 0  # calls that were let through ahead of it
    spared_at: float = 0  # the last of them
    canaries: bool = False  # the last call to pass was one, and none has failed since
    largest: tuple[int, float] = (0, 0)  # the most items that have lately passed together, and when
    size_limit: int = 0  # 0 is any number
    trial_in: int = 0  # passes until a call above that limit is tried
    last_kind: Kind = Kind.FRESH
    paused_until: float = 0
    paused_tenants: frozenset[str] = frozenset()  # by hand; only a handler's health has any
    error: str | None = None


WELL = Health()


class Scope(Struct, frozen=True, gc=False):
    """What a scope has to offer at one priority. A time is None where it has nothing such."""

    name: str
    health: Health
    oldest: float | None = None  # when the first ready row took its place
    newest: float | None = None
    full: bool = False  # there may be enough ready rows for a whole batch
    lost: bool = False  # a call's worker is gone
    resume_at: float | None = None
    suspect_at: float | None = None  # 0 if one has been woken
    suspected_since: float | None = None
    trusted: bool = False  # its calls have lately passed in this worker
    priority: int = 0
    eager: bool = False  # a lower priority has a call due, so waiting for more would not pay


class Loss(Enum):
    """What became of a call whose lease was lost. The store keeps the number."""

    CRASHED = 0
    HUNG = 1
    NEVER_BEGAN = 2
    CUT_OFF = 3  # its worker had been told to stop, and was killed before it had


class Lease(Struct, gc=False):
    """The right to make one call, and all that is needed to judge it."""

    id: str  # the calls that were claimed together share it
    queue: str
    scope: str
    kind: Kind
    batch: Batch
    rows: list[Row]  # the members of the call, in queue order
    keys: Mapping[int, str]  # under `order_by`, the keys of all the batch's members
    began_at: float
    health: Health  # the scope's and the handler's, as the call began
    queue_health: Health
    start_by: float | None = None  # set if it was leased ahead of a free slot
    fate: Loss = Loss.CRASHED  # with RECOVER
    charge: Charge | None = None  # set if its handler has limits

    @property
    def items(self) -> list[Members]:
        return self.batch.items[: self.batch.count]

    @property
    def follows_a_pass(self) -> bool:
        """Whether a call of the scope has begun and passed since the batch last failed."""
        return self.health.last_pass_seq >= self.batch.failure_seq

    @property
    def call_id(self) -> str:
        """The same for the same members of the same batch."""
        if self.batch.whole and self.batch.count == len(self.batch.items):
            return self.batch.root
        return derived_id(self.batch.root, [row.seq for row in self.rows])


def derived_id(root: str, difference: object) -> str:
    return hashlib.blake2b(f"{root}{difference}".encode(), digest_size=16).hexdigest()


class Judging(Struct, frozen=True):
    """A call that has ended, as it is judged."""

    lease: Lease
    policy: Policy
    now: float
    random: Random
    by_outcome: bool = False  # it stands for one item that an `Outcome` has named in a larger call
    others_passed: bool = False  # in that larger call


class Signal(Enum):
    """What a call shows about its scope."""

    NOTHING = auto()
    PASSED = auto()
    ANSWERED = auto()  # nothing was handled, but the handler or a rule knew what to do
    FAILED = auto()
    FAILED_AS_USUAL = auto()  # a suspect that is known to fail while other calls pass


class Verdict(Struct, frozen=True, gc=False):
    """The fate of every member of a batch after one call."""

    signal: Signal = Signal.NOTHING
    counted: bool = True  # whether the call adds to its members' attempts
    error: BaseException | None = None
    # Of the members that an `Outcome` has failed, or with None retried. `error` is one of them.
    errors: Mapping[int, BaseException | None] = _NONE
    transient: bool = False  # the error looks so
    handled: Sequence[int] = ()
    discarded: Sequence[int] = ()
    dead: Mapping[int, Death] = _NONE
    retry: Mapping[int, float] = _NONE  # those that were given a delay, and when each is due
    repeats: bool = False  # an `Outcome` has all the members run again, under the same id
    deferred: Batch | None = None  # what is put aside, which is among `batches` too
    undone: bool = False  # the call returned, but its writes and follow-ups do not count
    requeued: Sequence[int] = ()
    batches: Sequence[Batch] = ()
    pause: float | None = None
    pause_all: bool = False
    retry_after: float = 0
    recovered: frozenset[str] = frozenset()  # errors after which these items passed unchanged
    wakes: frozenset[str] = frozenset()  # the suspects with these errors
    too_large: int = 0  # a call failed, and all its parts have passed: its batch had so many items

    @property
    def has_failure(self) -> bool:
        """Whether any member failed, or is retried with no delay. A pause is no failure."""
        backs_off = len(self.errors) > len(self.retry)
        return self.pause is None and (self.error is not None or backs_off)
