"""The ledger's audit excuses what a strike or a step back may cause, and nothing else."""

import pytest

from tests.support.ledger.audit import audit
from tests.support.ledger.records import Act, Call, Census, Era, Ledger, Member, Message


def story(calls, published=(("a", 1), ("b", 2)), queue="ordered", revived=None, acts=(), rows=()):
    """The guarantees that it breaks. A call is its start, its worker and its messages, and passes.

    All messages share a key. With `revived`, the store goes back at 50 to what it held at 10.
    """
    ledger = Ledger(acts=list(acts))
    for id, at in published:
        ledger.messages[id] = Message(id, queue, "key", None)
        ledger.acts.append(Act("publish", id, at, at + 0.1))
    for at, worker, *ids in calls:
        members = [Member(id, "key", 1, [id, None, {"of": id}, 0]) for id in ids]
        its_queue = "receipts" if "/" in ids[0] else queue
        ledger.calls.append(
            Call(str(at), worker, its_queue, None, ids, members, at, at + 0.5, True)
        )
    ledger.eras = [Era(0, Census(0, 0, {}, []), Census(99, 100, {}, list(rows)))]
    if revived is not None:
        ledger.eras[0].last, ledger.eras[0].ended = Census(48, 49, {}, []), 50
        first = Census(10, 11, dict.fromkeys(revived, "waiting"), [])
        ledger.eras.append(Era(50, first, Census(99, 100, {}, [])))
    return {breach.partition(":")[0] for breach in audit(ledger)}


KILL = [Act("kill", 1, 5.6, 5.7)]
EARLY_AND_LATE = [("a", 1), ("b", 20)]
BOOK = {"queue": "book", "published": [("a", 1)]}

STORIES = {
    "in order": ([(5, 1, "a"), (6, 2, "b")], {}, set()),
    "lost": ([(5, 1, "a")], {}, {"Durable"}),
    "out of order": ([(5, 1, "b"), (6, 2, "a")], {}, {"Never stale"}),
    "out of order in a call": ([(5, 1, "b", "a")], {}, {"Never stale"}),
    "published at once": ([(5, 1, "b", "a")], {"published": [("a", 1), ("b", 1.05)]}, set()),
    "a key in two calls": ([(5, 1, "a"), (5.2, 2, "b")], {}, {"Never stale"}),
    "repeated": ([(5, 1, "a"), (6, 2, "a", "b")], {}, {"Durable"}),
    "repeated after a kill": ([(5, 1, "a", "b"), (9, 2, "a", "b")], {"acts": KILL}, set()),
    "repeated after another's kill": ([(5, 3, "a"), (9, 2, "a", "b")], {"acts": KILL}, {"Durable"}),
    "revived": ([(20, 1, "a", "b"), (60, 1, "a", "b")], {"revived": "ab"}, set()),
    "revived and not run": ([(20, 1, "a", "b"), (60, 1, "a")], {"revived": "ab"}, {"Durable"}),
    "not revived": ([(20, 1, "a", "b"), (60, 1, "a")], {"revived": "a"}, {"Durable"}),
    "revived from too long ago": ([(3, 1, "a", "b"), (60, 1, "b")], {"revived": "b"}, {"Durable"}),
    "published too late to be revived": (
        [(21, 1, "a", "b"), (60, 1, "a")],
        {"revived": "a", "published": EARLY_AND_LATE},
        set(),
    ),
    "run though it was not revived": (
        [(21, 1, "a", "b"), (60, 1, "a", "b")],
        {"revived": "a", "published": EARLY_AND_LATE},
        {"Durable"},
    ),
    "booked": ([(5, 1, "a"), (6, 1, "a/5")], {**BOOK, "rows": [("a", "5")]}, set()),
    "no row": ([(5, 1, "a"), (6, 1, "a/5")], BOOK, {"Atomic"}),
    "no follow-up": ([(5, 1, "a")], {**BOOK, "rows": [("a", "5")]}, {"Atomic"}),
    "settled twice": (
        [(5, 1, "a"), (9, 2, "a"), (10, 2, "a/5", "a/9")],
        {**BOOK, "acts": KILL, "rows": [("a", "5"), ("a", "9")]},
        {"Atomic", "Fenced"},
    ),
}


@pytest.mark.parametrize(("calls", "options", "broken"), STORIES.values(), ids=STORIES)
def test_the_audit_names_the_guarantees_that_a_story_breaks(calls, options, broken):
    assert story(calls, **options) == broken
