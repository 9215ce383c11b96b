"""What the brokers share: their extras, their URLs and their patience."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import SplitResult, urlsplit

from thresher.core.errors import ConfigError

# How long a broker may take to connect, answer or confirm before it counts as away.
TIMEOUT = 10.0
# The same for a wait that may follow a timeout, or hold up a worker that is stopping.
GRACE = 2.0
# Carries a sent message's id where the broker has no place of its own for one.
ID_HEADER = "thresher-id"


@contextmanager
def extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"thresher.brokers.{name} needs the {name} extra ({error}). "
            f"Install it with: pip install 'thresher[{name}]'"
        ) from None


def split_url(url: str, *schemes: str) -> SplitResult:
    """The error never quotes the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url if isinstance(url, str) else "")
        # An unescaped / ? or # ends a password early, and the rest would be shown as a path.
        spilled = "@" in parts.path + parts.query + parts.fragment
        if parts.scheme in schemes and parts.port != 0 and not spilled:
            return parts
    raise ConfigError(
        f"The broker's URL must look like {schemes[0]}://user:password@host:port, with special "
        f"characters percent-encoded. Its scheme may be {' or '.join(schemes)}."
    )


def public(parts: SplitResult) -> str:
    """The URL without its credentials and options."""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def check_names(**names: object) -> None:
    for name, value in names.items():
        if not isinstance(value, str) or not value:
            raise ConfigError(f"{name} must be a str that is not empty; got {value!r:.60}.")
