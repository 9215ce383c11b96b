"""Which call a scope may make next, and when.

A long run of failures is an outage or a run of bad messages. Counting from the last pass:

1. The first 30 or so calls are free: batches, retries, probes and suspects take turns.
2. Then only scouts run: single items, the newest and others at random. One that passes shows that
   the handler works, and the count starts again. For as long as the newest then pass and nothing
   else does, they keep a turn, so that good messages do not wait for a bad run to be probed.
3. After 10 scouts the scope is down. Calls back off to one in 15 s, but 2 more are kept for new
   messages.

A handler keeps the same count over all its scopes, with 5 further calls kept for scopes that have
hardly been tried. With the paced calls, that is under 60 in an outage's first minute.
"""

from random import Random
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thresher.core.handlers import AnyHandler
from thresher.core.policy.state import Batch, Health, Kind, Lease, Signal, Verdict
from thresher.core.policy.verdicts import MAX_BACKOFF, followers, without
from thresher.core.rules import Method

FREE_CALLS = 30
SCOUTS = 10
SCOUTS_FOR_NEW_MESSAGES = 12
SCOUTS_FOR_UNSCOUTED_SCOPES = 14
SCOUTS_FOR_UNFAILED_SCOPES = 17
MANY_SCOPES = 4
# Each pass moves `flakiness` this far, so it remembers about the last 50.
FLAKE_WEIGHT = 0.02
# Below this, two failures convict, as in a scope that never flaked.
NEGLIGIBLE_FLAKINESS = 0.001
# A longer run of failures is taken for an outage, which says little about chance.
CHANCE_RUN = 5

_TURNS = (Kind.FRESH, Kind.RESUME, Kind.SUSPECT, Kind.SCOUT)


class Scope(Struct):
    """What a scope has to offer. A time is None where there is nothing of that kind."""

    name: str
    health: Health
    oldest: float | None  # when the first ready row took its place
    newest: float | None
    full: bool  # there may be enough ready rows for a whole batch
    lost: bool  # a call's worker is gone
    resume_at: float | None
    suspect_tick: int | None  # of the suspect that failed longest ago
    overdue_at: float | None


class Mode(NamedTuple):
    draining: bool = False
    give_up: bool = False
    started_at: float = 0


class Move(NamedTuple):
    at: float
    kind: Kind
    charged: bool = False  # it uses one of the scouts
    paced: bool = False  # it uses the one call that the timer allows


class Split(NamedTuple):
    scout: Batch
    rest: Batch | None
    requeued: list[int]  # members that wait for the scout's key


def plan(scope: Scope, queue: Health, handler: AnyHandler, mode: Mode, now: float) -> Move | None:
    """The scope's next move, which may lie in the future. `queue` is the handler's health."""
    if scope.lost:
        return Move(0, Kind.RECOVER)
    health = scope.health
    if _is_limited(scope, queue, handler, mode):
        moves = _limited_moves(scope, queue, handler, mode, now)
    else:
        moves = _free_moves(scope, handler, mode, now)
    if scope.overdue_at is not None:
        moves.append(Move(scope.overdue_at, Kind.OVERDUE, paced=mode.draining))
    paused_until = max(health.paused_until, queue.paused_until)
    if not moves or (mode.draining and paused_until > now):
        return None
    if mode.draining:  # a drain waits for retries, but not for timers
        moves = [move for move in moves if not move.paced or move.at <= mode.started_at]
    move = min(moves, key=lambda move: max(move.at, now), default=None)
    return move and move._replace(at=max(move.at, paused_until))


def _free_moves(scope: Scope, handler: AnyHandler, mode: Mode, now: float) -> list[Move]:
    health = scope.health
    moves = []
    if scope.oldest is not None:
        moves.append(Move(ripe_at(scope, handler, mode, now), Kind.FRESH))
        if health.scouting:
            moves.append(Move(moves[0].at, Kind.SCOUT))
    if scope.resume_at is not None:
        moves.append(Move(scope.resume_at, Kind.RESUME))
    tick = scope.suspect_tick
    proven = tick is not None and (tick <= health.proof or mode.give_up)
    if proven:
        moves.append(Move(0, Kind.SUSPECT))
    if len(moves) > 1:
        following = _TURNS.index(health.turn) + 1
        moves.sort(key=lambda move: (_TURNS.index(move.kind) - following) % len(_TURNS))
    if tick is not None and not proven:
        moves.append(Move(health.next_try, Kind.RECHECK, paced=True))
    return moves


