"""What every source and every sender does when its broker stays connected, but is of no use."""

import time
from contextlib import closing, suppress

import amqp
import pytest
from confluent_kafka import KafkaError

import thresher
from tests.brokers import peers
from tests.brokers.support import Event, bodies, collector, numbers, running, sent, source_of
from tests.support.processes import eventually
from thresher.brokers import sending

# Far above the shortened waits, and below any that a client would end by itself.
SOON = 20


@pytest.fixture(params=["redis", "rabbitmq", "nats", "kafka", "sqs"])
def broker(request, mocked):
    return request.getfixturevalue(request.param)


@pytest.fixture
def mutable(broker, impatient):
    if isinstance(broker, peers.Kafka):
        broker.use_proxy()
    return broker


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(sending, "MAX_PAUSE", 0.5)


def test_a_silent_broker_shows_in_a_sources_status(mutable, build):
    handler, members = collector()
    # A long lease keeps RabbitMQ's heartbeats out of it. On Redis and NATS, a fetch that meets the
    # shortened wait by chance comes back only after a lease.
    lease = 300 if isinstance(mutable, peers.RabbitMQ) else 10
    app = build(handler, sources=[mutable.source(Event)], lease=lease)
    with running(app):
        mutable.put(bodies([1]))
        eventually(lambda: members and mutable.unacknowledged() == 0)
        mutable.mute()
        eventually(lambda: source_of(app).state == "down", SOON)
        mutable.mend()
        eventually(lambda: source_of(app).state == "reading")
    assert numbers(members) == [1]


@pytest.mark.parametrize("method", ["acknowledge", "caught_up"])
def test_no_call_of_a_reader_waits_for_ever(mutable, method):
    def holding_a_record():
        mutable.put(bodies([1, 2]))
        if reader := opened(source):
            with suppress(Exception):  # a busy machine may meet the shortened wait
                eventually(lambda: reader.fetch(1, 0.02))
                return reader
            with suppress(Exception):
                reader.close()
        return None

    source = mutable.source(Event)
    reader = eventually(holding_a_record)
    mutable.mute()
    began = time.monotonic()
    for call in (getattr(reader, method), reader.close):
        with suppress(Exception):
            call()
    assert not opened(source)
    assert time.monotonic() < began + SOON


def opened(source):
    with suppress(Exception):
        return source.open(300, False)


@pytest.mark.parametrize("size", [0, 500_000], ids=["awaiting answers", "while writing"])
def test_a_silent_broker_pauses_its_sender(mutable, build, size):
    # With no timeout of its own, Kafka's client would wait for ever.
    options = {"client": {"message.timeout.ms": 0}} if isinstance(mutable, peers.Kafka) else {}
    handler = mutable.sender(Event, lambda event: mutable.name, **options)
    app = build(handler, rules=[thresher.On(Exception).dead_letter()])
    with running(app):
        app.publish(Event(0))
        eventually(lambda: app.status()[handler.name].pending == 0)
        mutable.mute()
        app.publish_many(Event(n, "x" * size) for n in range(1, 40))
        eventually(lambda: app.status()[handler.name].state == "paused", SOON)
        if not size:
            mutable.mend()
            eventually(lambda: app.status()[handler.name].pending == 0)
            assert set(sent(mutable)) == set(range(40))
    assert app.dead_letters.count() == 0


@pytest.fixture(params=["own_redis", "rabbitmq", "quorum", "nats", "kafka"])
def filling(request, mocked):
    """A peer, and functions that make it accept nothing, and accept again."""
    peer = request.getfixturevalue(request.param)
    match peer:
        case peers.Redis():
            limit = peer.client.config_set
            return peer, lambda: limit("maxmemory", 1), lambda: limit("maxmemory", 0)
        case peers.RabbitMQ():
            peer.delete()
            peer.create(**{"x-max-length": 10, "x-overflow": "reject-publish"})

            def fill():
                channel = peer.channel.connection.channel()
                with closing(channel), suppress(amqp.exceptions.MessageNacked):
                    while True:
                        channel.basic_publish_confirm(amqp.Message(b"{}"), routing_key=peer.name)

            return peer, fill, lambda: peer.channel.queue_purge(peer.name)
        case peers.NATS():

            def limit(size):
                config = {"subjects": [peer.name], "max_bytes": size, "discard": "new"}
                peer.run(peer.jetstream.update_stream(name=peer.name, **config))

            return peer, lambda: limit(1), lambda: limit(-1)
    errors = [KafkaError.NOT_ENOUGH_REPLICAS] * 1000
    return peer, lambda: peer.refuse(*errors), lambda: peer.mock.control("clear_request_errors", 0)


