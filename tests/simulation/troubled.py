"""A world in which time counts: one worker, a steady load, one trouble, and poison beside it.

The poison raises the trouble's own error, so nothing but time tells them apart.
"""

import math
from random import Random

from tests.simulation import troubles
from tests.simulation.tries import Tries
from tests.support.trouble import Trial
from thresher import Probe

DAY = 86_400
GIVE_UP_AFTER = DAY


class TroubledWorld:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.kind = [*troubles.KINDS, "scopes"][seed % (len(troubles.KINDS) + 1)]
        self.error = random.choice([RuntimeError, ConnectionError])
        self.retry_for = random.choice([600, 3600])
        longest = self.retry_for - 1 if self.error is RuntimeError else GIVE_UP_AFTER / 4
        self.seconds = math.exp(random.uniform(math.log(3), math.log(longest)))
        self.size = random.choice([1, 8, 50, 200])
        self.tenants = random.choice([1, 1, 3])
        self.poison = set(random.sample(range(100), random.choice([0, 1, 4])))
        self.failing_scopes = 0
        if self.kind == "scopes":  # each holds one message, which fails until the trouble ends
            self.failing_scopes = random.choice([30, 100, 300, 2000])
            self.seconds = min(self.seconds, 40)
            fails, self.trouble = self._scope_fails, f"{self.failing_scopes} failing scopes"
        else:
            fails, self.trouble = troubles.draw(
                self.kind, random, self.seconds, self.size, lambda n: self.trial.sent_at[n]
            )
        self.concurrency = random.choice([1, 1, 4])
        is_by_item = self.kind in ("outage", "shard", "early", "flapping", "scopes")
        self.reports = random.choice([None, None, "fail"]) if is_by_item else None
        self.tries = Tries()
        self.trial = Trial(
            fails,
            reports=self.reports,
            observers=[self.tries],
            error=self.error,
            latency=random.choice([0.002, 0.01, 0.02]),
            seed=seed,
            size=self.size,
            concurrency=self.concurrency,
            probe=Probe.bisect(retry_for=self.retry_for),
            give_up_after=GIVE_UP_AFTER,
        )
        self.app = self.trial.app

    def __str__(self):
        return (
            f"{self.trouble} for {self.seconds:.0f} s, {self.error.__name__}, size {self.size}, "
            f"concurrency {self.concurrency}, {self.tenants} tenants, {len(self.poison)} poison, "
            f"reported by {self.reports}"
        )

    def play(self):
        trial, random = self.trial, self.random
        trial.publish(random.choice([100, 300]), self.poison, self._tenant)
        self.first_failing = len(trial.sent_at)
        trial.publish(self.failing_scopes, tenant=lambda job: f"failing {job.n}")
        trial.stream(random.choice([2, 10]), 20, tenant=self._tenant)
        trial.run(self.seconds - trial.now)
        ended_at = max(trial.now, self.seconds)
        trial.publish(self.tenants, tenant=self._tenant)  # a sign of life in each scope
        trial.finish(but=len(self.poison))
        self.check_the_healthy(ended_at)
        self.check_the_calls()
        self.check_the_poison()
        self.tries.check()

    def check_the_healthy(self, ended_at):
        trial = self.trial
        assert set(trial.dead) <= self.poison, "healthy messages died"
        assert trial.handled_at.keys() == trial.sent_at.keys() - self.poison
        # The handler's own time for what was held back comes on top.
        work = sum(call.at > ended_at for call in trial.calls) * trial.latency
        # Where calls fail and then pass unchanged, poison may pass for a limit for a while.
        if self.kind in ("calls", "items", "flapping", "brownout"):
            work += 60 * len(self.poison)
        assert trial.ended_at <= ended_at + max(30, (ended_at + work) / 2) + work, "they came late"
        if self.kind in ("shard", "early", "scopes"):
            struck = {job.n for call in trial.calls for job in call.failed_alone}
            assert (
                trial.longest_wait(
                    lambda n: n not in struck | self.poison and not self._is_failing(n)
                )
                <= 30
            )

    def check_the_calls(self):
        """A few to isolate each message that is struck, its own tries, and
        a few a minute for each scope."""
        trial = self.trial
        failed = [call for call in trial.calls if not call.passed]
        if self.kind == "outage" and self.seconds > 60:
            assert sum(call.at < failed[0].at + 60 for call in failed) <= 60
        struck = len({job.n for call in failed for job in call.jobs})
        scopes = self.tenants + self.failing_scopes
        # A suspect waits at least two fifths of its age, or an eighth while others recover.
        backoffs = 5 + math.log(max(1, trial.now), 1.125 if self.kind == "early" else 1.4)
        bound = 100 + (6 + backoffs) * struck + scopes * trial.now / 10
        assert len(failed) <= bound, f"{len(failed)} failed calls"

    def check_the_poison(self):
        trial = self.trial
        if self.error is RuntimeError:
            trial.publish(self.tenants, tenant=self._tenant)
            trial.run(1.5 * (trial.now + self.retry_for) + 100 - trial.now)
        else:
            trial.run(600)
            self.app.runtime.clock.advance(GIVE_UP_AFTER)
            trial.run(60)
        assert trial.dead == sorted(self.poison), "poison lives on"

    def _tenant(self, job):
        return str(job.n % self.tenants)

    def _is_failing(self, n):
        return 0 <= n - self.first_failing < self.failing_scopes

    def _scope_fails(self, now, jobs):
        return now < self.seconds and self._is_failing(jobs[0].n)
