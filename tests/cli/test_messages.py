"""`thresher messages`, and `thresher dead replay` with a corrected body."""

import json
import sys
from dataclasses import replace

import click
import pytest

from tests.support.orders import HOSTILE, Desk, Order, lease

ACTIONS = {"discard": "discarded", "dead-letter": "dead_lettered", "retry": "retried"}


def stock(shop, error=None, **options):
    """An app with the suspect o1, and o3 and o4 waiting for the tenant acme."""
    desk = Desk()
    desk.bad = {1: error or KeyError("brand")}
    app = shop(desk.handler(), **options)
    more = {"id": lambda order: f"o{order.number}", "headers": {"by": "ann"}}
    app.publish_many([Order(1, note="a secret"), Order(2)], **more)
    app.drain()
    app.publish_many([Order(3), Order(4)], tenant="acme", **more)
    return app


def ids(app):
    return [message.id for message in app.messages.find()]


def test_list_counts_by_state_and_error_and_names_the_oldest(shop, cli):
    stock(shop)
    rows = [line.split() for line in cli("messages list shop:app").stdout.splitlines()]
    assert ["2", "ship", "waiting", "-"] in rows
    assert ["1", "ship", "retrying", "KeyError"] in rows
    assert rows[-3][:4] + rows[-3][-2:] == ["o1", "ship", "-", "suspect", "KeyError:", "'brand'"]

    listed = json.loads(cli("messages list shop:app --tenant acme --limit 1 --json").stdout)
    assert (listed["count"], [one["id"] for one in listed["messages"]]) == (2, ["o3"])
    assert listed["groups"] == [
        {"handler": "ship", "state": "waiting", "error_type": None, "count": 2}
    ]
    assert json.loads(cli("messages list shop:app --suspect --json").stdout)["count"] == 1
    assert "No pending messages match" in cli("messages list shop:app --state running").stdout


def test_show_prints_a_suspect_in_full(shop, cli):
    stock(shop)
    shown = cli("messages show shop:app o1").stdout
    for part in ("a suspect", "KeyError: 'brand'", "by: ann", '"note": "a secret"', "in handle"):
        assert part in shown
    [one] = json.loads(cli("messages show shop:app --error-type KeyError --json").stdout)
    assert (json.loads(one["body"])["number"], one["headers"]) == (1, {"by": "ann"})
    assert one["failing_since"] < one["next_try"] < one["dead_at"]


def test_an_id_that_is_not_there_is_explained(shop, cli):
    app = stock(shop)
    app.messages.dead_letter(ids=["o3"])
    shown = " ".join(cli("messages show shop:app o3").output.split())
    assert "o3 became a dead letter" in shown
    assert shown.endswith(("attempt.", "attempts."))
    for command, cause in [
        ("messages show shop:app o9", "never published"),
        ("messages retry shop:app o9", "never published"),
        ("messages discard shop:app o4 --state retrying", "the other filters"),
        ("dead show shop:app o4", "still pending"),
    ]:
        assert cause in cli(command, code=1).stderr


def test_an_app_that_redacts_shows_no_contents(shop, cli):
    stock(shop, KeyError("a secret"))  # its text is recorded before the hook is deployed
    shop(Desk().handler(), on_dead_letter=lambda letter: None)
    for command in ("list", "list --json", "show", "show --json", "discard --dry-run"):
        shown = cli(f"messages {command} shop:app o1").output
        assert "KeyError" in shown
        assert not any(part in shown for part in ("secret", "ann", "Traceback"))


def test_status_hides_an_error_text_that_is_older_than_the_hook(shop, cli):
    stock(shop, KeyError("a secret"))
    assert "secret" in cli("status shop:app").output
    shop(Desk().handler(), on_dead_letter=lambda letter: None)
    for command in ("status shop:app", "status shop:app --json"):
        shown = cli(command).output
        assert "KeyError" in shown
        assert "secret" not in shown


def test_status_names_the_way_to_decide_and_retry_says_what_it_does_not_end(shop, cli):
    stock(shop)
    assert "`thresher messages dead-letter`" in " ".join(cli("status shop:app").output.split())
    assert "limits and each key's order still apply" in cli("messages retry shop:app o3").output


def test_users_text_cannot_reach_the_terminal(shop, cli):
    app = stock(shop, ValueError(HOSTILE))
    app.publish(Order(5, note=HOSTILE), id=HOSTILE, tenant=HOSTILE, headers={"x": HOSTILE})
    for command in ("list", "show --limit 9", "show --limit 9 --json"):
        shown = cli(f"messages {command} shop:app", color=True).stdout
        assert "[bold]x[/nope]" in shown
        assert not set(shown) & set("\x1b\x9b\u202e\r")


@pytest.mark.parametrize("action", ACTIONS)
def test_an_action_needs_a_filter_and_says_what_it_skipped(shop, cli, action):
    app = shop(Desk().handler(size=1))
    app.publish_many(map(Order, range(3)))
    lease(app)
    yes = [] if action == "retry" else ["--yes"]
    assert "Without a filter" in cli(f"messages {action} shop:app", *yes, code=2).stderr
    command = f"messages {action} shop:app --handler ship"

    rehearsed = cli(command, "--dry-run").stdout
    assert f"Would {action} 2 messages. Skipped 1" in rehearsed
    assert app.messages.count() == 3

    done = json.loads(cli(command, "--json", *yes).stdout)
    assert done == {ACTIONS[action]: 2, "skipped": 1, "dry_run": False}
    assert app.messages.count() == (3 if action == "retry" else 1)
    assert app.dead_letters.count() == (2 if action == "dead-letter" else 0)


