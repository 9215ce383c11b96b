"""An old release's batches keep their stage, and all that was known in it."""

import pytest

from thresher.core.policy.state import Probing, Retrying
from thresher.stores.queue import batches, leases


def stored(app, name):
    with app.runtime.database.read() as tx:
        return [one.batch for one in batches.of_queue(tx, name)]


def leased(app, name):
    with app.runtime.database.read() as tx:
        return [batch for lease in leases.of_queue(tx, name) for batch in lease.calls]


@pytest.mark.parametrize("history", ["format-1", "format-2"])
def test_each_batch_keeps_its_stage(old):
    app = old.open()
    [retry], [probe] = stored(app, "retrying"), stored(app, "probing")
    assert retry.retrying.failures == 1
    assert probe.probing.failed > 0
    assert [batch.suspect for batch in stored(app, "lone_suspect")] == [True]
    assert [(batch.suspect, batch.count) for batch in leased(app, "leased_suspect")] == [(True, 1)]
    [step] = leased(app, "leased_probe_step")
    # Format 1 halved what had failed, where format 2 was testing all the items again.
    assert step.count == (step.probing.failed // 2 if old.format == 1 else len(step.items))
    assert {(b.stage, b.count == len(b.items)) for b in leased(app, "leased")} == {
        (Retrying(), True)
    }


@pytest.mark.parametrize("history", ["format-2"])
def test_a_batch_keeps_what_only_format_2_knew(old):
    app = old.open()
    assert stored(app, "retrying_by_rule")[0].stage == Retrying(1, by_rule=True, unchanged=True)
    probe = stored(app, "probing")[0].stage
    assert probe == Probing(probe.failed, probe.passed, retest=True, tentative=True)
    assert probe.passed > 0
    for name, awaits_a_pass in {"lone_suspect": True, "singled_out_suspect": False}.items():
        [batch] = stored(app, name)
        [item] = batch.suspicions.values()
        assert item.failures == 1
        assert batch.dead_at == pytest.approx(app.status()[name].dead_at.timestamp(), abs=0.001)
        assert batch.stage.soon_at > 0
        assert batch.stage.pass_at == (batch.stage.soon_at if awaits_a_pass else None)
