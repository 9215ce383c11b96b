"""One worker process of `thresher run`."""

import asyncio
import atexit
import faulthandler
import logging
import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from thresher.app import App
from thresher.cli.loading import describe, load_app
from thresher.cli.logs import app_has_log_handlers, log_to
from thresher.core.errors import ConfigError
from thresher.core.policy.state import Mode, Role
from thresher.stores.queue.leases import Phase
from thresher.worker.context import Contact
from thresher.worker.observer import Observer, Report
from thresher.worker.process import PULSE_INTERVAL, Ending, Failure, Pulse, Ready
from thresher.worker.records import log
from thresher.worker.relay import log_relayed
from thresher.worker.session import Session, run_loop
from thresher.worker.threads import start_thread

# How long a worker whose supervisor is gone may take to finish its calls, one that is told to stop
# as it starts to leave its lifespans, and one with a hung call to run its atexit hooks.
GRACE = 3
# How long any other may take to leave its lifespans, and then to exit.
LIFESPAN_GRACE, EXIT_GRACE = 30.0, 10.0
# A worker of `Role.APART` stays this long with nothing to do. The pulses that ask for one are
# stale for a while, and its last call may leave another to be made.
LINGER = 5.0
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Options(NamedTuple):
    spec: str
    mode: Mode
    only: Sequence[str] | None  # each may list several names
    exclude: Sequence[str]
    max_calls: float
    max_memory: float
    log_level: str
    forward_logs: bool  # the supervisor is drawing a progress bar


def main(
    options: Options, worker_id: str, contact: Contact | None, apart: str | None, pipe: Connection
) -> None:
    os.setpgid(0, 0)  # so that whatever its handlers start can be ended with it
    if apart:
        options = options._replace(mode=Mode(role=Role.APART), only=[apart])
    child = _Child(options, pipe)
    _catch_signals(child.on_signal)
    start_thread("pulse", child.keep_in_touch)
    try:
        app = load_app(options.spec)
        _refuse_green_threads()
        log_to(
            _Forward(child) if options.forward_logs else logging.StreamHandler(), options.log_level
        )
        with suppress(asyncio.CancelledError):  # by a signal, as it started
            run_loop(child.work(app, worker_id, contact))
    except Exception as error:
        child.send(Failure(describe(error)))
        sys.exit(1)
    finally:
        child.send(Ending(EXIT_GRACE))
    app.close()


def _refuse_green_threads() -> None:
    patcher = sys.modules.get("eventlet.patcher")
    if patcher and any(map(patcher.is_monkey_patched, ["thread", "select"])):
        raise ConfigError(
            "eventlet cannot patch the threads of a worker, which are running already. Keep "
            "eventlet.monkey_patch() out of the modules that the app imports."
        )


def _split(lists: Sequence[str], app: App) -> list[str]:
    """A handler's own name may hold a comma."""
    parts = ([text] if text in app.handlers else text.split(",") for text in lists)
    return [name if name in app.handlers else name.strip() for part in parts for name in part]


def _catch_signals(handler: Callable[[int, object], None]) -> None:
    """In this process only. One that a handler forks must end when it is told to."""
    numbers = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    numbers.append(signal.SIGTERM)
    for number in numbers:
        signal.signal(number, handler)
    masks = threading.local()

    def block() -> None:  # or a signal that comes before `restore` would be lost
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def restore() -> None:
        for number in numbers:
            if signal.getsignal(number) == handler:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


