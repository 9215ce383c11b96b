"""Judges a ledger by the delivery guarantees in docs/guarantees.md.

A restore or a failover ends an era. The store goes back to a moment of that era, and the next one
starts from what it held then. So the step back itself excuses nothing:

- The census of the revived store must be one that the old era could have shown at that moment. It
  lacks only what was published afterwards, and has back only what was settled afterwards.
- Within an era every guarantee holds in full, for what the era inherited and what it was given.

The ledger knows when a call ended, but not when it was settled. A call that passed counts as
settled `SETTLING` seconds later, unless its worker was killed or frozen before then.
"""

import math
from collections import Counter, defaultdict
from itertools import combinations, pairwise

from tests.support.ledger.workload import KEYED, LEASE, QUOTA, SIZE, WITH_RECEIPTS, receipt_id

# From a worker's decision to start a call to the handler's first line, on a busy machine.
START_UP = 0.5
# From a call's end to its commit. With eight workers on two busy cores, that can be seconds.
SETTLING = 2 * LEASE


def audit(ledger):
    """Each breach, as a line that begins with the guarantee's name."""
    breaches = list(_same_message(ledger))
    for number in range(len(ledger.eras)):
        breaches += [f"{breach} (era {number})" for breach in _EraAudit(ledger, number).breaches()]
    for id, state in ledger.eras[-1].last.states.items():
        if state != "dead":
            breaches.append(f"Durable: {id} is still {state} at the end")
    return breaches


def _same_message(ledger):
    envelopes = {}
    for call in ledger.calls:
        for member in call.members:
            message = ledger.messages[_parent(member.id)]
            stored_id, tenant, headers, _ = member.envelope
            same = tenant == call.tenant == message.tenant
            if member.id == message.id:
                same &= (call.queue, member.key) == (message.queue, message.key)
                same &= headers == {"of": message.id}
            if message.deduplicated and member.id == message.id:
                same &= stored_id == message.id  # if it was lost and sent again, its time is new
            elif member.id == message.id:
                same &= envelopes.setdefault(member.id, member.envelope) == member.envelope
            if not same:
                yield f"Same message: call {call.id} got {member} for {message}"


def _parent(id):
    """The message that a follow-up came from. Any other message is its own."""
    return id.partition("/")[0]


