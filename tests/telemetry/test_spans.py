import asyncio
import sys
from dataclasses import dataclass

import pytest
from opentelemetry.trace import SpanKind, StatusCode

import thresher
from thresher.integrations.otel import MAX_LINKS, instrument


@dataclass
class Order:
    n: int


@dataclass
class Receipt:
    n: int


@thresher.batch(size=500)
def accept(items: list[Order]):
    pass


def linked(span):
    return [link.context.span_id for link in span.links]


def ids(spans):
    return [span.context.span_id for span in spans]


def test_a_batch_links_to_each_publish_once(make_app, telemetry):
    app = telemetry(make_app(accept))
    with telemetry.tracer.start_as_current_span("request") as request:
        first = app.publish(Order(1), tenant="acme")
    asyncio.run(app.publish_async(Order(2), tenant="acme"))
    app.publish_many([Order(3), Order(4)], tenant="acme")
    asyncio.run(app.publish_many_async([Order(5)] * 3, tenant="acme"))
    app.drain()

    sends, [process] = telemetry.spans("publish"), telemetry.spans("process")
    assert [span.name for span in sends] == ["publish Order"] * 2 + ["publish"] * 2
    assert {span.kind for span in sends} == {SpanKind.PRODUCER}
    assert sends[0].parent.span_id == request.context.span_id
    assert sends[0].attributes == {
        "messaging.system": "thresher",
        "messaging.system.name": "thresher",
        "messaging.operation.name": "publish",
        "messaging.operation.type": "send",
        "messaging.destination.name": "Order",
        "messaging.message.id": first,
    }
    assert [span.attributes["messaging.batch.message_count"] for span in sends[2:]] == [2, 3]
    assert (process.name, process.kind) == ("process accept", SpanKind.CONSUMER)
    assert linked(process) == ids(sends)
    assert process.attributes["messaging.batch.message_count"] == 7
    assert process.attributes["messaging.operation.type"] == "process"
    assert process.attributes["thresher.tenant"] == "acme"


def test_links_are_capped_and_sampled_spans_come_first(open_app, telemetry):
    app = telemetry(open_app("memory://", accept))
    app.publish(Order(0), headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-00"})
    for n in range(MAX_LINKS + 5):
        app.publish(Order(n))
    app.drain()
    [process] = telemetry.spans("process")
    assert linked(process) == ids(telemetry.spans("publish")[1 : MAX_LINKS + 1])
    assert process.attributes["thresher.links.dropped"] == 6


def test_a_given_context_is_kept_and_a_bad_one_does_no_harm(open_app, telemetry):
    app = telemetry(open_app("memory://", accept))
    for parent in (f"00-{'a' * 32}-{'b' * 16}-01", "nonsense", ""):
        app.publish(Order(1), headers={"traceparent": parent})
    assert app.drain().handled == 3
    assert linked(telemetry.spans("process")[0]) == [int("b" * 16, 16)]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_span_is_current_in_the_handler_and_its_follow_ups_link_to_it(
    open_app, telemetry, is_async
):
    def bill(order: Order, outcome: thresher.Outcome):
        telemetry.tracer.start_span("query").end()
        outcome.publish(Receipt(order.n))

    async def bill_async(order: Order, outcome: thresher.Outcome):
        bill(order, outcome)

    @thresher.handler
    def file(receipt: Receipt):
        pass

    app = telemetry(open_app("memory://", thresher.handler(bill_async if is_async else bill), file))
    message_id = app.publish(Order(1))
    with telemetry.tracer.start_as_current_span("start-up"):
        app.drain()
    [billing], [query] = telemetry.spans("process bill"), telemetry.spans("query")
    assert billing.parent is None
    assert billing.attributes["messaging.message.id"] == message_id
    assert "messaging.batch.message_count" not in billing.attributes
    assert query.parent.span_id == billing.context.span_id
    assert linked(telemetry.spans("process file")[0]) == ids([billing])


@pytest.mark.parametrize("hook", [None, lambda letter: letter])
def test_error_text_is_in_spans_only_without_a_hook(open_app, clock, telemetry, hook):
    def key(order):
        if order.n < 0:
            raise KeyError("card 4111-1111")

    @thresher.batch(coalesce_by=key)
    def charge(items: list[Order]):
        raise ValueError("card 4111-1111")

    app = telemetry(open_app("memory://", charge, clock=clock, on_dead_letter=hook))
    with pytest.raises(KeyError):
        app.publish(Order(-1))
    app.publish(Order(1), tenant="acme")
    assert app.drain(give_up=True).dead == 1
    failed = [span for span in telemetry.spans() if span.status.status_code is StatusCode.ERROR]
    assert [span.attributes["error.type"] for span in failed] == ["KeyError"] + ["ValueError"] * 3
    assert {"4111-1111" in span.to_json() for span in failed} == {hook is None}
    assert any("acme" in span.to_json() for span in telemetry.spans()) == (hook is None)


def test_an_unprintable_error_keeps_its_type(open_app, clock, telemetry):
    class Odd(Exception):
        def __str__(self):
            raise RuntimeError

    @thresher.handler
    def fail(order: Order):
        raise Odd

    app = telemetry(open_app("memory://", fail, clock=clock))
    app.publish(Order(1))
    app.drain(give_up=True)
    assert [letter.error_type for letter in app.dead_letters.find()] == ["Odd"]


def test_without_an_sdk_nothing_is_added_to_messages(open_app):
    headers = []

    @thresher.handler
    def look(order: Order, batch: thresher.BatchContext):
        headers.append(batch.members[0].headers)

    app = open_app("memory://", look)
    instrument(app)
    app.publish(Order(1))
    app.drain()
    assert headers == [{}]


def test_wrong_set_ups_are_named(telemetry):
    for options, fix in [
        ({"max_links": -1}, "0 or more"),
        ({"prometheus_port": "9464"}, "takes a port"),
        ({"prometheus_port": range(0)}, "takes a port"),
        ({"prometheus_port": 9464, "meter_provider": object()}, "one of the two"),
    ]:
        with pytest.raises(thresher.ConfigError, match=fix):
            instrument(thresher.App([accept]), **options)
    with pytest.raises(thresher.ConfigError, match="already"):
        telemetry(telemetry(thresher.App([accept])))
    with pytest.raises(thresher.ConfigError, match=r"takes a thresher\.App"):
        instrument(accept)


def test_it_is_not_imported_unless_asked_for_and_names_its_extra(project):
    script = (
        "import sys, thresher, thresher.cli\n"
        "assert 'opentelemetry' not in sys.modules\n"
        "sys.modules['opentelemetry'] = None\n"
        "import thresher.integrations.otel"
    )
    assert "pip install 'thresher[otel]'" in project.run(sys.executable, "-c", script).stderr
