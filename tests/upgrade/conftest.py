"""Stores that the old releases wrote. Each is written once, and every test gets a copy."""

import json
import secrets
import shutil
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.support import postgres
from tests.support.processes import Project
from tests.support.stepper import Stepper
from tests.upgrade import releases, states
from thresher.clock import VirtualClock

# The store that a release starts from, its format, and what it runs from `writer.py`.
HISTORIES = {
    "format-1": (None, 1, "write_every_state"),
    "format-1-then-2": ("format-1", 2, "drain_half"),
    "format-2": (None, 2, "write_every_state"),
}


@pytest.fixture(params=HISTORIES)
def history(request):
    return request.param


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def _originals(tmp_path_factory):
    """Gives a history's URL, and the folder that holds its record."""
    with ExitStack() as stack:

        @cache
        def write(kind, history):
            folder, (earlier, format, step) = tmp_path_factory.mktemp(history), HISTORIES[history]
            if earlier:
                url = stack.enter_context(_copied(*write(kind, earlier), folder))
            elif kind == "postgres":
                url = postgres.with_new_schema(stack.enter_context(postgres.new_database()))
            else:
                url = f"sqlite:///{folder}/store.db"
            source = f"from tests.upgrade import writer; writer.{step}({format}, {url!r})"
            releases.run(Project(folder), format, source)
            return url, folder

        yield write


@contextmanager
def _copied(url, folder, new_folder):
    shutil.copytree(folder, new_folder, dirs_exist_ok=True)
    if url.startswith("sqlite"):
        yield f"sqlite:///{new_folder}/store.db"
        return
    original, name = urlsplit(url).path[1:], f"thresher_test_{secrets.token_hex(6)}"
    with psycopg.connect(postgres.SERVER, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {original}")
        try:
            yield url.replace(original, name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def old(kind, history, _originals, tmp_path, open_app):
    """A store as the last old release left it. Its first use migrates it."""
    with _copied(*_originals(kind, history), tmp_path) as url:
        yield OldStore(url, json.loads((tmp_path / "record.json").read_text()), open_app)


class OldStore:
    """`queues` is the old release's record of each. `calls` are those that today's code passed."""

    def __init__(self, url, record, open_app):
        self.url, self.format, self.queues = url, record["format"], record["queues"]
        self.start, self.clock = record["start"], VirtualClock(record["now"])
        self.calls = defaultdict(list)
        self._open_app = open_app

    def open(self, *names, act=lambda items, outcome: None, changed=None, **options):
        """Today's app, for these queues or for all. `changed` are options for its handlers."""

        def handle(name, items, batch, outcome):
            act(items, outcome)
            self.calls[name].append((items, batch.members))

        names = names or self.queues
        handlers = [states.handler(name, partial(handle, name), changed) for name in names]
        self.app = self._open_app(self.url, *handlers, clock=self.clock, **options)
        self._worker = Stepper(self.app)
        return self.app

    def work(self, seconds):
        self._worker.run(seconds)

    def outlive_leases(self):
        """Let a minute pass, with the heartbeat that frees what dead workers held."""
        for _ in range(12):
            self._worker.heartbeat.beat()
            self.clock.advance(5)

    def members(self, name):
        return [member for _, members in self.calls[name] for member in members]

    def handled(self, name):
        return [member.message.n for member in self.members(name)]

    def items(self, name):
        return [job for items, _ in self.calls[name] for job in items]
