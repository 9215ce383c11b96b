"""What every source and every sender does."""

import json
import sqlite3
import threading
from contextlib import closing

import pytest

import thresher
from tests.brokers import peers
from tests.brokers.support import Event, bodies, collector, numbers, running, sent, source_of
from tests.support.processes import THRESHER, eventually
from thresher.brokers import kafka


def test_a_new_group_is_drained_from_the_beginning(broker, open_app, shared_url):
    broker.put(bodies(range(12 * broker.unit)))
    handler, members = collector(size=5 * broker.unit)
    app = open_app(shared_url, handler, sources=[broker.source(Event)])
    assert app.drain() == thresher.Drained(handled=12 * broker.unit)
    assert numbers(members) == list(range(12 * broker.unit))
    assert len({member.id for member in members}) == 12 * broker.unit
    eventually(lambda: broker.unacknowledged() == 0)
    assert app.drain() == thresher.Drained()


def test_headers_are_kept_and_give_the_tenant(broker, build):
    broker.put([b"7"], {"customer": "acme", "note": "café", "Status": "404"})
    broker.put([b"8"])
    handler, members = collector()
    source = broker.source(Event, decode=lambda body: Event(int(body)), tenant_header="customer")
    build(handler, sources=[source]).drain()
    assert {m.message.n: (m.tenant, dict(m.headers)) for m in members} == {
        7: ("acme", {"customer": "acme", "note": "café", "Status": "404"}),
        8: (None, {}),
    }


