"""A large app on a bad day: 30 queues, 13 of them down, and 200 failing tenants in one."""

import thresher
from tests.support.orders import Order

JOBS = ["charge_cards", "export_ledger", "index_products", "resize_images", "score_accounts"]
QUEUES = [f"{job}_{region}" for region in ("ap", "br", "eu", "in", "uk", "us") for job in JOBS]
QUEUES[-2:] = ["recalculate_customer_lifetime_value_projections_for_reporting", "send_webhooks"]
DOWN = QUEUES[-13:]  # they would come last by name, or late
TENANTS = [f"shop-{number:03}" for number in range(200)]


class Crowd:
    """Each queue takes a class of its own. An order's `note` says how it fails."""

    def __init__(self):
        self.classes = {name: type(f"Order{at}", (Order,), {}) for at, name in enumerate(QUEUES)}
        self.handlers = [self._handler(name) for name in QUEUES]
        self.schedules = [thresher.Cron("0 3 * * *", self.classes[QUEUES[3]](0))]

    def _handler(self, name):
        def handle(orders):
            for order in orders:
                if order.note == "poison":
                    raise thresher.Poison(order, reason=f"order {order.number} has no address")
                if order.note == "bad":
                    raise KeyError("sku")
                if order.note:
                    raise ConnectionRefusedError(order.note)

        handle.__annotations__["orders"] = list[self.classes[name]]
        return thresher.batch(name=name)(handle)

    def publish(self, app, queue, count=1, note="", **options):
        app.publish_many([self.classes[queue](n, note=note) for n in range(count)], **options)

    def go_wrong(self, app):
        for tenant in TENANTS:
            note = f"hooks.{tenant}.example:443 refused the connection"
            self.publish(app, "send_webhooks", note=note, tenant=tenant, id=lambda _, t=tenant: t)
            # With no passes between the failures, the handler would stop trying further tenants.
            self.publish(app, "send_webhooks", tenant=f"{tenant}-well")
        for queue in DOWN[:-1]:
            self.publish(app, queue, note="db-3.internal:5432 refused the connection")
        self.publish(app, QUEUES[0], 1_000, delay=86_400, bundle=thresher.Bundle("import"))
        self.publish(app, QUEUES[1], 3, "poison", tenant="an-unusually-long-tenant-" * 4)
        self.publish(app, QUEUES[2], note="bad")
        app.drain()
        self.publish(app, QUEUES[2], 5)
        app.runtime.clock.advance(90)
        app.drain()
        app.pause(DOWN[0])
        self.publish(app, DOWN[0], 1_000)
