"""Checking what an operator's call selects, and adding up what it has done."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from thresher.core.bundles import Bundle, mark_of
from thresher.core.errors import ConfigError, storable
from thresher.core.handlers import AnyHandler, Handler
from thresher.core.keys import TypedKey, decode_scope, encode_key
from thresher.core.routing import tenant_scope
from thresher.core.times import to_timestamp
from thresher.runtime import Runtime

OnStep = Callable[[int], object]


def check_filters(filters: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Those that were given, as the store compares them."""
    if unknown := filters.keys() - set(known):
        names = ", ".join(known)
        raise ConfigError(f"There is no filter {min(unknown)!r}. The filters are {names}.")
    checked: dict[str, Any] = {}
    for name, value in filters.items():
        if value is None:
            continue
        if name in ("since", "until"):
            checked[name] = to_timestamp(value, name)
        elif name == "ids":
            checked[name] = [value] if isinstance(value, str) else list(map(str, value))
            _check_text(name, "".join(checked[name]))
        elif name == "key":
            checked[name] = (
                value.spellings() if isinstance(value, TypedKey) else [encode_key(value)]
            )
        elif name == "bundle":
            checked[name] = mark_of(value.id if isinstance(value, Bundle) else str(value))
        elif isinstance(value, Handler):
            checked[name] = value.name
        else:
            checked[name] = value.__name__ if isinstance(value, type) else str(value)
            _check_text(name, checked[name])
    return checked


def _check_text(name: str, text: str) -> None:
    if storable(text, len(text)) != text:
        raise ConfigError(f"{name} holds a NUL or a lone surrogate, which stores refuse.")


def check_target(
    runtime: Runtime, handler: str | AnyHandler, tenant: str | None
) -> tuple[str, str | None]:
    """A queue's name and a tenant. A stranded queue counts, for older workers may serve it."""
    name = handler.name if isinstance(handler, Handler) else handler
    if name not in runtime.handlers:
        queues = runtime.status().queues
        if name not in queues:
            names = ", ".join(map(repr, sorted(queues))) or "none"
            raise ConfigError(f"There is no queue {name!r}. There are: {names}.")
    return name, decode_scope(tenant_scope(tenant))[0]


def total(steps: Iterable[int], progress: OnStep | None) -> int:
    done = 0
    for count in steps:
        done += count
        if progress:
            progress(count)
    return done