@pytest.mark.parametrize("action", ["discard", "dead-letter"])
def test_removing_asks_first(shop, cli, action):
    app = stock(shop)
    command = f"messages {action} shop:app --tenant acme"
    for answer in ("n\n", ""):
        assert "pass --yes" in cli(command, input=answer, code=1).stderr
    assert len(ids(app)) == 3
    assert "2 messages" in cli(command, input="y\n").stderr
    assert ids(app) == ["o1"]


def test_what_begins_to_fail_during_the_question_is_left(shop, cli, monkeypatch):
    stock(shop)
    desk = Desk()
    desk.error = KeyError("all")
    app = shop(desk.handler())
    monkeypatch.setattr(click, "confirm", lambda *_, **__: app.drain())
    cli("messages discard shop:app --error-type KeyError")
    assert [(m.id, m.error_type) for m in app.messages.find()] == [
        ("o3", "KeyError"),
        ("o4", "KeyError"),
    ]


def test_a_stranded_queue_can_be_seen_and_emptied(shop, cli):
    stock(shop)
    app = shop(Desk().handler("bill"))
    assert '"number": 1' in cli("messages show shop:app --handler ship").stdout
    cli("messages dead-letter shop:app o1 --yes")
    cli("messages discard shop:app --handler ship --yes")
    assert (app.status()["ship"].pending, app.status()["ship"].dead) == (0, 1)
    assert "There are: 'bill', 'ship'" in cli("messages list shop:app --handler shp", code=1).stderr


@pytest.fixture
def with_letter(shop):
    desk = Desk()
    app = shop(desk.handler())
    desk.kill(app, KeyError("brand"), 1, 2)
    return app


def test_replay_takes_a_body_from_a_file(with_letter, cli, tmp_path):
    file = tmp_path / "body.json"
    file.write_bytes(b'\xef\xbb\xbf{\r\n  "number": 7\r\n}\r\n')
    assert "Replayed 1 dead letter." in cli("dead replay shop:app o1 --body", file).stdout
    cli("dead replay shop:app o2 --body -", input='{"number": 8}')
    queued = [(m.id, m.message) for m in with_letter.messages.find()]
    assert (queued, with_letter.dead_letters.count()) == ([("o1", Order(7)), ("o2", Order(8))], 0)


def test_a_body_that_does_not_decode_changes_nothing(with_letter, cli):
    for body, cause in [
        (b'{"number": "x"}', "Expected `int`"),
        (b'{"number": 1', "it is not JSON"),
        (b"", "it is not JSON"),
        (b'{"number": 1, "nota": ""}', "no field 'nota'"),
        (b'{"number": 1, "note": "\xff"}', "not UTF-8"),
    ]:
        error = cli("dead replay shop:app o1 --body -", input=body, code=1).stderr
        assert cause in error
        assert "Nothing was changed" in error
    assert "exactly one id" in cli("dead replay shop:app --body -", input="{}", code=1).stderr
    cli("dead replay shop:app o1 --edit --body -", code=2)
    assert (with_letter.dead_letters.count(), ids(with_letter)) == (2, [])


def editor(tmp_path, old, new):
    script = tmp_path / "editor.py"
    script.write_text(
        "import pathlib, sys\nfile = pathlib.Path(sys.argv[1])\n"
        f"file.write_text(file.read_text().replace({old!r}, {new!r}))"
    )
    return {"VISUAL": f"{sys.executable} {script}"}


def test_replay_opens_the_body_in_an_editor(with_letter, cli, tmp_path):
    command = "dead replay shop:app o1 --edit"
    assert "not edited" in cli(command, env=editor(tmp_path, "", ""), code=1).stderr
    cli(command, env=editor(tmp_path, '"number": 1', '"number": 7'))
    assert [message.message for message in with_letter.messages.find()] == [Order(7)]


def test_edit_does_not_show_a_letter_that_the_hook_failed_to_redact(shop, cli, tmp_path):
    desk = Desk()
    app = shop(desk.handler(), on_dead_letter=lambda letter: 1 / 0)
    desk.kill(app, KeyError(), 1)
    env = editor(tmp_path, '"number": 1', '"number": 7')
    assert "--body" in cli("dead replay shop:app o1 --edit", env=env, code=1).stderr
    assert ids(app) == []


def test_a_redacted_letter_needs_force_before_it_is_corrected(shop, cli):
    desk = Desk()
    app = shop(desk.handler(), on_dead_letter=lambda letter: replace(letter, message=Order(0)))
    desk.kill(app, KeyError(), 1)
    command, body = "dead replay shop:app o1 --body -", '{"number": 1}'
    assert "needs --force" in cli(command, input=body, code=1).stderr
    cli(command, "--force", input=body)
    assert ids(app) == ["o1"]
