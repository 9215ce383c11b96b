"""The search box, the list of pending messages, and one message's page."""

import re

import pytest

import thresher
from tests.dashboard.pages import href, words
from tests.support.orders import Desk, Order, lease
from tests.support.stepper import Stepper
from thresher.dashboard.pages import messages


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def app(make_app, desk):
    """It has a message in each state, whose id is that state."""
    app = make_app(desk.handler(size=1))
    desk.bad = {1: KeyError("sku")}
    app.publish(Order(1), id="dead")
    app.drain(give_up=True)
    app.publish(Order(1, note="gift"), id="retrying", tenant="acme", headers={"trace": "7f"})
    app.publish(Order(2), id="handled", tenant="acme")
    app.drain()
    app.publish(Order(3), id="running")
    assert lease(app)
    app.publish(Order(4), id="waiting")
    app.publish(Order(5), id="scheduled", delay=600)
    return app


def listed(page):
    return re.findall(r'class="code name"[^>]*>([^<]*)<', page.text)


def test_every_count_leads_to_its_messages_and_the_search_finds_each(app, browse):
    web = browse(app)
    overview, queue = web.get("/"), web.get("/queue?handler=ship")

    for state in ("waiting", "running", "retrying", "scheduled", "dead"):
        assert listed(web.get(href(queue, f"{state.capitalize()} 1"))) == [state]
        cell = f'data-label="{state.capitalize()}"'
        assert listed(web.get(href(overview, "1", after=cell))) == [state]
        found = web.get("/search", params={"q": f" {state}\u3000\t"})
        assert set(listed(found)) == {state}
        assert f"Id{state} " in words(web.get(href(found, state)))

    assert "handled handled ship acme" in words(web.get("/search?q=handled"))
    text = words(web.get("/search?q=invented"))
    assert "The id invented is not in the store" in text
    assert "The history goes back at most" in text
    assert listed(web.get(href(web.get("/search?q=acme+"), "1"))) == ["retrying"]
    assert href(web.get("/search?q=SHI"), "ship") == "/queue?handler=ship"


def test_a_suspect_is_read_and_retried_and_its_page_says_when_it_has_left(app, desk, browse):
    web = browse(app)
    page = web.get(href(web.get("/messages"), "retrying"))
    for text in ("KeyError: 'sku'", '"note": "gift"', "trace: 7f", "in handle", "will be dead in"):
        assert text in words(page)

    desk.bad = {}
    page = web.post(href(page, "Retry now"))
    assert "Next try now" in words(page)
    app.messages.discard(ids=["waiting"])
    app.drain()

    assert 1 in desk.handled
    assert "This message has left its queue" in words(web.get(page.url))


def test_one_message_is_dead_lettered_or_discarded_but_not_while_it_runs(app, browse):
    web = browse(app)
    everything = web.get("/messages?handler=ship")
    assert "Discard" not in words(web.get(href(everything, "running")))

    for id, action in (("retrying", "Dead-letter"), ("scheduled", "Discard")):
        question = web.get(href(web.get(href(everything, id)), action))
        page = web.post(href(question, f"{action} 1 message"))
        assert f"{action}ed 1 message" in words(page)
        assert (page.url.path, page.url.params["handler"]) == ("/messages", "ship")
    assert "left its queue Dead" in words(web.get(href(everything, "retrying")))

    page = web.post(href(web.get(href(page, "Discard")), "Discard 2 messages"))
    assert "Discarded 1 message Skipped 1. A worker was handling" in words(page)
    assert listed(page) == ["running"]


def test_a_question_covers_only_the_messages_that_it_counted(make_app, desk, browse, clock):
    app = make_app(desk.handler())
    app.publish(Order(1), id="shown")
    app.publish(Order(2), id="delayed", delay=600)
    web = browse(app)
    post = href(web.get("/messages/discard?state=waiting"), "Discard 1 message")
    clock.advance(601)
    app.publish(Order(3), id="later")

    assert "Discarded 1 message" in words(web.post(post))
    assert [message.id for message in app.messages.find()] == ["delayed", "later"]


def test_a_message_that_takes_the_place_of_one_that_was_shown_is_left(make_app, browse, clock):
    app = make_app(Desk().handler())
    app.publish(Order(2), id="b", delay=600)
    app.publish(Order(1), id="a")
    web = browse(app)
    question = web.get("/messages/discard?state=waiting")
    assert listed(question) == ["a"]
    assert "data-live" not in question.text
    app.drain()
    clock.advance(601)
    app.publish(Order(3), id="c")  # SQLite gives it the row that `a` had

    assert "Nothing was changed Skipped 1." in words(web.post(href(question, "Discard 1 message")))
    assert app.messages.count() == 2


def test_retry_now_works_twice_running_and_says_what_is_paused(make_app, desk, browse):
    app = make_app(desk.handler())
    desk.go_down(app, ConnectionError("refused"))
    web, address = browse(app), f"/messages/message?ref={next(app.messages.find()).ref}"

    for _ in range(2):
        calls = desk.calls
        assert "Brought forward 1" in words(web.post(href(web.get(address), "Retry now")))
        Stepper(app).run(0.01)
        assert desk.calls > calls

    app.pause("ship")
    text = words(web.post(href(web.get(address), "Retry now")))
    assert "Nothing was changed Skipped 1, whose queue or tenant someone has paused" in text


