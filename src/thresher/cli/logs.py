"""Log lines for people."""

import logging


def log_to(handler: logging.Handler, level: str) -> None:
    """Send logs to the handler, unless the app has set up logging itself."""
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%F %T"))
    logging.basicConfig(handlers=[handler], level=level.upper())
    own = logging.getLogger("thresher")
    if own.level == logging.NOTSET:
        own.setLevel(level.upper())
    # It warns of every failed connection, and the worker tells of the outage once.
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)
