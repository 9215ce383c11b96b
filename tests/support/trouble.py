"""A handler in front of a service that is in trouble, on a virtual clock.

A trouble is a function of the time and a call's jobs, which says whether the call fails.
"""

import itertools
import math
from collections import deque
from random import Random
from typing import NamedTuple

import thresher
from tests.support.messages import Job, dead
from tests.support.stepper import TimedStepper
from thresher.clock import VirtualClock

START = 1e9


class Made(NamedTuple):
    at: float
    jobs: list[Job]
    passed: bool
    failed_alone: list[Job]


class Trial:
    """One worker and one handler. Times are seconds from the start. A bad job always fails.

    The handler raises, unless it `reports` each job that fails to its `Outcome`, by that method.
    """

    def __init__(
        self,
        *troubles,
        error=RuntimeError,
        reports=None,
        observers=(),
        latency=0.01,
        store="memory://",
        seed=0,
        **options,
    ):
        self.calls, self.sent_at, self.handled_at = [], {}, {}
        self.latency = latency

        def fails(items):
            troubled = any([trouble(self.now, items) for trouble in troubles])  # noqa: C419
            return troubled or any(job.bad for job in items)

        def note_handled(items):
            for job in items:
                assert self.handled_at.setdefault(job.n, self.now) == self.now

        def raising(items: list[Job]):
            failed = items if fails(items) else []
            self.calls.append(Made(self.now, items, not failed, failed * (len(items) == 1)))
            if failed:
                raise error()
            note_handled(items)

        def reporting(items: list[Job], outcome: thresher.Outcome):
            failed = [job for job in items if fails([job])]
            self.calls.append(Made(self.now, items, len(failed) < len(items), failed))
            for job in failed:
                outcome.fail(job, error()) if reports == "fail" else outcome.retry(job)
            note_handled([job for job in items if job not in failed])

        work = thresher.batch(reporting if reports else raising, name="work", **options)
        self.app = thresher.App([work], store=store)
        self.app.runtime.observers += observers
        self.app.runtime.clock = VirtualClock(START)
        self._worker = TimedStepper(self.app, seed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.app.close()

    @property
    def now(self):
        return self.app.runtime.clock.now() - START

    @property
    def status(self):
        return self.app.status()["work"]

    @property
    def dead(self):
        return dead(self.app)

    @property
    def ended_at(self):
        return max(self.handled_at.values())

    def publish(self, count, bad=(), tenant=None):
        """Jobs are numbered from 0, across all publishes."""
        numbers = range(len(self.sent_at), len(self.sent_at) + count)
        self.sent_at.update(dict.fromkeys(numbers, self.now))
        self.app.publish_many([Job(n, bad=n in bad) for n in numbers], tenant=tenant)

    def stream(self, rate, seconds, bad=(), tenant=None):
        start, sent = self.now, 0
        while sent < rate * seconds:
            due = min(math.floor((self.now - start) * rate) + 1, round(rate * seconds)) - sent
            self.publish(due, bad, tenant)
            sent += due
            self.run(max(start + sent / rate - self.now, 0.05))

    def run(self, seconds):
        self._worker.run(seconds, self.latency)

    def finish(self, within=86_400, but=0):
        """Run until all but so many of the jobs have been handled."""
        done = len(self.sent_at) - but
        self._worker.run(within, self.latency, until=lambda: len(self.handled_at) >= done)

    def longest_wait(self, which=lambda n: True):
        sent = self.sent_at.items()
        return max(self.handled_at.get(n, math.inf) - at for n, at in sent if which(n))


def outage(start, end):
    return lambda now, jobs: start <= now < end


def after(passes, trouble):
    """A handler that reports its jobs asks about each, so for it the trouble begins in mid-call."""
    asked = itertools.count()
    return lambda now, jobs: next(asked) >= passes and trouble(now, jobs)


def flapping(down, up, end):
    return lambda now, jobs: now < end and now % (down + up) < down


def brownout(share, end=math.inf, seed=0):
    random = Random(seed)
    return lambda now, jobs: now < end and random.random() < share


def shard_down(one_in, end):
    return lambda now, jobs: now < end and any(job.n % one_in == 0 for job in jobs)


def early(one_in, seconds, sent_at):
    """Some jobs fail until they are this old, as if a row had yet to replicate."""
    return lambda now, jobs: any(
        job.n % one_in == 0 and now < sent_at(job.n) + seconds for job in jobs
    )


def size_limit(most):
    return lambda now, jobs: len(jobs) > most


def _calls(jobs):
    return 1


def fixed_window(most, per, cost=_calls):
    used = {}

    def fails(now, jobs):
        total = used.get(now // per, 0) + cost(jobs)
        if total <= most:
            used[now // per] = total
        return total > most

    return fails


def sliding_window(most, per, cost=_calls):
    taken = deque()

    def fails(now, jobs):
        while taken and taken[0] <= now - per:
            taken.popleft()
        if len(taken) + cost(jobs) > most:
            return True
        taken.extend([now] * cost(jobs))
        return False

    return fails


def token_bucket(most, per, cost=_calls):
    bucket = {"tokens": most, "at": 0}

    def fails(now, jobs):
        tokens = min(most, bucket["tokens"] + (now - bucket["at"]) * most / per)
        refused = tokens < cost(jobs)
        bucket.update(tokens=tokens if refused else tokens - cost(jobs), at=now)
        return refused

    return fails


RATE_LIMITS = [fixed_window, sliding_window, token_bucket]
