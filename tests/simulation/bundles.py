"""A world of imports: bundles inside bundles, through crashes, operators, replays and renames.

Each message says in its body which bundles it should be in. Triggers note every row that is stored.
"""

import json
import sqlite3
from base64 import b64decode
from collections import Counter
from dataclasses import dataclass
from random import Random

import thresher
from tests.support.stepper import Stepper
from thresher.clock import VirtualClock
from thresher.stores.admin.move import move
from thresher.stores.queue import leases

_WATCH = """
CREATE TABLE queued (id, kind, body, mates);
CREATE TABLE died (queue, id);
CREATE TRIGGER on_queued AFTER INSERT ON thresher_messages BEGIN
    INSERT INTO queued SELECT new.id, new.kind, CAST(new.body AS TEXT), count(*)
    FROM thresher_messages AS m, json_each(CAST(m.body AS TEXT), '$.within') AS its
    WHERE new.kind LIKE '%Done' AND its.value = CAST(new.body AS TEXT) ->> 'bundle';
END;
CREATE TRIGGER on_died AFTER INSERT ON thresher_dead BEGIN
    INSERT INTO died VALUES (new.queue, new.id);
END;
"""


@dataclass
class Document:
    n: int
    within: list[str]


@dataclass
class Chunk:
    key: int
    version: int
    within: list[str]


@dataclass
class Done:
    bundle: str
    within: list[str]


