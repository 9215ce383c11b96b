import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from thresher.integrations.otel import instrument


class Telemetry:
    """The real SDK, exporting to memory."""

    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._tracers = TracerProvider(shutdown_on_exit=False)
        self._tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracer = self._tracers.get_tracer("test")

    def __call__(self, app, **options):
        instrument(app, tracer_provider=self._tracers, meter_provider=self._meters, **options)
        return app

    def spans(self, prefix=""):
        return [s for s in self._exporter.get_finished_spans() if s.name.startswith(prefix)]

    def metrics(self):
        data = self._reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {metric.name: metric.data.data_points for metric in found}

    def point(self, name):
        [point] = self.metrics()[name]
        return point

    def by(self, name, attribute):
        """The values that are not 0."""
        return {p.attributes.get(attribute): p.value for p in self.metrics()[name] if p.value}


@pytest.fixture
def telemetry():
    return Telemetry()
