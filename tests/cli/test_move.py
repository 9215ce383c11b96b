import json
from dataclasses import dataclass
from random import Random

import pytest

import thresher
from tests.support.orders import Desk, Order, lease

MOVE = "move shop:app old new"


def by_key(order):
    return order.key


@pytest.fixture
def desk():
    return Desk()


def test_waiting_delayed_and_dead_messages_all_move(shop, cli, desk, clock):
    old = shop(desk.handler("old"))
    desk.kill(old, KeyError(), 9)
    old.publish(Order(1))
    old.publish(Order(3), delay=60)
    new = shop(desk.handler("new"))
    new.publish(Order(2))

    assert json.loads(cli(MOVE, "--json").stdout) == {"messages": 2, "dead": 1}

    assert list(new.status()) == ["new"]
    new.drain()
    assert desk.handled == [1, 2]
    clock.advance(61)
    assert new.dead_letters.replay(handler="new") == 1
    new.drain()
    assert desk.handled == [1, 2, 3, 9]


def test_a_batch_that_waits_keeps_its_id_and_its_pause(shop, cli, clock):
    calls = []

    def handle(orders: list[Order], batch: thresher.BatchContext):
        calls.append((batch.id, [order.number for order in orders]))
        if len(calls) == 1:
            raise thresher.RetryLater(60)

    old = shop(thresher.batch(name="old")(handle))
    old.publish_many(map(Order, range(3)))
    old.drain()
    cli("pause shop:app old")
    new = shop(thresher.batch(name="new")(handle))
    cli(MOVE)

    assert new.drain().handled == 0
    clock.advance(61)
    assert new.drain().handled == 3
    assert calls[0] == calls[1]


def test_probes_that_an_outage_stopped_go_on(shop, cli, desk, clock):
    desk.go_down(shop(desk.handler("old")), ConnectionError())
    new = shop(desk.handler("new"))
    cli(MOVE)

    desk.error, desk.bad = None, {1_150: KeyError()}
    new.drain()
    for number in range(10):
        clock.advance(900)
        new.publish(Order(number))
        new.drain()

    assert sorted(desk.handled) == [*range(10), *range(1_000, 1_150), *range(1_151, 1_200)]
    assert [letter.message.number for letter in new.dead_letters.find()] == [1_150]


def test_earlier_passes_of_the_new_queue_convict_no_suspect(shop, cli, desk, clock):
    new = shop(desk.handler("new"))
    desk.bad = {1: KeyError(), 2: KeyError()}
    new.publish_many(map(Order, range(1, 20)))
    new.drain()
    new.dead_letters.discard()
    old = shop(desk.handler("old"))
    desk.error = ConnectionError()
    old.publish(Order(50))
    old.drain()
    assert old.status()["old"].suspects == 1
    new = shop(desk.handler("new"))
    cli(MOVE)

    for _ in range(3):
        clock.advance(20)
        new.drain()
    assert new.dead_letters.count() == 0

    desk.error = None
    clock.advance(31)  # half as long as it has been failing
    new.drain()
    assert desk.handled[-1] == 50


@pytest.mark.parametrize("option", ["order_by", "coalesce_by"])
@pytest.mark.parametrize("seed", range(4))
def test_keys_keep_their_order_when_both_queues_hold_them(shop, cli, clock, option, seed):
    """Both names get messages in turn, and each leaves suspects, retries and parked rows."""
    random, handled, trouble = Random(seed), [], {}

    def handle(orders: list[Order], outcome: thresher.Outcome):
        for order in orders:
            if trouble.get(order.number) == "fail":
                raise ConnectionError
        for order in orders:
            if trouble:
                outcome.retry(order, delay=600)
            else:
                handled.append(order)

    def app_named(name):
        return shop(thresher.batch(name=name, size=3, **{option: by_key})(handle))

    apps = [app_named("old"), app_named("new")]
    orders = [Order(number, random.choice("abcde")) for number in range(24)]
    for order in orders:
        trouble[order.number] = random.choice(["fail", "retry"])
        clock.advance(0.01)
        random.choice(apps).publish(order)
        if random.random() < 0.4:
            random.choice(apps).drain()
    cli(MOVE)

    trouble.clear()
    for _ in range(3):
        apps[1].drain()
        clock.advance(601)

    assert apps[1].status()["new"].pending == 0
    for key in {order.key for order in orders}:
        sent = [order.number for order in orders if order.key == key]
        got = [order.number for order in handled if order.key == key]
        assert got == sent if option == "order_by" else (got, got[-1]) == (sorted(got), sent[-1])


