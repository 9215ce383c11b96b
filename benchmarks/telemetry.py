"""What telemetry costs: `python -m benchmarks.telemetry`.

The store is in memory and the handler is empty, so nothing hides the cost. The figures are
microseconds of processor time for each message, the least of several interleaved rounds.
"""

import time
import timeit
from collections import defaultdict
from dataclasses import dataclass

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import thresher
from thresher.integrations.otel import instrument

ROUNDS = 7
SINGLES = 2_000
MANY = 10_000


@dataclass
class Order:
    number: int


@thresher.batch(size=500)
def ship(orders: list[Order]) -> None:
    pass


def with_sdk(app):
    meters = MeterProvider([InMemoryMetricReader()])
    instrument(app, tracer_provider=TracerProvider(), meter_provider=meters)


def timed(work, count):
    started = time.process_time()
    work()
    return (time.process_time() - started) / count * 1e6


def one_round(set_up):
    app = thresher.App([ship], store="memory://")
    set_up(app)
    app.status()  # creates the schema
    figures = (
        timed(lambda: [app.publish(Order(n)) for n in range(SINGLES)], SINGLES),
        timed(app.drain, SINGLES),
        timed(lambda: app.publish_many(map(Order, range(MANY))), MANY),
    )
    app.close()
    return figures


def seams():
    """All that a publish does for telemetry while it is off. A call does less."""
    app = thresher.App([ship])
    code = "with app.runtime.around_publish(Order): app.runtime.router.add_headers"
    names = {"app": app, "Order": Order}
    return min(timeit.repeat(code, timer=time.process_time, number=10**5, globals=names)) * 10


def main():
    modes = {"off": lambda app: None, "on, no SDK": instrument, "on, SDK": with_sdk}
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        for name, set_up in modes.items():
            rounds[name].append(one_round(set_up))
    print(f"{'':12}{'publish':>14}{'drain':>14}{'publish_many':>14}")
    for name, figures in rounds.items():
        print(f"{name:12}" + "".join(f"{min(c):14.1f}" for c in zip(*figures, strict=True)))
    print(f"The unused seams take {seams():.2f} of a publish's microseconds.")


if __name__ == "__main__":
    main()
