"""One world: random handlers, messages, workers and misfortunes, checked after every step."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random

import thresher
from tests.simulation import troubles
from tests.simulation.flow import Flow
from tests.simulation.tries import Tries
from tests.support.stepper import Stepper
from thresher.clock import VirtualClock
from thresher.core.policy.state import Kind
from thresher.stores.queue import leases

DAY = 86_400
LEASE = 30
START = 1e9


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

    @property
    def lane(self):
        """What keeps its order."""
        return self.tenant, self.group, self.key


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.clock = VirtualClock(START)
        self.keying = random.choice([None, "coalesce_by", "order_by"])
        self.tenants = random.choice([[None], [None], ["a", "b"], list("abcdef")])
        self.keys = random.choice([1, 3, 20])
        self.poison_rate = random.choice([0, 0.02, 0.1])
        self.flake_rate = random.choice([0, 0, 0, 0.2])
        self.detours = random.random() < 0.3  # the handler uses RetryLater and Outcome.retry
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
            lambda n: self.position[n][0] - START,
        )  # fmt: skip
        self.flow = Flow(random, self.keying)
        self.reports = random.random() < 0.3  # the handler gives poison to Outcome.fail
        self.max_attempts = random.choice([None, None, None, 5])
        self.tries = Tries()
        self.app = None
        self.deploy()
        self.workers = [self._new_worker() for _ in range(random.randint(1, 3))]
        self.frozen = set()
        self.running = defaultdict(list)  # by worker, the calls that it has started
        self.messages = {}
        self.position = {}  # in its key's order
        self.expires_at = {}
        self.fates = {}
        self.dropped = []  # by the latest exchange, with no call
        self.excused = set()  # healthy messages that may die
        self.newest_handled = defaultdict(lambda: (0, 0))

    def __str__(self):
        trouble = f"{self.trouble_text}, {self.error.__name__}, {self.outages} outages"
        return f"{self.keying}, {trouble}, {self.flow}"

    def play(self, steps=150):
        actions = {
            self.publish: 2, self.work: 30, self.wait: 4, self.crash: 0.7, self.freeze: 0.5,
            self.begin_outage: 0.4, self.deploy: 0.4,
        }  # fmt: skip
        self.publish()
        for _ in range(steps):
            self.random.choices(list(actions), list(actions.values()))[0]()
            self.check_ledger()
        self.calm_down()
        self.check_the_dead()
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
            self.position[message.n] = (self.clock.now() + (delay or 0), message.n)
            batch.append(message)
        when = {"delay": delay}
        if delay and random.random() < 0.5:
            when = {"at": datetime.fromtimestamp(self.clock.now() + delay, UTC)}
            self.position |= {message.n: (when["at"].timestamp(), message.n) for message in batch}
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
        if self.clock.now() < self.outage_until:
            seconds = max(seconds, self.random.random() * (self.outage_until - self.clock.now()))
        self._pass_time(seconds)

    def crash(self, worker=None):
        worker = worker or self.random.choice(self.workers)
        self.workers[self.workers.index(worker)] = self._new_worker()
        if self.random.random() < 0.5:  # it had a supervisor
            leases.retire(self.app.runtime.database, worker.context.id)

    def deploy(self):
        """Workers that start from now on have other options. The old ones go on beside them."""
        app = thresher.App([self._make_handler()], store="memory://", lease=LEASE)
        app.runtime.clock = self.clock
        app.runtime.observers.append(self.tries)
        if old := self.app:
            self.tries.options_changed = True
            app.runtime.opened = old.runtime.opened
        self.app = app
        if old:
            self.crash()

    def freeze(self):
        self.frozen ^= {self.random.choice(self.workers)}

    def begin_outage(self):
        if self.outages_left and self.clock.now() >= self.outage_until:
            self.outages_left -= 1
            self.outage_until = self.clock.now() + self.random.choice([1, 90, 3600, 3 * DAY - 1])

    def calm_down(self):
        """With no more misfortunes, every message must reach its end."""
        self.frozen.clear()
        self.flake_rate, self.detours = 0, False
        self._pass_time(max(0, self.outage_until - self.clock.now()))
        for _ in range(30_000):  # a long run of poison in one key dies one by one
            if len(self.fates) == len(self.messages):
                return
            if not any([self._step(worker) for worker in self.workers]):  # noqa: C419
                status = self.app.status()["work"]
                only_suspects = status.suspects and not (status.running or status.scheduled)
                self._pass_time(DAY if only_suspects and self.random.random() < 0.3 else LEASE + 1)
            self.clock.advance(0.001)
            self.check_ledger()
        raise AssertionError(f"never finished: {self.app.status()}")

    # What must hold

    def check_ledger(self):
        connection = self.app.runtime.database._open_reader()
        pending = [int(n) for (n,) in connection.execute("SELECT id FROM thresher_messages")]
        dead = [int(n) for (n,) in connection.execute("SELECT id FROM thresher_dead")]
        for n in self.messages.keys() - self.fates.keys() - set(pending):
            if self.expires_at[n] <= self.clock.now():
                self.fates[n] = "expired"
            elif self.flow.is_outdated(self.messages[n]):
                self.fates[n] = "outdated"
        assert sorted(pending) == sorted(self.messages.keys() - self.fates), "lost or doubled"
        assert sorted(dead) == sorted(n for n, fate in self.fates.items() if fate == "dead")

    def check_lease(self, call):
        ours = [self.messages[int(row.id)] for row in call.lease.rows]
        assert len({message.lane[:2] for message in ours}) == 1, "a call mixes scopes"
        connection = self.app.runtime.database._open_reader()
        valid = {lease for (lease,) in connection.execute("SELECT id FROM thresher_leases")}
        theirs = [
            self.messages[int(row.id)]
            for worker in self.workers
            for other in worker.dispatcher.calls()
            if other is not call and other.lease.id in valid
            for row in other.lease.rows
        ]
        assert not {m.n for m in ours} & {m.n for m in theirs}, "a message is leased twice"
        assert not _keys(ours) & _keys(theirs), "a key is in two calls"
        live = {
            id for (id,) in connection.execute("SELECT id FROM thresher_leases WHERE fate IS NULL")
        }
        running = [
            self.messages[int(other.lease.rows[0].id)]
            for worker in self.workers
            for other in worker.dispatcher.calls()
            if other is not call and other.lease.id in live and other.lease.charge
        ]
        self.flow.check_lease(call.lease, self._by_seq(call.lease), running, self.dropped)
        for message in ours:
            if message.key is not None:
                newest = self.newest_handled[message.lane]
                assert self.position[message.n] > newest, "a key goes back in time"
        status = self.app.status()["work"]
        assert min(status.waiting, status.running, status.retrying) >= 0
        assert status.pending == len(self.messages) - len(self.fates)

    def check_start(self, call):
        ours = [self.messages[int(row.id)] for row in call.lease.rows]
        # One with a slot starts at once, unless its worker has frozen.
        at = self.clock.now() if call.lease.start_by else call.lease.began_at
        if call.lease.kind is not Kind.RECOVER:
            assert all(self.expires_at[m.n] > at for m in ours), "it has expired"

    def note_fates(self, report):
        verdict = report.settlement.verdict
        by_seq = self._by_seq(report.lease)
        for fate, seqs in (("handled", verdict.handled), ("dead", verdict.dead)):
            for seq in seqs:
                assert by_seq[seq].n not in self.fates, "settled twice"
                self.fates[by_seq[seq].n] = fate
        for item in report.lease.items:
            if item[-1] in verdict.handled:
                self.flow.note_handled([by_seq[seq] for seq in item], report.change.at)

    def check_settlement(self, report):
        verdict = report.settlement.verdict
        by_seq = self._by_seq(report.lease)
        for message in (by_seq[seq] for seq in verdict.handled if by_seq[seq].key is not None):
            place, key = self.position[message.n], message.lane
            self.newest_handled[key] = max(place, self.newest_handled[key])
            waiting = (self.messages[n] for n in self.messages.keys() - self.fates)
            older = [m for m in waiting if m.lane == key and self.position[m.n] < place]
            assert not older, "a message overtook an older one of its key"
        if verdict.handled:
            given = {message.n for item in report.items for message in _parts(item)}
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
        dead = {n for n, fate in self.fates.items() if fate == "dead"}
        if self.max_attempts:
            for letter in self.app.dead_letters.find():
                if "max_attempts" in letter.reason:  # a key's older values share the newest's fate
                    assert letter.attempts >= self.max_attempts or self.keying == "coalesce_by"
                    self.excused.add(letter.message.n)
        if self.outages <= 1 and not (self.has_other_trouble and self.outage_until > START + DAY):
            assert dead <= self.excused, f"healthy messages died: {sorted(dead - self.excused)}"
        if self.keying != "coalesce_by":
            poison = (n for n, message in self.messages.items() if message.fault)
            assert all(self.fates[n] != "handled" for n in poison)

    # The machinery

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
        if random.random() < 0.3:
            options |= {"weigh": _weigh, "max_weight": random.choice([5, 20])}
        if self.flow.counts_weight:
            options["weigh"] = _weigh
        options = {"max_wait": random.choice([0, 0.25]), **options, **self.flow.options()}

        @thresher.batch(
            size=random.choice([1, 2, 5, 16, 100]),
            concurrency=random.choice([1, 1, 3, 20]),
            group_by=lambda message: message.group,
            probe=thresher.Probe.bisect(random.choice([1, 3]), random.choice([3600, 7200])),
            timeout=30 * DAY,
            max_attempts=self.max_attempts,
            **options,
        )
        def work(items: list[Message], outcome: thresher.Outcome):
            now, messages = self.clock.now(), [m for item in items for m in _parts(item)]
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
            if self.detours and random.random() < 0.3:
                self.excused.update(self.messages if self.outages else ())
                for item in random.choices(items, k=3):
                    outcome.retry(item, random.choice([None, 0, 20]))
            for item in bad:
                self.excused.update(message.n for message in _parts(item))
                outcome.fail(item, self.error("poison"))

        return work

    def _new_worker(self):
        worker = Stepper(self.app, self.random.random(), leases_ahead=self.random.random() < 0.7)
        worker.heartbeat.beat()
        return worker

    def _step(self, worker):
        """Says whether there was anything to do."""
        calls, running = worker.dispatcher.queues["work"], self.running[worker]
        choices = [self._exchange]
        choices += (
            [self._start] * 2 * bool(calls.waiting and len(running) < calls.handler.concurrency)
        )
        choices += [self._end] * 2 * bool(running)
        self.random.choice(choices)(worker)
        return bool(calls.leased) or worker.dispatcher.next_at <= self.clock.now()

    def _exchange(self, worker):
        before = set(worker.dispatcher.calls())
        reports = worker.dispatcher.step()
        for report in reports:
            self.note_fates(report)
        pending = self.messages.keys() - self.fates
        self.check_ledger()
        self.dropped = [self.messages[n] for n in pending if n in self.fates]
        for report in reports:
            self.check_settlement(report)
        for call in worker.dispatcher.calls():
            if call not in before:
                self.check_lease(call)

    def _start(self, worker):
        if call := worker.take():
            self.check_start(call)
            self.running[worker].append(call)

    def _end(self, worker):
        call = self.running[worker].pop(self.random.randrange(len(self.running[worker])))
        by_seq = self._by_seq(call.lease)
        seen = (by_seq[seq] for item in call.lease.items for seq in self._seen(item))
        if call.lease.kind is not Kind.RECOVER and any(m.fault == "kills" for m in seen):
            self.crash(worker)
        else:
            worker.end(call)
            self.tries.ended_at[call.lease.id, call.lease.batch.root] = self.clock.now()
            if call.items is not None:
                self.flow.check_call(call.lease, list(map(_parts, call.items)))

    def _pass_time(self, seconds):
        """Workers that are awake renew their leases at the end, and then reap the others'."""
        self.clock.advance(seconds)
        awake = [worker for worker in self.workers if worker not in self.frozen]
        for worker in awake:
            leases.renew(self.app.runtime.database, worker.context.id, ["work"], LEASE)
        if awake:
            leases.reap(self.app.runtime.database)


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
