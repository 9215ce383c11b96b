"""What the pages share: a recent look at the queues, the jobs, and what came of an action."""

import math
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.app import App
from thresher.core.errors import StoreError
from thresher.core.keys import TypedKey
from thresher.core.times import to_datetime
from thresher.dashboard.addresses import address, number, texts
from thresher.dashboard.jobs import Job, Jobs, Work
from thresher.stores.admin import charts
from thresher.stores.admin.status import QueueStatus
from thresher.stores.protocol import Database
from thresher.stores.queue.schedules import ScheduleStatus

PAGE = 50
# However many pages are open, the store spends at most a tenth of its time on their counts.
REST = 10
_COUNTS = ("total", "done", "paused", "due")  # of a job


class Page(NamedTuple):
    template: str
    context: dict[str, Any]


class Redirect(NamedTuple):
    address: str


class Snapshot(NamedTuple):
    at: datetime
    queues: dict[str, QueueStatus]  # each with all of its scopes in trouble
    schedules: list[ScheduleStatus]
    tallies: dict[str, dict[int, charts.Tally]]


class Views:
    def __init__(self, app: App) -> None:
        self.app = app
        # An app with `on_dead_letter` redacts, and the hook has not seen a pending message.
        self.redacts = app.runtime.hook is not None
        self._jobs = Jobs()
        self._counting = threading.Lock()
        self._snapshot: Snapshot
        self._fresh_until = -math.inf

    @property
    def database(self) -> Database:
        return self.app.runtime.database

    def now(self) -> datetime:
        return to_datetime(self.app.runtime.store.now())

    def look(self) -> Snapshot:
        with self._counting:
            if (started := time.monotonic()) >= self._fresh_until:
                found = self.app.runtime.status(most_scopes=None)
                self._snapshot = Snapshot(*found, charts.read(self.database))
                self._fresh_until = started + min(REST * (time.monotonic() - started), 30)
            return self._snapshot

    def key_in(self, query: QueryParams) -> dict[str, Any]:
        """The filter by key. Where keys are not shown, it would let a visitor guess at them."""
        if "key" in query and self.redacts:
            raise HTTPException(400, "This app redacts, so its keys cannot be searched for here.")
        return {name: TypedKey(key) for name, key in texts(query, "key").items()}

    def page(self, template: str, query: QueryParams, /, **context: Any) -> Page:
        jobs = self._jobs.long()
        if "action" in query:
            total, done, paused, due = (number(query, n) or 0 for n in _COUNTS)
            jobs.append(Job(query["action"], total, done, paused, due))
        shared = {"store": self.database.name, "now": self.now(), "redacts": self.redacts}
        return Page(template, {**shared, "jobs": jobs, **context})

    def run(
        self, action: str, query: QueryParams, plan: Callable[[], tuple[Job, Work]], back: str
    ) -> Redirect:
        """Do the work as a job, and lead back to a page that says what came of it.

        Each form has a field `once` of its own, so only a double click repeats a whole request.
        """
        job = self._jobs.run((action, str(query)), plan)
        if job.is_long:
            return self.changed(back)
        if job.error:
            raise StoreError(f"It stopped after {job.done:,} of {job.total:,}. {job.error}")
        news = {name: getattr(job, name) or None for name in _COUNTS}
        return self.changed(back, action=job.action, **news)

    def changed(self, back: str, /, **news: Any) -> Redirect:
        with self._counting:
            self._fresh_until = -math.inf
        return Redirect(address(back, **news))
