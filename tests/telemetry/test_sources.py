from dataclasses import dataclass

import thresher
from thresher.core.sources import Record, Source


@dataclass
class Order:
    n: int


@thresher.batch
def accept(items: list[Order]):
    pass


class Listed(Source):
    """Its own reader, of two records."""

    def open(self, lease, alone):
        headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01".encode()}
        self.records = [Record(b'{"n": 1}', "1", headers), Record(b"nonsense", "2")]
        return self

    def fetch(self, limit, wait):
        records, self.records = self.records, []
        return records

    def caught_up(self):
        return not self.records

    def acknowledge(self):
        pass

    close = acknowledge


def test_a_record_is_linked_and_one_that_is_rejected_counts_as_dead(open_app, telemetry):
    app = telemetry(open_app("memory://", accept, sources=[Listed("orders", Order)]))
    app.drain()
    assert telemetry.by("thresher.outcomes", "thresher.outcome") == {"handled": 1, "dead": 1}
    [link] = telemetry.spans("process")[0].links
    assert link.context.span_id == int("b" * 16, 16)
