"""What is particular to SQS. The shared suite runs on a FIFO queue."""

import json
from contextlib import closing

import pytest

import thresher
from tests.brokers import peers
from tests.brokers.support import Event, bodies, collector, numbers, sent
from thresher.brokers import Outgoing
from thresher.brokers import sqs as module


@pytest.fixture
def standard(moto):
    with closing(peers.SQS(moto, fifo=False)) as peer:
        yield peer


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr(module, "FILL_TIME", 60)


def test_one_fetch_fills_a_batch_of_500(standard, unhurried):
    standard.put(bodies(range(505)))
    with closing(standard.source(Event).open(30, False)) as reader:
        assert len({record.body for record in reader.fetch(500, 0)}) == 500
        reader.acknowledge()
    assert standard.unacknowledged() == 5


def test_groups_are_read_side_by_side_and_each_in_order(sqs, build):
    for group in range(6):
        sqs.put(bodies(range(100 * group, 100 * group + 25)), key=str(group))
    handler, members = collector(order_by=lambda event: event.text)
    source = sqs.source(Event, from_record=lambda r: Event(json.loads(r.body)["n"], r.key))
    assert build(handler, sources=[source]).drain() == thresher.Drained(handled=150)
    for group in range(6):
        found = [m.message.n % 100 for m in members if m.message.text == str(group)]
        assert found == list(range(25))


def test_what_a_standard_queue_is_sent_is_read_back(standard, build, open_app):
    # The large ones are too much for one request together.
    events = [Event(n, "é" * 200_000 * (n < 4)) for n in range(45)]
    sending = build(standard.sender(Event))
    sending.publish_many(events)
    assert sending.drain() == thresher.Drained(handled=45)
    assert list(sending.handlers) == [f"sqs.{standard.name.rpartition('/')[2]}.Event"]
    handler, members = collector()
    open_app("memory://", handler, sources=[standard.source(Event)]).drain()
    assert sorted(numbers(members)) == list(range(45))
    assert standard.unacknowledged() == 0


def test_a_group_is_sent_in_order_and_a_repeat_is_dropped(sqs, build, monkeypatch):
    send, calls = module._Writer.send, []

    def lose_an_answer(writer, messages: list[Outgoing]):
        calls.append(send(writer, messages))
        return [TimeoutError()] * len(messages) if len(calls) == 2 else calls[-1]

    monkeypatch.setattr(module._Writer, "send", lose_an_answer)
    app = build(sqs.sender(Event, group=lambda event: event.text))
    app.publish_many([*(Event(n, text) for n in range(4) for text in "ab"), Event(9, "no spaces")])
    assert app.drain() == thresher.Drained(handled=8, dead=1)
    found = [
        (m["Attributes"]["MessageGroupId"], json.loads(m["Body"])["n"]) for m in sqs.messages()
    ]
    assert sorted(found, key=lambda pair: pair[0]) == [(t, n) for t in "ab" for n in range(4)]


def test_what_sqs_cannot_carry_dies_alone(standard, build):
    standard.client.set_queue_attributes(
        QueueUrl=standard.name, Attributes={"MaximumMessageSize": "1024"}
    )
    app = build(standard.sender(Event))
    causes = {
        "11 headers": {"headers": dict.fromkeys("abcdefghijk", "x")},
        "header named 'AWS.x'": {"headers": {"AWS.x": "x"}},
        "header a is empty": {"headers": {"a": ""}},
        "body is not text": {"text": "\uffff"},
        "1024 bytes": {"text": "x" * 2000},
    }
    app.publish(Event(1), headers=dict.fromkeys("abcdefghij", "x"))
    for cause, given in causes.items():
        app.publish(Event(0, given.get("text", "")), headers=given.get("headers"), id=cause)
    app.publish(Event(2))
    assert app.drain() == thresher.Drained(handled=2, dead=5)
    assert all(letter.id in letter.error for letter in app.dead_letters.find())
    assert sorted(sent(standard)) == [1, 2]


def test_a_missing_queue_kills_nothing(standard, build):
    missing = standard.name + "-none"
    app = build(standard.sender(Event, lambda event: missing if event.n else standard.name))
    app.publish_many([Event(0), Event(1)])
    assert app.drain() == thresher.Drained(handled=1, left=1)


@pytest.mark.parametrize("url", ["orders", "https://me:secret@127.0.0.1/1/orders", None])
def test_a_wrong_url_is_refused_and_not_shown(url):
    for make in (module.Source, module.sender):
        with pytest.raises(thresher.ConfigError, match="must look like") as caught:
            make(url, Event)
        assert "secret" not in str(caught.value)


def test_the_url_gives_the_region_or_the_endpoint(moto):
    """Making a client sends nothing."""
    keys = {name: value for name, value in peers.SQS.login.items() if name != "region_name"}
    url = "https://sqs.eu-north-1.amazonaws.com/123456789012/orders"
    assert module._connect(url, {**keys, "endpoint_url": moto}).meta.region_name == "eu-north-1"
    assert module._connect(f"{moto}/1/orders", peers.SQS.login).meta.endpoint_url == moto
