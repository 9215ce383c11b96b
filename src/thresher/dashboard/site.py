"""Routes, sign-in and rendering."""

import re
import secrets
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any
from urllib.parse import parse_qsl, quote

import jinja2
from markupsafe import Markup, escape
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from thresher.app import App
from thresher.core import display
from thresher.core.errors import StoreError, ThresherError, printable
from thresher.core.keys import describe_scope, show_key
from thresher.core.times import to_datetime
from thresher.dashboard import charts
from thresher.dashboard.addresses import address, back, without_news
from thresher.dashboard.guard import Guard
from thresher.dashboard.pages import endings, letters, messages, queues, schedules, search
from thresher.dashboard.sessions import Sessions, cookie_name
from thresher.dashboard.views import Page, Redirect, Views
from thresher.messages import STATES
from thresher.stores.admin.scopes import particulars_of, shape_of

# The bytes of a sign-in, and of an action's form.
MAX_SIGN_IN, MAX_FORM = 8_192, 16 * 2**20
_ADMITTED = "thresher.admitted"

View = Callable[[Views, QueryParams], Page | Redirect]

ROUTES: list[tuple[str, str, View]] = [
    ("GET", "/", queues.overview),
    ("GET", "/queue", queues.one),
    ("POST", "/pause", queues.pause),
    ("POST", "/resume", queues.resume),
    ("POST", "/try", queues.try_now),
    ("GET", "/search", search.search),
    ("GET", "/messages", messages.listing),
    ("GET", "/messages/message", messages.one),
    *(("GET", f"/messages/{a}", partial(messages.confirm, a)) for a in messages.ACTIONS),
    *(("POST", f"/messages/{a}", partial(messages.act, a)) for a in messages.ACTIONS),
    ("GET", "/ended", endings.ended),
    ("GET", "/bundles", endings.bundle_list),
    ("GET", "/schedules", schedules.listing),
    ("POST", "/dead/correct", letters.correct),
    ("GET", "/dead", letters.listing),
    ("GET", "/dead/letter", letters.one),
    *(("GET", f"/dead/{a}", partial(letters.confirm, a)) for a in ("replay", "discard")),
    *(("POST", f"/dead/{a}", partial(letters.act, a)) for a in ("replay", "discard")),
]


