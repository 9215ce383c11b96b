"""What all sources share, shown on a source of a user's own."""

import dataclasses
import itertools
import json
import logging
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

import thresher
from tests.brokers.support import Event, bodies, collector, numbers, running, source_of
from tests.support.processes import eventually
from thresher import brokers
from thresher.brokers import Record, kafka, nats, rabbitmq, redis
from thresher.core.codec import MAX_BODY
from thresher.stores.sources import intake as sources
from thresher.worker import consumer


class Listed(brokers.Source):
    """It is its own reader."""

    def __init__(self, records, message_type=Event, **options):
        super().__init__("list", message_type, **options)
        self.records = list(records)
        self.opened = self.done = self._given = 0

    def open(self, lease, alone):
        self.opened += 1
        return self

    def fetch(self, limit, wait):
        records = self.records[self.done : self.done + limit]
        self._given = len(records)
        if not records:
            time.sleep(wait)
        return records

    def acknowledge(self):
        self.done += self._given

    def caught_up(self):
        return self.done == len(self.records)

    def close(self):
        pass


def events(numbers):
    return [Record(body) for body in bodies(numbers)]


@pytest.fixture(params=["ids alone", "a log"])
def record(request):
    """Makes records of each kind that has an identity."""
    if request.param == "a log":
        return lambda body, id, **rest: Record(body, id, position=len(id), **rest)
    return Record


def test_only_a_true_redelivery_is_dropped(make_app, record):
    one, two = bodies([1, 2])
    different = [
        record(one, "a"),
        record(two, "a"),
        record(one, "a", stamp="made again"),
        record(one, "b"),
        record(one, "\0\n\ud800" + "x" * 5000),
        record(b"bad", "a"),
    ]
    source = Listed([*different, *different, Record(one), Record(one)])
    app = make_app(collector()[0], sources=[source, Listed(different[:1], name="other")])
    assert app.drain() == thresher.Drained(handled=8, dead=1)
    source.records += [*different, record(one, "c")]
    assert app.drain() == thresher.Drained(handled=1)
    assert app.dead_letters.count() == 1


def test_a_commit_that_went_unheard_is_not_repeated(make_app, monkeypatch, record):
    store_records, failed = sources.store_records, []

    def unheard(*arguments):
        result = store_records(*arguments)
        if not failed:
            failed.append(True)
            raise thresher.StoreError("The connection broke.")
        return result

    monkeypatch.setattr(sources, "store_records", unheard)
    source = Listed([record(body, str(n)) for n, body in enumerate(bodies(range(5)))])
    assert make_app(collector()[0], sources=[source]).drain().handled == 5
    assert failed
    assert source.opened == 1  # it kept its records, and its connection


def test_a_worker_that_stalls_before_storing_repeats_nothing(open_app, shared_url, record):
    records = [record(body, str(n)) for n, body in enumerate(bodies(range(5)))]
    handler, members = collector()
    other = open_app(shared_url, handler, sources=[Listed(records[:3])])

    def stall(body):
        if not members:
            other.drain()
        return Event(**json.loads(body))

    open_app(shared_url, handler, sources=[Listed(records, decode=stall)]).drain()
    assert numbers(members) == list(range(5))


def test_receipts_are_forgotten_after_an_hour_but_not_before_the_source_is_read(make_app, clock):
    source = Listed([Record(body, str(n), position=n) for n, body in enumerate(bodies([0, 1]))])
    app = make_app(collector()[0], sources=[source])
    assert app.drain().handled == 2
    clock.advance(7200)
    source.done = 0  # as when a worker was killed, and the next one starts much later
    assert app.drain().handled == 0
    source.done = 0
    assert app.drain().handled == 2


def logged(numbers, log=""):
    return [Record(*bodies([n]), str(n), position=n, log=log) for n in numbers]


@pytest.fixture
def slow():
    """A handler that takes ten messages in two hours, and the numbers that it has taken."""
    seen, turns = [], itertools.cycle([True, False])

    @thresher.batch(size=10)
    def handler(items: list[Event]):
        if not next(turns):
            raise thresher.RetryLater(7000)
        seen.extend(item.n for item in items)

    return handler, seen


