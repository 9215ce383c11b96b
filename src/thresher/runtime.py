"""An app's working parts, for Thresher's own command line, dashboard, telemetry and test harness.

They reach it as `app.runtime`. It is not part of the public interface.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from thresher.clock import Clock
from thresher.core.bundles import NewBundle
from thresher.core.endings import Recording
from thresher.core.errors import ConfigError, DecodeError
from thresher.core.handlers import AnyHandler, Handler, Lifespan
from thresher.core.intake import RAW, Intake, take_again
from thresher.core.keys import encode_scope
from thresher.core.letters import Hook
from thresher.core.messages import DeadRow, Draft, PublishOptions
from thresher.core.policy.state import Mode, Role
from thresher.core.routing import Router, locate
from thresher.core.rules import Rule
from thresher.core.schedules import Timer
from thresher.core.signatures import Need
from thresher.integrations.connections import publish_in
from thresher.requester import Requester
from thresher.stores import MEMORY, URL_FORMS, check_url, open_store
from thresher.stores.admin.status import MAX_LISTED_SCOPES, Setup, Status, read_status
from thresher.stores.protocol import Database
from thresher.stores.queue.committer import Committer
from thresher.stores.queue.publish import spooled
from thresher.stores.store import Store
from thresher.worker.charts import Charts
from thresher.worker.context import Middleware, WorkerContext
from thresher.worker.observer import Observer
from thresher.worker.session import Session, lifespans, working

if TYPE_CHECKING:
    from thresher.integrations.django.store import DjangoStore

Names = Iterable[AnyHandler | str] | AnyHandler | str | None


class Opened(NamedTuple):
    """A store that a process has opened."""

    url: str
    store: Store
    committer: Committer
    django: "DjangoStore | None" = None  # if the app's URL is django://

    def to_join(self, given: Any) -> Any:
        """The connection whose transaction a publish joins, given its `connection=`, or None.

        It raises if the publish joins none, and would wait for a lock that its caller holds.
        """
        if given is None and self.django:
            given = self.django.connection_in_atomic()
        if given is None or given is False:
            self.store.database.refuse_inside_handler_transaction()
            return None
        return given

    async def to_join_async(self, given: Any) -> Any:
        if self.django:
            return await self.django.on_calling_thread(self.to_join, given)
        return self.to_join(given)


@dataclass(eq=False, repr=False)  # the URL may hold a password
class Runtime:
    app: Any  # the `App` that it belongs to
    handlers: Mapping[str, AnyHandler]
    router: Router
    url: str | None
    rules: Sequence[Rule]
    middleware: Sequence[Middleware]
    lifespan: Lifespan | None
    hook: Hook | None
    intakes: Sequence[Intake]
    lease: float
    timers: Sequence[Timer]
    max_attempts: int | None
    threads: int
    recording: Recording
    clock: Clock = field(default_factory=Clock)
    observers: list[Observer] = field(default_factory=list)
    # Telemetry replaces this. It is given the message's class, or None for many messages.
    around_publish: Callable[[type | None], AbstractContextManager[Any]] = nullcontext
    # By process id. A child leaves its parent's entry alone: closing it would close the parent's
    # sockets too.
    opened: dict[int, Opened] = field(default_factory=dict)
    requesters: dict[int, Requester] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.url = None if self.url is None else self._checked(self.url)

    @property
    def given_url(self) -> str:
        return self.url or os.environ.get("THRESHER_STORE", "")

    @property
    def store(self) -> Store:
        return self.open().store

    @property
    def database(self) -> Database:
        return self.open().store.database

    def open(self) -> Opened:
        """This process's store. It connects on first use."""
        if opened := self.opened.get(os.getpid()):
            if not (opened.django and opened.django.has_moved()):
                return opened
            self.close()
        url = self.given_url
        if not url:
            raise ConfigError(
                f"This app has no store. Pass App(..., store=URL) or set THRESHER_STORE, to one "
                f"of {URL_FORMS}."
            )
        url = self._checked(url)
        if django := self.django_store():
            url = django.locate()
            store = django.open(url if url == MEMORY else self._checked(url), self.clock)
        else:
            store = open_store(url, self.clock)
        return self.opened.setdefault(os.getpid(), Opened(url, store, Committer(store), django))

    def django_store(self) -> "DjangoStore | None":
        if not self.given_url.startswith("django://"):
            return None
        from thresher.integrations.django.store import DjangoStore

        return DjangoStore(self.given_url)

    def requester(self) -> Requester:
        """This process's. Its threads start with the first request."""
        store, pid = self.open().store, os.getpid()
        if requester := self.requesters.get(pid):
            return requester
        made = Requester(store)
        if (requester := self.requesters.setdefault(pid, made)) is not made:
            made.close()
        return requester

    def close(self) -> None:
        if requester := self.requesters.pop(os.getpid(), None):
            requester.close()
        if opened := self.opened.pop(os.getpid(), None):
            opened.store.close()

    def chunks(
        self, messages: Iterable[object], options: PublishOptions, ids: list[str] | None = None
    ) -> Iterator[list[Draft]]:
        """`Router.chunks`, for arguments that a user has given."""
        self.router.check_many(messages, options)
        return self.router.chunks(messages, options, ids)

    def publish_chunks(
        self,
        chunks: Iterator[list[Draft]],
        bundle: NewBundle | None = None,
        connection: Any = None,
        listed: bool = False,
    ) -> int:
        """Gives the number of drafts that were repeats. With a `connection`, none is counted."""
        repeats: list[int] = []
        store = self.store
        # A list cannot stall, so a server may store one part of it while the next is encoded.
        overlap = listed and connection is None and not store.database.one_writer
        with spooled(chunks, needed=not overlap) as ready:
            if connection is None:
                store.publish(ready, repeats=repeats, bundle=bundle)
            else:
                publish_in(store.database, connection, ready, bundle)
        return sum(repeats)

    def redraft(self, row: DeadRow) -> Draft | None:
        """The letter with the keys that today's handler gives it, or None if it can give none."""
        draft = Draft(
            row.queue, row.scope, row.id, row.kind, row.body, row.key,
            headers=row.headers, sent_at=row.sent_at, priority=row.priority, version=row.version,
            bundles=row.bundles,
        )  # fmt: skip
        handler = self.handlers.get(row.queue)
        if row.kind.startswith(RAW):
            return take_again(row, handler, self.intakes) if handler else None
        if handler is None:
            return draft
        try:
            message = handler.decode(row.kind, row.body)
        except DecodeError:
            return draft  # it returns to the dead letters, unless the worker is newer than this
        draft.key, draft.version, draft.scope = None, None, encode_scope(row.tenant, None)
        try:
            locate(draft, handler, message, row.tenant)
        except Exception:
            return None
        return draft

    def status(self, most_scopes: int | None = MAX_LISTED_SCOPES) -> Status:
        feeds = {intake.source.name: intake.handlers for intake in self.intakes}
        setup = Setup(self.handlers, feeds, self.timers, self.max_attempts, self.hook is not None)
        return read_status(self.database, setup, most_scopes)

    def select(self, only: Names = None, exclude: Names = None) -> list[AnyHandler]:
        """The handlers that a worker is to run."""
        names = self.handlers.keys() if only is None else self._names(only)
        names = names - self._names(exclude or ())
        if self.handlers and not names:
            raise ConfigError(f"No handler is left to run. The app has {', '.join(self.handlers)}.")
        return [handler for name, handler in self.handlers.items() if name in names]

    def worker_context(
        self,
        mode: Mode,
        observers: Sequence[Observer] = (),
        handlers: Sequence[AnyHandler] | None = None,
    ) -> WorkerContext:
        handlers = self.select() if handlers is None else handlers
        queues = {handler.name for handler in handlers}
        publishes = mode.role is not Role.APART  # such a process is expected to die
        return WorkerContext(
            store=self.store,
            handlers=handlers,
            router=self.router,
            lease=self.lease,
            rules=self.rules,
            max_attempts=self.max_attempts,
            middleware=self.middleware,
            hook=self.hook,
            threads=self.threads,
            recording=self.recording,
            awaited=self._awaited,
            intakes=[i for i in self.intakes if publishes and not queues.isdisjoint(i.handlers)],
            timers=self.timers if publishes else (),
            observers=[Charts(queues), *self.observers, *observers],
            mode=mode,
        )

    def working(
        self, context: WorkerContext, on_open: Callable[[], None] | None = None
    ) -> AbstractAsyncContextManager[Session]:
        """A worker that runs inside the lifespans of the app and of its own handlers."""
        return working(context, self.lifespans(context.handlers), on_open)

    def lifespans(
        self, handlers: Iterable[AnyHandler]
    ) -> AbstractAsyncContextManager[Mapping[str, Any]]:
        return lifespans(self.app, self.lifespan, handlers)

    def _awaited(self) -> set[str]:
        requester = self.requesters.get(os.getpid())
        return requester.awaited() if requester else set()

    def _names(self, given: Iterable[AnyHandler | str] | AnyHandler | str) -> set[str]:
        listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        names = [one.name if isinstance(one, Handler) else str(one) for one in listed]
        if unknown := [name for name in names if name not in self.handlers]:
            known = ", ".join(self.handlers) or "none"
            raise ConfigError(f"The app has no handler {unknown[0]!r}. It has: {known}.")
        return set(names)

    def _checked(self, url: str) -> str:
        url = check_url(url)
        if url.startswith("django://"):  # its kind is known only at first use
            return url
        on_postgres = url.startswith("postgres")
        for handler in self.handlers.values():
            if handler.connection and (handler.connection is Need.SQLITE) == on_postgres:
                fitting = Need.PSYCOPG if on_postgres else Need.SQLITE
                raise ConfigError(
                    f"{handler.name} asks for a {handler.connection.value}, but this store lends "
                    f"a {fitting.value}. Change the annotation or the store."
                )
        return url
