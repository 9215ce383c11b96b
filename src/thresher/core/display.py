"""Numbers, times and users' text, as the command line and the dashboard show them."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import msgspec

from thresher.core.errors import printable

# What to tell whoever sees a suspect.
TO_DECIDE_AT_ONCE = (
    "To decide at once, use `thresher messages dead-letter` or `discard`. If the error can never "
    "pass, raise Poison or give it an .isolate() rule."
)
# What to tell whoever has made a message due.
STILL_HOLDS = "A pause by hand, max_wait, debounce, limits and each key's order still apply."
# A body is cut at this many bytes. `thresher dead show --json` gives all of it.
MAX_SHOWN = 64 * 2**10


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    """A duration to the nearest of its largest fitting unit, as in `3 min`."""
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 3 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def brief(seconds: float) -> str:
    """As `span`, to two figures below ten seconds, as in `40 ms`."""
    rounded = float(f"{seconds:.2g}")
    if rounded >= 10:
        return span(seconds)
    return f"{rounded:g} s" if rounded >= 1 else f"{1000 * rounded:g} ms"


def listed(names: Sequence[str], most: int = 3) -> str:
    """As in `a, b, c and 4 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(printable(name, 100) for name in names[:most]) + more


def due(moment: datetime, now: datetime) -> str:
    wait = (moment - now).total_seconds()
    return f"in {span(wait)}" if wait >= 1 else "now"


def stamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def lines(text: str) -> str:
    """Text that keeps its line breaks, and can do nothing else to a terminal or a page."""
    return "\n".join(printable(line, len(line)) for line in text.rstrip("\n").split("\n"))


def body_text(body: bytes) -> str:
    """A body, indented if it is JSON."""
    size = len(body)
    if size <= MAX_SHOWN:
        with suppress(msgspec.DecodeError, RecursionError):
            body = msgspec.json.format(body)
    text = lines(body[:MAX_SHOWN].decode(errors="backslashreplace"))
    return text if len(body) <= MAX_SHOWN else f"{text}\n[cut short: it has {size:,} bytes]"
