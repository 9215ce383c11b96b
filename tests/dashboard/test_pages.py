import html
import re
from concurrent.futures import ThreadPoolExecutor

from tests.dashboard.pages import href, words
from tests.support.orders import Desk, Order, Unread, report_source
from thresher.core.errors import printable
from thresher.dashboard.addresses import NEWS
from thresher.dashboard.pages import letters


def test_paging_shows_every_letter_once_newest_first(make_app, browse, monkeypatch):
    monkeypatch.setattr(letters, "PAGE", 2)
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
    question = web.get("/dead/replay")
    assert "Skipped 1." in web.post(href(question, "Replay 1 dead letter")).text
    assert "Replayed 1 dead letter" in web.post(href(question, "Force replay")).text


def test_a_letter_says_which_newer_value_is_in_its_way(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler(coalesce_by=lambda order: order.key))
    desk.kill(app, KeyError(), 1)
    desk.kill(app, KeyError(), 2)
    web = browse(app)
    assert "its key is a dead letter too" in words(web.get("/dead/letter?number=1"))
    assert "Force replay" not in words(web.get("/dead/letter?number=2"))

    app.publish(Order(3))
    page = web.get("/dead/letter?number=2")
    assert "another value of its key is pending" in words(page)
    assert "Replayed 1 dead letter" in words(web.post(href(page, "Force replay")))


def test_a_question_is_asked_again_once_its_letters_are_others(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler())
    desk.kill(app, KeyError(), 1, 2, tenant="a")
    desk.kill(app, KeyError(), 3, tenant="b")
    web = browse(app)
    question = web.get(href(web.get("/dead?tenant=a"), "Discard all"))
    assert re.findall(r"o\d", words(question)) == ["o2", "o1"]
    app.dead_letters.discard(ids=["o1"])

    again = web.post(href(question, "Discard 2 dead letters"))
    assert ("Nothing was changed" in words(again), app.dead_letters.count()) == (True, 2)
    web.post(href(again, "Discard 1 dead letter"))
    assert [letter.id for letter in app.dead_letters.find()] == ["o3"]


def test_a_body_is_corrected_and_a_bad_one_comes_back_to_be_mended(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler())
    desk.kill(app, KeyError(), 1)
    web = browse(app)
    assert '"number": 1' in words(web.get("/dead/letter?number=1")).partition("Correct its")[2]

    for body, cause in (('{"number": 7', "not JSON"), ('{"number": 7, "nte": ""}', "nte")):
        text = words(web.post("/dead/correct?number=1", data={"body": body}))
        assert re.search(rf"Nothing was changed.*{cause}.*{re.escape(body)}", text)
    page = web.post("/dead/correct?number=1", data={"body": '{\r\n"number": 7}'})

    assert "Replayed 1 dead letter" in words(page)
    assert [(m.id, m.message) for m in app.messages.find()] == [("o1", Order(7))]


def test_long_texts_that_begin_alike_are_told_apart(make_app, browse):
    desk, start = Desk(), "no stock " * 40
    app = make_app(desk.handler())
    desk.kill(app, ValueError(start), 1)
    desk.kill(app, ValueError(f"{start}in Århus"), 2)
    desk.kill(app, ValueError("[a-z]*? ^\\d"), 3)
    web = browse(app)
    for typed, count in (("åRHUS", 1), ("]*? ^\\D", 1), ("[", 1), (".", 0), ("a-z", 1), ("b", 0)):
        assert f"Dead letters {count} " in words(web.get("/dead", params={"containing": typed}))

    links = re.findall(r'href="([^"]*digest[^"]*)">([^<]*)<', web.get("/dead/discard").text)
    [shorter] = [address for address, label in links if "Århus" not in label]
    web.post(href(web.get(html.unescape(shorter)), "Discard 1 dead letter"))
    assert [letter.id for letter in app.dead_letters.find()] == ["o2", "o3"]


def test_bad_addresses_get_a_page_and_change_nothing(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler())
    desk.kill(app, KeyError(), 1)
    web = browse(app)

    for address in ("/?minutes=7", "/dead?before=-1", "/dead?id=%00", f"/dead?number={10**30}"):
        assert web.get(address).status_code == 400
    for address in ("state=lost", "after=x", "scope=7", "scope=[1,2]", "tenant=%00"):
        assert web.get(f"/messages?{address}").status_code == 400
    assert web.get("/messages/message?ref=x").status_code == 400
    assert web.get("/queue?handler=shp").status_code == 404
    for address in ("until=1&shown=1", "handler=ship", f"handler=ship&until={10**17}"):
        assert web.post(f"/messages/discard?{address}").status_code == 400
    assert web.post("/pause?handler=ship&tenant=").status_code == 400
    assert "is gone" in web.get("/dead/letter?number=2").text
    assert web.post("/dead/discard").status_code == 400
    assert web.post("/pause?handler=shp").status_code == 404
    assert app.dead_letters.count() == 1


def test_a_stranded_queue_is_explained(open_app, sqlite_url, browse):
    open_app(sqlite_url, Desk().handler("old")).publish(Order(1))

    assert "<code>thresher move APP old NEW</code>" in browse(open_app(sqlite_url)).get("/").text


