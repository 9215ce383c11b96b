"""The servers, the links to them and the workers, and the trouble that strikes them."""

import signal
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager

from tests.support import own, servers
from tests.support.ledger import workload
from tests.support.ledger.records import Act, Census, Era, read_calls
from tests.support.processes import eventually
from tests.support.slow_link import SlowLink

WORKERS = 8
# A worker starts no call that it leased longer ago than a second.
QUIET = 1.2


class Cluster(ExitStack):
    def __init__(self, ledger, project, chance):
        super().__init__()
        self._ledger, self._project, self._chance = ledger, project, chance
        self._workers = {}
        self.reachable = threading.Lock()  # whoever holds it keeps the links up

    def start(self):
        # Some hosts round the floats that they print.
        settings = {"max_connections": 300, "extra_float_digits": self._chance.choice([1, 0])}
        self._primary = self.enter_context(servers.private_postgres(**settings))
        self.near = self.enter_context(closing(SlowLink(self._primary.url, 0.005)))
        self.far = self.enter_context(closing(SlowLink(self._primary.url, 0.2)))
        own.run(self._primary.url, workload.TABLE)
        self._ledger.eras.append(Era(time.monotonic(), self._census()))
        for _ in range(WORKERS):
            self._start_worker()
        eventually(lambda: len(self._project.lines("ready")) == WORKERS)

    def kill(self):
        with self._striking("kill") as worker:
            self._project.kill(worker)
        self._start_worker()

    def stop(self):
        with self._striking("stop") as worker:
            worker.terminate()
            assert worker.wait(60) == 0
        self._start_worker()

    @contextmanager
    def one_frozen(self):
        with self._striking("freeze") as worker:
            worker.send_signal(signal.SIGSTOP)
            yield
            worker.send_signal(signal.SIGCONT)
        self._workers[worker.pid] = worker

    @contextmanager
    def restore(self):
        """Back up the database, and restore it when the block ends."""
        began = time.monotonic()
        backup = servers.dump(self._primary.url)
        with self._going_back(began, lambda: servers.restore(self._primary.url, backup)):
            yield

    @contextmanager
    def failover(self):
        """Let a standby miss all that happens in the block, and then promote it."""
        standby = self.enter_context(servers.standby_of(self._primary))

        def switch():
            self._primary.crash()
            servers.promote(standby)
            self._primary = standby

        began = time.monotonic()
        servers.fall_behind(standby, self._primary)
        with self._going_back(began, switch):
            yield

    def drains(self, patience):
        """Whether the workers empty the queues within this many seconds."""
        deadline = time.monotonic() + patience
        with closing(workload.build_app(self._primary.url)) as app:
            while (left := app.messages.count()) and time.monotonic() < deadline:
                time.sleep(0.2)
        return not left

    def finish(self):
        """Stop the workers, and close the ledger."""
        eventually(lambda: self._workers.keys() <= set(map(int, self._project.lines("ready"))))
        for worker in self._workers.values():
            worker.terminate()
        assert [worker.wait(60) for worker in self._workers.values()] == [0] * WORKERS
        self._ledger.eras[-1].last = self._census()
        self._ledger.calls = read_calls(self._project.lines("calls"))

    def _census(self, began=None, ended=None):
        """Read the store, which nobody else can reach, through the public calls."""
        began = began or time.monotonic()
        with closing(workload.build_app(self._primary.url)) as app:
            found = [(pending.message.id, pending.state) for pending in app.messages.find()]
            found += [(letter.message.id, "dead") for letter in app.dead_letters.find()]
        assert len(dict(found)) == len(found), f"a message is stored twice: {sorted(found)}"
        booked = own.run(self._primary.url, "SELECT message, call FROM booked ORDER BY turn")
        return Census(began, ended or time.monotonic(), dict(found), booked)

    @contextmanager
    def _going_back(self, marked_from, go_back):
        marked_by, era = time.monotonic(), self._ledger.eras[-1]
        yield
        with self.reachable:
            cut_at = time.monotonic()
            for link in (self.near, self.far):
                link.cut()
            try:
                # Then every call that begins after the links are mended is of the new era.
                time.sleep(QUIET)
                era.last = self._census(cut_at)
                go_back()
                first = self._census(marked_from, marked_by)
                with closing(workload.build_app(self._primary.url)) as app:
                    for queue in workload.QUEUES:  # a pause may have come back too
                        app.resume(queue)
                era.ended = time.monotonic()
                self._ledger.eras.append(Era(era.ended, first))
            finally:
                for link in (self.near, self.far):
                    link.redirect(self._primary.url)
                    link.mend()
        # A worker that is still starting would have given up on the store.
        for pid in list(self._workers):
            if str(pid) not in self._project.lines("ready"):
                self._project.kill(self._workers.pop(pid))
                self._ledger.acts.append(Act("kill", pid, cut_at, time.monotonic()))
                self._start_worker()

    @contextmanager
    def _striking(self, kind):
        """Takes the worker that has most lately begun a call, which is likely to be in it."""
        seen = len(self._project.lines("calls"))

        def callers():
            begun = [line for line in self._project.lines("calls")[seen:] if '"began"' in line]
            return [call.worker for call in read_calls(begun) if call.worker in self._workers]

        worker, began = self._workers.pop(eventually(callers)[-1]), time.monotonic()
        yield worker
        self._ledger.acts.append(Act(kind, worker.pid, began, time.monotonic()))

    def _start_worker(self):
        seed = str(self._chance.random())
        worker = self._project.start(sys.executable, workload.__file__, self.near.url, seed)
        self._workers[worker.pid] = worker
