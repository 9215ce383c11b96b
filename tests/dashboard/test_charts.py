import re

import pytest

import thresher
from tests.support.orders import Desk, Order, lease
from thresher.dashboard.charts import BOTTOM, TOP
from thresher.dashboard.charts import charts as draw
from thresher.stores.admin import charts, pausing
from thresher.stores.admin.charts import Tally
from thresher.worker.charts import Charts
from thresher.worker.observer import Observer


class SettledOnly(Observer):
    """Leaves it to the test to say when an observer flushes."""

    def __init__(self, observer):
        self.settled = observer.settled


def tallies(app):
    return list(charts.read(app.runtime.database)["ship"].values())


def test_a_worker_records_what_it_settles_and_what_is_left(make_app):
    desk = Desk()
    app = make_app(desk.handler(size=10))
    desk.bad = {3: thresher.RetryLater(60)}
    app.publish(Order(3), tenant="acme")
    app.publish_many(map(Order, range(10, 35)))

    app.drain()

    assert [(t.handled, t.calls, t.items) for t in tallies(app)] == [(25, 4, 26)]
    assert tallies(app)[0].backlog >= 1


def test_the_backlog_counts_messages_in_every_state_but_scheduled(make_app):
    @thresher.batch(size=2, order_by=lambda order: order.key)
    def ship(orders: list[Order], outcome: thresher.Outcome):
        if orders[0].key == "fails":
            raise KeyError
        outcome.retry(orders[0], delay=600)

    app = make_app(ship)
    for key in ("retries", "fails"):
        app.publish_many(Order(number, key) for number in range(4))
        app.drain()
    app.publish_many(Order(number, str(number)) for number in range(3))
    app.publish(Order(0), delay=60)
    assert lease(app)

    assert charts.count_backlog(app.runtime.database, "ship") == 11


def test_the_backlog_is_followed_while_no_call_runs_and_only_for_an_hour(make_app, clock):
    app = make_app(Desk().handler())
    pausing.pause(app.runtime.database, "ship")
    recorder = Charts(["ship"])

    for _ in range(3):
        app.publish(Order(1))
        recorder.flush(app.runtime.store)
        clock.advance(charts.SLOT)
    assert [tally.backlog for tally in tallies(app)] == [1, 2, 3]

    clock.advance(3_600)
    recorder.flush(app.runtime.store)
    with app.runtime.database.read() as tx:
        assert len(tx.run("tallies", slot=0)) == 1


def test_a_backlog_that_is_slow_to_count_is_counted_seldom(open_app, clock, monkeypatch):
    app = open_app("memory://", clock=clock)
    monkeypatch.setattr(charts, "count_backlog", lambda *_: clock.advance(0.2) or 1_000_000)
    recorder = Charts(["ship"])

    for _ in range(290):
        recorder.flush(app.runtime.store)
        clock.advance(1)

    assert sum(tally.backlog is not None for tally in tallies(app)) == 3
    assert len(tallies(app)) >= 29


def test_a_worker_that_starts_flat_out_puts_off_its_first_count(open_app, clock, monkeypatch):
    monkeypatch.setattr("thresher.worker.charts.FLAT_OUT", 10)
    app = open_app("memory://", Desk().handler(), clock=clock)
    app.publish_many(map(Order, range(10)))
    recorder = Charts(["ship"])
    app.runtime.observers.append(SettledOnly(recorder))
    app.drain()
    counts = []
    monkeypatch.setattr(charts, "count_backlog", lambda *_: counts.append(clock.now()) or 0)
    started = clock.now()

    for _ in range(7):
        recorder.flush(app.runtime.store)
        clock.advance(10)

    assert counts == [pytest.approx(started + 60, abs=1)]


def heights(series):
    return [float(y) for y in re.findall(r"[ML][\d.]+ ([\d.]+)", series.line)]


def test_throughput_is_a_rate_of_whole_slots_and_batch_size_a_mean():
    past = {998: Tally(4_000, 0, 8, 4_000), 999: Tally(2_000, 10, 8, 2_000), 1_000: Tally(1)}

    throughput, _, size = draw(past, 0, now=10_001, window=900)

    assert (throughput.summary, size.summary) == ("200 / s", "250")
    assert [label for _, label in throughput.levels] == ["0", "200", "400"]
    assert heights(throughput.series[0])[-3:] == [BOTTOM, TOP, (BOTTOM + TOP) / 2]
    assert [series.name for series in throughput.series] == ["handled", "dead"]


def test_the_backlog_line_spans_rare_counts_but_not_a_time_with_no_worker():
    past = {slot: Tally() for slot in range(920, 950)} | {920: Tally(backlog=5)}
    past[949] = Tally(backlog=10)

    _, backlog, _ = draw(past, 1_500, now=10_000, window=900)

    [joined, latest] = backlog.series[0].line.split("M")[1:]
    assert (joined.count("L"), latest.count("L"), backlog.summary) == (1, 0, "1,500")
