"""Pausing a handler or a tenant by hand, trying one scope now, and what `status` shows of it."""

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.stepper import Stepper
from thresher.core.keys import encode_scope
from thresher.stores.admin import pausing


def test_a_tenants_pause_covers_groups_that_come_later(make_app, clock):
    spy = Spy(group_by=by_key)
    app = make_app(spy.handler)
    app.pause(spy.handler, tenant="acme")
    queue = app.status()["work"]
    assert (queue.state, queue.paused, queue.paused_tenants) == ("paused", False, ("acme",))
    assert queue.reason == "work (tenant acme) is paused until it is resumed"

    clock.advance(30 * 86_400)
    app.runtime.store.purge(["work"])
    app.publish_many([Job(1, "a"), Job(2)], tenant="acme")
    app.publish(Job(3, "a"), tenant="acme2")
    app.publish(Job(4))
    app.drain(give_up=True)
    Stepper(app).run(60)
    assert sorted(spy.handled) == [3, 4]

    app.resume("work", tenant="acme")
    assert app.drain().handled == 2
    assert app.status()["work"].state == "ok"


def test_resuming_a_tenant_ends_no_other_pause_and_resuming_the_handler_ends_all(make_app):
    app = make_app(Spy().handler)
    for tenant in ("a", "b", None):
        app.publish(Job(1), tenant=tenant)
        app.pause("work", tenant)
    app.resume("work", "a")
    assert (app.drain().handled, app.status()["work"].paused_tenants) == (0, ("b",))
    app.resume("work")
    assert app.drain().handled == 3


def test_a_wrong_handler_or_tenant_is_refused(make_app):
    app = make_app(Spy().handler)
    with pytest.raises(thresher.ConfigError, match=r"no queue 'wrok'\. There are: 'work'"):
        app.pause("wrok")
    for tenant in ("", 7):
        with pytest.raises(thresher.MessageError, match="tenant must"):
            app.pause("work", tenant)
    assert app.status()["work"].state == "ok"


def test_try_now_touches_one_scope_and_no_pause_by_hand(make_app):
    def act(items):
        if limited:
            raise thresher.RetryLater(3600)

    spy, limited = Spy(act), True
    app = make_app(spy.handler)
    for n, tenant in enumerate("abc"):
        app.publish(Job(n), tenant=tenant)
    app.drain()
    app.pause("work", "c")
    limited, database = False, app.runtime.database
    scopes = {scope.tenant: scope.scope for scope in app.status()["work"].scopes if scope.scope}

    assert pausing.try_now(database, "work", scopes["a"])
    assert not pausing.try_now(database, "work", scopes["c"])
    app.drain()
    assert spy.handled == [0]

    app.pause("work")
    assert not pausing.try_now(database, "work", None)
    assert (app.drain().handled, app.status()["work"].paused) == (0, True)


def test_try_now_skips_a_down_scopes_backoff(make_app):
    spy = Spy()
    app = make_app(spy.handler)
    app.publish_many(jobs(30, bad=range(30)), tenant="a")
    Stepper(app).run(100)
    assert Stepper(app).claim() is None
    pausing.try_now(app.runtime.database, "work", encode_scope("a", None))
    assert Stepper(app).claim()


@pytest.mark.parametrize("tenant", [None, "a"])
def test_a_queue_that_is_down_and_paused_shows_both(make_app, tenant):
    app = make_app(Spy().handler)
    app.publish_many(jobs(3, bad=range(3)), tenant="a")
    Stepper(app).run(100)
    app.pause("work", tenant)

    queue = app.status()["work"]

    by_state = {scope.state: scope for scope in queue.scopes}
    assert (queue.down, queue.paused, queue.scope_count) == (True, tenant is None, 2)
    assert by_state["paused"].is_pause_by_hand
    down = by_state["down"]
    assert (down.last_error, down.next_try) == ("ValueError: a bad job", None)
    assert down.since == queue.since
    assert "a bad job" in queue.reason
    assert {message.next_try for message in app.messages.find()} == {None}


def test_every_troubled_scope_can_be_listed(make_app):
    spy = Spy()
    app = make_app(spy.handler)
    for tenant in "abc":
        app.publish_many(jobs(2, bad=[1]), tenant=tenant)
    app.drain()
    queue = app.runtime.status(most_scopes=2).queues["work"]
    scopes = app.runtime.status(most_scopes=None).queues["work"].scopes
    assert (len(queue.scopes), queue.scope_count, len(scopes)) == (2, 3, 3)
    assert all(scope.since and scope.last_error for scope in scopes)
    assert [app.messages.count(scope=scope.scope) for scope in scopes] == [1, 1, 1]
