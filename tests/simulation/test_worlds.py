import logging
import os
from contextlib import closing

import pytest

from tests.simulation.bundles import BundleWorld
from tests.simulation.operator import OperatedWorld
from tests.simulation.quiet import QuietWorld
from tests.simulation.troubled import TroubledWorld
from tests.simulation.world import World

GROUPS = 10
MOST_SHOWN = 10


def play(kind, group, count, soak_count):
    seeds = range(soak_count if os.environ.get("THRESHER_SOAK") else count)
    if "THRESHER_SEED" in os.environ:
        seeds = [int(os.environ["THRESHER_SEED"])]
    errors = []  # a soak takes too long to show one at a time
    for seed in seeds[group::GROUPS]:
        world = kind(seed)
        try:
            with closing(world.app):
                world.play()
        except Exception as error:
            error.add_note(f"To play this world again, set THRESHER_SEED={seed}. It has {world}.")
            errors.append(error)
            if len(errors) == MOST_SHOWN:
                break
    if errors:
        raise ExceptionGroup(f"{len(errors)} worlds failed", errors)


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "thresher")


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_no_message_is_lost_doubled_reordered_or_wrongly_killed(group):
    play(World, group, 100, 10_000)


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_trouble_kills_only_poison_and_costs_few_calls(group):
    play(TroubledWorld, group, 60, 2_000)


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_an_operator_loses_doubles_and_blocks_nothing(group):
    play(OperatedWorld, group, 40, 5_000)


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_few_tries_in_quiet_queues(group):
    play(QuietWorld, group, 100, 3_000)


@pytest.mark.soak
@pytest.mark.parametrize("group", range(GROUPS))
def test_accounted_every_message_and_bundle_ends_once_and_never_early(group):
    play(BundleWorld, group, 40, 2_000)
