"""The calls that the docs give for grpcurl, as typed, through reflection."""

import json
import re

import pytest

from processes import STOWQ, run


def command(address, call, request):
    return ["grpcurl", "-plaintext", "-d", request, address, f"stowq.v1.{call}"]


@pytest.fixture
def grpcurl(stowq):
    return lambda call, request: json.loads(run(*command(stowq.address(), call, request)))


@pytest.fixture
def replies(stowq, start):
    """Opens a stream, and gives a function that waits for its next reply."""

    def open_stream(call, request):
        program = start(*command(stowq.address(), call, request))

        def next_reply():
            text = program.line()
            while not re.search(r"^\{\}\Z|^\}\Z", text, re.MULTILINE):
                text += "\n" + program.line()
            return json.loads(text)

        return next_reply

    return open_stream


PUSH = '{"key":"jobs","messages":[{"text":"a"},{"data":"Yg=="}]}'
APPEND = (
    '{"key":"orders","messages":[{"text":"a","fields":[{"name":"k","text":"v"}]}],'
    '"idempotency_key":"x"}'
)
RECEIVE = (
    '{"source":{"key":"orders","group":"billing"},"consumer":"w1","max":10,"wait":"5s",'
    '"lease":"30s","as_text":true}'
)


@pytest.fixture
def delivery(grpcurl):
    ids = grpcurl("StreamService/Append", APPEND)["ids"]
    assert grpcurl("StreamService/CreateGroup", '{"key":"orders","group":"billing"}') == {}
    [delivery] = grpcurl("DeliveryService/Receive", RECEIVE)["deliveries"]
    assert [delivery["id"]] == ids
    return delivery


def test_serve_needs_no_flags(start, tmp_path):
    broker = start(STOWQ, "serve", cwd=tmp_path)
    assert broker.line() == "stowq ready grpc=127.0.0.1:7470"
    assert json.loads(run(*command("127.0.0.1:7470", "ListService/Push", PUSH))) == {"length": "2"}
    assert run(STOWQ, "list", "pop", "jobs") == "a\n"
    assert {"log", "index"} <= {path.name for path in (tmp_path / "stowq-data").iterdir()}
    assert broker.stop() == 0


def test_push_and_pop(grpcurl):
    assert grpcurl("ListService/Push", PUSH) == {"length": "2"}
    reply = grpcurl("ListService/Pop", '{"keys":["jobs"],"max":10,"wait":"5s","as_text":true}')
    assert reply == {"key": "jobs", "messages": [{"text": "a"}, {"text": "b"}]}


def test_schedule(grpcurl):
    request = '{"key":"later","items":[{"id":"o1","delay":"90s","message":{"text":"a"}}]}'
    assert grpcurl("DelayService/Schedule", request) == {"ids": ["o1"]}


def test_append_twice_with_one_idempotency_key(grpcurl, stowq):
    first = grpcurl("StreamService/Append", APPEND)
    assert re.fullmatch(r"\d{13}-0", first["ids"][0])
    assert grpcurl("StreamService/Append", APPEND) == first
    assert stowq.cli("stream", "range", "orders") == "a\n"


def test_receive_and_ack(grpcurl, delivery):
    assert delivery["attempt"] == 1
    assert delivery["message"] == {"text": "a", "fields": [{"name": "k", "text": "v"}]}
    request = f'{{"receipts":["{delivery["receipt"]}"]}}'
    assert grpcurl("DeliveryService/Ack", request) == {}
    assert grpcurl("DeliveryService/Ack", request) == {"stale": [delivery["receipt"]]}


def test_nack(grpcurl, delivery, stowq):
    request = f'{{"receipts":["{delivery["receipt"]}"],"delay":"10s","reason":"timeout"}}'
    assert grpcurl("DeliveryService/Nack", request) == {}
    assert grpcurl("DeliveryService/Nack", request) == {"stale": [delivery["receipt"]]}
    assert stowq.counts("orders")["waiting"] == 1


def test_consume(grpcurl, replies):
    grpcurl("ListService/Push", PUSH)
    request = '{"source":{"key":"jobs"},"consumer":"w1","max_in_flight":1,"as_text":true}'
    next_reply = replies("DeliveryService/Consume", request)
    assert "deliveries" not in next_reply()
    for text in "ab":
        [delivery] = next_reply()["deliveries"]
        assert delivery["message"] == {"text": text}
        grpcurl("DeliveryService/Ack", json.dumps({"receipts": [delivery["receipt"]]}))


def test_subscribe_and_publish(grpcurl, replies):
    request = '{"channels":["news"],"patterns":["t[ea]st"],"as_text":true}'
    next_reply = replies("PubSubService/Subscribe", request)
    assert "messages" not in next_reply()
    publish = '{"channel":"news","messages":[{"text":"a"}]}'
    assert grpcurl("PubSubService/Publish", publish) == {"receivers": "1"}
    assert next_reply() == {"messages": [{"channel": "news", "message": {"text": "a"}}]}
    grpcurl("PubSubService/Publish", publish.replace("news", "tast"))
    copy = {"channel": "tast", "pattern": "t[ea]st", "message": {"text": "a"}}
    assert next_reply() == {"messages": [copy]}


def test_health_and_the_list_of_services(stowq):
    health = run("grpcurl", "-plaintext", stowq.address(), "grpc.health.v1.Health/Check")
    assert json.loads(health) == {"status": "SERVING"}
    assert "stowq.v1.DeliveryService" in run("grpcurl", "-plaintext", stowq.address(), "list")
