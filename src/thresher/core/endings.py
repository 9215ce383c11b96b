"""How a message can end, and what an app wants recorded of that."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from thresher.core.messages import DeadRow, Draft


class Fate(StrEnum):
    HANDLED = "handled"
    OUTDATED = "outdated"
    EXPIRED = "expired"
    DISCARDED = "discarded"  # in a call by a rule, or else by an operator
    DEAD = "dead"


@dataclass(frozen=True, slots=True)
class Ended:
    """How one handler's copy of a message ended. `attempts` counts its calls."""

    id: str
    handler: str
    tenant: str | None
    key: Any
    fate: Fate
    sent_at: datetime
    ended_at: datetime
    attempts: int
    seconds: float | None  # the length of the call that ended it, if one did


class Recording(NamedTuple):
    history: float = 0  # for how many seconds
    keeps_keys: bool = True
    scheduled: Container[str] = ()  # the queues that a schedule may publish to
    # The messages that tell of a new dead letter, if the app has a handler of `DeadLetter`.
    copies_of: Callable[[DeadRow], list[Draft]] | None = None
