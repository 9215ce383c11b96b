"""Recording verdicts: every member's fate and the follow-up messages, for many calls at once."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from thresher.core.endings import Fate
from thresher.core.handlers import AnyHandler
from thresher.core.messages import Draft, Row
from thresher.core.ordering import without
from thresher.core.policy import health
from thresher.core.policy.state import WELL, Batch, Health, Policy
from thresher.core.policy.throttling import MAX_WAIT
from thresher.core.settlement import HealthChange, Settlement
from thresher.stores.protocol import Transaction
from thresher.stores.queue import (
    batches,
    failures,
    healths,
    keys,
    leases,
    letters,
    publish,
    states,
)
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.listener import Ending


class Settled(Struct):
    changes: list[HealthChange | None]  # for each settlement; None if its lease was lost
    queue: Health
    follow_ups: list[Draft] = field(default_factory=list)  # the caller is to store these
    # The scopes that this has given more to do, and whether that is only ready rows.
    stirred: dict[str, bool] = field(default_factory=dict)
    is_routine: bool = False  # all were handled, which has changed no health and set no timer
    unmarked_left: int = 0  # by how many rows the unmarked leases have shrunk


class LeaseLost(Exception):
    """Another worker has taken the call. Nothing was recorded."""


def commit_with_handler(tx: Transaction, policy: Policy, settlement: Settlement) -> None:
    """Record what must commit with a handler's own writes: the rows that end, and the follow-ups.

    It does not take the queue's lock. The call's lease stays, without those rows, and the next
    exchange records the rest. Should the worker die first, the lease is lost like any other.
    """
    is_held = leases.shrink(tx, settlement.lease, _left_by_commit(settlement))
    journal = Journal(tx, policy.recording)
    _end(journal, policy.handler, [settlement], {settlement.lease.scope})
    store_follow_ups = publish.begin_insert(tx, settlement.follow_ups)
    if not is_held():
        raise LeaseLost
    journal.follow_up(store_follow_ups())
    journal.close()


def _end(
    journal: Journal, handler: AnyHandler, settled: list[Settlement], with_letters: Container[str]
) -> None:
    """Take out the rows that these calls have ended. Only some scopes have dead letters."""
    letters.add_settled(journal.tx, [s for s in settled if s.letters])
    # By scope. Thousands of calls may have nothing more to say of their rows.
    plain: dict[str, tuple[list[Row], list[float]]] = defaultdict(lambda: ([], []))
    endings: list[Ending] = []
    for s in settled:
        if len(s.verdict.handled) == len(s.lease.rows) and not (s.replies or handler.version_by):
            rows, seconds = plain[s.lease.scope]
            rows += s.lease.rows
            seconds += [s.seconds] * len(s.lease.rows)
        else:
            endings += _endings(handler, s)
        journal.changes.bundles += s.bundles
    for scope, (rows, seconds) in plain.items():
        endings.append(Ending(handler.name, scope, Fate.HANDLED, rows, handler, seconds=seconds))
    journal.end(endings)
    if handler.coalesce_by:
        with_older = [s for s in settled if s.letters or s.lease.scope in with_letters]
        keys.supersede(journal.tx, handler, with_older)


def _endings(handler: AnyHandler, call: Settlement) -> Iterator[Ending]:
    verdict, lease = call.verdict, call.lease
    fates = {
        Fate.HANDLED: verdict.handled,
        Fate.DISCARDED: verdict.discarded,
        Fate.DEAD: verdict.dead,
    }
    for fate, members in fates.items():
        if seqs := set(members):
            rows = [row for row in lease.rows if row.seq in seqs]
            its_letters = {one.seq: one for one in call.letters if fate is Fate.DEAD}
            seconds = [call.seconds] * len(rows) if verdict.counted else []
            yield Ending(handler.name, lease.scope, fate, rows, handler, call, its_letters, seconds)


def _left_by_commit(settlement: Settlement) -> Batch:
    """What a lease lists once its handler's own transaction has committed."""
    batch, deferred = settlement.lease.batch, settlement.verdict.deferred
    if deferred:  # its writes may rely on its checkpoint
        return replace(batch, deferring=deferred.deferral)
    left = without(batch.items, [row.seq for row in settlement.ended_rows()])
    return replace(batch.only(left), count=len(left))


def _is_as_listed(settlement: Settlement, listed: Raw) -> bool:
    """Whether a handler's own commit has happened just if its worker thinks so. The reply to it may
    have been lost, or a restore may have undone it."""
    expected = _left_by_commit(settlement) if settlement.committed else settlement.lease.batch
    stored = leases.decode_call(listed)
    return set(stored.members) == set(expected.members) and stored.deferring == expected.deferring


