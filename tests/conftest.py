import itertools
import os
import secrets
import time
from contextlib import ExitStack
from random import Random

import pytest

import thresher
from tests.support import postgres
from tests.support.processes import Project
from tests.support.servers import private_postgres
from thresher.clock import VirtualClock
from thresher.runtime import Runtime

# Not a round number, so that sums of times are rounded, as those of the real clock are.
START = 1_700_000_000.1234684


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    monkeypatch.delenv("THRESHER_STORE", raising=False)
    monkeypatch.delenv("THRESHER_APP", raising=False)


@pytest.fixture(autouse=True)
def _same_jitter_in_every_run(monkeypatch):
    seeds, worker_context = itertools.count(), Runtime.worker_context

    def seeded(*arguments, **options):
        context = worker_context(*arguments, **options)
        context.random = Random(next(seeds))
        return context

    monkeypatch.setattr(Runtime, "worker_context", seeded)


@pytest.fixture(scope="session")
def postgres_database():
    """The URL of a database that this run has made for itself.

    Unless a server is named, it is on one that syncs nothing to disk. Each test makes a schema,
    which takes three times as long on one that does, and minutes in all to drop.
    """
    with ExitStack() as stack:
        named = os.environ.get("THRESHER_TEST_POSTGRES")
        server = named or stack.enter_context(private_postgres()).url
        yield stack.enter_context(postgres.new_database(server))


@pytest.fixture
def postgres_url(postgres_database):
    return postgres.with_option(postgres_database, f"schema=test_{secrets.token_hex(6)}")


@pytest.fixture(scope="session")
def _private_server():
    with private_postgres() as server:
        yield server


@pytest.fixture
def server(_private_server):
    """A PostgreSQL that the test may stop, reconfigure and make roles in."""
    _private_server.start()
    return _private_server


@pytest.fixture
def quiet_postgres_url(server):
    """For a test that counts work, which the transactions of other tests would add to."""
    return postgres.with_new_schema(server.url)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def memory_url():
    return "memory://"


@pytest.fixture(params=["memory", "postgres"])
def url(request):
    """Each database, empty. SQLite runs the same code in memory as in a file."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["sqlite", "postgres"])
def shared_url(request):
    """Each kind of store that several apps or processes can open."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def clock():
    return VirtualClock(START)


@pytest.fixture
def todays_clock():
    """For a test that meets the real clock. On a whole second, times round alike in every run."""
    return VirtualClock(int(time.time()))


@pytest.fixture
def open_app():
    """Builds apps, and closes them afterwards. They use the real clock unless given another."""
    apps = []

    def build(store, *handlers, clock=None, **options):
        app = thresher.App(handlers, store=store, **options)
        app.runtime.clock = clock or app.runtime.clock
        apps.append(app)
        return app

    yield build
    for app in apps:
        app.close()


@pytest.fixture
def make_app(open_app, url, clock):
    """Builds an app on each kind of store. Its clock is virtual, so a drain never sleeps."""
    return lambda *handlers, **options: open_app(url, *handlers, clock=clock, **options)


@pytest.fixture
def project(tmp_path):
    """A user's folder, in which to write modules and run commands."""
    with Project(tmp_path) as folder:
        yield folder