def test_receipts_stay_few_under_back_pressure_that_never_ends(make_app, clock, slow):
    handler, seen = slow
    source = Listed(logged(range(1000)), max_pending=20)
    app = make_app(handler, sources=[source])
    for _ in range(10):
        assert app.drain().left
        source.done -= 2  # the last acknowledgement was lost
        clock.advance(7200)
    assert seen == list(range(len(seen)))
    with app.runtime.database.read() as tx:
        kept = tx.run("receipts_within", source="list", log="", low=0, high=1000)
    assert len(kept) <= 25 < source.done / 2  # a fetch is two records


def test_a_receipt_outlasts_reading_that_may_not_have_brought_its_record(
    make_app, clock, monkeypatch
):
    monkeypatch.setattr(consumer, "DRAIN_STALL", -3600)  # each drain gives up after one fetch
    source = Listed([])
    source.caught_up = lambda: False
    app = make_app(collector()[0], sources=[source])

    def read(records):
        source.records += records
        handled = app.drain().handled
        clock.advance(7200)
        return handled

    assert read(logged([0]) + logged([0], "idle")) == 2
    assert read(logged([1])) == 1  # while another worker held 0 again, and died
    assert read(logged([0])) == 0
    assert read(logged([2])) == 1
    assert read(logged([0], "idle")) == 0