def _limited_moves(
    scope: Scope, queue: Health, handler: AnyHandler, mode: Mode, now: float
) -> list[Move]:
    health = scope.health
    shared = _queue_is_limited(scope, queue, handler)
    if scope.oldest is None and scope.resume_at is None:
        at = max(health.next_try, queue.next_try if shared else 0)
        return [] if scope.suspect_tick is None else [Move(at, Kind.RECHECK, paced=True)]
    allowed = SCOUTS_FOR_NEW_MESSAGES if _has_new_message(scope) else SCOUTS
    timers = []
    if health.failures >= _free_calls(handler) and health.scouts >= allowed:
        timers.append(health.next_try)
    if _tries(health) < 2:
        allowed = SCOUTS_FOR_UNSCOUTED_SCOPES
    untroubled = not (health.failures or _tries(health))
    if shared and queue.scouts >= (SCOUTS_FOR_UNFAILED_SCOPES if untroubled else allowed):
        timers.append(queue.next_try)
    kind, at = Kind.SCOUT, 0 if scope.oldest is not None else scope.resume_at or 0
    if untroubled and len(queue.failing) < MANY_SCOPES and scope.oldest is not None:
        kind, at = Kind.FRESH, ripe_at(scope, handler, mode, now)  # others' trouble is not its own
    return [Move(max([at, *timers]), kind, charged=not timers, paced=bool(timers))]


def ripe_at(scope: Scope, handler: AnyHandler, mode: Mode, now: float) -> float:
    """When the scope's ready rows have waited long enough."""
    assert scope.oldest is not None
    clock_went_back = scope.oldest > now + 1
    return 0 if scope.full or mode.draining or clock_went_back else scope.oldest + handler.max_wait


def is_rationed(queue: Health, handler: AnyHandler) -> bool:
    """Whether the handler's scopes compete for few calls, in `scouting_order`."""
    return len(queue.failing) > 1 and queue.failures >= _free_calls(handler)


def scouting_order(scope: Scope) -> tuple[float, float]:
    """The scope that was tried longest ago, and of those never tried, the newest."""
    return scope.health.next_try, -(scope.oldest or 0)


def scouts_newest(scope: Scope, move: Move) -> bool:
    """Whether this scout takes the newest message, or one at random."""
    return _tries(scope.health) % 2 == 0 or (_has_new_message(scope) and not move.paced)


