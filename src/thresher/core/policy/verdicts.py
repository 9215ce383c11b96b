"""What follows a call, for each member of its batch."""

import math
from collections.abc import Mapping
from random import Random

from msgspec.structs import replace

from thresher.core import diagnosis
from thresher.core.errors import WorkerCrashed
from thresher.core.messages import Members
from thresher.core.ordering import followers, without
from thresher.core.policy import suspects
from thresher.core.policy.probing import most_calls
from thresher.core.policy.state import (
    RETRIED,
    Batch,
    Fate,
    Kind,
    Lease,
    Policy,
    Signal,
    Suspicion,
    Verdict,
)
from thresher.core.policy.throttling import MAX_WAIT, MEMORY, patience, throttle
from thresher.core.rules import Action, Death, Method, Poison, RetryLater, Rule

FIRST_BACKOFF = 0.1
MAX_RETRY_AFTER = 3600
# The chance that a failed canary is sent again. If the same message then passes, it was not bad.
# With a fixed count, a rate limit could fall in step and let only first tries through.
CANARY_REPEATS = 0.6
# Further attempts behind a rate limit, where a call that follows a pass often fails.
LIMITED_ATTEMPTS = 3


def passed(lease: Lease) -> Verdict | None:
    """A short cut for `Judge.returned`: the verdict on a new batch that was simply handled."""
    if lease.kind is not Kind.FRESH or lease.batch.suspicions:
        return None
    return Verdict(Signal.PASSED, handled=[row.seq for row in lease.rows])


