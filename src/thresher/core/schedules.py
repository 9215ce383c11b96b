"""`Every` and `Cron`: when their ticks fall, and what makes two of them the same schedule."""

import hashlib
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from thresher.core.errors import ConfigError, MessageError, printable
from thresher.core.messages import Draft, PublishOptions
from thresher.core.names import check_name
from thresher.core.routing import Router, check_priority, tenant_scope
from thresher.core.times import Duration, seconds, shown

# Any object is a message. The first half is there to give a lambda's argument its type.
Scheduled: TypeAlias = Callable[[datetime], object] | object

SHORTEST_INTERVAL = 0.01
# The id of a tick's message begins with this, and then with so much of its timer's key.
TICK, SHORT_KEY = "tick-", 12
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)
_CRON_FORM = (
    "Give five fields: minute, hour, day of the month, month and day of the week, as in "
    "'30 2 * * MON-FRI'. For seconds, use Every."
)
_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
# Each field's values, in the order in which they come round.
_CYCLES = (range(60), range(24), range(1, 32), range(1, 13), range(7))
_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_DAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
_RANGE = re.compile(r"(\w+)-(\w+)(?:/([1-9][0-9]?))?")


class Schedule(ABC):
    """A message, or a function from a tick's time to one, and the times at which to publish it."""

    timing: str  # for people. It is also part of the schedule's identity, so its form must stay.
    zone: tzinfo = UTC

    def __init__(
        self,
        message: object,
        name: str | None,
        tenant: str | None,
        priority: int,
        skip_if_pending: bool,
        expires_in: Duration | None,
    ) -> None:
        if name is not None:
            check_name(name, "schedule")
        try:
            tenant_scope(tenant)
        except MessageError as error:
            raise ConfigError(f"A schedule's {error}") from None
        self.message, self.name, self.tenant = message, name, tenant
        self.priority = check_priority(priority)
        self.skip_if_pending = bool(skip_if_pending)
        self.expires_in = (
            None
            if expires_in is None
            else seconds(expires_in, "A schedule's expires_in", positive=True)
        )

    @abstractmethod
    def tick_after(self, moment: float) -> float:
        """The tick that follows a tick, or the moment at which the schedule began."""

    @abstractmethod
    def latest_tick(self, due_at: float, now: float) -> float:
        """The last tick up to `now`, given one that is due."""


class Every(Schedule):
    """Publishes at this interval, counted from when a worker first ran with the schedule."""

    def __init__(
        self,
        interval: Duration,
        message: Scheduled,
        *,
        name: str | None = None,
        tenant: str | None = None,
        priority: int = 0,
        skip_if_pending: bool = False,
        expires_in: Duration | None = None,
    ) -> None:
        super().__init__(message, name, tenant, priority, skip_if_pending, expires_in)
        self.interval = seconds(interval, "Every's interval", positive=True)
        if self.interval < SHORTEST_INTERVAL:
            raise ConfigError(
                f"Every's interval must be at least {SHORTEST_INTERVAL} s; got {shown(interval)}."
            )
        self.timing = f"every {self.interval:.15g} s"

    def tick_after(self, moment: float) -> float:
        return round(moment + self.interval, 6)  # or the errors of floats would add up

    def latest_tick(self, due_at: float, now: float) -> float:
        return due_at + (now - due_at) // self.interval * self.interval


class Cron(Schedule):
    """Publishes at the times of a five-field cron expression, read in the time zone `tz`."""

    def __init__(
        self,
        expression: str,
        message: Scheduled,
        tz: str | ZoneInfo = "UTC",
        *,
        name: str | None = None,
        tenant: str | None = None,
        priority: int = 0,
        skip_if_pending: bool = False,
        expires_in: Duration | None = None,
    ) -> None:
        super().__init__(message, name, tenant, priority, skip_if_pending, expires_in)
        self.zone = _zone(tz)
        self.expression = _five_fields(expression)
        self._for_cronsim = _without_wrapping(self.expression)
        try:
            next(CronSim(self._for_cronsim, datetime.now(self.zone)))
        except (CronSimError, ValueError) as error:
            raise ConfigError(
                f"The cron expression {shown(expression)} can match no time: "
                f"{str(error).lower()}. {_CRON_FORM}"
            ) from None
        except StopIteration:
            raise ConfigError(
                f"The cron expression {shown(expression)} matches no time in the next 50 years. "
                "Check that its day, month and day of the week can fall together."
            ) from None
        self.timing = f"at '{self.expression}' {self.zone}"

    def tick_after(self, moment: float) -> float:
        times = CronSim(self._for_cronsim, datetime.fromtimestamp(moment, self.zone))
        # In an hour that the clocks repeat, cronsim may begin with a time from its first pass.
        return next((at for at in times if at.timestamp() > moment), _NEVER).timestamp()

    def latest_tick(self, due_at: float, now: float) -> float:
        # A bisection, because a year of missed minutes is too many to walk through, and cronsim
        # run backwards misses ticks next to a change of the clocks.
        tick, none_after = due_at, now
        while (following := self.tick_after(tick)) <= now:
            middle = (following + none_after) / 2
            if (found := self.tick_after(middle)) <= now:
                tick = found
            else:
                tick, none_after = following, middle
        return tick


@dataclass(frozen=True, eq=False)
class Timer:
    """A schedule in its app. Fixed messages that differ only in their values share one timer."""

    key: str  # the same in every process and release that has the schedule
    description: str
    schedule: Schedule
    function: Callable[[datetime], Any] | None
    messages: Sequence[object]  # if there is no function
    queues: list[str]  # where its messages may go: for a function, any of the app's

    def drafts(self, router: Router, messages: Iterable[object]) -> list[Draft]:
        schedule, drafts = self.schedule, []
        options = PublishOptions(
            schedule.tenant, priority=schedule.priority, expires_in=schedule.expires_in
        )
        for number, message in enumerate(messages):
            for draft in router.draft(message, options)[1]:
                draft.id = f"{TICK}{self.key[:SHORT_KEY]}-{draft.id}"
                if schedule.skip_if_pending:  # each tick is then a repeat of the last
                    draft.dedupe_key = f"{self.key} {number}"
                drafts.append(draft)
        return drafts


