import pytest

from tests.support.messages import Spy
from thresher.core.policy import pacing, throttling
from thresher.core.policy.state import (
    WELL,
    Batch,
    Health,
    Kind,
    Lease,
    Mode,
    Policy,
    Run,
    Scope,
    Signal,
    Throttle,
    Verdict,
)


@pytest.mark.parametrize(("kind", "wait"), [(Kind.FRESH, 4.5), (Kind.CANARY, 0)])
def test_a_canary_that_passes_after_batches_failed_sets_no_wait(kind, wait):
    """Each scope's batch may hold a bad message, and then no wait would help."""
    run = Run(since=100, failures=20, scopes=("a", "b"))
    queue = Health(run=run, throttle=Throttle(until=400, error="RuntimeError", cure=5))
    lease = Lease("id", "work", "a", kind, Batch("root", [(1,)]), [], {}, 105, WELL, queue, None)

    limit = throttling.after_pass(queue, lease, Verdict(Signal.PASSED), now=105.1)

    assert limit.wait == wait


@pytest.mark.parametrize(("now", "kind"), [(150, Kind.RESUME), (170, Kind.CANARY)])
def test_a_scope_that_is_down_sends_only_canaries_even_behind_a_limit(now, kind):
    run = Run(since=100, failures=20, tries=2)
    health = Health(run=run, throttle=Throttle(until=400, error="RuntimeError"))
    scope = Scope("a", health, oldest=90, newest=140, resume_at=0)

    assert pacing.plan(scope, WELL, Policy(Spy().handler, (), Mode()), now).kind is kind
