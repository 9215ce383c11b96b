"""`App`: a list of handlers and the store that they share."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from typing import Any, NamedTuple

from thresher.clock import Clock
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler, Handler
from thresher.core.intake import intakes_for
from thresher.core.letters import Hook
from thresher.core.messages import Draft
from thresher.core.policy.state import Mode
from thresher.core.routing import Headers, PerMessage, Router
from thresher.core.rules import Rule, check_rules
from thresher.core.signatures import Need
from thresher.core.sources import Source
from thresher.core.times import Duration, seconds
from thresher.dead_letters import DeadLetters
from thresher.integrations.connections import publish_in, publish_in_async
from thresher.stores import URL_FORMS, check_url, open_store
from thresher.stores.admin.status import QueueStatus, read_status
from thresher.stores.queue.committer import Committer
from thresher.stores.queue.publish import spooled
from thresher.stores.store import Store
from thresher.worker.context import Middleware, WorkerContext
from thresher.worker.history import History
from thresher.worker.observer import Observer
from thresher.worker.session import Session, run_loop, working
from thresher.worker.totals import Drained

Lifespan = Callable[["App"], AbstractAsyncContextManager[Any]]


class _Opened(NamedTuple):
    url: str
    store: Store
    committer: Committer


class App:
    """Building one opens nothing. It may be shared by threads, and built before a fork."""

    def __init__(
        self,
        handlers: Iterable[AnyHandler],
        store: str | None = None,
        rules: Iterable[Rule] = (),
        middleware: Iterable[Middleware] = (),
        lifespan: Lifespan | None = None,
        on_dead_letter: Hook | None = None,
        sources: Iterable[Source] = (),
        lease: Duration = 30,
    ) -> None:
        self.handlers = _by_name(handlers)
        self._url = None if store is None else self._check_store(store)
        self._rules = check_rules(rules)
        self._middleware = _functions(middleware, "middleware takes a list of functions")
        _functions(
            filter(None, [lifespan, on_dead_letter]), "lifespan and on_dead_letter are functions"
        )
        self._lifespan = lifespan
        self._hook = on_dead_letter
        self._lease = seconds(lease, "lease", positive=True)
        self._router = Router(self.handlers.values())
        self._intakes = intakes_for(sources, self._router)
        self.dead_letters = DeadLetters(lambda: self._store.database, self.handlers, self._intakes)
        self._clock = Clock()
        self._observers: list[Observer] = []
        # Telemetry replaces this. It is given the message's class, or None for many messages.
        self._around_publish: Callable[[type | None], AbstractContextManager[Any]] = nullcontext
        # By process id. A child leaves its parent's entry alone: closing it would close the
        # parent's sockets too.
        self._opened: dict[int, _Opened] = {}

    def publish(
        self,
        message: object,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        expires_in: Duration | None = None,
        headers: Headers | None = None,
        connection: Any = None,
    ) -> str:
        """Store the message durably, and return its id.

        A repeated class, tenant and `id` is ignored while the first is pending and for an hour
        after. With `connection`, the message is stored when the caller's transaction commits.
        """
        with self._around_publish(type(message)):
            message_id, drafts = self._router.draft(message, tenant, id, delay, expires_in, headers)
            _, store, committer = self._open()
            if connection is not None:
                publish_in(store.database, connection, [drafts])
            else:
                store.database.refuse_inside_handler_transaction()
                committer.publish(drafts)
        return message_id

    async def publish_async(
        self,
        message: object,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        expires_in: Duration | None = None,
        headers: Headers | None = None,
        connection: Any = None,
    ) -> str:
        """As `publish`. Concurrent calls share a commit."""
        with self._around_publish(type(message)):
            message_id, drafts = self._router.draft(message, tenant, id, delay, expires_in, headers)
            _, store, committer = self._open()
            if connection is not None:
                await publish_in_async(store.database, connection, [drafts])
            else:
                await committer.publish_async(drafts)
        return message_id

    def publish_many(
        self,
        messages: Iterable[object],
        *,
        tenant: PerMessage[str] = None,
        id: PerMessage[str] = None,
        delay: Duration | None = None,
        expires_in: Duration | None = None,
        headers: PerMessage[Headers] = None,
        connection: Any = None,
    ) -> list[str]:
        """Store all of the messages or none, and return their ids.

        `tenant`, `id` and `headers` may be functions of the message.
        """
        with self._around_publish(None):
            ids: list[str] = []
            chunks = self._chunks(messages, tenant, id, delay, expires_in, headers, ids)
            self._publish_chunks(
                chunks, connection, listed=isinstance(messages, list | tuple) and id is None
            )
        return ids

    async def publish_many_async(
        self,
        messages: Iterable[object],
        *,
        tenant: PerMessage[str] = None,
        id: PerMessage[str] = None,
        delay: Duration | None = None,
        expires_in: Duration | None = None,
        headers: PerMessage[Headers] = None,
        connection: Any = None,
    ) -> list[str]:
        """As `publish_many`. The iterable is read on a thread."""
        with self._around_publish(None):
            ids: list[str] = []
            chunks = self._chunks(messages, tenant, id, delay, expires_in, headers, ids)
            if connection is None:
                await asyncio.to_thread(self._publish_chunks, chunks)
                return ids
            with ExitStack() as stack:
                ready = await asyncio.to_thread(stack.enter_context, spooled(chunks))
                await publish_in_async(self._store.database, connection, ready)
        return ids

    def drain(self, give_up: bool = False) -> Drained:
        """Work in this process until nothing more can be finished.

        It leaves delayed messages, suspects, and scopes that are down or paused. With `give_up`,
        for tests and one-off loads, it tries every message and dead-letters those that fail alone.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # as in a notebook
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.drain, give_up).result()
        return run_loop(self.drain_async(give_up))

    async def drain_async(self, give_up: bool = False) -> Drained:
        """As `drain`. Async handlers run on the caller's loop."""
        async with self._working(self._setup(Mode(draining=True, give_up=give_up))) as session:
            await session.wait()
        return session.worker.counts

    @asynccontextmanager
    async def running(self) -> AsyncIterator["App"]:
        """A worker inside the caller's loop. Leaving the block lets running calls finish."""
        async with self._working(self._setup(Mode())):
            yield self

    def status(self) -> dict[str, QueueStatus]:
        """Each queue by name, those whose handler is gone included."""
        feeds = {intake.source.name: intake.handlers for intake in self._intakes}
        return read_status(self._store.database, self.handlers, feeds)

    def close(self) -> None:
        """Release connections and threads. A later use opens them again."""
        if opened := self._opened.pop(os.getpid(), None):
            opened.store.close()

    # The rest is for Thresher's own command line, dashboard and test plugin.

    @property
    def _store(self) -> Store:
        return self._open().store

    def _open(self) -> _Opened:
        if opened := self._opened.get(os.getpid()):
            return opened
        url = self._url or os.environ.get("THRESHER_STORE")
        if not url:
            raise ConfigError(
                f"This app has no store. Pass App(..., store=URL) or set THRESHER_STORE, to one "
                f"of {URL_FORMS}."
            )
        url = self._check_store(url)
        store = open_store(url, self._clock)
        return self._opened.setdefault(os.getpid(), _Opened(url, store, Committer(store)))

    def _check_store(self, url: str) -> str:
        url = check_url(url)
        on_postgres = url.startswith("postgres")
        for handler in self.handlers.values():
            if handler.connection and (handler.connection is Need.SQLITE) == on_postgres:
                fitting = Need.PSYCOPG if on_postgres else Need.SQLITE
                raise ConfigError(
                    f"{handler.name} asks for a {handler.connection.value}, but this store lends "
                    f"a {fitting.value}. Change the annotation or the store."
                )
        return url

    def _chunks(
        self,
        messages: Iterable[object],
        tenant: PerMessage[str],
        id: PerMessage[str],
        *rest: Any,
    ) -> Iterator[list[Draft]]:
        if isinstance(id, str):
            raise ConfigError(
                "With one id for all, only the first message would be stored. Give publish_many a "
                "function of the message, as in id=lambda m: m.order_id."
            )
        if not isinstance(messages, Iterable) or type(messages) in self._router.classes:
            raise ConfigError("publish_many takes an iterable of messages. Use publish for one.")
        return self._router.chunks(messages, tenant, id, *rest)

    def _publish_chunks(
        self, chunks: Iterator[list[Draft]], connection: Any = None, listed: bool = False
    ) -> None:
        store = self._store
        # A list cannot stall, so a server may store one part of it while the next is encoded.
        overlap = listed and connection is None and not store.database.one_writer
        with spooled(chunks, needed=not overlap) as ready:
            if connection is None:
                store.publish(ready)
            else:
                publish_in(store.database, connection, ready)

    def _setup(self, mode: Mode, observers: Sequence[Observer] = ()) -> WorkerContext:
        return WorkerContext(
            store=self._store,
            handlers=list(self.handlers.values()),
            router=self._router,
            lease=self._lease,
            rules=self._rules,
            middleware=self._middleware,
            hook=self._hook,
            intakes=self._intakes,
            observers=[History(self.handlers), *self._observers, *observers],
            mode=mode,
        )

    def _working(
        self, setup: WorkerContext, on_open: Callable[[], None] | None = None
    ) -> AbstractAsyncContextManager[Session]:
        lifespan = self._lifespan(self) if self._lifespan else nullcontext()
        if not isinstance(lifespan, AbstractAsyncContextManager):
            raise ConfigError(
                "lifespan must give an async context manager. Decorate it with "
                "@contextlib.asynccontextmanager."
            )
        return working(setup, lifespan, on_open)


def _by_name(handlers: Iterable[AnyHandler]) -> Mapping[str, AnyHandler]:
    if not isinstance(handlers, Iterable):
        raise ConfigError("App takes a list of handlers, as in App([index, notify]).")
    listed = list(handlers)
    for handler in listed:
        if not isinstance(handler, Handler):
            raise ConfigError(
                f"{getattr(handler, '__name__', type(handler).__name__)} is not a handler. "
                "Decorate it with @thresher.batch or @thresher.handler, above any other decorator."
            )
    for name, count in Counter(handler.name for handler in listed).items():
        if count > 1:
            raise ConfigError(
                f"{count} handlers are named {name}, and would share a queue. Give each its own "
                "name=, and list each once."
            )
    return {handler.name: handler for handler in listed}


def _functions(given: Iterable[Any], rule: str) -> tuple[Any, ...]:
    if isinstance(given, Iterable) and all(map(callable, functions := tuple(given))):
        return functions
    raise ConfigError(f"App's {rule}.")