def test_a_broker_that_stops_accepting_pauses_its_sender(filling, build):
    peer, stop, resume = filling
    key = {"key": lambda event: "one"} if isinstance(peer, peers.Kafka) else {}
    handler = peer.sender(Event, order_by=lambda event: 0, **key, **peer.hasty)
    app = build(handler, rules=[thresher.On(Exception).dead_letter()])
    with running(app):
        app.publish(Event(0))
        eventually(lambda: app.status()[handler.name].pending == 0)
        stop()
        app.publish_many(map(Event, range(1, 5)))
        paused = eventually(lambda: (s := app.status()[handler.name]).state == "paused" and s)
        assert "confirms nothing" in paused.last_error
        resume()
        eventually(lambda: app.status()[handler.name].pending == 0)
    assert (sent(peer)[-4:], app.dead_letters.count()) == ([1, 2, 3, 4], 0)


def closed_destination(peer):
    """One that cannot take a message now, and the options that keep a key's messages together."""
    closed = peer.name + "_closed"
    match peer:
        case peers.Redis():
            peer.client.set(closed, "no stream", ex=300)
        case peers.RabbitMQ():
            full = {"x-max-length": 0, "x-overflow": "reject-publish"}
            peer.channel.queue_declare(closed, exclusive=True, arguments=full)
        case peers.Kafka():
            forbidden = KafkaError.TOPIC_AUTHORIZATION_FAILED
            peer.mock.control("topic_set_error", closed.encode(), forbidden)
            return closed, {"key": lambda event: "one"}
    return closed, {}


@pytest.mark.parametrize("name", ["redis", "rabbitmq", "quorum", "nats", "kafka"])
def test_a_keys_newest_comes_last_when_one_message_is_retried(request, mocked, name, build, caplog):
    peer, tries = request.getfixturevalue(name), []
    closed, options = closed_destination(peer)

    def to(event):
        tries.append(event.n)
        return closed if event.n == 2 and tries.count(2) < 3 else peer.name

    handler = peer.sender(Event, to, order_by=lambda event: event.text, **options)
    app = build(handler)
    app.publish_many([Event(1, "a"), Event(2, "a"), Event(3, "a"), Event(9, "b")])
    with running(app):
        eventually(lambda: tries.count(2) > 1)
        app.publish(Event(4, "a"))
        eventually(lambda: app.status()[handler.name].pending == 0)
    arrived = sent(peer)
    assert [n for n in arrived if n != 9][-3:] == [2, 3, 4]
    assert (arrived.count(1), arrived.count(9), app.dead_letters.count()) == (1, 1, 0)
    assert "to be sent again" in caplog.text


@pytest.mark.parametrize("name", ["redis", "rabbitmq", "nats", "kafka"])
def test_a_message_that_is_never_taken_dies_alone(request, mocked, name, open_app, clock):
    peer = request.getfixturevalue(name)
    closed, options = closed_destination(peer)

    def to(event):
        return closed if event.n == 2 else peer.name

    handler = peer.sender(Event, to, order_by=lambda event: 0, **options)
    app = open_app("memory://", handler, clock=clock)
    app.publish_many(map(Event, [1, 2, 3, 4]))
    assert app.drain() == thresher.Drained(handled=1, left=3)
    clock.advance(handler.give_up_after)
    app.drain()
    clock.advance(15)
    app.drain()
    assert [letter.message.n for letter in app.dead_letters.find()] == [2]
    assert sent(peer)[-2:] == [3, 4]
