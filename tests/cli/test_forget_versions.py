from uuid import UUID

import pytest

from tests.support.messages import Job, Spy

KEYS = ["7", 7, "k", UUID(int=10)]


@pytest.mark.parametrize(
    ("options", "run_again"),
    [("", [0, 1, 2, 3]), ("--key 7", [0, 1]), (f"--key {KEYS[3]}", [3]), ("--tenant zeta", [])],
)
def test_it_forgets_the_keys_that_are_spelled_so(shop, cli, options, run_again):
    spy = Spy(coalesce_by=lambda job: KEYS[job.n % 10], version_by=lambda job: job.n)
    app = shop(spy.handler)
    app.publish_many(map(Job, range(10, 14)), tenant="acme")
    app.drain()
    assert (
        f"Forgot {len(run_again)} version" in cli(f"forget-versions shop:app work {options}").stdout
    )
    app.publish_many(map(Job, range(4)), tenant="acme")
    app.drain()
    assert spy.handled[4:] == run_again


def test_it_names_the_queues_that_there_are(shop, cli):
    shop(Spy().handler)
    assert "There are: 'work'" in cli("forget-versions shop:app wrok", code=1).stderr
