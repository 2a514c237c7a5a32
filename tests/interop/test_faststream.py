"""FastStream's Redis broker. Each test also runs on a real Redis, which shows that it is fair."""

import asyncio

import pytest
from faststream.redis import ListSub, PubSub, RedisBroker, StreamSub

from processes import eventually

ORDERS = [{"order": number} for number in range(5)]


def relay_orders(server, subscription, destination):
    """Publishes the orders, and gives what a subscriber was handed."""

    async def main():
        broker, received = RedisBroker(f"redis://{server.host}:{server.port}"), []

        @broker.subscriber(**subscription)
        async def handle(body):
            received.extend(body if isinstance(body, list) else [body])

        async with broker:
            await broker.start()
            if "channel" in destination:
                await asyncio.to_thread(eventually, server.client().pubsub_numpat)
            for order in ORDERS if destination else []:
                await broker.publish(order, **destination)
            await asyncio.to_thread(eventually, lambda: len(received) >= len(ORDERS))
        return received

    return asyncio.run(main())


@pytest.mark.parametrize("batch", [False, True])
def test_a_list(redis_server, batch):
    subscription = dict(list=ListSub("jobs", batch=batch))
    assert relay_orders(redis_server, subscription, dict(list="jobs")) == ORDERS


def test_a_pattern_subscription(redis_server):
    subscription = dict(channel=PubSub("news.*", pattern=True))
    assert relay_orders(redis_server, subscription, dict(channel="news.tech")) == ORDERS


def test_a_consumer_group(redis_server):
    subscription = dict(stream=StreamSub("orders", group="billing", consumer="ann"))
    assert relay_orders(redis_server, subscription, dict(stream="orders", maxlen=100)) == ORDERS
    assert redis_server.client().xpending("orders", "billing")["pending"] == 0


def test_a_group_takes_over_from_a_dead_consumer(redis_server):
    client = redis_server.client()
    client.xgroup_create("orders", "billing", mkstream=True)
    for order in ORDERS:
        client.xadd("orders", order)
    client.xreadgroup("billing", "dead", {"orders": ">"})
    stream = StreamSub("orders", group="billing", consumer="ann", min_idle_time=1)
    received = relay_orders(redis_server, dict(stream=stream), {})
    assert [int(order["order"]) for order in received] == list(range(5))
    assert client.xpending("orders", "billing")["pending"] == 0
