"""An endpoint for Prometheus in each worker process. `otel.instrument` sets it up."""

import logging

from thresher.core.errors import ConfigError
from thresher.stores.store import Store
from thresher.worker.observer import Observer

try:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import CollectorRegistry, start_http_server
except ImportError as error:
    raise ConfigError(
        f"prometheus_port needs the prometheus extra ({error}). "
        "Install it with: pip install 'thresher[prometheus]'"
    ) from None

log = logging.getLogger("thresher")


class Endpoint(Observer):
    """It listens once a worker runs. Publishers and other commands import the app too."""

    def __init__(self, host: str, ports: int | range) -> None:
        self._ports = range(ports, ports + 1) if isinstance(ports, int) else ports
        valid = isinstance(self._ports, range) and self._ports
        if not (valid and all(0 < port < 2**16 for port in self._ports)):
            raise ConfigError(
                "prometheus_port takes a port, or a range with one for each worker process, as in "
                f"range(9464, 9468); got {ports!r}."
            )
        self._host = host
        self._listening = self._warned = False
        self._registry = CollectorRegistry()
        reader = PrometheusMetricReader(registry=self._registry)
        self.provider = MeterProvider(metric_readers=[reader])

    def flush(self, store: Store) -> None:
        if self._listening:
            return
        for port in self._ports:
            try:
                start_http_server(port, self._host, self._registry)
            except OSError as error:
                failure = error
            else:
                self._listening = True
                log.info("Serving metrics at http://%s:%d/metrics.", self._host, port)
                return
        # The process that this one replaces may hold the port a little longer, so keep trying.
        if not self._warned:
            self._warned = True
            log.warning(
                "This worker cannot serve its metrics on %s, ports %d to %d: %s. It keeps trying. "
                "Give prometheus_port a range with a free port for each worker process.",
                self._host, self._ports[0], self._ports[-1], failure.strerror,
            )  # fmt: skip
