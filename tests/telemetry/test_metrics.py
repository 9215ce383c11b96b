import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import thresher
from tests.support.messages import Spy, jobs
from thresher.integrations import metrics
from thresher.integrations.metrics import CATALOGUE, DESTINATION


@dataclass
class Order:
    n: int


@thresher.batch(coalesce_by=lambda order: order.n, probe=thresher.Probe.bisect(retry_for=0))
def picky(items: list[Order]):
    if Order(2) in items:
        raise ValueError("not two")


def test_a_probe_is_counted_in_messages(make_app, telemetry, clock):
    app = telemetry(make_app(picky))
    app.publish_many([Order(n % 8) for n in range(24)], tenant="acme")
    app.drain()
    calls = telemetry.spans("process")
    failed = [span for span in calls if "error.type" in span.attributes]

    def members(spans):
        return sum(span.attributes["messaging.batch.message_count"] for span in spans)

    assert telemetry.by("thresher.outcomes", "thresher.outcome") == {
        "handled": 21,
        "dead": 3,
        "retried": members(failed) - 3,
    }
    assert telemetry.point("messaging.client.sent.messages").value == 24
    assert telemetry.point("messaging.client.consumed.messages").value == members(calls)
    assert telemetry.point("thresher.coalesced").value == 14
    assert telemetry.point("thresher.probe.calls").value == len(calls) - 3
    assert telemetry.point("thresher.wait").count == 24
    size, items = map(telemetry.point, ["thresher.batch.size", "thresher.batch.items"])
    assert (size.count, size.sum, items.sum) == (1, 24, 8)

    recorded = telemetry.metrics()
    assert recorded.keys() == {metric.name for metric in CATALOGUE}
    assert {key for points in recorded.values() for p in points for key in p.attributes} == {
        "messaging.system.name",
        "messaging.operation.name",
        DESTINATION,
        "error.type",
        "thresher.cause",
        "thresher.outcome",
        "thresher.state",
    }
    assert "acme" not in repr(recorded)


def test_the_other_outcomes_and_follow_ups(open_app, clock, telemetry):
    @thresher.handler(rules=[thresher.On(KeyError).discard()])
    def sort(order: Order, outcome: thresher.Outcome):
        if order.n == 0:
            outcome.publish(Order(1))
        else:
            raise KeyError if order.n == 1 else thresher.RetryLater(60)

    app = telemetry(open_app("memory://", sort, clock=clock))
    app.publish(Order(0))
    app.publish(Order(2), tenant="slow")
    app.publish(Order(3), expires_in=1)
    clock.advance(2)
    app.drain()
    outcomes = telemetry.by("thresher.outcomes", "thresher.outcome")
    assert outcomes == {"handled": 1, "discarded": 1, "paused": 1, "expired": 1}
    assert telemetry.by("messaging.client.sent.messages", DESTINATION) == {"sort": 4}
    assert telemetry.by("thresher.queue.state", "thresher.state") == {"paused": 1}
    assert telemetry.point("thresher.backlog.age").value == pytest.approx(2, abs=0.1)


def test_wait_leaves_out_a_delay(open_app, clock, telemetry):
    app = telemetry(open_app("memory://", picky, clock=clock))
    app.publish(Order(0))
    app.publish(Order(1), delay=100)
    clock.advance(107)
    app.drain()
    wait = telemetry.point("thresher.wait")
    assert (wait.min, wait.max) == pytest.approx((7, 107), abs=0.1)


def test_only_a_worker_reports_the_backlog_and_not_for_ever(make_app, telemetry, monkeypatch):
    app = telemetry(make_app(picky))
    app.publish_many([Order(0), Order(1)], delay=1000)
    assert "thresher.backlog" not in telemetry.metrics()
    app.drain()
    assert telemetry.by("thresher.backlog", "thresher.state") == {"scheduled": 2}
    with monkeypatch.context() as patch:
        later = time.monotonic() + 4 * metrics.BACKLOG_INTERVAL
        patch.setattr(time, "monotonic", lambda: later)
        assert "thresher.backlog" not in telemetry.metrics()


def test_two_apps_on_one_provider_both_report_their_backlog(open_app, telemetry):
    for name in ("first", "second"):
        app = telemetry(open_app("memory://", thresher.batch(picky.function, name=name)))
        app.publish(Order(0), delay=1000)
        app.drain()
    assert telemetry.by("thresher.backlog", DESTINATION) == {"first": 1, "second": 1}


def test_gauges_tell_of_suspects_and_since_when(make_app, telemetry, clock):
    app = telemetry(make_app(Spy().handler))
    app.publish_many(jobs(5, bad=[1]))
    start = clock.now()
    for _ in range(2):  # the gauges are read as a drain ends, unless they were just read
        app.drain()
        clock.advance(11)
    assert telemetry.by("thresher.queue.state", "thresher.state") == {"degraded": 1}
    assert telemetry.point("thresher.suspects").value == 1
    assert 0 <= telemetry.point("thresher.queue.since").value - start < 1


def test_the_manual_lists_the_catalogue():
    page = (Path(__file__).parents[2] / "docs/telemetry.md").read_text()
    assert [metric.name for metric in CATALOGUE if f"| `{metric.name}` |" not in page] == []
