"""A world with few messages, far apart, and one trouble. No traffic shows when that has ended."""

import math
from collections import Counter
from random import Random

from tests.simulation import troubles
from tests.simulation.tries import Tries
from tests.support.trouble import Trial, after

DAY = 86_400


class QuietWorld:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.error = random.choice([RuntimeError, ConnectionError])
        self.reports = random.choice([None, None, "fail", "retry"])
        longest = 3599 if self.error is RuntimeError else DAY
        self.seconds = math.exp(random.uniform(math.log(3), math.log(longest)))
        self.count = random.choice([1, 2, 5, 40])
        self.tenants = random.choice([1, self.count])  # with many, each has one message
        self.poison = set(random.sample(range(self.count), random.choice([0, 0, 1])))
        self.max_attempts = random.choice([None, None, None, 3, 10])
        size = random.choice([1, 20])
        fails, self.trouble = troubles.draw(
            random.choice(["outage", "outage", "shard", "early", "brownout", "flapping"]),
            random, self.seconds, size, lambda n: self.trial.sent_at[n],
        )  # fmt: skip
        self.tries = Tries()
        self.trial = Trial(
            after(random.choice([0, self.count // 2]), fails),
            error=self.error,
            reports=self.reports,
            observers=[self.tries],
            seed=seed,
            size=size,
            concurrency=random.choice([1, 10]),
            max_attempts=self.max_attempts,
        )
        self.app = self.trial.app

    def __str__(self):
        return (
            f"{self.count} messages of {self.tenants} tenants, {self.trouble} for "
            f"{self.seconds:.0f} s, {self.error.__name__}, reported by {self.reports}, "
            f"max_attempts {self.max_attempts}, poison {self.poison}"
        )

    def play(self):
        trial, gap = self.trial, self.random.choice([0, self.seconds / self.count])
        for _ in range(self.count):
            trial.publish(1, self.poison, lambda job: str(job.n % self.tenants))
            trial.run(self.random.random() * gap)
        trial.run(3 * DAY + self.seconds + 3600)
        self.tries.check()
        alone = Counter(job.n for call in trial.calls for job in call.failed_alone)
        if self.max_attempts:
            assert all(alone[n] == self.max_attempts for n in trial.dead), "died early or late"
            assert all(alone[n] < self.max_attempts for n in trial.handled_at)
        else:
            assert trial.dead == sorted(self.poison), "healthy messages died, or poison lives on"
        assert len(trial.handled_at) + len(trial.dead) == self.count
        assert max(trial.handled_at.values(), default=0) <= 1.5 * self.seconds + 60, "came late"
