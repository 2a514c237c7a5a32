"""The producer, the worker and the subscriber of examples/, in each language, across a kill."""

import json
import signal
import sys

import pytest

from processes import ROOT, environment, eventually, run
from relay import Relay


@pytest.fixture(scope="session")
def generated():
    """The code that the Python and Node examples import."""
    run(ROOT / "tests/interop/generate")


@pytest.fixture(params=["python", "node", "rust"])
def example(request, generated, stowq, start):
    def start_example(name, *args, server=None):
        command = {
            "python": [sys.executable, ROOT / f"examples/python/{name}.py"],
            "node": ["node", ROOT / f"examples/node/{name}.mjs"],
            "rust": [ROOT / f"target/debug/examples/{name}"],
        }[request.param]
        return start(*command, *args, env=environment(STOWQ_SERVER=server or stowq.address()))

    return start_example


@pytest.fixture
def relay(stowq, cleanup):
    return cleanup.enter_context(Relay(stowq.host, stowq.ports["grpc"]))


def job(name, work_ms=0):
    return json.dumps({"name": name, "work_ms": work_ms})


def test_a_producer_stores_each_line_once_across_kills(example, stowq):
    lines = [f"line {number}" for number in range(300)]
    producer = example("producer", "jobs")
    for part in (lines[:150], lines[150:]):
        producer.write("".join(f"{line}\n" for line in part))
        producer.expect(f"sent {part[20]}")
        stowq.restart()
    assert producer.finish() == 0
    assert stowq.cli("list", "range", "jobs").splitlines() == lines


def test_a_push_whose_reply_was_lost_is_not_stored_twice(example, stowq, relay):
    producer = example("producer", "jobs", server=relay.address)
    producer.write("a\n")
    producer.expect("sent a")
    with relay.losing_replies():
        producer.write("b\n")
        eventually(lambda: stowq.counts("jobs")["ready"] == 2)
        stowq.restart()
    assert producer.finish() == 0
    assert stowq.cli("list", "range", "jobs") == "a\nb\n"


def test_a_job_that_spans_a_kill_is_done_once(example, stowq):
    stowq.cli("list", "push", "jobs", job("a", 500), job("b"))
    worker = example("worker", "jobs")
    assert worker.line() == "started a attempt 1"
    stowq.kill()
    assert worker.line() == "done a"
    stowq.restart()
    assert [worker.line(), worker.line()] == ["started b attempt 1", "done b"]
    eventually(lambda: stowq.cli("key", "list") == "")
    assert worker.stop(signal.SIGINT) == 0


def test_a_delivery_lost_with_its_connection_comes_again_uncharged(example, stowq, relay):
    stowq.cli("policy", "jobs", "--lease", "1h")
    stowq.cli("list", "push", "jobs", job("a"))
    worker = example("worker", "jobs", server=relay.address)
    worker.expect("done a")
    eventually(lambda: stowq.cli("key", "list") == "")
    with relay.losing_replies():
        stowq.cli("list", "push", "jobs", job("b"))
        eventually(lambda: stowq.counts("jobs")["leased"] == 1)
    assert worker.line() == "started b attempt 1"


def test_a_failing_job_is_retried_and_ends_among_the_dead_letters(example, stowq):
    stowq.cli("group", "create", "orders", "billing")
    stowq.cli("policy", "orders", "-g", "billing", "--max-attempts", 2, "--backoff", "10ms")
    stowq.cli("stream", "append", "orders", "not json", job("a"))
    example("worker", "orders", "billing").expect("done a")
    letter = eventually(lambda: stowq.cli("dead", "list", "orders", "-g", "billing", "--json"))
    letter = json.loads(letter)
    assert (letter["message"]["text"], letter["attempts"]) == ("not json", 2)
    assert letter["reason"]


def test_a_stopping_worker_finishes_its_job_and_leaves_the_rest(example, stowq):
    stowq.cli("list", "push", "jobs", job("a", 1000), job("b"))
    worker = example("worker", "jobs")
    assert worker.line() == "started a attempt 1"
    assert worker.stop() == 0
    assert worker.rest() == ["done a"]
    delivery = json.loads(stowq.cli("receive", "jobs", "--json"))
    assert (delivery["message"]["text"], delivery["attempt"]) == (job("b"), 1)
    assert stowq.counts("jobs") == dict(scheduled=0, ready=0, leased=1, waiting=0, dead=0)


def test_a_worker_stops_while_the_broker_is_away(example, stowq):
    stowq.cli("list", "push", "jobs", job("a"))
    worker = example("worker", "jobs")
    eventually(lambda: stowq.cli("key", "list") == "")
    stowq.kill()
    assert worker.stop() == 0


def test_a_worker_ends_at_a_refusal(example):
    assert example("worker", "orders", "missing").finish() != 0


def test_a_subscriber_returns_after_a_kill(example, stowq):
    subscriber = example("subscriber", "news.*")
    for text in ("before", "after"):
        assert subscriber.line() == "subscribed"
        stowq.cli("publish", "news.tech", text)
        assert subscriber.line() == f"news.tech {text}"
        stowq.restart()
