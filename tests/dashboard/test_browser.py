"""The dashboard in Chromium, mounted under a prefix and behind its token."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from tests.dashboard.crowd import DOWN, QUEUES, Crowd
from tests.support.orders import HOSTILE, Desk, Order
from tests.support.web import serving
from thresher.dashboard import create_app, jobs
from thresher.stores.admin import replay as replaying

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which(os.environ.get("THRESHER_TEST_CHROMIUM", "chromium"))
    if not path:
        pytest.skip("There is no chromium on PATH. Install it, or set THRESHER_TEST_CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def app(open_app, shared_url, clock, desk):
    return open_app(shared_url, desk.handler(), clock=clock)


@pytest.fixture
def server():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def visit(request, server, browser):
    """Opens a page and signs in. A script error, a breach of the CSP or a stray request fails."""
    app = request.getfixturevalue("crowded" if "crowded" in request.fixturenames else "app")
    site = Starlette(routes=[Mount("/ops/queues", create_app(app, token="sesame"))])
    root = f"{server.enter_context(serving(site))}/ops/queues"
    faults, requested = [], []
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: requested.append(request.url))

        def open_page(path):
            page.goto(root + path)
            page.get_by_label("token").fill("sesame")
            page.get_by_role("button", name="Sign in").click()
            page.locator(".store").wait_for()
            page.wait_for_load_state()
            assert page.url == root + path
            return page

        yield open_page
    assert faults == []
    assert [url for url in requested if not url.startswith(f"{root}/")] == []


def test_an_outage_is_explained_and_the_page_follows_its_end(app, desk, clock, visit):
    desk.go_down(app, ConnectionError("refused"), tenant="acme")
    page = visit("/")
    banner = page.locator("#queues .why").filter(has_text="is down")
    expect(banner).to_contain_text("ship (tenant acme) is down")
    expect(banner).to_contain_text("ConnectionError: refused")

    desk.error = None
    with page.expect_navigation():
        page.get_by_role("button", name="Try now").click()
    assert app.drain().handled == 200
    clock.advance(10)

    expect(banner).to_have_count(0)  # with no reload
    expect(page.locator("#queues .pill")).to_have_text("ok")
    expect(page.get_by_role("status")).to_contain_text("ship (tenant acme) is no longer down")
    for series in ("handled", "backlog", "size"):
        expect(page.locator(f"figure .{series} .line")).to_have_css("fill", "none")


def test_a_letter_is_found_by_its_error_read_and_replayed(app, desk, visit):
    desk.kill(app, KeyError("sku"), 1, 2)
    desk.kill(app, ValueError("no address"), 3)
    page = visit("/dead")
    expect(page.locator("#groups tbody td:first-child")).to_have_text(["2", "1"])

    page.locator("#groups").get_by_role("link", name="KeyError").click()
    expect(page.locator("#letters tbody tr")).to_have_count(2)
    page.get_by_role("link", name="o2").click()
    expect(page.locator("#body")).to_contain_text('"number": 2')
    expect(page.locator("#traceback")).to_contain_text("in handle")
    expect(page.locator(".banner h2")).to_contain_text("Dead because it failed alone")
    page.get_by_role("button", name="Replay", exact=True).click()

    expect(page.get_by_role("status")).to_contain_text("Replayed 1 dead letter")
    app.drain()
    assert desk.handled == [2]


def test_discarding_asks_first_and_takes_only_what_was_shown(app, desk, visit):
    desk.kill(app, KeyError(), 1, 2)
    desk.kill(app, ValueError(), 3)
    page = visit("/dead?error_type=KeyError")

    page.get_by_role("link", name="Discard all").click()
    expect(page.locator("h1")).to_have_text("Discard 2 dead letters?")
    desk.kill(app, KeyError(), 4)
    assert app.dead_letters.count() == 4
    page.get_by_role("button", name="Discard 2").dblclick()

    expect(page.get_by_role("status")).to_contain_text("Discarded 2 dead letters")
    expect(page.locator(".filters")).to_contain_text("error: KeyError")
    assert [letter.id for letter in app.dead_letters.find()] == ["o3", "o4"]


on_sqlite = pytest.mark.parametrize("shared_url", ["sqlite"], indirect=True)  # of the pages alone


@on_sqlite
def test_users_text_stays_text(app, desk, visit):
    desk.kill(app, ValueError(HOSTILE), 1, note=HOSTILE, tenant=HOSTILE, headers={HOSTILE: HOSTILE})
    desk.go_down(app, ValueError(HOSTILE), tenant=HOSTILE)
    page = visit("/")

    first_message = page.locator("#messages a").first
    for link in (None, "ship", "Messages", first_message, "Dead letters", "o1", "Discard"):
        if isinstance(link, str):
            link = page.get_by_role("link", name=link, exact=True)
        if link:
            with page.expect_navigation():
                link.click()
        text = page.locator("main").text_content()
        assert "<script>alert(1)</script>" in text
        assert "\\u202e\\r{{7*7}}" in text
        assert text.replace("\n", "").isprintable()
        assert page.locator("main script").count() == 0


@on_sqlite
def test_a_long_replay_shows_its_progress(app, desk, visit, monkeypatch):
    desk.kill(app, KeyError(), 1, 2)
    go_on, replay = threading.Event(), replaying.replay

    def slow_replay(*arguments, **options):
        yield from replay(*arguments, **options)
        go_on.wait(60)

    monkeypatch.setattr(replaying, "replay", slow_replay)
    monkeypatch.setattr(jobs, "PATIENCE", 0)
    page = visit("/dead/replay")

    page.get_by_role("button", name="Replay 2").click()
    expect(page.get_by_role("status")).to_contain_text("Replaying: 2 of 2")
    go_on.set()
    expect(page.get_by_role("status")).to_contain_text("Replayed 2 dead letters")
    with page.expect_navigation():
        page.get_by_role("link", name="Close").click()
    expect(page.get_by_role("status")).to_have_count(0)


@on_sqlite
def test_pause_and_resume_and_then_a_server_that_is_gone(app, visit, server):
    app.publish(Order(1))
    page = visit("/")
    expect(page.locator("#queues")).to_contain_text("ship has messages and no live worker")

    page.get_by_role("button", name="Pause", exact=True).hover()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#queues")).to_contain_text("Someone paused it")
    page.wait_for_load_state()  # of the script, which is what ignores the next click
    page.get_by_role("button", name="Resume").hover()
    page.mouse.down(click_count=2)  # the second half of a slow double click
    page.mouse.up(click_count=2)
    page.reload()
    assert app.drain().handled == 0
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#queues .pill")).to_have_text("ok")

    server.close()
    expect(page.locator("#offline")).to_be_visible()


@on_sqlite
def test_a_form_on_another_origin_cannot_use_the_session(app, desk, visit):
    desk.kill(app, KeyError(), 1)
    page = visit("/")
    form = f'<form method="post" action="{page.url}dead/discard?number=1"><button>Go</button>'

    with serving(Starlette(routes=[Mount("/", HTMLResponse(form))])) as elsewhere:
        other = page.context.new_page()
        other.goto(elsewhere)
        other.get_by_role("button").click()
        expect(other.locator("body")).to_contain_text("only from its own pages")

    assert app.dead_letters.count() == 1


@on_sqlite
def test_a_search_ignores_the_pages_filter_and_signing_out_locks_the_page(app, desk, visit):
    desk.kill(app, KeyError(), 1)
    page = visit("/dead?error_type=ValueError")

    page.get_by_role("searchbox").fill(" o1 ")
    page.keyboard.press("Enter")
    expect(page.locator("#letters")).to_contain_text("o1")

    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    page.goto(f"{page.url}dead")
    expect(page.locator("h1")).to_have_text("Sign in")


@on_sqlite
def test_a_selection_holds_the_page_and_an_action_after_signing_out_is_refused_aloud(app, visit):
    page = visit("/")
    page.locator("h1").select_text()
    expect(page.locator("#held")).to_be_visible()

    page.context.clear_cookies()
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("alert")).to_contain_text("signed out, so nothing was done")
    assert not app.status()["ship"].paused


SERVER = """
import socket, sys, uvicorn, thresher
from starlette.applications import Starlette
from starlette.routing import Mount
from tests.support.orders import Desk
from thresher.dashboard import create_app