def test_a_retry_of_an_unrelated_key_keeps_its_delay(shop, cli, clock):
    def handle(orders: list[Order], outcome: thresher.Outcome, batch: thresher.BatchContext):
        for order in orders:
            if order.note and batch.attempt == 1:
                outcome.retry(order, delay=600)

    shop(thresher.batch(name="old", order_by=by_key)(handle)).publish(Order(1, "a"))
    clock.advance(1)
    new = shop(thresher.batch(name="new", order_by=by_key)(handle))
    new.publish_many([Order(2, "a", "later"), Order(3, "b", "later")])
    new.drain()
    cli(MOVE)

    new.drain()
    clock.advance(601)
    assert new.drain().handled == 2  # order 2 came back beside order 1, and waited again


def test_it_refuses_while_old_has_a_call_and_not_once_its_lease_is_out(shop, cli, desk, clock):
    old = shop(desk.handler("old"))
    old.publish_many(map(Order, range(3)))
    lease(old, "old")
    new = shop(desk.handler("new"))

    assert "old has running calls" in cli(MOVE, code=1).stderr
    assert new.status()["old"].running == 3

    clock.advance(31)
    cli(MOVE)
    new.drain()
    assert desk.handled == [0, 1, 2]


@pytest.mark.parametrize(("key", "code"), [("a", 1), ("b", 0)])
def test_a_call_of_new_is_in_the_way_only_if_it_overtakes(shop, cli, desk, clock, key, code):
    shop(desk.handler("old", order_by=by_key)).publish(Order(1, "a"))
    clock.advance(1)
    new = shop(desk.handler("new", order_by=by_key))
    new.publish(Order(2, key))
    lease(new, "new")

    cli(MOVE, code=code)

    assert (new.status()["new"].waiting, new.status()["new"].running) == (1 - code, 1)


def test_an_id_that_both_queues_held_is_forgotten_in_time(shop, cli, desk, clock):
    shop(desk.handler("old"), desk.handler("new")).publish(Order(1), id="once")
    new = shop(desk.handler("new"))
    cli(MOVE)
    new.drain()
    clock.advance(3_601)

    new.publish(Order(1), id="once")

    assert new.drain().handled == 1


def test_wrong_names_move_nothing(shop, cli, desk):
    @dataclass
    class Refund:
        cents: int

    @thresher.handler
    def refund(message: Refund): ...

    shop(desk.handler("old")).publish(Order(1))
    app = shop(desk.handler("new"), refund)

    assert "no handler 'old'" in cli("move shop:app new old", code=1).stderr
    assert "no queue 'odl'" in cli("move shop:app odl new", code=1).stderr
    assert "still a handler" in cli("move shop:app refund new", code=1).stderr
    assert "holds Order messages" in cli("move shop:app old refund", code=1).stderr
    assert app.status()["old"].waiting == 1


@pytest.mark.parametrize("dead", [False, True])
def test_a_class_that_merely_decodes_is_not_taken_for_a_renamed_one(shop, cli, desk, dead):
    @dataclass
    class Anything:
        pass

    @thresher.handler
    def old(message: Order):
        raise thresher.Poison(message)

    @thresher.handler
    def new(message: Anything): ...

    before = shop(old)
    before.publish(Order(1))
    assert not dead or before.drain().dead == 1
    app = shop(new)
    assert "pass --force" in cli(MOVE, code=1).stderr
    cli(MOVE, "--force")
    assert list(app.status()) == ["new"]
