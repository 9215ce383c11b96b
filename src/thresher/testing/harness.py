"""What a test holds: one app's store in memory, the means to run it, and what has happened."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from random import Random
from typing import Any

from thresher.app import App
from thresher.bundles import Watch
from thresher.clock import Clock, VirtualClock
from thresher.core.bundles import Progress
from thresher.core.contents import Contents
from thresher.core.diagnosis import leaves
from thresher.core.errors import ConfigError
from thresher.core.handlers import AnyHandler, Handler
from thresher.core.messages import DeadLetter, Envelope
from thresher.core.policy.state import Mode
from thresher.core.rules import Poison, RetryLater
from thresher.core.signatures import Need
from thresher.core.times import Duration, seconds, to_datetime
from thresher.integrations.stand_in import StandIn
from thresher.runtime import Names, Opened
from thresher.stores.admin import pausing
from thresher.stores.queue.committer import Committer
from thresher.stores.store import Store
from thresher.testing import django
from thresher.testing.hosting import Host, host_async, host_sync
from thresher.testing.requests import VirtualRequester
from thresher.testing.stepper import Stepper
from thresher.worker import invoke
from thresher.worker.log import LogObserver
from thresher.worker.observer import Report
from thresher.worker.totals import Drained, Totals

# A trigger sees every way of publishing, and forgets what is rolled back.
_KEEP_PUBLISHED = """
CREATE TEMP TABLE thresher_published (queue, id, kind, body);
CREATE TEMP TRIGGER thresher_keep AFTER INSERT ON thresher_messages
BEGIN INSERT INTO thresher_published VALUES (new.queue, new.id, new.kind, new.body); END;
"""

LONGEST_WAIT = 30 * 86_400  # for a bundle, with no timeout

_Errors = tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Call:
    """One call of a handler. `items` is a list for a single-message handler too."""

    handler: str
    items: list[Any]
    tenant: str | None
    error: BaseException | None
    at: datetime
    members: tuple[Envelope[Any], ...] = field(repr=False)


@dataclass(eq=False)
class _Expectation:
    errors: _Errors
    met: bool = False


class Harness:
    """Handlers run only inside `drain`, `advance` and a request, one call at a time."""

    def __init__(self, app: App, clock: VirtualClock) -> None:
        self.app = app
        self.calls: list[Call] = []
        self.follow_ups: list[Any] = []  # what handlers published through `Outcome`
        self._clock = clock
        self._random = Random(0)
        self._log = LogObserver(shows_errors=app.runtime.hook is None)
        self._handlers = {name: _for_memory(handler) for name, handler in app.handlers.items()}
        self._expectations: list[_Expectation] = []
        self._hook_errors: list[BaseException] = []
        self._closed = False
        in_django = app.runtime.django_store()
        self._database = StandIn(Clock(), in_django.alias if in_django else None, for_harness=True)
        with self._database.write():
            pass  # creates the schema
        self._database.clock = clock  # only now, because reading it would start it
        self.connection.executescript(_KEEP_PUBLISHED)
        store = Store(self._database)
        self.opened = Opened("memory://", store, Committer(store), in_django)
        self.requester = VirtualRequester(
            app,
            store,
            self.select,
            lambda host, end, done: self._play(host, Mode(), end, False, done),
        )

    def publish(self, *messages: object, **options: Any) -> list[str]:
        """Publish each as `app.publish` does, with its options, and return the ids."""
        self._check_open()
        return [self.app.publish(message, **options) for message in messages]

    def drain(self, give_up: bool = False, *, only: Names = None, exclude: Names = None) -> Drained:
        """As `app.drain` with `retry_for=0`. The clock moves only by the backoff of attempts."""
        __tracebackhide__ = True
        with host_sync(self.app, handlers := self.select(only, exclude)) as host:
            result = self._play(host.only(handlers), Mode(True, give_up, skip_retry_for=True))
        return _counts_or_raise(result)

    async def drain_async(
        self, give_up: bool = False, *, only: Names = None, exclude: Names = None
    ) -> Drained:
        """As `drain`. Async handlers run on the caller's loop."""
        __tracebackhide__ = True
        async with host_async(self.app, handlers := self.select(only, exclude)) as host:
            result = await asyncio.to_thread(
                self._play, host.only(handlers), Mode(True, give_up, skip_retry_for=True)
            )
        return _counts_or_raise(result)

    def advance(self, duration: Duration, *, exact: bool = False) -> Drained:
        """Let this much time pass, and do what a running worker would do in it.

        Unless `exact`, a handler that only repeats the same failing calls is tried less often.
        """
        __tracebackhide__ = True
        end = self._clock.now() + seconds(duration, "duration")
        with host_sync(self.app, self.select()) as host:
            result = self._play(host, Mode(), end, exact)
        return _counts_or_raise(result)

    async def advance_async(self, duration: Duration, *, exact: bool = False) -> Drained:
        """As `advance`. Async handlers run on the caller's loop."""
        __tracebackhide__ = True
        end = self._clock.now() + seconds(duration, "duration")
        async with host_async(self.app, self.select()) as host:
            result = await asyncio.to_thread(self._play, host, Mode(), end, exact)
        return _counts_or_raise(result)

    @contextmanager
    def expect(self, *errors: type[BaseException]) -> Iterator[None]:
        """In this block handlers may raise these errors, and at least one call must."""
        __tracebackhide__ = True
        if not errors or not all(
            isinstance(cls, type) and issubclass(cls, BaseException) for cls in errors
        ):
            raise ConfigError("expect takes exception classes, as in expect(ValueError).")
        expectation = _Expectation(errors)
        self._expectations.append(expectation)
        try:
            yield
        finally:
            self._expectations.remove(expectation)
        if not expectation.met:
            names = " or ".join(cls.__name__ for cls in errors)
            raise AssertionError(f"No handler raised {names} in this block.")

    def stub(self, handler: AnyHandler | str, function: Callable[..., Any] | None = None) -> None:
        """Call this function, or nothing, in the handler's place. Its options stay as they are."""
        name = self._name(handler)
        self._handlers[name] = self.app.handlers[name].with_function(function or _do_nothing)

    def calls_of(self, handler: AnyHandler | str) -> list[Call]:
        name = self._name(handler)
        return [call for call in self.calls if call.handler == name]

    @property
    def published(self) -> list[Any]:
        """Every message that was stored, in order. Follow-ups and replays are among them."""
        connection = self.connection
        with self._database.read():
            rows = connection.execute("SELECT * FROM thresher_published").fetchall()
        return self._decode(rows)

    @property
    def dead_letters(self) -> list[DeadLetter]:
        self._check_open()
        return list(self.app.dead_letters.find())

    @property
    def now(self) -> datetime:
        return to_datetime(self._clock.now())

    @property
    def connection(self) -> sqlite3.Connection:
        """The database that a handler is lent. Create its tables here, and read what it wrote."""
        self._check_open()
        return self._database.writer

    def select(self, only: Names = None, exclude: Names = None) -> list[AnyHandler]:
        """These of the app's handlers, or their stubs. It is for the sandbox."""
        return [self._handlers[one.name] for one in self.app.runtime.select(only, exclude)]

    def wait(self, id: str, timeout: Duration | None) -> Progress:
        """Stands in for `app.bundles.wait`, and runs the handlers. It is for the sandbox."""
        __tracebackhide__ = True
        with host_sync(self.app, self.select()) as host:
            return self._wait(host, Watch(self.app.bundles, id, timeout))

    async def wait_async(self, id: str, timeout: Duration | None) -> Progress:
        __tracebackhide__ = True
        async with host_async(self.app, self.select()) as host:
            return await asyncio.to_thread(self._wait, host, Watch(self.app.bundles, id, timeout))

    def close(self) -> None:
        self._closed = True
        self._database.close()

    def _check_open(self) -> None:
        if self._closed:  # the app is back on its real store
            raise ConfigError("This harness's test has ended. Ask thresher_test for another.")

    def _wait(self, host: Host, watch: Watch) -> Progress:
        __tracebackhide__ = True
        watch.timeout = min(watch.timeout, LONGEST_WAIT)
        end = self._clock.now() + watch.timeout
        _counts_or_raise(self._play(host, Mode(), end, False, lambda: bool(watch.finished())))
        if not (progress := watch.finished()):
            raise watch.timed_out()
        return progress

    def _play(
        self,
        host: Host,
        mode: Mode,
        end: float | None = None,
        exact: bool = True,
        done: Callable[[], bool] = lambda: False,
    ) -> Drained | BaseException:
        """An error is returned: the lifespan would not see it in a worker, and might hide it."""
        __tracebackhide__ = True

        def collected() -> bool:
            self.requester.collect()
            return done()

        with self.requester.turn(host):
            return django.without_locals().run(self._step, host, mode, end, exact, collected)

    def _step(
        self, host: Host, mode: Mode, end: float | None, exact: bool, done: Callable[[], bool]
    ) -> Drained | BaseException:
        __tracebackhide__ = True
        self._check_open()
        totals, clock = Totals(), self._clock
        context = self.app.runtime.worker_context(
            mode._replace(started_at=clock.now()),
            [totals, self._log],
            [self._handlers[name] for name in host.states],
        )
        context.store = self.opened.store
        context.random = self._random
        context.loop, context.states = host
        context.hook = context.hook and (lambda letter: self._watch_hook(letter, host))
        for queue in context.queues:
            pausing.skip_waits(self._database, queue, mode)
        stepper = Stepper(context, clock, self._after_call, self._judge)
        try:
            if end is None:
                stepper.run(done=done)
            else:
                stepper.run(end, exact, done)
                clock.advance(0 if done() else max(0, end - clock.now()))
        except BaseException as error:
            return error
        context.store.purge(context.queues)
        totals.counts.left = context.store.count_pending(context.queues)
        return totals.counts

    def _watch_hook(self, letter: DeadLetter, host: Host) -> Any:
        assert self.app.runtime.hook
        try:
            return invoke.resolve(self.app.runtime.hook(letter), host.loop)
        except BaseException as error:  # the engine only logs it
            self._hook_errors.append(error)
            raise

    def _after_call(self, report: Report, items: list[Any]) -> None:
        __tracebackhide__ = True
        name, error = report.handler.name, report.settlement.verdict.error
        if report.size is not None:
            contents = Contents(report.handler, report.lease)
            at = to_datetime(report.lease.began_at)
            self.calls.append(Call(name, items, contents.tenant, error, at, contents.envelopes))
        drafts = report.settlement.follow_ups
        self.follow_ups += self._decode((d.queue, d.id, d.kind, d.body) for d in drafts)
        hook_errors, self._hook_errors = self._hook_errors, []
        for each in report.settlement.verdict.errors.values() or [error]:
            if each is not None:
                self._judge(each, f"the handler {name}")
        for hook_error in hook_errors:
            self._judge(hook_error, "on_dead_letter")

    def _judge(self, error: BaseException, raiser: str) -> None:
        __tracebackhide__ = True
        # `Poison` and `RetryLater` are answers, not errors.
        parts = leaves(error)
        unexpected = [leaf for leaf in parts if not isinstance(leaf, Poison | RetryLater)]
        for expectation in self._expectations:
            expectation.met |= any(isinstance(e, expectation.errors) for e in [error, *parts])
            covers_all = isinstance(error, expectation.errors)
            unexpected = [
                e for e in unexpected if not (covers_all or isinstance(e, expectation.errors))
            ]
        if not unexpected:
            return
        error.add_note(
            f"Raised by {raiser}. If the test means it to be, run it inside "
            f"`with harness.expect({type(unexpected[0]).__name__}):`."
        )
        raise error.with_traceback(_without_engine(error.__traceback__))

    def _decode(self, copies: Iterable[tuple[str, str, str, bytes]]) -> list[Any]:
        """Each message once, though every handler of its class has a copy."""
        messages, last, queues = [], None, set[str]()
        for queue, message_id, kind, body in copies:
            if (message_id, body) != last or queue in queues:
                messages.append(self.app.handlers[queue].decode(kind, body))
                last, queues = (message_id, body), set()
            queues.add(queue)
        return messages

    def _name(self, handler: AnyHandler | str) -> str:
        name = handler.name if isinstance(handler, Handler) else handler
        if name not in self._handlers:
            raise ConfigError(f"The app has no handler {name!r}, only {', '.join(self._handlers)}.")
        return name


def _counts_or_raise(result: Drained | BaseException) -> Drained:
    __tracebackhide__ = True
    if isinstance(result, BaseException):
        raise result
    return result


def _without_engine(traceback: Any) -> Any:
    """The traceback from its first frame that is not Thresher's own, if it has one."""
    rest = traceback
    while rest and rest.tb_frame.f_globals.get("__name__", "").startswith("thresher."):
        rest = rest.tb_next
    return rest or traceback


def _for_memory(handler: AnyHandler) -> AnyHandler:
    """The handler, or a stand-in if it would reach a broker or cannot run in memory."""
    if getattr(handler.function, "__module__", None) == "thresher.brokers.sending":
        return handler.with_function(_do_nothing)
    need = handler.connection
    if need is None or need is Need.SQLITE:
        return handler

    def refuse(items: object) -> None:
        raise ConfigError(
            f"{handler.name} asks for a {need.value}, and a store in memory has none to lend. "
            f"Give it one of the test's own: harness.stub({handler.name!r}, lambda items: "
            f"{handler.name}(items, connection))."
        )

    return handler.with_function(refuse)


def _do_nothing(items: object) -> None:
    pass
