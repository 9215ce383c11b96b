"""Sends a process's requests, and hands each its reply.

A caller never touches the store, so no lock or silent server can keep it past its timeout. Three
threads do that for all callers, and each passes its work on to the next:

    caller --> send: store the messages --> collect: poll for replies --> discard: delete those

They are apart because the first and the last may wait for a write lock, and reading need not.
"""

import asyncio
import copy
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import repeat
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import Struct

from thresher.core.errors import StoreError
from thresher.core.messages import Draft
from thresher.core.replies import Reply
from thresher.core.requests import Request
from thresher.stores.protocol import Contended
from thresher.stores.queue import replies
from thresher.stores.queue.committer import in_chunks
from thresher.stores.store import Store
from thresher.worker.threads import start_thread

# Polling needs no LISTEN, so it works behind a pooler, and a settlement need not notify.
# The pause between two polls is a share of the longest wait so far, within these bounds.
POLL_SHARE = 0.1
FASTEST_POLL = 0.001
SLOWEST_POLL = 0.01
# A poll's cost grows with its requests. So in a crowd each sits out polls, for that same share of
# its own wait, until no more than this many are looked up in a second.
LOOKUPS_PER_SECOND = 10_000
STORE_RETRY = 0.25
PART = 256  # replies that are handed out together
PART_WAIT = 0.015
DISCARD_INTERVAL = 0.25  # replies that are read within this time share a commit
CLOSE_GRACE = 5.0

_Answer = Reply | Exception | None  # None once the time is up


class _Waiter(Struct, eq=False):
    request: Request
    future: Any  # asyncio's if there is a `loop`
    loop: asyncio.AbstractEventLoop | None
    since: float
    stored: bool = False
    gone: bool = False  # it has its answer, or has stopped waiting


class _Group(Struct):
    """Coroutines that asked in one turn of their loop, with one timeout. They share a timer."""

    waiters: list[_Waiter]
    left: int = 0  # those that still wait
    timer: asyncio.TimerHandle | None = None


_STORED: list[Draft] = []  # in place of drafts that need no longer be kept

T = TypeVar("T")
_Stage = SimpleQueue[list[T] | None]  # None says that the app is closing