def timers_for(schedules: Iterable[Schedule], router: Router) -> list[Timer]:
    """A description leaves out a message's values and a function's module, and so does the key.

    Either may differ between two processes of one app, which would then both publish each tick.
    """
    listed = list(schedules) if isinstance(schedules, Iterable) else [None]
    if not all(isinstance(schedule, Schedule) for schedule in listed):
        raise ConfigError(
            "App's schedules takes a list of Every and Cron, as in [Every(60, Sweep())]."
        )
    alike = defaultdict(list)
    for schedule in listed:
        label = schedule.name or _label(schedule.message, router)
        alike[label, schedule.timing, schedule.tenant].append(schedule)
    return [_timer(identity, group, router) for identity, group in alike.items()]


def _label(message: Any, router: Router) -> str:
    """The name of a message's class, or of a function. A lambda has that of the class it makes."""
    name: str = getattr(message, "__name__", type(message).__name__)
    if name != "<lambda>":
        return name
    code = inspect.unwrap(message).__code__
    classes = {cls.__name__ for cls in router.classes} & {*code.co_names, *code.co_freevars}
    return f"lambda for {' or '.join(sorted(classes))}" if classes else "lambda"


def _timer(identity: tuple[str, str, str | None], group: list[Schedule], router: Router) -> Timer:
    label, timing, tenant = identity
    key = hashlib.blake2b(json.dumps(identity).encode(), digest_size=16).hexdigest()
    description = printable(f"{label} {timing}" + (f" for tenant {tenant}" if tenant else ""))
    messages: list[Any] = [schedule.message for schedule in group]
    for option in ("priority", "skip_if_pending", "expires_in"):
        if len({getattr(schedule, option) for schedule in group}) > 1:
            raise ConfigError(
                f"Schedules that differ in {option} are known as {description}. Give each its "
                "own name=."
            )
    if any(callable(message) and type(message) not in router.classes for message in messages):
        if len(group) > 1:
            raise ConfigError(
                f"{len(group)} schedules are known as {description}, so workers could not tell "
                "them apart. Give each its own name=."
            )
        _check_function(messages[0], description)
        queues = {handler.name for cls in router.classes for handler in router.handlers_of(cls)}
        if not queues:
            raise ConfigError(f"The schedule {description} needs a handler, and the app has none.")
        return Timer(key, description, group[0], messages[0], (), sorted(queues))
    timer = Timer(key, description, group[0], None, messages, [])
    if any(type(message) in (list, tuple) for message in messages):
        raise ConfigError(f"The schedule {description} takes one message. List one for each.")
    try:
        timer.queues.extend(sorted({draft.queue for draft in timer.drafts(router, messages)}))
    except (ConfigError, MessageError) as error:
        raise ConfigError(f"The schedule {description} cannot publish. {error}") from error
    return timer


def _check_function(function: Callable[..., Any], description: str) -> None:
    if isinstance(function, type):
        raise ConfigError(
            f"The schedule {description} was given a class. Give it a message, as in "
            f"{function.__name__}(), or a function, as in lambda at: {function.__name__}(at)."
        )
    try:
        inspect.signature(function).bind(_NEVER)
    except (TypeError, ValueError):
        raise ConfigError(
            f"The function of the schedule {description} must take one argument, the tick's "
            "time, as in lambda at: Report(at)."
        ) from None


def _five_fields(expression: str) -> str:
    text = " ".join(expression.upper().split()) if isinstance(expression, str) else ""
    fields = _NICKNAMES.get(text, text)
    # cronsim takes a sixth field too, but then skips or repeats a time when the clocks change.
    if len(fields.split()) != 5:
        raise ConfigError(
            f"{shown(expression)} is not a cron expression, nor one of "
            f"{', '.join(_NICKNAMES).lower()}. {_CRON_FORM}"
        )
    return fields


def _without_wrapping(expression: str) -> str:
    """cronsim refuses a range that wraps round, such as SAT-SUN or 22-2. So list its values."""
    fields = []
    for field, cycle in zip(expression.split(), _CYCLES, strict=True):
        numbers = {f"{n:0{width}}": n for n in cycle for width in (1, 2)}
        if len(cycle) == len(_MONTHS):
            numbers |= zip(_MONTHS, cycle, strict=True)
        elif len(cycle) == len(_DAYS):
            numbers |= [*zip(_DAYS, cycle, strict=True), ("7", 7)]  # 7 is Sunday too
        fields.append(",".join(_unwrapped(term, cycle, numbers) for term in field.split(",")))
    return " ".join(fields)


def _unwrapped(term: str, cycle: range, numbers: dict[str, int]) -> str:
    if not (match := _RANGE.fullmatch(term)):
        return term
    first, last = numbers.get(match[1]), numbers.get(match[2])
    if first is None or last is None or first <= last:
        return term
    values = [*range(first, cycle.stop), *range(cycle.start, last + 1)]
    return ",".join(map(str, values[:: int(match[3] or 1)]))


def _zone(tz: str | ZoneInfo) -> ZoneInfo:
    try:
        return ZoneInfo(str(tz))
    except (KeyError, ValueError, OSError):
        raise ConfigError(
            f"{shown(tz)} is not a time zone. Give Cron's tz a name such as 'Europe/Oslo'."
        ) from None
