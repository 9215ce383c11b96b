"""Which of a handler's scopes probably have a call due, and in what order they get their turn."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator

from thresher.core.handlers import AnyHandler
from thresher.core.policy import breaker, pacing
from thresher.core.policy.state import Health, Kind, Scope, Signal
from thresher.stores.store import SURVEY_PAGE, QueueState
from thresher.worker.setup import Report, Setup

# A busy worker looks for new scopes this often, unless that takes over a twentieth of its time.
SURVEY_INTERVAL = 0.1
TRUSTED_SCOPES = 200
NEWEST_SCOPES = 8
TROUBLE_MEMORY = 60


class _Look:
    """When a search last ran, and what it cost."""

    at = -math.inf
    cost = 0.0

    @property
    def rested_at(self) -> float:
        """However often it is woken, a worker spends at most a fifth of its time on it."""
        return self.at + 4 * self.cost if self.cost > 0.002 else -math.inf


class Leads:
    """Scopes take turns by name. While several fail, every other turn goes to a favoured one: it
    has lately passed here, or holds one of the newest messages. Those are looked up directly, so a
    healthy scope does not wait for a survey of all that are failing.
    """

    def __init__(self, setup: Setup, handler: AnyHandler, due_at: Callable[[float], None]) -> None:
        self.handler = handler
        self.in_turn: deque[str] = deque()
        self.favoured: deque[str] = deque()
        self.trusted: OrderedDict[str, None] = OrderedDict()
        self.resting: dict[str, float] = {}  # scopes not worth a look until then
        self.held_until = -math.inf  # those in turn wait for the handler's breaker or throttle
        self._setup = setup
        self._clock = setup.store.database.clock
        self._due_at = due_at  # is told when more will be due, on the monotonic clock
        self._served = ""  # the scope that last had its turn
        self._paged = False  # the scopes take more than one page
        self._more = False  # other scopes are due too, and come after those in turn
        self._cut_at: str | None = None  # where a survey stopped, to let the favoured have a look
        self._troubled_until = -math.inf
        self._favoured_next = True
        self._newest: list[str] = []
        self._survey, self._newest_look, self._looked_at = _Look(), _Look(), -math.inf

    def next_lane(self) -> deque[str]:
        """`in_turn` or `favoured`. It is empty if there is no lead to follow."""
        is_held = self._clock.monotonic() < self.held_until
        if is_held or not self.in_turn or (self._favoured_next and self.favoured):
            return self.favoured
        return self.in_turn

    def followed(self, lane: deque[str], leased: bool, again: bool) -> None:
        """The lane's first scope has been claimed from."""
        scope, in_turn = lane.popleft(), lane is self.in_turn
        if in_turn:
            self._served = scope
        if leased:
            self._favoured_next = in_turn
        if again or (leased and not (in_turn and self._more)):
            lane.append(scope)

    def settled(self, report: Report) -> None:
        self._note(report.change.queue)
        if report.settlement.verdict.signal is Signal.PASSED:
            self.trusted[report.lease.scope] = None
            self.trusted.move_to_end(report.lease.scope)
            if len(self.trusted) > TRUSTED_SCOPES:
                self.trusted.popitem(last=False)

    def are_stale(self) -> bool:
        now = self._clock.monotonic()
        if self._troubled and now >= self._looked_at + SURVEY_INTERVAL:
            return True
        return not self.in_turn or now >= self._next_survey

    def refresh(self, state: QueueState) -> None:
        started = self._looked_at = self._clock.monotonic()
        self._note(state.health)
        if started < self._survey.rested_at:
            self._due_at(self._survey.rested_at)
        elif not self.in_turn or started >= self._next_survey:
            self._find_in_turn(state, started)
            self._survey.at = self._clock.monotonic()
            self._survey.cost = self._survey.at - started
        self.favoured = deque(self._find_favoured(state, started) if self._troubled else ())

    def _note(self, health: Health) -> None:
        if len(health.run.scopes) > 1:
            self._troubled_until = self._clock.monotonic() + TROUBLE_MEMORY

    @property
    def _troubled(self) -> bool:
        return self._clock.monotonic() < self._troubled_until

    @property
    def _next_survey(self) -> float:
        return self._survey.at + max(SURVEY_INTERVAL, 20 * self._survey.cost)

    def _find_in_turn(self, state: QueueState, started: float) -> None:
        setup, health = self._setup, state.health
        if state.wake_at is not None and state.wake_at <= state.now:
            setup.store.wake(self.handler)
            self._due_at(started)
        elif state.wake_at is not None and not setup.mode.draining:
            self._due_at(started + (state.wake_at - state.now))
        self.resting = {scope: until for scope, until in self.resting.items() if until > started}
        self.held_until, due = -math.inf, []
        # Behind the handler's open breaker only one call can begin, and then only on its timer.
        rationed = (
            self._troubled and self._paged and breaker.is_open(health, setup.policy(self.handler))
        )
        if rationed and health.next_try > state.now and not setup.mode.draining:
            self._due_at(started + (health.next_try - state.now))
        elif state.busy:
            for name in self._due(self._scopes(state, started), state, started):
                due.append(name)
                if len(due) >= (1 if rationed else 2 * SURVEY_PAGE):
                    break
        cut_at, self._cut_at = self._cut_at, None
        self._more = len(due) >= 2 * SURVEY_PAGE or cut_at is not None
        if cut_at is not None and not due:
            self._served = cut_at
        self.in_turn = deque(sorted(due, key=lambda name: (name <= self._served, name)))

    def _find_favoured(self, state: QueueState, started: float) -> list[str]:
        store, look, run = self._setup.store, self._newest_look, state.health.run
        if (now := self._clock.monotonic()) < look.rested_at:
            self._due_at(look.rested_at)
        else:
            self._newest = store.newest_scopes(self.handler, NEWEST_SCOPES)
            look.at = self._clock.monotonic()
            look.cost = look.at - now
        # The first scopes to fail get turns too: their canaries show whether anything passes.
        others = (
            [*self._newest, *run.scopes] if run.failures % 4 < 2 else [*run.scopes, *self._newest]
        )
        names = list(dict.fromkeys([*self.trusted, *others]))
        found = store.survey(self._setup.policy(self.handler), names, state, self.trusted)
        due = set(self._due(found, state, started))
        return [name for name in names if name in due]

    def _due(self, scopes: Iterable[Scope], state: QueueState, started: float) -> Iterator[str]:
        """Those that have a call due. For the others, it notes when they will."""
        policy = self._setup.policy(self.handler)
        for scope in scopes:
            call = pacing.plan(scope, state.health, policy, state.now)
            if call is None:
                continue
            if call.at > state.now:
                self._due_at(started + (call.at - state.now))
            elif call.kind is Kind.FRESH and scope.name in self.resting:
                self._due_at(self.resting[scope.name])
            else:
                yield scope.name

    def _scopes(self, state: QueueState, started: float) -> Iterator[Scope]:
        """Every scope once. If there are many, those whose turn is next come first."""
        setup, seen = self._setup, 0
        start = _after(self._served) if self._paged else ""
        for first, end in [(start, None), ("", start)] if start else [("", None)]:
            while True:
                page = setup.store.survey(setup.policy(self.handler), first, state, self.trusted)
                within = [scope for scope in page if end is None or scope.name < end]
                seen += len(within)
                self._paged = seen >= SURVEY_PAGE or (self._paged and bool(start) and end is None)
                yield from within
                if len(within) < SURVEY_PAGE:
                    break
                first = _after(within[-1].name)
                too_long = self._clock.monotonic() > started + SURVEY_INTERVAL
                if too_long and self._troubled and not setup.mode.draining:
                    self._cut_at = within[-1].name
                    self._due_at(started)
                    return


def _after(scope: str) -> str:
    """Text that sorts after this scope, and before the next."""
    return scope + " "
