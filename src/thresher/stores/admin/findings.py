"""What status can say of a queue. `account` decides which of it is so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from thresher.core.display import due

State = Literal["ok", "stalled", "degraded", "paused", "down", "stranded"]
Cause = Literal[
    "stranded", "down", "paused", "degraded",
    "no_worker", "lost_worker", "long_call", "late_schedule",
    "limit", "debounce", "priority", "delay", "schedule", "crashes",
    "key", "retry", "deferred", "max_wait", "busy",
]  # fmt: skip
# A fault fails `thresher status --check`. A note says why messages wait when nothing is wrong.
Level = Literal["fault", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One true thing about a queue. `title` and `detail` are for people."""

    cause: Cause
    detail: str
    until: datetime | None = None  # when the first of its messages may next run
    level: Level = "note"
    title: str = ""  # a note has none
    error: str | None = None
    # The filters of `app.messages`, beside the handler, that give the messages it is about.
    messages: Mapping[str, Any] = field(default_factory=dict)
    allows: str | None = None  # a limit's numbers, in words

    def explain(self, now: datetime) -> str:
        """The detail, and what comes next."""
        what = "Next" if self.level == "note" else "Next try"
        allows = self.allows and f"It allows {self.allows}."
        then = f"{what} {due(self.until, now)}." if self.until else None
        return " ".join(filter(None, [self.detail, allows, then]))

    def describe(self, now: datetime) -> str:
        """All of it, on one line."""
        title, error = self.title and f"{self.title}.", self.error and f"Last error: {self.error}"
        return " ".join(filter(None, [title, self.explain(now), error]))
