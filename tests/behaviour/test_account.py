"""The one account of a queue: its state, and why its messages are not moving."""

import thresher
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


def hold_a_call(app):
    worker = Stepper(app)
    assert worker.claim()
    renew(app.runtime.database, worker.context.id, ["ship"], 3_600)
    return worker


def test_a_hung_call_stalls_the_messages_of_its_key_while_others_move(make_app, clock):
    app = make_app(Desk().handler(size=1, concurrency=10, order_by=lambda order: order.key))
    app.publish_many(Order(number, "hung") for number in range(31))
    worker = hold_a_call(app)
    clock.advance(360)
    app.publish(Order(0, "other"))
    assert worker.claim()

    state, text = told(app, clock)
    assert (state, "Meanwhile 30 messages must wait" in text) == ("stalled", True)
    assert "room for no more" not in text


def test_a_long_call_that_nothing_waits_for_is_no_trouble(make_app, clock):
    app = make_app(Desk().handler(size=5, max_wait=600, concurrency=4))
    app.publish_many(map(Order, range(6)))
    hold_a_call(app)
    clock.advance(100)

    status = app.status()["ship"]
    assert (status.state, {finding.level for finding in status.account}) == ("ok", {"note"})
    assert "must wait" not in told(app, clock)[1]


def test_a_schedule_that_has_never_made_a_message_is_told_of(make_app, clock):
    schedules = [thresher.Every(60, lambda tick: 1 / 0)]
    app = make_app(Desk().handler(), Desk().handler("bill"), schedules=schedules)
    for _ in range(2):
        app.drain()
        clock.advance(60)

    assert "is failing" in told(app, clock)[1]


def test_a_tick_has_ended_once_all_its_messages_have_and_its_worst_fate_stands(make_app, clock):
    desk = Desk()
    app = make_app(desk.handler(), schedules=[thresher.Every(3_600, Order(n)) for n in range(3)])
    desk.bad = {1: KeyError(), 2: KeyError()}
    app.drain()
    clock.advance(3_600)

    def fate():
        app.drain()
        [[run]] = [schedule.runs for schedule in app.runtime.status().schedules]
        return run.fate

    assert (fate(), desk.handled) == (None, [0])
    app.messages.dead_letter(ids=[next(m.id for m in app.messages.find() if m.message.number == 1)])
    desk.bad = {}
    app.messages.retry(handler="ship")
    assert (fate(), desk.handled) == ("dead", [0, 2])
