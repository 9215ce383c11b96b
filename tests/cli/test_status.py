import dataclasses
import json
import re
import signal

import thresher
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.orders import HOSTILE, Desk, Order, Unread, report_source
from tests.support.processes import THRESHER, eventually
from tests.support.stepper import Stepper
from thresher.stores.queue.leases import renew


def row(result, name):
    return next(line.split() for line in result.stdout.splitlines() if line.startswith(name))


def test_the_table_has_counts_age_and_workers(shop, cli, clock):
    desk = Desk()
    app = shop(desk.handler())
    desk.kill(app, KeyError("sku"), 1)
    app.publish_many(map(Order, range(1_200)))
    app.publish(Order(0), delay=3_600)
    clock.advance(300)
    renew(app.runtime.database, "w1", ["ship"], 30)

    result = cli("status shop:app")

    assert row(result, "ship") == ["ship", "ok", "1,200", "0", "0", "1", "1", "5", "min", "1"]
    assert "KeyError" not in result.stdout  # that message is dead, and none that waits has failed
    assert "last seen 0 s ago" in result.stdout


def test_json_has_every_field_of_status_by_queue(shop, cli):
    desk = Desk()
    desk.go_down(shop(desk.handler()), ConnectionError("refused"), tenant="acme")

    queues = json.loads(cli("status --json", env={"THRESHER_APP": "shop:app"}).stdout)

    assert list(queues) == ["ship"]
    assert list(queues["ship"]) == [f.name for f in dataclasses.fields(thresher.QueueStatus)]
    assert queues["ship"]["state"] == "down"
    assert queues["ship"]["scopes"][0]["tenant"] == "acme"
    assert queues["ship"]["next_try"].endswith("Z")


def test_a_scope_that_is_down_is_explained_and_fails_the_check(shop, cli):
    desk = Desk()
    desk.go_down(shop(desk.handler()), ConnectionError(HOSTILE), tenant="acme")

    result = cli("status shop:app --check", code=1)

    assert re.search(r"\(tenant acme\) is down. Its last \d+ calls have failed", result.stdout)
    assert re.search(
        r"Unhealthy: ship \(tenant acme\) is down. .* Last error: ConnectionError", result.stderr
    )
    assert "[bold]x[/nope] :smile: \\x1b[2J" in " ".join(result.stdout.split())
    assert result.output.replace("\n", "").isprintable()


def test_a_suspect_is_explained_and_passes_the_check(shop, cli):
    desk = Desk()
    app = shop(desk.handler())
    desk.bad = {1: KeyError("sku")}
    app.publish_many(map(Order, range(3)))
    app.drain()
    renew(app.runtime.database, "w1", ["ship"], 30)

    shown = " ".join(cli("status shop:app --check").stdout.split())

    assert re.search(
        r"ship is degraded. .* Next try (now|in [01] s). Last error: KeyError: 'sku'", shown
    )
    assert re.search(
        r"1 suspect, .* ago. It will be dead in (59|60) min if it keeps failing", shown
    )
    assert ".isolate()" in shown


def test_the_check_wants_a_worker_only_for_messages_that_are_due(shop, cli, clock):
    desk = Desk()
    app = shop(desk.handler())
    desk.kill(app, KeyError(), 1)
    app.publish(Order(2), delay=3_600)
    cli("status shop:app --check")

    app.publish(Order(3))
    assert "no live worker" in cli("status shop:app --check", code=1).stderr

    renew(app.runtime.database, "w1", ["ship"], 30)
    cli("status shop:app --check")

    clock.advance(31)
    cli("status shop:app --check", code=1)


def test_a_pause_fails_the_check_only_past_max_age(shop, cli, clock):
    shop(Desk().handler()).publish(Order(1))
    cli("pause shop:app ship")
    clock.advance(600)

    assert "wait for `thresher resume`" in cli("status shop:app --check").stdout
    cli("status shop:app --check --max-age 11m")
    assert "waited 10 min" in cli("status shop:app --check --max-age 9m", code=1).stderr


def test_the_check_wants_no_worker_for_a_paused_tenants_messages(shop, cli):
    app = shop(Desk().handler())
    app.publish(Order(1), tenant="a")
    app.publish(Order(2), tenant="b", delay=3_600)
    cli("pause shop:app ship --tenant a")
    cli("status shop:app --check")

    app.publish(Order(3), tenant="b")
    assert "has messages and no live worker" in cli("status shop:app --check", code=1).stderr


def test_a_stranded_queue_is_named_and_fails_the_check(shop, cli):
    shop(Desk().handler("old")).publish(Order(1))
    shop(Desk().handler("new"))

    result = cli("status shop:app --check", code=1)

    assert row(result, "old")[:3] == ["old", "stranded", "1"]
    assert "thresher move" in result.stdout


def test_a_source_is_shown_once_and_fails_the_check_unless_it_is_read(shop, cli):
    app = shop(Desk().handler("ship"), Desk().handler("bill"), sources=[Unread()])
    assert "Source orders is stopped" in cli("status shop:app --check", code=1).stderr

    report_source(app, "down", "OSError: refused")
    shown = cli("status shop:app --check", code=1).stdout
    assert shown.count("Source orders is down: OSError: refused") == 1

    report_source(app, "reading")
    queues = json.loads(cli("status shop:app --check --json").stdout)
    assert queues["bill"]["sources"][0]["state"] == "reading"


def test_mistakes_get_a_sentence(cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "storeless.py").write_text("import thresher\napp = thresher.App([])")

    assert "APP" in cli("status", code=2).stderr
    assert "no module nowhere" in cli("status nowhere:app", code=1).stderr
    assert "THRESHER_STORE" in cli("status storeless:app", code=1).stderr
    assert "needs --check" in cli("status storeless:app --max-age 1h", code=2).stderr
    assert "such as 90s" in cli("status storeless:app --check --max-age soon", code=2).stderr


def test_watch_follows_the_store_until_interrupted(project, open_app, sqlite_url):
    project.write("shop.py", f"import thresher\napp = thresher.App([], store={sqlite_url!r})")
    watcher = project.start(*THRESHER, "status", "shop:app", "--watch", "--json")
    assert eventually(lambda: project.lines("log"))[0] == "{}"

    open_app(sqlite_url, Desk().handler()).publish(Order(1))

    assert eventually(lambda: json.loads(project.lines("log")[-1]))["ship"]["waiting"] == 1
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 0


def test_it_says_why_messages_wait_when_nothing_is_wrong(shop, cli, clock):
    limited = Spy(name="limited", size=1, limits=[thresher.Limit("api", calls=1, per_tenant=True)])
    debounced = Spy(name="debounced", coalesce_by=by_key, debounce=30)
    app = shop(limited.handler, debounced.handler, schedules=[thresher.Every(3600, Job(0))])
    app.publish_many(jobs(3), tenant="acme", priority=-1)
    app.publish_many(jobs(2), tenant="acme")
    app.publish(Job(9), delay=600)
    Stepper(app).run(1)
    text = " ".join(cli("status shop:app").output.split())
    assert "limited: The limit api is used up for tenant acme. It allows 1 call" in text
    assert "tenant. Next in 59 s." in text
    assert "limited: Priority 0 goes before 3 messages of a lower one." in text
    assert "debounced: Messages wait until their key has been quiet for 30 s" in text
    assert "debounced: Scheduled messages wait for their time. Next in 10 min." in text
    assert "Job every 3600 s once a worker has run with it" in text
    app.drain()
    assert [wait.cause for wait in app.status()["limited"].waits] == ["delay", "schedule"]
