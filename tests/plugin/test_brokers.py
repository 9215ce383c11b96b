"""A test reaches no broker."""

import asyncio
from dataclasses import dataclass

import thresher
from thresher import brokers


@dataclass
class Order:
    n: int


def test_sources_do_not_start_and_senders_do_not_send(harness):
    connections = []

    class Source(brokers.Source):
        def open(self, lease, alone):
            connections.append("source")

    send = brokers.sender("test", lambda: connections.append("sender"), "orders", Order)
    test = harness(send, sources=[Source("orders", Order)])

    async def main():
        async with test.app.running():
            await test.app.publish_async(Order(1))
            return await test.advance_async(1)

    assert asyncio.run(main()).handled == 1
    test.publish(Order(2))
    assert test.app.drain() == thresher.Drained(handled=1)
    assert [call.items for call in test.calls_of(send)] == [[Order(1)], [Order(2)]]
    assert connections == []
