"""`stowq import` from a real Redis. Both sides are read back with the same Redis commands."""

import json
import math
import random
import shutil
import socket
import threading

import pytest

from processes import STOWQ, environment, eventually, run
from relay import Relay

BINARY = bytes(range(256))
LAST_ID = f"{2**64 - 1}-{2**64 - 1}"
# What XINFO says of Redis's trees, and of its recent `XADD … IDMP` ids.
NOT_DATA = (b"radix-", b"idmp-", b"iids-", b"pids-")


def raw(server, **options):
    """A client that leaves replies as they came."""
    client = server.client(protocol=2, **options)
    client.response_callbacks.clear()
    return client.execute_command


def fields(reply):
    return dict(zip(reply[::2], reply[1::2], strict=True))


def dump(server):
    """All that Redis clients can learn of the lists, sorted sets and streams."""
    call, keys = raw(server), {}
    for key in call("KEYS", "*"):
        match call("TYPE", key):
            case b"list":
                keys[key] = call("LRANGE", key, 0, -1)
            case b"zset":
                scores = fields(call("ZRANGE", key, 0, -1, "WITHSCORES"))
                keys[key] = [(member, float(score)) for member, score in scores.items()]
            case b"stream":
                info = fields(call("XINFO", "STREAM", key, "FULL", "COUNT", 0))
                keys[key] = {name: it for name, it in info.items() if not name.startswith(NOT_DATA)}
    return keys


@pytest.fixture
def source(real_redis):
    return raw(real_redis)


@pytest.fixture
def begin(stowq, real_redis, start):
    def begin_import(*args, url=real_redis.url, **variables):
        env = environment(STOWQ_SERVER=stowq.address(), **variables)
        return start(STOWQ, "import", url, "--json", *args, env=env)

    return begin_import


@pytest.fixture
def import_keys(begin):
    """Gives the exit code, and each key's last outcome with its note."""

    def run_import(*args, **options):
        program = begin(*args, **options)
        lines = [json.loads(line) for line in program.rest()]
        outcomes = {it["key"]: f"{it['outcome']}: {it['note']}".strip(": ") for it in lines}
        return program.finish(), outcomes

    return run_import


@pytest.fixture
def relay(real_redis, cleanup):
    relay = cleanup.enter_context(Relay(real_redis.host, real_redis.port))
    relay.url = f"redis://{relay.address}"
    return relay


def on_nth(relay, command, nth, action):
    """Runs `action` just before Redis gets its nth request that holds `command`."""
    seen = []

    def watch(data):
        if command in data:
            seen.append(data)
            if len(seen) == nth:
                action()

    relay.on_request = watch


