"""The rule for waits: a message that has failed alone waits about half as long as it has been
failing. It is checked from the settled calls alone, and not from the policy's own records."""

import math
from collections import defaultdict
from dataclasses import dataclass

from thresher.core.diagnosis import signature
from thresher.worker.observer import Observer

ROUNDING = 0.01


@dataclass
class Failing:
    since: float
    began: float  # earlier, if it is a failing item that a newer value has joined
    last: float = 0
    error: str = ""
    waits: bool = False  # its last call was a failure of its own
    had_a_pass: bool = False
    had_its_last_try: bool = False


class Tries(Observer):
    def __init__(self):
        self.checked = 0
        self.hurried_at = -math.inf  # by an operator
        self.options_changed = False  # a batch that no longer fits is broken up, and starts afresh
        self.ended_at = {}  # by a lease's batch, where a call is not settled as it ends
        self.broken = []  # a worker only logs what its observers raise
        self._failing, self._item_of, self._began = {}, {}, {}
        self._passed_at = defaultdict(lambda: -math.inf)
        self._recovered_at = defaultdict(lambda: -math.inf)

    def check(self):
        assert not self.broken, self.broken[0]

    def settled(self, reports):
        for report in reports:
            lease, verdict = report.lease, report.settlement.verdict
            ids = {row.seq: row.id for row in lease.rows}
            items = {item[-1]: frozenset(map(ids.get, item)) for item in lease.items}
            at = self.ended_at.pop((lease.id, lease.batch.root), report.change.at)
            for seq, item in items.items():
                for member in item:  # an item that a batcher has regrouped is another item
                    before = self._item_of.get(member, item)
                    if before != item and (old := self._failing.pop(before, None)):
                        self._began[item] = old.began
                    self._item_of[member] = item
                if self.options_changed and seq not in lease.batch.suspicions:
                    self._failing.pop(item, None)
                if (known := self._failing.get(item)) and known.waits:
                    self._check_wait(known, report, item)
                self._note(report, seq, item, at)
            if verdict.handled:
                self._passed_at[lease.scope] = report.change.at

    def _note(self, report, seq, item, at):
        verdict, known = report.settlement.verdict, self._failing.get(item)
        if seq in verdict.handled and known:
            self._recovered_at[known.error] = report.change.at
        if seq in verdict.retry or seq in verdict.requeued:  # it has a delay, or waits for its key
            self._failing.pop(item, None)
        elif verdict.pause is None and (seq in verdict.errors or _failed_alone(report)):
            known = self._failing.setdefault(item, Failing(at, self._began.pop(item, at)))
            error = verdict.errors.get(seq, verdict.error)
            known.last, known.waits, known.error = at, True, signature(error) if error else "retry"

    def _check_wait(self, known, report, item):
        at, handler = report.lease.began_at + ROUNDING, report.handler
        age, waited, known.waits = known.last - known.since, at - known.last, False
        self.checked += 1
        recovered = self._recovered_at[known.error] >= known.last or self.options_changed
        if (
            waited >= 0.4 * age
            or self.hurried_at >= known.last
            or (recovered and waited >= age / 8)
        ):
            return
        if at >= known.began + handler.give_up_after:
            return
        if not known.had_a_pass and self._passed_at[report.lease.scope] >= known.since:
            known.had_a_pass = True
        elif not known.had_its_last_try and at >= known.began + handler.probe.retry_for:
            known.had_its_last_try = True
        else:
            self.broken.append(f"{set(item)} had failed for {age:g} s, and waited {waited:g} s")


def _failed_alone(report):
    verdict = report.settlement.verdict
    return verdict.error is not None and not verdict.errors and len(report.lease.items) == 1
