"""What runs a handler's calls: threads for a `def`, and tasks for a coroutine.

A runner takes calls from its `CallQueue`, as many at once as that has slots. It schedules nothing.
"""

import asyncio
import threading
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from thresher.worker.call import Call
from thresher.worker.call_queue import CallQueue
from thresher.worker.context import WorkerContext
from thresher.worker.threads import start_thread


class Threads:
    """Shared by all handlers. `kept` of them stay, with whatever is in a `threading.local`."""

    def __init__(self, context: WorkerContext, kept: int) -> None:
        self._context = context
        self._kept = kept
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._idle: list[SimpleQueue[CallQueue | None]] = []  # the latest to be used comes last

    def wake(self, calls: CallQueue) -> None:
        with self._lock:
            for _ in range(min(len(calls.waiting), calls.slots - calls.threads)):
                if self._idle:
                    self._idle.pop().put(calls)
                else:
                    self._threads.add(start_thread("calls", partial(self._work, calls)))
                calls.threads += 1

    def close(self) -> None:
        with self._lock:
            self._kept, threads = 0, list(self._threads)
            while self._idle:
                self._idle.pop().put(None)
        for thread in threads:
            thread.join()

    def _work(self, calls: CallQueue | None) -> None:
        context, inbox = self._context, SimpleQueue[CallQueue | None]()
        context.store.database.tag_connection(context.id, context.lease)
        while calls:
            # Quick calls follow one another with no change of thread.
            while calls.threads <= calls.slots and (call := calls.take()):
                call.run()
                calls.finish(call)
            with self._lock:
                if calls.waiting and calls.threads <= calls.slots:
                    continue
                calls.threads -= 1
                if len(self._threads) > self._kept:
                    return self._threads.remove(threading.current_thread())
                self._idle.append(inbox)
            calls = inbox.get()
        return None


class Tasks:
    """Each call is a task of its own. They share one timer, since they time out in order."""

    def __init__(self, context: WorkerContext, calls: CallQueue) -> None:
        assert context.loop
        self._loop = context.loop
        self._variables = context.variables
        self._calls = calls
        self._running: dict[Call, tuple[asyncio.Future[None], float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._callbacks = context.variables.copy()

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._fill)

    def close(self) -> None:
        if self._timer:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._timer.cancel)

    def _fill(self) -> None:
        loop, running, handler = self._loop, self._running, self._calls.handler
        while len(running) < handler.concurrency and (call := self._calls.take()):
            # Not create_task: an eager task factory would run it before it is noted.
            task = asyncio.Task(self._run(call), loop=loop, context=self._variables.copy())
            task.add_done_callback(self._cancelled, context=self._callbacks)
            running[call] = task, loop.time() + handler.timeout
            if self._timer is None:
                self._timer = loop.call_at(
                    running[call][1], self._time_out, context=self._callbacks
                )

    async def _run(self, call: Call) -> None:
        await call.run_async()
        task, _ = self._running.pop(call)
        task.remove_done_callback(self._cancelled)  # which spares each call a turn of the loop
        self._calls.finish(call)
        self._fill()

    def _cancelled(self, task: asyncio.Future[None]) -> None:
        """Before it began, or in the hook: the loop is shutting down."""
        [call] = [call for call, (its_task, _) in self._running.items() if its_task is task]
        del self._running[call]
        call.give_back()
        self._calls.finish(call)
        self._fill()

    def _time_out(self) -> None:
        self._timer, now = None, self._loop.time()
        for call, (task, deadline) in self._running.items():
            if deadline > now:
                self._timer = self._loop.call_at(deadline, self._time_out)
                return
            call.cancel(task)