def add_worked_stream(source, key, length):
    for number in range(1, length + 1):
        source("XADD", key, f"{number}-{number % 3}", "body", number, "n", number)
    source("XGROUP", "CREATE", key, "billing", 0)
    source("XREADGROUP", "GROUP", "billing", "ann", "COUNT", length // 2, "STREAMS", key, ">")
    source("XREADGROUP", "GROUP", "billing", BINARY, "COUNT", length // 4, "STREAMS", key, ">")


def test_everything_comes_across_and_survives_a_kill(source, real_redis, stowq, import_keys):
    rng = random.Random(1)
    source("LPUSH", BINARY, b"", BINARY, b"a", b"a", *map(str, range(5000)))
    source("RPUSH", "", "under the empty key")
    source("RPUSH", "large", *(rng.randbytes(size) for size in [1] * 50 + [3 << 20] * 4))
    scores = [math.inf, -math.inf, 0, -1.5, 5e-324, 1.7976931348623157e308, 0.1, 2**53 + 2]
    source(
        "ZADD", "scores", *(x for n, it in enumerate(scores) for x in (it, BINARY[: 40 * n + 1]))
    )
    source("ZADD", "many", *(x for n in range(3000) for x in (rng.random() * 1e12, n)))
    source("ZADD", "many", "-0", "minus zero", 7, b"long" * 1000, 7, b"")

    add_worked_stream(source, "orders", 3000)
    source("XACK", "orders", "billing", "2-2")
    source("XDEL", "orders", "9-0", "3000-0")
    source("XTRIM", "orders", "MINID", 5)
    source("XCLAIM", "orders", "billing", "bob", 0, "7-1", "TIME", 12345, "RETRYCOUNT", 9)
    source("XNACK", "orders", "billing", "FAIL", "IDS", 1, "8-2")
    source("XGROUP", "CREATECONSUMER", "orders", "billing", "idle")
    source("XGROUP", "CREATE", "orders", BINARY, "$")
    source("XGROUP", "CREATE", "empty", "waiting", "$", "MKSTREAM")
    for pairs in (["body", ""], ["body", "", "k", "v"], ["k", 1, "body", 2, "k", 3], [BINARY] * 2):
        source("XADD", "shapes", "*", *pairs)
    for _ in range(1200):
        source("XADD", "wide", "*", *range(60))
    for id in [*range(1, 8), LAST_ID]:
        source("XADD", "full", id, "k", "v")

    before = dump(real_redis)
    changes = real_redis.client().info()["rdb_changes_since_last_save"]
    code, outcomes = import_keys()
    assert (code, list(outcomes.values())) == (0, ["copied"] * len(before))
    assert real_redis.client().info()["rdb_changes_since_last_save"] == changes
    for loses_index in (False, True):
        stowq.kill()
        if loses_index:
            shutil.rmtree(stowq.data_dir / "index")
        stowq.restart()
        after = dump(stowq)
        assert after.keys() == before.keys()
        for key in before:
            assert after[key] == before[key], key

    code, outcomes = import_keys()
    assert (code, set(outcomes.values())) == (0, {"present"})


@pytest.mark.parametrize(("push", "args"), [("LPUSH", []), ("RPUSH", ["--in-end", "right"])])
def test_a_queue_stays_first_in_first_out(source, stowq, import_keys, push, args):
    source(push, "jobs", "a", "b")
    assert import_keys(*args) == (0, {"jobs": "copied"})
    raw(stowq)(push, "jobs", "c")
    stowq.cli("list", "push", "jobs", "d")
    assert stowq.cli("consume", "jobs", "--max", 4).split() == list("abcd")


def test_a_waiting_consumer_gets_what_is_imported(source, stowq, import_keys, start):
    source("ZADD", "later", 1, "due", "+inf", "never")
    consumer = start(STOWQ, "consume", "later", "--server", stowq.address())
    assert import_keys() == (0, {"later": "copied"})
    assert consumer.line() == "due"


def test_a_policy_set_beforehand_leases_the_pending_entries(source, stowq, import_keys):
    add_worked_stream(source, "orders", 4)
    stowq.cli("policy", "orders", "-g", "billing", "--lease", "50ms")
    assert import_keys() == (0, {"orders": "copied"})
    eventually(lambda: stowq.counts("orders")["ready"] == 4)
    lines = stowq.cli("receive", "orders", "-g", "billing", "-n", 4, "--json").splitlines()
    seen = [(it["message"]["text"], it["attempt"]) for it in map(json.loads, lines)]
    assert seen == [("1", 2), ("2", 2), ("3", 2), ("4", 1)]


def test_a_dry_run_tells_what_a_real_one_does(source, stowq, import_keys):
    source("RPUSH", "app:jobs", "a")
    source("RPUSH", "app:huge", *"a" * 2000, b"x" * ((3 << 20) + 1))
    source("RPUSH", "app:" + "k" * 1024, "a")
    source("RPUSH", "app:taken", "theirs")
    source("ZADD", "app:expiring", 1, "a")
    source("EXPIRE", "app:expiring", 1000)
    source("HSET", "app:hash", "k", "v")
    source("RPUSH", "other", "a")
    stowq.cli("list", "push", "app:taken", "ours")

    code, plan = import_keys("--pattern", "app:*", "--dry-run")
    assert code == 1
    assert list(dump(stowq)) == [b"app:taken"]
    assert plan["app:jobs"] == "to copy"
    assert plan["app:expiring"] == "to copy: without its expiry"
    assert plan["app:hash"] == "skipped: stowq has no such type"
    assert plan["app:taken"].startswith("failed: stowq has a different key")
    assert "--max-message" in plan["app:huge"]
    assert "use a shorter one" in plan["app:" + "k" * 1024]
    assert "other" not in plan

    done = {key: outcome.replace("to copy", "copied") for key, outcome in plan.items()}
    assert import_keys("--pattern", "app:*") == (1, done)
    kept = {b"app:jobs": [b"a"], b"app:expiring": [(b"a", 1)], b"app:taken": [b"ours"]}
    assert dump(stowq) == kept


@pytest.mark.parametrize("victim", ["import", "broker"])
@pytest.mark.parametrize(("command", "nth"), [(b"XRANGE", 6), (b"XPENDING", 2), (b"XINFO", 2)])
def test_an_interruption_leaves_no_half_key_and_a_rerun_finishes(
    source, real_redis, stowq, relay, begin, import_keys, victim, command, nth
):
    source("LPUSH", "first", "a")
    add_worked_stream(source, "orders", 4000)
    reached, killed = threading.Event(), threading.Event()
    on_nth(relay, command, nth, lambda: (reached.set(), killed.wait()))
    program = begin(url=relay.url)
    reached.wait()
    (program.process if victim == "import" else stowq).kill()
    killed.set()
    assert program.finish() != 0
    stowq.restart()
    assert [key.split(b"-draft-")[0] for key in sorted(dump(stowq))] == [b"first", b"orders.stowq"]

    assert import_keys() == (0, {"first": "present", "orders": "copied"})
    assert dump(stowq) == dump(real_redis)


def test_a_key_made_during_the_copy_is_left_alone(source, stowq, relay, import_keys):
    source("RPUSH", "jobs", "theirs")
    stowq.cli("list", "push", "jobs.stowq-draft-99", "no draft")
    on_nth(relay, b"LLEN", 2, lambda: stowq.cli("list", "push", "jobs", "ours"))
    code, outcomes = import_keys(url=relay.url)
    assert (code, outcomes["jobs"][:6]) == (1, "failed")
    assert dump(stowq) == {b"jobs": [b"ours"], b"jobs.stowq-draft-99": [b"no draft"]}


def test_a_key_that_changes_while_it_is_read_is_copied_again(
    source, real_redis, stowq, relay, import_keys
):
    source("LPUSH", "jobs", *range(100))
    on_nth(relay, b"LRANGE", 2, lambda: source("LMOVE", "jobs", "jobs", "RIGHT", "LEFT"))
    assert import_keys(url=relay.url) == (0, {"jobs": "copied"})
    assert dump(stowq) == dump(real_redis)


def test_a_key_that_keeps_changing_is_not_imported(source, stowq, relay, import_keys):
    source("LPUSH", "jobs", "a")
    relay.on_request = lambda data: source("LPUSH", "jobs", "more")
    code, outcomes = import_keys(url=relay.url)
    assert (code, dump(stowq)) == (1, {})
    assert "keeps changing" in outcomes["jobs"]


def test_the_final_comparison_finds_later_writes(source, relay, import_keys):
    for key in ("drained", "grown", "still"):
        source("LPUSH", key, "a")

    def write():
        source("RPOP", "drained")
        source("LPUSH", "grown", "b")
        source("LPUSH", "new", "a")

    on_nth(relay, b"SCAN", 2, write)
    code, outcomes = import_keys(url=relay.url)
    assert (code, outcomes.pop("still")) == (1, "copied")
    assert outcomes.pop("new") == "failed: it is new in Redis; run again"
    assert [key for key, it in outcomes.items() if "since changed" in it] == ["drained", "grown"]


def test_a_user_that_can_only_read_is_enough(source, real_redis, stowq, import_keys, capfd):
    rights = ["+@read", "+select", "+multi", "+exec", "+time"]
    source("ACL", "SETUSER", "reader", "on", ">s3cret", "~*", *rights)
    add_worked_stream(raw(real_redis, db=3), "orders", 4)
    url = f"redis://reader:{{}}@{real_redis.host}:{real_redis.port}/3"
    assert import_keys(url=url.format("s3cret")) == (0, {"orders": "copied"})
    assert import_keys(url=url.format("s3cretly wrong")) == (1, {})
    assert "s3cret" not in capfd.readouterr().err
    assert import_keys() == (0, {})
    assert "db3 also has keys" in capfd.readouterr().err


def test_tls_checks_the_certificate(source, real_redis, import_keys, tmp_path):
    host, cert, key = real_redis.host, str(tmp_path / "cert"), str(tmp_path / "key")
    request = "req -x509 -newkey ed25519 -noenc -subj /CN=redis -addext basicConstraints=CA:FALSE"
    files = ["-addext", f"subjectAltName=IP:{host}", "-out", cert, "-keyout", key]
    run("openssl", *request.split(), *files)
    with socket.create_server((host, 0)) as free:
        port = free.getsockname()[1]
    settings = ["tls-cert-file", cert, "tls-key-file", key, "tls-auth-clients", "no"]
    source("CONFIG", "SET", *settings, "tls-port", port)
    source("LPUSH", "jobs", "a")
    url = f"rediss://{host}:{port}"
    assert import_keys(url=url) == (1, {})
    assert import_keys(url=url, SSL_CERT_FILE=cert) == (0, {"jobs": "copied"})
