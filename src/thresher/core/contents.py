"""From a lease's rows to the values that the handler is given."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain
from types import MappingProxyType
from typing import Any

from thresher.core.codec import decode_headers
from thresher.core.errors import DecodeError, MessageError, ThresherError
from thresher.core.forming import weights
from thresher.core.handlers import AnyHandler, Batcher
from thresher.core.keys import decode_scope
from thresher.core.messages import Envelope, Item, Members
from thresher.core.policy.state import Kind, Lease
from thresher.core.routing import check_weight
from thresher.core.rules import Death
from thresher.core.times import to_datetime

# The seam: a call is values, each with the members that share its fate.
Assembly = tuple[list[Any], list[Members]]


class Contents:
    """A lease's messages, decoded anew for each call so that a handler may change them."""

    undecodable: Mapping[int, Death] = MappingProxyType({})

    def __init__(self, handler: AnyHandler, lease: Lease) -> None:
        self._handler = handler
        self._lease = lease
        rows = lease.rows
        try:
            decoders = handler.decoders
            self.messages = [decoders[row.kind](row.body) for row in rows]
        except Exception:
            self.messages = self._decode_one_by_one()

    @property
    def tenant(self) -> str | None:
        return decode_scope(self._lease.scope)[0]

    @cached_property
    def envelopes(self) -> tuple[Envelope[Any], ...]:
        """Built only for those who ask: they cost more than the rest of a plain call."""
        tenant = self.tenant
        return tuple(
            Envelope(
                row.id,
                message,
                row.attempts + 1,
                to_datetime(row.sent_at),
                tenant,
                MappingProxyType(decode_headers(row.headers)),
            )
            for row, message in zip(self._lease.rows, self.messages, strict=True)
        )

    def assemble(self) -> Assembly:
        if self._handler.batcher:
            return self._run_batcher(self._handler.batcher)
        batch = self._lease.batch
        items = batch.items if batch.count == len(batch.items) else self._lease.items
        if self._handler.coalesce_by or len(items) < len(self.messages):
            return self._coalesce(items)
        if self._lease.kind is not Kind.FRESH:  # it may list them in another order than its rows
            items = [(row.seq,) for row in self._lease.rows]
        return self.messages, items

    def missing_weights(self) -> dict[int, float]:
        """By `seq`, those of the rows that were published before the handler had `weigh`."""
        weigh, pairs = self._handler.weigh, zip(self._lease.rows, self.messages, strict=True)
        assert weigh
        return {row.seq: check_weight(weigh(value)) for row, value in pairs if row.weight is None}

    def too_heavy(self) -> dict[int, Death]:
        """The members of the items that weigh more than a limit allows in a whole window."""
        limit = min(self._handler.limits, key=lambda limit: limit.weight or math.inf)
        items = self._lease.items
        dead: dict[int, Death] = {}
        for item, weight in zip(items, weights(items, self._lease.rows), strict=True):
            if limit.weight and weight > limit.weight:
                error = MessageError(
                    f"It weighs {weight:,.10g}, and the limit {limit.name} allows "
                    f"{limit.weight:,.10g} in {limit.window:g} s. Split it, or raise the limit."
                )
                dead |= dict.fromkeys(item, Death(error, "it is heavier than a whole limit"))
        return dead

    def _coalesce(self, items: list[Members]) -> Assembly:
        """The built-in batcher. The claim has grouped the members by their stored keys."""
        by_seq = dict(zip([row.seq for row in self._lease.rows], self.messages, strict=True))
        return [by_seq[item[-1]] for item in items], items

    def _run_batcher(self, batcher: Batcher) -> Assembly:
        seqs = {id(e): row.seq for e, row in zip(self.envelopes, self._lease.rows, strict=True)}
        items = list(batcher(list(self.envelopes)))
        if not all(isinstance(item, Item) for item in items):
            raise ThresherError("A batcher must return Item(value, members) objects.")
        members = [tuple([seqs.pop(id(one), -1) for one in item.members]) for item in items]
        if seqs or not all(members) or -1 in chain.from_iterable(members):
            raise ThresherError(
                "The batcher must put each member that it was given in exactly one item, and at "
                "least one member in each item."
            )
        return [item.value for item in items], members

    def _decode_one_by_one(self) -> list[Any]:
        messages, undecodable = [], {}
        for row in self._lease.rows:
            try:
                messages.append(self._handler.decode(row.kind, row.body))
            except DecodeError as error:
                undecodable[row.seq] = Death(error, "its body does not decode")
        if self._handler.coalesce_by:  # an older value never runs in place of a newer one
            for item in self._lease.items:
                if death := undecodable.get(item[-1]):
                    older = Death(death.error, "its key's newest value does not decode")
                    undecodable = dict.fromkeys(item, older) | undecodable
        self.undecodable = undecodable
        return messages


def count_within_weight(handler: AnyHandler, values: Sequence[Any]) -> int:
    """How many of the values, from the left, fit in one call. A heavier one runs alone."""
    if handler.weigh is None or handler.max_weight is None or len(values) == 1:
        return len(values)
    totals = accumulate(check_weight(handler.weigh(value)) for value in values)
    fitting = next((n for n, total in enumerate(totals) if total > handler.max_weight), len(values))
    return max(1, fitting)
