"""`App`: a list of handlers and the store that they share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
)
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from thresher.bundles import Bundles
from thresher.core.bundles import Bundle
from thresher.core.endings import Recording
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler, Handler, check_count, check_max_attempts
from thresher.core.intake import intakes_for
from thresher.core.keys import encode_key
from thresher.core.letter_copies import copies_of, with_letters_decoded
from thresher.core.letters import Hook
from thresher.core.limits import check_one_meaning
from thresher.core.messages import DeadLetter, Headers, PerMessage, PublishOptions
from thresher.core.policy.state import Mode
from thresher.core.requests import make_request
from thresher.core.routing import Router
from thresher.core.rules import Rule, check_rules
from thresher.core.schedules import Schedule, timers_for
from thresher.core.sources import Source
from thresher.core.times import Duration, seconds
from thresher.dead_letters import DeadLetters
from thresher.filters import check_target
from thresher.history import History
from thresher.integrations.connections import publish_in, publish_in_async
from thresher.messages import Messages
from thresher.runtime import Names, Runtime
from thresher.stores.admin import pausing
from thresher.stores.admin.status import QueueStatus
from thresher.stores.queue import versions
from thresher.stores.queue.publish import spooled
from thresher.worker.context import Middleware
from thresher.worker.session import run_loop
from thresher.worker.totals import Drained

Lifespan = Callable[["App"], AbstractAsyncContextManager[Any]]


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
        schedules: Iterable[Schedule] = (),
        max_attempts: int | None = None,
        threads: int = 32,
        history: Duration = timedelta(days=1),
    ) -> None:
        self.handlers = with_letters_decoded(_by_name(handlers))
        _functions(
            filter(None, [lifespan, on_dead_letter]), "lifespan and on_dead_letter are functions"
        )
        check_one_meaning(limit for handler in self.handlers.values() for limit in handler.limits)
        router = Router(self.handlers.values(), lambda: self.runtime.clock.now())
        timers = timers_for(schedules, router)
        self.runtime = Runtime(
            app=self,
            handlers=self.handlers,
            router=router,
            url=store,
            rules=check_rules(rules),
            middleware=_functions(middleware, "middleware takes a list of functions"),
            lifespan=lifespan,
            hook=on_dead_letter,
            intakes=intakes_for(sources, router),
            lease=seconds(lease, "lease", positive=True),
            timers=timers,
            max_attempts=check_max_attempts(max_attempts),
            threads=check_count(threads, "threads"),
            recording=Recording(
                seconds(history, "history"),
                keeps_keys=on_dead_letter is None,
                scheduled={queue for timer in timers for queue in timer.queues},
                copies_of=partial(copies_of, self.handlers)
                if DeadLetter in router.classes
                else None,
            ),
        )
        self.dead_letters = DeadLetters(self.runtime)
        self.messages = Messages(self.runtime)
        self.history = History(self.runtime)
        self.bundles = Bundles(self.runtime)

    def publish(
        self,
        message: object,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        headers: Headers | None = None,
        connection: Any = None,
    ) -> str:
        """Store the message durably, and return its id.

        A repeated class, tenant and `id` is ignored while the first is pending and for an hour
        after. With `connection`, the message is stored when the caller's transaction commits. On a
        django:// store that is the open `atomic` block by default, and `False` means none.
        """
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        with self.runtime.around_publish(type(message)):
            message_id, drafts = self.runtime.router.draft(message, options)
            opened = self.runtime.open()
            if (joined := opened.to_join(connection)) is not None:
                publish_in(opened.store.database, joined, [drafts])
            else:
                opened.committer.publish(drafts)
        return message_id

    async def publish_async(
        self,
        message: object,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        headers: Headers | None = None,
        connection: Any = None,
    ) -> str:
        """As `publish`. Concurrent calls share a commit."""
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        with self.runtime.around_publish(type(message)):
            message_id, drafts = self.runtime.router.draft(message, options)
            opened = self.runtime.open()
            if (joined := await opened.to_join_async(connection)) is not None:
                await publish_in_async(opened.store.database, joined, [drafts])
            else:
                await opened.committer.publish_async(drafts)
        return message_id

    def publish_many(
        self,
        messages: Iterable[object],
        *,
        tenant: PerMessage[str] = None,
        id: PerMessage[str] = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        headers: PerMessage[Headers] = None,
        connection: Any = None,
        bundle: Bundle | None = None,
    ) -> list[str]:
        """Store all of the messages or none, and return their ids.

        `tenant`, `id` and `headers` may be functions of the message. A `bundle` follows them, and
        all that they lead to, until nothing of it is pending.
        """
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        with self.runtime.around_publish(None):
            ids: list[str] = []
            new, options = self.runtime.router.bundle(bundle, options)
            chunks = self.runtime.chunks(messages, options, ids)
            joined = self.runtime.open().to_join(connection)
            self.runtime.publish_chunks(
                chunks, new, joined, listed=isinstance(messages, list | tuple) and id is None
            )
        return ids

    async def publish_many_async(
        self,
        messages: Iterable[object],
        *,
        tenant: PerMessage[str] = None,
        id: PerMessage[str] = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        headers: PerMessage[Headers] = None,
        connection: Any = None,
        bundle: Bundle | None = None,
    ) -> list[str]:
        """As `publish_many`. The iterable is read on a thread."""
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        with self.runtime.around_publish(None):
            ids: list[str] = []
            new, options = self.runtime.router.bundle(bundle, options)
            chunks = self.runtime.chunks(messages, options, ids)
            if (joined := await self.runtime.open().to_join_async(connection)) is None:
                await asyncio.to_thread(self.runtime.publish_chunks, chunks, new)
                return ids
            with ExitStack() as stack:
                ready = await asyncio.to_thread(stack.enter_context, spooled(chunks))
                await publish_in_async(self.runtime.database, joined, ready, new)
        return ids

    def request(
        self,
        message: object,
        timeout: Duration = 30,
        returns: Any = Any,
        handler: AnyHandler | str | None = None,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        headers: Headers | None = None,
    ) -> Any:
        """Publish the message, wait for its handler's reply, and return that as a `returns`.

        Raises `RequestFailed` if the message dies or is discarded. A `TimeoutError` leaves it
        queued. `handler` says whose reply to wait for, if several take the message.
        """
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        with self.runtime.around_publish(type(message)):
            _, drafts = self.runtime.router.draft(message, options)
            request = make_request(drafts, handler, timeout, returns)
        return self.runtime.requester().wait(request)

    async def request_async(
        self,
        message: object,
        timeout: Duration = 30,
        returns: Any = Any,
        handler: AnyHandler | str | None = None,
        *,
        tenant: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        expires_in: Duration | None = None,
        headers: Headers | None = None,
    ) -> Any:
        """As `request`. Cancelling it ends the wait, and leaves the message queued."""
        options = PublishOptions(tenant, id, delay, at, priority, expires_in, headers)
        with self.runtime.around_publish(type(message)):
            _, drafts = self.runtime.router.draft(message, options)
            request = make_request(drafts, handler, timeout, returns)
        await self.runtime.open().to_join_async(False)  # raises if it would wait for its caller
        return await self.runtime.requester().wait_async(request)

    def drain(self, give_up: bool = False, *, only: Names = None, exclude: Names = None) -> Drained:
        """Work in this process until nothing more can be finished.

        It leaves delayed messages, suspects, and scopes that are down or paused. With `give_up`,
        for tests and one-off loads, it tries every message and dead-letters those that fail alone.
        `only` and `exclude` take handlers or their names, and choose which of them run.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # as in a notebook
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.drain, give_up, only=only, exclude=exclude).result()
        return run_loop(self.drain_async(give_up, only=only, exclude=exclude))

    async def drain_async(
        self, give_up: bool = False, *, only: Names = None, exclude: Names = None
    ) -> Drained:
        """As `drain`. Async handlers run on the caller's loop."""
        mode, handlers = Mode(draining=True, give_up=give_up), self.runtime.select(only, exclude)
        async with self.runtime.working(self.runtime.worker_context(mode, (), handlers)) as session:
            await session.wait()
        return session.worker.counts

    @asynccontextmanager
    async def running(self, *, only: Names = None, exclude: Names = None) -> AsyncIterator["App"]:
        """A worker inside the caller's loop. Leaving the block lets running calls finish."""
        handlers = self.runtime.select(only, exclude)
        async with self.runtime.working(self.runtime.worker_context(Mode(), (), handlers)):
            yield self

    def status(self) -> dict[str, QueueStatus]:
        """Each queue by name, those whose handler is gone included."""
        return self.runtime.status().queues

    def pause(self, handler: str | AnyHandler, tenant: str | None = None) -> None:
        """Hold a handler, or one tenant of it, on every worker. Running calls finish."""
        pausing.pause(self.runtime.database, *check_target(self.runtime, handler, tenant))

    def resume(self, handler: str | AnyHandler, tenant: str | None = None) -> None:
        """End a handler's pauses, or one tenant's. What is failing there is tried at once."""
        pausing.resume(self.runtime.database, *check_target(self.runtime, handler, tenant))

    def forget_versions(
        self, handler: str | AnyHandler, tenant: str | None = None, key: object = None
    ) -> int:
        """Forget which versions a handler has handled, so that lower ones run. Returns how many.

        `tenant`, and a `key` as `coalesce_by` gives it, narrow that down.
        """
        queue, tenant = check_target(self.runtime, handler, tenant)
        encoded = encode_key(key)
        return versions.forget(self.runtime.database, queue, tenant, [encoded] if encoded else None)

    def close(self) -> None:
        """Release connections and threads. A later use opens them again."""
        self.runtime.close()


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
