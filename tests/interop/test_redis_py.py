"""redis-py, sync and asyncio. Each test also runs on a real Redis, which shows that it is fair."""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio

from processes import eventually


@pytest.fixture(params=["sync", "asyncio"])
def flavour(request):
    return redis if request.param == "sync" else redis.asyncio


@pytest.fixture(params=[2, 3])
def client(request, flavour, redis_server):
    options = dict(protocol=request.param, decode_responses=True)
    return flavour.Redis(host=redis_server.host, port=redis_server.port, **options)


@pytest.fixture
def wait():
    """Gives a call's result in either flavour, so that each test is written once."""
    with asyncio.Runner() as runner:

        async def result_of(awaitable):
            return await awaitable

        yield lambda call: runner.run(result_of(call)) if inspect.isawaitable(call) else call


def test_lpush_wakes_brpop(client, wait, redis_server):
    def push_once_blocked():
        other = redis_server.client()
        eventually(lambda: other.info("clients")["blocked_clients"] == 1)
        other.lpush("jobs", "a", "b")

    with ThreadPoolExecutor() as pool:
        pool.submit(push_once_blocked)
        assert list(wait(client.brpop(["urgent", "jobs"], 0))) == ["jobs", "a"]
    assert list(wait(client.brpop("jobs", 1))) == ["jobs", "b"]
    assert wait(client.brpop("jobs", 0.01)) is None


def test_a_delayed_queue(client, wait):
    now = time.time()
    wait(client.zadd("later", {"second": now - 1, "first": now - 2, "future": now + 60}))
    due = wait(client.zrangebyscore("later", "-inf", now, start=0, num=10, withscores=True))
    assert list(map(tuple, due)) == [("first", now - 2), ("second", now - 1)]
    move = client.pipeline().zrem("later", "first").lpush("jobs", "first")
    assert wait(move.execute()) == [1, 1]
    assert wait(client.zrem("later", "first")) == 0
    assert wait(client.zrange("later", 0, -1)) == ["second", "future"]


def test_a_pattern_subscription(client, wait):
    subscriber = client.pubsub()
    wait(subscriber.psubscribe("news.[st]*"))
    assert wait(subscriber.get_message(timeout=30))["type"] == "psubscribe"
    assert [wait(client.publish(name, "hello")) for name in ("news.art", "news.tech")] == [0, 1]
    copy = dict(type="pmessage", pattern="news.[st]*", channel="news.tech", data="hello")
    assert wait(subscriber.get_message(timeout=30)) == copy


def test_a_consumer_group(client, wait):
    wait(client.xgroup_create("orders", "billing", "$", mkstream=True))
    with pytest.raises(redis.ResponseError, match="BUSYGROUP"):
        wait(client.xgroup_create("orders", "billing"))
    first, second = (wait(client.xadd("orders", {"item": item})) for item in ("book", "pen"))
    assert wait(client.xreadgroup("billing", "ann", {"orders": ">"}, count=10, block=1000))
    assert wait(client.xack("orders", "billing", first)) == 1
    claimed = wait(client.xautoclaim("orders", "billing", "bob", 0))
    assert claimed == ["0-0", [(second, {"item": "pen"})], []]
    [pending] = wait(client.xpending_range("orders", "billing", "-", "+", 10))
    assert (pending["consumer"], pending["times_delivered"]) == ("bob", 2)
    [group] = wait(client.xinfo_groups("orders"))
    assert (group["consumers"], group["pending"], group["lag"]) == (2, 1, 0)