class Site:
    def __init__(self, app: App, guard: Guard) -> None:
        self._views = Views(app)
        self._guard = guard
        self._templates = _templates()

    def asgi(self) -> ASGIApp:
        routes: list[BaseRoute] = [
            *(Route(path, partial(self._serve, v), methods=[method]) for method, path, v in ROUTES),
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
        ]
        if sessions := self._guard.sessions:
            routes += [
                Route("/sign-in", partial(self._sign_in, sessions), methods=["GET", "POST"]),
                Route("/sign-out", partial(self._sign_out, sessions), methods=["POST"]),
            ]
        explain = dict.fromkeys([HTTPException, ThresherError], self._explain)
        return self._guard.around(Starlette(routes=routes, exception_handlers=explain))

    async def _serve(self, view: View, request: Request) -> Response:
        if await self._guard.admits(request):
            request.scope[_ADMITTED] = True
            form = await _form(request, MAX_FORM) if request.method == "POST" else []
            given = QueryParams([*request.query_params.multi_items(), *form])
            return await run_in_threadpool(self._respond, view, request, given)
        if not self._guard.sessions:
            raise HTTPException(403, "You may not use this dashboard.")
        dropped = request.method == "POST"
        wanted = back(request.query_params) if dropped else _here(request)
        return self._ask_for_token(request, wanted, dropped=dropped)

    def _respond(self, view: View, request: Request, given: QueryParams) -> Response:
        result = view(self._views, given)
        if isinstance(result, Redirect):
            return RedirectResponse(_link(request, result.address), 303)
        return self._render(request, result)

    async def _sign_in(self, sessions: Sessions, request: Request) -> Response:
        """From the form, or from the link that `thresher dashboard` prints."""
        form = await _form(request, MAX_SIGN_IN) if request.method == "POST" else []
        token = dict(form).get("token") or request.query_params.get("token")
        wanted = back(request.query_params, name="next")
        if not (token and sessions.is_token(request, token)):
            return self._ask_for_token(request, wanted, wrong=bool(token))
        response = RedirectResponse(_link(request, wanted), 303)
        response.set_cookie(value=sessions.begin(), **_cookie(request))
        return response

    async def _sign_out(self, sessions: Sessions, request: Request) -> Response:
        sessions.end(request)
        response = RedirectResponse(_link(request, "/"), 303)
        response.delete_cookie(**_cookie(request))
        return response

    def _ask_for_token(
        self, request: Request, wanted: str, wrong: bool = False, dropped: bool = False
    ) -> Response:
        page = Page("sign_in", {"next": wanted, "wrong": wrong, "dropped": dropped})
        response = self._render(request, page, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _explain(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            page = Page("error", {"text": error.detail, "passing": False})
            response = self._render(request, page, error.status_code)
            response.headers.update(error.headers or {})
            return response
        away = isinstance(error, StoreError)
        page = Page("error", {"text": str(error), "passing": away and request.method == "GET"})
        return self._render(request, page, 503 if away else 400)

    def _render(self, request: Request, page: Page, status: int = 200) -> Response:
        template = self._templates.get_template(f"{page.template}.html")
        text = template.render(
            page.context,
            link=partial(_link, request),
            here=without_news(_here(request)),
            once=secrets.token_hex(8),
            admitted=_ADMITTED in request.scope,
            has_token=bool(self._guard.sessions),
        )
        return HTMLResponse(text, status)


async def _form(request: Request, most: int) -> list[tuple[str, str]]:
    length = request.headers.get("content-length", "0")
    is_chunked = "transfer-encoding" in request.headers
    if is_chunked or not (length.isdecimal() and len(length) < 10 and int(length) <= most):
        raise HTTPException(413, f"This form may take {most:,} bytes at most.")
    try:
        text = (await request.body()).decode(errors="replace")
        return parse_qsl(text, keep_blank_values=True, max_num_fields=20)
    except ValueError:
        raise HTTPException(400, "This form has too many fields.") from None


def _cookie(request: Request) -> dict[str, Any]:
    return {
        "key": cookie_name(request),
        "path": _link(request, "") or "/",
        "secure": request.url.scheme == "https",
        "httponly": True,
    }


def _here(request: Request) -> str:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return address(f"{path}?{request.query_params}")


def _link(request: Request, page: str, /, **query: Any) -> str:
    """An address under the prefix that the dashboard is mounted at."""
    return quote(request.scope.get("root_path", "").rstrip("/")) + address(page, **query)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        body_text=display.body_text,
        brief=display.brief,
        counted=display.counted,
        differences=_differences,
        key=show_key,
        listed=display.listed,
        naming=letters.naming,
        particulars=particulars_of,
        shape=shape_of,
        with_code=_with_code,
        due=display.due,
        span=display.span,
        stamp=display.stamp,
        line=printable,
        moment=to_datetime,
        number="{:,}".format,
        verbatim=escape,  # for a form's value, which must come back as it was
    )
    templates.globals.update(
        address=address,
        describe_scope=describe_scope,
        plot=charts,
        states=STATES,
        still_holds=display.STILL_HOLDS,
    )
    return templates


def _with_code(sentence: str) -> Markup:
    """Shows our commands as code. Other backticks may be part of a tenant's name."""
    escaped = str(escape(display.lines(sentence)))
    return Markup(re.sub(r"`(thresher [^`]+|Outcome\.retry)`", r"<code>\1</code>", escaped))


def _differences(texts: list[str], most: int) -> list[str]:
    """Each cut short. One that begins as another does is shown from where they part."""
    labels = []
    for text in texts:
        alike = [other for other in texts if other[:most] == text[:most]]
        same = takewhile(lambda column: len(set(column)) == 1, zip(*alike, strict=False))
        skipped = len(list(same)) - 20 if alike[1:] else 0
        labels.append(printable(f"{text[:60]}…{text[skipped:]}" if skipped else text, most))
    return labels


def _visible(value: object) -> object:
    """Escaping stops markup. This stops characters that would hide or reorder the text."""
    return (
        display.lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )
