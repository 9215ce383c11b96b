"""Publishers and an operator. Each is a step that a thread repeats, and that the ledger notes."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from random import Random

import psycopg

import thresher
from tests.support.ledger.records import Act, Message
from tests.support.ledger.workload import CLASSES, KEYED, QUEUES, build_app

PUBLISHED = [queue for queue in QUEUES if queue != "receipts"]
_AWAY = (thresher.StoreError, psycopg.OperationalError)


class Traffic:
    def __init__(self, ledger, cluster):
        self._ledger, self._cluster = ledger, cluster
        self._numbers = itertools.count()
        self._stop = threading.Event()

    @contextmanager
    def flowing(self, seed):
        near, far = self._cluster.near.url, self._cluster.far.url
        roles = [(self._publish, near), (self._publish, near), (self._publish_with_id, near)]
        roles += [(self._publish_with_id, far), (self._publish, far), (self._operate, near)]
        roles += [(self._commit_late, near), (self._commit_late, near), (self._pause, near)]

        def repeat(number, step, url):
            chance = Random(f"{seed} {number}")
            with closing(build_app(url)) as app:
                while not self._stop.wait(chance.uniform(0, 0.1)):
                    step(app, chance)

        self._stop.clear()
        with ThreadPoolExecutor(len(roles)) as pool:
            running = [pool.submit(repeat, number, *role) for number, role in enumerate(roles)]
            try:
                yield
            finally:
                self._stop.set()
            for role in running:
                role.result()

    def _publish(self, app, chance):
        messages = self._make(chance, chance.choice([1, 1, 4]), timed=True)
        with self._noted(messages):
            _send(app, messages)

    def _publish_with_id(self, app, chance):
        """Tries until it is sure, as the docs advise, and sometimes once more."""
        messages = self._make(chance, 1, deduplicated=True)
        sure, wanted = 0, chance.choice([1, 1, 2])
        while sure < wanted and not self._stop.is_set():
            with self._noted(messages):
                _send(app, messages, id=messages[0].id)
                sure += 1

    def _commit_late(self, app, chance):
        messages, commits = self._make(chance, chance.choice([1, 3])), chance.random() < 0.8
        with (
            self._noted(messages, "publish" if commits else "rollback"),
            closing(psycopg.connect(self._cluster.near.url)) as connection,
        ):
            _send(app, messages, connection=connection)
            time.sleep(chance.uniform(0.1, 1))
            if commits:
                connection.commit()

    def _pause(self, app, chance):
        queue, eras = chance.choice(PUBLISHED), len(self._ledger.eras)
        with suppress(*_AWAY):
            app.pause(queue)
            began = time.monotonic()
            time.sleep(0.5)
            if len(self._ledger.eras) == eras:  # a step back ends a pause
                self._ledger.acts.append(Act("pause", queue, began, time.monotonic()))
        with self._cluster.reachable:
            app.resume(queue)
        time.sleep(chance.uniform(0, 1))

    def _operate(self, app, chance):
        kind = chance.choice(["discard", "dead_letter", "dead_letter", "replay", "retry"])
        queue = chance.choice(PUBLISHED)
        with self._cluster.reachable:  # so that it knows what became of each of its calls
            place = app.dead_letters if kind == "replay" else app.messages
            found = place.find() if kind == "replay" else place.find(handler=queue)
            # Removing a message frees its id, so a publisher's repeat would rightly run again.
            free = [m for m in found if not self._ledger.messages[m.message.id].deduplicated]
            if free:
                chosen, began = chance.choice(free), time.monotonic()
                if getattr(place, kind)(ids=[chosen.id]):
                    self._ledger.acts.append(Act(kind, chosen.message.id, began, time.monotonic()))

    def _make(self, chance, count, timed=False, **options):
        """Messages that one publish can take: they differ only in id and key."""
        queue = chance.choice([*PUBLISHED, "ordered"])
        options |= {"tenant": chance.choice([None, "acme"])}
        options |= {"priority": chance.choice([0, 0, 0, 0, 5, -5])}
        if timed and queue == "plain":
            options |= chance.choice([{}, {"delay": 0.5}, {"expires_in": 0.3}])
        messages = []
        for _ in range(count):
            key = chance.choice([*"abcde", None]) if queue in KEYED else None
            messages.append(Message(f"{queue}-{next(self._numbers)}", queue, key, **options))
        self._ledger.messages.update({message.id: message for message in messages})
        return messages

    @contextmanager
    def _noted(self, messages, kind="publish"):
        began, sure = time.monotonic(), False
        with suppress(*_AWAY):
            yield
            sure = True
        ended = time.monotonic()
        self._ledger.acts += [Act(kind, message.id, began, ended, sure) for message in messages]
        if not sure:
            time.sleep(0.1)


def _send(app, messages, **options):
    first, bodies = messages[0], [CLASSES[m.queue](m.id, m.key) for m in messages]
    options |= {
        name: getattr(first, name) for name in ("tenant", "priority", "delay", "expires_in")
    }
    if len(bodies) == 1:
        app.publish(bodies[0], headers={"of": first.id}, **options)
    else:
        app.publish_many(bodies, headers=lambda body: {"of": body.id}, **options)
