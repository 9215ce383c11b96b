"""Every delivery guarantee at once, on eight real workers that are far from a troubled store.

The seed fixes the traffic and the trouble, though not how the processes interleave. Set
THRESHER_SEED to choose it.
"""

import os
import random
import time
from collections import Counter
from itertools import pairwise

import pytest

from tests.support.ledger.audit import audit
from tests.support.ledger.cluster import Cluster
from tests.support.ledger.records import Ledger
from tests.support.ledger.traffic import Traffic
from tests.support.ledger.workload import LEASE, QUEUES

SOAK = bool(os.environ.get("THRESHER_SOAK"))
ROUNDS = 8 if SOAK else 1
PATIENCE = 40  # for the queues to empty, once a round's trouble is over


def run(project, seed):
    ledger, chance = Ledger(), random.Random(seed)

    def strike():
        for act in chance.sample([cluster.kill, cluster.stop], 2):
            time.sleep(chance.uniform(0.2, 0.6))
            act()

    def trouble():
        with cluster.one_frozen():
            thaw_at = time.monotonic() + chance.uniform(1.3, 1.8) * LEASE
            strike()
            time.sleep(max(0, thaw_at - time.monotonic()))
        for going_back in chance.sample([cluster.restore, cluster.failover], 2):
            with going_back():
                time.sleep(chance.uniform(0.3, 1))
            strike()

    with Cluster(ledger, project, chance) as cluster:
        cluster.start()
        traffic = Traffic(ledger, cluster)
        for _ in range(ROUNDS):
            with traffic.flowing(chance.random()):
                trouble()
            # The next round's trouble might free a message that is stuck, and so hide it.
            if not (drained := cluster.drains(PATIENCE)):
                break
        cluster.finish()
    return ledger, drained


@pytest.mark.soak
def test_durable_never_stale_fenced_and_atomic_through_kills_restores_and_failovers(project):
    seed = int(os.environ.get("THRESHER_SEED", random.randrange(2**32) if SOAK else 0))
    print(f"THRESHER_SEED={seed}. The workers' calls and their log are in {project.path}.")
    ledger, drained = run(project, seed)
    calls = Counter(call.queue for call in ledger.calls)
    print(len(ledger.messages), "messages;", calls, Counter(act.kind for act in ledger.acts))
    breaches = audit(ledger)
    assert not breaches, "\n".join([f"THRESHER_SEED={seed}", *breaches[:40]])
    assert not [line for line in project.lines("log") if "The worker has stopped" in line]
    assert drained, f"messages were still pending after {PATIENCE} s"
    assert calls.keys() == set(QUEUES)
    revived = [
        era.first.states.keys() - old.last.states.keys() for old, era in pairwise(ledger.eras)
    ]
    assert any(revived), "no step back undid a settlement"
