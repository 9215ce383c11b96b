"""One world: random handlers, messages, workers and misfortunes, checked after every step.

The misfortunes keep to real time, which is the monotonic clock's. The store has the wall clock.
"""

import math
import sqlite3
from collections import defaultdict
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from random import Random

import msgspec

import thresher
from tests.simulation import troubles
from tests.simulation.account import check_account
from tests.simulation.flow import ROUNDING, Flow
from tests.simulation.tries import Tries
from tests.support.jumping_clock import JumpingClock
from tests.support.stepper import Stepper
from thresher.core.policy.state import Kind, Role
from thresher.stores.queue import leases
from thresher.stores.queue.leases import Phase

DAY = 86_400
LEASE = 30
START = 1e9

_WHAT_WAITS = """SELECT
    EXISTS (SELECT 1 FROM thresher_leases),
    EXISTS (SELECT 1 FROM thresher_messages WHERE wake_at IS NOT NULL AND state <> 'blocked')
        OR EXISTS (SELECT 1 FROM thresher_batches WHERE deferred IS NOT NULL),
    EXISTS (SELECT 1 FROM thresher_messages WHERE state = 'scheduled'),
    EXISTS (SELECT 1 FROM thresher_batches WHERE state = 'suspect'),
    EXISTS (SELECT 1 FROM thresher_batches WHERE batch LIKE '%"crashes":%')
"""
_decode = msgspec.json.Decoder(list[int]).decode


@dataclass
class Message:
    n: int
    tenant: str | None
    key: int | None
    fault: str | None  # "raises", "named" or "kills"
    group: int | None
    weight: int
    version: int
    sent_at: float

    @cached_property
    def lane(self):
        """What keeps its order."""
        return self.tenant, self.group, self.key


class StoreClock(JumpingClock):
    """A transaction reads it once, as it begins, and that is when it is charged its time."""

    cost = 0
    set_back_from = 0  # the latest time that it has shown before a step back

    def now(self):
        self.advance(self.cost)
        return super().now()

    @property
    def is_behind(self):
        return self.now() < self.set_back_from

    def place(self):
        """In the order of a key, which does not follow the clock back."""
        return max(self.now(), self.set_back_from)