@pytest.mark.parametrize(("idle_for", "over"), [(3600, 10), (0, 100)])
def test_a_source_adds_little_to_a_store_that_another_filled(build, monkeypatch, idle_for, over):
    now = [1.0]
    monkeypatch.setattr(consumer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(consumer, "FIRST_FETCH", 10)
    monkeypatch.setattr(consumer, "LARGEST_FETCH", 10)
    limits = []

    class Late(Listed):
        def fetch(self, limit, wait):
            limits.append(limit)
            return super().fetch(limit, wait)

    early, late = Listed([], max_pending=1000), Late([], max_pending=1000, name="late")
    app = build(collector(size=5000, max_wait=3600)[0], sources=[early, late])
    count_pending, counts = app.runtime.store.count_pending, []
    monkeypatch.setattr(
        app.runtime.store,
        "count_pending",
        lambda *args: counts.append(early.done) or count_pending(*args),
    )
    with running(app):
        eventually(lambda: limits)
        early.records += events(range(1000))
        eventually(lambda: early.done == 1000)
        assert 0 < sum(done < 1000 for done in counts) < 50  # for 100 fetches
        now[0] += idle_for
        limits.clear()
        eventually(lambda: len(limits) > 1)
        late.records += events(range(1000))
        eventually(lambda: 0 in limits)
    assert late.done == over


def test_a_drain_reads_a_stream_far_longer_than_max_pending(make_app):
    handler, members = collector(size=7)
    app = make_app(handler, sources=[Listed(events(range(300)), max_pending=20)])
    assert app.drain() == thresher.Drained(handled=300)
    assert numbers(members) == list(range(300))


def test_a_drain_ends_in_an_outage_and_kills_nothing(make_app):
    @thresher.batch
    def failing(items: list[Event]):
        raise ConnectionError

    source = Listed(events(range(300)), max_pending=50)
    assert make_app(failing, sources=[source]).drain() == thresher.Drained(left=50)
    assert source.done == 50


def test_a_drain_does_not_wait_for_ever_on_another_consumer(build, monkeypatch):
    monkeypatch.setattr(consumer, "DRAIN_STALL", 0)
    source = Listed([])
    source.caught_up = lambda: False
    app = build(collector()[0], sources=[source], lease=0.1)
    assert app.drain().unread_sources == 1
    assert "another consumer" in source_of(app).error


def test_a_letter_is_replayed_once_decode_is_fixed(open_app, shared_url):
    records = [Record(b"7", "a", {"tenant": b"acme"}), Record(b"never", "b")]
    handler, members = collector(group_by=lambda event: event.n)
    broken = open_app(shared_url, handler, sources=[Listed(records, tenant_header="tenant")])
    assert broken.drain().dead == 2
    assert broken.dead_letters.replay() == 0
    source = Listed([], decode=lambda body: Event(int(body)), tenant_header="tenant", name="moved")
    fixed = open_app(shared_url, handler, sources=[source])
    assert fixed.dead_letters.replay() == 1
    assert fixed.drain().handled == 1
    [member] = members
    assert (member.id, member.message, member.tenant) == ("a", Event(7), "acme")
    assert [letter.body for letter in fixed.dead_letters.find()] == [b"never"]


def test_a_replay_cannot_take_a_coalesced_key_back_unless_forced(build):
    handler, _ = collector(coalesce_by=lambda event: event.n)
    build(handler, sources=[Listed([Record(b"7"), *events([7])])]).drain()
    fixed = build(handler, sources=[Listed([], decode=lambda body: Event(int(body)))])
    assert fixed.dead_letters.replay() == 0
    assert fixed.dead_letters.replay(force=True) == 1


def test_a_key_function_kills_only_its_own_handlers_copy(make_app):
    keyed, _ = collector(name="keyed", order_by=lambda event: 1 // event.n)
    plain, members = collector()
    app = make_app(keyed, plain, sources=[Listed(events([0]))])
    assert app.drain() == thresher.Drained(handled=1, dead=1)
    [letter] = app.dead_letters.find()
    assert (letter.handler, letter.message, numbers(members)) == ("keyed", Event(0), [0])


def test_the_hook_redacts_a_record_and_the_log_keeps_its_secret(make_app, caplog):
    def decode(body):
        raise ValueError(body)

    async def redact(letter):
        return dataclasses.replace(letter, body=b"", error="", traceback="")

    source = Listed([Record(b"hunter2")], decode=decode)
    app = make_app(collector()[0], sources=[source], on_dead_letter=redact)
    with caplog.at_level(logging.DEBUG):
        assert app.drain().dead == 1
    assert "ValueError" in caplog.text
    assert "hunter2" not in caplog.text + repr(list(app.dead_letters.find()))


def test_foreign_headers_become_text(make_app):
    headers = {b"raw": b"\xff\x00", "count": 3, "table": {"a": [b"x"]}, "none": None, "on": True}
    handler, members = collector()
    make_app(handler, sources=[Listed([Record(b'{"n":1}', None, headers)])]).drain()
    expected = {"raw": "\\xff\0", "count": "3", "table": '{"a": ["x"]}', "none": "", "on": "true"}
    assert members[0].headers == expected


def test_records_past_the_limits_are_dead_with_their_bytes(build):
    good = b'{"n":1}'
    bad = [
        Record(b'{"n":1,"text":"' + b"x" * MAX_BODY + b'"}'),
        Record(b'{"n":1,"extra":' + b"[" * 200 + b"]" * 200 + b"}"),
        Record(b'{"n":1,"extra":' + b"[" * 100_000),
        Record(good, None, {"tenant": b"\xff"}),
        Record(good, None, {"tenant": ""}),
        Record(good, None, {"tenant": "a\0"}),
        Record(good, None, {"tenant": "x" * 100_000}),
        Record(good, None, {f"name{n}": "\ud800" for n in range(20_000)}),
    ]
    app = build(collector()[0], sources=[Listed([*bad, Record(good)], tenant_header="tenant")])
    assert app.drain() == thresher.Drained(handled=1, dead=len(bad))
    assert [letter.body for letter in app.dead_letters.find()] == [r.body for r in bad]


@pytest.mark.parametrize("decode", [lambda body: None, lambda body: Event("7"), sys.exit])
def test_a_decode_that_gives_no_message_loses_no_record(build, decode):
    app = build(collector()[0], sources=[Listed([Record(b"7")], decode=decode)])
    assert app.drain() == thresher.Drained(dead=1)


def test_a_union_of_tagged_structs_is_routed_by_class(build):
    class Put(msgspec.Struct, tag=True):
        n: int

    class Drop(msgspec.Struct, tag=True):
        n: int

    seen = []

    @thresher.batch
    def apply(items: list[Put | Drop]):
        seen.extend(items)

    records = [Record(msgspec.json.encode(message)) for message in (Put(1), Drop(1))]
    build(apply, sources=[Listed(records, Put | Drop)]).drain()
    assert seen == [Put(1), Drop(1)]


def test_one_worker_reads_at_a_time_where_order_matters(open_app, shared_url):
    handler, members = collector(order_by=lambda event: 0)
    waiting = threading.Event()

    class Second(Listed):
        def fetch(self, limit, wait):
            waiting.set()
            return super().fetch(limit, wait)

    second = Second(events([2]))
    first_app = open_app(shared_url, handler, sources=[Listed(events([1]))], lease=300)
    first_worker = running(first_app)
    first_worker.__enter__()
    eventually(lambda: members)
    with running(open_app(shared_url, handler, sources=[second], lease=2)):
        assert waiting.wait(60)
        assert second.done == 0
        first_worker.__exit__(None, None, None)
        eventually(lambda: numbers(members) == [1, 2])


def test_workers_that_have_ended_leave_one_row_at_most(make_app):
    app = make_app(collector()[0], sources=[Listed([])])
    for _ in range(3):
        app.drain()
    with app.runtime.database.read() as tx:
        assert len(tx.run("sources")) == 1


@dataclasses.dataclass
class Other:
    n: int


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Listed([]), "takes a list"),
        (lambda: [Listed([]), Listed([])], "name="),
        (lambda: [Listed([], Other)], "No handler takes"),
        (lambda: [Listed([], Event | Other)], "Pass decode="),
        (lambda: [Listed([], "Event")], "takes a class"),
        (lambda: [Listed([], max_pending=0)], "1 or more"),
        (lambda: [Listed([], ssl=True)], "client="),
        (lambda: [redis.Source("localhost", "events", Event)], "redis://"),
        (lambda: [redis.Source("redis://localhost", "", Event)], "stream must"),
        (lambda: [redis.sender("redis://localhost", "events", Event, sise=5)], "no option"),
    ],
)
def test_a_wrong_set_up_names_its_fix(make, fix):
    with pytest.raises(thresher.ConfigError, match=fix):
        thresher.App([collector()[0]], sources=make())


