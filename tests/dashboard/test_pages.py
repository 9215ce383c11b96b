import html
import re
from contextlib import ExitStack

import httpx
import pytest

from tests.support.orders import Desk, Order, Unread, report_source
from tests.support.web import serving
from thresher.dashboard import create_app, views


@pytest.fixture
def browse():
    """Serves an app's dashboard, and gives a client that posts as its own pages do."""

    def start(app):
        client = httpx.Client(
            base_url=stack.enter_context(serving(create_app(app, auth=lambda _: True))),
            headers={"Sec-Fetch-Site": "same-origin"},
            follow_redirects=True,
            trust_env=False,
            timeout=60,
        )
        return stack.enter_context(client)

    with ExitStack() as stack:
        yield start


def test_paging_shows_every_letter_once_newest_first(make_app, browse, monkeypatch):
    monkeypatch.setattr(views, "PAGE", 2)
    desk = Desk()
    app = make_app(desk.handler())
    for number in range(7):
        desk.kill(app, KeyError() if number % 3 else ValueError(), number, tenant="a&b")
    desk.kill(app, KeyError(), 7)
    web, address, seen = browse(app), ["/dead?tenant=a%26b&id="], []

    while address:
        text = web.get(html.unescape(address[0])).text
        seen += re.findall(r">o(\d)</a>", text)
        address = re.findall(r'href="([^"]+)">Older', text)

    assert seen == list("6543210")


def test_a_skipped_letter_is_explained_and_can_be_forced(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler(coalesce_by=lambda order: order.key))
    desk.kill(app, KeyError(), 1)
    app.publish(Order(2))
    app.drain()
    web = browse(app)

    assert "a newer value of its key" in web.get("/dead/letter?number=1").text
    assert "Skipped 1." in web.post("/dead/replay?through=1").text
    assert "Replayed 1 dead letter" in web.post("/dead/replay?through=1&force=1").text


def test_bad_addresses_get_a_page_and_change_nothing(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler())
    desk.kill(app, KeyError(), 1)
    web = browse(app)

    for address in ("/?minutes=7", "/dead?before=-1", "/dead?id=%00", f"/dead?number={10**30}"):
        assert web.get(address).status_code == 400
    assert "is gone" in web.get("/dead/letter?number=2").text
    assert web.post("/dead/discard").status_code == 400
    assert web.post("/pause?handler=shp").status_code == 404
    assert app.dead_letters.count() == 1


def test_a_stranded_queue_is_explained(open_app, sqlite_url, browse):
    open_app(sqlite_url, Desk().handler("old")).publish(Order(1))

    assert "thresher move APP old NEW" in browse(open_app(sqlite_url)).get("/").text


def test_a_suspect_is_explained_until_it_passes(make_app, browse, monkeypatch, clock):
    monkeypatch.setattr(views, "REST", 0)
    desk = Desk()
    app = make_app(desk.handler())
    desk.bad = {1: KeyError("sku")}
    app.publish_many(map(Order, range(3)), tenant="acme")
    app.drain()
    clock.advance(600)
    web = browse(app)

    text = " ".join(re.sub("<[^>]+>", "", web.get("/").text).split())
    assert "ship (tenant acme) is degraded" in text
    assert "It holds 1 suspect, failing alone since 10 min ago" in text
    assert re.search(r"It will be dead in (49|50) min if it keeps failing. To decide at once", text)

    desk.bad = {}
    app.drain()
    assert "degraded" not in web.get("/").text


def test_a_source_that_is_down_is_explained(make_app, browse, monkeypatch):
    monkeypatch.setattr(views, "REST", 0)
    app = make_app(Desk().handler(), sources=[Unread()])
    web = browse(app)
    assert 'class="pill stopped"' in web.get("/").text

    report_source(app, "down", "OSError: <refused>")

    text = web.get("/").text
    assert "Source orders is down" in text
    assert "OSError: &lt;refused&gt;" in text


def test_a_store_that_is_away_is_explained(open_app, tmp_path, browse):
    answer = browse(open_app(f"sqlite:///{tmp_path}/absent/store.db")).get("/")

    assert answer.status_code == 503
    assert "Cannot use the store" in answer.text
    assert "data-live" in answer.text
