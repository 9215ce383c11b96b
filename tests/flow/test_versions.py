"""Versions of several kinds, and forgetting them."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.support.messages import Job, Spy, by_key, dead, poisoning
from thresher.core.versions import encode_version, rank
from thresher.stores.admin.move import move

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
LATER = datetime(2026, 1, 1, 13, tzinfo=UTC)


def with_versions(*versions, act=lambda items: None, **options):
    """Job number n has the nth version."""
    return Spy(act, coalesce_by=by_key, version_by=lambda job: versions[job.n], **options)


def one_by_one(app, *numbers, key="k", **options):
    for n in numbers:
        app.publish(Job(n, key), **options)
        app.drain()


@pytest.mark.parametrize("coalesced", [True, False])
@pytest.mark.parametrize(
    ("versions", "winner"),
    [
        ([(2, 0), (1, 99)], 0),
        ([(1, 9), (1, 10)], 1),
        ([(1, 2, 1), (1, 2)], 0),
        ([(NOON, 2), (NOON, 1)], 0),
        ([NOON, 1], 1),
        ([10**30, NOON], 1),
        ([500, (1, 1)], 1),
        ([(NOON, 1), (1, 1)], 1),
        ([(1, 1), 0], 1),
        ([LATER, NOON, 7, 6], 2),
    ],
)
def test_the_highest_of_one_kind_wins_and_of_two_kinds_the_later(
    make_app, versions, winner, coalesced
):
    spy = with_versions(*versions)
    app = make_app(spy.handler)
    if coalesced:
        app.publish_many(Job(n, "k") for n in range(len(versions)))
        app.drain()
    else:
        one_by_one(app, *range(len(versions)))
    assert (spy.handled[-1], app.status()["work"].pending) == (winner, 0)


def test_a_version_that_is_beaten_in_its_own_kind_does_not_win_by_coming_last(make_app):
    spy = with_versions(LATER, 1, NOON)
    app = make_app(spy.handler)
    app.publish_many(Job(n, "k") for n in range(3))
    app.drain()
    assert spy.handled == [1]


def test_versions_are_stored_as_format_2_stored_them():
    stored = {"1767268800000000e-6": NOON, "7": 7, "1e-06": 1e-6, "1E-16": Decimal("1e-16")}
    assert {encode_version(version): version for version in stored.values()} == stored
    assert [rank(text).kind for text in stored] == ["t", "n", "n", "n"]


@pytest.mark.parametrize("versions", [(NOON, 1), (1, NOON)])
@pytest.mark.parametrize("newer", ["handled", "pending", "dead"])
def test_a_replay_does_not_beat_a_later_message_of_another_kind(make_app, versions, newer):
    act, refused = poisoning(0, *[1] * (newer == "dead"))
    spy = with_versions(*versions, act=act)
    app = make_app(spy.handler)
    one_by_one(app, 0, id="older")
    app.publish(Job(1, "k"))
    if newer != "pending":
        app.drain()
    refused.clear()
    assert app.dead_letters.replay(ids=["older"]) == 0
    app.dead_letters.replay()
    app.drain()
    assert (spy.handled, dead(app)) == ([1], [] if newer == "dead" else [0])


def test_a_letter_is_replayed_after_an_earlier_message_of_another_kind(make_app):
    act, refused = poisoning(1)
    spy = with_versions(NOON, 1, act=act)
    app = make_app(spy.handler)
    one_by_one(app, 0, 1)
    refused.clear()
    assert app.dead_letters.replay() == 1
    app.drain()
    assert spy.handled == [0, 1]


@pytest.mark.parametrize("first", ["old", "new"])
def test_a_move_keeps_the_later_of_two_kinds(open_app, shared_url, clock, first):
    spies = {name: with_versions(NOON, 7, 6, name=name) for name in ("old", "new")}
    apps = {name: open_app(shared_url, spy.handler, clock=clock) for name, spy in spies.items()}
    for n, name in enumerate(sorted(apps, key=lambda name: name != first)):
        one_by_one(apps[name], n)
        clock.advance(1)
    move(apps["new"].runtime.store, "old", spies["new"].handler, force=False)
    one_by_one(apps["new"], 2)
    assert 2 not in spies["new"].handled


@pytest.mark.parametrize(
    ("chosen", "run_again"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"tenant": "a"}, {1, 2}),
        ({"key": ("k", 0)}, {0, 2, 4}),
        ({"tenant": "a", "key": ("k", 1)}, {1}),
        ({"tenant": "%"}, set()),
    ],
)
def test_forgotten_versions_let_lower_ones_run(make_app, chosen, run_again):
    options = {
        "coalesce_by": lambda job: ("k", job.n % 2),
        "group_by": lambda job: job.n % 10 if job.n % 10 > 1 else None,
        "version_by": lambda job: job.n,
    }
    spy, other = Spy(**options), Spy(name="other", **options)
    app = make_app(spy.handler, other.handler)

    def run(numbers):
        app.publish_many(
            map(Job, numbers), tenant=lambda job: [None, "a", "a", "ab", "é"][job.n % 10]
        )
        app.drain()

    run(range(10, 15))
    assert app.forget_versions(spy.handler, **chosen) == len(run_again)
    run(range(5))
    assert (set(spy.handled[5:]), other.handled[5:]) == (run_again, [])
