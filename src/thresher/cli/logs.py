"""Log lines for people."""

import logging
from typing import Any

from thresher.worker.records import safe_traceback
from thresher.worker.relay import is_unwritten


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return safe_traceback(ei)


def log_to(handler: logging.Handler, level: str) -> None:
    """Send logs to the handler, unless the app has set up logging itself."""
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)-7s %(message)s", "%F %T"))
    handler.addFilter(is_unwritten)
    logging.basicConfig(handlers=[handler], level=level.upper())
    own = logging.getLogger("thresher")
    if own.level == logging.NOTSET:
        own.setLevel(level.upper())
    # It warns of every failed connection, and the worker tells of the outage once.
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


def app_has_log_handlers() -> bool:
    handlers = [*logging.getLogger().handlers, *logging.getLogger("thresher").handlers]
    return not all(isinstance(handler.formatter, _Formatter) for handler in handlers)
