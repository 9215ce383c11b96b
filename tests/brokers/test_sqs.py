"""What is particular to SQS. The shared suite runs on a FIFO queue."""

import json
from contextlib import closing
from functools import cache
from itertools import count
from types import SimpleNamespace

import boto3
import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import ClientError, ConnectionClosedError

import thresher
from tests.brokers import peers
from tests.brokers.support import Event, bodies, collector, numbers, running, sent, source_of
from tests.support.processes import eventually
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


@pytest.mark.parametrize(
    ("host", "region"),
    [("eu-north-1.queue.amazonaws.com", "eu-north-1"), ("queue.amazonaws.com", "us-east-1")],
)
def test_an_older_url_gives_the_region_too(moto, host, region):
    """Making a client sends nothing."""
    keys = {name: value for name, value in peers.SQS.login.items() if name != "region_name"}
    client = module._connect(f"https://{host}/1/orders", {**keys, "endpoint_url": moto})
    assert client.meta.region_name == region


@pytest.fixture
def intercept(monkeypatch):
    """`answer(request)` may give a status and a body in the server's place."""
    connect = module._connect

    def install(operation, answer):
        def before_send(request, **_):
            if given := answer(request):
                body = json.dumps(given[1]).encode()
                return AWSResponse(
                    request.url, given[0], {}, SimpleNamespace(stream=lambda: [body])
                )
            return None

        def connect_intercepted(*arguments):
            client = connect(*arguments)
            client.meta.events.register(f"before-send.sqs.{operation}", before_send)
            return client

        monkeypatch.setattr(module, "_connect", connect_intercepted)

    return install


def send_all(app):
    with running(app):
        eventually(lambda: not any(queue.pending for queue in app.status().values()))


def failing(request, code, fault):
    entries = json.loads(request.body)["Entries"]
    return 200, {"Failed": [{"Id": e["Id"], "Code": code, "SenderFault": fault} for e in entries]}


@pytest.mark.parametrize(
    "trouble",
    [
        lambda request: (400, {"__type": "RequestThrottled"}),
        lambda request: failing(request, "InternalError", False),
    ],
    ids=["request", "entries"],
)
def test_a_delete_that_fails_in_passing_is_made_again(sqs, intercept, trouble):
    calls = count()
    intercept("DeleteMessageBatch", lambda request: None if next(calls) else trouble(request))
    sqs.put(bodies(range(10)))
    with closing(sqs.source(Event).open(30, False)) as reader:
        assert len(reader.fetch(10, 0)) == 10
        reader.acknowledge()
    assert sqs.unacknowledged() == 0


def test_handles_that_have_expired_stop_no_other_delete(
    standard, intercept, unhurried, monkeypatch
):
    def expire_the_first(request):
        is_first = json.loads(request.body)["Entries"][0]["Id"] == "0"
        return failing(request, "ReceiptHandleIsInvalid", True) if is_first else None

    intercept("DeleteMessageBatch", expire_the_first)
    monkeypatch.setattr(module, "CONNECTIONS", 1)
    standard.put(bodies(range(40)))
    with closing(standard.source(Event).open(30, False)) as reader:
        assert len(reader.fetch(40, 0)) == 40
        with pytest.raises(ClientError, match="ReceiptHandleIsInvalid"):
            reader.acknowledge()
    assert standard.unacknowledged() == 10


def test_large_records_end_a_fetch_early(standard, unhurried, monkeypatch):
    monkeypatch.setattr(module, "FETCH_BYTES", 25_000)
    standard.put([b"x" * 1000] * 50)
    with closing(standard.source(Event).open(30, False)) as reader:
        assert len(reader.fetch(500, 0)) == 25


def test_one_lost_request_repeats_no_other(standard, build, intercept, monkeypatch):
    calls = count()

    def lose_the_third(request):
        if next(calls) == 2:
            raise ConnectionClosedError(endpoint_url=request.url)

    intercept("SendMessageBatch", lose_the_third)
    monkeypatch.setattr(module, "CONNECTIONS", 1)
    app = build(standard.sender(Event))
    app.publish_many(map(Event, range(40)))
    send_all(app)
    assert sorted(sent(standard)) == list(range(40))


@pytest.mark.parametrize("token", ["t0ken", "t0ken\n"], ids=["echoed", "with a line end"])
def test_a_session_token_is_never_shown(standard, build, intercept, caplog, token):
    text = f"It does not match.\n\nThe Canonical String should be\nx-amz-security-token:{token}"
    if not token.endswith("\n"):
        intercept("*", lambda request: (403, {"__type": "SignatureDoesNotMatch", "message": text}))
    client = {**standard.options["client"], "aws_session_token": token}
    source = module.Source(standard.name, Event, client=client)
    app = build(standard.sender(Event, client=client), sources=[source])
    app.publish(Event(1))
    assert app.drain() == thresher.Drained(left=1, unread_sources=1)
    assert "credentials" in source_of(app).error
    assert "t0ken" not in f"{caplog.text} {app.status()}"


def test_credentials_that_expire_are_looked_up_again(
    standard, build, intercept, monkeypatch, tmp_path
):
    def log_in(key):
        text = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n"
        (tmp_path / "credentials").write_text(text)

    def expire(request):
        if b"=OLD/" not in request.headers["Authorization"]:
            return None
        log_in("NEW")
        return 403, {"__type": "ExpiredToken", "message": "It has expired."}

    log_in("OLD")
    intercept("SendMessageBatch", expire)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setattr(module, "_session", cache(boto3.Session))
    client = {"region_name": "us-east-1", "endpoint_url": standard.url}
    app = build(standard.sender(Event, client=client))
    app.publish(Event(1))
    send_all(app)
    assert sent(standard) == [1]
