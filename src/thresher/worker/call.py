"""One call, from its lease's rows to a settlement: decode, run the handler, and judge."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from thresher.core import replies
from thresher.core.allowance import Charge
from thresher.core.bundles import united
from thresher.core.contents import Contents, count_within_weight
from thresher.core.context import BatchContext, FollowUps, Items, Outcome, Told
from thresher.core.diagnosis import leaves
from thresher.core.errors import ThresherError, error_text, printable
from thresher.core.letters import dead_rows, failures_of
from thresher.core.messages import Draft, Members
from thresher.core.ordering import keeps_key_order, without
from thresher.core.policy import verdicts
from thresher.core.policy.outcomes import judge_outcome
from thresher.core.policy.state import RETRIED, Kind, Lease, Policy, Verdict
from thresher.core.rules import Death, Poison, RetryLater
from thresher.core.settlement import Settlement
from thresher.core.signatures import Need
from thresher.stores.queue.leases import Phase
from thresher.stores.queue.settle import LeaseLost, commit_with_handler
from thresher.worker import invoke
from thresher.worker.context import WorkerContext
from thresher.worker.hook import through_hook

# How long a batch waits when the store has failed under its handler.
STORE_FAULT_PAUSE = 1.0


class _RollBack(Exception):
    """Ends the transaction of a call that has returned, but whose verdict undoes it."""


class Call:
    """`run`, `run_async` or `give_back` gives it a `settlement`. None of them raises."""

    settlement: Settlement
    items: Sequence[Any] = ()  # for the handler, until `drop_items`
    size: int | None = None  # how many it was given, if it was called
    running_since: float | None = None  # set while user code runs
    started_at = seconds = 0.0
    is_lost = False  # the heartbeat has found that the worker no longer has its lease
    _members: Sequence[Members] = ()
    _outcome: Outcome | None = None
    _replies: replies.Replies | None = None  # if any member is a request
    _cancelled = False

    def __init__(
        self, context: WorkerContext, policy: Policy, lease: Lease, leased_at: float
    ) -> None:
        self.handler = policy.handler
        self.lease = lease
        self._context = context
        self._policy = policy
        self._leased_at = leased_at
        self._clock = context.store.database.clock

    def run(self) -> None:
        """On this thread, in a fresh context. It waits for a coroutine to end on the loop."""
        self._context.variables.copy().run(self._run)

    async def run_async(self) -> None:
        """As a task of its own. `cancel` is how it times out."""
        try:
            if self._prepare():
                await self._invoke_async(None)
                self._returned()
        except BaseException as error:
            self._raised(error)
        if self.settlement.letters and self._context.hook:
            await asyncio.to_thread(self._apply_hook)

    def cancel(self, task: asyncio.Future[Any]) -> None:
        if self.running_since is not None and not self._cancelled:  # or it could not clean up
            self._cancelled = True
            task.cancel()

    def give_back(self) -> None:
        self.settlement = Settlement(self.lease, self._judge().given_back(), given_back=True)

    def fail(self, error: Exception) -> None:
        """It has returned, but the store has refused what it asked for."""
        self._raised(error)
        self._apply_hook()

    def drop_items(self) -> None:
        """Once it has ended. Messages that lived on until the exchange would grow old enough to
        set off full garbage collections."""
        if self.size is not None:
            self.items, self._outcome = (), None
            del self._contents

    def is_stale(self) -> bool:
        """Whether it was leased ahead, and is now too late to start."""
        start_by = self.lease.start_by
        return start_by is not None and self._now() >= start_by

    def overdue_by(self) -> float:
        since = self.running_since
        return 0 if since is None else self._clock.monotonic() - since - self.handler.timeout

    def _run(self) -> None:
        try:
            if not self._prepare():
                pass
            elif self.handler.connection:
                return self._call_in_transaction(self.handler.connection)
            else:
                self._invoke(None)
                self._returned()
        except BaseException as error:
            self._raised(error)
        return self._apply_hook() if self.settlement.letters else None

    def _prepare(self) -> bool:
        """Make the items. Says False if there is a verdict without a call."""
        handler, lease = self.handler, self.lease
        self.started_at = self.running_since = self._clock.monotonic()
        if lease.kind is Kind.RECOVER:
            return self._decide(self._judge().lost())
        contents = self._contents = Contents(handler, lease)
        if contents.undecodable:
            return self._decide(self._judge().removed(contents.undecodable))
        if lease.charge and (verdict := self._verdict_by_weight(lease.charge)):
            return self._decide(verdict)
        self.items, self._members = contents.assemble()
        if asked := [row.seq for row in lease.rows if row.reply_to]:
            self._replies = replies.Replies(asked, redacting=bool(self._context.hook))
            self._context.store.database.expect_requests()
        if not (handler.batcher or handler.weigh):
            return True
        # Once a batch runs in parts its items stay as they are, or a probe might never end.
        if not lease.batch.retrying or lease.batch.count < len(lease.batch.items):
            return True
        members = list(self._members)
        # If the batcher has reordered a key, a probe will go member by member.
        in_order = keeps_key_order(members, lease.rows, lease.keys)
        if handler.batcher and in_order:
            lease.batch = replace(lease.batch, items=members, count=len(members))
        if (fitting := count_within_weight(handler, self.items)) == len(members):
            return True
        later_half = [row.seq for row in lease.rows[len(lease.rows) // 2 :]]
        lighter = members[:fitting] if in_order else without(lease.items, later_half)
        return self._decide(self._judge().trimmed(lighter))

    def _verdict_by_weight(self, charge: Charge) -> Verdict | None:
        """Why a limit on weight keeps the call from being made, if it does."""
        if not any(limit.weight for limit in self.handler.limits):
            return None
        charge.weights = self._contents.missing_weights()
        if charge.weights:  # it was charged too little. The next claim will know them.
            return self._judge().given_back()
        dead = self._contents.too_heavy()
        return self._judge().removed(dead) if dead else None

    def _invoke(self, connection: Any) -> None:
        context = self._context
        if self.handler.is_async:
            invoke.resolve(self._invoke_within_timeout(connection), context.loop)
        elif context.middleware:
            batch = self._batch_context()
            function = self._bind(connection, batch)
            self._keep(invoke.call_sync(function, context.middleware, batch, context.loop))
        elif (result := self._bind(connection)()) is not None:
            self._keep(invoke.check_ran(invoke.resolve(result, context.loop)))

    async def _invoke_async(self, connection: Any) -> None:
        if middleware := self._context.middleware:
            batch = self._batch_context()
            function = partial(self._await, self._bind(connection, batch))
            self._keep(await invoke.call_async(function, middleware, batch))
        elif (result := await self._bind(connection)()) is not None:
            self._keep(invoke.check_ran(await invoke.fully(result)))

    async def _invoke_within_timeout(self, connection: Any) -> None:
        task = asyncio.current_task()
        assert task
        timer = task.get_loop().call_later(self.handler.timeout, self.cancel, task)
        try:
            await self._invoke_async(connection)
        finally:
            timer.cancel()

    async def _await(self, function: Callable[[], Any]) -> Any:
        """Middleware is to see a timeout for what it is, and not as a cancellation."""
        try:
            return invoke.check_ran(await invoke.fully(function()))
        except asyncio.CancelledError as error:
            if self._cancelled:
                raise TimeoutError from error
            raise

    def _bind(self, connection: Any, batch: BatchContext | None = None) -> Callable[[], Any]:
        """The handler with its arguments."""
        handler = self.handler
        items, self.size = self.items, len(self.items)
        if charge := self.lease.charge:
            charge.started_at = self._now()
        first = list(items) if handler.takes_list else items[0]
        if not (handler.needs or handler.wraps_async):
            return partial(handler.function, first)
        given = dict.fromkeys(handler.needs, connection)
        for name, need in handler.needs.items():
            if need is Need.CONTEXT:
                given[name] = batch = batch or self._batch_context()
            elif need is Need.OUTCOME:
                given[name] = self._outcome = self._outcome or self._new_outcome()
        bound = partial(handler.function, first, **given)
        return partial(invoke.on_thread, bound) if handler.wraps_async else bound

    def _keep(self, result: object) -> None:
        """What a `@handler` returns is its reply, unless it has given one to its `Outcome`."""
        if self._replies and not self.handler.takes_list:
            unanswered = self._replies[self._members[0][0]] is replies.NONE
            self._reply([0] if unanswered else [], result)

    def _reply(self, positions: list[int], value: object) -> None:
        given = self._replies
        if given and (asked := [s for at in positions for s in self._members[at] if s in given]):
            reply = replies.encode(value, redacting=bool(self._context.hook))
            for seq in asked:
                given[seq] = reply

    def _new_outcome(self) -> Outcome:
        tenant, priority = self._contents.tenant, self.lease.batch.priority
        return Outcome(Items(self.items), tenant, priority, self._context.router, self._reply)

    def _batch_context(self) -> BatchContext:
        handler, lease, contents = self.handler, self.lease, self._contents
        return BatchContext(
            id=lease.call_id,
            root_id=lease.batch.root,
            handler=handler.name,
            attempt=min([row.attempts for row in lease.rows]) + 1,
            tenant=contents.tenant,
            group=handler.group_by(contents.messages[-1]) if handler.group_by else None,
            priority=lease.batch.priority,
            state=self._context.states.get(handler.name),
            _members=lambda: contents.envelopes,
            _stopping=self._should_stop,
            checkpoint=lease.batch.deferral and json.loads(lease.batch.deferral.checkpoint),
        )

    def _should_stop(self) -> bool:
        # Not while it is only being replaced, or a long call might never get to its end.
        return self._context.phase is Phase.STOPPING or self.is_lost or self.overdue_by() > 0

    def _call_in_transaction(self, need: Need) -> None:
        """The handler's writes commit together with the end of its messages."""
        context, handler_tx = self._context, None
        database = context.store.database
        try:
            self.running_since = None  # waiting for the store is not the handler's time
            with database.handler_transaction(
                need, self.handler.timeout, context.loop
            ) as handler_tx:
                self.running_since = self._clock.monotonic()
                self._invoke(handler_tx.connection)
                self._returned()
                if self.settlement.verdict.undone:
                    raise _RollBack
                tx = handler_tx.begin_settling()
                self._apply_hook()
                commit_with_handler(tx, self._policy, self.settlement)
            self.settlement.committed = True
        except _RollBack:
            self._apply_hook()
        except LeaseLost:
            self.give_back()  # the fence will turn that away too, and the dispatcher will say so
        except BaseException as error:
            if handler_tx and not handler_tx.is_store_fault(error):
                raise
            # If the commit did get through, the fence turns this second settlement away.
            pause = RetryLater(STORE_FAULT_PAUSE)
            pause.args = (f"the store failed during the call: {type(error).__name__}",)
            self.running_since = None
            raise pause from None

    def _returned(self) -> None:
        """However late it is, its work is done, unless it has swallowed a cancellation."""
        if self._stop_clock() and self._cancelled:
            raise self._judge().timeout_error()
        if self._outcome is None and (verdict := verdicts.passed(self.lease)):
            self.settlement = Settlement(self.lease, verdict, seconds=self.seconds)
        else:
            self._decide_by_outcome()
        if self._replies:
            self.settlement.replies = self._replies

    def _decide_by_outcome(self) -> None:
        told, members = self._close_outcome(), self._members
        said = {seq: fate for position, fate in told.said.items() for seq in members[position]}
        if told.deferral:
            verdict = self._judge().deferred(*told.deferral)
        elif said:
            verdict = judge_outcome(
                self.lease, said, self._policy, self._now(), self._context.random
            )
        else:
            verdict = self._judge().returned()
        done = {*verdict.handled, *(s for s in verdict.dead if isinstance(said.get(s), Death))}
        kept = [
            one
            for one in ([] if verdict.undone else told.follow_ups)
            if not one.parent or done.issuperset(members[one.parent[0]])
        ]
        if kept and any(row.bundles for row in self.lease.rows):
            self._join_bundles(kept)
        self._decide(verdict, [draft for one in kept for draft in one.drafts])
        self.settlement.bundles = [one.bundle for one in kept if one.bundle]

    def _join_bundles(self, follow_ups: list[FollowUps]) -> None:
        """Those of their parent's members, or else of the whole call's."""
        of_row = {row.seq: row.bundles for row in self.lease.rows}
        of_call = united(of_row.values())
        for one in follow_ups:
            outer = united(map(of_row.get, self._members[one.parent[0]])) if one.parent else of_call
            all_of = united([outer, one.bundle.ref]) if one.bundle else outer
            for draft in one.drafts:
                draft.bundles = all_of
            for draft in one.bundle.thens if one.bundle else ():
                draft.bundles = outer

    def _close_outcome(self) -> Told:
        told = self._outcome._close() if self._outcome else Told({}, [])
        if (charge := self.lease.charge) and told.weight is not None:
            charge.used = charge.cost._replace(weight=told.weight)
        return told

    def _raised(self, error: BaseException) -> None:
        self._close_outcome()
        if self._stop_clock():
            error, cause = self._judge().timeout_error(), error
            error.__cause__ = cause
        try:
            self._decide(self._judge().raised(error, self._poisoned(error)))
        except BaseException as flaw:  # a misused Poison, or an error that raises when it is read
            if not isinstance(flaw, ThresherError):
                flaw = ThresherError(
                    f"Reading a {type(error).__name__} raised {type(flaw).__name__}."
                )
                flaw.__suppress_context__ = True
            else:
                flaw.__cause__ = error
            self._decide(self._judge().raised(flaw))

    def _poisoned(self, error: BaseException) -> dict[int, Death]:
        return {
            seq: Death(leaf, "its handler named it as poison")
            for leaf in leaves(error)
            if isinstance(leaf, Poison)
            for seq in self._named(leaf)
        }

    def _named(self, poison: Poison) -> Iterable[int]:
        if not poison.items:
            raise ThresherError("Poison named no item. Pass the items at fault: Poison(item).")
        items = Items(self.items)
        positions = [at for item in poison.items for at in items.find(item, "Poison")]
        return [seq for position in positions for seq in self._members[position]]

    def _stop_clock(self) -> bool:
        """Says whether the call has just ended past its timeout."""
        since, self.running_since = self.running_since, None
        if since is None:
            return False
        self.seconds = self._clock.monotonic() - since
        if (charge := self.lease.charge) and charge.started_at is not None:
            charge.started_at += self._context.durations[self.handler.name].lateness(self.seconds)
        return self._cancelled or self.seconds >= self.handler.timeout

    def _decide(self, verdict: Verdict, follow_ups: Sequence[Draft] = ()) -> bool:
        self.running_since = error = None
        letters = dead_rows(self.lease, verdict, self._now()) if verdict.dead else []
        if verdict.error is not None:
            # A group's own text says nothing. A Poison in it is what has killed.
            first = min(leaves(verdict.error), key=lambda leaf: not isinstance(leaf, Poison))
            error = type(first).__name__
            if not self._context.hook:  # with a hook, only dead letters hold an error's text
                error = printable(f"{error}: {error_text(first)}".removesuffix(": "))
        elif verdict.errors and any(batch.suspect for batch in verdict.batches):
            error = RETRIED
        self.settlement = Settlement(
            self.lease, verdict, letters, follow_ups, error, seconds=self.seconds
        )
        self.settlement.failures = failures_of(
            self.lease, verdict, keep_text=not self._context.hook
        )
        return False

    def _apply_hook(self) -> None:
        if self._context.hook and self.settlement.letters:
            letters = through_hook(self._context, self.handler, self.settlement.letters)
            self.settlement = replace(self.settlement, letters=letters, hooked=True)

    def _judge(self) -> verdicts.Judge:
        return verdicts.Judge(self.lease, self._policy, self._now(), self._context.random)

    def _now(self) -> float:
        """The store's time, which this machine's clock may not agree with."""
        return self.lease.began_at + self._clock.monotonic() - self._leased_at
