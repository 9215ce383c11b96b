"""Runs under an old release, and has it store every state in `states.py`.

A release never changes, so this may use its private names and read its tables. It leaves a record
of what it did, and of what the release says that the store holds.
"""

import json
import re
import time
from pathlib import Path
from random import Random

import thresher
from tests.support import own
from tests.support.postgres import schema_of
from tests.upgrade import states, views
from tests.upgrade.states import STATES, Job
from thresher.clock import VirtualClock

RECORD = Path("record.json")


class Worker1:
    """A worker of 0.1.0, moved by hand."""

    def __init__(self, app):
        from thresher.core.policy.pacing import Mode
        from thresher.worker.scheduler import Scheduler

        setup = app._setup(Mode())
        setup.claimant.random.seed(0)
        self.engine = Scheduler(setup)
        self.claim = self.engine.claim
        self.retire = lambda: app._store.retire(setup.claimant.id)

    def finish(self, call):
        call.execute()
        self.engine.finish(call, call.commit())


class Worker2:
    """A worker of 0.2.0, moved by hand."""

    def __init__(self, app, leases_ahead=False):
        from thresher.core.policy.state import Mode
        from thresher.stores.queue import leases
        from thresher.worker.dispatcher import Dispatcher

        context = app.runtime.worker_context(Mode())
        context.random = Random(0)
        self.engine = Dispatcher(context, leases_ahead=leases_ahead)
        [self._calls] = self.engine.queues.values()
        self.retire = lambda: leases.retire(app.runtime.database, context.id)

    def claim(self):
        self.engine.step()
        return self._calls.take()

    def finish(self, call, leasing=False):
        call.run()
        self._calls.finish(call)
        self.engine.step(leasing=leasing)


class Queue:
    """One state's queue. Its handler calls `act(items, outcome)`."""

    def __init__(self, name, format, url, clock, connection, past=None):
        self.name, self.format, self.url, self.clock = name, format, url, clock
        past = past or {"published": [], "tenants": {}, "handled": []}
        self.published = [Job(**job) for job in past["published"]]
        self.tenants, self.handled = past["tenants"], past["handled"]
        self.act, self.app = states.refuse_bad, None
        self._connection, self._calls = connection, 0
        self.reopen()

    def reopen(self, **options):
        if self.app:
            self.app.close()
        hook = states.on_dead_letter if self.name == "dead_letters" else None
        handler = states.handler(self.name, self._handle)
        self.app = thresher.App([handler], store=self.url, on_dead_letter=hook, **options)
        if self.format == 1:
            self.app._clock = self.clock
        else:
            self.app.runtime.clock = self.clock
        self.new_worker()

    def new_worker(self, **options):
        self._worker = (Worker1 if self.format == 1 else Worker2)(self.app, **options)

    def _handle(self, items, batch, outcome):
        self.act(items, outcome)
        if self.act is not states.retry_first:
            self.handled += [member.message.n for member in batch.members]

    def jobs(self, count=1, keys=1, key=None, bad=(), version=0):
        numbers = range(start := len(self.published), start + count)
        self.published += [Job(n, key or f"k{n % keys}", n in bad, version) for n in numbers]
        return self.published[start:]

    def publish(self, count=1, keys=1, key=None, bad=(), version=0, id=None, **options):
        jobs = self.jobs(count, keys, key, bad, version)
        self.app.publish_many(jobs, id=id and (lambda job: id), **options)
        self.tenants |= {str(job.n): options.get("tenant") for job in jobs}
        self.clock.advance(0.001)
        self.new_worker()  # which looks at once

    def claim(self, within=states.WAIT):
        """The next call, if one is due within so many seconds."""
        end = self.clock.now() + within
        while not (call := self._worker.claim()) and self.clock.now() < end:
            self.clock.advance(max(0, min(self._worker.engine.next_at, end) - self.clock.now()))
            self.clock.advance(0.001)
        return call

    def call(self, claimed=None, **options):
        self._calls += 1
        assert self._calls < 200, f"{self.name} does not reach its state"
        self._worker.finish(claimed or self.claim(), **options)

    def work(self, seconds, most_calls=1000):
        end = self.clock.now() + seconds
        while most_calls and (call := self.claim(end - self.clock.now())):
            self.clock.advance(0.001)
            self._worker.finish(call)
            most_calls -= 1

    def work_until(self, table, pattern):
        while not self.holds(table, pattern):
            self.call()

    def abandon(self):
        """Lease the next call, for a worker that is never heard of again."""
        call = self.claim()
        assert call
        return call

    def crash(self):
        """The worker dies in its next call, and its supervisor frees the lease."""
        if (call := self.abandon()).lease.kind.name == "RECOVER":  # it only judges the last crash
            return self._worker.finish(call)
        self._worker.retire()
        return self.new_worker()

    def rows(self, table):
        prefix = "thresher_" if self.url.startswith("sqlite") else f"{schema_of(self.url)}."
        cursor = self._connection.execute(f"SELECT * FROM {prefix}{table}")
        columns = [column[0] for column in cursor.description]
        rows = [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]
        self._connection.commit()
        return [row for row in rows if row.get("queue", row.get("name")) == self.name]

    def holds(self, table, pattern):
        """Whether each word of the pattern is in one row, written as `column=value ...`."""
        lines = (" ".join(f"{k}={v}" for k, v in row.items()) for row in self.rows(table))
        return any(all(re.search(word, line) for word in pattern.split()) for line in lines)

    def check(self, table, pattern, since=1):
        assert self.format < since or self.holds(table, pattern), f"{self.name}: no {pattern}"

    def record(self):
        return {
            "published": [vars(job) for job in self.published],
            "tenants": self.tenants,
            "handled": self.handled,
            "attempts": {row["id"]: row["attempts"] for row in self.rows("messages")},
            "shown": views.shown(self.app, self.name, self.format),
        }


def write_every_state(format, url):
    # It ends at about the real time, which is what a migration's SQL reads.
    clock = VirtualClock(start := int(time.time()) - 1400)
    connection, queues = own.connect(url), []
    for name, state in STATES.items():
        if state.since <= format:
            queues.append(queue := Queue(name, format, url, clock, connection))
            state.write(queue)
            queue.app.close()
    save(queues, format, start, clock.now())


def drain_half(format, url):
    """Migrate an older release's store, add to its keys, and make two calls in each queue."""
    record = json.loads(RECORD.read_text())
    clock, connection, queues = VirtualClock(record["now"]), own.connect(url), []
    for name, past in record["queues"].items():
        queue = Queue(name, format, url, clock, connection, past)
        queues.append(queue)
        if STATES[name].options.get("order_by") and name not in ("lone_suspect", "scheduled"):
            queue.publish(3, keys=3, tenant="a" if "a" in past["tenants"].values() else None)
        if name != "expiring":
            queue.work(0.01, most_calls=2)
        queue.app.close()
    save(queues, format, record["start"], clock.now())


def save(queues, format, start, now):
    record = {"format": format, "start": start, "now": now, "queues": {}}
    for queue in queues:
        record["queues"][queue.name] = queue.record()
        queue.app.close()
    RECORD.write_text(json.dumps(record))
