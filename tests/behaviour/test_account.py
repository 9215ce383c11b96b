"""The one account of a queue: its state, and why its messages are not moving."""

from tests.support.orders import Desk, Order
from tests.support.stepper import Stepper
from thresher.stores.queue.leases import Phase, renew, retire


def told(app, clock):
    status, now = app.status()["ship"], app.runtime.status().at
    return status.state, " ".join(finding.describe(now) for finding in status.account)


def test_a_call_that_hangs_stalls_its_queue(make_app, clock):
    app = make_app(Desk().handler(size=1, concurrency=1, timeout=600))
    app.publish_many(map(Order, range(31)))
    worker = Stepper(app)
    call = worker.claim()
    renew(app.runtime.database, worker.context.id, ["ship"], 3_600)
    assert told(app, clock) == ("ok", "")

    clock.advance(360)
    state, text = told(app, clock)
    assert state == "stalled"
    assert "A call of ship has been running for 6 min" in text
    assert "30 messages must wait" in text
    assert app.status()["ship"].account[0].level == "warning"

    clock.advance(300)  # past its timeout
    assert app.status()["ship"].account[0].level == "fault"
    worker.finish(call)
    assert "A call of" not in told(app, clock)[1]


def test_messages_with_no_worker_stall_unless_one_is_being_replaced(make_app, clock):
    app = make_app(Desk().handler())
    app.publish(Order(1))
    clock.advance(61)
    assert told(app, clock)[0] == "stalled"
    assert "has messages and no live worker" in told(app, clock)[1]

    renew(app.runtime.database, "w", ["ship"], 30, Phase.STOPPING)
    assert "no worker that takes new messages" in told(app, clock)[1]
    renew(app.runtime.database, "w", ["ship"], 30, Phase.REPLACED)
    assert not app.status()["ship"].unattended

    retire(app.runtime.database, "w")
    assert (app.status()["ship"].unattended, app.status()["ship"].workers) == (False, ())
    clock.advance(31)  # and the next one has not started
    assert app.status()["ship"].unattended


def test_a_pause_is_not_counted_as_time_in_which_calls_failed(make_app, clock):
    desk = Desk()
    app = make_app(desk.handler())
    desk.go_down(app, ConnectionError("refused"))
    app.pause("ship")
    clock.advance(7_200)

    text = told(app, clock)[1]
    assert "and the latest 12" in text  # minutes ago
    assert "Next try" not in text
