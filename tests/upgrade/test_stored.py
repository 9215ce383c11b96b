"""What an old release stored, in every state, opens whole and drains in order.

`states.py` says what each queue holds. These tests use only the public interface, and no exact
time of a retry, so they hold for any later format.
"""

import ast
import json
from collections import defaultdict

import pytest

from tests.upgrade import states, views
from tests.upgrade.states import STATES, WAIT, Job, by_key

DAY = 86_400

only_format_2 = pytest.mark.parametrize("history", ["format-2"])


def numbers(found):
    """Of letters or pending messages."""
    return [json.loads(each.body)["n"] for each in found]


def wait_until(old, moment):
    old.clock.advance(moment - old.clock.now())


def without_borrowed_errors(shown):
    """0.2.0 gave a suspect's error to the healthy messages behind it, which an upgrade mends."""

    def key(message):
        return json.loads(ast.literal_eval(message["body"]))["key"]

    if not (held := {key(message) for message in shown.get("messages", ()) if message["suspect"]}):
        return shown
    clean = dict.fromkeys(["failing_since", "error_type", "error", "traceback"])
    return shown | {
        "messages": [
            message | clean if message["state"] == "waiting" and key(message) in held else message
            for message in shown["messages"]
        ]
    }


def test_it_opens_whole(old, history):
    app = old.open()
    for name, past in old.queues.items():
        shown = views.shown(app, name, old.format)
        if history == "format-1-then-2":
            # 0.2.0 counted the calls that 0.1.0 had leased as running, but listed them as retrying.
            running = [message for message in shown["messages"] if message["state"] == "running"]
            assert len(running) == past["shown"]["status"]["running"], name
            before = {message["id"]: message["state"] for message in past["shown"]["messages"]}
            for message in running:
                if before[message["id"]] == "retrying":
                    message["state"] = "retrying"
        assert shown == without_borrowed_errors(past["shown"]), name
        pending = list(app.messages.find(handler=name))
        assert {message.id: message.attempts for message in pending} == past["attempts"], name
        for message in pending:
            assert vars(message.message) in past["published"], name


def test_each_message_is_handled_once_and_each_key_in_order(old):
    app = old.open()
    for name in old.queues.keys() & {"paused", "paused_tenant"}:
        app.resume(name)
    old.outlive_leases()
    old.work(2 * 3600)

    assert {name: s.pending for name, s in app.status().items() if s.pending} == {}
    for name, past in old.queues.items():
        published = {job["n"]: Job(**job) for job in past["published"]}
        handled = past["handled"] + old.handled(name)
        dead = numbers(app.dead_letters.find(handler=name))
        assert sorted(handled + dead) == sorted(published), name
        assert len(dead) == past["shown"]["status"]["dead"], name
        for member in old.members(name):
            assert member.message == published[member.message.n], name
        if "order_by" in STATES[name].options:
            for order in by_tenant_and_key(past, handled).values():
                assert order == sorted(order), name
        elif "coalesce_by" in STATES[name].options and "version_by" not in STATES[name].options:
            newest = {member.message.key: member.message for member in old.members(name)}
            assert {job.key: job for job in old.items(name)} == newest, name
            for order in by_tenant_and_key(past, old.handled(name)).values():
                assert order == sorted(order), name


def by_tenant_and_key(past, handled):
    keys, lists = {job["n"]: job["key"] for job in past["published"]}, defaultdict(list)
    for n in handled:
        lists[past["tenants"].get(str(n)), keys[n]].append(n)
    return lists


def test_what_was_told_to_wait_still_waits_and_holds_its_key(old):
    told = ["scheduled", "retry_later", "retry_later_for_all", "retrying_by_rule", "debounced"]
    told += ["outcome_retry", "coalesced_outcome_retry"]
    told = [name for name in told if name in old.queues]
    old.open(*told)
    old.work(WAIT / 2)
    assert not old.calls
    old.work(WAIT)
    assert old.calls.keys() == set(told)


def test_a_live_lease_is_not_taken_over(old):
    """The old worker may still be in its call."""
    app = old.open("leased")
    old.work(5)
    assert not old.calls
    assert app.status()["leased"].running == 8


def test_a_message_still_expires(old):
    old.clock.advance(WAIT)
    drained = old.open("expiring").drain()
    assert (drained.handled, drained.left) == (0, 0)


def test_a_suspect_keeps_its_attempts_and_is_given_up_on_time(old):
    app = old.open("lone_suspect", act=states.refuse_bad)
    [attempts] = old.queues["lone_suspect"]["attempts"].values()
    wait_until(old, old.start + 3 * DAY - 100)
    assert app.drain().left == 1
    old.clock.advance(200)
    assert app.drain().dead == 1
    [letter] = app.dead_letters.find(handler="lone_suspect")
    assert letter.attempts > attempts > 1


@only_format_2
def test_a_suspect_that_was_singled_out_dies_when_its_retry_for_ends(old):
    """No call passes meanwhile, so only the old release's record can convict it."""
    name = "singled_out_suspect"
    app = old.open(name, act=states.refuse_bad)
    wait_until(old, old.start + 3500)
    old.work(1)
    assert not old.calls
    old.work(400)
    assert numbers(app.dead_letters.find(handler=name)) == [1]
    assert old.handled(name) == [5, 9, 13, 17]


def test_an_outage_that_goes_on_kills_nothing(old):
    names = ["down", "down_for_all_tenants"]
    app = old.open(*names, act=states.raising(ConnectionError("refused")))
    old.work(60)
    for name in names:
        status, before = app.status()[name], old.queues[name]
        assert (status.pending, status.dead) == (len(before["attempts"]), 0), name


