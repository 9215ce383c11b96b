import subprocess
import sys
from functools import partial

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

import thresher
from tests.support.orders import Desk
from tests.support.processes import THRESHER, eventually
from tests.support.web import serving
from thresher.dashboard import create_app, sessions

TOKEN = "correct horse"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
PAGES = ["/", "/queue?handler=ship", "/search?q=o1", "/messages"]
PAGES += ["/dead", "/dead/letter?number=1", "/dead/replay", "/dead/discard"]
POSTS = [
    "/pause?handler=ship",
    "/resume?handler=ship",
    "/try?handler=ship",
    "/messages/discard?handler=ship",
    "/dead/correct?number=1&body={}",
    "/dead/replay?number=1",
    "/dead/discard?number=1",
]


@pytest.fixture
def app(open_app, clock):
    desk = Desk()
    app = open_app("memory://", desk.handler(), clock=clock)
    desk.kill(app, KeyError("secret"), 1)
    return app


@pytest.fixture
def web(app):
    with (
        serving(create_app(app, token=TOKEN, hosts=["ops.example.com"])) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


def is_untouched(app):
    return app.dead_letters.count() == 1 and app.status()["ship"].state == "ok"


@pytest.mark.parametrize(
    "options", [{}, {"token": ""}, {"token": " "}, {"auth": True}, {"token": "t", "auth": bool}]
)
def test_it_will_not_mount_without_a_token_or_auth(app, options):
    with pytest.raises(thresher.ConfigError):
        create_app(app, **options)


def test_nothing_is_shown_or_done_without_the_token(app, web):
    forged = f"{sessions.COOKIE}_{web.base_url.port}=99999999999.{'0' * 64}"
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": forged}):
        answers = [web.get(page, headers=headers) for page in PAGES]
        answers += [web.post(post, headers=headers | OWN_PAGE) for post in POSTS]
        assert {answer.status_code for answer in answers} == {401}
        assert not any("secret" in answer.text or "memory://" in answer.text for answer in answers)
    assert is_untouched(app)
    assert {web.get(page, headers=BEARER).status_code for page in PAGES} == {200}


def test_a_session_holds_no_token_and_ends(web, clock):
    assert web.post("/sign-in", data={"token": "é"}, headers=OWN_PAGE).status_code == 401
    cookie = web.post("/sign-in", data={"token": TOKEN}, headers=OWN_PAGE).headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "horse" not in cookie
    assert web.get("/").status_code == 200

    clock.advance(sessions.SESSION + 1)
    assert web.get("/").status_code == 401


def sign_in(web, token=TOKEN, **headers):
    return web.post("/sign-in", data={"token": token}, headers=OWN_PAGE | headers)


def test_signing_out_ends_that_session_even_for_a_copy_of_its_cookie(web):
    other, own = ({"Cookie": sign_in(web).headers["set-cookie"].split(";")[0]} for _ in range(2))

    web.post("/sign-out", headers=OWN_PAGE)

    assert not web.cookies
    assert web.get("/", headers=own).status_code == 401
    assert web.get("/", headers=other).status_code == 200


def test_a_session_holds_in_another_process_and_beside_another_dashboard(app, web):
    cookie = sign_in(web).headers["set-cookie"].split(";")[0]

    with serving(create_app(app, token=TOKEN)) as url:
        as_proxied = {"Host": web.base_url.netloc.decode(), "Cookie": cookie}
        assert web.get(url, headers=as_proxied).status_code == 200
    with serving(create_app(app, token="another")) as url:
        assert web.get(f"{url}/sign-in?token=another", follow_redirects=True).status_code == 200
        assert web.get("/").status_code == 200


GUESSES = {
    "form": sign_in,
    "link": lambda web, token: web.get("/sign-in", params={"token": token}),
    "bearer": lambda web, token: web.get("/", headers={"Authorization": f"Bearer {token}"}),
    "cookie": lambda web, token: web.get(
        "/", headers={"Cookie": f"{sessions.COOKIE}_{web.base_url.port}=9.9.{token}"}
    ),
}


@pytest.mark.parametrize("guess", GUESSES.values(), ids=GUESSES)
def test_guesses_are_slowed_and_whoever_is_signed_in_goes_on(web, clock, guess):
    sign_in(web)

    answers = [guess(web, f"wrong{number}").status_code for number in range(12)]

    assert answers == [401] * 10 + [429] * 2
    right = sign_in(web)
    assert (right.status_code, right.headers["retry-after"]) == (429, "60")
    assert web.get("/").status_code == 200
    clock.advance(60)
    assert sign_in(web).status_code == 303


def test_a_script_with_an_old_token_locks_nobody_out(web):
    assert {GUESSES["bearer"](web, "old").status_code for _ in range(12)} == {401}
    assert sign_in(web).status_code == 303


def test_one_address_locks_out_no_other_and_many_share_a_limit(web, monkeypatch):
    def from_address(number, token):  # as a proxy on this machine reports it
        return sign_in(web, token, **{"X-Forwarded-For": f"192.0.2.{number}"}).status_code

    monkeypatch.setattr(sessions, "ALL_GUESSES", 12)
    assert [from_address(1, f"wrong{number}") for number in range(11)][-1] == 429
    assert from_address(2, TOKEN) == 303
    assert [from_address(number, f"other{number}") for number in (3, 4, 5)] == [401, 401, 429]


def test_sign_in_leads_to_no_other_host_and_takes_no_large_form(web):
    for wanted in ("//other.example", "/\\other.example", "/\t/other.example", "http://o.example"):
        answer = web.post(
            "/sign-in", params={"next": wanted}, data={"token": TOKEN}, headers=OWN_PAGE
        )
        assert answer.headers["location"] == "/"
        answer = web.post("/resume", params={"handler": "ship", "back": wanted}, headers=OWN_PAGE)
        assert answer.headers["location"] == "/"
    assert web.post("/sign-in", data={"token": "x" * 9_000}, headers=OWN_PAGE).status_code == 413


def test_only_known_hosts_are_answered(web):
    def status(host):
        return web.get("/", headers={**BEARER, "Host": host}).status_code

    assert {*map(status, ["localhost:9", "[::1]:9", "127.0.0.1", "OPS.example.com:443"])} == {200}
    foreign = ["other.example", "localhost.other.example", "localhost@other.example", "192.0.2.1"]
    assert {*map(status, foreign)} == {400}


def test_cross_site_posts_are_refused(app, web):
    for headers in (
        {},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        assert {web.post(post, headers=BEARER | headers).status_code for post in POSTS} == {403}
    for post in POSTS:
        web.get(post, headers=BEARER)
    assert is_untouched(app)

    own = {"Origin": str(web.base_url).rstrip("/")}
    assert web.post(POSTS[-1], headers=BEARER | own).status_code == 303
    assert app.dead_letters.count() == 0


def test_every_answer_has_the_strict_policy(web):
    for path in ("/", "/static/live.js", "/nowhere"):
        policy = web.get(path, headers=BEARER).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


async def is_staff(request):
    return request.headers.get("x-role") == "staff"


def redirects_others(request):
    return request.headers.get("x-role") == "staff" or RedirectResponse("/login")


@pytest.mark.parametrize("auth", [is_staff, redirects_others])
def test_the_users_own_auth_decides(app, auth):
    with serving(Starlette(routes=[Mount("/ops", create_app(app, auth=auth))])) as url:
        get = partial(httpx.get, f"{url}/ops/", trust_env=False, timeout=60)
        assert get().status_code == 403
        assert get(headers={"X-Role": "staff"}).is_success


@pytest.fixture
def folder(project, sqlite_url):
    project.write("shop.py", f"import thresher\napp = thresher.App([], store={sqlite_url!r})")
    return project


def test_with_no_token_the_command_makes_one_and_prints_a_link_that_signs_in(folder):
    folder.start(*THRESHER, "dashboard", "shop:app", "--port", "0")
    url = httpx.URL(eventually(lambda: folder.lines("log"))[0].split()[-1])

    with httpx.Client(trust_env=False, timeout=60, follow_redirects=True) as client:
        assert url.host == "127.0.0.1"
        assert client.get(url.join("/")).status_code == 401
        page = client.get(url)
        assert "This app has no handlers" in page.text
        assert page.url == url.join("/")  # the token does not stay in the address bar
        assert client.get(url, headers={"Host": "other.example"}).status_code == 400
    taken = folder.thresher("dashboard", "shop:app", "--port", str(url.port))
    assert (taken.returncode, "Choose another --port" in taken.stderr) == (1, True)


def test_the_command_never_prints_a_token_that_it_was_given(folder):
    folder.env["THRESHER_DASHBOARD_TOKEN"] = TOKEN
    folder.start(*THRESHER, "dashboard", "shop:app", "--port", "0")
    url = eventually(lambda: folder.lines("log"))[0].split()[-1]

    assert httpx.get(url, headers=BEARER, trust_env=False, timeout=60).status_code == 200
    assert "horse" not in str(folder.lines("log"))


@pytest.mark.parametrize("option", ["--host=0.0.0.0", "--allow-host=ops.example.com"])
def test_the_command_goes_no_further_without_a_token(project, option):
    # With no such app, it could not listen even if the check were missing.
    refused = project.thresher("dashboard", "absent:app", option)

    assert refused.returncode == 1
    assert "THRESHER_DASHBOARD_TOKEN" in refused.stderr


def test_a_missing_extra_gives_the_install_command():
    code = "import sys; sys.modules['starlette'] = None; from thresher.cli import main; main()"
    command = [sys.executable, "-c", code, "dashboard", "absent:app"]

    refused = subprocess.run(command, capture_output=True, text=True)

    assert "pip install 'thresher[dashboard]'" in refused.stderr
    assert "Traceback" not in refused.stderr