def test_a_suspect_and_what_waits_behind_it_name_each_other(make_app, desk, browse, clock):
    app = make_app(desk.handler(order_by=lambda order: order.key))
    desk.bad = {1: KeyError("sku")}
    orders = [Order(0, "other"), *(Order(number, "k7") for number in (1, 2, 3))]
    app.publish_many(orders, id=lambda order: f"o{order.number}", bundle=thresher.Bundle("night"))
    app.drain()
    web = browse(app)

    assert "All 2 of the waiting messages must follow an older one" in words(web.get("/"))
    follower = web.get(href(web.get("/search?q=k7"), "o3"))
    assert "behind an older message of its key That is o1, which is a suspect" in words(follower)
    assert "KeyError" not in words(follower)
    suspect = web.get(href(follower, "o1"))
    assert re.search("Key ?k7 ?Bundle ?night", words(suspect))
    assert listed(web.get(href(suspect, "2 messages"))) == ["o2", "o3"]
    assert listed(web.get(href(web.get("/messages"), "Suspects \u203a"))) == ["o1"]

    page = web.post(href(web.get("/messages/retry?state=waiting"), "Retry 2 messages"))
    assert "Nothing was brought forward 2 messages had no delay to end" in words(page)

    web.post(href(web.get("/messages/discard?error_type=KeyError"), "Discard 1 message"))
    assert [message.id for message in app.messages.find()] == ["o2", "o3"]
    app.drain()
    assert listed(web.get("/search?q=k7")) == ["o3", "o2", "o1"]


def test_a_running_message_says_since_when(make_app, desk, browse, clock):
    app = make_app(desk.handler())
    app.publish(Order(1), id="o1")
    assert lease(app)
    clock.advance(20)
    web = browse(app)

    assert "has been handling it for 20 s" in words(web.get(href(web.get("/messages"), "o1")))


def test_an_app_that_redacts_shows_no_key(open_app, shared_url, clock, desk, browse):
    handler = desk.handler(order_by=lambda order: "secret")
    before_the_hook = open_app(shared_url, handler, clock=clock)
    desk.kill(before_the_hook, KeyError(), 1)
    before_the_hook.publish(Order(2), id="o2")
    hooked = open_app(shared_url, handler, clock=clock, on_dead_letter=lambda letter: None)
    plain, redacting = browse(before_the_hook), browse(hooked)
    message = f"/messages/message?ref={next(hooked.messages.find()).ref}"

    for address in ("/ended", "/search?q=o1", "/dead/letter?number=1", message):
        assert "secret" in plain.get(address).text
        assert "secret" not in words(redacting.get(address))
    assert listed(redacting.get("/search?q=secret")) == []
    assert redacting.get("/messages?key=secret").status_code == 400


def test_paging_shows_every_message_once_oldest_first(make_app, desk, browse, clock, monkeypatch):
    monkeypatch.setattr(messages, "PAGE", 2)
    app = make_app(desk.handler())
    for number in range(7):
        app.publish(Order(number), id=str(number), tenant="a&b" if number != 3 else "other")
        clock.advance(1)
    web = browse(app)
    pages = [web.get("/messages?tenant=a%26b")]
    while "Newer" in words(pages[-1]):
        pages.append(web.get(href(pages[-1], "Newer")))

    assert [*map(listed, pages)] == [["0", "1"], ["2", "4"], ["5", "6"]]


def test_an_app_that_redacts_shows_nothing_of_a_pending_message(
    open_app, shared_url, clock, browse
):
    desk = Desk()
    before_the_hook = open_app(shared_url, desk.handler(), clock=clock)
    before_the_hook.publish(Order(1, note="secret"), id="o1", headers={"secret": "secret"})
    desk.go_down(before_the_hook, ValueError("secret"))
    before_the_hook.publish(Order(2, note="secret"), id="o2", tenant="acme")
    hooked = open_app(shared_url, desk.handler(), clock=clock, on_dead_letter=lambda letter: None)
    addresses = ["/", "/queue?handler=ship", "/messages", "/search?q=o1", "/search?q=o2"]
    addresses += [f"/messages/message?ref={next(hooked.messages.find(ids=['o1'])).ref}"]
    addresses += ["/?tried=ship&was=down&failures=0&tried_at=1"]
    plain, redacting = browse(before_the_hook), browse(hooked)

    for address in addresses:
        assert "secret" in plain.get(address).text
        page = redacting.get(address)
        assert "secret" not in page.text
        assert "ValueError" in words(page) or address.endswith("o2")


def test_a_letter_that_the_hook_failed_to_redact_shows_no_contents(
    open_app, memory_url, desk, browse
):
    app = open_app(memory_url, desk.handler(), on_dead_letter=lambda letter: 1 / 0)
    desk.kill(app, KeyError(), 1, headers={"token": "secret"})

    page = browse(app).get("/dead/letter?number=1")

    assert "has not passed this message" in words(page)
    assert not any(part in page.text for part in ('id="body"', "secret"))


def test_a_hook_that_raises_puts_no_body_in_a_page_or_the_log(
    open_app, memory_url, desk, browse, caplog
):
    app = open_app(memory_url, desk.handler(), on_dead_letter=lambda letter: {}[letter.body])
    app.publish(Order(1, note="secret"))

    page = browse(app).post(f"/messages/dead-letter?ref={next(app.messages.find()).ref}")

    for text in (page.text, caplog.text):
        assert "on_dead_letter raised KeyError" in text
        assert "secret" not in text
