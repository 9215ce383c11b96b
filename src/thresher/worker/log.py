"""The log: a few lines for each batch that had trouble, and none for a call that passed."""

import math
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from logging import ERROR, INFO, WARNING
from traceback import walk_tb
from types import TracebackType
from weakref import WeakSet

from thresher.core.diagnosis import leaves, signature
from thresher.core.display import TO_DECIDE_AT_ONCE, counted, span, stamp
from thresher.core.errors import StoreError, error_text, printable
from thresher.core.handlers import AnyHandler
from thresher.core.keys import describe_scope, encode_scope
from thresher.core.policy.health import DOWN_AFTER, MANY_SCOPES, is_down
from thresher.core.policy.state import RETRIED, Batch, Health, Kind, Loss
from thresher.core.policy.throttling import MAX_WAIT
from thresher.core.rules import Method
from thresher.core.schedules import Timer
from thresher.core.times import to_datetime
from thresher.stores.store import Store
from thresher.worker.call import Call
from thresher.worker.observer import Observer, Report
from thresher.worker.records import Repeats, fields, log

DEATHS_TOLD = 3  # for each batch and error; the rest are in its summary
REMEMBERED = 1_000  # batches, and scopes that are down

_ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None]

_redacting: "WeakSet[LogObserver]" = WeakSet()


def loggable(error: BaseException) -> str:
    """An error, for code that logs from inside a call and cannot see its app. The text is left out
    while any worker in this process serves an app with `on_dead_letter`."""
    return _described(error, with_text=not _redacting)


def _described(error: BaseException, with_text: bool) -> str:
    kind = type(error).__name__
    return printable(f"{kind}: {error_text(error)}" if with_text else kind)


