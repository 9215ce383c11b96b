"""`THRESHER_SEED=123 pytest tests/simulation` plays one world again."""

import logging
import os
from contextlib import closing

import pytest

from tests.simulation.world import World

SEEDS = range(10_000 if os.environ.get("THRESHER_SOAK") else 100)
if "THRESHER_SEED" in os.environ:
    SEEDS = [int(os.environ["THRESHER_SEED"])]
GROUPS = min(len(SEEDS), 10)


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_no_message_is_lost_doubled_reordered_or_wrongly_killed(group, caplog):
    caplog.set_level(logging.CRITICAL, "thresher")
    for seed in SEEDS[group::GROUPS]:
        world = World(seed)
        try:
            with closing(world.app):
                world.play()
        except Exception as error:
            error.add_note(f"To play this world again, set THRESHER_SEED={seed}.")
            raise
        assert len(world.fates) == len(world.messages) > 0