app = thresher.App([Desk().handler()], store=sys.argv[1])
site = create_app(app, auth=lambda request: request.cookies.get("role") == "staff")
config = uvicorn.Config(Starlette(routes=[Mount("/staff/q", site)]), log_level="error")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
"""


@pytest.mark.parametrize("width", [1280, 360])
def test_two_processes_behind_auth_answer_each_others_forms(
    open_app, shared_url, desk, browser, server, width
):
    app, roots = open_app(shared_url, desk.handler()), []
    desk.kill(app, KeyError("sku"), 1)
    app.publish_many(map(Order, range(3)), id=lambda order: f"p{order.number}")
    for _ in range(2):
        port = server.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [sys.executable, "-c", SERVER, shared_url, str(port.fileno())]
        process = subprocess.Popen(command, pass_fds=[port.fileno()], cwd=Path(__file__).parents[2])
        server.enter_context(process)
        server.callback(process.kill)
        roots.append(f"http://127.0.0.1:{port.getsockname()[1]}")

    def to_the_other(route):
        """As a load balancer may: every post reaches the process that drew no page."""
        if route.request.method != "POST":
            return route.continue_()
        url = route.request.url.replace(*roots)
        headers = route.request.all_headers() | {"sec-fetch-site": "same-origin"}
        return route.fulfill(response=route.fetch(url=url, headers=headers, max_redirects=0))

    with browser.new_context(viewport={"width": width, "height": 700}) as context:
        context.set_default_timeout(60_000)
        context.route("**/*", to_the_other)
        page = context.new_page()
        assert page.goto(f"{roots[0]}/staff/q/").status == 403
        context.add_cookies([{"name": "role", "value": "staff", "url": roots[0]}])

        page.goto(f"{roots[0]}/staff/q/messages/discard?handler=ship")
        expect(page.locator("#messages .code.name")).to_have_text(["p0", "p1", "p2"])
        app.publish(Order(3), id="unseen")
        page.get_by_role("button", name="Discard 3 messages").click()
        expect(page.get_by_role("status")).to_contain_text("Discarded 3 messages")
        page.get_by_role("link", name="Close").click()
        expect(page.get_by_role("status")).to_have_count(0)

        page.get_by_role("link", name="Dead letters").click()
        page.get_by_role("link", name="o1").click()
        page.get_by_text("Correct its body").click()
        page.get_by_label("The corrected body").fill('{\n"number": 8, "note": "é & <b>"}')
        assert page.evaluate(CUT_OFF) == []
        page.get_by_role("button", name="Replay with this body").click()
        expect(page.get_by_role("status")).to_contain_text("Replayed 1 dead letter")

    pending = {message.id: message.message for message in app.messages.find()}
    assert pending == {"unseen": Order(3), "o1": Order(8, note="é & <b>")}


@pytest.fixture
def crowded(open_app, shared_url, clock):
    crowd = Crowd()
    app = open_app(shared_url, *crowd.handlers, clock=clock, schedules=crowd.schedules)
    crowd.go_wrong(app)
    return app


def texts(page, selector):
    """Read from the whole page, and in one step, because the page refreshes itself."""
    page.wait_for_load_state()
    return page.evaluate("s => [...document.querySelectorAll(s)].map(e => e.innerText)", selector)


# The text that reaches past the window, or past a box that holds it.
CUT_OFF = """() => [...document.querySelectorAll("header *, main *:not(svg *)")].filter((part) => {
    const own = part.getBoundingClientRect();
    const box = part.parentElement.closest(".card, .banner, body").getBoundingClientRect();
    const overflows = part.clientWidth && part.scrollWidth > part.clientWidth + 1;
    return own.width && (own.right > box.right + 1 || own.left < box.left - 1 ||
        overflows && !part.matches("input, .pill"));
}).map((part) => part.outerHTML.slice(0, 200))"""


@pytest.mark.parametrize("shared_url", ["postgres"], indirect=True)
def test_on_a_bad_day_trouble_comes_first_and_nothing_is_cut_off(crowded, visit):
    page = visit("/")
    root, suspect = page.url, next(crowded.messages.find(handler="send_webhooks"))
    names = texts(page, "#queues tbody th")
    assert (len(names), names[0], set(names[:13])) == (30, "send_webhooks", set(DOWN))
    assert names[13] == QUEUES[2]  # which is degraded
    expect(page.locator("#summary .down")).to_have_text("13 down")

    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 640})
        expect(page.get_by_text("send_webhooks is down as a whole")).to_be_in_viewport(ratio=1)
        expect(page.locator("#queues").get_by_role("link", name="1,000")).to_have_count(2)

    page.get_by_role("link", name="send_webhooks is down as a whole").click()
    tenants = []
    for turn in range(10):
        expect(page.get_by_text(f"{20 * turn + 1} to {20 * turn + 20} of 200")).to_be_visible()
        tenants += texts(page, "#scopes tbody th")
        if turn < 9:
            page.get_by_role("link", name="Next").click()
    assert len(set(tenants)) == 200
    assert page.evaluate("document.body.scrollHeight") < 4_500

    for path in (
        "",
        "queue?handler=send_webhooks",
        f"queue?handler={QUEUES[-2]}",
        "messages?state=retrying",
        f"messages/message?ref={suspect.ref}",
        "messages/discard?state=retrying",
        "search?q=shop-007",
        "dead",
        "dead/letter?number=1",
        "ended",
        "bundles",
        "schedules",
        "dead/discard",
    ):
        assert page.goto(root + path).ok
        for width in (1280, 1061, 768, 360):  # 1061 is the narrowest with columns
            page.set_viewport_size({"width": width, "height": 640})
            assert (path, width, page.evaluate(CUT_OFF)) == (path, width, [])