class Requester:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsent: _Stage[_Waiter] = SimpleQueue()
        self._unanswered: _Stage[_Waiter] = SimpleQueue()
        self._answered: _Stage[Request] = SimpleQueue()
        self._groups: dict[tuple[asyncio.AbstractEventLoop, float], _Group] = {}  # not yet sent
        self._waiters: set[_Waiter] = set()
        self._sent = threading.Event()
        self._closed = threading.Event()
        self._closing = threading.Lock()
        self._poll_error: Exception | None = None
        start_thread("request-send", self._send)
        start_thread("request-collect", self._collect)
        self._last = start_thread("request-discard", self._discard)

    def wait(self, request: Request) -> Any:
        self._store.database.refuse_inside_handler_transaction()
        future: Future[_Answer] = Future()
        waiter = _Waiter(request, future, None, time.monotonic())
        self._waiters.add(waiter)
        self._submit([waiter])
        try:
            wait([future], min(request.timeout, threading.TIMEOUT_MAX))
        finally:
            waiter.gone = True
            self._waiters.remove(waiter)
        return self._result(waiter, future.result() if future.done() else None)

    async def wait_async(self, request: Request) -> Any:
        self._store.database.refuse_inside_handler_transaction()
        loop = asyncio.get_running_loop()
        waiter = _Waiter(request, loop.create_future(), loop, time.monotonic())
        if (group := self._groups.get((loop, request.timeout))) is None:
            group = self._groups[loop, request.timeout] = _Group([])
            loop.call_soon(self._submit_group, loop, request.timeout)
        group.waiters.append(waiter)
        group.left += 1
        self._waiters.add(waiter)
        try:
            answer = await waiter.future
        finally:
            waiter.gone = True
            self._waiters.remove(waiter)
            group.left -= 1
            if group.timer and not group.left:
                group.timer.cancel()
        return self._result(waiter, answer)

    def awaited(self) -> set[str]:
        """The queues that a caller is waiting to hear from."""
        return {waiter.request.queue for waiter in self._waiters.copy()}

    def close(self) -> None:
        """Store what has been submitted, and end every wait."""
        with self._closing:
            self._closed.set()
            self._unsent.put(None)
        self._last.join(CLOSE_GRACE)

    def _submit_group(self, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        group = self._groups.pop((loop, timeout))
        if group.left:
            left = group.waiters[-1].since + timeout - time.monotonic()
            group.timer = loop.call_later(left, _resolve, zip(group.waiters, repeat(None)))
        self._submit(group.waiters)

    def _submit(self, waiters: list[_Waiter]) -> None:
        with self._closing:
            if not self._closed.is_set():
                return self._unsent.put(waiters)
        return _fail(waiters, "met app.close(), and its message was not stored.")

    def _result(self, waiter: _Waiter, answer: _Answer) -> Any:
        if isinstance(answer, Reply):
            return waiter.request.result(answer)
        if answer is None:
            raise waiter.request.timed_out(waiter.stored) from self._poll_error
        raise copy.copy(answer) from answer.__cause__  # many waiters may share it

    def _send(self) -> None:
        is_open = True
        while is_open:
            waiters, is_open = _take(self._unsent, block=True)
            if waiters:
                self._publish(waiters, nowait=True)
        self._unanswered.put(None)

    def _publish(self, waiters: list[_Waiter], nowait: bool = False) -> None:
        try:
            self._store.publish(in_chunks([waiter.request.drafts for waiter in waiters]), nowait)
        except Exception as error:
            if nowait and isinstance(error, Contended):
                self._publish_apart(waiters)
            else:
                _answer([(waiter, error) for waiter in waiters])
            return
        for waiter in waiters:
            waiter.stored, waiter.request.drafts = True, _STORED
        self._unanswered.put(waiters)
        self._sent.set()

    def _publish_apart(self, waiters: list[_Waiter]) -> None:
        """An open transaction holds one of the ids. Only that request should wait for it."""
        for waiter in waiters:
            if waiter.request.dedupe_key:
                start_thread("request-send", partial(self._publish, [waiter]))
        if plain := [waiter for waiter in waiters if not waiter.request.dedupe_key]:
            self._publish(plain)

    def _collect(self) -> None:
        waiting: list[tuple[float, int, _Waiter]] = []  # a heap, by when each is next looked up
        is_open, answered, oldest = True, 0, 0.0
        while is_open:
            if waiting and answered <= PART // 2:  # or else `_hand_out` has waited already
                pause = POLL_SHARE * (time.monotonic() - oldest)
                pause = min(max(pause, FASTEST_POLL), SLOWEST_POLL)
                time.sleep(STORE_RETRY if self._poll_error else pause)
            due, is_open = _take(self._unanswered, block=not waiting)
            now = time.monotonic()  # a waiter whose loop was closed never says that it has gone
            while waiting and (waiting[0][0] <= now or not is_open):
                due.append(heappop(waiting)[2])
            due = [w for w in due if not w.gone and now < w.since + w.request.timeout]
            still = self._poll(due) if due else []
            answered, oldest = len(due) - len(still), min([w.since for w in still], default=0)
            longest_rest = (len(waiting) + len(still)) / LOOKUPS_PER_SECOND
            for w in still:
                age = now - w.since
                rest = min(POLL_SHARE * age, (w.request.timeout - age) / 2) - SLOWEST_POLL
                heappush(waiting, (now + min(rest, longest_rest), id(w), w))
        _fail(still, "was ended by app.close(). Its message was stored, and is not withdrawn.")
        self._answered.put(None)

    def _poll(self, waiting: list[_Waiter]) -> list[_Waiter]:
        """Gives those that still wait."""
        try:
            with self._store.database.read_indexed() as tx:
                found = replies.collect(tx, [waiter.request for waiter in waiting])
        except Exception as error:  # the store may be back in time
            self._poll_error = error
            return waiting
        self._poll_error = None
        if not found:
            return waiting
        answers: list[tuple[_Waiter, _Answer]] = []
        still = []
        for waiter in waiting:
            if reply := found.get(waiter.request.address):
                answers.append((waiter, reply))
            else:
                still.append(waiter)
        read = [waiter.request for waiter, _ in answers]
        self._hand_out(answers)
        self._answered.put(read)
        return still

    def _hand_out(self, answers: list[tuple[_Waiter, _Answer]]) -> None:
        """Callers that get a reply often ask again. If hundreds did so at once, the worker would
        idle until the last had asked. So each part's next requests are stored before we go on."""
        while len(answers) > PART // 2:
            self._sent.clear()
            _answer(answers[:PART])
            del answers[:PART]
            if not self._sent.wait(PART_WAIT):
                break
        _answer(answers)

    def _discard(self) -> None:
        is_open = True
        while is_open:
            requests, is_open = _take(self._answered, block=True)
            if requests:
                with suppress(Exception), self._store.database.write() as tx:  # or they expire
                    replies.discard(tx, requests)
            self._closed.wait(DISCARD_INTERVAL)


def _take(stage: _Stage[T], block: bool) -> tuple[list[T], bool]:
    """All that the queue holds, and whether more may come."""
    taken = [stage.get()] if block else []
    taken += [stage.get() for _ in range(stage.qsize())]
    return [entry for entries in taken for entry in entries or ()], None not in taken


def _fail(waiters: list[_Waiter], what: str) -> None:
    _answer([(waiter, StoreError(f"{waiter.request} {what}")) for waiter in waiters])


def _answer(answers: Iterable[tuple[_Waiter, _Answer]]) -> None:
    """From any thread. Each event loop is woken once."""
    by_loop = defaultdict(list)
    for pair in answers:
        by_loop[pair[0].loop].append(pair)
    for loop, its_answers in by_loop.items():
        if loop is None:
            _resolve(its_answers)
        else:
            with suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(_resolve, its_answers)


def _resolve(answers: Iterable[tuple[_Waiter, _Answer]]) -> None:
    for waiter, answer in answers:
        if not waiter.future.done():
            waiter.future.set_result(answer)
