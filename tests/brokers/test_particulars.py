"""What only one broker does."""

import ctypes
import json
import struct
from contextlib import closing

import amqp
import pytest
from confluent_kafka import KafkaError

import thresher
from tests.brokers.support import Event, bodies, collector, numbers, running, source_of
from tests.support.processes import eventually


def sent(peer):
    return [json.loads(body)["n"] for body, _ in peer.take()]


def test_redis_an_entry_without_the_field_is_dead_and_another_field_can_be_read(redis, build):
    redis.client.xadd(redis.name, {"data": b'{"n": 1}'})
    handler, members = collector()
    app = build(handler, sources=[redis.source(Event)])
    assert app.drain().dead == 1
    [letter] = app.dead_letters.find()
    assert "field=" in letter.error
    assert b'{"n": 1}' in letter.body
    build(handler, sources=[redis.source(Event, group="other", field="data")]).drain()
    assert numbers(members) == [1]


def test_redis_a_pending_entry_that_was_trimmed_is_not_lost_in_silence(redis, build):
    redis.put(bodies([1, 2]))
    redis.client.xgroup_create(redis.name, "thresher", "0")
    redis.client.xreadgroup("thresher", "dead worker", {redis.name: ">"})
    redis.client.xtrim(redis.name, 1, approximate=False)
    app = build(collector()[0], sources=[redis.source(Event)], lease=0.2)
    assert app.drain() == thresher.Drained(handled=1, dead=1)
    assert "trimmed" in next(app.dead_letters.find()).error


def test_redis_a_stream_is_made_again_under_a_running_worker(redis, build):
    handler, members = collector()
    with running(build(handler, sources=[redis.source(Event)])):
        for count in (1, 2):
            redis.put(bodies([1]))
            eventually(lambda: len(members) == count)  # noqa: B023
            redis.delete()
            redis.create()


def test_redis_a_key_of_another_type_pauses_its_sender(redis, build):
    redis.client.set(redis.name, "text")
    handler = redis.sender(Event)
    app = build(handler)
    app.publish(Event(1))
    assert app.drain() == thresher.Drained(left=1)
    assert "WRONGTYPE" in app.status()[handler.name].last_error