class BundleWorld:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.clock = VirtualClock(1e9)
        self.takes_connection = random.random() < 0.3
        self.fault_rate = random.choice([0, 0.1, 0.3])
        self.numbers = iter(range(10**9))
        self.names = {"embed": "embed", "done": "done"}
        self.jobs = {}  # by checkpoint, the ids of the messages that were deferred with it
        self.replayed, self.strangers = Counter(), set()
        self.app = None
        self.deploy()
        self.connection = self.app.runtime.database._open_reader()
        self.connection.executescript(_WATCH)

    def __str__(self):
        return f"{self.fault_rate=}, {self.takes_connection=}"

    def play(self, steps=120):
        actions = {
            self.publish: 2, self.work: 30, self.wait: 2, self.crash: 1, self.remove: 1,
            self.replay: 1, self.rename: 0.5,
        }  # fmt: skip
        self.publish()
        for _ in range(steps):
            self.random.choices(list(actions), list(actions.values()))[0]()
            self.check_counts()
        self.fault_rate = 0
        self.deploy()
        for _ in range(100):
            if not self.app.messages.count():
                return self.check_the_end()
            self.clock.advance(3600)
            self.workers[0].run(1)
        raise AssertionError(f"never finished: {self.app.status()}")

    # What can happen

    def publish(self):
        random, name = self.random, f"import-{next(self.numbers)}"
        self.app.publish_many(
            [Document(random.randrange(30), [name]) for _ in range(random.choice([0, 1, 8]))],
            id=lambda document: f"document-{document.n}",  # some are repeats
            tenant=random.choice([None, "a"]),
            expires_in=random.choice([None, None, 5]),
            bundle=thresher.Bundle(name, then=Done(name, [])),
        )

    def work(self):
        worker = self.random.choice(self.workers)
        if self.random.random() < 0.6 and (call := worker.take()):
            worker.end(call)
        else:
            worker.dispatcher.step()
        self.clock.advance(0.05)

    def wait(self):
        self.clock.advance(self.random.choice([1, 10, 25]))
        for worker in self.workers:
            worker.heartbeat.beat()

    def crash(self):
        """Now and then the worker only seems dead, and goes on with calls that it has lost."""
        worker = self.random.choice(self.workers)
        leases.retire(self.app.runtime.database, worker.context.id)
        if self.random.random() < 0.7:
            self.workers[self.workers.index(worker)] = self._new_worker()

    def remove(self):
        ids = [one.id for one in self.app.messages.find() if self.random.random() < 0.2]
        self.random.choice([self.app.messages.discard, self.app.messages.dead_letter])(ids=ids)

    def replay(self):
        before = Counter(letter.id for letter in self.app.dead_letters.find())
        self.app.dead_letters.replay(force=self.random.random() < 0.5)
        self.replayed += before - Counter(letter.id for letter in self.app.dead_letters.find())

    def rename(self):
        handler = self.random.choice(list(self.names))
        old, self.names[handler] = self.names[handler], f"{handler}-{next(self.numbers)}"
        self.deploy()
        move(self.app.runtime.store, old, self.app.handlers[self.names[handler]], force=False)

    def deploy(self):
        old, self.app = self.app, thresher.App(self._handlers(), "memory://", history=1e10)
        self.app.runtime.clock = self.clock
        if old:
            self.app.runtime.opened = old.runtime.opened
            for worker in self.workers:
                leases.retire(self.app.runtime.database, worker.context.id)
        self.workers = [self._new_worker() for _ in range(2)]

    # What must hold

    def check_counts(self):
        """A bundle's `pending` is its stored members, and the `then`s that inner ones still owe."""
        pending = Counter()
        for (body,) in self.connection.execute("SELECT body FROM thresher_messages"):
            pending.update(json.loads(body).get("within", ()))
        for (draft,) in self.connection.execute("SELECT draft FROM thresher_thens"):
            pending.update(json.loads(b64decode(json.loads(draft)["body"]))["within"])
        stored = self.connection.execute("SELECT id, pending FROM thresher_bundles")
        assert +Counter(dict(stored.fetchall())) == pending

    def check_the_end(self):
        assert not self.strangers, "a message has joined a deferred batch"
        queued = self.connection.execute("SELECT * FROM queued").fetchall()
        ended = list(self.app.history.find())
        assert Counter(one.id for one in ended) == Counter(id for id, *_ in queued)
        thens, seen = Counter(), Counter()
        for id, kind, body, mates in queued:
            if kind == "*Done":
                seen[id] += 1
                if seen[id] == 1:
                    assert not mates, "a bundle has ended early"
                    thens[json.loads(body)["bundle"]] += 1
        assert all(count <= 1 + self.replayed[id] for id, count in seen.items())
        bundles = [id for (id,) in self.connection.execute("SELECT id FROM thresher_bundles")]
        assert thens == Counter(bundles), "a bundle has not ended exactly once"
        for id in bundles[:5]:
            progress, fates = self.app.bundles.get(id), self.app.history.find(bundle=id)
            fates = Counter(one.fate for one in fates)
            assert progress.finished_at
            assert progress.handled == fates["handled"] + fates["outdated"]
            assert progress.discarded == fates["discarded"] + fates["expired"]
            assert progress.dead == self.app.dead_letters.count(bundle=id)
        died = self.connection.execute("SELECT id FROM died WHERE queue <> 'alert'")
        copies = Counter(id for id, kind, *_ in queued if kind == "*DeadLetter")
        alerts = self.connection.execute("SELECT id FROM died WHERE queue = 'alert'")
        revived = Counter(id for (id,) in alerts) - Counter(
            letter.id for letter in self.app.dead_letters.find(handler="alert")
        )
        assert copies - revived == Counter(id for (id,) in died)

    # The machinery

    def _new_worker(self):
        worker = Stepper(self.app, self.random.random(), self.random.random() < 0.5)
        worker.heartbeat.beat()
        return worker

    def _handlers(self):
        random = self.random
        options = {"max_wait": 0, "size": random.choice([1, 4, 20]), "timeout": 1e9}

        def trouble(items, outcome):
            if random.random() < self.fault_rate:
                raise ConnectionError
            for item in items:
                if random.random() < self.fault_rate:
                    random.choice([outcome.dead_letter, outcome.fail])(item, ValueError())

        def split(documents: list[Document], outcome: thresher.Outcome):
            for document in documents:
                parent = random.choice([document, document, None])
                outer = sorted({b for d in ([parent] if parent else documents) for b in d.within})
                # An id is sometimes in use, which fails the call.
                is_fresh = random.random() > self.fault_rate / 2
                name = f"document-{next(self.numbers) if is_fresh else 'same'}"
                chunks = [
                    Chunk(random.randrange(6), random.randrange(9), [*outer, name])
                    for _ in range(random.choice([0, 1, 4]))
                ]
                bundle = thresher.Bundle(name, then=Done(name, outer))
                life = random.choice([None, None, 2])
                outcome.publish_many(chunks, parent=parent, bundle=bundle, expires_in=life)
            trouble(documents, outcome)

        def write(items: list[Document], outcome: thresher.Outcome, db: sqlite3.Connection):
            split(items, outcome)

        @thresher.batch(
            name=self.names["embed"],
            coalesce_by=lambda chunk: chunk.key,
            version_by=lambda chunk: chunk.version,
            concurrency=2,
            **options,
        )
        def embed(chunks: list[Chunk], batch: thresher.BatchContext, outcome: thresher.Outcome):
            ids = {member.id for member in batch.members}
            if batch.checkpoint is not None:
                self.strangers |= ids - self.jobs[batch.checkpoint]
            elif random.random() < 0.3:
                self.jobs[job := next(self.numbers)] = ids
                return outcome.defer(random.choice([0, 3]), job)
            within = sorted({b for member in batch.members for b in member.message.within})
            if random.random() < 0.2:
                outcome.publish(Chunk(random.randrange(6), random.randrange(9), within))
            return trouble(chunks, outcome)

        @thresher.batch(name=self.names["done"], **options)
        def done(items: list[Done], outcome: thresher.Outcome):
            trouble(items, outcome)

        @thresher.batch(**options)
        def alert(letters: list[thresher.DeadLetter], outcome: thresher.Outcome):
            trouble(letters, outcome)

        first = write if self.takes_connection else split
        return [thresher.batch(name="split", **options)(first), embed, done, alert]