def test_from_record_gets_the_same_record_in_a_replay(broker, build):
    seen = []

    def from_record(record):
        seen.append(record)
        return Event(int(record.body) // (len(seen) - 1), record.headers["kind"])

    key = {"Kafka": b"\xff7", "SQS": "seven"}.get(type(broker).__name__)
    broker.put([b"7"], {"kind": "café"}, **({"key": key} if key else {}))
    handler, members = collector()
    app = build(handler, sources=[broker.source(Event, from_record=from_record)])
    assert app.drain() == thresher.Drained(dead=1)
    app.dead_letters.replay()
    build(handler).drain()
    assert [member.message for member in members] == [Event(7, "café")]
    assert seen[0] == seen[1]
    assert seen[0].key == (None if isinstance(broker, peers.Redis) else key or broker.name)


def test_a_bad_record_is_dead_with_its_bytes_and_the_rest_go_on(broker, build):
    bad = [*broker.garbage, b'{"n": "x"}', b'{ "n": 0 }']
    broker.put([*bodies([1]), *bad, *bodies([2])])
    broker.put(bodies([3]), {"huge": "x" * 30_000, "more": "\\" * 30_000})
    broker.put(bodies([4]), {"tenant": "t" * 101})
    handler, members = collector(order_by=lambda event: 10 // event.n)
    app = build(handler, sources=[broker.source(Event, tenant_header="tenant")])
    assert app.drain() == thresher.Drained(handled=2, dead=6)
    assert numbers(members) == [1, 2]
    letters = list(app.dead_letters.find())
    assert [letter.body for letter in letters] == [*bad, *bodies([3, 4])]
    assert letters[3].error_type == "ZeroDivisionError"
    eventually(lambda: broker.unacknowledged() == 0)


def test_records_are_acknowledged_while_a_long_max_wait_runs(broker, build):
    handler, members = collector(max_wait=3600)
    app = build(handler, sources=[broker.source(Event)], lease=1)
    with running(app):
        broker.put(bodies(range(10)))
        eventually(lambda: app.status()["collect"].waiting == 10)
        eventually(lambda: source_of(app).state == "reading")
    assert source_of(app).state == "stopped"
    assert not members
    eventually(lambda: broker.unacknowledged() == 0)
    assert app.drain().handled == 10


WORKER = """
    import os, threading
    import thresher
    from dataclasses import dataclass
    from thresher.brokers.{module} import Source

    @dataclass
    class Event:
        n: int

    def freeze(*_):
        open("frozen", "w").write("yes\\n")
        threading.Event().wait()

    class Freezing(Source):
        def open(self, lease, alone):
            reader = super().open(lease, alone)
            fetch = reader.fetch

            def fetch_and_freeze(limit, wait):
                if records := fetch(limit, wait):
                    if {stored}:
                        reader.acknowledge = freeze
                    else:
                        freeze()
                return records

            reader.fetch = fetch_and_freeze
            return reader

    @thresher.batch(size=10_000, max_wait=3600, order_by={key})
    def collect(items: list[Event]): ...

    source = Freezing(*{address!r}, Event, max_pending=500, **{options!r})
    app = thresher.App([collect], store={store!r}, sources=[source], lease=1)
"""


@pytest.mark.parametrize(
    ("stored", "ordered"),
    [(True, False), (False, False), (False, True)],
    ids=["after the commit", "before the commit", "before the commit, in order"],
)
def test_kill_9_loses_nothing_and_repeats_nothing(
    broker, build, project, sqlite_url, stored, ordered
):
    broker.put(bodies(range(200)))
    text = WORKER.format(
        module=broker.module.__name__.rpartition(".")[2], address=broker.address,
        options=broker.options, store=sqlite_url, stored=stored,
        key="lambda event: 0" if ordered else None,
    )  # fmt: skip
    project.write("victim.py", text)
    victim = project.start(*THRESHER, "run", "victim:app")
    eventually(lambda: project.lines("frozen"))
    project.kill(victim)
    if isinstance(broker, peers.RabbitMQ):  # a drain cannot see what it has yet to take back
        eventually(lambda: broker.unacknowledged() == 200)
    handler, members = collector(order_by=(lambda event: 0) if ordered else None)
    app = build(handler, sources=[broker.source(Event)], lease=1)
    assert bool(app.status()["collect"].waiting) == stored
    assert app.drain() == thresher.Drained(handled=200)
    assert (numbers(members) if ordered else sorted(numbers(members))) == list(range(200))
    eventually(lambda: broker.unacknowledged() == 0)


def test_a_dropped_connection_shows_in_status_and_mends(broker, mocked, build):
    cut = threading.Event()

    def decode(body):  # between a fetch and its acknowledgement
        event = Event(**json.loads(body))
        if event.n == 25 and not cut.is_set():
            broker.cut()
            cut.set()
        return event

    broker.put(bodies(range(100)))
    handler, members = collector(order_by=lambda event: 0)
    app = build(handler, sources=[broker.source(Event, decode=decode, max_pending=200)], lease=1)
    with running(app):
        eventually(lambda: source_of(app).state == "down")
        assert source_of(app).error
        broker.mend()
        broker.put(bodies([100]))
        eventually(lambda: 100 in numbers(members))
        eventually(lambda: (source_of(app).state, source_of(app).error) == ("reading", None))
    assert numbers(members) == list(range(101))


@pytest.mark.parametrize("ordered", [False, True], ids=["any order", "in order"])
def test_two_workers_handle_each_record_once(broker, open_app, postgres_url, ordered):
    handler, members = collector(order_by=(lambda event: 0) if ordered else None)
    first, second = (
        open_app(
            postgres_url,
            handler,
            sources=[broker.source(Event, max_pending=3 * broker.unit)],
            lease=4,
        )
        for _ in range(2)
    )
    with running(second):
        with running(first):
            broker.put(bodies(range(6 * broker.unit)))
            eventually(lambda: len(members) >= 3 * broker.unit)
        broker.put(bodies(range(6 * broker.unit, 7 * broker.unit)))
        eventually(lambda: len(members) >= 7 * broker.unit)
    assert first.drain() == thresher.Drained()
    assert (numbers(members) if ordered else sorted(numbers(members))) == list(
        range(7 * broker.unit)
    )


def test_pulling_stops_at_max_pending_and_resumes(broker, build):
    healthy = threading.Event()
    seen = []

    @thresher.batch(max_wait=0)
    def collect(items: list[Event]):
        if not healthy.is_set():
            raise thresher.RetryLater(0.05)
        seen.extend(item.n for item in items)

    broker.put(bodies(range(500)))
    app = build(collect, sources=[broker.source(Event, max_pending=100)])
    with running(app):
        eventually(lambda: source_of(app).state == "full")
        full_at = source_of(app).seen_at
        assert 100 <= app.status()["collect"].pending <= 120
        healthy.set()
        eventually(lambda: len(seen) >= 500)
        assert source_of(app).seen_at >= full_at
    assert seen == list(range(500))


def test_order_is_kept_under_back_pressure(broker, build):
    seen = []

    @thresher.batch(size=3 * broker.unit, max_wait=0, order_by=lambda event: 0)
    def collect(items: list[Event]):
        if len(seen) < 9 * broker.unit:  # the source is stopped again and again, at full speed
            eventually(lambda: source_of(app).state == "full")
        seen.extend(item.n for item in items)

    broker.put(bodies(range(20 * broker.unit)))
    app = build(collect, sources=[broker.source(Event, max_pending=5 * broker.unit)])
    assert app.drain() == thresher.Drained(handled=20 * broker.unit)
    assert seen == list(range(20 * broker.unit))


def test_a_drain_ends_when_its_scope_is_down_and_the_store_is_full(broker, build):
    @thresher.batch(name="collect")
    def failing(items: list[Event]):
        raise thresher.RetryLater(0.5)

    broker.put(bodies(range(300)))
    source = broker.source(Event, max_pending=50)
    left = build(failing, sources=[source]).drain().left
    assert 50 <= left <= 60
    eventually(lambda: broker.unacknowledged() == 300 - left)
    handler, members = collector()
    app = build(handler, sources=[source])
    eventually(lambda: app.status()["collect"].state == "ok")
    assert app.drain() == thresher.Drained(handled=300)
    assert numbers(members) == list(range(300))


def test_a_drain_ends_though_the_producer_never_does(broker, build):
    lock = threading.Lock()

    def decode(body):
        if body == b"more":
            with lock:
                broker.put([b"more", *[b"filler"] * 20])
        return Event(0)

    broker.put([b"more"])
    handler, _ = collector()
    drained = build(handler, sources=[broker.source(Event, decode=decode)]).drain()
    assert drained.handled >= 1
    assert drained.unread_sources == 0


def test_a_drain_finishes_what_is_stored_when_the_broker_is_away(broker, mocked, build):
    handler, _ = collector()
    app = build(handler, sources=[broker.source(Event)])
    app.publish(Event(1))
    broker.cut()
    assert app.drain() == thresher.Drained(handled=1, unread_sources=1)
    assert source_of(app).error


def test_a_stream_that_is_made_again_repeats_no_identity(broker, build):
    handler, _ = collector()
    for group in ("first", "second"):
        # Kafka's mock keeps a deleted topic's offsets, so a new group reads the new topic.
        options = {"group": group + broker.name} if "group" in broker.options else {}
        app = build(handler, sources=[broker.source(Event, name="events", **options)])
        broker.put(bodies([1, 1]))
        assert app.drain().handled == 2
        broker.delete()
        broker.create()


def test_a_sender_is_a_transactional_outbox(broker, build, tmp_path):
    app = build(broker.sender(Event, tenant_header="customer"))
    app.status()
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        app.publish(Event(1), connection=connection)
        connection.rollback()
        app.publish(Event(2), tenant="acme", headers={"note": "café"}, connection=connection)
        connection.commit()
    assert app.drain() == thresher.Drained(handled=1)
    [(body, headers)] = broker.take()
    assert json.loads(body) == {"n": 2, "text": ""}
    assert {"customer": "acme", "note": "café"}.items() <= headers.items()


def test_a_refused_message_dies_alone_and_its_key_keeps_its_order(broker, build):
    refusal = {
        "Redis": {"headers": {"body": "clashes"}},
        "RabbitMQ": {"text": "nowhere"},
        "Quorum": {"text": "nowhere"},
    }.get(type(broker).__name__, {"text": "x" * 2_000_000})
    key = {"key": lambda event: "one"} if broker.module is kafka else {}

    def to(event):
        return broker.name + "-none" * (event.text == "nowhere")

    app = build(broker.sender(Event, to, order_by=lambda event: 0, **key))
    app.publish_many(map(Event, range(10)))
    app.publish(Event(-1, refusal.get("text", "")), headers=refusal.get("headers"))
    app.publish_many(map(Event, range(10, 20)))
    assert app.drain() == thresher.Drained(handled=20, dead=1)
    [letter] = app.dead_letters.find()
    assert (letter.message.n, letter.error_type) == (-1, "Refused")
    assert sent(broker) == list(range(20))


def test_an_outage_kills_nothing_that_is_to_be_sent(broker, mocked, build, monkeypatch):
    monkeypatch.setattr(kafka, "GRACE", 0.5)
    handler = broker.sender(Event, lambda event: broker.name, **broker.hasty)
    app = build(handler, rules=[thresher.On(Exception).dead_letter()])
    with running(app):
        app.publish(Event(0))
        eventually(lambda: app.status()[handler.name].pending == 0)
        broker.cut()
        app.publish_many(map(Event, range(1, 20)))
        eventually(lambda: app.status()[handler.name].state == "paused")
        assert app.status()[handler.name].pending == 19
        broker.mend()
        eventually(lambda: app.status()[handler.name].pending == 0)
    assert app.dead_letters.count() == 0
    assert sorted(sent(broker)) == list(range(20))


def test_what_is_sent_is_read_back_though_tenants_share_an_id(broker, build, open_app):
    sending = build(broker.sender(Event, tenant_header="tenant"))
    for tenant in ("acme", "zenith"):
        sending.publish(Event(1), tenant=tenant, id="same")
    assert sending.drain().handled == 2
    handler, members = collector()
    open_app("memory://", handler, sources=[broker.source(Event, tenant_header="tenant")]).drain()
    assert sorted(member.tenant for member in members) == ["acme", "zenith"]