def test_redis_a_sender_coalesces_and_a_failing_encode_kills_one(redis, build):
    def encode(event):
        return json.dumps({"n": 12 // event.n}).encode()

    app = build(redis.sender(Event, encode=encode, coalesce_by=lambda event: event.text))
    app.publish_many([Event(1, "a"), Event(0, "b"), Event(2, "a")])
    assert app.drain() == thresher.Drained(handled=2, dead=1)
    assert sent(redis) == [6]


def test_rabbitmq_a_message_id_alone_is_no_identity(rabbitmq, build):
    rabbitmq.put(bodies([1, 1, 2]), message_id="reused")
    rabbitmq.put(bodies([2]), {"tenant": "other"}, message_id="reused")
    rabbitmq.put(bodies([3, 3]), message_id=None)
    handler, members = collector()
    build(handler, sources=[rabbitmq.source(Event)]).drain()
    assert numbers(members) == [1, 2, 2, 3, 3]


def test_rabbitmq_a_quorum_queues_redelivery_is_dropped(rabbitmq, build):
    rabbitmq.delete()
    rabbitmq.create(**{"x-queue-type": "quorum"})
    channel = rabbitmq.channel.connection.channel()
    channel.confirm_select()
    channel.basic_publish(amqp.Message(b'{"n":1}', message_id="a"), routing_key=rabbitmq.name)
    channel.wait(amqp.spec.Basic.Ack)
    failures = [ConnectionError()]
    source = rabbitmq.source(Event)
    open_reader = source.open

    def open_and_lose_an_ack(lease, alone):
        reader = open_reader(lease, alone)
        acknowledge = reader.acknowledge

        def lossy():
            if failures and reader._last_tag:
                raise failures.pop()
            acknowledge()

        reader.acknowledge = lossy
        return reader

    source.open = open_and_lose_an_ack
    handler, members = collector()
    with running(build(handler, sources=[source])):
        eventually(lambda: members and not failures)
        channel.basic_publish(amqp.Message(b'{"n":2}'), routing_key=rabbitmq.name)
        eventually(lambda: 2 in numbers(members))
    assert numbers(members) == [1, 2]


def test_rabbitmq_properties_that_the_client_cannot_read_cost_one_message(rabbitmq, build):
    class Foreign(amqp.Message):
        def _serialize_properties(self):  # a header's timestamp, in milliseconds
            table = b"\x04whenT" + struct.pack(">Q", 1_800_000_000_000)
            return struct.pack(">HI", 0x2000, len(table)) + table

    rabbitmq.channel.basic_publish(Foreign(b'{"n":0}'), routing_key=rabbitmq.name)
    rabbitmq.put(bodies([1]), content_encoding="utf-8")
    app = build(collector()[0], sources=[rabbitmq.source(Event)])
    assert app.drain() == thresher.Drained(handled=1, dead=1)
    assert next(app.dead_letters.find()).body == b'{"n":0}'


def test_rabbitmq_a_large_message_arrives_whole(rabbitmq, build, open_app):
    app = build(rabbitmq.sender(Event))
    app.publish(Event(1, "x" * 3_000_000), id="i" * 500)
    app.drain()
    handler, members = collector()
    open_app("memory://", handler, sources=[rabbitmq.source(Event)]).drain()
    assert members[0].message == Event(1, "x" * 3_000_000)


def test_rabbitmq_a_routing_key_need_not_be_utf8(rabbitmq, build):
    channel = rabbitmq.channel
    channel.exchange_declare(rabbitmq.name, "fanout", auto_delete=True)
    channel.queue_bind(rabbitmq.name, rabbitmq.name)
    routed = [(b"1", "a"), (b"2", b"\xff"), (b"2", b"\xff"), (b"2", b"\xfe" * 255), (b"", b"\xff")]
    channel.tx_select()
    for body, key in [*routed, (b"3", "a")]:
        channel.basic_publish(amqp.Message(body, message_id="same"), rabbitmq.name, key)
    channel.tx_commit()
    handler, members = collector()
    source = rabbitmq.source(Event, decode=lambda body: Event(int(body or 0)))
    assert build(handler, sources=[source]).drain() == thresher.Drained(handled=5)
    assert numbers(members) == [1, 2, 2, 0, 3]  # a repeat is dropped, and another route is not


@pytest.mark.parametrize("name", ["CC", "BCC"])
def test_rabbitmq_a_routing_header_is_refused_and_nothing_is_repeated(rabbitmq, build, name):
    app = build(rabbitmq.sender(Event))
    app.publish_many(map(Event, range(20)), headers=lambda e: {name if e.n == 10 else "cc": "x"})
    assert app.drain() == thresher.Drained(handled=19, dead=1)
    assert sent(rabbitmq) == [n for n in range(20) if n != 10]
    assert "Rename" in next(app.dead_letters.find()).error


def test_rabbitmq_a_message_that_closes_the_channel_dies_alone(rabbitmq, build, monkeypatch):
    # Let through, this header does what a message over the server's 128 MB would.
    monkeypatch.setattr(rabbitmq.module, "ROUTING_HEADERS", ())
    app = build(rabbitmq.sender(Event))
    app.publish_many(map(Event, range(9)), headers=lambda e: {"CC": "no list"} if e.n == 4 else {})
    assert app.drain() == thresher.Drained(handled=8, dead=1)
    assert set(sent(rabbitmq)) == set(range(9)) - {4}


def test_rabbitmq_a_full_queue_and_a_missing_exchange_kill_nothing(rabbitmq, build):
    rabbitmq.delete()
    rabbitmq.create(**{"x-max-length": 2, "x-overflow": "reject-publish"})
    app = build(rabbitmq.sender(Event), rabbitmq.sender(Event, exchange=rabbitmq.name, name="x"))
    app.publish_many(map(Event, range(5)))
    assert app.drain() == thresher.Drained(handled=2, left=8)
    assert sent(rabbitmq) == [0, 1]


@pytest.mark.parametrize("name", ["rabbitmq", "nats"])
def test_a_missing_queue_is_reported_and_not_made(request, name, build):
    peer = request.getfixturevalue(name)
    app = build(collector()[0], sources=[peer.module.Source(peer.url, f"{peer.name}_", Event)])
    assert app.drain().unread_sources == 1
    assert "NotFound" in source_of(app).error


def test_kafka_a_tombstone_is_dead_until_the_source_can_read_it(kafka, build):
    kafka.put([None], key=b"7")
    handler, members = collector()
    app = build(handler, sources=[kafka.source(Event)])
    assert app.drain().dead == 1
    [letter] = app.dead_letters.find()
    assert (letter.body, "tombstone" in letter.error) == (b"7", True)
    kafka.put([None], key=b"8")
    app = build(handler, sources=[kafka.source(Event, tombstone=lambda key: Event(int(key)))])
    assert app.dead_letters.replay() == 1
    app.drain()
    assert numbers(members) == [7, 8]


def test_kafka_a_header_name_that_is_not_utf8_costs_one_record(kafka, mocked, build):
    for partition in range(kafka.PARTITIONS):  # enough ahead of it for Python to optimize the call
        kafka.put(bodies(range(100)), {"good": "name"}, partition=partition)
    kafka.mock.produce(kafka.name, b'{"n":0}', b"\xff")
    kafka.put(bodies([1]))
    app = build(collector()[0], sources=[kafka.source(Event)])
    assert app.drain() == thresher.Drained(handled=201, dead=1)
    assert next(app.dead_letters.find()).body == b'{"n":0}'


def test_kafka_a_partition_that_left_while_paused_is_read_when_it_returns(kafka, mocked):
    source, read = kafka.source(Event), []

    def owns(reader, limit):
        read.extend(record.log for record in reader.fetch(limit, 0.02))
        reader.acknowledge()
        return len(reader._consumer.assignment())

    with closing(source.open(6, False)) as first:
        eventually(lambda: owns(first, 10) == 2)
        with closing(source.open(6, False)) as second:
            eventually(lambda: (owns(first, 0), owns(second, 10)) == (1, 1))
            owns(first, 10)
        for partition in range(kafka.PARTITIONS):
            kafka.put(bodies([1]), partition=partition)
        eventually(lambda: owns(first, 10) and set(read) == {"0", "1"}, timeout=30)


def test_kafka_partitions_share_offsets_but_no_identity(kafka, build):
    for partition in range(kafka.PARTITIONS):
        kafka.put(bodies([1, 2]), partition=partition)
    assert build(collector()[0], sources=[kafka.source(Event)]).drain().handled == 4


def test_kafka_keys_are_partitioned_as_java_does(kafka, build):
    # Java's murmur2 gives -973932308 for "21" and 479470107 for "abc".
    app = build(kafka.sender(Event, key=lambda event: event.text or 5))
    app.publish_many([Event(0, "21"), Event(1, "abc"), Event(2)])
    assert app.drain() == thresher.Drained(handled=2, dead=1)
    assert {m.key(): m.partition() for m in kafka.messages()} == {b"21": 0, b"abc": 1}


def test_kafka_a_refused_request_is_sent_again_record_by_record(kafka, mocked, build):
    errors = (ctypes.c_int * 1)(KafkaError.INVALID_RECORD)
    produce = 0
    kafka.mock.control("push_request_errors_array", produce, ctypes.c_size_t(1), errors)
    client = {"linger.ms": 500, "message.timeout.ms": 20_000}
    app = build(kafka.sender(Event, key=lambda event: "one", client=client))
    app.publish_many(map(Event, range(3)))
    assert app.drain() == thresher.Drained(handled=3)
    assert sent(kafka) == [0, 1, 2]


def test_nats_a_source_reads_one_subject(nats, build):
    nats.put(bodies([1]), subject=f"{nats.name}.wanted")
    nats.put(bodies([2]))
    handler, members = collector()
    build(handler, sources=[nats.source(Event, subject=f"{nats.name}.wanted")]).drain()
    assert numbers(members) == [1]


def test_nats_a_consumer_without_acks_is_refused(nats, build):
    nats.run(nats.jetstream.add_consumer(nats.name, durable_name="thresher", ack_policy="all"))
    app = build(collector()[0], sources=[nats.source(Event)])
    assert app.drain().unread_sources == 1
    assert "explicit acks" in source_of(app).error


@pytest.mark.parametrize("limit", [{"max_batch": 7}, {"max_bytes": 2000}, {"max_expires": 10**7}])
def test_nats_a_consumers_own_limits_are_kept_to(nats, build, limit):
    config = {"durable_name": "thresher", "ack_policy": "explicit", **limit}
    request = json.dumps({"stream_name": nats.name, "config": config}).encode()
    create = f"$JS.API.CONSUMER.DURABLE.CREATE.{nats.name}.thresher"
    made = json.loads(nats.run(nats.client.request(create, request, 30)).data)
    assert limit.items() <= made["config"].items()
    nats.put(bodies(range(100)))
    app = build(collector()[0], sources=[nats.source(Event)])
    assert app.drain() == thresher.Drained(handled=100)


def test_nats_what_the_stream_or_the_protocol_refuses_dies_alone(nats, build):
    nats.delete()
    nats.create(max_msg_size=500)
    app = build(nats.sender(Event))
    app.publish(Event(1, "x" * 1000))
    app.publish(Event(2), headers={"line": "a\r\nPUB other 0"})
    app.publish(Event(3), headers={"Nats-Expected-Stream": "other"})
    assert app.drain() == thresher.Drained(handled=1, dead=2)
    assert sent(nats) == [3]


def test_nats_a_subject_with_no_stream_holds_up_no_other(nats, build):
    app = build(nats.sender(Event, lambda event: nats.name + event.text))
    app.publish_many([Event(1, "_nowhere"), Event(2)])
    assert app.drain() == thresher.Drained(handled=1, left=1)


@pytest.mark.parametrize("may_ask", [True, False])
def test_nats_a_subject_that_is_only_watched_holds_up_no_other(nats, build, monkeypatch, may_ask):
    # Each case can end in one way only: by asking the server, or by waiting.
    monkeypatch.setattr(nats.module, "TIMEOUT", 40 if may_ask else 2)
    monkeypatch.setattr(nats.module, "DOUBT", 0.1 if may_ask else 3600)
    nats.run(nats.client.subscribe(f"{nats.name}_watched"))
    nats.run(nats.client.flush())
    handler = nats.sender(Event, lambda event: nats.name + event.text)
    app = build(handler)
    app.publish_many([Event(1), Event(2, "_watched"), Event(3)])
    with running(app):
        eventually(lambda: app.status()[handler.name].pending == 1, timeout=30)
        assert app.status()[handler.name].state != "paused"
    assert (sent(nats), app.dead_letters.count()) == ([1, 3], 0)


def test_nats_a_server_that_falls_silent_pauses_its_sender(nats, build, monkeypatch):
    monkeypatch.setattr(nats.module, "TIMEOUT", 1)
    handler = nats.sender(Event, lambda event: nats.name)
    app = build(handler, rules=[thresher.On(Exception).dead_letter()])
    with running(app):
        app.publish(Event(0))
        eventually(lambda: app.status()[handler.name].pending == 0)
        nats.mute()
        app.publish_many(map(Event, [1, 2]))
        eventually(lambda: app.status()[handler.name].state == "paused")
        nats.mend()
        eventually(lambda: app.status()[handler.name].pending == 0)
    assert (sent(nats), app.dead_letters.count()) == ([0, 1, 2], 0)
