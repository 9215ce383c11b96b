"""What follows a call, for each member of its batch."""

import math
from collections.abc import Mapping
from itertools import chain

from msgspec.structs import replace

from thresher.core import diagnosis
from thresher.core.errors import WorkerCrashed
from thresher.core.messages import Members
from thresher.core.ordering import followers, shares_key, without
from thresher.core.policy import probing, retrying, suspects
from thresher.core.policy.state import (
    RETRIED,
    Batch,
    Deferral,
    Judging,
    Kind,
    Lease,
    Loss,
    Probing,
    Retrying,
    Signal,
    Suspicion,
    Verdict,
)
from thresher.core.policy.throttling import MAX_WAIT
from thresher.core.rules import Action, Death, Method, Poison, RetryLater, Rule

MAX_RETRY_AFTER = 3600


def passed(lease: Lease) -> Verdict | None:
    """A short cut for `Judge.returned`: the verdict on a new batch that was simply handled."""
    if lease.kind is not Kind.FRESH or lease.batch.suspicions:
        return None
    return Verdict(Signal.PASSED, handled=[row.seq for row in lease.rows])


class Judge(Judging, frozen=True):
    """Gives the verdict on one call. Each public method is one way in which a call can end."""

    def returned(self) -> Verdict:
        """The handler returned, and all the members are handled."""
        batch = self._batch
        verdict = self._with_recoveries(Verdict(Signal.PASSED, handled=self._members))
        retry, probe = batch.retrying, batch.probing
        # Whether everything that last failed together has now passed.
        cleared = (retry and retry.unchanged) or (probe and 0 < probe.failed <= batch.count)
        if batch.error and cleared and probe and probe.passed:
            verdict = replace(verdict, too_large=probe.passed + len(batch.items))
        elif batch.error and cleared:
            verdict = replace(verdict, recovered=verdict.recovered | {batch.error})
        return self._go_on(verdict, probing.past_pass(batch))

    def reported(self, verdict: Verdict) -> Verdict:
        """The handler returned, and its `Outcome` has led to this for the call's own members."""
        return self._go_on(self._with_recoveries(verdict), probing.past_return(self._batch))

    def deferred(self, delay: float, checkpoint: str) -> Verdict:
        """The handler has put the call aside. Its items keep any record of failures, or one that
        fails at the end of each job would start new jobs for ever."""
        batch, now = self._batch, self.now
        since = min(batch.deferral.since, now) if batch.deferral else now
        if self._is_overdue(since):
            verdict = self._kill("Outcome.defer", "it was still deferred after give_up_after")
            return replace(verdict, signal=Signal.ANSWERED)
        due_at = min(
            now + max(delay, retrying.FIRST_BACKOFF), since + self.policy.handler.give_up_after
        )
        verdict = self._put_aside(batch, Deferral(since, checkpoint), due_at)
        return replace(verdict, signal=Signal.ANSWERED)

    def retried(self) -> Verdict:
        """The call's one item was given to `Outcome.retry`, with no delay. That is no error: no
        rule applies, and it says nothing of its scope."""
        batch, item = self._batch, suspects.record(self, RETRIED, transient=True)
        if reason := self._final(item):
            return self._kill(RETRIED, reason.replace("failing", "being retried"))
        wait = suspects.wait(item, self.now)
        if batch.suspect or item.failures >= self.policy.handler.probe.attempts or wait > MAX_WAIT:
            return Verdict(batches=[suspects.set_aside(self, item)])
        due_at = self.now + max(retrying.backoff(item.failures - 1, self.random), wait)
        batch = replace(batch, due_at=due_at, suspicions={batch.items[0][-1]: item})
        return Verdict(batches=[replace(batch, stage=Retrying())])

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
            since = self._batch.failing_since or self.now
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
        batch, fate = replace(self._batch, due_at=0, deferring=None), self.lease.fate
        if committed := self._batch.deferring:
            return self._put_aside(batch, committed, self.now)
        if fate in (Loss.NEVER_BEGAN, Loss.CUT_OFF):
            return Verdict(counted=fate is Loss.CUT_OFF, batches=[batch])
        if fate is Loss.CRASHED and probing.most_calls(batch, self.policy) != 1:
            return Verdict(batches=[replace(batch, crashes=batch.crashes + 1)])
        error: Exception = WorkerCrashed("The worker died or froze with only this call running.")
        rule = None  # a rule on Exception is about the handler's errors, not about a killed call
        if fate is Loss.HUNG:
            rule = self._rule_for(error := self.timeout_error())
        if rule and rule.action is not Action.RETRY:
            return self.raised(error)
        return replace(self._failed(error, rule, crashed=True), error=error)

    def given_back(self) -> Verdict:
        """It was leased, and never started."""
        if self._batch.suspicions or self.lease.kind is not Kind.FRESH:  # its rows lack its past
            return Verdict(counted=False, batches=[self._batch])
        return Verdict(counted=False, requeued=self._members)

    def removed(self, dead: Mapping[int, Death]) -> Verdict:
        """These members are known to be bad, and the others run again at once."""
        error = next((d.error for d in dead.values() if isinstance(d.error, BaseException)), None)
        verdict = Verdict(dead=dict(dead), counted=False, error=error)
        return self._go_on(verdict, self._batch.only(without(self._batch.items, dead)))

    def trimmed(self, keep: list[Members]) -> Verdict:
        """The batch is too heavy, and only these items stay in it."""
        return retrying.trimmed(self.lease, keep)

    def timeout_error(self) -> TimeoutError:
        timeout = self.policy.handler.timeout
        return TimeoutError(f"The call ran longer than its timeout of {timeout:g} s.")

    @property
    def _batch(self) -> Batch:
        return self.lease.batch

    @property
    def _members(self) -> list[int]:
        return [row.seq for row in self.lease.rows]

    def _put_aside(self, batch: Batch, deferral: Deferral, due_at: float) -> Verdict:
        items, rest = self.lease.items, probing.past_pass(batch)
        requeued = followers(rest.items, self._members, self.lease.keys)
        if requeued and batch.deferral and batch.deferral.checkpoint == deferral.checkpoint:
            # Back in line they would lose the checkpoint. All wait for one job, so they stay one.
            items, rest, requeued = batch.items, batch.only([]), []
        aside = replace(
            batch if items == batch.items else batch.only(items),
            due_at=due_at, canary=False, crashes=0, error="", stage=Retrying(deferred=True),
            deferral=deferral,
        )  # fmt: skip
        verdict = Verdict(counted=False, requeued=requeued, batches=[aside], deferred=aside)
        return self._go_on(verdict, rest)

    def _rule_for(self, error: BaseException) -> Rule | None:
        """The first that matches the error, or all the leaves of a group."""
        leaves = diagnosis.leaves(error)
        for rule in self.policy.rules:
            if rule.on.matches(error) or (leaves != [error] and all(map(rule.on.matches, leaves))):
                return rule
        return None

    def _obey(self, rule: Rule, error: BaseException) -> Verdict:
        batch = self._batch
        if rule.action is Action.DISCARD:
            return self._go_on(Verdict(discarded=self._members), probing.past_call(batch))
        if rule.action is Action.DEAD_LETTER:
            return self._kill(error, "a dead_letter rule matches its error")
        if batch.count == 1:
            return self._kill(error, "it failed alone, and an isolate rule matches its error")
        probe = replace(batch.probing or Probing(), retest=False)
        probe = probing.narrow(probe, self.lease, self.policy)
        return Verdict(batches=[replace(batch, error="", due_at=self.now, stage=probe)])

    def _failed(self, error: BaseException, rule: Rule | None, crashed: bool) -> Verdict:
        """An error that nothing explains: the items die, run again, are set aside or are split."""
        lease, policy, now = self.lease, self.policy, self.now
        asked = diagnosis.retry_after(error, now) if policy.patient and not rule else 0
        due_at = now + min(asked, MAX_RETRY_AFTER) if asked else 0
        batch = replace(lease.batch, error=diagnosis.signature(error), due_at=due_at)
        if lease.batch.error == RETRIED:  # it was set aside with all its attempts still to come
            batch = replace(batch, stage=Retrying())
        item, transient = None, not crashed and diagnosis.looks_transient(error)
        if batch.count == 1 or policy.handler.probe.method is Method.NONE:
            item = suspects.record(self, batch.error, transient and policy.bisects)
            known = {**batch.suspicions, lease.items[-1][-1]: item}
            batch = replace(batch, suspicions=known, failing_since=item.since)
        elif not policy.bisects:
            # Under bisect, a batch-mate's failure must not shorten the outage an item survives.
            batch = replace(batch, failing_since=batch.failing_since or now)
        usual = policy.patient and suspects.fails_as_usual(batch, lease)
        if (item or not policy.bisects) and (reason := self._final(item, batch.failing_since)):
            verdict, usual = self._kill(error, reason), False
        elif again := retrying.again(self, batch, rule, item, excusable=not (crashed or usual)):
            verdict = again
        elif item:
            verdict = self._failed_alone(item, error, crashed, not_before=due_at)
        else:
            may_be_luck = policy.bisects and not crashed
            first = Probing(retest=may_be_luck, tentative=may_be_luck and not (rule or usual))
            probe = probing.narrow(batch.probing or first, lease, policy)
            # A probe keeps its place, so that one ends before the next begins.
            due_at = due_at or (min(lease.batch.due_at, now) if batch.probing else now)
            verdict = Verdict(batches=[replace(batch, due_at=due_at, stage=probe)])
        signal = Signal.FAILED_AS_USUAL if usual else Signal.FAILED
        if policy.mode.give_up and verdict.dead:
            signal = Signal.ANSWERED
        return replace(verdict, signal=signal, counted=True, retry_after=asked, transient=transient)

    def _final(self, item: Suspicion | None, since: float | None = None) -> str | None:
        """Why this failure is the last, whatever its cause, if it is."""
        if item and item.failures >= (self.policy.max_attempts or math.inf):
            return f"it was still failing after max_attempts={self.policy.max_attempts}"
        overdue = self._is_overdue(item.since if item else since)
        return "it was still failing after give_up_after" if overdue else None

    def _with_recoveries(self, verdict: Verdict) -> Verdict:
        """Note the errors of the members that had failed alone, and are handled now."""
        if not (suspicions := self._batch.suspicions):
            return verdict
        errors = frozenset(its.error for its in filter(None, map(suspicions.get, verdict.handled)))
        wakes = errors - {""} if self.lease.kind is Kind.SUSPECT else frozenset()
        return replace(verdict, recovered=errors - {"", RETRIED}, wakes=wakes)

    def _failed_alone(
        self, item: Suspicion, error: BaseException, crashed: bool, not_before: float
    ) -> Verdict:
        policy = self.policy
        if policy.patient and self.now < suspects.dead_at(self, item):
            aside = suspects.set_aside(self, item, crashed, not_before)
            rest, keys = probing.past_culprit(self._batch), self.lease.keys
            requeued = followers(rest.items, self._members, keys)
            others = without(rest.items, requeued)
            if requeued and rest.deferral and not shares_key(requeued, others, keys):
                # Back in line they would lose the checkpoint, so they wait in the suspect's batch.
                behind = rest.only(without(rest.items, list(chain.from_iterable(others))))
                aside, rest, requeued = probing.led_by(aside, behind), rest.only(others), []
            return self._go_on(Verdict(requeued=requeued, batches=[aside]), rest)
        lasting = f" for {policy.retry_for:g} s" if policy.retry_for and policy.patient else ""
        reason = f"it failed alone{lasting}"
        if policy.handler.probe.method is Method.NONE:
            reason = f"its batch used all its attempts{lasting}, and the probe is none"
        elif policy.bisects and policy.mode.give_up:
            reason += " in a drain that gives up"
        elif policy.bisects:
            reason += ", while other calls passed"
        return self._kill(error, reason)

    def _kill(self, error: BaseException | str, reason: str) -> Verdict:
        verdict = Verdict(dead=dict.fromkeys(self._members, Death(error, reason)))
        return self._go_on(verdict, probing.past_culprit(self._batch))

    def _go_on(self, verdict: Verdict, rest: Batch) -> Verdict:
        """Keep what is left of the batch, to run at once. Only a probe goes on where it was."""
        if not (items := without(rest.items, verdict.requeued)):
            return verdict
        due_at, stage = min(rest.due_at or self.now, self.now), rest.probing or Retrying()
        rest = replace(rest.only(items), due_at=due_at, failing_since=None, stage=stage)
        return replace(verdict, batches=[*verdict.batches, rest])

    def _is_overdue(self, since: float | None) -> bool:
        return since is not None and self.now >= since + self.policy.handler.give_up_after
