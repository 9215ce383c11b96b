import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest

import thresher
from tests.support.messages import Job, Spy, jobs
from thresher import ConfigError, MessageError


@dataclass
class Other:
    n: int


@thresher.batch
def other(items: list[Other]):
    pass


def test_a_repeated_id_is_ignored_while_pending_and_for_an_hour_after(make_app, clock):
    spy = Spy()
    app = make_app(spy.handler)
    assert app.publish(Job(0), id="x") == "x"
    for n, wait in enumerate([7200, 3599, 2], start=1):
        clock.advance(wait)
        assert app.publish(Job(n), id="x") == "x"
        app.drain()
    assert spy.handled == [0, 3]


def test_an_id_belongs_to_its_class_and_tenant(make_app):
    app = make_app(Spy().handler, other)
    app.publish(Job(0), id="x")
    app.publish(Job(1), id="x", tenant="a")
    app.publish(Other(2), id="x")
    assert app.drain().handled == 3


def test_an_id_is_pending_until_every_handler_has_settled_it(make_app, clock):
    quick, stuck = Spy(lambda items: None, name="quick"), Spy(name="stuck")
    app = make_app(quick.handler, stuck.handler)
    app.publish(Job(0, bad=True), id="x")
    app.drain()
    clock.advance(7200)
    app.runtime.store.purge(["quick", "stuck"])
    app.publish(Job(1), id="x")
    app.drain()
    assert quick.handled == [0]


def test_publish_many_takes_functions_and_drops_repeats_within_itself(make_app):
    spy = Spy(size=5000)
    app = make_app(spy.handler)
    ids = app.publish_many(
        jobs(4500), id=lambda job: str(job.n % 2100), headers=lambda job: {"n": str(job.n)}
    )
    app.drain()
    assert (len(ids), spy.handled) == (4500, list(range(2100)))
    assert spy.contexts[0].members[7].headers == {"n": "7"}


def test_publish_many_stores_all_or_none(make_app):
    app = make_app(Spy().handler)
    with pytest.raises(ConfigError, match=r"No handler takes a .*Other"):
        app.publish_many([*jobs(5000), Other(0)])
    assert app.publish_many([]) == []
    assert app.status()["work"].pending == 0


def test_the_iterable_may_use_the_app(make_app):
    app = make_app(Spy().handler, other)

    def messages():
        yield from jobs(4001)
        app.publish(Other(0))

    app.publish_many(messages())
    assert [status.waiting for status in app.status().values()] == [4001, 1]


def test_a_key_function_that_raises_stores_nothing_for_any_handler(make_app):
    app = make_app(Spy().handler, Spy(name="keyed", order_by=lambda job: 1 // job.n).handler)
    with pytest.raises(ZeroDivisionError):
        app.publish(Job(0))
    assert sum(status.pending for status in app.status().values()) == 0


def test_a_delayed_message_waits_until_it_is_due(make_app, clock):
    app = make_app(Spy().handler)
    app.publish(Job(0), delay=timedelta(minutes=1))
    assert app.drain() == thresher.Drained(left=1)
    assert (app.status()["work"].scheduled, app.status()["work"].oldest_age) == (1, None)
    clock.advance(60)
    assert app.drain() == thresher.Drained(handled=1)


def test_concurrent_publishers_share_commits_and_lose_nothing(make_app, monkeypatch):
    spy = Spy()
    app = make_app(spy.handler)
    commits, store = [], app.runtime.store.publish
    monkeypatch.setattr(
        app.runtime.store, "publish", lambda *a, **k: commits.append(store(*a, **k))
    )

    async def main():
        await asyncio.gather(*map(app.publish_async, jobs(100)))
        assert len(commits) == 1
        await app.publish_many_async(jobs(100, start=100))

    asyncio.run(main())
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(app.publish, jobs(100, start=200)))
    app.drain()
    assert sorted(spy.handled) == list(range(300))


def test_a_drain_works_inside_a_running_loop(make_app):
    async def notebook():
        app = make_app(Spy().handler)
        app.publish(Job(0))
        return app.drain()

    assert asyncio.run(notebook()).handled == 1


def test_16_mib_goes_through_and_a_message_over_the_limit_is_refused(make_app):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish(Job(0, "x" * 2**24))
    with pytest.raises(MessageError, match="limit of 32 MiB"):
        app.publish(Job(1, "x" * 2**25))
    app.drain()
    assert [len(member.message.key) for member in spy.contexts[0].members] == [2**24]


def test_odd_text_stays_text(make_app):
    text = "'); DROP TABLE x; -- %s :now \\ \" é 🌾\n"
    spy = Spy(coalesce_by=lambda job: job.key, group_by=lambda job: job.key, name="it's 100%")
    app = make_app(spy.handler)
    app.publish(Job(0, text + "\0"), tenant=text, id=text, headers={text: "\0"})
    app.drain()
    [member] = spy.contexts[0].members
    assert (member.id, member.tenant, member.headers) == (text, text, {text: "\0"})
    assert spy.contexts[0].group == text + "\0"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tenant": 7}, "tenant must be a str"),
        ({"tenant": "\0"}, "NUL"),
        ({"id": ""}, "1 to 500"),
        ({"id": "\ud800"}, "surrogate"),
        ({"headers": {"a": 1}}, "str to str"),
        ({"headers": {"a": "x" * 70_000}}, "64 KiB"),
        ({"delay": -1}, "delay must be"),
        ({"expires_in": float("nan")}, "expires_in must be"),
    ],
)
def test_a_bad_argument_is_named(open_app, options, cause):
    with pytest.raises(thresher.ThresherError, match=cause):
        open_app("memory://", Spy().handler).publish(Job(0), **options)


def test_mixing_up_one_and_many_is_named(open_app):
    app = open_app("memory://", Spy().handler)
    with pytest.raises(ConfigError, match="Use publish_many"):
        app.publish(jobs(2))
    with pytest.raises(ConfigError, match="Use publish for one"):
        app.publish_many(Job(0))
    with pytest.raises(ConfigError, match="function of the message"):
        app.publish_many(jobs(2), id="x")
