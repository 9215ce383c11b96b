"""`thresher history`, `thresher bundles`, and the filters that came with them."""

import json

import pytest

import thresher
from tests.support.messages import Job, Spy, jobs
from tests.support.working import working


@pytest.fixture
def app(shop):
    app = shop(Spy(order_by=lambda job: job.n % 2 or "0x").handler)
    app.publish_many(jobs(5, bad=[4]), id=lambda job: f"j{job.n}", bundle=thresher.Bundle("b"))
    return app


def test_history_lists_the_newest_and_takes_the_filters(app, cli):
    assert cli("history list shop:app").stdout == "No ended messages match.\n"
    app.drain(give_up=True)
    listed = cli("history list shop:app --limit 1").stdout
    assert "4 work handled" in " ".join(listed.split())
    assert "The newest 1 of 5" in listed
    for filters, ids in [("--key 1", "31"), ("--fate dead --bundle b", "4"), ("j0 --key 0x", "0")]:
        found = json.loads(cli(f"history list shop:app --json {filters}").stdout)
        assert [one["id"] for one in found["messages"]] == [f"j{n}" for n in ids]


def test_messages_and_letters_take_key_and_bundle(app, cli):
    assert json.loads(cli("messages list shop:app --json --key 1 --bundle b").stdout)["count"] == 2
    app.drain(give_up=True)
    assert json.loads(cli("dead list shop:app --json --key 0x --bundle b").stdout)["count"] == 1
    assert json.loads(cli("dead list shop:app --json --bundle c").stdout)["count"] == 0


def test_show_says_how_a_message_ended(app, cli):
    app.messages.discard(ids=["j1"])
    app.drain(give_up=True)
    assert "In work, j0 was handled at" in cli("messages show shop:app j0").stdout
    assert "j1 was discarded at" in cli("messages show shop:app j1").stdout
    assert "thresher dead show" in cli("messages show shop:app j4").stdout
    assert "never published" in cli("messages show shop:app j9", code=1).stderr


def test_bundles_list_show_and_wait(app, cli):
    assert "b 0% 5 5 0 0 0 -" in " ".join(cli("bundles list shop:app --unfinished").stdout.split())
    assert "still has 5 of 5" in cli("bundles wait shop:app b --timeout 0", code=1).stderr
    app.drain(give_up=True)
    assert cli("bundles list shop:app --unfinished").stdout == "No bundles match.\n"
    assert json.loads(cli("bundles show shop:app b --json").stdout)["dead"] == 1
    ended = cli("bundles wait shop:app b").stdout
    assert ended == "The bundle b has ended: 4 handled, 1 dead, 0 discarded.\n"
    assert "no bundle 'c'" in cli("bundles show shop:app c", code=1).stderr


def test_publish_makes_a_bundle_and_waits(shop, open_app, shared_url, cli):
    shop(Spy().handler)
    lines = '{"n": 1}\n{"n": 2}\n'
    assert "--wait needs --bundle" in cli("publish shop:app Job --wait", code=2).stderr
    with working(open_app(shared_url, Spy(max_wait=0).handler)):
        result = cli("publish shop:app Job --bundle b --wait --json", input=lines)
    assert json.loads(result.stdout)["bundle"]["handled"] == 2
    again = cli("publish shop:app Job --bundle b", input=lines, code=1)
    assert "already a bundle 'b'" in again.stderr


def test_status_tells_of_deferred_messages(shop, cli):
    @thresher.handler
    def work(job: Job, outcome: thresher.Outcome):
        outcome.defer(60)

    app = shop(work)
    app.publish_many(jobs(3))
    app.drain()
    assert "work: The handler has deferred 3 messages, the first" in cli("status shop:app").stdout
