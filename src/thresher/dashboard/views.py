"""What each page shows, and what each button does. All of it runs on threads."""

import math
import re
import threading
import time
from datetime import datetime
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.app import App
from thresher.core.codec import decode_headers
from thresher.core.errors import StoreError
from thresher.core.times import to_datetime
from thresher.dashboard.charts import charts
from thresher.dashboard.jobs import Job, Jobs
from thresher.stores.admin import browse, dead, history, pausing
from thresher.stores.admin.dead import Filters
from thresher.stores.admin.status import QueueStatus
from thresher.stores.protocol import Database

PAGE = 50
MINUTES = (15, 60)
# However many pages are open, the store spends at most a tenth of its time on their counts.
REST = 10


class Page(NamedTuple):
    template: str
    context: dict[str, Any]


class Redirect(NamedTuple):
    path: str
    query: dict[str, Any]


class _Snapshot(NamedTuple):
    at: datetime
    queues: dict[str, QueueStatus]
    history: dict[str, dict[int, history.Tally]]


class Views:
    def __init__(self, app: App) -> None:
        self._app = app
        self._jobs = Jobs()
        self._counting = threading.Lock()
        self._snapshot: _Snapshot
        self._fresh_until = -math.inf

    def overview(self, query: QueryParams) -> Page:
        minutes = _number(query, "minutes") or MINUTES[0]
        if minutes not in MINUTES:
            raise HTTPException(400, "minutes must be 15 or 60.")
        now, queues, past = self._look()
        drawn = {
            name: charts(past.get(name, {}), q.pending - q.scheduled, now.timestamp(), 60 * minutes)
            for name, q in queues.items()
            if q.state != "stranded"
        }
        return self._page(
            "overview",
            now=now,
            queues=queues,
            charts=drawn,
            unattended=[name for name in drawn if pausing.is_unattended(queues[name])],
            minutes=minutes,
            windows=MINUTES,
            sources={s.name: s for queue in queues.values() for s in queue.sources}.values(),
            workers={w.id: w for queue in queues.values() for w in queue.workers}.values(),
        )

    def pause(self, query: QueryParams) -> Redirect:
        pausing.pause(self._database, self._handler(query))
        return self._changed("/")

    def resume(self, query: QueryParams) -> Redirect:
        pausing.resume(self._database, self._handler(query))
        return self._changed("/")

    def letters(self, query: QueryParams) -> Page:
        given, filters = _filters(query)
        before = _number(query, "before")
        groups = browse.groups(self._database, filters)
        found = list(browse.newest(self._database, filters, groups, PAGE + 1, before or browse.END))
        jobs = self._jobs.long()
        if query.get("action") in ("replay", "discard"):
            total, done = _number(query, "total") or 0, _number(query, "done") or 0
            jobs.append(Job(query["action"], total, done))
        return self._page(
            "letters",
            given=given,
            groups=groups,
            letters=found[:PAGE],
            older=found[PAGE - 1].number if len(found) > PAGE else None,
            paged=before is not None,
            jobs=jobs,
        )

    def letter(self, query: QueryParams) -> Page:
        letter = browse.letter(self._database, _number(query, "number") or 0)
        if letter is None:
            raise HTTPException(404, "This dead letter is gone. It was replayed or discarded.")
        return self._page(
            "letter",
            number=_number(query, "number"),
            row=letter.row,
            class_name=letter.class_name,
            obstacle=letter.obstacle,
            headers=decode_headers(letter.row.headers),
        )

    def confirm(self, action: str, query: QueryParams) -> Page:
        given, filters = _filters(query)
        groups = browse.groups(self._database, filters)
        if not groups:
            raise HTTPException(404, "These dead letters are gone, replayed or discarded.")
        # What dies after this page was drawn is not what the visitor agreed to.
        pinned = {**given, "through": max(group.number for group in groups)}
        return self._page("confirm", action=action, given=given, pinned=pinned, groups=groups)

    def act(self, action: str, query: QueryParams) -> Redirect:
        app, database = self._app, self._database
        _, filters = _filters(query)
        if (through := _number(query, "through")) is None:
            raise HTTPException(400, "This post does not say which letters it was shown.")
        filters["through"] = through
        steps = dead.discard(database, filters)
        if action == "replay":
            redraft, force = app.runtime.redraft, "force" in query
            steps = dead.replay(database, filters, app.handlers, redraft, force, dry_run=False)
        job = Job(action, dead.count(database, filters))
        if not self._jobs.start(job, steps):
            return self._changed("/dead")
        if job.error:
            raise StoreError(f"The {action} stopped after {job.done:,}. {job.error}")
        # In the address, because the next request may reach another process.
        return self._changed("/dead", action=action, total=job.total, done=job.done)

    @property
    def _database(self) -> Database:
        return self._app.runtime.database

    def _look(self) -> _Snapshot:
        with self._counting:
            if (started := time.monotonic()) >= self._fresh_until:
                queues, past = self._app.status(), history.read(self._database)
                self._snapshot = _Snapshot(self._now(), queues, past)
                self._fresh_until = started + min(REST * (time.monotonic() - started), 30)
            return self._snapshot

    def _now(self) -> datetime:
        return to_datetime(self._app.runtime.store.now())

    def _page(self, template: str, **context: Any) -> Page:
        return Page(template, {"store": self._database.name, "now": self._now(), **context})

    def _changed(self, path: str, **query: Any) -> Redirect:
        with self._counting:
            self._fresh_until = -math.inf
        return Redirect(path, query)

    def _handler(self, query: QueryParams) -> str:
        if (name := query.get("handler", "")) not in self._app.handlers:
            raise HTTPException(404, "This app has no such handler.")
        return name


def _filters(query: QueryParams) -> tuple[dict[str, Any], Filters]:
    """The filters as a link carries them, and as the store takes them."""
    given: dict[str, Any] = {
        name: query[name] for name in ("handler", "error_type") if name in query
    }
    given |= {name: query[name] for name in ("tenant", "id") if query.get(name)}  # a search's boxes
    if any("\0" in value for value in given.values()):
        raise HTTPException(400, "A filter cannot hold a NUL.")
    if (number := _number(query, "number")) is not None:
        given["number"] = number
    filters = dict(given)
    if "id" in filters:
        filters["ids"] = [filters.pop("id")]
    return given, filters


def _number(query: QueryParams, name: str) -> int | None:
    if name not in query:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", query[name]):
        raise HTTPException(400, f"{name} must be a whole number.")
    return int(query[name])