class _Child(Observer):
    def __init__(self, options: Options, pipe: Connection) -> None:
        self._options = options
        self._pipe = pipe
        self._sending = threading.RLock()
        self._receiving = threading.Lock()
        self._starting: asyncio.Task[None] | None = None
        self._session: Session | None = None
        self._finished = False
        self._signalled = False
        self._has_called = False
        self._needed_at = math.inf  # in `Role.APART`

    async def work(self, app: App, worker_id: str, contact: Contact | None) -> None:
        options, runtime, self._starting = self._options, app.runtime, asyncio.current_task()
        draining = options.mode.draining
        only = None if options.only is None else _split(options.only, app)
        handlers = runtime.select(only, _split(options.exclude, app))
        context = runtime.worker_context(options.mode, [self], handlers)
        context.id, context.contact, context.calls_left = worker_id, contact, options.max_calls
        if options.mode.role is Role.APART:
            context.phase = Phase.APART
        store = context.store

        def announce() -> None:
            pending = store.count_pending(context.queues) if draining else 0
            self.send(
                Ready(
                    runtime.open().url,
                    store.database.name,
                    context.queues,
                    context.lease,
                    pending,
                    app_has_log_handlers(),
                )
            )

        # Before the first claim, whose call may end the process.
        async with runtime.working(context, announce) as session:
            self._session, self._needed_at = session, time.monotonic()
            if self._signalled:
                signal.alarm(0)
                session.stop()
            try:
                await session.wait()
                self._finished = True
                self._pulse()
            finally:
                self.send(Ending(LIFESPAN_GRACE))
        self._pulse()
        with suppress(OSError, EOFError):
            self._log_for_supervisor()
        if session.worker.hung_calls():  # a normal exit could wait for whatever those hold
            self.send(Ending(GRACE))
            logging.shutdown()
            sys.stdout.flush()
            atexit._run_exitfuncs()  # an error tracker sends its last events from there
            _end_group()

    def on_signal(self, number: int, frame: object) -> None:
        self._signalled = True
        if self._session:
            start_thread("stop", partial(self._stop, self._session))  # a handler must take no lock
        elif self._starting:  # a lifespan may hang, and may even block the loop
            signal.alarm(GRACE)
            with suppress(RuntimeError):  # the loop has closed
                self._starting.get_loop().call_soon_threadsafe(self._starting.cancel)
        else:  # still importing, with nothing to finish
            os._exit(0)

    def settled(self, reports: Sequence[Report]) -> None:
        self._has_called = True
        self._check_memory()
        if self._options.mode.draining:
            self._pulse()

    def keep_in_touch(self) -> None:
        with suppress(OSError, EOFError):  # until the supervisor is gone
            while True:
                self._pipe.poll(PULSE_INTERVAL)
                self._log_for_supervisor()
                if self._session:
                    self._watch(self._session)
        signal.alarm(GRACE + 1)  # should a handler never let go of the interpreter
        self.on_signal(signal.SIGTERM, None)
        time.sleep(GRACE)
        _end_group()

    def _stop(self, session: Session) -> None:
        session.stop()
        self._pulse()  # at once, so that a kill is not taken for a crash
        if calls := len(session.worker.calls()):
            log.info("Finishing %d running call(s).", calls)

    def _watch(self, session: Session) -> None:
        worker = session.worker
        if session.is_stalled():
            log.error("This worker is stuck here, and is ending:")
            faulthandler.dump_traceback()
            os._exit(1)
        if worker.calls() or worker.heartbeat.due_apart:
            self._needed_at = time.monotonic()
        is_spare = (
            worker.context.phase is Phase.APART and time.monotonic() > self._needed_at + LINGER
        )
        if is_spare or worker.hung_calls():
            session.stop(Phase.REPLACED)
        self._check_memory()
        self._pulse()
        # This fires even if a handler never lets go of the interpreter.
        faulthandler.dump_traceback_later(worker.context.lease + 10, exit=True)

    def _check_memory(self) -> None:
        """Only after a call, so that work goes on even if the app alone takes too much."""
        session, most = self._session, self._options.max_memory
        if most < math.inf and self._has_called and session and not session.worker.is_stopping:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
            if peak > most:
                log.info(
                    "Worker %s has used %d MB, which is over --max-memory.", os.getpid(), peak >> 20
                )
                session.stop(Phase.REPLACED)

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send(message)

    def _log_for_supervisor(self) -> None:
        with self._receiving:
            while self._pipe.poll():
                self.send(log_relayed(self._pipe.recv()))

    def _pulse(self) -> None:
        if self._session is None:
            return
        with self._sending:
            worker = self._session.worker
            hung = [call.lease.id for call in worker.hung_calls()]
            context, beat = worker.context, worker.heartbeat
            pulse = Pulse(
                worker.counts, hung, self._finished, context.phase,
                beat.is_answered, beat.due_apart, context.contact,
            )  # fmt: skip
            self.send(pulse)


def _end_group() -> None:
    """This process, and those that its handlers have started."""
    os.killpg(0, signal.SIGKILL)


class _Forward(logging.Handler):
    def __init__(self, child: _Child) -> None:
        super().__init__()
        self._child = child

    def emit(self, record: logging.LogRecord) -> None:
        self._child.send(self.format(record))
