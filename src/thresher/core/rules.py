"""How a user says what a failure means: `Poison`, `RetryLater`, `On` and `Probe`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Self

from thresher.core.errors import ConfigError
from thresher.core.times import Duration, seconds


class Poison(Exception):
    """Raise it with the items at fault. They are dead, and the rest run again at once."""

    def __init__(self, *items: object, reason: str | None = None) -> None:
        super().__init__(reason or "the handler named it as poison")
        self.items = items
        self.reason = reason


class RetryLater(Exception):
    """Raise it to pause the scope, or the whole handler, on every worker. No attempt is used."""

    def __init__(self, delay: Duration, all_scopes: bool = False) -> None:
        self.delay = seconds(delay, "RetryLater's delay")
        self.all_scopes = all_scopes
        super().__init__(f"retry in {self.delay:g} s")


class Death(NamedTuple):
    error: BaseException | str
    reason: str


# What an `Outcome` says of an item: it is dead, it failed, or it is to be retried after so many
# seconds, or with None after a backoff.
Said = Death | BaseException | float | None


class Method(Enum):
    BISECT = "bisect"
    INDIVIDUALLY = "individually"
    NONE = "none"


@dataclass(frozen=True)
class Probe:
    """What happens once the whole batch has failed `attempts` times.

    What cannot be split further is a suspect, and is retried for `retry_for` before it is dead.
    """

    method: Method
    attempts: int
    retry_for: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.attempts, int) or self.attempts < 1:
            raise ConfigError(
                f"attempts counts the first call too, so it must be 1 or more; got "
                f"{self.attempts!r}. Use attempts=1 for no retry."
            )

    @classmethod
    def bisect(cls, attempts: int = 3, retry_for: Duration = 3600) -> Self:
        """Halve the batch. An item is dead only if it keeps failing while other calls pass."""
        return cls(Method.BISECT, attempts, seconds(retry_for, "retry_for"))

    @classmethod
    def individually(cls, attempts: int = 3, retry_for: Duration = 0) -> Self:
        """Run each item alone. One that still fails after `retry_for` is dead."""
        return cls(Method.INDIVIDUALLY, attempts, seconds(retry_for, "retry_for"))

    @classmethod
    def none(cls, attempts: int = 3, retry_for: Duration = 0) -> Self:
        """Never split the batch. If it still fails after `retry_for`, all of it is dead."""
        return cls(Method.NONE, attempts, seconds(retry_for, "retry_for"))


class Action(Enum):
    RETRY = "retry"
    ISOLATE = "isolate"
    PAUSE = "pause"
    DEAD_LETTER = "dead_letter"
    DISCARD = "discard"


class On:
    """Picks errors by type and, optionally, by `when(error)`. Finish it with an action."""

    def __init__(
        self, *exception_types: type[BaseException], when: Callable[[Any], object] | None = None
    ) -> None:
        if not exception_types or not all(
            isinstance(cls, type) and issubclass(cls, BaseException) for cls in exception_types
        ):
            raise ConfigError("On takes exception classes, as in On(ValueError, KeyError).")
        if when is not None and not callable(when):
            raise ConfigError("On's when= takes a function of the error.")
        self._types = exception_types
        self._when = when

    def matches(self, error: BaseException) -> bool:
        if not isinstance(error, self._types):
            return False
        try:
            return self._when is None or bool(self._when(error))
        except Exception as broken:
            error.add_note(f"A rule was passed over: its when= raised {type(broken).__name__}.")
            return False

    def retry(self, *delays: Duration) -> "Rule":
        """Run the whole batch again once per delay, in place of `attempts`. Then probe."""
        if not delays:
            raise ConfigError("retry needs a delay for each retry, as in .retry(1, 5, 30).")
        return Rule(self, Action.RETRY, tuple(seconds(d, "A retry delay") for d in delays))

    def isolate(self) -> "Rule":
        """Probe at once. An item that fails alone with this error is dead."""
        return Rule(self, Action.ISOLATE)

    def pause(self, delay: Duration) -> "Rule":
        """Pause the scope, then run the same batch again."""
        return Rule(self, Action.PAUSE, (seconds(delay, "A pause"),))

    def dead_letter(self) -> "Rule":
        """Dead-letter every member of the call."""
        return Rule(self, Action.DEAD_LETTER)

    def discard(self) -> "Rule":
        """Drop every member of the call."""
        return Rule(self, Action.DISCARD)


@dataclass(frozen=True)
class Rule:
    on: On
    action: Action
    delays: tuple[float, ...] = ()


def check_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    if isinstance(rules, Iterable):
        listed = tuple(rules)
        if all(isinstance(rule, Rule) for rule in listed):
            return listed
    raise ConfigError(
        "rules takes a list of finished rules, as in rules=[On(ValueError).isolate()]. The "
        "actions are .retry(), .isolate(), .pause(), .dead_letter() and .discard()."
    )