class World:
    # What the world knows of the store's contents, and so goes back with them.
    LEDGER = ("pending", "dead", "fates", "position", "newest_handled", "written")

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.clock = StoreClock(START)
        self.keying = random.choice([None, "coalesce_by", "order_by"])
        self.tenants = random.choice([[None], [None], ["a", "b"], list("abcdef")])
        self.keys = random.choice([1, 3, 20])
        self.poison_rate = random.choice([0, 0.02, 0.1])
        self.flake_rate = random.choice([0, 0, 0, 0.2])
        self.detours = random.random() < 0.3  # the handler uses RetryLater and Outcome.retry
        self.defers, self.has_had_detours = self.detours and seed % 2, self.detours
        self.accounted_at = self.settled_at = 0
        self.given = {}  # by a lease's batch, the messages that its handler saw
        self.outages_left = self.outages = random.choice([0, 1, 1, 1, 3])
        self.outage_until = 0
        self.groups = random.choice([[None], [None], [None, 1, 2]])
        self.lifetimes = random.choice([[None], [None, None, 1, 100, 5000]])
        # A trouble whose error is the poison's own must end within `retry_for`.
        self.error = random.choice([ConnectionError, ValueError])
        seconds = random.choice([0, 100, 3000])
        self.has_other_trouble = bool(seconds or self.flake_rate)
        self.trouble, self.trouble_text = troubles.draw(
            random.choice(troubles.KINDS), random, seconds, 16,
            lambda n: self.due_at[n] - START,
        )  # fmt: skip
        self.flow = Flow(random, self.keying)
        self.reports = random.random() < 0.3  # the handler gives poison to Outcome.fail
        self.max_attempts = random.choice([None, None, None, 5])
        self.tries, self.has_had_batcher = Tries(), False
        self.store_seconds = random.choice([0, 0.0005, 0.005, 0.05])  # for one transaction
        self.jumps = random.choice([[], [], [DAY], [DAY, 90, -45, -DAY]])
        self.restores = random.random() < 0.3
        self.takes_connection = random.random() < 0.25
        self.crashes_after_commit = random.choice([0, 0.2])
        self.app = self.backup = None
        self.deploy()
        self.connection = self.app.runtime.database._open_reader()
        self.connection.execute("CREATE TABLE written (n)")
        self.woken = set()  # workers that have something new to look at
        roles = [random.choice([Role.ALL, Role.COMMON]) for _ in range(random.randint(1, 3))]
        self.workers = list(map(self._new_worker, roles + [Role.APART] * (Role.COMMON in roles)))
        self.frozen = set()
        self.running = defaultdict(list)  # by worker, the calls that it has started
        self.messages = {}
        self.pending, self.dead = set(), set()
        self.position = {}  # in its key's order; None if a step back of the clock has voided that
        self.due_at = {}  # in real time
        self.delayed = set()
        self.put_off = set()  # by the handler, for a time of its choice
        self.held_back = set()  # by a delay that was set before a step back of the clock
        self.leased_at = {}  # by call, in real time
        self.straddling = set()  # calls that go by the clock as it was before a jump
        self.called = set()
        self.aged_before = 0  # the time from which the clock last jumped ahead
        self.written = []  # what the handler's transactions have committed
        self.expires_at = {}
        self.fates = {}
        self.dropped = []  # by the latest exchange, with no call
        self.excused = set()  # healthy messages that may die
        self.newest_handled = defaultdict(lambda: (0, 0))

    def __str__(self):
        trouble = f"{self.trouble_text}, {self.error.__name__}, {self.outages} outages"
        store = f"jumps {self.jumps}, {self.restores=}, {self.takes_connection=}"
        return f"{self.keying}, {trouble}, {self.flow}, {store}"

    def play(self, steps=150):
        actions = {
            self.publish: 2, self.work: 30, self.wait: 4, self.crash: 0.7, self.freeze: 0.5,
            self.begin_outage: 0.4, self.deploy: 0.4, self.jump: 0.8 * bool(self.jumps),
            self.back_up: 1.5 * self.restores, self.restore: 1.5 * self.restores,
        }  # fmt: skip
        self.publish()
        for _ in range(steps):
            changes = self.connection.total_changes
            [action] = self.random.choices(list(actions), list(actions.values()))
            action()
            if self.connection.total_changes > changes or action == self.restore:
                self.check_ledger()
        self.calm_down()
        self.check_ledger()
        self.check_the_dead()
        self.check_writes()
        self.check_history()
        self.tries.check()
        assert len(self.fates) == len(self.messages) > 0

    # What can happen

    def publish(self):
        random = self.random
        tenant = random.choice(self.tenants)
        run_of_poison = self.poison_rate and random.random() < 0.1
        delay = random.choice([None] * 6 + [0.5, 60])
        lifetime = random.choice([t for t in self.lifetimes if t is None or t > (delay or 0)])
        batch = []
        for _ in range(random.choice([1, 1, 3, 12, 40])):
            fault = "raises" if run_of_poison else None
            if random.random() < self.poison_rate:
                fault = random.choice(["raises", "raises", "named", "kills"])
            key = None if random.random() < 0.1 else random.randrange(self.keys)
            message = Message(
                len(self.messages),
                tenant,
                key if self.keying else None,
                fault,
                random.choice(self.groups),
                random.randint(0, 6),
                len(self.messages) // 20 + random.randint(0, 3),
                self.clock.now(),
            )
            self.expires_at[message.n] = self.clock.now() + (lifetime or math.inf)
            self.messages[message.n] = message
            self.due_at[message.n] = self.clock.monotonic() + (delay or 0)
            self.position[message.n] = (self.clock.place() + (delay or 0), message.n)
            batch.append(message)
        when = {"delay": delay}
        if delay and random.random() < 0.5:
            when = {"at": datetime.fromtimestamp(self.clock.now() + delay, UTC)}
            self.position |= {message.n: (when["at"].timestamp(), message.n) for message in batch}
        numbers = [message.n for message in batch]
        self.pending.update(numbers)
        if delay:
            self.delayed.update(numbers)
            if self.clock.is_behind:
                self.displace(numbers)
        if self.clock.is_behind:
            self.flow.sent_behind.update(numbers)
        self.app.publish_many(
            batch,
            tenant=tenant,
            id=lambda m: str(m.n),
            expires_in=lifetime,
            priority=random.choice(self.flow.priorities),
            **when,
        )

    def work(self):
        """One step of a worker's dispatcher, or the start or end of one call."""
        if awake := [worker for worker in self.workers if worker not in self.frozen]:
            self._step(self.random.choice(awake))
        self.clock.advance(0.01)

    def wait(self):
        seconds = self.random.choice([0.1, 0.5, 2, 15, 40])
        if (left := self.outage_until - self.clock.monotonic()) > 0:
            seconds = max(seconds, self.random.random() * left)
        self._pass_time(seconds)

    def crash(self, worker=None):
        worker = worker or self.random.choice(self.workers)
        self.workers[self.workers.index(worker)] = self._new_worker(worker.context.mode.role)
        if self.random.random() < 0.5:  # it had a supervisor
            leases.retire(self.app.runtime.database, worker.context.id)

    def deploy(self):
        """Workers that start from now on have other options. The old ones go on beside them."""
        app = thresher.App([self._make_handler()], store="memory://", lease=LEASE, history=1e10)
        app.runtime.clock = self.clock
        app.runtime.observers.append(self.tries)
        if old := self.app:
            self.tries.options_changed = True
            app.runtime.opened = old.runtime.opened
        self.app = app
        if old:  # it is killed before it has finished stopping
            worker = self.random.choice(self.workers)
            worker.context.phase = Phase.STOPPING
            worker.heartbeat.renew()
            self.crash(worker)

    def freeze(self):
        self.frozen ^= {self.random.choice(self.workers)}

    def begin_outage(self):
        if self.outages_left and (now := self.clock.monotonic()) >= self.outage_until:
            self.outages_left -= 1
            self.outage_until = now + self.random.choice([1, 90, 3600, 3 * DAY - 1])

    def jump(self):
        """The store's clock goes wrong, or is put right."""
        clock, before = self.clock, self.clock.now()
        clock.ahead = 0 if clock.ahead else self.random.choice(self.jumps)
        self._forget_tries()
        self._forget_waiters()
        self.straddling.update(self.leased_at)
        if clock.now() > before:
            # For all that the store can tell, limits' windows have ended, and so has the time that
            # what is failing had to recover.
            self.flow.forget_calls(clock.monotonic())
            self.excused |= self.called & self.pending
            self.aged_before = before
        else:
            clock.set_back_from = max(clock.set_back_from, before)
            self._note_step_back()
        self._pass_time(0)

    def back_up(self):
        ledger = {name: copy(getattr(self, name)) for name in self.LEDGER}
        versions, count = copy(self.flow.handled_versions), len(self.messages)
        self.backup = self.connection.serialize(), ledger, versions, count

    def restore(self):
        """The workers go on, and nobody tells them."""
        if not self.backup:
            return
        image, ledger, versions, count = self.backup
        with closing(sqlite3.connect(":memory:")) as source:
            source.deserialize(image)
            source.backup(self.connection)
        vars(self).update({name: copy(value) for name, value in ledger.items()})
        self.fates |= dict.fromkeys(range(count, len(self.messages)), "lost in a restore")
        self.flow.handled_versions = copy(versions)
        self.flow.forget_calls(self.clock.monotonic())
        self._forget_tries()
        if self.clock.set_back_from:
            self._note_step_back()
        self._forget_waiters()

    def calm_down(self):
        """With no more misfortunes, every message must reach its end."""
        self.frozen.clear()
        self.flake_rate, self.detours, self.crashes_after_commit = 0, False, 0
        self.defers = False
        if self.clock.ahead:
            self.jump()
        self._pass_time(max(0, self.outage_until - self.clock.monotonic()))
        idle = 0  # rounds. Workers that poll a limit would fill a dead one's whole lease with them.
        for _ in range(30_000):  # a long run of poison in one key dies one by one
            if not self.pending:
                return
            idle = 0 if any(map(_holds_calls, self.workers)) else idle + 1
            busy = [w for w in self.workers if _holds_calls(w) or self._is_due(w)]
            if not busy or idle > 3:
                idle = 0
                self._await_work()
            for worker in busy:
                self._step(worker, only_if_due=True)
            self.clock.advance(0.001)
        raise AssertionError(f"never finished: {self.app.status()}")

    # What must hold

    def check_ledger(self):
        """Gives the messages that it finds to have been dropped, with no call."""
        stored = self._numbers("id", "thresher_messages")
        dropped = [self.messages[n] for n in self.pending.difference(stored)]
        for message in dropped:
            if self.expires_at[message.n] <= self.clock.now():
                self.end([message.n], "expired")
            elif self.flow.is_outdated(message):
                self.end([message.n], "outdated")
        assert sorted(stored) == sorted(self.pending), "lost or doubled"
        assert sorted(self._numbers("id", "thresher_dead")) == sorted(self.dead)
        return dropped

    def check_history(self):
        ended = [(int(one.id), one.fate) for one in self.app.history.find()]
        fates = {n: fate for n, fate in self.fates.items() if fate != "lost in a restore"}
        assert sorted(n for n, _ in ended) == sorted(fates), "an ending is lost or doubled"
        for n, fate in ended:  # a message may be both of these
            assert fate == fates[n] or {fate, fates[n]} == {"expired", "outdated"}

    def check_writes(self):
        assert self._numbers("n", "written") == self.written, "a write was lost or doubled"

    def check_lease(self, call):
        ours = [self.messages[int(row.id)] for row in call.lease.rows]
        assert len({message.lane[:2] for message in ours}) == 1, "a call mixes scopes"
        if call.lease.batch.runs_apart and call.lease.kind is not Kind.RECOVER:
            [owner] = [worker for worker in self.workers if call in worker.dispatcher.calls()]
            assert owner.context.mode.role is not Role.COMMON, "it may kill a common worker"
        fates = dict(self.connection.execute("SELECT id, fate FROM thresher_leases"))
        others = [
            other
            for worker in self.workers
            for other in worker.dispatcher.calls()
            if other is not call and other.lease.id in fates and not has_committed(other)
        ]
        theirs = [self.messages[int(row.id)] for other in others for row in other.lease.rows]
        assert not {m.n for m in ours} & {m.n for m in theirs}, "a message is leased twice"
        assert not _keys(ours) & _keys(theirs), "a key is in two calls"
        running = [
            self.messages[int(other.lease.rows[0].id)]
            for other in others
            if fates[other.lease.id] is None and other.lease.charge
        ]
        pending = map(self.messages.get, self.pending & self.flow.displaced)
        self.flow.check_lease(call.lease, self._by_seq(call.lease), running, self.dropped, pending)
        for message in ours:
            if message.key is not None and (place := self.position[message.n]):
                assert place > self.newest_handled[message.lane], "a key goes back in time"

    def check_status(self):
        status = self.app.status()["work"]
        assert min(status.waiting, status.running, status.retrying) >= 0
        assert status.pending == len(self.pending)

    def check_start(self, call):
        ours = [self.messages[int(row.id)] for row in call.lease.rows]
        # One with a slot starts at once, unless its worker has frozen. One that was leased ahead
        # does not ask the store for the time again.
        waited = self.clock.monotonic() - self.leased_at[call] if call.lease.start_by else 0
        if call.lease.kind is not Kind.RECOVER:
            at = call.lease.began_at + waited - ROUNDING
            assert all(self.expires_at[m.n] > at for m in ours), "it has expired"

    def end(self, numbers, fate):
        assert self.pending.issuperset(numbers), "settled twice"
        self.pending.difference_update(numbers)
        self.fates |= dict.fromkeys(numbers, fate)
        if fate == "dead":
            self.dead.update(numbers)

    def displace(self, numbers):
        """These take their place when they are due, by a clock that has been set back."""
        self.position |= dict.fromkeys(numbers)
        self.flow.displaced.update(numbers)

    def note_fates(self, report, at):
        verdict, by_seq = report.settlement.verdict, self._by_seq(report.lease)
        self.end([by_seq[seq].n for seq in verdict.handled], "handled")
        self.end([by_seq[seq].n for seq in verdict.dead], "dead")
        for item in report.lease.items:
            if item[-1] in verdict.handled:
                self.flow.note_handled([by_seq[seq] for seq in item], at)

    def check_settlement(self, report):
        """Of a `Report`, or of a `Call` that has committed."""
        verdict, by_seq = report.settlement.verdict, self._by_seq(report.lease)
        newest = {}
        for message in map(by_seq.get, verdict.handled):
            if message.key is not None and (place := self.position[message.n]):
                newest[message.lane] = max(place, newest.get(message.lane, place))
        for lane, place in newest.items():
            self.newest_handled[lane] = max(place, self.newest_handled[lane])
        for n in self.pending if newest else ():
            if (place := newest.get(self.messages[n].lane)) and self.position[n]:
                assert self.position[n] > place, "a message overtook an older one of its key"
        if verdict.handled:
            given = set(self.given[report.lease.id, report.lease.batch.root])
            stood_for = (
                {m.lane for m in map(self.messages.get, given)}
                if self.keying == "coalesce_by"
                else ()
            )
            for message in map(by_seq.get, verdict.handled):
                unseen = message.key is None or message.lane not in stood_for
                assert message.n in given or not unseen, "handled, but never seen"
        for item in report.lease.items:
            seen = [by_seq[seq] for seq in self._seen(item)]  # members share their item's fate
            if any(message.fault or self.flow.is_too_heavy(message) for message in seen):
                self.excused.update(by_seq[seq].n for seq in item)

    def check_the_dead(self):
        """Only poison, unless several troubles may have added up to `give_up_after`."""
        dead = self.dead
        if self.max_attempts:
            for letter in self.app.dead_letters.find():
                if "max_attempts" in letter.reason:  # an item's members share its last one's fate
                    is_member = self.keying == "coalesce_by" or self.has_had_batcher
                    assert letter.attempts >= self.max_attempts or is_member
                    self.excused.add(letter.message.n)
        if self.outages <= 1 and not (self.has_other_trouble and self.outage_until > START + DAY):
            assert dead <= self.excused, f"healthy messages died: {sorted(dead - self.excused)}"
        if self.keying != "coalesce_by":
            poison = (n for n, message in self.messages.items() if message.fault)
            assert all(self.fates[n] != "handled" for n in poison)

    # The machinery

    def _numbers(self, column, table):
        [(listed,)] = self.connection.execute(f"SELECT group_concat({column}) FROM {table}")
        return _decode(f"[{listed or ''}]")

    def _forget_tries(self):
        """The store no longer knows for how long a message has been failing."""
        self.tries._failing.clear()
        self.tries.ended_at.clear()

    def _forget_waiters(self):
        """The store no longer knows until when a limit has turned workers away, until they ask."""
        if self.flow.limit:
            self.accounted_at = self.clock.monotonic()

    def _note_step_back(self):
        now = self.clock.now()
        self.displace(self.delayed & self.pending)
        self.held_back |= (self.delayed | self.put_off) & self.pending
        self.flow.displaced.update(n for n in self.pending if self.messages[n].sent_at > now)

    def _by_seq(self, lease):
        return {row.seq: self.messages[int(row.id)] for row in lease.rows}

    def _seen(self, item):
        """The members of an item that its handler sees."""
        return item[-1:] if self.keying == "coalesce_by" else item

    def _make_handler(self):
        random = self.random
        options = {self.keying: lambda message: message.key} if self.keying else {}
        if self.keying != "coalesce_by" and random.random() < 0.3 and not self.flow.counts_weight:
            options |= {"batcher": _merge, "message_type": Message}
            self.has_had_batcher = True
        if random.random() < 0.3:
            options |= {"weigh": _weigh, "max_weight": random.choice([5, 20])}
        if self.flow.counts_weight:
            options["weigh"] = _weigh
        options = {"max_wait": random.choice([0, 0.25]), **options, **self.flow.options()}

        batch = thresher.batch(
            name="work",
            size=random.choice([1, 2, 5, 16, 100]),
            concurrency=random.choice([1, 1, 3, 20]),
            group_by=lambda message: message.group,
            probe=thresher.Probe.bisect(random.choice([1, 3]), random.choice([3600, 7200])),
            timeout=30 * DAY,
            max_attempts=self.max_attempts,
            **options,
        )

        def work(items: list[Message], outcome: thresher.Outcome):
            now, messages = self.clock.monotonic(), [m for item in items for m in _parts(item)]
            if now < self.outage_until or random.random() < self.flake_rate:
                raise ConnectionError("down")
            if self.trouble(now - START, messages):
                raise self.error("trouble")
            if self.detours and random.random() < 0.1:
                self.excused.update(self.messages if self.outages else ())  # its days may run out
                raise thresher.RetryLater(random.choice([0.1, 5]))
            for item in items:
                if any(message.fault == "named" for message in _parts(item)):
                    self.excused.update(message.n for message in _parts(item))
                    raise thresher.Poison(item)
            bad = [item for item in items if any(message.fault for message in _parts(item))]
            if bad and not self.reports:
                raise self.error("poison")
            if self.defers and not bad and random.random() < 0.2:
                self.excused.update(self.messages if self.outages else ())
                self.put_off.update(_given(items))
                self.tries.options_changed = True  # a deferral is no failure, and has its own delay
                outcome.defer(random.choice([0, 20]), "job")
            elif self.detours and random.random() < 0.3:
                self.excused.update(self.messages if self.outages else ())
                for item in random.choices(items, k=3):
                    outcome.retry(item, delay := random.choice([None, 0, 20]))
                    self.put_off.update(() if delay is None else _given([item]))
            for item in bad:
                self.excused.update(message.n for message in _parts(item))
                outcome.fail(item, self.error("poison"))

        def write(items: list[Message], outcome: thresher.Outcome, connection: sqlite3.Connection):
            connection.executemany("INSERT INTO written VALUES (?)", [[n] for n in _given(items)])
            work(items, outcome)

        return batch(write if self.takes_connection else work)

    def _new_worker(self, role):
        worker = Stepper(self.app, self.random.random(), self.random.random() < 0.7, role)
        worker.context.observers.remove(worker.log)  # nothing here reads the log
        self._beat(worker)
        return worker

    def _beat(self, worker):
        signs = worker.heartbeat._from_the_future
        worker.heartbeat.beat()
        if worker.heartbeat._from_the_future != signs:
            self.tries.hurried_at = self.clock.now()
        self.woken.add(worker)

    def _is_due(self, worker):
        return worker in self.woken or worker.dispatcher.next_at <= self.clock.monotonic()

    def _await_work(self):
        """Let time pass until a worker expects a call, or a lease may have run out."""
        wait = min(worker.dispatcher.next_at for worker in self.workers) - self.clock.monotonic()
        [(leased, timed, scheduled, suspects, crashed)] = self.connection.execute(_WHAT_WAITS)
        is_hurrying = any(worker.heartbeat._from_the_future for worker in self.workers)
        if leased or is_hurrying or wait == math.inf:
            return self._pass_time(LEASE + 1)
        # No wait is longer than the trouble has lasted, but for the last try of what crashes.
        # A delay that a publisher or a handler has asked for goes by the store's clock.
        if self.jumps and not (crashed or (timed and self.held_back & self.pending)):
            aged = max(0, -min(self.jumps))  # what failed while the clock was behind looks older
            longest = self.clock.monotonic() - START + aged / 2 + 3 * 3600
            assert wait < longest, f"it waits for {wait:g} s after a jump: {self.app.status()}"
        wait = max(wait, LEASE + 1)
        # While only suspects wait, the workers may at any time be gone for a day.
        are_gone = suspects and not scheduled and self.random.random() > 0.7 ** (wait / LEASE)
        return self._pass_time(max(wait, DAY) if are_gone else wait)

    def _step(self, worker, only_if_due=False):
        calls, running = worker.dispatcher.queues["work"], self.running[worker]
        choices = (
            [self._start] * 2 * bool(calls.waiting and len(running) < calls.handler.concurrency)
        )
        choices += [self._end] * 2 * bool(running)
        choices += [self._exchange] * (not (only_if_due and choices) or self._is_due(worker))
        self.random.choice(choices)(worker)

    def _exchange(self, worker):
        before, changes = set(worker.dispatcher.calls()), self.connection.total_changes
        stored = {id for (id,) in self.connection.execute("SELECT id FROM thresher_leases")}
        self.woken.discard(worker)
        self.clock.cost = self.store_seconds
        reports = worker.dispatcher.step()
        self.clock.cost = 0
        if not self.straddling.isdisjoint(before.difference(worker.dispatcher.calls())):
            self._forget_tries()
            self.held_back |= self.put_off
        self.settled_at = self.clock.monotonic() if reports else self.settled_at
        reports = [report for report in reports if not report.settlement.committed]
        for report in reports:
            assert report.lease.id in stored, "a call was not fenced"
            assert not (self.takes_connection and report.settlement.verdict.handled)
            self.note_fates(report, report.change.at)
        if reports or self.connection.total_changes > changes:
            self.dropped = self.check_ledger()
        for report in reports:
            self.check_settlement(report)
        if leased := [call for call in worker.dispatcher.calls() if call not in before]:
            self.check_status()
        is_idle = worker.context.mode.role is not Role.APART and not self._is_due(worker)
        # The store cannot know of a slot that is taken by a call whose lease was lost.
        is_idle &= all(call.lease.id in stored for call in worker.dispatcher.calls())
        if is_idle and not leased and self.clock.monotonic() > self.accounted_at + 60:
            self.accounted_at = self.clock.monotonic()
            check_account(self, worker)
        for call in leased:
            self.leased_at[call] = call.lease.began_at - self.clock.ahead
            self.called.update(int(row.id) for row in call.lease.rows)
            if any(its.since <= self.aged_before for its in call.lease.batch.suspicions.values()):
                # A coalesced key's newer values take over its record, which the jump has aged.
                self.excused.update(int(row.id) for row in call.lease.rows)
            self.check_lease(call)

    def _start(self, worker):
        if call := worker.take():
            self.check_start(call)
            self.running[worker].append(call)
        else:  # it has given some back
            self.woken.add(worker)

    def _end(self, worker):
        call = self.running[worker].pop(self.random.randrange(len(self.running[worker])))
        by_seq = self._by_seq(call.lease)
        seen = (by_seq[seq] for item in call.lease.items for seq in self._seen(item))
        if call.lease.kind is not Kind.RECOVER and any(m.fault == "kills" for m in seen):
            return self.crash(worker)
        items = worker.end(call)
        self.woken.add(worker)
        self.tries.ended_at[call.lease.id, call.lease.batch.root] = self.clock.now()
        if items is not None:
            self.given[call.lease.id, call.lease.batch.root] = list(_given(items))
            self.flow.check_call(list(map(_parts, items)), self.leased_at[call])
        if call.settlement.committed:
            self.written += _given(items)
            self.note_fates(call, self.clock.now())
            self.check_ledger()
            self.check_settlement(call)
            if self.random.random() < self.crashes_after_commit:
                self.crash(worker)
        return self.check_writes() if self.takes_connection else None

    def _pass_time(self, seconds):
        """Workers that are awake beat at the end, and then reap the others' leases at once."""
        self.clock.advance(seconds)
        awake = [worker for worker in self.workers if worker not in self.frozen]
        for worker in awake:
            self._beat(worker)
        if awake:
            leases.reap(self.app.runtime.database)


def _holds_calls(worker):
    return bool(worker.dispatcher.queues["work"].leased)


def has_committed(call):
    return hasattr(call, "settlement") and call.settlement.committed


def _given(items):
    return [message.n for item in items for message in _parts(item)]


def _merge(members):
    """A batcher whose items cut across keys."""
    parts = defaultdict(list)
    for member in members:
        parts[member.message.n // 2 % 5].append(member)
    return [thresher.Item([member.message for member in part], part) for part in parts.values()]


def _parts(item):
    return item if isinstance(item, list) else [item]


def _weigh(item):
    return sum(message.weight for message in _parts(item))


def _keys(messages):
    return {message.lane for message in messages if message.key is not None}
