"""Holds what status says of a queue against what the world knows to be so."""

from thresher.core.policy.breaker import FREE_FAILURES, MIN_WAIT
from thresher.core.policy.state import Role

# These are true of a queue whose messages all move, too, so they excuse no wait.
ASIDES = {"delay", "schedule", "priority"}
# The longest that new batches are put off after failures, before the breaker opens.
BRIEF = FREE_FAILURES * MIN_WAIT


def check_account(world, worker):
    """For when the worker has looked and found nothing to take."""
    status, now = world.app.status()["work"], world.clock.monotonic()
    causes = {finding.cause for finding in status.account}
    is_between_calls = worker.dispatcher.next_at < world.settled_at + BRIEF
    if (status.oldest_age or 0) > 60 and status.waiting + status.retrying and not is_between_calls:
        assert causes - ASIDES, f"messages are not moving, and nothing says why: {status}"
    live = {one.id for one in status.workers}
    held = [call for one in world.workers for call in one.dispatcher.calls()]
    kinds = {w.context.mode.role for w in world.workers if w.context.id in live}
    stored = {id for (id,) in world.connection.execute("SELECT id FROM thresher_leases")}
    held, has_leases = [call for call in held if call.lease.id in stored], bool(stored)
    facts = {
        "no_worker": kinds <= {Role.APART},
        "lost_worker": has_leases,
        "busy": has_leases,
        "long_call": has_leases,
        "key": world.keying,
        "deferred": world.put_off & world.pending,
        "delay": world.delayed & world.pending,
        "paused": world.has_had_detours or getattr(world, "paused", None),
        "down": world.called,
        "degraded": world.called,
        "retry": status.retrying or world.called,
        "stranded": False,
        "late_schedule": False,
    }
    for finding in status.account:
        assert facts.get(finding.cause, True), f"it is not so: {finding}"
    if status.state == "ok" and status.waiting and not world.jumps:
        # A call that status does not mention cannot be all that a minute's wait is down to.
        ages = [now - world.leased_at[call] for call in held if call in world.leased_at]
        is_held_up = ages and min(ages) > 61 and status.running
        assert not is_held_up or causes & {"long_call", "lost_worker", "busy"}