class Settler:
    """Making one sends its reads. The transaction holds the queue's lock."""

    def __init__(
        self, journal: Journal, handler: AnyHandler, settlements: Sequence[Settlement]
    ) -> None:
        self._journal = journal
        self._tx = tx = journal.tx
        self._handler = handler
        self._settlements = settlements
        if handler.connection:  # a commit whose connection has broken may still be under way
            leases.lock(tx, {s.lease.id for s in settlements if not s.committed})
        self._leases = leases.read(tx, {s.lease.id for s in settlements})
        self._healths = healths.of_scopes(tx, handler.name, {s.lease.scope for s in settlements})
        self._key_trouble = keys.trouble(tx, handler.name, settlements)

    def settle(self, queue: Health) -> Settled:
        """`queue` is the handler's health. The caller saves what becomes of it."""
        result = Settled([], queue)
        valid = self._fence(result)
        settled = [s for s, is_valid in zip(self._settlements, valid, strict=True) if is_valid]
        changes = self._record_health(settled, result)
        troubled = [
            (s, change)
            for s, change in zip(settled, changes, strict=True)
            if len(s.verdict.handled) < len(s.lease.rows) or s.verdict.batches
        ]
        with_blocked, with_letters = self._key_trouble()
        uncommitted = [s for s in settled if not s.committed]
        _end(self._journal, self._handler, uncommitted, with_letters)
        self._keep(troubled, result)
        failures.record(self._tx, self._handler.name, [s for s, _ in troubled])
        self._wake_suspects(settled, changes)
        freed = keys.release(
            self._tx, self._handler, [s for s in settled if s.lease.scope in with_blocked]
        )
        result.stirred = dict.fromkeys(freed, True) | result.stirred
        result.follow_ups = [draft for s in uncommitted for draft in s.follow_ups]
        result.is_routine &= all(valid) and not troubled
        in_order = iter(changes)
        result.changes = [next(in_order) if is_valid else None for is_valid in valid]
        return result

    def _fence(self, result: Settled) -> list[bool]:
        """Strike the calls off their leases. One that is not listed has been taken over, or has
        been settled already by a commit whose reply was lost."""
        found = self._leases()
        listed = {stored.id: stored.listed for stored in found}
        if self._handler.connection:
            for s in self._settlements:
                call = listed.get(s.lease.id, {}).get(s.lease.batch.root)
                if call is not None and not _is_as_listed(s, call):
                    del listed[s.lease.id]
                    leases.release(self._tx, [s.lease.id])  # a takeover goes by the store
        valid = [
            s.lease.id in listed and listed[s.lease.id].pop(s.lease.batch.root, None) is not None
            for s in self._settlements
        ]
        leases.save(self._tx, found)
        unmarked = {stored.id for stored in found if stored.unmarked}
        result.unmarked_left = sum(
            [len(s.lease.rows) for s in self._settlements if s.lease.id in unmarked]
        )
        return valid

    def _record_health(self, settled: list[Settlement], result: Settled) -> list[HealthChange]:
        stored, size, now = self._healths(), self._handler.size, self._tx.now
        scopes, queue, changes = dict(stored), result.queue, []
        for s in settled:
            scope_before, queue_before = scopes.get(s.lease.scope, WELL), queue
            scope = scope_before
            if not s.given_back:
                scope, queue = health.ended(scope, queue, s.lease, s.verdict, size, now)
            if s.error:
                scope, queue = replace(scope, error=s.error), replace(queue, error=s.error)
            if scope is not scope_before:
                scopes[s.lease.scope] = scope
            changes.append(HealthChange(now, scope_before, scope, queue_before, queue))
        changed = {name: new for name, new in scopes.items() if new != stored.get(name, WELL)}
        healths.save_scopes(self._tx, self._handler.name, changed)
        result.is_routine, result.queue = not changed and queue == result.queue, queue
        return changes

    def _keep(self, troubled: list[tuple[Settlement, HealthChange]], result: Settled) -> None:
        """Store what is left of the calls' batches."""
        counted: list[int] = []
        uncounted: list[int] = []
        requeued: list[int] = []
        retry: dict[int, float] = {}
        waiting = []
        for s, change in troubled:
            lease, verdict = s.lease, s.verdict
            staying = {row.seq for row in lease.rows} - {row.seq for row in s.ended_rows()}
            counted += staying if verdict.counted else ()
            uncounted += () if verdict.counted else staying.difference(verdict.requeued)
            requeued += verdict.requeued
            retry |= verdict.retry
            if verdict.repeats:
                states.note_call(self._tx, list(staying), lease.call_id)
            elif verdict.deferred and any(row.last_call for row in lease.rows):
                # The id that they have noted now names a job, so a fresh start must not have it.
                states.note_call(self._tx, list(staying), batches.new_id())
            by_seq = {row.seq: row for row in lease.rows}
            for batch in verdict.batches:
                if verdict.has_failure:
                    batch = replace(batch, failure_seq=change.scope.failure_seq)
                if lease.began_at > self._tx.now + MAX_WAIT:  # the clock has gone back since
                    batch = replace(batch, due_at=0)
                key = keys.suspect_key(self._handler, batch, by_seq)
                waiting.append(batches.New(lease.scope, batch, key))
            if verdict.batches or verdict.requeued:
                only_rows = not verdict.batches and result.stirred.get(lease.scope, True)
                result.stirred[lease.scope] = only_rows
        states.count_attempt(self._tx, counted)
        states.hold(self._tx, uncounted)
        states.requeue(self._tx, requeued)
        states.retry_later(self._tx, retry)
        batches.add(self._tx, self._handler.name, waiting)

    def _wake_suspects(self, settled: list[Settlement], changes: list[HealthChange]) -> None:
        passed, recovered = {}, set[str]()
        for s, change in zip(settled, changes, strict=True):
            if change.scope.last_pass_seq > change.scope_before.last_pass_seq:
                passed[s.lease.scope] = change.scope.last_pass_seq
            recovered |= s.verdict.wakes
        for scope, failure_seq in passed.items():
            batches.wake_after_pass(self._tx, self._handler.name, scope, failure_seq)
        for error in sorted(recovered):
            batches.wake_after_recovery(self._tx, self._handler.name, error)
