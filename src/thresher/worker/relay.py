"""Has a worker log the supervisor's records, so that they reach the app's own log handlers.

The supervisor never imports the app, and so has neither its format nor its destinations. It keeps
each record until a worker has confirmed it, and writes those that no worker can take by itself.

If the app has no log handlers, the supervisor writes each record at once. A worker still gets it,
because an error tracker hears of records with no handler.
"""

import copy
import logging
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from thresher.worker.records import log

LONGEST_HOLD = 60.0  # for a worker to start


class Logged:
    """A worker's answer to each record."""


def is_unwritten(record: logging.LogRecord) -> bool:
    return not getattr(record, "thresher_written", False)


def log_relayed(attributes: dict[str, Any]) -> Logged:
    """The worker's part."""
    record = logging.makeLogRecord(attributes)
    if log.isEnabledFor(record.levelno):
        log.handle(record)
    return Logged()


class Relay(logging.Filter):
    """The supervisor's part, a filter on its logger. It does nothing until a worker has joined."""

    def __init__(self) -> None:
        self._in_use = self._app_has_handlers = False
        self._waiting: list[logging.LogRecord] = []
        self._unconfirmed: dict[Connection, deque[logging.LogRecord]] = {}
        self._takers: list[Connection] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if self._in_use:
            self._waiting.append(kept := copy.copy(record))
            kept.thresher_written = not self._app_has_handlers
            self.send()
        return not self._app_has_handlers

    def join(self, pipe: Connection, app_has_handlers: bool) -> None:
        self._in_use, self._app_has_handlers = True, app_has_handlers
        self._unconfirmed[pipe] = deque()
        self._takers.append(pipe)
        self.send()

    def confirm(self, pipe: Connection) -> None:
        self._unconfirmed[pipe].popleft()

    def retire(self, pipe: Connection) -> None:
        """The worker is ending. It will log what it has been sent, and is sent no more."""
        self._takers = [taker for taker in self._takers if taker is not pipe]

    def leave(self, pipe: Connection) -> None:
        self.retire(pipe)
        self._waiting[:0] = self._unconfirmed.pop(pipe, ())
        self.send()

    def send(self) -> None:
        while self._waiting and self._takers:
            pipe, record = self._takers[0], self._waiting.pop(0)
            self._unconfirmed[pipe].append(record)
            with suppress(OSError):  # then it is about to leave
                pipe.send(vars(record) | {"msg": record.getMessage(), "args": ()})
        if self._waiting and time.time() > self._waiting[0].created + LONGEST_HOLD:
            self.write_waiting()

    def write_waiting(self) -> None:
        while self._waiting:
            if is_unwritten(record := self._waiting.pop(0)):
                log.callHandlers(record)
