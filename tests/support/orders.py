"""A small app's parts, for the tests of the command line and the dashboard."""

from dataclasses import dataclass
from random import Random

import thresher
from thresher.core.messages import FRONT
from thresher.core.policy.state import Mode
from thresher.core.sources import Source
from thresher.stores.queue.exchange import exchange
from thresher.stores.queue.leases import renew
from thresher.stores.queue.room import Claimant, Leased, Room, Turn
from thresher.stores.queue.rows import Reader
from thresher.stores.sources import intake as sources

HOSTILE = "<script>alert(1)</script> [bold]x[/nope] :smile: \x1b[2J\x9b31m\u202e\r{{7*7}}"


@dataclass
class Order:
    number: int
    key: str = ""
    note: str = ""


class Desk:
    """Makes handlers that record what they handle, and fail when they are told to."""

    def __init__(self):
        self.handled = []
        self.calls = 0
        self.error = None  # of every call
        self.bad = {}  # errors by order number

    def handler(self, name="ship", **options):
        @thresher.batch(name=name, **options)
        def handle(orders: list[Order]):
            self.calls += 1
            if self.error:
                raise self.error
            for order in orders:
                if order.number in self.bad:
                    raise self.bad[order.number]
            self.handled += [order.number for order in orders]

        return handle

    def kill(self, app, error, *numbers, note="", key="", **options):
        """Make dead letters whose ids are `o1`, `o2` and so on."""
        self.bad = dict.fromkeys(numbers, error)
        orders = [Order(number, key, note) for number in numbers]
        app.publish_many(orders, id=lambda order: f"o{order.number}", **options)
        app.drain(give_up=True)
        self.bad = {}

    def go_down(self, app, error, **options):
        self.error = error
        app.publish_many(map(Order, range(1_000, 1_200)), **options)
        app.drain()
        app.runtime.clock.advance(60)
        app.drain()


def report_source(app, state, error=None):
    """Tell the store how the source `orders` is doing, as a live worker would."""
    renew(app.runtime.database, "reader", list(app.handlers), 30)
    sources.report(app.runtime.database, "orders", "reader", state, error, alone=False)


class Unread(Source):
    def __init__(self):
        super().__init__("orders", Order)

    def open(self, lease, alone):
        raise ConnectionError


def lease(app, name="ship"):
    """Begin a call, as a worker that then goes silent."""
    policy = app.runtime.worker_context(Mode(draining=True)).policy(app.handlers[name])
    with exchange(app.runtime.database, policy, Claimant("silent", 30, Random(0)), []) as opened:
        [answer] = opened.claim(Turn(0, {"": FRONT}, 1), Room(1), Reader(policy.handler))
    return answer.leases[0] if isinstance(answer, Leased) else None
