"""The log: a few lines for each batch that had trouble, and none for a call that passed."""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping

from thresher.core.errors import StoreError, printable
from thresher.core.handlers import AnyHandler
from thresher.core.keys import describe_scope
from thresher.core.policy.state import Health, Kind
from thresher.worker.call import Call
from thresher.worker.setup import Observer, Report

log = logging.getLogger("thresher")

DEATHS_TOLD = 3  # for each batch; the rest are in its summary
BATCHES_REMEMBERED = 1_000
REMINDER_INTERVAL = 300  # for a scope that stays down or paused


class Story(Observer):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: OrderedDict[str, Counter[str]] = OrderedDict()
        self._told_at: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._hung: set[str] = set()
        self._store_down = False

    def settled(self, report: Report) -> None:
        lease, verdict = report.lease, report.settlement.verdict
        trouble = report.settlement.error or verdict.dead or lease.kind is Kind.RECOVER
        change = report.change
        if trouble or not lease.batch.whole or lease.batch.failures or change.queue_before.failures:
            with self._lock:
                where = describe_scope(lease.queue, lease.scope)
                self._tell_batch(where, report)
                self._tell_health(where, change.scope_before, change.scope, report)
                self._tell_health(
                    f"{lease.queue} (all scopes)", change.queue_before, change.queue, report
                )
        elif change.scope_before.down:
            log.info("%s: is back.", describe_scope(lease.queue, lease.scope))

    def expired(self, handler: AnyHandler, scope: str, count: int) -> None:
        where = describe_scope(handler.name, scope)
        log.warning("%s: discarded %s that had expired.", where, _count(count, "message"))

    def stranded(self, queues: Mapping[str, int]) -> None:
        for queue, count in queues.items():
            log.warning(
                "%s: %s stranded, because this app has no handler of that name. If it was "
                "renamed, give it name=%r or use `thresher move`.",
                printable(queue), _count(count, "message"), queue,
            )  # fmt: skip

    def hung(self, calls: Iterable[Call]) -> None:
        hung = {call.lease.id: call for call in calls}
        for call in (hung[lease] for lease in hung.keys() - self._hung):
            log.error(
                "%s: a call is still running after its timeout of %g s. It keeps its lease until "
                "it returns or its process ends.",
                describe_scope(call.lease.queue, call.lease.scope), call.handler.timeout,
            )  # fmt: skip
        self._hung = set(hung)

    def store_failed(self, error: StoreError) -> None:
        if not self._store_down:
            self._store_down = True
            log.error("%s The worker keeps trying.", printable(str(error), 1000))

    def store_is_back(self) -> None:
        if self._store_down:
            self._store_down = False
            log.info("The store is back.")

    def _tell_batch(self, where: str, report: Report) -> None:
        lease, verdict, error = report.lease, report.settlement.verdict, report.settlement.error
        batch = f"batch {lease.batch.root[:8]}"
        if lease.kind is Kind.RECOVER and not error:
            log.warning("%s: the worker of %s is gone. It runs again, alone.", where, batch)
        if verdict.discarded:
            count = _count(len(verdict.discarded), "message")
            log.warning("%s: discarded %s by rule: %s", where, count, error)
        if verdict.pause is not None and not verdict.dead:
            if self._is_news(where, "paused", report.change.at):
                log.warning("%s: paused for %g s: %s", where, verdict.pause, error)
            return
        if lease.kind is Kind.SCOUT and not verdict.dead:
            return
        first = lease.batch.whole and not (
            lease.batch.failures or lease.batch.probing or lease.batch.suspect
        )
        if first and error and verdict.batches:
            log.warning("%s: %s of %s failed: %s", where, batch, _count(lease.count, "item"), error)
        if not (verdict.dead or (first and error) or lease.batch.root in self._batches):
            return
        tally = self._batches.setdefault(lease.batch.root, Counter())
        if len(self._batches) > BATCHES_REMEMBERED:
            self._batches.popitem(last=False)
        for letter in report.settlement.letters[: max(0, DEATHS_TOLD - tally["dead"])]:
            log.error(
                "%s: message %s is dead, because %s: %s",
                where, printable(letter.id), letter.reason, error or letter.error_type,
            )  # fmt: skip
        suspects = sum(left.suspect for left in verdict.batches) - lease.batch.suspect
        tally.update(calls=1, handled=len(verdict.handled), dead=len(verdict.dead))
        tally["suspects"] += suspects
        if not all(left.suspect for left in verdict.batches):
            return
        if not lease.batch.suspect or (not tally["suspects"] and tally["dead"] > DEATHS_TOLD):
            self._summarise(where, batch, tally)

    def _summarise(self, where: str, batch: str, tally: Counter[str]) -> None:
        if tally["suspects"] or tally["handled"] or tally["dead"] > DEATHS_TOLD:
            waiting = f", {_count(tally['suspects'], 'suspect')} to retry" * (tally["suspects"] > 0)
            log.info(
                "%s: %s took %s here: %d handled, %d dead%s.",
                where, batch, _count(tally["calls"], "call"), tally["handled"], tally["dead"],
                waiting,
            )  # fmt: skip

    def _tell_health(self, where: str, before: Health, after: Health, report: Report) -> None:
        now = report.change.at
        if before.down and not after.down:
            self._told_at.pop((where, "down"), None)
            log.info("%s: is back.", where)
        elif after.down and self._is_news(where, "down", now):
            log.error(
                "%s: is down after %d failed calls: %s. Messages wait. Next try in %.0f s, and "
                "then at least every 15 s.",
                where, after.failures, after.error, max(0, after.next_try - now),
            )  # fmt: skip

    def _is_news(self, where: str, what: str, now: float) -> bool:
        if now < self._told_at.get((where, what), 0) + REMINDER_INTERVAL:
            return False
        self._told_at[where, what] = now
        if len(self._told_at) > BATCHES_REMEMBERED:
            self._told_at.popitem(last=False)
        return True


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
