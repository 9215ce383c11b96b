"""A web page of an app's queues, messages and dead letters, as an ASGI app."""

from collections.abc import Iterable

from thresher.app import App
from thresher.core.errors import ConfigError

try:
    from starlette.types import ASGIApp

    from thresher.dashboard.guard import Auth, Guard
    from thresher.dashboard.sessions import Sessions
    from thresher.dashboard.site import Site
except ModuleNotFoundError as error:
    raise ConfigError(
        f"The dashboard needs the dashboard extra ({error}). "
        "Install it with: pip install 'thresher[dashboard]'"
    ) from None

__all__ = ["create_app"]


def create_app(
    app: App, *, token: str | None = None, auth: Auth | None = None, hosts: Iterable[str] = ()
) -> ASGIApp:
    """The dashboard, to be mounted under any prefix.

    Give either a `token` that visitors sign in with, or `auth`: a function, plain or async, that
    takes Starlette's `Request` and returns whether to serve it. `hosts` are the names by which it
    is reached, besides localhost and the server's own address.
    """
    if not isinstance(app, App):
        raise ConfigError("create_app takes a thresher.App.")
    if (token is None) == (auth is None):
        raise ConfigError(
            "The dashboard shows message bodies and can delete them, so it needs one of token= "
            "and auth=. Pass a long random token, or a function that checks the request."
        )
    if token is not None and not (isinstance(token, str) and token.strip()):
        raise ConfigError("The dashboard's token is empty or not text. Use a long random str.")
    if auth is not None and not callable(auth):
        raise ConfigError("auth takes a function from a request to True or False.")
    return Site(app, Guard(auth or Sessions(token or "", app.runtime.clock), hosts)).asgi()
