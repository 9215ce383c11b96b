"""What a test costs, from entering its sandbox to leaving it.

Run it with `python -m benchmarks.pytest_plugin`.
"""

import logging
import statistics
import time
from dataclasses import dataclass
from datetime import timedelta

import thresher
from thresher.testing import Sandbox

ROUNDS = 21


@dataclass
class Order:
    number: int


@thresher.batch(max_wait=10)
def ship(orders: list[Order]) -> None:
    if Order(-1) in orders:
        raise ValueError


app = thresher.App([ship])


def ten_messages(harness):
    harness.publish(*map(Order, range(10)))
    assert harness.advance(10).handled == 10


def one_poison_in_100(harness):
    app.publish_many(map(Order, range(-1, 99)))
    with harness.expect(ValueError):
        assert harness.drain().dead == 1


def three_days_as_a_suspect(harness):
    harness.publish(Order(-1))
    with harness.expect(ValueError):
        assert harness.advance(timedelta(days=3, minutes=1)).dead == 1


def milliseconds(test):
    started = time.process_time()
    with Sandbox() as sandbox:
        test(sandbox.harness(app))
    return (time.process_time() - started) * 1000


if __name__ == "__main__":
    logging.disable()
    for test in (ten_messages, one_poison_in_100, three_days_as_a_suspect):
        median = statistics.median(milliseconds(test) for _ in range(ROUNDS))
        print(f"{test.__name__:26}{median:7.1f} ms of processor time")
