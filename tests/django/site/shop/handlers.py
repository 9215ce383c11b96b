from dataclasses import dataclass

from django.db import transaction

import thresher
from thresher.integrations.django import close_stale_connections

from .models import Order


@dataclass
class Placed:
    order: int


@dataclass
class Shipped:
    order: int


@thresher.batch
def ship(events: list[Placed]):
    with transaction.atomic():
        Order.objects.filter(pk__in=[event.order for event in events]).update(shipped=True)
        app.publish_many([Shipped(event.order) for event in events])


@thresher.handler
async def mail(event: Shipped):
    await Order.objects.filter(pk=event.order).aupdate(mailed=True)


app = thresher.App([ship, mail], store="django://default", middleware=[close_stale_connections])


@transaction.atomic
def place(number):
    Order.objects.create(pk=number)
    app.publish(Placed(number))


def finished():
    return sorted(Order.objects.filter(shipped=True, mailed=True).values_list("pk", flat=True))
