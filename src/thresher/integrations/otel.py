"""OpenTelemetry spans and metrics, by the messaging conventions: `instrument(app)`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from thresher.core.context import BatchContext
from thresher.core.errors import ConfigError, error_text, traceback_text
from thresher.core.messages import Draft, Envelope, PublishOptions
from thresher.core.routing import Router

try:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise ConfigError(
        f"Telemetry needs the otel extra ({error}). Install it with: pip install 'thresher[otel]'"
    ) from None

from thresher.integrations.metrics import DESTINATION, PROCESS, PUBLISH, Metrics

MAX_LINKS = 128  # as many as the SDK keeps, unless it is told otherwise

# The trace context alone. Baggage would be stored with every message, where no hook redacts it.
_propagator = TraceContextTextMapPropagator()


def instrument(
    app: Any,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    max_links: int = MAX_LINKS,
    prometheus_port: int | range | None = None,
    prometheus_host: str = "127.0.0.1",
) -> None:
    """Trace and measure the app. Call it once, where the app is built. It opens nothing.

    The providers default to the global ones. With `prometheus_port`, each worker process serves
    its metrics on the first of those ports that is free.
    """
    if not hasattr(app, "runtime"):
        raise ConfigError(f"instrument takes a thresher.App, not a {type(app).__name__}.")
    if isinstance(app.runtime.router, _CountingRouter):
        raise ConfigError("This app is instrumented already. Call instrument once for each app.")
    if not isinstance(max_links, int) or max_links < 0:
        raise ConfigError(f"max_links must be a whole number, 0 or more; got {max_links!r}.")
    endpoints = []
    if prometheus_port is not None:
        if meter_provider is not None:
            raise ConfigError("prometheus_port brings its own meter_provider. Give one of the two.")
        from thresher.integrations.prometheus import Endpoint

        endpoints = [Endpoint(prometheus_host, prometheus_port)]
        meter_provider = endpoints[0].provider
    recorder = Metrics(meter_provider, app.handlers, app.status)
    tracer = trace.get_tracer("thresher", tracer_provider=tracer_provider)
    spans = _Spans(app, tracer, recorder, max_links)
    app.runtime.router = _CountingRouter(app.handlers.values(), app.runtime.router.now)
    app.runtime.router.add_headers = _trace_headers
    app.runtime.around_publish = spans.publish
    app.runtime.middleware = (spans.process, *app.runtime.middleware)
    app.runtime.observers += [*endpoints, recorder]


class _Tally:
    """What one call of `publish` or `publish_many` has drafted."""

    def __init__(self) -> None:
        self.ids: Sequence[str] = ()
        self.messages = 0
        self.copies: Counter[str] = Counter()

    def count(self, messages: Iterable[object]) -> Iterator[object]:
        for message in messages:
            self.messages += 1
            yield message


_tally: ContextVar[_Tally | None] = ContextVar("tally", default=None)


class _CountingRouter(Router):
    def chunks(
        self, messages: Iterable[object], options: PublishOptions, ids: list[str] | None = None
    ) -> Iterator[list[Draft]]:
        tally = _tally.get() or _Tally()  # a follow-up has none, and is counted when it is settled
        tally.ids = () if ids is None else ids
        for chunk in super().chunks(tally.count(messages), options, ids):
            tally.copies.update([draft.queue for draft in chunk])
            yield chunk


class _Spans:
    def __init__(self, app: Any, tracer: trace.Tracer, recorder: Metrics, max_links: int) -> None:
        self._app = app
        self._tracer = tracer
        self._recorder = recorder
        self._max_links = max_links

    @contextmanager
    def publish(self, cls: type | None) -> Iterator[None]:
        name, attributes = "publish", PUBLISH | _operation("send")
        if cls is not None:
            name, attributes[DESTINATION] = f"publish {cls.__name__}", cls.__name__
        span = self._tracer.start_span(name, kind=SpanKind.PRODUCER, attributes=attributes)
        tally, failure, started = _Tally(), None, time.perf_counter()
        token = _tally.set(tally)
        with self._current(span):
            try:
                yield
            except BaseException as error:
                failure = type(error).__name__
                raise
            finally:
                _tally.reset(token)
                if cls is None:
                    span.set_attribute("messaging.batch.message_count", tally.messages)
                elif tally.ids:
                    span.set_attribute("messaging.message.id", tally.ids[0])
                self._recorder.published(tally.copies, time.perf_counter() - started, failure)

    @contextmanager
    def process(self, batch: BatchContext) -> Iterator[None]:
        links, dropped = _links(batch.members, self._max_links)
        attributes: dict[str, Any] = {
            **PROCESS,
            **_operation("process"),
            DESTINATION: batch.handler,
            "thresher.batch.id": batch.id,
            "thresher.batch.root_id": batch.root_id,
            "thresher.batch.attempt": batch.attempt,
        }
        if self._app.handlers[batch.handler].takes_list:
            attributes["messaging.batch.message_count"] = len(batch.members)
        else:
            attributes["messaging.message.id"] = batch.members[0].id
        if batch.tenant is not None and not self._app.runtime.hook:
            attributes["thresher.tenant"] = batch.tenant
        if dropped:
            attributes["thresher.links.dropped"] = dropped
        # A trace of its own: whatever span was open when the worker started did not cause this.
        span = self._tracer.start_span(
            f"process {batch.handler}", Context(), SpanKind.CONSUMER, attributes, links
        )
        with self._current(span):
            yield

    @contextmanager
    def _current(self, span: Span) -> Iterator[None]:
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except BaseException as error:
                self._mark_failed(span, error)
                raise

    def _mark_failed(self, span: Span, error: BaseException) -> None:
        if not span.is_recording():
            return
        kind = type(error).__name__
        span.set_attribute("error.type", kind)
        if self._app.runtime.hook:  # its errors may hold what the hook is there to redact
            span.set_status(StatusCode.ERROR)
            return
        # Not record_exception, which trusts str(error) to work and to be short.
        text, stack = error_text(error), traceback_text(error)
        span.set_status(StatusCode.ERROR, text)
        span.add_event(
            "exception",
            {"exception.type": kind, "exception.message": text, "exception.stacktrace": stack},
        )


def _operation(kind: str) -> dict[str, str]:
    # messaging.system is the older name of messaging.system.name, and many backends look for it.
    return {"messaging.operation.type": kind, "messaging.system": "thresher"}


def _trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return headers


def _links(members: Sequence[Envelope[Any]], most: int) -> tuple[list[Link], int]:
    """A link to each span that published a member, and how many were left out."""
    by_parent: dict[str, Envelope[Any]] = {}
    for member in members:
        if parent := member.headers.get("traceparent"):
            by_parent.setdefault(parent, member)
    # Sampled spans first, since no backend has the others. The flag is the header's last bit.
    parents = sorted(by_parent, key=lambda parent: parent[-1] not in "13579bdf")
    links = []
    for member in (by_parent[parent] for parent in parents[:most]):
        carried = _propagator.extract(member.headers, Context())
        if (origin := trace.get_current_span(carried).get_span_context()).is_valid:
            links.append(Link(origin, {"messaging.message.id": member.id}))
    return links, max(0, len(parents) - most)