def test_a_suspect_is_explained_until_it_passes(make_app, browse, clock):
    desk = Desk()
    app = make_app(desk.handler())
    desk.bad = {1: KeyError("sku")}
    app.publish_many(map(Order, range(3)), tenant="acme")
    app.drain()
    clock.advance(600)
    web = browse(app)

    assert "ship (tenant acme) is degraded. It holds 1 suspect" in words(web.get("/"))
    assert "KeyError 'sku'" in words(web.get(href(web.get("/"), "Show suspects")))
    text = words(web.get("/queue?handler=ship"))
    assert "ship (tenant acme) is degraded" in text
    assert "It holds 1 suspect, which began to fail 10 min ago" in text
    assert re.search(r"It will be dead in (49|50) min if it keeps failing", text)

    desk.bad = {}
    app.drain()
    assert "degraded" not in web.get("/").text


def test_a_source_that_is_down_is_explained(make_app, browse):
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


def test_a_group_shows_that_its_texts_differ_and_one_can_be_discarded(make_app, browse):
    desk, long = Desk(), "no stock " * 40
    app = make_app(desk.handler())
    desk.kill(app, ValueError(long), 1, 2, 3)  # a long text is stored apart from its letters
    desk.kill(app, ValueError("timeout 1"), 4, 5)
    desk.kill(app, ValueError("timeout 12%"), 6)
    web = browse(app)

    assert "3 different texts 3 \N{MULTIPLICATION SIGN} no stock" in words(web.get("/dead"))
    for typed, count in ((" TIMEOUT ", 3), ("%", 1), ("No Stock", 3), ("_", 0)):
        assert f"Dead letters {count} " in words(web.get("/dead", params={"containing": typed}))
    question = web.get(href(web.get("/dead"), "Discard"))
    assert "Their error texts differ" in words(question)
    narrowed = web.get(href(question, "timeout 1"))
    assert "differ" not in words(narrowed)
    page = web.post(href(narrowed, "Discard 2 dead letters"))

    assert [letter.id for letter in app.dead_letters.find()] == ["o1", "o2", "o3", "o6"]
    label = " ".join(printable(long, 200).split())
    assert "Dead letters of ship 3" in words(web.get(href(page, label)))


def test_a_list_that_reads_only_the_newest_texts_says_so(open_app, clock, browse, monkeypatch):
    monkeypatch.setattr(letters, "LETTERS_READ", 2)
    desk = Desk()
    app = open_app("memory://", desk.handler(), clock=clock)
    desk.kill(app, ValueError("old"), 1)
    desk.kill(app, ValueError("new"), 2, 3)
    web = browse(app)

    assert "one text in the newest 2" in words(web.get("/dead"))
    assert "2 different texts" in words(web.get("/dead/discard"))


def test_both_posts_of_a_double_click_report_the_whole_count(make_app, browse):
    desk = Desk()
    app = make_app(desk.handler())
    desk.kill(app, KeyError(), 1, 2, 3)
    app.publish_many(map(Order, range(750)))
    web = browse(app)

    for question, button in (
        ("/dead/discard", "Discard 3 dead letters"),
        ("/messages/discard?handler=ship", "Discard 750 messages"),
    ):
        post = href(web.get(question), button)
        with ThreadPoolExecutor(2) as clicks:
            pages = [*clicks.map(web.post, [post] * 2), web.post(post)]
        assert all(button.replace("Discard", "Discarded") in words(page) for page in pages)


def test_an_action_leads_back_to_the_same_filter_or_time_range(open_app, clock, browse):
    desk = Desk()
    app = open_app("memory://", desk.handler(), clock=clock)
    desk.kill(app, KeyError("a&b"), 1, 2, tenant="é 1")
    desk.kill(app, ValueError("a&b"), 3, tenant="é 1")
    web, filters = browse(app), {"tenant": "é 1", "containing": "a&b"}

    def kept(page):
        return {name: value for name, value in page.url.params.items() if name not in NEWS}

    page = web.post(href(web.get(href(web.get("/dead", params=filters), "o1")), "Replay"))
    assert (kept(page), "Replayed 1 dead letter" in words(page)) == (filters, True)
    for action in ("Discard", "Replay"):
        question = web.get(href(page, action))
        assert dict(web.get(href(question, "Cancel")).url.params) == filters
        page = web.post(href(question, f"{action} 1 dead letter"))
        assert (kept(page), f"{action}ed 1 dead letter" in words(page)) == (filters, True)

    page = web.post(href(web.get("/?minutes=60"), "Pause"))
    assert (page.url.path, kept(page)) == ("/", {"minutes": "60"})
    page = web.post(href(web.get(href(page, "ship")), "Resume"))
    assert (page.url.path, kept(page)) == ("/queue", {"handler": "ship", "minutes": "60"})


SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
WRITING = f"山田\u3000太郎\xa0می\u200cبینم 👩\u200d💻 \U0001fae8 {SCOTLAND}"


def test_writing_is_shown_as_text_and_what_hides_or_reorders_it_is_not(open_app, clock, browse):
    desk, text = Desk(), f"{WRITING}\u202e\u2066\u200b\u2028\x85\U000e0067"
    app = open_app("memory://", desk.handler(), clock=clock)
    desk.kill(app, ValueError(text), 1, note=text, tenant=text)
    desk.go_down(app, ValueError(text), tenant=text)
    web, shown = browse(app), WRITING + r"\u202e\u2066\u200b\u2028\x85\U000e0067"

    assert web.get("/dead/letter?number=1").text.count(shown) == 4  # error, tenant, body, traceback
    assert f"ship (tenant {shown}) is" in web.get("/").text


def test_the_overview_and_the_queues_page_say_why_messages_wait(make_app, browse):
    app = make_app(Desk().handler(debounce=30))
    app.publish(Order(1))
    web = browse(app)
    for address in ("/", "/queue?handler=ship"):
        assert "until their scope has been quiet for 30 s" in web.get(address).text
