"""One lease, from its rows to its settlement. All of it runs on one of the handler's threads."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from thresher.core.batching import Contents, count_within_weight, keeps_key_order
from thresher.core.context import BatchContext, Items, Outcome
from thresher.core.diagnosis import leaves
from thresher.core.errors import ThresherError, error_text, printable
from thresher.core.handlers import AnyHandler
from thresher.core.letters import dead_rows
from thresher.core.messages import Draft, Members
from thresher.core.ordering import without
from thresher.core.policy.state import Death, Kind, Lease, Verdict
from thresher.core.policy.verdicts import Judge
from thresher.core.rules import Poison, RetryLater
from thresher.core.signatures import Need
from thresher.stores import settle
from thresher.stores.claim import Claim, Claimant
from thresher.stores.settle import HealthChange, LeaseLost, Settlement
from thresher.worker import invoke
from thresher.worker.hook import through_hook
from thresher.worker.setup import Report, Setup

# How long a batch waits when the store has failed under its handler.
STORE_FAULT_PAUSE = 1.0


class Call:
    """`execute`, then `commit` until it succeeds."""

    def __init__(self, setup: Setup, handler: AnyHandler, lease: Lease) -> None:
        self.handler = handler
        self.lease = lease
        self.running_since: float | None = None  # set while user code runs
        self._setup = setup
        self._clock = setup.store.database.clock
        self._leased_at = self._clock.monotonic()
        self._values: list[Any] = []
        self._members: list[Members] = []
        self._called = False
        self._seconds = 0.0
        self._settlement: Settlement
        self._change: HealthChange | None = None

    def overdue_by(self) -> float:
        since = self.running_since
        return 0 if since is None else self._clock.monotonic() - since - self.handler.timeout

    def execute(self) -> None:
        """Call the handler and judge the result."""
        if self.lease.kind is Kind.RECOVER:
            return self._decide(self._judge().lost())
        contents = Contents(self.handler, self.lease)
        if contents.undecodable:
            return self._decide(self._judge().removed(contents.undecodable))
        try:
            self._timed(partial(self._assemble, contents))
            if len(self._members) > len(self._values):
                return self._decide(self._judge().trimmed(self._lighter()))
            if self.handler.connection:
                return self._call_in_transaction(contents, self.handler.connection)
            return self._decide(*self._call(contents, None))
        except LeaseLost:
            raise
        except BaseException as error:
            return self._decide(self._failure(error))

    @property
    def went_plainly(self) -> bool:
        """It has run and left nothing to wait for, and its settlement is still to be committed."""
        verdict = self._settlement.verdict
        waits = verdict.batches or verdict.retry or self._settlement.may_wait
        return self._change is None and verdict.error is None and not waits

    def commit(self) -> Report:
        """Raises `LeaseLost`, or `StoreError`, after which it may be called again."""
        setup, handler, lease = self._setup, self.handler, self.lease
        self._change = self._change or setup.store.settle(handler, lease, self._settlement)
        items = self._values if self._called else None
        return Report(handler, lease, self._settlement, self._change, items, self._seconds)

    def commit_and_claim(self, scope: str, who: Claimant) -> Claim:
        """Settle in the transaction that claims the next call. `commit` then only reports."""
        setup = self._setup
        self._change, claim = setup.store.settle_and_claim(
            setup.policy(self.handler), self.lease, self._settlement, scope, who
        )
        return claim

    def _assemble(self, contents: Contents) -> None:
        lease = self.lease
        values, members = contents.assemble()
        # Once a probe has begun its items stay as they are, or it might never end.
        if not (lease.batch.probing or lease.batch.suspect):
            # If the batcher has reordered a key, a probe will go member by member.
            if self.handler.batcher and keeps_key_order(members, lease):
                lease.batch = replace(lease.batch, items=members, count=len(members))
            values = values[: count_within_weight(self.handler, values)]
        self._values, self._members = values, members

    def _lighter(self) -> list[Members]:
        """The items to go on with, when together they weigh too much."""
        if keeps_key_order(self._members, self.lease):
            return self._members[: len(self._values)]
        rows = self.lease.rows
        return without(self.lease.items, [row.seq for row in rows[len(rows) // 2 :]])

    def _call(self, contents: Contents, connection: Any) -> tuple[Verdict, list[Draft]]:
        handler, setup = self.handler, self._setup
        outcome = Outcome(Items(self._values), contents.tenant, setup.router.draft)
        context = self._context(contents)
        offered = {Need.CONTEXT: context, Need.OUTCOME: outcome}
        call = partial(
            handler.function,
            list(self._values) if handler.takes_list else self._values[0],
            **{name: offered.get(need, connection) for name, need in handler.needs.items()},
        )
        self._called = True
        try:
            if handler.is_async:
                coroutine = invoke.call_async(call, setup.middleware, context, handler.timeout)
                self._timed(partial(invoke.resolve, coroutine, setup.loop))
            else:
                self._timed(partial(invoke.call_sync, call, setup.middleware, context, setup.loop))
        finally:
            dead, retry, follow_ups = outcome._close()
        deaths = {
            seq: Death(reason, "its handler dead-lettered it")
            for position, reason in dead.items()
            for seq in self._members[position]
        }
        delays = {seq: wait for position, wait in retry.items() for seq in self._members[position]}
        return self._judge().returned(deaths, delays), follow_ups

    def _call_in_transaction(self, contents: Contents, need: Need) -> None:
        setup = self._setup
        loan = None
        try:
            with setup.store.database.lend(need, self.handler.timeout, setup.loop) as loan:
                result = self._call(contents, loan.connection)
                tx = loan.take_back()
                self._decide(*result)
                change = settle.lock_and_settle(tx, self.handler, self.lease, self._settlement)
            self._change = change
        except LeaseLost:
            raise
        except BaseException as error:
            if loan and not loan.is_store_fault(error):
                raise
            # If the commit did get through, the fence turns this second settlement away.
            pause = RetryLater(STORE_FAULT_PAUSE)
            pause.args = (f"the store failed during the call: {type(error).__name__}",)
            self._decide(self._judge().raised(pause))

    def _timed(self, run: Callable[[], object]) -> None:
        started = self.running_since = self._clock.monotonic()
        failure = None
        try:
            run()
        except BaseException as error:
            failure = error
        self.running_since = None
        self._seconds = self._clock.monotonic() - started
        if self._seconds >= self.handler.timeout:
            raise self._judge().timeout_error() from failure
        if failure is not None:
            raise failure

    def _context(self, contents: Contents) -> BatchContext:
        handler, lease = self.handler, self.lease
        wanted = self._setup.middleware or Need.CONTEXT in handler.needs.values()
        return BatchContext(
            id=lease.call_id if wanted else "",
            root_id=lease.batch.root,
            handler=handler.name,
            attempt=min([row.attempts for row in lease.rows]) + 1 if wanted else 0,
            tenant=contents.tenant,
            group=handler.group_by(contents.messages[-1]) if wanted and handler.group_by else None,
            state=self._setup.state,
            _members=lambda: contents.envelopes,
        )

    def _failure(self, error: BaseException) -> Verdict:
        try:
            named = {
                seq: Death(leaf, "its handler named it as poison")
                for leaf in leaves(error)
                if isinstance(leaf, Poison)
                for seq in self._named(leaf)
            }
        except ThresherError as misuse:
            misuse.__cause__ = error
            return self._judge().raised(misuse)
        return self._judge().raised(error, named)

    def _named(self, poison: Poison) -> Iterable[int]:
        if not poison.items:
            raise ThresherError("Poison named no item. Pass the items at fault: Poison(item).")
        items = Items(self._values)
        positions = [at for item in poison.items for at in items.find(item, "Poison")]
        return [seq for position in positions for seq in self._members[position]]

    def _decide(self, verdict: Verdict, follow_ups: list[Draft] | None = None) -> None:
        rows = dead_rows(self.lease, verdict, self._now()) if verdict.dead else []
        letters = [through_hook(self._setup, self.handler, row) for row in rows]
        error = None
        if verdict.error is not None:
            # A group's own text says nothing. A Poison in it is what has killed.
            first = min(leaves(verdict.error), key=lambda leaf: not isinstance(leaf, Poison))
            error = type(first).__name__
            if not self._setup.hook:  # with a hook, only dead letters hold an error's text
                error = printable(f"{error}: {error_text(first)}".removesuffix(": "))
        self._settlement = Settlement(verdict, letters, follow_ups or [], error)

    def _judge(self) -> Judge:
        setup = self._setup
        return Judge(self.lease, setup.policy(self.handler), self._now(), setup.random)

    def _now(self) -> float:
        """The store's time, which this machine's clock may not agree with."""
        return self.lease.began_at + self._clock.monotonic() - self._leased_at
