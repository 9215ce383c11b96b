"""The log: a few lines for each batch that had trouble, and none for a call that passed."""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence

from thresher.core.display import TO_DECIDE_AT_ONCE, counted, span, stamp
from thresher.core.errors import StoreError, printable
from thresher.core.handlers import AnyHandler
from thresher.core.keys import describe_scope
from thresher.core.policy.health import MANY_SCOPES, is_down
from thresher.core.policy.state import Batch, Fate, Health, Kind
from thresher.core.policy.throttling import MAX_WAIT
from thresher.core.rules import Method
from thresher.core.times import to_datetime
from thresher.worker.call import Call
from thresher.worker.observer import Observer, Report

log = logging.getLogger("thresher")

DEATHS_TOLD = 3  # for each batch; the rest are in its summary
BATCHES_REMEMBERED = 1_000
REMINDER_INTERVAL = 300  # for trouble that lasts
SCOPES_TOLD = 10  # for each handler and kind of trouble, in that time


class LogObserver(Observer):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: OrderedDict[str, Counter[str]] = OrderedDict()
        self._told_at: dict[tuple[str, str], dict[str, float]] = {}
        self._hung: set[str] = set()
        self._lost_lease = ""
        self._store_down = False

    def settled(self, reports: Sequence[Report]) -> None:
        for report in reports:
            lease, settlement, change = report.lease, report.settlement, report.change
            trouble = settlement.error or settlement.letters or lease.kind is Kind.RECOVER
            same = change.scope is change.scope_before and change.queue is change.queue_before
            if trouble or not same or not lease.batch.whole:
                self._tell(report)

    def _tell(self, report: Report) -> None:
        lease, change = report.lease, report.change
        with self._lock:
            where = describe_scope(lease.queue, lease.scope)
            self._tell_batch(where, report)
            self._tell_suspects(where, report)
            self._tell_health(where, change.scope_before, change.scope, report)
            if len(change.queue_before.run.scopes) >= MANY_SCOPES:
                where = f"{lease.queue} (all scopes)"
                self._tell_health(where, change.queue_before, change.queue, report)

    def expired(self, handler: AnyHandler, scope: str, count: int) -> None:
        where = describe_scope(handler.name, scope)
        log.warning("%s: discarded %s that had expired.", where, counted(count, "message"))

    def stranded(self, queues: Mapping[str, int]) -> None:
        for queue, count in queues.items():
            log.warning(
                "%s: %s stranded, because this app has no handler of that name. If it was "
                "renamed, give it name=%r or use `thresher move`.",
                printable(queue), counted(count, "message"), queue,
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
        if lease.kind is Kind.RECOVER and not error and lease.fate is not Fate.NEVER_BEGAN:
            if lease.id != self._lost_lease:  # once for all the calls that were leased together
                log.warning("%s: the worker of %s is gone. It runs again.", where, batch)
            self._lost_lease = lease.id
        if verdict.discarded:
            count = counted(len(verdict.discarded), "message")
            log.warning("%s: discarded %s by rule: %s", where, count, error)
        if verdict.pause is not None and not verdict.dead:
            if self._is_news(where, "paused", report):
                log.warning("%s: paused for %g s: %s", where, verdict.pause, error)
            return
        if lease.kind is Kind.CANARY and not verdict.dead:
            return
        first = lease.batch.whole and not (
            lease.batch.failures or lease.batch.probing or lease.batch.suspicions
        )
        limit = report.change.scope_before.throttle
        if limit and any(left.error == limit.error != "" for left in verdict.batches):
            first = False  # behind a rate limit it would be every other batch
        if first and error and verdict.batches:
            log.warning(
                "%s: %s of %s failed: %s", where, batch, counted(lease.batch.count, "item"), error
            )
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
            waiting = f", {counted(tally['suspects'], 'suspect')} to retry" * (
                tally["suspects"] > 0
            )
            log.info(
                "%s: %s took %s here: %d handled, %d dead%s.",
                where, batch, counted(tally["calls"], "call"), tally["handled"], tally["dead"],
                waiting,
            )  # fmt: skip

    def _tell_suspects(self, where: str, report: Report) -> None:
        lease, verdict = report.lease, report.settlement.verdict
        if verdict.recovered and lease.kind is Kind.SUSPECT:
            if self._is_news(where, "recovered", report):
                log.info("%s: %s passed.", where, counted(len(lease.items), "suspect"))
        elif verdict.error is not None and not lease.batch.suspect:
            suspect = next((batch for batch in verdict.batches if batch.suspect), None)
            if suspect and self._is_news(where, f"degraded by {suspect.error}", report):
                log.warning(
                    "%s: is degraded. Message %s is a suspect: %s. It is retried, and will be dead "
                    "%s. %s",
                    where, printable(lease.rows[-1].id), report.settlement.error,
                    _outlook(report, suspect), TO_DECIDE_AT_ONCE,
                )  # fmt: skip

    def _tell_health(self, where: str, before: Health, after: Health, report: Report) -> None:
        now, since, probe = report.change.at, after.run.since, report.handler.probe
        patient = probe.method is Method.BISECT or probe.retry_for
        fate = (
            "wait, and work resumes by itself" if patient else "die, as the probe has no retry_for"
        )
        if is_down(before, now) and since is None:
            if self._told_at.get((report.lease.queue, "down"), {}).pop(where, None):
                log.info("%s: is back.", where)
        elif since and is_down(after, now) and self._is_news(where, "down", report):
            log.error(
                "%s: is down. Every call has failed since %s: %s. Messages %s.",
                where, stamp(to_datetime(since)), after.error, fate,
            )  # fmt: skip
        if (
            patient
            and after.throttle
            and after.throttle.wait
            and self._is_news(where, "throttled", report)
        ):
            log.warning(
                "%s: calls fail and then pass unchanged, as behind a rate limit. They now wait "
                "about %.2g s after a failure.",
                where, min(after.throttle.wait, MAX_WAIT),
            )  # fmt: skip
        if after.size_limit and after.trial_in and self._is_news(where, "size", report):
            log.warning(
                "%s: larger batches fail, so calls take %s. Larger ones are tried now and then.",
                where, counted(after.size_limit, "item"),
            )  # fmt: skip

    def _is_news(self, where: str, what: str, report: Report) -> bool:
        """Thousands of scopes in the same trouble must not make thousands of lines."""
        key, now = (report.lease.queue, what), report.change.at
        told = {
            s: at for s, at in self._told_at.get(key, {}).items() if now < at + REMINDER_INTERVAL
        }
        if where in told or len(told) >= SCOPES_TOLD:
            return False
        self._told_at[key] = told | {where: now}
        return True


def _outlook(report: Report, suspect: Batch) -> str:
    """When a new suspect will be dead, which may depend on calls that are yet to come."""
    probe, latest = (
        report.handler.probe,
        span(round(suspect.dead_at - (suspect.failing_since or 0))),
    )
    undecided = not suspect.awaits and all(item.retry_from for item in suspect.suspicions.values())
    if probe.method is Method.BISECT and undecided:
        soonest = span(probe.retry_for)
        return f"if it still fails after {soonest} while other calls pass, or else after {latest}"
    return f"if it still fails after {latest}"