@pytest.mark.parametrize(
    ("module", "scheme"), [(redis, "redis"), (rabbitmq, "amqp"), (nats, "nats"), (kafka, "kafka")]
)
@pytest.mark.parametrize("password", ["hunter2", "12/hunter2", "hunter2#", "[hunter2"])
def test_a_password_is_never_shown(module, scheme, password):
    try:
        shown = repr(module.Source(f"{scheme}://me:{password}@localhost:1", "events", Event))
    except thresher.ConfigError as error:
        shown = f"{error} {error.__context__}"
    assert "hunter2" not in shown


def test_a_missing_extra_gives_the_install_command():
    script = "import sys; sys.modules['amqp'] = None; from thresher.brokers import rabbitmq"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'thresher[rabbitmq]'" in result.stderr


def test_a_sources_messages_take_its_priority_and_their_versions(make_app):
    calls = []

    @thresher.batch(coalesce_by=lambda event: event.n % 10, version_by=lambda event: event.n)
    def work(items: list[Event]):
        calls.append([event.n for event in items])

    source = Listed(events([21, 11]), priority=-1)
    app = make_app(work, sources=[source])
    [intake] = app.runtime.intakes
    app.runtime.store.publish([intake.take(source.records).drafts])
    source.records.clear()
    app.publish(Event(2))
    app.drain()
    assert calls == [[2], [21]]


def test_a_records_key_goes_when_its_letter_is_redacted(make_app):
    seen = []
    source = Listed([Record(b"bad", "a", key="ann@example.com")], from_record=seen.append)
    app = make_app(
        collector()[0], sources=[source], on_dead_letter=lambda letter: replace(letter, body=b"-")
    )
    assert app.drain() == thresher.Drained(dead=1)
    app.dead_letters.replay(force=True)
    assert [(record.body, record.key) for record in seen] == [
        (b"bad", "ann@example.com"),
        (b"-", None),
    ]


@pytest.mark.parametrize("options", [{"from_record": 1}, {"from_record": id, "decode": id}])
def test_from_record_is_a_function_in_place_of_decode(options):
    with pytest.raises(thresher.ConfigError, match="from_record takes"):
        Listed([], **options)
