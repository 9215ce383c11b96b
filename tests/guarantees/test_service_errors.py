"""Real clients' errors decide which messages die, with no rule to explain them."""

import pytest

from tests.support import clients
from tests.support.trouble import Trial, shard_down

MINUTE = 60


def raising(error):
    """Gives the error with no traceback, which would otherwise grow with every raise."""
    return lambda: error.with_traceback(None)


def dead_after_90_minutes_of(error):
    with Trial(shard_down(10, 90 * MINUTE), error=raising(error)) as trial:
        trial.stream(1 / MINUTE, 90 * MINUTE)
        trial.finish(within=120 * MINUTE)
        assert len(trial.handled_at) + len(trial.dead) == len(trial.sent_at)
        return len(trial.dead)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (clients.ses, "Throttling"),
        (clients.dynamodb, "ProvisionedThroughputExceededException"),
        (clients.grpc_call, "UNAVAILABLE"),
        (clients.google_grpc, "ABORTED"),
        (clients.stripe_call, 429),
        (clients.smtp, 450),
        (clients.elastic_bulk, 429),
        (clients.redis_set, "READONLY"),
    ],
)
def test_none_dies_when_one_in_ten_fails_for_90_minutes(make, code):
    assert dead_after_90_minutes_of(make(code)) == 0


def test_the_same_trouble_kills_if_its_error_does_not_look_transient():
    assert dead_after_90_minutes_of(clients.smtp(550)) > 0


@pytest.mark.parametrize(
    ("make", "refusal", "throttling"),
    [
        (clients.ses, "InvalidParameterValue", "Throttling"),
        (clients.smtp, 550, 450),
        (clients.grpc_call, "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_bad_message_dies_while_others_are_sometimes_throttled(make, refusal, throttling):
    refused, throttled = raising(make(refusal)), raising(make(throttling))

    def error():
        return refused() if any(job.bad for job in trial.calls[-1].jobs) else throttled()

    def busy(now, jobs):
        return now % (10 * MINUTE) > 9 * MINUTE - 1

    with Trial(busy, error=error) as trial:
        trial.stream(1 / MINUTE, 115 * MINUTE, bad={3})
        assert any(not call.passed and not call.jobs[0].bad for call in trial.calls)
        assert len(trial.dead) == 1
        assert set(trial.sent_at) - set(trial.handled_at) == {3}
