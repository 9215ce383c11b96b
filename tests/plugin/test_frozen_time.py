"""The harness in a test that freezes time after its fixtures are set up."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import freezegun
import pytest
import time_machine

import thresher

DAY = timedelta(days=1)
PAST, FUTURE = datetime(2025, 3, 1, tzinfo=UTC), datetime(2125, 3, 1, tzinfo=UTC)

pytestmark = pytest.mark.parametrize(
    "freeze",
    [partial(freezegun.freeze_time, real_asyncio=True), partial(time_machine.travel, tick=False)],
    ids=["freezegun", "time-machine"],
)


@dataclass
class Reminder:
    number: int


@thresher.batch(max_wait=1)
def remind(reminders: list[Reminder]): ...


@pytest.mark.parametrize("moment", [PAST, FUTURE], ids=["past", "future"])
def test_the_clock_starts_at_the_frozen_time(harness, freeze, moment):
    test = harness(remind)
    with freeze(moment):
        asyncio.run(test.app.publish_async(Reminder(1), at=moment + DAY))
        assert test.now == moment
        assert test.drain().handled == 0
        assert test.advance(DAY - timedelta(seconds=2)).handled == 0
        assert test.advance(4).handled == 1
        assert test.calls[0].members[0].sent_at == moment


@pytest.mark.parametrize("moment", [PAST, FUTURE], ids=["past", "future"])
def test_at_waits_as_long_if_a_fixture_has_started_the_clock(harness, freeze, moment):
    test = harness(remind)
    test.publish(Reminder(0))
    with freeze(moment):
        test.publish(Reminder(1), at=moment + DAY)
        assert test.advance(2).handled == 1
        assert test.advance(DAY - timedelta(seconds=4)).handled == 0
        assert test.advance(4).handled == 1


def test_a_test_may_move_both_times_together(harness, freeze):
    test = harness(remind)
    with freeze(PAST):
        assert test.now == PAST
    with freeze(PAST + DAY):
        test.advance(DAY)
        test.publish(Reminder(1), at=PAST + 2 * DAY)
        assert test.advance(DAY - timedelta(seconds=2)).handled == 0
        assert test.advance(4).handled == 1
