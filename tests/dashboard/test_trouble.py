"""What the overview and a queue's page say of trouble, and what their buttons do."""

import re

import pytest

import thresher
from tests.dashboard.pages import href, words
from tests.support.orders import Desk, Order
from tests.support.stepper import Stepper
from thresher.stores.queue.leases import renew

QUEUE = "/queue?handler=ship"


@pytest.fixture
def desk():
    return Desk()


def fail_tenants(app, desk, count):
    """Tenant `t3` holds order 3, which fails with an error of its own."""
    for number in range(count):
        desk.bad[number] = ConnectionError(f"host {number} refused")
        app.publish(Order(number), tenant=f"t{number}")
        app.publish(Order(-1), tenant="well")
        app.drain()
    Stepper(app).run(120)


def test_try_now_ends_one_tenants_wait_and_no_other_pause(make_app, desk, browse):
    app = make_app(desk.handler())
    desk.error = thresher.RetryLater(3_600)
    for number, tenant in enumerate("abc"):
        app.publish(Order(number), tenant=tenant)
    app.drain()
    web = browse(app)
    posts = {t: href(web.get(QUEUE), "Try now", after=f"<bdi>{t}</bdi>") for t in "abc"}

    page = web.post(posts["a"])
    app.drain()
    assert "ship (tenant a) was asked to wait again" in words(web.get(page.url))

    desk.error = None
    app.pause("ship", "c")  # by a colleague, after the page was drawn
    assert "ship (tenant c) was not tried" in words(web.post(posts["c"]))
    assert "ship (tenant a) is no longer paused" in words(web.post(posts["a"]))
    app.drain()
    assert desk.handled == [0]

    app.pause("ship")
    assert "ship (tenant b) was not tried" in words(web.post(posts["b"]))
    assert (app.drain().handled, app.status()["ship"].paused) == (0, True)


def test_forty_failing_tenants_are_counted_and_one_can_be_tried(open_app, clock, desk, browse):
    app = open_app("memory://", desk.handler(), clock=clock)
    fail_tenants(app, desk, 40)
    web, worker = browse(app), Stepper(app)
    renew(app.runtime.database, "worker", ["ship"], 3_600)

    assert "ship is down as a whole" in words(web.get("/"))
    assert "because ship is down as a whole" in words(web.get(f"{QUEUE}&tenant=untried"))
    pages = [web.get(QUEUE), web.get(href(web.get(QUEUE), "Next"))]
    for number in range(40):
        row = rf" t{number} down \d+ \w+ ago 1 suspect The same {number} "
        assert re.search(row, " ".join(map(words, pages)))

    # The handler as a whole is backing off too, and the other 39 are due before this one.
    calls, post = desk.calls, href(pages[1], "Try now", after="<bdi>t27</bdi>")
    page = web.post(post)
    assert "Trying ship (tenant t27)" in words(page)
    worker.run(0.002)
    assert "ship (tenant t27) was tried, and failed again" in words(web.get(page.url))

    desk.bad = {}
    page = web.post(post)
    assert desk.calls == calls + 1
    worker.run(0.2)  # a search of so many scopes is not repeated at once
    assert "ship (tenant t27) is no longer down" in words(web.get(page.url))


def test_a_queue_that_is_down_and_paused_shows_both(make_app, desk, browse):
    app = make_app(desk.handler())
    desk.go_down(app, ConnectionError("refused"))
    web = browse(app)
    assert "It has no live worker" in words(web.post(href(web.get("/"), "Try now")))

    for page in (web.post(href(web.get("/"), "Pause")), web.get(QUEUE)):
        for text in ("ship down paused", "ConnectionError: refused", "Someone paused it"):
            assert text in words(page)
        assert "Try now" not in words(page)


def test_a_tenant_is_paused_and_resumed_by_itself(make_app, desk, browse):
    app = make_app(desk.handler())
    app.publish(Order(1), tenant="a")
    app.publish(Order(2), tenant="b")
    web = browse(app)

    page = web.post(href(web.get(href(web.get("/search?q=a"), "ship")), "Pause tenant"))
    web.post(href(page, "Pause this tenant"), data={"tenant": "has nothing pending"})
    assert app.status()["ship"].paused_tenants == ("a", "has nothing pending")
    app.drain()
    assert desk.handled == [2]
    assert "ship partly paused" in words(web.get("/"))

    web.post(href(page, "Resume tenant"))
    app.drain()
    assert desk.handled == [2, 1]


def test_messages_that_died_are_no_recovery(make_app, desk, browse):
    app = make_app(desk.handler())
    desk.go_down(app, ConnectionError("refused"))
    web = browse(app)
    page = web.post(href(web.get("/"), "Try now"))

    app.drain(give_up=True)

    text = words(web.get(page.url))
    assert "No call of ship has passed" in text
    assert "It has had 200 new dead letters since" in text
    assert "no longer down" not in text


def test_try_now_says_that_a_rules_delay_stands(make_app, desk, browse):
    app = make_app(desk.handler(rules=[thresher.On(ConnectionError).retry(*[30] * 9, 3_600)]))
    desk.error = ConnectionError("refused")
    app.publish_many(map(Order, range(3)))
    Stepper(app).run(600)
    web = browse(app)

    assert "ship was not tried A rule's retry delay stands" in words(
        web.post(href(web.get("/"), "Try now"))
    )
