"""Reading what an address carries. All of a page's state is there, so every page can be linked."""

import re
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl, urlencode

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.core.keys import describe_scope
from thresher.core.times import to_datetime

# What came of an action. It is in the address, because the next request may reach another process.
NEWS = (
    "action", "total", "done", "paused", "due",
    "tried", "tried_scope", "tried_at", "was", "failures", "passes", "held_by",
)  # fmt: skip


def number(query: QueryParams, name: str) -> int | None:
    if name not in query:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", query[name]):
        raise HTTPException(400, f"{name} must be a whole number.")
    return int(query[name])


def texts(query: QueryParams, *names: str) -> dict[str, Any]:
    """Those of the parameters that were given."""
    given = {name: query[name] for name in names if name in query}
    if any("\0" in value for value in given.values()):
        raise HTTPException(400, "A filter cannot hold a NUL.")
    return given


def scope_in(query: QueryParams, name: str) -> str | None:
    """A scope's name in the store."""
    scope: str | None = texts(query, name).get(name)
    try:
        describe_scope("", scope or "")
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise HTTPException(400, f"{name} is not the name of a scope.") from None
    return scope


def moment(query: QueryParams, name: str) -> datetime | None:
    """From a whole number of microseconds."""
    if (given := number(query, name)) is not None and given > 2**56:
        raise HTTPException(400, f"{name} is too far ahead.")
    return None if given is None else to_datetime(given / 1e6)


def microseconds(timestamp: float) -> int:
    return int(timestamp * 1e6)


def address(path: str, /, **query: Any) -> str:
    """A page's address below the dashboard's prefix. Parameters that are None are left out."""
    path, _, had = path.partition("?")
    query = dict(parse_qsl(had, keep_blank_values=True)) | query
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def without_news(page: str) -> str:
    return address(page, **dict.fromkeys(NEWS))


def back(query: QueryParams, default: str = "/", name: str = "back") -> str:
    """The page that the visitor came from, with its filters. It is never on another host."""
    wanted = query.get(name, "")
    return wanted if re.fullmatch(r"(/|(/[a-z-]+)+)(\?.*)?", wanted) else default