class LogObserver(Observer):
    """Unless it `shows_errors`, records hold an error's type, and no text or traceback."""

    def __init__(self, shows_errors: bool) -> None:
        self._shows_errors = shows_errors
        self._lock = threading.Lock()
        self._batches: OrderedDict[str, Counter[str]] = OrderedDict()
        self._outages: OrderedDict[str, float] = OrderedDict()  # those told of, and their starts
        self._retrying: OrderedDict[str, float] = OrderedDict()  # those told of, and until when
        self._repeats = Repeats()
        self._schedule_repeats = Repeats()  # on the monotonic clock, and not the store's
        self._hung: set[str] = set()
        self._skips_versions: set[str] = set()
        self._lost_lease = ""
        self._store_down = False
        if not shows_errors:
            _redacting.add(self)

    def settled(self, reports: Sequence[Report]) -> None:
        for report in reports:
            lease, settlement, change = report.lease, report.settlement, report.change
            trouble = settlement.error or settlement.letters or lease.kind is Kind.RECOVER
            same = change.scope is change.scope_before and change.queue is change.queue_before
            if trouble or not same or not lease.batch.whole:
                self._tell(report)

    def flush(self, store: Store) -> None:
        with self._lock:
            if not self._repeats.has_left_out:
                return
        now = store.now()
        with self._lock:
            self._repeats.sum_up(now)

    def close(self) -> None:
        _redacting.discard(self)
        with self._lock:
            self._repeats.sum_up(math.inf)

    def expired(self, handler: AnyHandler, scope: str, count: int) -> None:
        log.warning(
            "%s: discarded %s that had expired.",
            describe_scope(handler.name, scope), counted(count, "message"),
            extra=fields(handler.name, scope),
        )  # fmt: skip

    def outdated(self, handler: AnyHandler, count: int) -> None:
        """Once for each worker: it is usual, but explains a handler that is never called."""
        if handler.name not in self._skips_versions:
            self._skips_versions.add(handler.name)
            log.info(
                "%s: skipped %s with a lower version than one that was handled. Later ones are "
                "not logged.",
                handler.name, counted(count, "message"), extra=fields(handler.name),
            )  # fmt: skip

    def stranded(self, queues: Mapping[str, int]) -> None:
        for queue, count in queues.items():
            log.warning(
                "%s: %s stranded, because this app has no handler of that name. If it was "
                "renamed, give it name=%r or use `thresher move`.",
                printable(queue), counted(count, "message"), queue, extra=fields(queue),
            )  # fmt: skip

    def hung(self, calls: Iterable[Call]) -> None:
        hung = {call.lease.id: call for call in calls}
        for call in (hung[lease] for lease in hung.keys() - self._hung):
            lease = call.lease
            log.error(
                "%s: a call is still running after its timeout of %g s. It keeps its lease until "
                "it returns or its process ends.",
                describe_scope(lease.queue, lease.scope), call.handler.timeout,
                extra=fields(lease.queue, lease.scope, lease.batch.root),
            )  # fmt: skip
        self._hung = set(hung)

    def schedule_failed(self, timer: Timer, error: BaseException, now: float) -> None:
        if self._schedule_repeats.allow("", timer.key, _origin(error), now):
            text = type(error).__name__ + f": {error_text(error)}" * self._shows_errors
            log.error(
                "The schedule %s could not make its message, so its tick stays due. %s",
                timer.description, printable(text.removesuffix(": ")),
                exc_info=self._exc_info(error),
                extra=fields(None, encode_scope(timer.schedule.tenant, None)),
            )  # fmt: skip

    def store_failed(self, error: StoreError) -> None:
        if not self._store_down:
            self._store_down = True
            log.error("%s The worker keeps trying.", printable(str(error), 1000))

    def store_is_back(self) -> None:
        if self._store_down:
            self._store_down = False
            log.info("The store is back.")

    def _tell(self, report: Report) -> None:
        change = report.change
        with self._lock:
            self._tell_batch(report)
            self._tell_suspects(report)
            self._tell_retries(report)
            self._tell_health(report, change.scope_before, change.scope, all_scopes=False)
            if len(change.queue_before.run.scopes) >= MANY_SCOPES:
                self._tell_health(report, change.queue_before, change.queue, all_scopes=True)

    def _tell_batch(self, report: Report) -> None:
        lease, verdict, error = report.lease, report.settlement.verdict, report.settlement.error
        root = lease.batch.root
        if lease.kind is Kind.RECOVER and not error and lease.fate is not Loss.NEVER_BEGAN:
            if lease.id != self._lost_lease:  # once for all the calls that were leased together
                _say(report, WARNING, "the worker of batch %s is gone. It runs again.", root[:8])
            self._lost_lease = lease.id
        self._tell_discards(report)
        if verdict.pause is not None and not verdict.dead:
            if self._is_news(report, "paused", lease.scope):
                _say(report, WARNING, "paused for %g s: %s", verdict.pause, error)
            return
        if lease.kind is Kind.CANARY and not verdict.dead:
            return
        stage = lease.batch.retrying
        first = lease.batch.whole and stage and not (stage.failures or lease.batch.suspicions)
        limit = report.change.scope_before.throttle
        if limit and any(left.error == limit.error != "" for left in verdict.batches):
            first = False  # behind a rate limit it would be every other batch
        if not (verdict.dead or (first and error) or root in self._batches):
            return
        tally = self._batches.setdefault(root, Counter())
        if len(self._batches) > REMEMBERED:
            self._batches.popitem(last=False)
        failed = first and error and verdict.batches and verdict.error and not verdict.handled
        if failed and self._is_few(report, "failed batches", root, verdict.error):
            tally["records"] += 1
            items = counted(lease.batch.count, "item")
            _say(report, WARNING, "batch %s of %s failed: %s", root[:8], items, error)
        self._tell_deaths(report, tally)
        suspects = sum(left.suspect for left in verdict.batches) - lease.batch.suspect
        tally.update(calls=1, handled=len(verdict.handled), dead=len(verdict.dead))
        tally["suspects"] += suspects
        if not (tally["records"] and all(left.suspect for left in verdict.batches)):
            return
        if not lease.batch.suspect or (not tally["suspects"] and tally["dead"] > DEATHS_TOLD):
            _summarise(report, tally)

    def _tell_discards(self, report: Report) -> None:
        verdict = report.settlement.verdict
        errors = [verdict.errors.get(seq, verdict.error) for seq in verdict.discarded]
        alike: dict[str, list[BaseException]] = {}
        for error in errors:
            assert error is not None
            alike.setdefault(_origin(error), []).append(error)
        for group in alike.values():
            if self._is_few(report, "discards", report.lease.call_id, group[0]):
                count, cause = counted(len(group), "message"), self._cause(report, group[0])
                _say(report, WARNING, "discarded %s by rule: %s", count, cause)

    def _tell_deaths(self, report: Report, tally: Counter[str]) -> None:
        lease, settlement = report.lease, report.settlement
        dead = settlement.verdict.dead
        seqs = (row.seq for row in lease.rows if row.seq in dead)
        origins: dict[int, str] = {}  # many members may die of one error
        for letter, seq in zip(settlement.letters, seqs, strict=True):
            error = dead[seq].error
            if (origin := origins.get(id(error))) is None:
                origin = origins[id(error)] = _origin(error)
            tally[origin] += 1
            if tally[origin] > DEATHS_TOLD:
                continue
            if self._is_few(report, "dead messages", (lease.batch.root, seq), error):
                tally["records"] += 1
                _say(
                    report, ERROR, "message %s is dead, because %s: %s",
                    printable(letter.id), letter.reason, self._cause(report, error),
                    message_id=letter.id,
                    # A suspect's traceback was logged when it became one.
                    exc_info=None if _is_suspect(lease.batch) else self._exc_info(error),
                )  # fmt: skip

    def _cause(self, report: Report, error: BaseException | str) -> str:
        """The call's error, unless an `Outcome` has given the item its own."""
        if report.settlement.error and not report.settlement.verdict.errors:
            return report.settlement.error
        if isinstance(error, str):
            return printable(error) if self._shows_errors else "Outcome"
        return _described(error, self._shows_errors)

    def _tell_retries(self, report: Report) -> None:
        """Once for each scope, for as long as `Outcome.retry` keeps any message back there."""
        lease, verdict, now = report.lease, report.settlement.verdict, report.change.at
        kept = [batch for batch in verdict.batches if batch.suspect and not batch.suspects]
        first = min(kept, key=lambda batch: batch.failing_since or now, default=None)
        if not first or now < (since := first.failing_since or now) + DOWN_AFTER:
            return
        where = _where(report, False)
        until = self._retrying.get(where, 0)
        self._retrying[where] = max(until, first.due_at)
        if len(self._retrying) > REMEMBERED:
            self._retrying.popitem(last=False)
        if since > until and self._is_news(report, "retries", lease.scope):
            _say(
                report, WARNING,
                "is degraded. Outcome.retry has kept messages back since %s. They are tried ever "
                "less often, and will be dead after %s.",
                stamp(to_datetime(since)), span(round(first.dead_at - since)),
            )  # fmt: skip

    def _tell_suspects(self, report: Report) -> None:
        lease, verdict = report.lease, report.settlement.verdict
        if verdict.wakes - {RETRIED} and self._is_news(report, "recovered", lease.scope):
            handled = set(verdict.handled)
            passed = sum(item[-1] in handled for item in lease.items)
            _say(report, INFO, "%s passed.", counted(passed, "suspect"))
        if verdict.error is None or _is_suspect(lease.batch):
            return
        for suspect in filter(_is_suspect, verdict.batches):
            seq = suspect.items[-1][-1]
            error, known = verdict.errors.get(seq, verdict.error), lease.batch.suspicions.get(seq)
            if error is None or (
                known and known.reported and known.dead_at and not known.is_retried
            ):
                continue
            if self._is_few(report, "suspects", lease.scope, error):
                message_id = next(row.id for row in lease.rows if row.seq == seq)
                _say(
                    report, ERROR,
                    "is degraded. Message %s is a suspect: %s. It is retried, and will be dead "
                    "%s. %s",
                    printable(message_id), self._cause(report, error), _outlook(report, suspect),
                    TO_DECIDE_AT_ONCE, message_id=message_id, exc_info=self._exc_info(error),
                )  # fmt: skip

    def _tell_health(self, report: Report, before: Health, after: Health, all_scopes: bool) -> None:
        now, since = report.change.at, after.run.since
        where, error = _where(report, all_scopes), report.settlement.verdict.error
        if is_down(before, now) and since is None:
            if self._outages.pop(where, None):
                _say(report, INFO, "is back.", all_scopes=all_scopes)
        elif since and error is not None and is_down(after, now):
            self._tell_down(report, error, since, all_scopes)
        wait = min(after.throttle.wait, MAX_WAIT) if after.throttle else 0
        if wait and _is_patient(report) and self._is_news(report, "throttled", where):
            _say(
                report, WARNING,
                "calls fail and then pass unchanged, as behind a rate limit. They now wait about "
                "%.2g s after a failure.",
                wait, all_scopes=all_scopes,
            )  # fmt: skip
        if after.size_limit and after.trial_in and self._is_news(report, "size", where):
            _say(
                report, WARNING,
                "larger batches fail, so calls take %s. Larger ones are tried now and then.",
                counted(after.size_limit, "item"), all_scopes=all_scopes,
            )  # fmt: skip

    def _tell_down(
        self, report: Report, error: BaseException, since: float, all_scopes: bool
    ) -> None:
        """An outage is an error once. After that, warnings remind of it."""
        where = _where(report, all_scopes)
        # Single scopes must not crowd out the record of them all.
        if not self._is_news(report, f"down {all_scopes} {_origin(error)}", (where, since)):
            return
        reminder, self._outages[where] = self._outages.get(where) == since, since
        if len(self._outages) > REMEMBERED:
            self._outages.popitem(last=False)
        fate = "wait, and work resumes by itself"
        _say(
            report, WARNING if reminder else ERROR,
            "is down. Every call has failed since %s: %s. Messages %s.",
            stamp(to_datetime(since)), report.settlement.error,
            fate if _is_patient(report) else "die, as the probe has no retry_for",
            all_scopes=all_scopes, exc_info=None if reminder else self._exc_info(error),
        )  # fmt: skip

    def _is_news(self, report: Report, topic: str, subject: Hashable) -> bool:
        """For a state that lasts, which every call would tell of."""
        return self._repeats.allow(report.lease.queue, topic, subject, report.change.at)

    def _is_few(
        self, report: Report, events: str, subject: Hashable, error: BaseException | str | None
    ) -> bool:
        """For an event. Each error has its own allowance, so a common one hides no other."""
        topic = f"{events} ({_origin(error)})"
        return self._repeats.allow(report.lease.queue, topic, subject, report.change.at, count=True)

    def _exc_info(self, error: BaseException | str) -> _ExcInfo | None:
        if self._shows_errors and isinstance(error, BaseException):
            return type(error), error, error.__traceback__  # logging ignores a falsy error
        return None


