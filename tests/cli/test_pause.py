import re
from random import Random

import thresher
from tests.support.orders import Desk, Order, lease
from thresher.core.policy.state import Mode, Signal, Verdict
from thresher.core.settlement import Settlement
from thresher.stores.queue.exchange import exchange
from thresher.stores.queue.room import Claimant


def test_a_pause_holds_one_handler_until_it_is_resumed(shop, cli, clock):
    ship, bill = Desk(), Desk()
    app = shop(ship.handler("ship"), bill.handler("bill"))
    cli("pause shop:app ship")
    app.publish(Order(1), tenant="acme")
    clock.advance(30 * 86_400)

    app.drain(give_up=True)
    assert (ship.calls, bill.handled) == (0, [1])
    assert app.status()["ship"].state == "paused"

    cli("resume ship", env={"THRESHER_APP": "shop:app"})
    app.drain()
    assert ship.handled == [1]


def test_a_call_that_was_running_does_not_end_the_pause(shop, cli):
    app = shop(Desk().handler())
    app.publish(Order(1))
    running = lease(app)
    cli("pause shop:app ship")

    passed = Verdict(Signal.PASSED, handled=[row.seq for row in running.rows])
    policy = app.runtime.worker_context(Mode()).policy(app.handlers["ship"])
    who, settlement = Claimant("silent", 30, Random(0)), Settlement(running, passed)
    with exchange(app.runtime.database, policy, who, [settlement]) as opened:
        assert all(opened.settled.changes)

    assert app.status()["ship"].state == "paused"


def test_resume_ends_timed_pauses(shop, cli):
    desk = Desk()
    app = shop(desk.handler())
    desk.error = thresher.RetryLater(3_600, all_scopes=True)
    app.publish(Order(1), tenant="acme")
    app.drain()
    desk.error = None
    assert app.drain().handled == 0

    cli("resume shop:app ship")

    assert app.drain().handled == 1


def test_resume_lets_a_scope_that_is_down_try_at_once_and_only_once(shop, cli):
    desk = Desk()
    app = shop(desk.handler())
    desk.go_down(app, ConnectionError())
    calls = desk.calls
    app.drain()
    assert desk.calls == calls

    cli("resume shop:app ship")
    app.drain()
    assert desk.calls == calls + 1

    desk.error = None
    cli("resume shop:app ship")
    assert app.drain().handled == 200


def test_an_unknown_handler_is_refused(shop, cli):
    shop(Desk().handler())
    for command in ("pause", "resume"):
        assert "There are: 'ship'" in cli(f"{command} shop:app shp", code=1).stderr


def test_one_tenant_can_be_paused(shop, cli):
    desk = Desk()
    app = shop(desk.handler())
    assert "Paused ship (tenant acme)." in cli("pause shop:app ship --tenant acme").stdout
    app.publish(Order(1), tenant="acme")
    app.publish(Order(2), tenant="zeta")
    app.drain()
    assert desk.handled == [2]
    assert "ship (tenant acme) is paused until it is resumed" in cli("status shop:app").stdout

    cli("pause shop:app ship")
    assert "All of ship is still paused" in cli("resume shop:app ship --tenant acme").stdout


def test_an_empty_tenant_does_not_stand_for_all(shop, cli):
    app = shop(Desk().handler())
    assert "tenant must have" in cli("pause shop:app ship --tenant", "", code=1).stderr
    assert app.status()["ship"].state == "ok"


def test_status_shows_an_outage_under_a_pause(shop, cli):
    desk = Desk()
    desk.go_down(shop(desk.handler()), ConnectionError("refused"))
    cli("pause shop:app ship")
    shown = cli("status shop:app").stdout
    assert "ship is paused until it is resumed" in shown
    assert re.search("ship is down.* Last error: ConnectionError: refused", " ".join(shown.split()))
    assert "Next try" not in shown


def test_a_tenants_pause_follows_a_move(shop, cli):
    old = shop(Desk().handler("old"))
    old.publish(Order(1), tenant="acme")
    old.pause("old", "acme")
    app = shop(Desk().handler())
    cli("move shop:app old ship")
    assert (app.drain().handled, app.status()["ship"].paused_tenants) == (0, ("acme",))