def test_a_probe_goes_on_to_find_its_bad_message(old):
    bad = {"probing": 5, "leased_probe_step": 5, "retrying": 4}
    app = old.open(*bad, act=states.refuse_bad)
    old.outlive_leases()
    old.work(60)
    for name, n in bad.items():
        jobs = old.queues[name]["published"]
        behind = [job["n"] for job in jobs[n:] if job["key"] == jobs[n]["key"]]
        assert numbers(app.messages.find(handler=name)) == behind, name
        assert numbers(app.messages.find(handler=name, suspect=True)) == [n], name


def test_pending_and_handled_ids_still_drop_repeats(old):
    app = old.open("ids")
    for id in ("handled", "pending", "new"):
        app.publish(Job(99, id), id=id)
    old.work(WAIT)
    app.publish(Job(99, "pending"), id="pending")
    old.work(1)
    assert old.items("ids") == [Job(99, "new"), Job(1, "k0")]
    old.clock.advance(DAY)
    app.drain()
    for id in ("handled", "pending"):
        app.publish(Job(100, id), id=id)
    assert app.drain().handled == 2


def test_a_replay_skips_redacted_and_superseded_letters(old):
    app = old.open("dead_letters")
    assert app.dead_letters.replay(handler="dead_letters") == 2
    old.work(1)
    assert [(m.id, m.tenant, m.headers) for m in old.members("dead_letters")] == [
        ("plain", "a", {"by": "é"}),
        ("hidden", "a", {"by": "é"}),
    ]
    assert app.dead_letters.replay(handler="dead_letters", force=True) == 2


@only_format_2
def test_a_letter_that_the_hook_failed_to_redact_stays_hidden(old, project):
    project.env["THRESHER_STORE"] = old.url
    project.write("shop.py", "import thresher\napp = thresher.App([])")
    shown = project.thresher("dead", "show", "shop:app", "hidden", "--json")
    assert shown.returncode == 0, shown.stderr
    assert [(x["hidden"], x["body"]) for x in json.loads(shown.stdout)] == [(True, None)]


@only_format_2
def test_priorities_are_kept(old):
    old.open("priorities")
    old.work(1)
    assert old.handled("priorities") == [5, 2, 6, 0, 1, 3, 4]


@only_format_2
def test_a_new_priority_takes_the_old_rows_of_its_key_along(old):
    app = old.open("ordered", changed={"size": 1})
    app.publish(Job(99, "k3"), priority=9)
    old.work(1)
    assert old.handled("ordered")[:4] == [31, 35, 39, 99]


@only_format_2
def test_ordered_messages_each_run_after_a_switch_to_coalesce_by(old):
    names = ["ordered", "priorities"]
    old.open(*names, changed={"order_by": None, "coalesce_by": by_key})
    old.work(1)
    for name in names:
        assert len(old.items(name)) == len(old.queues[name]["attempts"]), name


@only_format_2
def test_versions_are_remembered(old):
    names = ["time_versions", "number_versions"]
    app = old.open(*names)
    app.publish_many([Job(10, "handled", version=4), Job(11, "pending", version=2)])
    old.work(1)
    app.publish(Job(12, "handled", version=6))
    old.work(1)
    for name in names:
        assert [(job.key, job.version) for job in old.items(name)] == [
            ("pending", 3),
            ("handled", 6),
        ], name


@only_format_2
def test_limits_are_still_used_up_until_their_window_ends(old):
    left = {"used_calls": [16, 17, 18, 19], "used_items": [5, 6, 7], "used_weight": [4, 5]}
    old.open(*left)
    old.work(WAIT - 60)
    assert not old.calls
    old.work(120)
    assert {name: old.handled(name) for name in left} == left


@only_format_2
def test_a_live_lease_still_counts_against_its_limit(old):
    old.open("leased_under_a_limit", changed={"concurrency": 2})
    old.work(5)
    assert not old.calls


@only_format_2
def test_pauses_hold_until_they_are_ended(old):
    app = old.open("paused", "paused_tenant")
    app.publish(Job(99, "k"), tenant="b")
    old.work(DAY)
    assert (old.handled("paused"), old.handled("paused_tenant")) == ([], [99])
    app.resume("paused")
    app.resume("paused_tenant", "a")
    old.work(1)
    assert (sorted(old.handled("paused")), old.handled("paused_tenant")) == (
        [0, 1, 2, 99],
        [99, 0, 1, 2],
    )


@only_format_2
def test_schedules_keep_their_next_ticks(old):
    """One that began anew, at its first drain, would not be due yet."""
    every, cron = states.schedules()
    app = old.open("ticks", schedules=[every])
    old.clock.advance(WAIT - 60)
    assert app.drain().handled == 0
    old.clock.advance(60)
    assert app.drain().handled == 1
    old.clock.advance(366 * DAY)
    old.open("ticks", schedules=[cron]).drain()
    assert [job.key for job in old.items("ticks")] == ["every", "cron"]


@only_format_2
def test_requests_get_their_replies(old):
    def reply(items, outcome):
        for job in items:
            outcome.reply(job, f"new reply to {job.n}")

    app = old.open("requests", act=reply)
    repeat = Job(99, "k")
    assert app.request(repeat, id="unread") == "old reply to 0"
    old.work(1)
    assert app.request(repeat, id="pending") == "new reply to 3"
    assert app.request(repeat, id="with spaces ?", tenant="a b") == "new reply to 4"
    assert [app.request(repeat, id="twice") for _ in range(2)] == ["new reply to 5"] * 2
    old.work(1)
    assert sorted(old.handled("requests")) == [3, 4, 5, 6]
