"""The many shapes that a handler's function comes in."""

import asyncio
import functools
import sys
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar

import pytest

import thresher
from tests.support.messages import Job, jobs
from thresher import ConfigError, Drained, Probe

ONCE = Probe.none(attempts=1)
around = pytest.mark.parametrize("middleware", [[], [lambda batch: nullcontext()]])


def drain(open_app, handler, **options):
    app = open_app("memory://", handler, **options)
    app.publish_many(jobs(3))
    return app.drain(), [letter.error for letter in app.dead_letters.find()]


@around
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_coroutine_that_a_handler_returns_is_run(open_app, middleware, kind):
    seen = []

    async def send(items):
        seen.extend(items)

    async def forgets_to_await(items: list[Job]):
        return send(items)

    def plain(items: list[Job]):
        return forgets_to_await(items)

    handler = thresher.batch(plain if kind == "def" else forgets_to_await)
    assert drain(open_app, handler, middleware=middleware)[0] == Drained(handled=3)
    assert seen == jobs(3)


async def each(items):
    for item in items:
        yield item


@around
@pytest.mark.parametrize(
    "lazy", [lambda items: (i for i in items), each, functools.partial(map, id)]
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_work_that_was_returned_and_never_run_fails_the_call(open_app, middleware, lazy, kind):
    def plain(items: list[Job]):
        return lazy(items)

    async def awaited(items: list[Job]):
        return lazy(items)

    handler = thresher.batch(plain if kind == "def" else awaited, probe=ONCE)
    drained, errors = drain(open_app, handler, middleware=middleware)
    assert drained == Drained(dead=3)
    assert "its work has not run" in errors[0]


def test_a_batcher_may_yield_its_items(open_app):
    seen = []

    def pairs(members):
        for at in range(0, len(members), 2):
            yield thresher.Item(at, members[at : at + 2])

    handler = thresher.batch(seen.extend, name="work", batcher=pairs, message_type=Job)
    assert (drain(open_app, handler)[0], seen) == (Drained(handled=3), [0, 2])


@pytest.mark.parametrize("run", [asyncio.run, lambda coroutine: coroutine])
def test_a_plain_wrapper_may_run_its_coroutine_or_return_it(open_app, run):
    seen = []

    @asynccontextmanager
    async def note(batch):
        yield
        seen.append("left")

    async def work(items: list[Job]):
        await asyncio.sleep(0)
        seen.extend(items)

    wrapper = functools.wraps(work)(lambda items: run(work(items)))
    assert drain(open_app, thresher.batch(wrapper), middleware=[note])[0] == Drained(handled=3)
    assert seen == [*jobs(3), "left"]


def test_what_a_plain_wrapper_sets_reaches_its_coroutine(open_app):
    tenant, seen = ContextVar("tenant"), []

    async def work(items: list[Job]):
        seen.append(tenant.get())

    wrapper = functools.wraps(work)(lambda items: tenant.set("acme") and work(items))
    drain(open_app, thresher.batch(wrapper))
    assert seen == ["acme"]


def test_an_awaitable_that_gives_itself_back_is_awaited_once(open_app):
    class Pipeline:
        def __await__(self):
            yield from asyncio.sleep(0).__await__()
            return self

    async def work(items: list[Job]):
        return Pipeline()

    assert drain(open_app, thresher.batch(work, timeout=5, probe=ONCE))[0] == Drained(handled=3)


def test_a_partial_must_be_given_a_name(open_app):
    seen = []

    def ship(region, items: list[Job]):
        seen.append(region)

    with pytest.raises(ConfigError, match="name="):
        thresher.batch(functools.partial(ship, "west"))
    drain(open_app, thresher.batch(functools.partial(ship, "west"), name="west"))
    assert seen == ["west"]


def test_a_name_that_only_type_checkers_import_does_no_harm(open_app):
    # From 3.14 it need not be quoted.
    annotation = "Unknown | None" if sys.version_info >= (3, 14) else "'Unknown | None'"
    names = {"Job": Job}
    exec(f"def work(items: list[Job], extra: {annotation} = None): pass", names)
    assert drain(open_app, thresher.batch(names["work"]))[0] == Drained(handled=3)


MODULE = """
    {first_line}
    import dataclasses, multiprocessing, time, thresher

    @dataclasses.dataclass
    class Note:
        n: int

    @thresher.handler(timeout=20)
    def work(note: Note):
        if {forks}:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start()
            child.terminate()
            child.join()
            print("ended with", child.exitcode)

    app = thresher.App([work], store="sqlite:///store.db")
"""


def run(project, first_line="", forks=False):
    project.write("plain.py", MODULE.format(first_line="", forks=False))
    project.run(sys.executable, "-c", "from plain import *; app.publish(Note(1))", check=True)
    project.write("notes.py", MODULE.format(first_line=first_line, forks=forks))
    return project.thresher("run", "notes:app", "--drain")


def test_a_process_that_a_handler_forks_ends_on_sigterm(project):
    assert "ended with -15" in run(project, forks=True).stdout


def test_eventlets_patches_are_named(project):
    refused = run(project, "import eventlet; eventlet.monkey_patch()")
    assert refused.returncode == 1
    assert "eventlet cannot patch" in refused.stderr.splitlines()[-1]
    assert "AttributeError" not in refused.stderr


def test_gevents_patches_are_named(project):
    refused = run(project, "from gevent import monkey; monkey.patch_all()")
    assert (refused.returncode, "gevent" in refused.stderr) == (1, True)
