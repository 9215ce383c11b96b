"""A batch that is being probed: which items its next call takes, and what each call shows.

A probe works from the left. Every call takes a prefix of the items that remain, so what is known
is one number, `failed`: the length of a prefix that holds a bad item, unless the failure was luck.
"""

from collections.abc import Mapping
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from thresher.core.ordering import first_in_line, followers, without
from thresher.core.policy.health import batch_size
from thresher.core.policy.state import Batch, Health, Lease, Policy, Probing
from thresher.core.policy.throttling import patience
from thresher.core.rules import Method


class Split(NamedTuple):
    canary: Batch
    rest: Batch | None
    requeued: list[int]  # members that wait for the canary's key


def next_call(batch: Batch, health: Health, policy: Policy, now: float) -> Batch:
    """The batch with its `count` set."""
    count, probe = len(batch.items), batch.probing
    if not probe:
        return replace(batch, count=count)
    if probe.tentative and policy.patient and patience(batch.error, now, health):
        anew = Batch(batch.root, batch.items, 0, count, batch.priority, batch.whole)
        return replace(anew, suspicions=batch.suspicions, deferral=batch.deferral)
    if policy.handler.probe.method is Method.INDIVIDUALLY:
        return replace(batch, count=1)
    if not (probe.retest and health.last_pass_seq >= batch.failure_seq):
        # A canary may be all that is left of the part that failed.
        count = min(count, max(1, probe.failed // 2) if probe.failed else probe.stride or count)
    return replace(batch, count=batch_size(health, count) if policy.bisects else count)


def narrow(probe: Probing, lease: Lease, policy: Policy) -> Probing:
    """The probe after a call of several items has failed."""
    if policy.handler.probe.method is Method.INDIVIDUALLY:
        return Probing()
    if lease.batch.probing and lease.follows_a_pass:
        probe = replace(probe, retest=False)
    if 0 < probe.failed < lease.batch.count:
        return probe  # a retest of all the items has failed, and the smaller part still stands
    return replace(probe, failed=lease.batch.count, passed=0)


def past_call(batch: Batch) -> Batch:
    """What is left once the call's items have left."""
    return batch.only(batch.items[batch.count :])


def past_return(batch: Batch) -> Batch:
    """What is left after a call that returned, whatever its `Outcome` said."""
    rest = past_call(batch)
    if (probe := rest.probing) and probe.gap is not None:
        return replace(rest, stage=replace(probe, gap=probe.gap + batch.count))
    return rest


def past_pass(batch: Batch) -> Batch:
    """What is left after a call that passed."""
    rest, count = past_return(batch), batch.count
    if not ((before := batch.probing) and (probe := rest.probing)):
        return rest
    if count < before.failed:
        probe = replace(probe, failed=before.failed - count, passed=before.passed + count)
        return replace(rest, stage=probe)
    return replace(rest, crashes=0, stage=replace(probe, stride=2 * probe.stride))


def past_culprit(batch: Batch) -> Batch:
    """One bad item is the usual case, so all the rest run next. After a second, bad items
    are common here, and the next call takes about as many as lay between those two."""
    rest = past_call(batch)
    if not (probe := rest.probing):
        return rest
    stride = probe.stride if probe.gap is None else max(1, probe.gap)
    return replace(rest, stage=replace(probe, stride=stride, gap=0))


def led_by(suspect: Batch, behind: Batch) -> Batch:
    """A probe whose next call is the suspect's next try, with these items to follow."""
    return replace(
        suspect,
        items=suspect.items + behind.items,
        suspicions={**suspect.suspicions, **behind.suspicions},
        stage=Probing(stride=len(suspect.items)),
    )


def most_calls(batch: Batch, policy: Policy) -> int | None:
    """How many calls its process may run, this one included, to narrow down a crash.

    Each crash after the first leaves an eighth.
    """
    if not batch.runs_apart:
        return None
    return max(1, policy.handler.concurrency >> 3 * (batch.crashes - 1))


def split_canary(batch: Batch, keys: Mapping[int, str], newest: bool, random: Random) -> Split:
    """Take one item out of a batch that has failed, unless a rule or a pause is timing it.

    One with a checkpoint stays whole too, because the canary's followers would lose that.
    """
    items, probe = batch.items, batch.probing
    if not batch.error or batch.deferral or (batch.retrying and batch.retrying.by_rule):
        return Split(batch, None, [])
    pick = first_in_line(items, len(items) - 1 if newest else random.randrange(len(items)), keys)
    behind = followers(items[pick + 1 :], items[pick], keys)
    rest = batch.only(without(items, [*items[pick], *behind]))
    canary = replace(batch.only([items[pick]]) if len(items) > 1 else batch, canary=True)
    if not rest.items:
        return Split(replace(canary, stage=probe or canary.stage), None, behind)
    if probe and pick < probe.failed:  # the bad item may be leaving
        probe = replace(probe, failed=0, passed=0, stride=max(1, probe.failed // 2))
    if probe:
        canary, rest = replace(canary, stage=Probing()), replace(rest, stage=probe)
    return Split(canary, rest, behind)
