"""A worker that a test moves by hand: the real dispatcher and calls, with no threads."""

from random import Random

from thresher.core.policy.state import Mode
from thresher.worker.dispatcher import Dispatcher
from thresher.worker.heartbeat import Heartbeat
from thresher.worker.log import LogObserver


class Stepper:
    """Its calls take no time, so it would lease ahead without bound. It does so only if asked."""

    def __init__(self, app, seed=0, leases_ahead=False):
        self.log = LogObserver(shows_errors=app.runtime.hook is None)
        self.context = app.runtime.worker_context(Mode(), [self.log])
        self.context.random = Random(seed)
        self.clock = app.runtime.clock
        self.dispatcher = Dispatcher(self.context, leases_ahead=leases_ahead)
        self.heartbeat = Heartbeat(self.context, lambda: self.dispatcher.lease_ids(), lambda: None)

    def take(self):
        """A call that has been leased already."""
        return next(filter(None, (calls.take() for calls in self.dispatcher.queues.values())), None)

    def claim(self):
        """The next call, or None if none is due."""
        while not (call := self.take()):
            self.dispatcher.step()
            if self.dispatcher.next_at > self.clock.monotonic():
                return self.take()
        return call

    def end(self, call):
        call.run()
        self.dispatcher.queues[call.handler.name].finish(call)

    def finish(self, call):
        """Run and settle the call. Returns its report, or None if its lease was lost."""
        self.end(call)
        return next(iter(self.dispatcher.step(leasing=False)), None)

    def run(self, seconds, latency=0.001, until=lambda: False):
        """Work for this much virtual time, with as many calls at once as the handlers allow."""
        end = self.clock.now() + seconds
        while self.clock.now() < end and not until():
            calls = list(iter(self.claim, None))
            wait = latency if calls else min(self.dispatcher.next_at, end) - self.clock.now()
            self.clock.advance(wait + 1e-6)
            for call in calls:
                self.end(call)
        self.dispatcher.step(leasing=False)
