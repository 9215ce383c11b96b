"""The verdict on a call whose `Outcome` has named some of its items.

An item that is failed, or retried with no delay, is judged as if it had been a call by itself.
"""

from collections.abc import Iterable, Mapping
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.diagnosis import leaves
from thresher.core.messages import Members, Row, position
from thresher.core.ordering import followers, without
from thresher.core.policy.retrying import FIRST_BACKOFF
from thresher.core.policy.state import Batch, Lease, Policy, Retrying, Signal, Suspect, Verdict
from thresher.core.policy.verdicts import Judge
from thresher.core.rules import Death, Poison, Said

_WORST_FIRST = (Signal.FAILED, Signal.FAILED_AS_USUAL, Signal.ANSWERED)


def judge_outcome(
    lease: Lease, said: Mapping[int, Said], policy: Policy, now: float, random: Random
) -> Verdict:
    rows = {row.seq: row for row in lease.rows}
    return _Outcome(Judge(lease, policy, now, random), said, rows, random.random()).verdict()


class _Outcome(NamedTuple):
    call: Judge
    said: Mapping[int, Said]
    rows: dict[int, Row]
    seed: float  # all items get the same jitter, so that they come back as one batch

    def verdict(self) -> Verdict:
        lease, said = self.call.lease, self.said
        parts = self._judge_items()
        batches = _together([batch for part in parts for batch in part.batches], lease.batch)
        retry = {seq: at for part in parts for seq, at in part.retry.items()}
        waiting = {*retry, *(seq for batch in batches for item in batch.items for seq in item)}
        requeued = followers(lease.batch.items, waiting, lease.keys) if waiting else []
        staying = waiting.union(requeued)
        handled = [seq for seq in self.rows if seq not in said and seq not in staying]
        dead = {seq: death for seq, death in said.items() if isinstance(death, Death)}
        dead |= {seq: death for part in parts for seq, death in part.dead.items()}
        signals = {part.signal for part in parts} | {Signal.ANSWERED}
        pauses = [part.pause for part in parts if part.pause is not None]
        verdict = Verdict(
            Signal.PASSED if handled else next(filter(signals.__contains__, _WORST_FIRST)),
            counted=len(pauses) < len(lease.items),
            error=next((part.error for part in parts if part.error is not None), None),
            errors={seq: error for part in parts for seq, error in part.errors.items()},
            transient=any(part.transient for part in parts),
            handled=handled,
            discarded=[seq for part in parts for seq in part.discarded],
            dead={seq: death for seq, death in dead.items() if seq not in staying},
            retry=retry,
            requeued=requeued,
            batches=batches,
            pause=max(pauses, default=None),
            pause_all=any(part.pause_all for part in parts),
            retry_after=max((part.retry_after for part in parts), default=0),
            repeats=len(waiting) == len(self.rows),
        )
        return self.call.reported(verdict)

    def _judge_items(self) -> list[Verdict]:
        """In order. An item behind one of its key that must wait is not judged: it runs again."""
        lease, keys, parts = self.call.lease, self.call.lease.keys, []
        named = {seq for seq, its in self.said.items() if not isinstance(its, Death)}
        unnamed = self.rows.keys() - self.said.keys()
        others_passed = bool(unnamed.difference(followers(lease.items, named, keys)))
        held: dict[str, float] = {}  # the delay that each key has been given
        for item in without(lease.items, self.rows.keys() - named):
            its, own = self.said[item[-1]], {keys[seq] for seq in item if seq in keys}
            delay = its if isinstance(its, float | int) else 0
            if any(held[key] >= delay for key in own & held.keys()):
                continue
            if isinstance(its, float | int):
                part = self._delayed(item, its)
            else:
                assert not isinstance(its, Death)
                part = self._alone(item, its, others_passed)
            if part.retry or part.batches:
                held |= dict.fromkeys(own, delay)
            parts.append(part)
        return parts

    def _delayed(self, item: Members, delay: float) -> Verdict:
        newest, handler = self.rows[item[-1]], self.call.policy.handler
        if self.call.now >= (newest.failing_since or self.call.now + 1) + handler.give_up_after:
            death = Death("Outcome.retry", "it was still being retried after give_up_after")
            return Verdict(dead=dict.fromkeys(item, death))
        if newest.attempts >= handler.probe.attempts:
            delay = max(delay, FIRST_BACKOFF)  # retry(item, 0) must not spin for days
        due = dict.fromkeys(item, self.call.now + delay)
        return Verdict(retry=due, errors=dict.fromkeys(item, None))

    def _alone(self, item: Members, error: BaseException | None, others_passed: bool) -> Verdict:
        old = self.call.lease.batch
        known = old.suspicions.get(item[-1])
        stage = Suspect() if known and known.dead_at else Retrying(known.failures if known else 0)
        batch = Batch(
            old.root,
            [item],
            count=1,
            priority=old.priority,
            whole=old.whole and old.items == [item],
            failure_seq=old.failure_seq,
            failing_since=known.since if known else old.failing_since,
            suspicions={item[-1]: known} if known else {},
            stage=stage,
        )
        rows = sorted(map(self.rows.__getitem__, item), key=position)
        lease = replace(self.call.lease, batch=batch, rows=rows)
        judge = Judge(
            lease, self.call.policy, self.call.now, Random(self.seed), True, others_passed
        )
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
