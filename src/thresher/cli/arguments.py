"""What several commands take."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from thresher.app import App
from thresher.cli.loading import load_app

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}


class AppCommand(click.Command):
    """A command with arguments after APP, which may still be left to THRESHER_APP."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = self.make_parser(ctx).parse_args(list(args))[0].get("spec")
        ambient = os.environ.get("THRESHER_APP")
        if ambient and isinstance(first, str) and not re.fullmatch(r"[\w.]+:[^\W\d]\w*", first):
            args = [ambient, *args]
        return super().parse_args(ctx, args)


class InputFile(click.File):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and sys.stdin is None:
            self.fail("Standard input is closed. Name a file, or pipe one in.", param, ctx)
        return super().convert(value, param, ctx)


def open_app(spec: str) -> App:
    """The user's app, to be closed when the command ends."""
    with redirect_stdout(sys.stderr):  # what the module prints must not spoil --json
        app = load_app(spec)
    click.get_current_context().call_on_close(app.close)
    return app


# These raise BadParameter, because click 8.2 drops the text of a ValueError.
def text(value: str) -> str:
    try:
        value.encode()
    except UnicodeError:
        raise click.BadParameter("It is not UTF-8 text.") from None
    return value


def duration(value: str) -> float:
    """Seconds, from `90`, `90s`, `15m`, `2h` or `7d`."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", value):
        return float(match[1]) * _UNITS[match[2]]
    raise click.BadParameter(f"{value!r} is not a duration such as 90s, 15m, 2h or 7d.")


def size(value: str) -> int:
    """Bytes, from `512M`, `1.5GB` or `2Gi`. Each unit is 1,024 of the last."""
    if match := re.fullmatch(r"([1-9]\d{0,8}(?:\.\d+)?|0\.\d+) ?([KMGT])I?B?", value.upper()):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2]))
    raise click.BadParameter(f"{value!r} is not a size with a unit, such as 512M or 2G.")


def address(value: str) -> tuple[str, int]:
    """A host and a port, from `8080`, `0.0.0.0:8080` or `[::]:8080`. By default it is loopback."""
    host, _, port = value.rpartition(":")
    if re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) <= 65_535:
        return host.strip("[]") or "127.0.0.1", int(port)
    raise click.BadParameter(f"{value!r} is neither a port such as 8080, nor like 0.0.0.0:8080.")


def moment(value: str) -> datetime:
    """An ISO 8601 time, in UTC unless it says otherwise, or a duration before now."""
    try:
        if value.endswith(("s", "m", "h", "d")):
            return datetime.now(UTC) - timedelta(seconds=duration(value))
        parsed = datetime.fromisoformat(value.removesuffix(" UTC"))
    except (ValueError, OverflowError, click.BadParameter):
        raise click.BadParameter(
            f"{value!r} is neither a time such as 2026-03-01T09:30 nor an age such as 15m or 2h."
        ) from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def no_such(what: str, name: str, known: Iterable[str]) -> click.ClickException:
    names = ", ".join(map(repr, sorted(known))) or "none"
    return click.ClickException(f"There is no {what} {name!r}. There are: {names}.")
