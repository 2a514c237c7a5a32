"""redis-cli and redis-benchmark. A run on a real Redis shows that each test is fair."""

import csv

import pytest

from processes import run


@pytest.fixture
def target(redis_server):
    return ["-h", redis_server.host, "-p", redis_server.port]


@pytest.fixture(params=["-2", "-3"])
def redis_cli(request, target):
    return ["redis-cli", request.param, *target]


def test_a_queue(redis_cli, redis_server, start):
    waiter = start(*redis_cli, "BRPOP", "jobs", 0)
    assert run(*redis_cli, "LPUSH", "jobs", "a", "b") == "2\n"
    assert waiter.rest() == ["jobs", "a"]
    assert run(*redis_cli, "--scan") == "jobs\n"


def test_a_delayed_queue_and_a_group(redis_cli):
    script = {
        "ZADD later 1000 due 9e12 future": "2",
        "ZRANGEBYSCORE later -inf 2000": "due",
        "ZREM later due": "1",
        "XGROUP CREATE orders billing $ MKSTREAM": "OK",
        "XADD orders 1-1 item book": "1-1",
        "XREADGROUP GROUP billing ann STREAMS orders >": "orders 1-1 item book",
        "XACK orders billing 1-1": "1",
    }
    assert run(*redis_cli, stdin="\n".join(script)).split() == " ".join(script.values()).split()


def test_a_pattern_subscription(redis_cli, start):
    subscriber = start(*redis_cli, "PSUBSCRIBE", "news.*")
    subscriber.expect("1")
    assert run(*redis_cli, "PUBLISH", "news.tech", "hello") == "1\n"
    assert [subscriber.line() for _ in range(4)] == ["pmessage", "news.*", "news.tech", "hello"]


def test_pipe(target, redis_server):
    bodies = [f"{number:05}" for number in range(20_000)]
    framed = "".join(f"*3\r\n$5\r\nRPUSH\r\n$1\r\nq\r\n$5\r\n{body}\r\n" for body in bodies)
    output = run("redis-cli", *target, "--pipe", stdin=framed + "RPUSH q inline\r\n")
    assert "errors: 0, replies: 20001" in output
    assert redis_server.client(decode_responses=True).lrange("q", 0, -1) == [*bodies, "inline"]


@pytest.mark.parametrize("pipeline", [1, 16])
def test_redis_benchmark(target, redis_server, pipeline):
    tests = ["PING_INLINE", "PING_MBULK", "LPUSH", "RPUSH", "LPOP", "ZADD", "ZPOPMIN", "XADD"]
    load = ["-n", 1600, "-c", 10, "-P", pipeline, "-t", ",".join(tests)]
    rows = csv.DictReader(run("redis-benchmark", *target, *load, "--csv").splitlines())
    assert [row["test"] for row in rows] == tests
    client = redis_server.client()
    assert (client.llen("mylist"), client.xlen("mystream")) == (1600, 1600)
