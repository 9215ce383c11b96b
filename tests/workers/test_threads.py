"""The threads that a worker's `def` handlers share."""

import threading
from collections import Counter

import pytest

import thresher
from tests.support.messages import Job, Spy, jobs
from tests.support.processes import eventually
from tests.support.stepper import TimedStepper
from tests.support.working import working


class Gate:
    """Handlers whose calls wait until it opens."""

    def __init__(self, *concurrencies):
        self.running, self.threads, self.open = [], set(), threading.Event()
        self.handlers = [self._handler(f"h{n}", most) for n, most in enumerate(concurrencies)]

    def _handler(self, name, concurrency):
        @thresher.handler(name=name, concurrency=concurrency)
        def work(job: Job):
            self.threads.add(threading.current_thread())
            self.running.append(name)
            self.open.wait(60)

        return work


def call_threads():
    return [thread for thread in threading.enumerate() if thread.name == "thresher-calls"]


def test_twelve_handlers_share_the_threads_and_lease_no_more(open_app, url):
    gate = Gate(*[10] * 12)
    app = open_app(url, *gate.handlers)
    app.publish_many(jobs(50))
    with working(app):
        eventually(lambda: len(set(gate.running)) == 12 and len(gate.running) >= 32)
        leased = sum(queue.running for queue in app.status().values())
        gate.open.set()
        eventually(lambda: len(gate.running) == 600)
        eventually(lambda: len(call_threads()) <= 32)
    assert leased <= 32 + 11
    assert not call_threads()


def test_every_handler_can_run_one_call_and_one_can_have_its_concurrency(open_app, url):
    gate = Gate(40, 5, 5)
    app = open_app(url, *gate.handlers, threads=2)
    app.pause("h1")
    app.pause("h2")
    app.publish_many(jobs(50))
    with working(app):
        eventually(lambda: len(gate.running) == 40)
        app.resume("h1")
        app.resume("h2")
        eventually(lambda: len(gate.running) == 42)
        assert Counter(gate.running) == {"h0": 40, "h1": 1, "h2": 1}
        gate.open.set()


def test_handlers_that_take_turns_need_few_threads(open_app):
    gate = Gate(*[10] * 200)
    gate.open.set()
    app = open_app("memory://", *gate.handlers)
    app.publish(Job(0))
    with working(app):
        eventually(lambda: len(gate.running) == 200)
        eventually(lambda: len(call_threads()) <= 32)


def test_a_busy_handler_gives_up_threads_to_one_that_comes_later(make_app):
    first, second = (Spy(name=name, size=1, concurrency=20) for name in "ab")
    app = make_app(first.handler, second.handler, threads=20)
    app.pause("b")
    app.publish_many(jobs(1_000))
    worker = TimedStepper(app)
    worker.run(1, latency=0.2)
    assert len(first.handled) >= 70
    app.resume("b")
    worker.run(1, latency=0.2)
    assert [calls.slots for calls in worker.dispatcher.queues.values()] == [10, 10]


@pytest.mark.parametrize("threads", [0, None, 2.5])
def test_threads_is_a_count(threads):
    with pytest.raises(thresher.ConfigError, match="threads must be a whole number"):
        thresher.App([], threads=threads)
