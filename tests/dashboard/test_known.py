"""Schedules, bundles, ended messages, timings, deferred batches and pools."""

import re

import thresher
from tests.dashboard.pages import href, words
from tests.dashboard.test_messages import listed
from tests.support.orders import Desk, Order
from tests.support.stepper import Stepper
from thresher.dashboard.pages import endings
from thresher.stores.queue.leases import renew


def test_each_count_of_a_bundle_leads_to_its_messages(make_app, browse, clock):
    desk = Desk()
    app, bundle = make_app(desk.handler()), thresher.Bundle("import <7>")
    desk.bad = {1: KeyError("sku")}
    app.publish(Order(0), id="outside")
    orders = map(Order, range(1, 5))
    app.publish_many(orders, id=lambda order: f"o{order.number}", bundle=bundle)
    app.messages.discard(ids=["o2"])
    app.drain()
    app.messages.dead_letter(ids=["o1"])
    web = browse(app)

    for page in (web.get("/bundles"), web.get("/search", params={"q": "import <7>"})):
        for label, ids in (("Handled", ["o4", "o3"]), ("Dead", ["o1"]), ("Discarded", ["o2"])):
            address = href(page, str(len(ids)), after=f'data-label="{label}"')
            assert listed(web.get(address)) == ids
    assert "No such bundles" in words(web.get("/bundles?unfinished=1"))

    app.dead_letters.replay()
    page = web.get("/bundles?unfinished=1")
    assert listed(web.get(href(page, "1", after='data-label="Pending"'))) == ["o1"]


def test_older_endings_stay_in_place_while_more_end(make_app, browse, clock, monkeypatch):
    monkeypatch.setattr(endings, "PAGE", 2)
    app = make_app(Desk().handler())
    app.publish_many(map(Order, range(3)), id=lambda order: str(order.number))
    app.drain()
    web = browse(app)
    first = web.get(href(web.get("/messages"), "Ended \u203a"))
    clock.advance(1)
    app.publish(Order(9))
    app.drain()

    assert (listed(first), listed(web.get(href(first, "Older")))) == (["2", "1"], ["0"])


def test_a_schedule_says_when_it_runs_how_it_went_and_that_it_fails(make_app, browse, clock):
    def nightly(tick):
        if desk.handled:
            raise OSError("no such file")
        return Order(1)

    desk = Desk()
    app = make_app(desk.handler(), schedules=[thresher.Cron("0 3 * * *", nightly)])
    web = browse(app)
    assert "once a worker has run with it" in words(web.get("/schedules"))
    app.drain()
    assert "2023-11-15 03:00:00 UTC in 5 h" in words(web.get("/schedules"))

    clock.advance(5 * 3_600)
    assert "No worker has published its tick" in words(web.get("/schedules"))
    assert "ship stalled" in words(web.get("/"))
    app.drain()
    assert re.search("11-16 03:00:00 UTC in 24 h handled in ship", words(web.get("/schedules")))

    clock.advance(86_400)
    app.drain()
    for address in ("/", "/schedules"):
        assert re.search("Its function fails.*OSError: no such file", words(web.get(address)))


def test_calls_and_waits_are_timed_in_the_table_and_in_charts(make_app, browse, clock):
    @thresher.batch
    def ship(orders: list[Order]):
        clock.advance(2)

    app = make_app(ship)
    app.publish(Order(1))
    clock.advance(40)
    app.drain()
    web = browse(app)

    assert re.search(r"(1.9|2) s / (1.9|2) s(37|44) s / (37|44) s", words(web.get("/")))
    page = web.get("/queue?handler=ship")
    assert re.search("Call time, s.* Wait time, s", words(page))
    assert page.text.count('<g class="p95">') == 2


def test_deferred_batches_and_pools_are_listed(make_app, browse):
    @thresher.batch
    def embed(orders: list[Order], outcome: thresher.Outcome):
        outcome.defer(600, "job-1")

    app = make_app(embed, Desk().handler())
    app.publish_many(map(Order, range(3)), id=lambda order: str(order.number))
    Stepper(app).run(1)
    renew(app.runtime.database, "gpu", ["embed"], 30)
    web = browse(app)

    page = web.get("/queue?handler=embed")
    assert re.search(r"Deferred batches.* embed 3 \d s ago in 10 min", words(page))
    assert listed(web.get(href(page, "3", after='id="deferred"'))) == ["0", "1", "2"]
    assert re.search('"Runs">embed<', page.text)
    assert "ship has no live worker, though other queues have" in words(web.get("/"))
