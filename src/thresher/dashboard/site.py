"""Routes, sign-in and rendering."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from thresher.app import App
from thresher.core import display
from thresher.core.errors import ThresherError, printable
from thresher.core.times import to_datetime
from thresher.dashboard import charts
from thresher.dashboard.guard import COOKIE, Guard
from thresher.dashboard.views import Page, Redirect, Views
from thresher.stores.admin import pausing

MAX_FORM = 8_192

View = Callable[[QueryParams], Page | Redirect]


class Site:
    def __init__(self, app: App, guard: Guard) -> None:
        self._views = Views(app)
        self._guard = guard
        self._templates = _templates()

    def asgi(self) -> ASGIApp:
        views = self._views
        guarded: list[tuple[str, str, View]] = [
            ("GET", "/", views.overview),
            ("POST", "/pause", views.pause),
            ("POST", "/resume", views.resume),
            ("GET", "/dead", views.letters),
            ("GET", "/dead/letter", views.letter),
            ("GET", "/dead/replay", partial(views.confirm, "replay")),
            ("POST", "/dead/replay", partial(views.act, "replay")),
            ("GET", "/dead/discard", partial(views.confirm, "discard")),
            ("POST", "/dead/discard", partial(views.act, "discard")),
        ]
        routes = [
            *(
                Route(path, partial(self._serve, v), methods=[method])
                for method, path, v in guarded
            ),
            Route("/sign-in", self._sign_in, methods=["POST"]),
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
        ]
        explain = dict.fromkeys([HTTPException, ThresherError], self._explain)
        return self._guard.around(Starlette(routes=routes, exception_handlers=explain))

    async def _serve(self, view: View, request: Request) -> Response:
        if await self._guard.admits(request):
            return await run_in_threadpool(self._respond, view, request)
        if not self._guard.token:
            raise HTTPException(403, "You may not use this dashboard.")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        wanted = f"{path}?{request.query_params}".rstrip("?") if request.method == "GET" else "/"
        return self._ask_for_token(request, wanted, wrong=False)

    def _respond(self, view: View, request: Request) -> Response:
        result = view(request.query_params)
        if isinstance(result, Redirect):
            return RedirectResponse(_link(request, result.path, **result.query), 303)
        return self._render(request, result)

    async def _sign_in(self, request: Request) -> Response:
        if not self._guard.token:
            raise HTTPException(404)
        length = request.headers.get("content-length", "")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_FORM):
            raise HTTPException(413, f"A sign-in may take {MAX_FORM:,} bytes at most.")
        async with request.form(max_files=0) as form:
            token = str(form.get("token", ""))
        wanted = "/" + request.query_params.get("next", "").lstrip("/\\")  # never another host
        if not self._guard.is_token(token):
            return self._ask_for_token(request, wanted, wrong=True)
        response = RedirectResponse(_link(request, wanted), 303)
        response.set_cookie(
            COOKIE,
            self._guard.new_session(),
            path=_link(request, "") or "/",
            secure=request.url.scheme == "https",
            httponly=True,
        )
        return response

    def _ask_for_token(self, request: Request, wanted: str, wrong: bool) -> Response:
        response = self._render(request, Page("sign_in", {"next": wanted, "wrong": wrong}), 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _explain(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            page = Page("error", {"text": error.detail, "passing": False})
            response = self._render(request, page, error.status_code)
            response.headers.update(error.headers or {})
            return response
        passing = request.method == "GET"
        return self._render(request, Page("error", {"text": str(error), "passing": passing}), 503)

    def _render(self, request: Request, page: Page, status: int = 200) -> Response:
        template = self._templates.get_template(f"{page.template}.html")
        return HTMLResponse(template.render(page.context, link=partial(_link, request)), status)


def _link(request: Request, path: str, /, **query: Any) -> str:
    """An address under the prefix that the dashboard is mounted at."""
    root = quote(request.scope.get("root_path", "").rstrip("/"))
    return f"{root}{path}?{urlencode(query)}" if query else f"{root}{path}"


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
        counted=display.counted,
        due=display.due,
        span=display.span,
        stamp=display.stamp,
        line=printable,
        moment=to_datetime,
        number="{:,}".format,
    )
    templates.tests.update(paused=pausing.is_paused)
    templates.globals.update(plot=charts, to_decide_at_once=display.TO_DECIDE_AT_ONCE)
    return templates


def _visible(value: object) -> object:
    """Escaping stops markup. This stops characters that would hide or reorder the text."""
    return (
        display.lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )
