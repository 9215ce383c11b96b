"""What the pages share: a recent look at the queues, the jobs, and what came of an action."""

import math
import threading
import time
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams

from thresher.app import App
from thresher.core.errors import StoreError
from thresher.core.times import to_datetime
from thresher.dashboard.addresses import address, number
from thresher.dashboard.jobs import Job, Jobs, Work
from thresher.stores.admin import charts, status
from thresher.stores.admin.status import QueueStatus, ScopeStatus
from thresher.stores.protocol import Database

PAGE = 50
# However many pages are open, the store spends at most a tenth of its time on their counts.
REST = 10


class Page(NamedTuple):
    template: str
    context: dict[str, Any]


class Redirect(NamedTuple):
    address: str


class Snapshot(NamedTuple):
    at: datetime
    queues: dict[str, QueueStatus]  # each with all of its scopes in trouble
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
                queues = {name: self._whole(name, q) for name, q in self.app.status().items()}
                self._snapshot = Snapshot(self.now(), queues, charts.read(self.database))
                self._fresh_until = started + min(REST * (time.monotonic() - started), 30)
            return self._snapshot

    def troubled_scopes(self, queue: str) -> tuple[ScopeStatus, ...]:
        """As of now."""
        handler, most = self.app.handlers.get(queue), self.app.runtime.max_attempts
        scopes = status.troubled_scopes(self.database, queue, handler, most)
        return status.scopes_without_error_text(scopes) if self.redacts else tuple(scopes)

    def page(self, template: str, query: QueryParams, /, **context: Any) -> Page:
        jobs = self._jobs.long()
        if "action" in query:
            total, done = number(query, "total") or 0, number(query, "done") or 0
            jobs.append(Job(query["action"], total, done))
        shared = {"store": self.database.name, "now": self.now(), "redacts": self.redacts}
        return Page(template, {**shared, "jobs": jobs, **context})

    def run(self, action: str, query: QueryParams, total: int, work: Work, back: str) -> Redirect:
        """Do the work as a job, and lead back to a page that says what came of it."""
        job = self._jobs.run(action, (action, str(query)), total, work)
        if job.is_long:
            return self.changed(back)
        if job.error:
            raise StoreError(f"It stopped after {job.done:,} of {job.total:,}. {job.error}")
        return self.changed(back, action=action, total=job.total, done=job.done)

    def changed(self, back: str, /, **news: Any) -> Redirect:
        with self._counting:
            self._fresh_until = -math.inf
        return Redirect(address(back, **news))

    def _whole(self, name: str, queue: QueueStatus) -> QueueStatus:
        if queue.scope_count > len(queue.scopes):
            queue = replace(queue, scopes=self.troubled_scopes(name))
        return status.without_error_text(queue) if self.redacts else queue
