"""The verdict on a call whose `Outcome` has named some of its items.

An item that is failed, or retried with no delay, is judged as if it had been a call by itself.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.diagnosis import leaves
from thresher.core.messages import Members, Row, position
from thresher.core.policy.retrying import FIRST_BACKOFF
from thresher.core.policy.state import (
    RETRIED,
    Batch,
    Lease,
    Policy,
    Retrying,
    Signal,
    Suspect,
    Verdict,
    derived_id,
)
from thresher.core.policy.verdicts import Judge
from thresher.core.rules import Death, Poison, Said

_WORST_FIRST = (Signal.FAILED, Signal.FAILED_AS_USUAL, Signal.ANSWERED, Signal.NOTHING)


def judge_outcome(
    lease: Lease, said: Mapping[int, Said], policy: Policy, now: float, random: Random
) -> Verdict:
    rows = {row.seq: row for row in lease.rows}
    outcome = _Outcome(Judge(lease, policy, now, random), said, rows, random.random())
    verdict = outcome.verdict()
    # An item that was done, and must run again for its key, would commit its writes twice.
    if policy.handler.connection and any(map(outcome.is_done, rows.keys() & verdict.requeued)):
        verdict = outcome._replace(undone=True).verdict()
    elif verdict.handled and lease.batch.suspicions:
        verdict = outcome._replace(others_passed=True).verdict()
    return outcome.call.reported(verdict)


class _Outcome(NamedTuple):
    call: Judge
    said: Mapping[int, Said]
    rows: dict[int, Row]
    seed: float  # all items get the same jitter, so that they come back as one batch
    others_passed: bool = False
    undone: bool = False  # the call is rolled back, so the items that were done run again

    def is_done(self, seq: int) -> bool:
        return seq not in self.said or isinstance(self.said[seq], Death)

    def verdict(self) -> Verdict:
        lease = self.call.lease
        parts, done, requeued = self._judge_items()
        batches = _together([batch for part in parts for batch in part.batches], lease.batch)
        retry = {seq: at for part in parts for seq, at in part.retry.items()}
        waiting = len(retry) + sum(len(item) for batch in batches for item in batch.items)
        if self.undone and done:
            again = replace(lease.batch.only(done), due_at=self.call.now, stage=Retrying())
            batches, done = [*batches, replace(again, failing_since=None, canary=False)], []
        ended = {seq: self.said.get(seq) for item in done for seq in item}
        handled = [seq for seq in self.rows if seq in ended and seq not in self.said]
        dead = {seq: death for seq, death in ended.items() if isinstance(death, Death)}
        signals = {part.signal for part in parts} | {Signal.ANSWERED}
        pauses = [part.pause for part in parts if part.pause is not None]
        # The call's error is the one that bears most on its scope.
        parts.sort(key=lambda part: (-(part.pause or 0), _WORST_FIRST.index(part.signal)))
        failed_all = all(isinstance(self.said.get(seq), BaseException) for seq in self.rows)
        return Verdict(
            Signal.PASSED if handled else next(filter(signals.__contains__, _WORST_FIRST)),
            counted=len(pauses) < len(lease.items),
            error=next((part.error for part in parts if part.error is not None), None),
            errors={seq: error for part in parts for seq, error in part.errors.items()},
            transient=any(part.transient for part in parts),
            handled=handled,
            discarded=[seq for part in parts for seq in part.discarded],
            dead=dead | {seq: death for part in parts for seq, death in part.dead.items()},
            retry=retry,
            requeued=requeued,
            batches=batches,
            pause=max(pauses, default=None),
            pause_all=any(part.pause_all for part in parts),
            retry_after=max((part.retry_after for part in parts), default=0),
            repeats=waiting == len(self.rows) and not lease.batch.deferral,
            undone=self.undone or failed_all,
        )

    def _judge_items(self) -> tuple[list[Verdict], list[Members], list[int]]:
        """The verdicts on the items that failed or are retried, the items that are done, and the
        members that go back in line, unjudged, because one of their keys must wait."""
        keys, parts, done, requeued = self.call.lease.keys, [], [], list[int]()
        held: dict[str, float] = {}  # the delay that each key has been given
        redone: set[str] = set()
        for item in self._items():
            its, own = self.said.get(item[-1]), {keys[seq] for seq in item if seq in keys}
            delay = its if isinstance(its, float | int) else 0
            ahead = [held[key] for key in own & held.keys()]
            is_done = item[-1] in self.rows and self.is_done(item[-1])
            if max(ahead, default=-1) >= delay or (own & redone and not is_done):
                requeued += item
            elif is_done:
                done.append(item)
                redone.update(own if self.undone else ())
                continue
            elif item[-1] not in self.rows:  # the rest of a probe
                continue
            else:
                is_error = its is None or isinstance(its, BaseException)
                part = self._alone(item) if is_error else self._delayed(item, delay, bool(ahead))
                parts.append(part)
                if not (part.retry or part.batches):
                    continue
            held |= dict.fromkeys(own, max([delay, *ahead]))
        return parts, done, requeued

    def _items(self) -> Iterable[Members]:
        """The batch's, cut wherever a batcher has regrouped members, and their fates differ."""
        for item in self.call.lease.batch.items:
            for _, members in groupby(item, lambda seq: self.said.get(seq, "handled")):
                yield tuple(members)

    def _delayed(self, item: Members, delay: float, is_behind: bool) -> Verdict:
        newest, handler, now = self.rows[item[-1]], self.call.policy.handler, self.call.now
        batch = self._batch_of(item)
        since = batch.failing_since if batch.suspicions else newest.failing_since
        if since and now >= since + handler.give_up_after:
            death = Death("Outcome.retry", "it was still being retried after give_up_after")
            return Verdict(dead=dict.fromkeys(item, death))
        if newest.attempts >= handler.probe.attempts:
            delay = max(delay, FIRST_BACKOFF)  # retry(item, 0) must not spin for days
        if (
            batch.suspicions and not is_behind
        ):  # only a batch keeps a record, but it waits for no key
            stage = Suspect(soon_at=now + delay) if batch.suspect else batch.stage
            return Verdict(batches=[replace(batch, due_at=now + delay, stage=stage)])
        return Verdict(retry=dict.fromkeys(item, now + delay), errors=dict.fromkeys(item, None))

    def _batch_of(self, item: Members) -> Batch:
        """As it would be if the item had been by itself all along. It leaves any checkpoint
        behind, and the id with it: a provider would answer that id with the job that failed."""
        old = self.call.lease.batch
        known = old.suspicions.get(item[-1])
        batch = Batch(
            derived_id(old.root, old.deferral.since) if old.deferral else old.root,
            [item],
            count=1,
            priority=old.priority,
            whole=old.whole and old.items == [item],
            failure_seq=old.failure_seq,
            failing_since=known.since if known else old.failing_since,
            suspicions={item[-1]: known} if known else {},
        )
        if known and known.dead_at:
            return replace(
                batch, error=RETRIED if known.is_retried else known.error, stage=Suspect()
            )
        return replace(batch, stage=Retrying(known.failures - known.retries if known else 0))

    def _alone(self, item: Members) -> Verdict:
        call, error = self.call, self.said[item[-1]]
        assert error is None or isinstance(error, BaseException)
        rows = sorted(map(self.rows.__getitem__, item), key=position)
        lease = replace(call.lease, batch=self._batch_of(item), rows=rows)
        judge = Judge(lease, call.policy, call.now, Random(self.seed), True, self.others_passed)
        if error is None:
            verdict = judge.retried()
        else:
            poisons = (leaf for leaf in leaves(error) if isinstance(leaf, Poison))
            death = next((Death(leaf, "its handler named it as poison") for leaf in poisons), None)
            verdict = judge.raised(error, dict.fromkeys(item, death) if death else None)
        return replace(verdict, errors=dict.fromkeys(item, error))


def _together(batches: Iterable[Batch], old: Batch) -> list[Batch]:
    """Those that wait for the same attempt become one batch. Each suspect stays by itself, where a
    newer value can replace it, and is joined to others when it is due."""
    merged: list[Batch] = []
    alike: dict[tuple[float, int, bool], list[Batch]] = {}
    for batch in batches:
        if stage := batch.retrying:
            alike.setdefault((batch.due_at, stage.failures, stage.by_rule), []).append(batch)
        else:
            merged.append(batch)
    for group in alike.values():
        items = [item for batch in group for item in batch.items]
        since = max(batch.failing_since or 0 for batch in group) or None
        known = {seq: its for batch in group for seq, its in batch.suspicions.items()}
        batch = replace(group[0], items=items, failing_since=since, suspicions=known)
        merged.append(replace(batch, whole=old.whole and items == old.items))
    return merged
