"""Thresher's pytest plugin. docs/testing.md is its manual.

pytest loads it in every run, so it stands outside the package and imports Thresher only for a test
that needs it.
"""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from thresher import App
    from thresher.testing import Harness, Sandbox

_SANDBOX = pytest.StashKey["Sandbox"]()
_CLEANUP = pytest.StashKey[ExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "thresher_isolate",
        "Keep every Thresher app off its real store for the whole run, imports included.",
        type="bool",
        default=False,
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.getini("thresher_isolate"):
        from thresher.testing import Sandbox

        stack = ExitStack()
        stack.enter_context(Sandbox())
        early_config.add_cleanup(stack.close)


# Hooks, and not the fixture, so that the sandbox also covers the test's other fixtures.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    asked = "thresher_test" in getattr(item, "fixturenames", ())
    if asked or item.config.getini("thresher_isolate"):
        _sandbox(item)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        if _SANDBOX in item.stash:
            del item.stash[_SANDBOX]
            item.stash[_CLEANUP].close()


@pytest.fixture
def thresher_test(request: pytest.FixtureRequest) -> "Callable[[App], Harness]":
    """`thresher_test(app)` runs the app on an empty store in memory, with a virtual clock."""
    return _sandbox(request.node).harness


def _sandbox(item: pytest.Item) -> "Sandbox":
    if _SANDBOX not in item.stash:
        from thresher.testing import Sandbox

        item.stash[_CLEANUP] = ExitStack()
        item.stash[_SANDBOX] = item.stash[_CLEANUP].enter_context(Sandbox())
    return item.stash[_SANDBOX]