class Judge:
    """Gives the verdict on one call. Each public method is one way in which a call can end.

    With `reported`, the call is one item that an `Outcome` has named in a larger call.
    """

    def __init__(
        self,
        lease: Lease,
        policy: Policy,
        now: float,
        random: Random,
        reported: bool = False,
        others_passed: bool = False,
    ) -> None:
        self._lease, self._policy, self._now, self._random = lease, policy, now, random
        self._batch, self._count, self._probe = lease.batch, lease.batch.count, policy.handler.probe
        self._members = [row.seq for row in lease.rows]
        self._rest = lease.batch.items[self._count :]
        self._reported, self._others_passed = reported, others_passed

    def returned(self) -> Verdict:
        """The handler returned, and all the members are handled."""
        batch, count = self._batch, self._count
        batch = replace(batch, gap=None if batch.gap is None else batch.gap + count)
        verdict = self._with_recoveries(Verdict(Signal.PASSED, handled=self._members))
        if count < batch.failed:
            batch = replace(batch, failed=batch.failed - count, passed=batch.passed + count)
            return self._go_on(verdict, batch, self._rest)
        if batch.error and batch.failed and batch.passed:
            verdict = replace(verdict, too_large=batch.passed + len(batch.items))
        elif batch.error and batch.failed:
            verdict = replace(verdict, recovered=verdict.recovered | {batch.error})
        stride = batch.stride if self._probe.method is Method.INDIVIDUALLY else 2 * batch.stride
        return self._go_on(verdict, replace(batch, failed=0, stride=stride, crashes=0), self._rest)

    def reported(self, verdict: Verdict) -> Verdict:
        """The handler returned, and its `Outcome` has led to this for the call's own members."""
        batch = self._batch
        batch = replace(batch, failed=0, gap=None if batch.gap is None else batch.gap + self._count)
        return self._go_on(self._with_recoveries(verdict), batch, self._rest)

    def retried(self) -> Verdict:
        """The call's one item was given to `Outcome.retry`, with no delay. That is no error: no
        rule applies, and it says nothing of its scope."""
        item = self._record(RETRIED, transient=True)
        if reason := self._final(item):
            return self._kill(RETRIED, reason.replace("failing", "being retried"))
        wait = suspects.wait(item, self._now)
        if item.failures >= self._probe.attempts or wait > MAX_WAIT:
            aside = suspects.set_aside(
                item, self._lease, self._policy, False, 0, self._now, self._random
            )
            return Verdict(batches=[aside])
        wait = max(self._backoff(item.failures - 1), wait)
        batch = replace(self._batch, due_at=self._now + wait, failures=item.failures)
        return Verdict(batches=[replace(batch, suspicions={self._lease.items[0][-1]: item})])

    def raised(self, error: BaseException, named: Mapping[int, Death] | None = None) -> Verdict:
        """The handler raised. `named` are the members that a `Poison` in the error names.

        A group is judged by its leaves: every `Poison`, then the longest pause, then a rule.
        """
        rule = None if named else self._rule_for(error)
        pauses = [leaf for leaf in diagnosis.leaves(error) if isinstance(leaf, RetryLater)]
        for leaf in diagnosis.leaves(error):
            answers = isinstance(leaf, RetryLater) or (named and isinstance(leaf, Poison))
            rules = [] if answers else [rule] if leaf is error else [rule, self._rule_for(leaf)]
            pauses += [RetryLater(r.delays[0]) for r in rules if r and r.action is Action.PAUSE]
        if named:
            verdict = replace(self.removed(named), signal=Signal.ANSWERED, counted=True)
        elif pauses and self._is_overdue(self._batch.failing_since):
            verdict = self._kill(error, "it was still being paused after give_up_after")
        elif pauses:
            since = self._batch.failing_since or self._now
            verdict = Verdict(batches=[replace(self._batch, failing_since=since)])
        elif rule is None or rule.action is Action.RETRY:
            verdict = self._failed(error, rule, crashed=False)
        else:
            verdict = replace(self._obey(rule, error), signal=Signal.ANSWERED)
        if pauses:
            delay, everywhere = max(p.delay for p in pauses), any(p.all_scopes for p in pauses)
            verdict = replace(verdict, counted=bool(named), pause=delay, pause_all=everywhere)
        return replace(verdict, error=error)

    def lost(self) -> Verdict:
        """The worker is gone. Any call in its process may be the cause, unless there was one."""
        batch, fate = replace(self._batch, due_at=0), self._lease.fate
        if fate is Fate.NEVER_BEGAN:
            return Verdict(counted=False, batches=[batch])
        if fate is Fate.CRASHED and most_calls(batch, self._policy) != 1:
            return Verdict(batches=[replace(batch, crashes=batch.crashes + 1)])
        error: Exception = WorkerCrashed("The worker died or froze with only this call running.")
        rule = None  # a rule on Exception is about the handler's errors, not about a killed call
        if fate is Fate.HUNG:
            rule = self._rule_for(error := self.timeout_error())
        if rule and rule.action is not Action.RETRY:
            return self.raised(error)
        return replace(self._failed(error, rule, crashed=True), error=error)

    def given_back(self) -> Verdict:
        """It was leased, and never started."""
        if self._batch.suspicions or self._lease.kind is not Kind.FRESH:  # its rows lack its past
            return Verdict(counted=False, batches=[self._batch])
        return Verdict(counted=False, requeued=self._members)

    def removed(self, dead: Mapping[int, Death]) -> Verdict:
        """These members are known to be bad, and the others run again at once."""
        error = next((d.error for d in dead.values() if isinstance(d.error, BaseException)), None)
        verdict = Verdict(dead=dict(dead), counted=False, error=error)
        batch = replace(self._batch, failed=0, failures=0)
        return self._go_on(verdict, batch, without(batch.items, dead))

    def trimmed(self, keep: list[Members], due_at: float = 0) -> Verdict:
        """The batch is too large. It starts over with these items, and the rest go back in line."""
        old = self._batch
        batch = Batch(
            self._lease.id,
            keep,
            due_at,
            priority=old.priority,
            crashes=old.crashes,
            suspicions=old.suspicions,
        )
        extra = set().union(*old.items).difference(*keep)
        return Verdict(counted=False, requeued=sorted(extra), batches=[batch])

    def timeout_error(self) -> TimeoutError:
        timeout = self._policy.handler.timeout
        return TimeoutError(f"The call ran longer than its timeout of {timeout:g} s.")

    def _rule_for(self, error: BaseException) -> Rule | None:
        """The first that matches the error, or all the leaves of a group."""
        leaves = diagnosis.leaves(error)
        for rule in self._policy.rules:
            if rule.on.matches(error) or (leaves != [error] and all(map(rule.on.matches, leaves))):
                return rule
        return None

    def _obey(self, rule: Rule, error: BaseException) -> Verdict:
        if rule.action is Action.DISCARD:
            batch = replace(self._batch, failed=0)
            return self._go_on(Verdict(discarded=self._members), batch, self._rest)
        if rule.action is Action.DEAD_LETTER:
            return self._kill(error, "a dead_letter rule matches its error")
        if self._count == 1:
            return self._kill(error, "it failed alone, and an isolate rule matches its error")
        return self._narrow(replace(self._batch, error="", retest=False, due_at=self._now))

    def _failed(self, error: BaseException, rule: Rule | None, crashed: bool) -> Verdict:
        """An error that nothing explains."""
        lease, policy, now, batch = self._lease, self._policy, self._now, self._batch
        asked = diagnosis.retry_after(error, now) if policy.patient and not rule else 0
        due_at = now + min(asked, MAX_RETRY_AFTER) if asked else 0
        batch = replace(batch, error=diagnosis.signature(error), by_rule=False, due_at=due_at)
        item, transient = None, not crashed and diagnosis.looks_transient(error)
        if self._count == 1 or self._probe.method is Method.NONE:
            item = self._record(batch.error, transient and policy.bisects)
            batch = replace(batch, suspicions={**batch.suspicions, lease.items[-1][-1]: item})
        # Under bisect, a batch-mate's failure must not shorten the outage that an item survives.
        if item or not policy.bisects:
            batch = replace(batch, failing_since=item.since if item else batch.failing_since or now)
        usual = policy.patient and suspects.fails_as_usual(batch, lease)
        if (item or not policy.bisects) and (reason := self._final(item, batch.failing_since)):
            verdict, usual = self._kill(error, reason), False
        elif again := self._again(batch, rule, item, excusable=not (crashed or usual)):
            verdict = again
        elif item:
            verdict = self._failed_alone(batch, item, error, crashed)
        else:
            if policy.bisects and not (batch.probing or crashed):
                batch = replace(batch, retest=True, tentative=not (rule or usual))
            # A probe keeps its place, so that one ends before the next begins.
            due_at = due_at or (min(self._batch.due_at, now) if batch.probing else now)
            verdict = self._narrow(replace(batch, due_at=due_at))
        signal = Signal.FAILED_AS_USUAL if usual else Signal.FAILED
        if policy.mode.give_up and verdict.dead:
            signal = Signal.ANSWERED
        return replace(verdict, signal=signal, counted=True, retry_after=asked, transient=transient)

    def _record(self, error: str, transient: bool) -> Suspicion:
        item = suspects.record(self._lease, error, transient, self._others_passed, self._now)
        return replace(item, reported=self._reported)

    def _final(self, item: Suspicion | None, since: float | None = None) -> str | None:
        """Why this failure is the last, whatever its cause, if it is."""
        if item and item.failures >= (self._policy.max_attempts or math.inf):
            return f"it was still failing after max_attempts={self._policy.max_attempts}"
        overdue = self._is_overdue(item.since if item else since)
        return "it was still failing after give_up_after" if overdue else None

    def _with_recoveries(self, verdict: Verdict) -> Verdict:
        """Note the errors of the members that had failed alone, and are handled now."""
        if not (suspicions := self._batch.suspicions):
            return verdict
        errors = frozenset(its.error for its in filter(None, map(suspicions.get, verdict.handled)))
        wakes = errors - {""} if self._lease.kind is Kind.SUSPECT else frozenset()
        return replace(verdict, recovered=errors - {"", RETRIED}, wakes=wakes)

    def _again(
        self, batch: Batch, rule: Rule | None, item: Suspicion | None, excusable: bool
    ) -> Verdict | None:
        """The same items again, or as many as are known to pass, unless they have had enough."""
        lease, now, failures = self._lease, self._now, batch.failures
        if item and not rule:
            wait = suspects.wait(item, now)
            if wait > MAX_WAIT and self._policy.patient and self._policy.retry_for:
                return None  # as a suspect, it is woken when the trouble ends
            batch = replace(batch, due_at=max(batch.due_at, wait and now + wait))
        oversize = self._policy.bisects and self._count > lease.health.size_limit > 0
        excused_for = self._patience(batch)
        if batch.canary and not rule:
            repeats = excusable and not excused_for and self._random.random() < CANARY_REPEATS
            return Verdict(batches=[batch]) if repeats and lease.health.run.tries else None
        if batch.probing or batch.suspect:
            return None
        batch = replace(batch, failures=failures + 1, failed=self._count, by_rule=bool(rule))
        if rule:
            if failures >= len(rule.delays):
                return None
            return Verdict(batches=[replace(batch, due_at=now + rule.delays[failures])])
        if excusable and excused_for and (excused := self._excused(batch, excused_for, oversize)):
            return Verdict(batches=[excused])
        if oversize:
            return self.trimmed(batch.items[: lease.health.size_limit], batch.due_at)
        if failures + 1 >= self._probe.attempts:
            return None
        due_at = max(batch.due_at, now + self._wait_for_attempt(batch))
        return Verdict(batches=[replace(batch, due_at=due_at)])

    def _excused(self, batch: Batch, excused_for: float, oversize: bool) -> Batch | None:
        """Behind a rate limit the batch keeps its place, whole. Only failures that follow another's
        pass count, and one is enough once it has waited out a long run in vain."""
        health, now = self._lease.health, self._now
        most = self._probe.attempts + LIMITED_ATTEMPTS
        counts = self._lease.follows_a_pass and not health.canaries
        outlasted = health.run.since is not None and now > health.run.since + excused_for
        if (counts and batch.failures >= most) or (oversize and outlasted):
            return None
        failures = batch.failures if counts else self._batch.failures
        due_at = batch.due_at or min(self._batch.due_at or now, now)
        return replace(batch, failures=most if outlasted else failures, due_at=due_at)

    def _wait_for_attempt(self, batch: Batch) -> float:
        lease, policy, backoff = self._lease, self._policy, self._backoff(self._batch.failures)
        if not (policy.patient and policy.bisects):
            return backoff
        if (limit := throttle(lease.health, self._now)) and limit.wait:
            return 0  # the throttle's wait is enough
        # The batch holds up its keys, so a known flake waits about as long as its call took.
        flaky = lease.health.recovered.get(batch.error, -MEMORY) > self._now - MEMORY
        if flaky and policy.handler.key_by:
            return min(backoff, (self._now - lease.began_at) * 2**self._batch.failures)
        return backoff

    def _patience(self, batch: Batch) -> float:
        lease, applies = self._lease, self._policy.bisects and self._policy.patient
        return patience(batch.error, self._now, lease.health, lease.queue_health) if applies else 0

    def _failed_alone(
        self, batch: Batch, item: Suspicion, error: BaseException, crashed: bool
    ) -> Verdict:
        lease, policy, now = self._lease, self._policy, self._now
        if policy.patient and now < suspects.dead_at(item, lease, policy, now):
            aside = suspects.set_aside(
                item, lease, policy, crashed, batch.due_at, now, self._random
            )
            requeued = followers(self._rest, self._members, lease.keys)
            verdict = Verdict(requeued=requeued, batches=[aside])
            return self._go_on(verdict, self._past_culprit(), self._rest)
        lasting = f" for {policy.retry_for:g} s" if policy.retry_for and policy.patient else ""
        reason = f"it failed alone{lasting}"
        if self._probe.method is Method.NONE:
            reason = f"its batch used all its attempts{lasting}, and the probe is none"
        elif policy.bisects and policy.mode.give_up:
            reason += " in a drain that gives up"
        elif policy.bisects:
            reason += ", while other calls passed"
        return self._kill(error, reason)

    def _narrow(self, batch: Batch) -> Verdict:
        if self._probe.method is Method.INDIVIDUALLY:
            return Verdict(batches=[replace(batch, probing=True, failed=0, stride=1)])
        if batch.probing and self._lease.follows_a_pass:
            batch = replace(batch, retest=False)
        # When a retest of all the items fails, the smaller part that failed before still stands.
        if not (batch.probing and 0 < batch.failed < self._count):
            batch = replace(batch, failed=self._count, passed=0)
        return Verdict(batches=[replace(batch, probing=True)])

    def _kill(self, error: BaseException | str, reason: str) -> Verdict:
        verdict = Verdict(dead=dict.fromkeys(self._members, Death(error, reason)))
        return self._go_on(verdict, self._past_culprit(), self._rest)

    def _past_culprit(self) -> Batch:
        """One bad item is the usual case, so all the rest run next. After a second, bad items
        are common here, and the next call takes about as many as lay between those two."""
        batch = self._batch
        stride = batch.stride if batch.gap is None else max(1, batch.gap)
        return replace(batch, failed=0, stride=stride, gap=0)

    def _go_on(self, verdict: Verdict, batch: Batch, items: list[Members]) -> Verdict:
        """Keep what is left of the batch, to run at once."""
        if not (items := without(items, verdict.requeued)):
            return verdict
        known = {i[-1]: batch.suspicions[i[-1]] for i in items if i[-1] in batch.suspicions}
        rest = replace(batch, items=items, whole=False, suspect=False, suspicions=known)
        rest = replace(rest, pass_at=None, dead_at=0)
        rest = replace(rest, failing_since=None, passed=batch.passed if batch.failed else 0)
        rest = replace(rest, due_at=min(batch.due_at or self._now, self._now))
        return replace(verdict, batches=[*verdict.batches, rest])

    def _is_overdue(self, since: float | None) -> bool:
        return since is not None and self._now >= since + self._policy.handler.give_up_after

    def _backoff(self, failures: int) -> float:
        wait = FIRST_BACKOFF * 2.0 ** min(failures, 10) * self._random.uniform(1, 1.25)
        return min(wait, MAX_WAIT)
