"""A request as its caller sees it: the drafts to store, and what to make of the reply."""

import hashlib
import secrets
from itertools import count
from typing import Any

import msgspec

from thresher.core.codec import reading
from thresher.core.errors import (
    ConfigError,
    RequestFailed,
    StoreTimeout,
    error_text,
    printable,
)
from thresher.core.handlers import AnyHandler, Handler
from thresher.core.messages import Draft
from thresher.core.replies import Failure, Reply
from thresher.core.times import Duration, seconds, shown

# A reply that nobody reads is kept for the request's timeout and this much more.
KEEP_MARGIN = 60
KEEP_WITH_ID = 3600  # as long as the id, for a repeat to find

# Addresses that rise lie together in the index, so a batch's replies rewrite few of its pages.
_numbers = count(secrets.randbits(32))
_decode_failure = msgspec.json.Decoder(Failure).decode


class Request(msgspec.Struct, gc=False):
    drafts: list[Draft]
    id: str
    queue: str
    dedupe_key: str | None
    address: str
    timeout: float
    returns: Any
    read: reading.Read

    def result(self, reply: Reply) -> Any:
        """The handler's value. Raises `RequestFailed` if there is none."""
        if reply.failed:
            raise self._failed(_decode_failure(reply.body))
        try:
            return self.read(reply.body.encode())
        except Exception as error:
            name = self.returns.__name__ if isinstance(self.returns, type) else self.returns
            reason = f"it was handled, but its reply does not fit returns={name}"
            raise self._failed(
                Failure(reason, True, type(error).__name__, error_text(error))
            ) from error

    def timed_out(self, stored: bool) -> TimeoutError:
        start = f"{self} had no reply within {self.timeout:g} s."
        if stored:
            return TimeoutError(f"{start} Its message was stored, and is not withdrawn.")
        return StoreTimeout(f"{start} The store has not confirmed its message, and may lack it.")

    def __str__(self) -> str:
        return f"The request {printable(self.id)} to {self.queue}"

    def _failed(self, failure: Failure) -> RequestFailed:
        cause = printable(": ".join(filter(None, [failure.error_type, failure.error])))
        error = RequestFailed(f"{self} failed: {printable(failure.reason, 600)}. {cause}".strip())
        error.id, error.handled = self.id, failure.handled
        error.error_type, error.error = failure.error_type, failure.error
        return error


def make_request(
    drafts: list[Draft], handler: AnyHandler | str | None, timeout: Duration, returns: Any
) -> Request:
    """It gives an address to the draft of the handler that is to reply."""
    asked = drafts[0] if handler is None and len(drafts) == 1 else _pick(drafts, handler)
    wait, dedupe_key = seconds(timeout, "timeout", positive=True), asked.dedupe_key
    if dedupe_key:  # its repeats must arrive at the same address
        named = f"{asked.queue}\0{dedupe_key}".encode()
        address, keep = hashlib.blake2b(named, digest_size=16).hexdigest(), KEEP_WITH_ID
    else:
        address, keep = f"{next(_numbers)}-{asked.id}", int(wait) + KEEP_MARGIN
    asked.reply_to = f"{address} {keep}"
    read = _reader(returns)
    return Request(drafts, asked.id, asked.queue, dedupe_key, address, wait, returns, read)


def _pick(drafts: list[Draft], handler: AnyHandler | str | None) -> Draft:
    name = handler.name if isinstance(handler, Handler) else handler
    for draft in drafts:
        if draft.queue == name:
            return draft
    problem = "Several handlers take" if name is None else f"{shown(name)} does not take"
    raise ConfigError(
        f"{problem} a {drafts[0].kind.removeprefix('*')}. Say whose reply to wait for, with "
        f"handler= and one of: {', '.join(draft.queue for draft in drafts)}."
    )


def _reader(returns: Any) -> reading.Read:
    try:
        return reading.by_own_rules(returns, False, False)
    except (TypeError, NameError) as error:
        raise ConfigError(
            f"returns takes a type, as in returns=list[float]; got {shown(returns)}: {error}."
        ) from None
