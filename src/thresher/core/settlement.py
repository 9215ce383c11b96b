"""What is to be recorded of a call, and what came of recording it."""

from collections.abc import Sequence

from msgspec import Struct

from thresher.core.bundles import NewBundle
from thresher.core.messages import DeadRow, Draft, Row
from thresher.core.policy.state import Health, Lease, Verdict
from thresher.core.replies import Replies


class Settlement(Struct, gc=False):
    lease: Lease
    verdict: Verdict
    letters: Sequence[DeadRow] = ()  # one for each dead member, in queue order
    follow_ups: Sequence[Draft] = ()
    error: str | None = None  # what `status` shows as the last error
    hooked: bool = False  # `on_dead_letter` may have changed the letters
    committed: bool = False  # its rows have ended, and its follow-ups are stored, by its handler
    given_back: bool = False  # it was leased ahead, and never started
    replies: Replies | None = None  # if the call returned, and any member is a request
    bundles: Sequence[NewBundle] = ()  # that its follow-ups begin
    seconds: float = 0  # how long the call took
    # Each error's type, text and traceback, with the members that stay in the queue after it.
    failures: Sequence[tuple[tuple[str, str, str], list[int]]] = ()

    @property
    def may_wait(self) -> bool:
        """A new bundle, or a follow-up with an id, waits for any open transaction that has
        published the same id."""
        if self.committed:
            return False
        return bool(self.bundles) or any(draft.dedupe_key for draft in self.follow_ups)

    def ended_rows(self) -> list[Row]:
        """The rows that leave the queue."""
        verdict, rows = self.verdict, self.lease.rows
        if len(verdict.handled) + len(verdict.dead) == len(rows):
            return rows
        ended = {*verdict.handled, *verdict.discarded, *verdict.dead}
        return [row for row in rows if row.seq in ended]


class HealthChange(Struct, gc=False):
    """The health of a scope and of its handler, before and after a settlement."""

    at: float
    scope_before: Health
    scope: Health
    queue_before: Health
    queue: Health
