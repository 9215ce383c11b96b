"""What runs a handler's calls: threads for a `def`, and tasks for a coroutine.

A runner takes calls from its `CallQueue`, at most `concurrency` at once. It schedules nothing.
"""

import asyncio
import threading
from contextlib import suppress

from thresher.worker.call import Call
from thresher.worker.call_queue import CallQueue
from thresher.worker.context import WorkerContext
from thresher.worker.threads import start_thread


def runner_for(context: WorkerContext, calls: CallQueue) -> "Threads | Tasks":
    # A handler's own transaction is driven from a thread, on an async connection too.
    if calls.handler.is_async and not calls.handler.connection:
        return Tasks(context, calls)
    return Threads(context, calls)


class Threads:
    """They are kept, so a handler can keep a connection in a `threading.local`."""

    def __init__(self, context: WorkerContext, calls: CallQueue) -> None:
        self._context = context
        self._calls = calls
        self._threads: list[threading.Thread] = []
        self._has_work = threading.Condition()
        self._idle = 0
        self._closed = False

    def wake(self) -> None:
        handler = self._calls.handler
        with self._has_work:
            wanted = len(self._calls.waiting)
            self._has_work.notify(wanted)
            missing = min(wanted - self._idle, handler.concurrency - len(self._threads))
        self._threads += [start_thread(handler.name, self._work) for _ in range(missing)]

    def close(self) -> None:
        with self._has_work:
            self._closed = True
            self._has_work.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        context, calls = self._context, self._calls
        context.store.database.tag_connection(context.id, context.lease)
        while not self._closed:
            while call := calls.take():  # quick calls follow one another with no change of thread
                call.run()
                calls.finish(call)
            with self._has_work:
                self._idle += 1
                self._has_work.wait_for(lambda: calls.waiting or self._closed)
                self._idle -= 1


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