def _say(
    report: Report,
    level: int,
    text: str,
    *arguments: object,
    all_scopes: bool = False,
    message_id: str | None = None,
    exc_info: _ExcInfo | None = None,
) -> None:
    """Log about a call's scope. Its name leads the text, and the call gives the record's fields."""
    lease = report.lease
    if message_id is None and len(lease.rows) == 1:
        message_id = lease.rows[0].id
    extra = fields(lease.queue, lease.scope, lease.batch.root, message_id)
    log.log(
        level, f"%s: {text}", _where(report, all_scopes), *arguments,
        exc_info=exc_info, extra=fields(lease.queue) if all_scopes else extra, stacklevel=2,
    )  # fmt: skip


def _where(report: Report, all_scopes: bool) -> str:
    lease = report.lease
    return f"{lease.queue} (all scopes)" if all_scopes else describe_scope(lease.queue, lease.scope)


def _is_suspect(batch: Batch) -> bool:
    return batch.suspect and batch.suspects > 0


def _is_patient(report: Report) -> bool:
    probe = report.handler.probe
    return probe.method is Method.BISECT or probe.retry_for > 0


def _origin(error: BaseException | str | None) -> str:
    """What makes two errors the same for the log: the class, any code, and the line that raised."""
    if not isinstance(error, BaseException):
        return "Outcome"
    frames = list(walk_tb(leaves(error)[0].__traceback__))
    if not frames:
        return printable(signature(error))
    frame, line = frames[-1]
    return printable(f"{signature(error)} at {os.path.basename(frame.f_code.co_filename)}:{line}")


def _summarise(report: Report, tally: Counter[str]) -> None:
    if tally["suspects"] or tally["handled"] or tally["dead"] > DEATHS_TOLD:
        waiting = f", {counted(tally['suspects'], 'suspect')} to retry" * (tally["suspects"] > 0)
        _say(
            report, INFO, "batch %s took %s here: %d handled, %d dead%s.",
            report.lease.batch.root[:8], counted(tally["calls"], "call"), tally["handled"],
            tally["dead"], waiting,
        )  # fmt: skip


def _outlook(report: Report, suspect: Batch) -> str:
    """When a new suspect will be dead, which may depend on calls that are yet to come."""
    probe, lifetime = report.handler.probe, suspect.dead_at - (suspect.failing_since or 0)
    latest = span(round(lifetime))
    if report.policy.max_attempts:
        latest += f", or once it has failed {counted(report.policy.max_attempts, 'time')}"
    undecided = all(
        item.retry_from and item.singled_out_at is None for item in suspect.suspicions.values()
    )
    if probe.method is Method.BISECT and undecided and lifetime > probe.retry_for:
        soonest = span(probe.retry_for)
        return f"if it still fails after {soonest} while other calls pass, or else after {latest}"
    return f"if it still fails after {latest}"