def split_scout(batch: Batch, keys: dict[int, str], newest: bool, random: Random) -> Split:
    """Take one item out of a batch that has failed. One that was only paused is never split."""
    items = batch.items
    if len(items) == 1 or not (batch.failures or batch.probing):
        return Split(batch, None, [])
    pick = len(items) - 1 if newest else random.randrange(len(items))
    for earlier in reversed(range(pick if keys else 0)):  # a key's first item goes first
        if {keys[s] for s in items[earlier] if s in keys} & {keys.get(s) for s in items[pick]}:
            pick = earlier
    behind = followers(items[pick + 1 :], items[pick], keys)
    rest = replace(batch, items=without(items, items[pick] + behind), whole=False)
    if pick < batch.failed:  # the bad item may be leaving
        rest = replace(rest, failed=0, stride=max(1, batch.failed // 2))
    scout = Batch(batch.root, [items[pick]], whole=False, solo=batch.solo)
    return Split(scout, rest if rest.items else None, behind)


def began(scope: Scope, queue: Health, move: Move, now: float) -> tuple[Health, Health]:
    """The scope's and the handler's health once the move's call has been leased."""
    health = scope.health
    if move.kind in _TURNS:
        health = replace(health, turn=move.kind)
    if move.charged:
        health = replace(health, scouts=health.scouts + 1)
        queue = replace(queue, scouts=queue.scouts + 1)
    if move.kind is Kind.SCOUT and scouts_newest(scope, move):
        health = replace(health, newest_tried=max(health.newest_tried, scope.newest or 0))
    if move.paced and move.kind is not Kind.OVERDUE:
        health, queue = _pace(health, now), _pace(queue, now)
    return health, queue


def _pace(health: Health, now: float) -> Health:
    health = replace(health, paced=health.paced + 1)
    return replace(health, next_try=now + _interval(health))


def _interval(health: Health) -> float:
    if 1 < len(health.failing) < MANY_SCOPES:  # a few scopes each keep a try in 15 s
        return MAX_BACKOFF / len(health.failing)
    return min(2.0 ** min(health.paced, 10), MAX_BACKOFF)


def ended(
    health: Health,
    queue: Health,
    lease: Lease,
    verdict: Verdict,
    handler: AnyHandler,
    mode: Mode,
    now: float,
) -> tuple[Health, Health]:
    """The scope's and the handler's health after a call. A failure also stamps what it leaves."""
    if verdict.pause is not None:
        until = now + verdict.pause
        health = replace(health, turn=Kind.FRESH, paused_until=max(health.paused_until, until))
        if verdict.pause_all:
            queue = replace(queue, paused_until=max(queue.paused_until, until))
    if verdict.signal in (Signal.PASSED, Signal.RECOVERED):
        health = replace(health, proof=max(health.proof, lease.tick))
        health = replace(_passed(health, lease, verdict), scouting=lease.kind is Kind.SCOUT)
        return health, _passed(queue, lease, verdict)
    if verdict.error is None or verdict.pause is not None:
        return health, queue
    scouting = health.scouting and lease.kind is not Kind.SCOUT
    health = replace(health, tick=health.tick + 1, scouting=scouting)
    for batch in verdict.batches:
        batch.tick, batch.by_chance = health.tick, health.failures < CHANCE_RUN
    if verdict.signal is not Signal.FAILED or not _is_paced(handler, mode):
        return health, queue
    if lease.scope not in queue.failing and len(queue.failing) < MANY_SCOPES:
        queue = replace(queue, failing=[*queue.failing, lease.scope])
    queue = _failed(queue, lease, now, len(queue.failing) >= MANY_SCOPES)
    if lease.kind is not Kind.RECHECK:
        health = _failed(health, lease, now, True)
    # With few scopes, the handler's count of scouts is what runs out.
    spent = lease.kind is Kind.SCOUT and queue.scouts >= SCOUTS and _tries(health) >= 2
    return replace(health, down=health.down or spent), queue


def _passed(health: Health, lease: Lease, verdict: Verdict) -> Health:
    flakiness = health.flakiness * (1 - FLAKE_WEIGHT)
    if verdict.signal is Signal.RECOVERED:
        by_chance = lease.batch.by_chance
        flakiness = flakiness + FLAKE_WEIGHT if by_chance else max(flakiness, FLAKE_WEIGHT)
    return Health(
        tick=health.tick,
        proof=health.proof,
        flakiness=flakiness if flakiness > NEGLIGIBLE_FLAKINESS else 0,
        paused_until=health.paused_until,
        turn=health.turn,
        error=health.error,
    )


def _failed(health: Health, lease: Lease, now: float, may_be_down: bool) -> Health:
    down = may_be_down and lease.kind is Kind.SCOUT and health.scouts >= SCOUTS
    # A paced call set the timer as it began, so that slow failures do not stretch the pace.
    next_try = health.next_try if health.paced else now + _interval(health)
    return replace(
        health, failures=health.failures + 1, down=health.down or down, next_try=next_try
    )


def _is_paced(handler: AnyHandler, mode: Mode) -> bool:
    return handler.probe.method is Method.BISECT and not mode.give_up


def _is_limited(scope: Scope, queue: Health, handler: AnyHandler, mode: Mode) -> bool:
    if not (scope.health.failures or queue.failures) or not _is_paced(handler, mode):
        return False
    own = scope.health.failures >= _free_calls(handler)
    return own or _queue_is_limited(scope, queue, handler)


def _queue_is_limited(scope: Scope, queue: Health, handler: AnyHandler) -> bool:
    return queue.failures >= _free_calls(handler) and queue.failing != [scope.name]


def _tries(health: Health) -> int:
    return health.scouts + health.paced


def _has_new_message(scope: Scope) -> bool:
    return scope.newest is not None and scope.newest > scope.health.newest_tried


def _free_calls(handler: AnyHandler) -> int:
    """Fewer where calls run at once, but enough to reach poison in the first place."""
    attempts = max([handler.probe.attempts, *(len(rule.delays) + 1 for rule in handler.rules)])
    return max(FREE_CALLS + 1 - handler.concurrency, attempts + handler.size.bit_length() + 2)
