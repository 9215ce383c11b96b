"""Which of a handler's lines have a call due, and in what order they get their turn.

It only guesses. A claim, under the queue's lock, knows for sure, so nothing here can do worse than
make a message late. The dispatcher goes round this loop:

    scan        read the store, with no lock, and line up the lines that seem due
    next_turn   give the first of those, to be claimed from
    answered    send each to the back if it has more, or else note until when it waits
    settled     line up those that a settlement has given more to do

The highest priority goes first, and after every nine of its calls a lower one has a turn. Within a
priority, scopes take turns. While several of them fail, every other turn goes to one that is likely
to be healthy, so that it does not wait for thousands that are not.

Times are on the monotonic clock.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.allowance import MAX_PASSES
from thresher.core.messages import FRONT, Position
from thresher.core.policy import breaker, pacing
from thresher.core.policy.state import Health, Kind, Policy, Scope, Signal
from thresher.core.settlement import Settlement
from thresher.stores.queue import scan
from thresher.stores.queue.room import Answer, AskAgain, Leased, Reason, Room, Turn, Wait
from thresher.stores.queue.scan import QueueState
from thresher.stores.queue.settle import Settled
from thresher.stores.store import Store

PAGE = 1_000  # scopes that one statement scans
FEW_SCOPES = 20  # a search of so few costs no more than an exchange, and needs no rest
# While it has lines due, a worker scans for others this often. That also sends each line's head
# back to the front, so a row that has turned up before it is this late at most.
SCAN_INTERVAL = 0.1
# A limit is asked at least this often, because a call that was never made gives its share back.
LONGEST_LIMITED = 60
# Lines that would wait longer than this for their handler's breaker are dropped, and found anew.
LONGEST_HOLD = 0.25
# A worker rests this many times as long as a search in vain took.
REST = 4
MEMORY = 60  # of a higher priority's work, and of several scopes' failing
SHARED_AHEAD = 50  # calls, while several priorities wait, so that their turns alternate
TRUSTED_SCOPES, NEWEST_SCOPES = 200, 8

# Scopes in the order of their turns. Each has its head, if it probably has just new batches to
# offer. Reading from there spares PostgreSQL the deleted rows that an old snapshot keeps.
_Heads = OrderedDict[str, Position | None]


@dataclass
class _Level:
    """The lines of one priority that seem due."""

    priority: int
    due: _Heads = field(default_factory=_Heads)
    favoured: _Heads = field(default_factory=_Heads)
    scopes: int = 0  # how many the last sweep saw
    is_untouched: bool = False  # it has had no turn since the last sweep, so it needs no other
    has_more: bool = False  # the last sweep stopped before it had gone round
    last: str = ""  # the scope that last had its turn, or else the last that was swept
    newest: Sequence[str] = ()  # the scopes whose rows arrived last

    @property
    def is_paged(self) -> bool:
        return self.scopes >= PAGE


class _Waiting(NamedTuple):
    """What a claim has found out about a line, and a scan cannot see."""

    wait: Wait
    since: float


class Scheduler:
    def __init__(self, store: Store, policy: Policy) -> None:
        self._store, self._policy, self._queue = store, policy, policy.handler.name
        self._database, self._clock = store.database, store.database.clock
        self._levels: dict[int, _Level] = {}  # by priority
        self._waiting: dict[tuple[int, str], _Waiting] = {}
        self._held_until = dict.fromkeys([Reason.LIMIT, Reason.BREAKER], -math.inf)  # all lines
        # Scans:
        self._scan_at = -math.inf  # when one may next find a line that is due
        self._rested_at = self._stale_at = -math.inf
        self._search_at = -math.inf  # when a level of many scopes may next be searched
        # Priorities:
        self._seen_at = {0: math.inf}  # when each last had work
        self._passes = 0  # calls that have gone before lower ones, and are not yet made up for
        self._last_lower = math.inf  # the priority that was last given a lower one's turn
        # Failing scopes:
        self._trusted: OrderedDict[str, None] = OrderedDict()  # the latest to pass comes last
        self._trusted_failed = False  # since any scope last passed
        self._troubled_until = -math.inf
        self._favoured_next = True

    @property
    def has_due(self) -> bool:
        return any(map(self._heads_of, self._levels.values()))

    def has_due_above(self, priority: int) -> bool:
        return any(self._heads_of(level) for p, level in self._levels.items() if p > priority)

    @property
    def due_at(self) -> float:
        """When there may next be a call to lease, unless something is published."""
        if self.has_due:
            return 0
        now = self._clock.monotonic()
        held_until = [at for at in self._held_until.values() if at > now]
        return min([max(self._scan_at, self._rested_at), *held_until])

    def expect_more(self) -> None:
        """Something may have been published."""
        self._scan_at = -math.inf

    # Scanning

    def wants_scan(self, is_settling: bool) -> bool:
        now = self._clock.monotonic()
        if len(self._levels) > 1:  # or a call of a higher priority would wait for one more
            return now >= self._rested_at or self.has_due
        if self.has_due or is_settling:  # a settlement may be what gives it more
            return now >= self._stale_at
        return now >= max(self._scan_at, self._rested_at)

    def scan(self, state: QueueState) -> None:
        began = self._clock.monotonic()
        is_stale, self._scan_at = began >= self._stale_at, math.inf
        if state.has_due_rows:
            self._store.wake(self._policy.handler)
            state = scan.queue_states(self._database, [self._queue])[self._queue]
        if state.wake_at is not None and (state.has_due_rows or not self._is_draining):
            self._scan_by(began + state.wake_at - state.now)
        self._note_health(state.health)
        self._seen_at |= {priority: began for priority in state.priorities if priority}
        waiting = self._waiting.copy()  # another lane's thread may `ask_limits_again`
        self._waiting = {k: w for k, w in waiting.items() if began < w.since + w.wait.seconds}
        self._levels = {p: self._levels.get(p) or _Level(p) for p in state.priorities}
        may_search, wasted = began >= self._search_at, 0.0
        for priority in sorted(self._levels):  # from below, so that each knows if it is eager
            level = self._levels[priority]
            if may_search or level.scopes <= FEW_SCOPES:
                wasted += self._search(level, state, began, is_stale)
            else:
                self._scan_by(self._search_at)
            level.favoured = self._favoured(level, state, began)
        now = self._clock.monotonic()
        self._search_at = max(self._search_at, now + REST * wasted)
        # An idle worker rests. While scopes fail, only the searches do, or the favoured would wait.
        rests = self._levels and not (self.has_due or self._is_troubled)
        self._rested_at = now + REST * (now - began) if rests else now
        if is_stale:  # a busy worker spends a twentieth of its time on these at most
            self._stale_at = now + max(
                SCAN_INTERVAL, 0 if self._is_troubled else 20 * (now - began)
            )

    def _search(self, level: _Level, state: QueueState, began: float, is_stale: bool) -> float:
        """The part of a scan that grows with the scopes. Returns the seconds that it wasted."""
        since = self._clock.monotonic()
        if not level.due or (is_stale and not (level.has_more or level.is_untouched)):
            self._sweep(level, state, began)
        if self._is_troubled:
            level.newest = scan.newest_scopes(
                self._database, self._queue, level.priority, NEWEST_SCOPES
            )
        if level.scopes <= FEW_SCOPES:
            return 0
        seconds = self._clock.monotonic() - since
        if self._is_troubled:  # few of the lines that seem due then get a call
            return max(seconds, SCAN_INTERVAL / REST)
        return seconds * max(0, 1 - len(level.due) / level.scopes)

    def _sweep(self, level: _Level, state: QueueState, began: float) -> None:
        """Go round the scopes from the last one on, until a page of them is due."""
        health, since = state.health, self._clock.monotonic()
        is_hurried = self._is_troubled and not self._is_draining  # the favoured must not wait
        is_shut = health.next_try > state.now and breaker.is_open(health, self._policy)
        if is_shut and level.is_paged and is_hurried:
            level.due.clear()  # only a favoured scope could get a call
            return self._scan_by(began + health.next_try - state.now)
        found, seen, swept_to, level.has_more = _Heads(), 0, "", False
        for page in self._pages(level, state):
            found |= self._those_due(page, state, began)
            seen += len(page)
            is_late = is_hurried and self._clock.monotonic() > since + SCAN_INTERVAL
            if len(page) == PAGE and (len(found) >= PAGE or is_late):
                level.has_more, swept_to = True, page[-1].name
                self.expect_more()
                break
        level.scopes, level.is_untouched = seen, True
        kept = [name for name in level.due if name in found]
        names = [*kept, *sorted(found, key=lambda name: name <= level.last)]
        level.due = _Heads((name, found[name]) for name in names)
        if swept_to and not found:
            level.last = swept_to
        return None

    def _pages(self, level: _Level, state: QueueState) -> Iterator[list[Scope]]:
        """Every scope once. If they take several pages, the first begins after the last scope."""
        turn, start = self._turn(level), _after(level.last) if level.is_paged else ""
        for first, end in [(start, None), ("", start)] if start else [("", None)]:
            while True:
                with self._database.read_indexed() as tx:
                    page = scan.page(tx, self._policy, turn, state, first, PAGE)()
                page = [scope for scope in page if end is None or scope.name < end]
                yield page
                if len(page) < PAGE:
                    break
                first = _after(page[-1].name)

    def _favoured(self, level: _Level, state: QueueState, began: float) -> _Heads:
        """While several scopes fail: those that have lately passed, or hold the newest rows."""
        if not self._is_troubled:
            return _Heads()
        run, newest = state.health.run, level.newest
        # The first scopes to fail get turns too: their canaries show whether anything passes.
        others = [*newest, *run.scopes] if run.failures % 4 < 2 else [*run.scopes, *newest]
        # Once a trusted scope has failed, the latest to pass is the likeliest to pass again.
        trusted = reversed(self._trusted) if self._trusted_failed else self._trusted
        names = list(dict.fromkeys([*trusted, *others]))
        with self._database.read_indexed() as tx:
            found = scan.named(tx, self._policy, self._turn(level), state, names)()
        due = self._those_due(found, state, began)
        return _Heads((name, due[name]) for name in names if name in due)

    def _those_due(self, scopes: Iterable[Scope], state: QueueState, began: float) -> _Heads:
        due, policy = _Heads(), self._policy
        for scope in scopes:
            earliest = began
            if waiting := self._waiting.get((scope.priority, scope.name)):
                wait, since = waiting
                if wait.reason is Reason.TENANT_LIMIT and not scope.lost:
                    earliest = since + wait.seconds
                elif scope.newest == wait.newest:
                    scope = replace(scope, full=False)
                elif scope.full:  # it has grown, but reading its rows again is dear
                    earliest = since + min(SCAN_INTERVAL, wait.seconds)
            if (call := pacing.plan(scope, state.health, policy, state.now)) is None:
                continue
            if call.at > state.now or earliest > began:
                self._scan_by(max(earliest, began + (call.at - state.now)))
            else:
                flows = pacing.flows_freely(scope, state.health, policy, state.now)
                due[scope.name] = FRONT if flows and call.kind is Kind.FRESH else None
        return due

    def _scan_by(self, at: float) -> None:
        self._scan_at = min(self._scan_at, at)

    # Taking turns

    def is_overtaken(self, highest_priority: int | None) -> bool:
        """Whether work of a higher priority has come since the last scan. Another is then due."""
        if highest_priority is None or highest_priority <= max(self._levels, default=math.inf):
            return False
        self._levels[highest_priority] = _Level(highest_priority)
        self._scan_at = self._rested_at = -math.inf
        return True

    def next_turn(self, room: Room) -> Turn | None:
        """Tell `answered` what came of it. It may narrow the room."""
        levels = [level for level in self._levels.values() if self._heads_of(level)]
        if not levels:
            return None
        level, *lower = sorted(levels, key=lambda level: -level.priority)
        self._passes *= bool(lower)
        room.ahead = min(room.ahead, SHARED_AHEAD) if lower else room.ahead
        calls, now = room.slots + room.ahead, self._clock.monotonic()
        if self._passes >= MAX_PASSES:
            level = min(lower, key=lambda level: level.priority >= self._last_lower)
            self._last_lower, calls = level.priority, min(calls, self._passes // MAX_PASSES)
        elif any(p > level.priority and now < at + MEMORY for p, at in self._seen_at.items()):
            # An urgent message that came meanwhile would wait behind calls that were leased ahead.
            room.ahead, calls = 0, room.slots
        if calls <= 0:
            return None
        heads = self._heads_of(level)
        each = 1 if level.is_paged or level.favoured else max(1, calls // len(heads))
        return self._turn(level, dict(islice(heads.items(), 1 if level.favoured else calls)), each)

    def answered(self, turn: Turn, answers: Sequence[Answer]) -> None:
        level, now = self._levels[turn.priority], self._clock.monotonic()
        heads, calls = self._heads_of(level) or level.due, 0
        level.is_untouched = False
        if level.has_more or self._is_troubled or any(isinstance(a, Wait) for a in answers):
            self.expect_more()
        for scope, answer in zip(turn.heads, answers, strict=False):
            if isinstance(answer, Wait) and self._keeps_its_turn(answer, level, heads):
                continue
            heads.pop(scope, None)
            level.last = scope if heads is level.due else level.last
            self._waiting.pop((turn.priority, scope), None)
            match answer:
                case Leased(leases, more, head):
                    calls += len(leases)
                    self._favoured_next = heads is level.due
                    if more and not (level.has_more and heads is level.due):  # others come first
                        heads[scope] = head
                case AskAgain(head):
                    heads[scope] = head
                case Wait(Reason.FILLING | Reason.TENANT_LIMIT as reason, seconds):
                    most = LONGEST_LIMITED if reason is Reason.TENANT_LIMIT else seconds
                    wait = replace(answer, seconds=min(seconds, most))
                    self._waiting[turn.priority, scope] = _Waiting(wait, now)
        if self.has_due_above(turn.priority):
            self._passes -= calls * MAX_PASSES
        elif turn.eager:
            self._passes += calls

    def settled(self, settlements: Sequence[Settlement], result: Settled) -> None:
        if not result.is_routine or self._is_troubled:
            self.expect_more()
        self._note_health(result.queue)
        passed = [s.lease.scope for s in settlements if s.verdict.signal is Signal.PASSED]
        self._trusted_failed = not passed and (
            self._trusted_failed
            or any(s.verdict.has_failure and s.lease.scope in self._trusted for s in settlements)
        )
        for scope in list(dict.fromkeys(passed))[-TRUSTED_SCOPES:]:
            self._trusted[scope] = None
            self._trusted.move_to_end(scope)
            if len(self._trusted) > TRUSTED_SCOPES:
                self._trusted.popitem(last=False)
        # With nothing else due, the exchange looks at these lines, which costs it no round trip.
        is_idle, is_troubled = not self.has_due, self._is_troubled
        for line in dict.fromkeys([(s.lease.batch.priority, s.lease.scope) for s in settlements]):
            priority, scope = line
            level = self._levels.setdefault(priority, _Level(priority))
            if scope in result.stirred and (
                scope in level.due or not (level.has_more or is_troubled)
            ):
                level.due[scope] = FRONT if result.stirred[scope] else None
            elif is_idle and not (level.is_paged or is_troubled or line in self._waiting):
                level.due[scope] = FRONT

    def ask_limits_again(self, scopes: Collection[str]) -> None:
        """Calls of these scopes have ended, so a limit that they count against may have room."""
        self._held_until[Reason.LIMIT] = -math.inf
        for line in [(priority, scope) for priority in list(self._levels) for scope in scopes]:
            self._waiting.pop(line, None)
        self.expect_more()

    def lost_race(self) -> None:
        """Another worker has the queue's lock, and will probably take what was due."""
        self._levels.clear()
        self._scan_at = self._rested_at = self._clock.monotonic() + 0.02

    def _keeps_its_turn(self, wait: Wait, level: _Level, heads: _Heads) -> bool:
        if wait.reason is Reason.BREAKER and heads is level.due and wait.seconds > LONGEST_HOLD:
            heads.clear()
            return True
        if wait.reason is Reason.LIMIT or (wait.reason is Reason.BREAKER and heads is level.due):
            seconds = min(wait.seconds, LONGEST_LIMITED)
            self._held_until[wait.reason] = self._clock.monotonic() + seconds
            return True
        return wait.reason in (Reason.NO_SLOT, Reason.CROWDED)

    def _heads_of(self, level: _Level) -> _Heads:
        """The lines whose turn it is."""
        now = self._clock.monotonic()
        if now < self._held_until[Reason.LIMIT]:
            return _Heads()
        is_held = now < self._held_until[Reason.BREAKER]
        if is_held or not level.due or (self._favoured_next and level.favoured):
            return level.favoured
        return level.due

    def _turn(
        self, level: _Level, heads: dict[str, Position | None] | None = None, calls_each: int = 1
    ) -> Turn:
        eager = any(other.due for p, other in self._levels.items() if p < level.priority)
        return Turn(level.priority, heads or {}, calls_each, self._trusted, eager)

    def _note_health(self, health: Health) -> None:
        if len(health.run.scopes) > 1:
            self._troubled_until = self._clock.monotonic() + MEMORY

    @property
    def _is_troubled(self) -> bool:
        """Whether several scopes have lately failed in a row."""
        return self._clock.monotonic() < self._troubled_until

    @property
    def _is_draining(self) -> bool:
        return self._policy.mode.draining


def _after(scope: str) -> str:
    """Text that sorts after this scope, and before the next."""
    return scope + " "
