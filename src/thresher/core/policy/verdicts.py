"""What follows a call.

A probe works from the left. Every call takes a prefix of the items that remain, so what is known
is one number, `failed`: the length of a prefix that holds a bad item, unless the failure was luck.

Bisect convicts only on evidence. An item is to blame for a failure if it ran alone, or if its
batch-mates have all passed since. Two such failures, with a pass between them, cannot both belong
to one outage. In a flaky scope they can be chance, and it takes more.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from random import Random

from msgspec.structs import replace

from thresher.core.errors import WorkerCrashed
from thresher.core.handlers import AnyHandler
from thresher.core.policy.state import Batch, Death, Kind, Lease, Members, Signal, Verdict
from thresher.core.rules import Action, Method, RetryLater, Rule

FIRST_BACKOFF = 0.1
MAX_BACKOFF = 15.0
# The accepted chance that a healthy item fails as often as a conviction takes.
IMPLAUSIBLE = 1e-6


def call_size(batch: Batch) -> int:
    """How many items, from the left, the batch's next call takes."""
    if not batch.probing:
        return len(batch.items)
    if batch.failed:
        return max(1, batch.failed // 2)
    return min(batch.stride or len(batch.items), len(batch.items))


def failures_to_convict(flakiness: float) -> int:
    if flakiness <= 0:
        return 2
    return max(2, math.ceil(math.log(IMPLAUSIBLE) / math.log(min(flakiness, 0.5))))


def followers(items: list[Members], waiting: Iterable[int], keys: Mapping[int, str]) -> list[int]:
    """Under `order_by`, the members of items that must not run before those `waiting` have."""
    waiting = set(waiting)
    held = {keys[seq] for seq in waiting.difference(*items) if seq in keys}
    behind = []
    for item in items:
        own = {keys[seq] for seq in item if seq in keys}
        if own & held:
            behind += [seq for seq in item if seq not in waiting]
        if own & held or waiting.intersection(item):
            held |= own
    return behind


def without(items: list[Members], gone: Collection[int]) -> list[Members]:
    if not gone:
        return items
    gone = set(gone)
    return [kept for item in items if (kept := [seq for seq in item if seq not in gone])]


class Judge:
    """Gives the verdict on one call. Each public method is one way in which a call can end."""

    def __init__(
        self,
        lease: Lease,
        handler: AnyHandler,
        rules: Sequence[Rule],
        now: float,
        random: Random,
        give_up: bool,
    ) -> None:
        self._lease = lease
        self._batch = lease.batch
        self._handler = handler
        self._method = handler.probe.method
        self._rules = rules
        self._now = now
        self._random = random
        self._give_up = give_up
        self._members = [row.seq for row in lease.rows]
        self._rest = lease.batch.items[lease.count :]

    def returned(self, dead: Mapping[int, Death], retry: Mapping[int, float | None]) -> Verdict:
        """The handler returned, and its `Outcome` named these members."""
        batch, count = self._batch, self._lease.count
        verdict = Verdict(handled=self._members)
        if dead or retry:
            verdict = self._outcome(dead, retry)
            batch = replace(batch, failed=0)
        elif count < batch.failed:
            batch = replace(batch, failed=batch.failed - count)
        else:
            if batch.failed or batch.suspect or (batch.failures and not batch.probing):
                verdict.signal = Signal.RECOVERED
            stride = batch.stride if self._method is Method.INDIVIDUALLY else 2 * batch.stride
            batch = replace(batch, failed=0, stride=stride, solo=False)
        if verdict.handled and verdict.signal is Signal.NOTHING:
            verdict.signal = Signal.PASSED
        gap = None if batch.gap is None else batch.gap + count
        return self._go_on(verdict, replace(batch, gap=gap), self._rest)

    def named(self, dead: dict[int, Death], *, called: bool) -> Verdict:
        """These members are known to be bad: `Poison` named them, or they do not decode."""
        items = without(self._batch.items, dead)
        verdict = Verdict(dead=dead, counted=called, error=_first_error(dead))
        return self._go_on(verdict, replace(self._batch, failed=0, failures=0), items)

    def overweight(self, keep: Iterable[int]) -> Verdict:
        """Before the call: only these members fit `max_weight`."""
        extra = set(self._members).difference(keep)
        items = without(self._batch.items, extra)
        batch = Batch(self._lease.id, items, solo=self._batch.solo)
        return Verdict(counted=False, requeued=sorted(extra), batches=[batch])

    def interrupted(self) -> Verdict:
        """The call did not happen, through no fault of its items."""
        return Verdict(counted=False, batches=[self._batch])

    def lost(self) -> Verdict:
        """The worker is gone. Any call in its process may be the cause, unless there was one."""
        self._batch = replace(self._batch, solo=True)
        if self._lease.hung:
            return self.raised(self.timeout_error())
        if self._lease.batch.solo:
            return self.raised(
                WorkerCrashed("The worker died or froze with only this call running.")
            )
        return Verdict(batches=[self._batch])

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"The call ran longer than its timeout of {self._handler.timeout:g} s.")

    def raised(self, error: BaseException) -> Verdict:
        verdict = self._judge_error(error)
        verdict.error = error
        return verdict

    def _judge_error(self, error: BaseException) -> Verdict:
        if isinstance(error, RetryLater):
            return self._pause(error, error.delay, error.all_scopes)
        # A rule on Exception is about the handler's errors. It must not drop a killed call.
        rules = () if isinstance(error, WorkerCrashed) else self._rules
        rule = next((rule for rule in rules if rule.on.matches(error)), None)
        if rule is None or rule.action is Action.RETRY:
            return self._failed(error, rule.delays if rule else None)
        if rule.action is Action.PAUSE:
            return self._pause(error, rule.delays[0], all_scopes=False)
        if rule.action is Action.DISCARD:
            verdict = Verdict(discarded=self._members)
            return self._go_on(verdict, replace(self._batch, failed=0), self._rest)
        if rule.action is Action.DEAD_LETTER:
            return self._kill(error, "a dead_letter rule matches its error")
        if self._lease.count == 1:
            return self._kill(error, "it failed alone, and an isolate rule matches its error")
        return self._narrow()

    def _pause(self, error: BaseException, delay: float, all_scopes: bool) -> Verdict:
        if self._is_overdue(self._lease.batch.failing_since):
            verdict = self._kill(error, "it was still being paused after give_up_after")
        else:
            verdict = Verdict(batches=[self._start_giving_up(self._batch)])
        return replace(verdict, counted=False, pause=delay, pause_all=all_scopes)

    def _failed(self, error: BaseException, delays: Sequence[float] | None) -> Verdict:
        """An error that nothing explains."""
        batch, alone = self._batch, self._lease.count == 1
        bisecting = self._method is Method.BISECT
        if alone:
            blame = batch.blame or int(batch.failed == 1)  # its batch-mates have passed
            batch = replace(batch, blame=blame + 1 if self._lease.proven or not blame else blame)
        # Under bisect, a batch-mate's failure must not shorten the outage that an item survives.
        if alone or not bisecting:
            batch = self._start_giving_up(batch)
        retries = self._handler.probe.attempts - 1 if delays is None else len(delays)
        split_off = batch.probing or batch.suspect or self._lease.kind is Kind.SCOUT
        self._batch = batch
        if self._is_overdue(self._lease.batch.failing_since) and (alone or not bisecting):
            verdict = self._kill(error, "it was still failing after give_up_after")
        elif not split_off and batch.failures < retries:
            wait = self._backoff(batch.failures) if delays is None else delays[batch.failures]
            again = replace(batch, failures=batch.failures + 1, due_at=self._now + wait)
            verdict = Verdict(batches=[again])
        elif self._method is Method.NONE:
            verdict = self._kill(error, "its batch used all its attempts, and the probe is none")
        elif not alone:
            verdict = self._narrow()
        elif not bisecting:
            verdict = self._kill(error, "it failed alone")
        elif self._give_up:
            verdict = self._kill(error, "it failed alone in a drain that gives up")
        elif batch.blame >= failures_to_convict(self._lease.flakiness):
            reason = f"it was to blame for {batch.blame} failures, and other calls passed between"
            verdict = self._kill(error, reason)
        else:
            verdict = self._suspect()
        verdict.signal = Signal.FAILED
        return verdict

    def _narrow(self) -> Verdict:
        if self._method is Method.INDIVIDUALLY:
            batch = replace(self._batch, probing=True, stride=1, due_at=self._now)
        else:
            batch = replace(self._batch, probing=True, failed=self._lease.count, due_at=self._now)
        return Verdict(batches=[batch])

    def _kill(self, error: BaseException, reason: str) -> Verdict:
        verdict = Verdict(dead=dict.fromkeys(self._members, Death(error, reason)))
        return self._go_on(verdict, self._past_culprit(), self._rest)

    def _suspect(self) -> Verdict:
        batch = self._batch
        assert batch.failing_since is not None
        suspect = Batch(
            batch.root,
            self._lease.items,
            whole=batch.whole and not self._rest,
            blame=batch.blame,
            suspect=True,
            failing_since=batch.failing_since,
            solo=batch.solo,
            due_at=batch.failing_since + self._handler.give_up_after,
        )
        behind = followers(self._rest, self._members, self._lease.keys)
        verdict = Verdict(requeued=behind, batches=[suspect])
        return self._go_on(verdict, self._past_culprit(), self._rest)

    def _past_culprit(self) -> Batch:
        """One bad item is the usual case, so all the rest run next. After a second, bad items
        are common here, and the next call takes about as many as lay between those two."""
        batch = self._batch
        stride = batch.stride if batch.gap is None else max(1, batch.gap)
        return replace(batch, failed=0, stride=stride, gap=0)

    def _outcome(self, dead: Mapping[int, Death], retry: Mapping[int, float | None]) -> Verdict:
        verdict = Verdict()
        rows = {row.seq: row for row in self._lease.rows}
        backoffs: dict[int, float] = {}  # shared, so that the items come back as one batch
        for item in without(self._lease.items, rows.keys() - retry):
            newest = rows[item[-1]]
            if self._is_overdue(newest.failing_since):
                death = Death("Outcome.retry", "it was still being retried after give_up_after")
                verdict.dead.update(dict.fromkeys(item, death))
                continue
            wait = retry[newest.seq]
            if wait is None:
                wait = backoffs.setdefault(newest.attempts, self._backoff(newest.attempts))
                if newest.attempts + 1 < self._handler.probe.attempts:
                    verdict.backoff_until = max(verdict.backoff_until or 0, self._now + wait)
            elif newest.attempts >= self._handler.probe.attempts:
                wait = max(wait, FIRST_BACKOFF)  # retry(item, 0) must not spin for days
            verdict.retry.update(dict.fromkeys(item, self._now + wait))
        verdict.requeued = followers(self._batch.items, verdict.retry, self._lease.keys)
        waiting = {*verdict.retry, *verdict.requeued}
        verdict.dead = {s: d for s, d in {**dead, **verdict.dead}.items() if s not in waiting}
        verdict.handled = [s for s in self._members if s not in waiting and s not in verdict.dead]
        return verdict

    def _go_on(self, verdict: Verdict, batch: Batch, items: list[Members]) -> Verdict:
        """Keep what is left of the batch, to run at once."""
        if items := without(items, verdict.requeued):
            rest = replace(batch, items=items, whole=False, blame=0, suspect=False)
            verdict.batches.append(replace(rest, failing_since=None, due_at=self._now))
        return verdict

    def _start_giving_up(self, batch: Batch) -> Batch:
        return replace(batch, failing_since=self._now) if batch.failing_since is None else batch

    def _is_overdue(self, since: float | None) -> bool:
        return since is not None and self._now >= since + self._handler.give_up_after

    def _backoff(self, failures: int) -> float:
        wait = FIRST_BACKOFF * 2.0 ** min(failures, 10) * self._random.uniform(1, 1.25)
        return min(wait, MAX_BACKOFF)


def _first_error(dead: Mapping[int, Death]) -> BaseException | None:
    return next((d.error for d in dead.values() if isinstance(d.error, BaseException)), None)
