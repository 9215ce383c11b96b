"""Dead letters: made from a verdict, shown to the hook, and read back."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from thresher.core import errors
from thresher.core.codec import decode_headers, encode_headers, encode_unchecked
from thresher.core.errors import DecodeError, error_text, storable, traceback_text
from thresher.core.handlers import AnyHandler
from thresher.core.keys import decode_scope, encode_scope
from thresher.core.messages import DeadLetter, DeadRow
from thresher.core.policy.state import RETRIED, Lease, Verdict
from thresher.core.times import to_datetime

Hook = Callable[[DeadLetter], Any]

# Begins the `kind` of a letter whose body is as a broker gave it. Its `Origin` follows.
RAW = "record:"


class Origin(NamedTuple):
    """What a replay needs, besides the body and the headers, to try a record again."""

    source: str
    fault: str | None
    key: str | bytes | None = None

    @property
    def kind(self) -> str:
        key = [self.key.hex()] if isinstance(self.key, bytes) else self.key
        return RAW + json.dumps([self.source, self.fault, key])

    @classmethod
    def of(cls, kind: str) -> "Origin":
        found = cls(*json.loads(kind.removeprefix(RAW)))
        key: Any = found.key
        return found._replace(key=bytes.fromhex(key[0])) if isinstance(key, list) else found


def dead_rows(lease: Lease, verdict: Verdict, now: float) -> list[DeadRow]:
    tenant, _ = decode_scope(lease.scope)
    queue, scope, counted, letters = lease.queue, lease.scope, verdict.counted, []
    described: dict[int, tuple[str, str, str]] = {}  # many members may die of one error
    for row in lease.rows:
        if death := verdict.dead.get(row.seq):
            error, reason = death.error, death.reason
            if id(error) not in described:
                described[id(error)] = describe(error)
            error_type, text, traceback = described[id(error)]
            letter = DeadRow(
                queue, scope, tenant, row.id, row.kind, row.key, row.headers, error_type, text,
                traceback, reason, row.attempts + counted, row.sent_at, now, 0, row.body,
                lease.batch.priority, row.version, row.sort_time, row.seq, 0, row.bundles,
            )  # fmt: skip
            letters.append(letter)
    return letters


def failures_of(
    lease: Lease, verdict: Verdict, keep_text: bool
) -> list[tuple[tuple[str, str, str], list[int]]]:
    """What the members that stay in the queue have failed with."""
    errors = verdict.errors
    # A Poison is not its mates' error.
    if not errors and verdict.error is not None and not (verdict.dead or verdict.discarded):
        errors = {row.seq: verdict.error for row in lease.rows}
    failures: dict[int, tuple[tuple[str, str, str], list[int]]] = {}  # many may share an error
    for seq in errors.keys() - verdict.dead.keys() - {*verdict.discarded, *verdict.requeued}:
        if id(error := errors[seq]) not in failures:
            shown = error is None or keep_text
            texts = describe(RETRIED if error is None else error) if shown else None
            failures[id(error)] = texts or (type(error).__name__, "", ""), []
        failures[id(error)][1].append(seq)
    return list(failures.values())


def describe(error: BaseException | str) -> tuple[str, str, str]:
    """An error's type, text and traceback. Bare text comes from an `Outcome`."""
    if isinstance(error, BaseException):
        return type(error).__name__, error_text(error), traceback_text(error)
    return "Outcome", storable(str(error), errors.MAX_ERROR_TEXT), ""


def to_letter(row: DeadRow, handler: AnyHandler | None) -> DeadLetter:
    return DeadLetter(
        id=row.id,
        handler=row.queue,
        message=_message(row, handler),
        body=row.body,
        tenant=row.tenant,
        headers=decode_headers(row.headers),
        error_type=row.error_type,
        error=row.error,
        traceback=row.traceback,
        attempts=row.attempts,
        sent_at=to_datetime(row.sent_at),
        failed_at=to_datetime(row.failed_at),
        reason=row.reason,
    )


def apply_hook(
    hook: Hook, row: DeadRow, handler: AnyHandler | None
) -> tuple[DeadRow, BaseException | None]:
    """The row as the hook wants it stored, and what the hook raised, if it did."""
    try:
        letter = to_letter(row, handler)
        before = encode_unchecked(letter.message)  # the hook may change it in place
        changed = hook(letter) or letter
        after = encode_unchecked(changed.message)
        # An encoding hides a secret or an excluded field, so the values are compared as well.
        original = _message(row, handler)
        differs = changed.message != original and original == _message(row, handler)
        body = after if after != before or differs else bytes(changed.body)
        stored = replace(
            row,
            id=storable(changed.id, 1_000),
            tenant=changed.tenant and storable(changed.tenant, 1_000),
            headers=encode_headers(changed.headers),
            error_type=storable(changed.error_type, 200),
            error=storable(changed.error or "", errors.MAX_ERROR_TEXT),
            traceback=storable(changed.traceback or "", errors.MAX_TRACEBACK),
            body=body,
        )
    except BaseException as error:
        return unredacted(row), error
    if body != row.body or stored.tenant != row.tenant:
        # These were taken from the message, so they go with it.
        stored = replace(
            stored, redacted=1, key=None, version=None, scope=encode_scope(stored.tenant, None)
        )
        if row.kind.startswith(RAW):
            stored.kind = Origin.of(row.kind)._replace(key=None).kind
    return stored, None


def unredacted(row: DeadRow) -> DeadRow:
    """If the hook fails, the message must not be lost, but text that it meant to scrub can be."""
    return replace(row, error="", traceback="", hidden=1)


def _message(row: DeadRow, handler: AnyHandler | None) -> Any:
    with suppress(DecodeError):
        return handler and handler.decode(row.kind, row.body)
    return None
