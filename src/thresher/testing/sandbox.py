"""Keeps every app off its real store.

It replaces methods of classes, and not of one app, so it needs no word of which apps there are.
It holds for all threads, for apps that are built later, and for `publish = app.publish`.
"""

import threading
from contextlib import ExitStack
from datetime import datetime
from functools import partial, partialmethod
from typing import Any, NoReturn, Self
from unittest.mock import patch
from weakref import WeakSet

from msgspec.structs import replace

from thresher.app import App
from thresher.bundles import Bundles
from thresher.core.errors import ConfigError
from thresher.core.messages import PublishOptions
from thresher.core.routing import Router
from thresher.runtime import Runtime
from thresher.testing import django, hosting
from thresher.testing.clock import SandboxClock
from thresher.testing.harness import Harness

_real_open = Runtime.open
_real_chunks = Router.chunks


class Sandbox:
    """Inside this context manager each app has an empty store in memory. They share one clock."""

    def __init__(self) -> None:
        self._clock = SandboxClock()
        self._harnesses: dict[App, Harness] = {}
        self._lock = threading.RLock()
        self._patches = ExitStack()

    def harness(self, app: App) -> Harness:
        """The app's harness. It holds what the app has published since the sandbox was entered."""
        if not isinstance(app, App):
            raise ConfigError(f"thresher_test takes a thresher.App, not a {type(app).__name__}.")
        with self._lock:
            if app not in self._harnesses:
                self._harnesses[app] = Harness(app, self._clock)
            return self._harnesses[app]

    def __enter__(self) -> Self:
        self._threads_before = set(threading.enumerate())
        methods: dict[str, Any] = {
            "close": lambda app: None,  # or the test would lose what it is about to check
            "running": lambda app, **names: hosting.running(app, self.harness(app).select(**names)),
            "drain": lambda app, *given, **named: self.harness(app).drain(*given, **named),
            "drain_async": lambda app, *given, **named: self.harness(app).drain_async(
                *given, **named
            ),
        }
        parts: dict[str, Any] = {
            "open": lambda runtime: self.harness(runtime.app).opened,
            "requester": lambda runtime: self.harness(runtime.app).requester,
            "working": _refuse_worker,
        }
        waits: dict[str, Any] = {
            "wait": lambda of, id, timeout=None: self.harness(of._runtime.app).wait(id, timeout),
            "wait_async": lambda of, id, timeout=None: self.harness(of._runtime.app).wait_async(
                id, timeout
            ),
        }
        routing = {"chunks": partialmethod(_chunks_on_clock, self._clock)}
        for owner, replacements in [
            (App, methods),
            (Runtime, parts),
            (Router, routing),
            (Bundles, waits),
        ]:
            for name, replacement in replacements.items():
                self._patches.enter_context(patch.object(owner, name, replacement))
        self._patches.enter_context(django.committing_inside_tests())
        return self

    def __exit__(self, *_: object) -> None:
        if left_over := set(threading.enumerate()) - self._threads_before:
            for app in list(self._harnesses):
                parts = vars(app.runtime)
                parts["guard"] = parts.get("guard") or _Guard(app.runtime)
                parts["guard"].threads.update(left_over)
        self._patches.close()
        for harness in list(self._harnesses.values()):
            harness.close()


class _Guard:
    """Stays on an app once a test has left threads running that may still publish."""

    def __init__(self, runtime: Runtime) -> None:
        self.threads: WeakSet[threading.Thread] = WeakSet()
        self._runtime = runtime
        # `chunks` too, because `publish_many_async` opens the store from another thread.
        for name in ("open", "chunks"):
            setattr(runtime, name, partial(self._call, name))

    def _call(self, name: str, *arguments: Any) -> Any:
        method, thread = getattr(Runtime, name), threading.current_thread()
        if thread in self.threads and _real_open in (method, Runtime.open):
            raise ConfigError(
                f"The thread {thread.name} has outlived the test that started it, so it may not "
                "use the app's real store. Join it before that test ends."
            )
        return method(self._runtime, *arguments)


def _chunks_on_clock(
    router: Router,
    clock: SandboxClock,
    messages: Any,
    options: PublishOptions,
    *rest: Any,
    **named: Any,
) -> Any:
    if isinstance(options.at, datetime) and options.at.tzinfo:  # the router refuses any other
        options = replace(options, at=clock.translate(options.at))
    return _real_chunks(router, messages, options, *rest, **named)


def _refuse_worker(*_: object) -> NoReturn:
    raise ConfigError("A sandbox starts no worker. Call app.running() or app.drain() on the app.")