def _grouped(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


class _EraAudit:
    def __init__(self, ledger, number):
        self.ledger, self.era = ledger, ledger.eras[number]
        self.earlier, self.later = ledger.eras[:number], ledger.eras[number + 1 :]
        self.inherited = self.era.first.states
        self.all_acts = _grouped(((act.kind, act.target), act) for act in ledger.acts)
        self.freezes = [act for act in ledger.acts if act.kind == "freeze"]
        self.all_calls_of = _grouped((id, call) for call in ledger.calls for id in call.ids)
        self.calls = [c for c in ledger.calls if self.era.began <= c.began < self.era.ended]
        self.calls_of = _grouped((id, call) for call in self.calls for id in call.ids)

    def breaches(self):
        for census in [self.era.last, *(era.first for era in self.later[:1])]:
            yield from self.durable(census)
            yield from self.atomic(census)
        yield from self.each_call()
        yield from self.no_repeats()
        yield from self.never_stale()
        yield from self.within_limits()

    def acts(self, kind, target, before=math.inf):
        """Those that may have taken effect in this era, by that time."""
        before = min(before, self.era.ended)
        found = self.all_acts[kind, target]
        return [act for act in found if act.ended > self.era.began and act.began < before]

    def may_hold(self, id, by):
        """Whether the store may have been given this message, by then."""
        if id in self.inherited or self.acts("publish", id, by):
            return True
        parent = _parent(id)
        return id != parent and any(
            receipt_id(parent, call.id) == id for call in self.settling(parent, by)
        )

    def must_hold(self, id, by):
        """Whether the store has certainly been given this message, by then."""
        if id in self.inherited:
            return True
        acts = self.all_acts["publish", id]
        if any(act.began < self.era.first.ended for act in acts):
            return False  # a repeat, of an id that the revived store may know as handled
        return any(act.sure and self.era.began < act.began and act.ended < by for act in acts)

    def settling(self, id, by):
        """The calls that this era may have settled the message by, up to that time."""
        # A lease that came back with the store is still its worker's.
        calls = self.all_calls_of if self.inherited.get(id) == "running" else self.calls_of
        return [call for call in calls[id] if call.passed and call.ended < by]

    def settled_by(self, call):
        """When its worker must have settled it. A frozen one may hold the lock that this needs."""
        thaws = [act.ended for act in self.freezes if act.began < call.ended + SETTLING]
        return max([call.ended, *thaws]) + SETTLING

    def is_in_doubt(self, call):
        """Whether its worker may have been unable to settle it."""
        strikes = self.all_acts["kill", call.worker] + self.all_acts["freeze", call.worker]
        return self.may_lack_lease(call) or any(
            call.began < strike.ended and strike.began < self.settled_by(call) for strike in strikes
        )

    def may_lack_lease(self, call):
        """Whether its worker was frozen between taking it and ending it."""
        return any(
            call.began < freeze.ended + START_UP and freeze.began < call.ended
            for freeze in self.all_acts["freeze", call.worker]
        )

    def end_of(self, call):
        return min([call.ended, *(kill.began for kill in self.all_acts["kill", call.worker])])

    def durable(self, census):
        for id in self.ledger.messages.keys() | self.inherited.keys():
            if id in census.states or not self.must_hold(id, census.began):
                continue
            expires = id in self.ledger.messages and self.ledger.messages[id].expires_in
            if not (
                self.settling(id, census.ended) or self.acts("discard", id, census.ended) or expires
            ):
                yield f"Durable: {id} is lost"
        for id, state in census.states.items():
            if not self.may_hold(id, census.ended):
                yield f"Durable: {id} is {state}, but was rolled back, lost or not yet published"
            if any(act.ended < census.began for act in self.acts("discard", id)):
                yield f"Durable: {id} is {state}, but was discarded"
            for call in self.calls_of[id]:
                is_due = call.passed and self.settled_by(call) < census.began
                if is_due and not self.is_in_doubt(call):
                    yield f"Durable: {id} is {state}, long after call {call.id} passed"
            was_dead = self.inherited.get(id) == "dead"
            if state == "dead" and not (was_dead or self.acts("dead_letter", id, census.ended)):
                yield f"Durable: {id} is dead, though it is healthy"

    def atomic(self, census):
        """A message is gone just when one call's follow-up, and that call's row, are there."""
        before = self.era.first.booked
        if census.booked[: len(before)] != before:
            yield "Atomic: rows that were committed have changed"
        for id, times in Counter(id for id, _ in census.booked).items():
            if times > 1:
                yield f"Atomic: {id} was booked {times} times"
        rows = _grouped((id, receipt_id(id, call)) for id, call in census.booked[len(before) :])
        first_seen = {id: calls[0].began for id, calls in self.calls_of.items() if calls}
        first_seen |= dict.fromkeys(census.states, -math.inf)
        new = [id for id in first_seen if id != _parent(id) and id not in self.inherited]
        receipts = _grouped((_parent(id), id) for id in new)
        for id, message in self.ledger.messages.items():
            if message.queue not in WITH_RECEIPTS:
                continue
            certain = [r for r in receipts[id] if first_seen[r] < census.began]
            possible = [r for r in receipts[id] if first_seen[r] < census.ended]
            if len(possible) > 1:
                yield f"Fenced: {id} was settled by several calls: {possible}"
            if id in census.states and (certain or rows[id]):
                yield f"Atomic: {id} is still stored, beside {certain} and the rows {rows[id]}"
            is_gone = self.must_hold(id, census.began) and id not in census.states
            is_handled = rows[id] or (is_gone and not self.acts("discard", id, census.ended))
            if is_handled and not possible:
                yield f"Atomic: {id} was handled, but its follow-up is lost"
            if message.queue == "book" and (is_handled or certain) and rows[id] != possible:
                yield f"Atomic: {id} has the rows {rows[id]} and the follow-ups {possible}"
        for id in new:
            is_gone = first_seen[id] < census.began and id not in census.states
            if is_gone and not self.settling(id, census.ended):
                yield f"Durable: {id} is lost"

    def each_call(self):
        crashes = [act for act in self.ledger.acts if act.kind in ("kill", "freeze")]
        for call in self.calls:
            if len(call.items) > SIZE:
                yield f"On time: call {call.id} has {len(call.items)} items"
            if call.ended == math.inf and not self.all_acts["kill", call.worker]:
                yield f"Graceful: call {call.id} did not finish"
            if self.may_lack_lease(call):
                continue
            for pause in self.acts("pause", call.queue):
                if pause.began + START_UP / 2 < call.began < pause.ended:
                    yield f"Paused: call {call.id} began while {call.queue} was paused"
            for member in call.members:
                yield from self.may_be_called(member.id, call)
                # A crash or a step back may cost an attempt to a call that was only leased.
                born = min(
                    act.began for act in self.all_acts["publish", _parent(member.id)] or [call]
                )
                most = sum(other.began <= call.began for other in self.all_calls_of[member.id])
                most += sum(born < act.ended and act.began < call.began for act in crashes)
                most += sum(born < era.ended for era in self.earlier)
                if member.attempts > most:
                    yield f"Graceful: {member.id} is at attempt {member.attempts}, not {most}"

    def may_be_called(self, id, call):
        if not self.may_hold(id, call.began):
            yield f"Durable: call {call.id} got {id}, which the store should not have"
        if any(act.ended < call.began for act in self.acts("discard", id)):
            yield f"Durable: call {call.id} got {id}, which was discarded"
        deaths = sum(act.ended < call.began for act in self.acts("dead_letter", id))
        if deaths + (self.inherited.get(id) == "dead") > len(self.acts("replay", id, call.began)):
            yield f"Durable: call {call.id} got {id}, which is dead"
        message, published = self.ledger.messages.get(id), self.all_acts["publish", id]
        if not published or self.all_acts["replay", id] or self.all_acts["retry", id]:
            return
        if message.delay and call.began < published[0].began + message.delay:
            yield f"On time: call {call.id} got {id} before it was due"
        if message.expires_in and call.began > published[0].ended + message.expires_in + START_UP:
            yield f"On time: call {call.id} got {id} after it had expired"

    def no_repeats(self):
        for id, calls in self.calls_of.items():
            for one, other in pairwise(call for call in calls if not self.may_lack_lease(call)):
                if other.began < self.end_of(one):
                    yield f"Fenced: {id} is in calls {one.id} and {other.id} at once"
                elif one.passed and not self.is_in_doubt(one):
                    yield f"Durable: {id} ran again in call {other.id}, after {one.id} had passed"

    def is_older(self, one, other, at):
        """Whether `one` was committed, or replayed, before the publish of `other` began."""
        replays = [act for act in self.all_acts["replay", one] if act.began < at]
        sure = [act for act in self.all_acts["publish", one] if act.sure]
        committed = max(act.ended for act in sure + replays) if sure else math.inf
        return committed < self.all_acts["publish", other][0].began

    def never_stale(self):
        # What the revived store had handled stays handled.
        handled = _grouped(
            ((call.queue, call.tenant, member.key), (member.id, None))
            for era, following in pairwise([*self.earlier, self.era])
            for call in self.ledger.calls
            if call.passed and era.began <= call.began and call.ended < following.first.began
            for member in call.members
            if member.id not in following.first.states
        )
        running = {}
        for call in self.calls:
            if call.queue not in KEYED or self.may_lack_lease(call):
                continue
            by_key = _grouped(((call.queue, call.tenant, m.key), m.id) for m in call.members)
            by_key.pop((call.queue, call.tenant, None), None)
            for key, ids in by_key.items():
                if (last := running.get(key)) and call.began < self.end_of(last):
                    yield f"Never stale: {key} is in calls {last.id} and {call.id} at once"
                running[key] = call
                yield from self.in_order(call, ids, handled[key])
                if call.passed:
                    handled[key] += [(id, call) for id in ids]

    def in_order(self, call, ids, handled):
        """`ids` are the call's members of one key, and `handled` is that key's past."""
        items = [id for id in call.items if id in ids]
        pairs = combinations(items, 2)
        if call.queue == "coalesced":
            pairs = [(id, item) for id in ids for item in items]
            if len(items) != 1:
                yield f"Never stale: call {call.id} has the items {items} for one key"
        for first, second in pairs:
            if self.is_older(second, first, call.began):
                yield f"Never stale: call {call.id} has {second} as newer than {first}"
        for id in ids:
            for newer, by in handled:
                # A call that was never settled is made again, with all of its members.
                is_repeat = by and id in by.ids and self.is_in_doubt(by)
                if not is_repeat and self.is_older(id, newer, call.began):
                    yield f"Never stale: call {call.id} got {id} after {newer} was handled"
                    break

    def within_limits(self):
        calls = [c for c in self.calls if c.queue == "limited" and not self.may_lack_lease(c)]
        for first, last in zip(calls, calls[QUOTA.calls :], strict=False):
            if (apart := last.began - first.began) < QUOTA.per:
                yield f"Within limits: {QUOTA.calls + 1} calls in {apart:.3f} s, up to {last.id}"
        for call in calls:
            if sum(c.began <= call.began < self.end_of(c) for c in calls) > QUOTA.concurrency:
                yield f"Within limits: too many calls at once, with {call.id}"
