"""What a worker spends on looking through its scopes."""

import pytest

from tests.support.messages import Job
from tests.support.stepper import PER_ROW
from tests.support.trouble import Trial
from thresher.stores.queue import scan


@pytest.mark.parametrize("priority", [0, 1])
def test_thousands_of_scopes_with_nothing_due_take_a_small_share_of_the_time(monkeypatch, priority):
    page, swept = scan.page, []

    def counted(*arguments):
        scopes = page(*arguments)()
        swept.extend(scopes)
        return lambda: scopes

    monkeypatch.setattr(scan, "page", counted)
    with Trial(size=5, max_wait=3600, latency=0.002) as trial:
        trial.app.publish_many(
            [Job(-n) for n in range(1, 3000)], tenant=lambda job: str(job.n), priority=-priority
        )
        trial.stream(100, 3, tenant="busy")
        assert len(swept) * PER_ROW < 0.3 * trial.now
        trial.run(1)
        assert trial.longest_wait() < 0.3
