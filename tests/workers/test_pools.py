"""Workers that run only some of an app's handlers."""

import asyncio
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

import thresher
from tests.support.messages import Job, Spy
from tests.support.processes import eventually
from thresher.core.policy.state import Mode
from thresher.testing import Sandbox

SHOP = """
    @contextlib.asynccontextmanager
    async def model(app):
        record("loaded")
        yield "the model"

    @thresher.handler(lifespan=model)
    def export(message: Export, batch: thresher.BatchContext, outcome: thresher.Outcome):
        record("exported", batch.state)
        outcome.publish(Mail(message.n))

    @thresher.handler
    def mail(message: Mail):
        record("mailed")

    @thresher.handler
    def archive(message: Mail):
        record("archived")

    app = thresher.App([export, mail, archive])
"""


def test_each_pool_runs_its_handlers_and_publishes_to_all(shop):
    shop.deploy(SHOP)
    shop.publish("[Export(1)]")
    shop.start("--only", "export")
    heavy = shop.wait_for("exported")
    eventually(lambda: "mail has messages and no live worker" in shop.thresher("status").stdout)
    assert shop.thresher("status", "--check").returncode == 1
    shop.start("--except", "export")
    assert shop.wait_for("mailed") == shop.wait_for("archived") != heavy
    assert (shop.pids("loaded"), shop.values("exported")) == ([heavy], ["the model"])
    assert shop.thresher("status", "--check").returncode == 0
    assert "stranded" not in shop.log


def test_an_empty_queue_that_no_pool_runs_fails_the_check(shop):
    shop.deploy(SHOP)
    assert shop.thresher("status", "--check").returncode == 0
    shop.start("--only", "export, mail")
    eventually(shop.phases)
    checked = shop.thresher("status", "--check")
    assert checked.stderr == (
        "Unhealthy: archive has no live worker, though other queues have. "
        "Start one with `thresher run`.\n"
    )
    assert checked.returncode == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--only mail,maill", "no handler 'maill'. It has: export, mail, archive."),
        ("--except x", "no handler 'x'. It has: export, mail, archive."),
        ("--only=", "no handler ''"),
        ("--only mail --except mail", "No handler is left"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(small_shop, options, error):
    small_shop.deploy(SHOP)
    result = small_shop.thresher("run", *options.split())
    assert (result.returncode, error in result.stderr) == (1, True)


def test_a_drain_counts_only_its_own_queues(shop):
    shop.deploy(SHOP)
    shop.publish("[Export(1), Mail(2)]")
    result = shop.thresher("run", "--drain", "--only", "export", "--only", "mail")
    assert result.stdout == "3 handled, 0 dead, 0 discarded, 0 left\n"
    assert not shop.pids("archived")


def opening(name, events):
    @asynccontextmanager
    async def lifespan(app):
        events.append(f"+{name}")
        yield name
        events.append(f"-{name}")

    return lifespan


@pytest.fixture
def three():
    events = []
    model = opening("model", events)
    spies = [Spy(name="a", lifespan=model), Spy(name="b", lifespan=model), Spy(name="c")]
    return spies, events, {"lifespan": opening("app", events)}


def test_a_shared_lifespan_is_entered_once_inside_the_apps(make_app, three):
    spies, events, options = three
    app = make_app(*[spy.handler for spy in spies], **options)
    app.publish(Job(0))
    assert app.drain(exclude=[spies[0].handler, "b"]).handled == 1
    assert events == ["+app", "-app"]
    assert app.drain().handled == 2
    assert events[2:] == ["+app", "+model", "-model", "-app"]
    assert [spy.contexts[0].state for spy in spies] == ["model", "model", "app"]


def test_running_takes_only(open_app, url, three):
    spies, events, options = three
    app = open_app(url, *[spy.handler for spy in spies], **options)

    async def main():
        async with app.running(only="c"):
            await app.request_async(Job(0), handler="c")
            return {name: queue.unattended for name, queue in app.status().items()}

    assert asyncio.run(main()) == {"a": True, "b": True, "c": False}
    assert events == ["+app", "-app"]


def test_the_harness_takes_only_and_a_stub_loads_nothing(three):
    spies, events, options = three
    app = thresher.App([spy.handler for spy in spies], **options)
    with Sandbox() as sandbox:
        harness = sandbox.harness(app)
        app.publish(Job(0))
        assert app.drain(only=["a"]) == thresher.Drained(handled=1)
        assert spies[0].contexts[0].state == "model"
        events.clear()
        harness.stub("b")
        assert harness.drain(exclude="a").handled == 2
    assert events == ["+app", "-app"]


def test_a_lifespan_that_fails_leaves_those_before_it(open_app):
    events = []

    @asynccontextmanager
    async def outer(app):
        try:
            yield
        finally:
            events.append("left")

    app = open_app("memory://", Spy(lifespan=lambda app: 1).handler, lifespan=outer)
    with pytest.raises(thresher.ConfigError, match="asynccontextmanager"):
        app.drain()
    assert events == ["left"]


def test_a_source_is_read_where_one_of_its_handlers_runs(open_app):
    from thresher.brokers import redis

    @dataclass
    class Other:
        n: int

    @thresher.handler
    def other(message: Other): ...

    source = redis.Source("redis://127.0.0.1", "jobs", Job)
    runtime = open_app("memory://", Spy().handler, other, sources=[source]).runtime
    contexts = [runtime.worker_context(Mode(), (), runtime.select(n)) for n in ("work", "other")]
    assert [len(context.intakes) for context in contexts] == [1, 0]


def test_sigterm_ends_a_worker_whose_lifespan_hangs(small_shop):
    for hang in ("await asyncio.Event().wait()", "time.sleep(600)"):
        small_shop.deploy(f"""
            @contextlib.asynccontextmanager
            async def lifespan(app):
                record({hang!r})
                {hang}
                yield

            app = thresher.App([], lifespan=lifespan)
        """)
        supervisor = small_shop.start()
        small_shop.wait_for(hang)
        supervisor.terminate()
        assert supervisor.wait(30) == 0
    assert "Traceback" not in small_shop.log


def test_sigterm_just_before_a_request_still_lets_it_be_answered(shop):
    shop.deploy("""
        @thresher.handler
        def export(message: Export, batch: thresher.BatchContext):
            record("began")
            while not batch.stopping:
                time.sleep(0.01)
            record("reply", app.request(Mail(20), timeout=600))

        @thresher.handler
        def mail(message: Mail):
            return message.n + 1

        app = thresher.App([export, mail])
    """)
    shop.publish("[Export(1)]")
    supervisor = shop.start()
    shop.wait_for("began")
    supervisor.terminate()
    assert supervisor.wait(60) == 0
    assert shop.values("reply") == [21]
    script = "from shop import *; print(sum(q.pending for q in app.status().values()))"
    assert shop.project.run(sys.executable, "-c", script).stdout == "0\n"
