"""A worker that a test moves by hand: the real scheduler and calls, with no threads."""

from random import Random

from thresher.core.policy.state import Mode
from thresher.worker.heartbeat import Heartbeat
from thresher.worker.scheduler import Scheduler
from thresher.worker.story import Story


class Stepper:
    def __init__(self, app, seed=0):
        self.setup = app._setup(Mode(), [Story()])
        self.setup.random = Random(seed)
        self.clock = app._clock
        self.scheduler = Scheduler(self.setup)
        self.heartbeat = Heartbeat(self.setup, lambda: None)

    def claim(self):
        while not (call := self.scheduler.claim()):
            if self.scheduler.next_at > self.clock.monotonic():
                return None
        return call

    def finish(self, call):
        call.execute()
        return self.commit(call)

    def commit(self, call):
        report = None
        try:
            report = call.commit()
            for observer in self.setup.observers:
                observer.settled(report)
        finally:
            self.scheduler.finish(call, report)
        return report

    def run(self, seconds, latency=0.001, until=lambda: False):
        """Work for this much virtual time, with as many calls at once as the handlers allow."""
        end = self.clock.now() + seconds
        while self.clock.now() < end and not until():
            calls = list(iter(self.claim, None))
            wait = latency if calls else min(self.scheduler.next_at, end) - self.clock.now()
            self.clock.advance(wait + 1e-6)
            for call in calls:
                self.finish(call)
