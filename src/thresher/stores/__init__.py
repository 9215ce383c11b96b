"""The stores. Their logic is written once, in SQL that SQLite and PostgreSQL share.

`queue` is what publishers and workers do, `admin` what operators read and change, and `sources`
what a broker's consumer writes. Each module's statements stand beside it. `sqlite` and `postgres`
supply what `protocol` asks of a database.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from thresher.clock import Clock
from thresher.core.errors import ConfigError
from thresher.stores.protocol import Database
from thresher.stores.sqlite.database import SQLite
from thresher.stores.store import Store

MEMORY = "memory://"
URL_FORMS = "sqlite:///path.db, postgresql://user@host/database, django://default or memory://"


def check_url(url: str) -> str:
    """The URL, with a relative path fixed now, so that a later `chdir` cannot split the queue."""
    scheme, separator, rest = str(url).partition("://")
    if separator and scheme in ("postgresql", "postgres"):
        return url
    if url == MEMORY or re.fullmatch(r"django://[^/?@:]+(\?schema=[\w-]+)?", str(url)):
        return url
    if scheme == "sqlite" and rest.startswith("/") and rest not in ("/", "/:memory:"):
        if "?" in rest:
            raise ConfigError("A sqlite:/// URL takes no options. Write a ? in a path as %3F.")
        return f"sqlite:///{Path(unquote(rest[1:])).expanduser().absolute().as_uri()[7:]}"
    # The rest of an unknown URL may hold a password.
    shown = f"{scheme}://..." if separator and len(scheme) < 30 else "given"
    raise ConfigError(f"The store URL {shown} is not one of {URL_FORMS}.")


def open_store(url: str, clock: Clock, login: Callable[[], dict[str, Any]] = dict) -> Store:
    """The store at a checked URL. It connects on first use.

    `login` is asked before each connection to a server, for options that replace the URL's.
    """
    return Store(_database(url, clock, login))


def sqlite_path(url: str) -> Path:
    return Path(unquote(url.removeprefix("sqlite:///")))


def _database(url: str, clock: Clock, login: Callable[[], dict[str, Any]]) -> Database:
    if url == MEMORY:
        return SQLite(None, clock)
    if url.startswith("django://"):  # an app has replaced it by now, with its database's URL
        raise ConfigError(f"Only Django knows where {url} is. Use `python manage.py thresher`.")
    if url.startswith("sqlite:///"):
        return SQLite(sqlite_path(url), clock)
    try:
        from thresher.stores.postgres.database import Postgres
    except ImportError as error:
        raise ConfigError(
            f"A PostgreSQL store needs the postgres extra ({error}). "
            "Install it with: pip install 'thresher[postgres]'"
        ) from None
    return Postgres(url, clock, login)
