"""The same random commands go to stowq and to Redis, and the replies must agree.

DIFFERENTIAL_COMMANDS sets how many are sent in all, and DIFFERENTIAL_SEED which.
"""

import os
import random
import re
import shutil

import pytest

from random_commands import LONG_IDLE_MS, Generator
from wire import Wire

COMMANDS = int(os.environ.get("DIFFERENTIAL_COMMANDS", "100000"))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))
BATCH = 400
RESTART_EVERY = 10_000

# What XINFO STREAM says of how Redis stores things.
INTERNALS = re.compile(rb"radix-tree-|idmp-|pids-|iids-")


def timeless(reply):
    """A time or an idle time, as far as it does not depend on when the test ran."""
    value = int(reply[1])
    return "time", (value < 0, value == 0 or 0 < value < LONG_IDLE_MS, value > 10**12)


def items(reply):
    return reply[1] if isinstance(reply[1], list) else []


def info(reply, name=b""):
    """A reply of XINFO without times and internals."""
    kind, value = reply
    if name in (b"idle", b"inactive", b"seen-time", b"active-time"):
        return timeless(reply)
    if name == b"pending" and kind == "*":
        return [[*row[:-2], timeless(row[-2]), row[-1]] for _, row in value]
    if items(reply) and value[0] in [("$", b"name"), ("$", b"length")]:
        pairs = zip(value[::2], value[1::2], strict=True)
        return kind, [(k, info(v, k)) for (_, k), v in pairs if not INTERNALS.match(k)]
    return (kind, [info(item) for item in value]) if items(reply) else reply


def without_idle(reply):
    """Rows of four have an idle time third, in XPENDING and in XREADGROUP with CLAIM."""
    row = items(reply)
    if len(row) == 4 and row[2][0] == row[3][0] == ":":
        return [*row[:2], timeless(row[2]), row[3]]
    return (reply[0], [without_idle(item) for item in row]) if row else reply


def comparable(command, reply, queued):
    """The reply without what may differ: times, internals, unspecified order, and one text."""
    name, (kind, value) = command[0], reply
    if kind == "-":
        text = value.decode(errors="replace")
        return re.sub(r"(?s)^(ERR unknown (sub)?command '.*?')[,.:] .*", r"\1", text)
    if not items(reply):
        return reply
    if name == b"EXEC":
        return [comparable(*pair, []) for pair in zip(queued, value, strict=True)]
    if name == b"XINFO":
        return info(reply)
    if name in (b"XPENDING", b"XREADGROUP"):
        return without_idle(reply)
    if name == b"KEYS" or (name == b"PUBSUB" and b"CHANNELS" in command[1]):
        return kind, sorted(value)
    if name == b"SCAN":
        is_whole = command[1:4] == [b"0", b"COUNT", b"1000"] and command.count(b"COUNT") == 1
        return (value[0], sorted(value[1][1])) if is_whole else "some keys"
    return reply


def compare(commands, ours, theirs, history):
    assert len(ours) == len(theirs) == len(commands)
    queued = []
    for command, our, their in zip(commands, ours, theirs, strict=True):
        history.append(command)
        if our != their and comparable(command, our, queued) != comparable(command, their, queued):
            keys = set(command[1:]) if command[0] != b"EXEC" else set()
            related = [c for c in history if keys & set(c[1:3]) or c[0].startswith(b"FLUSH")]
            before = "\n".join(repr(b" ".join(c))[:150] for c in related[-25:] + queued)
            pytest.fail(f"after\n{before}\n{command}\nstowq: {our}\nRedis: {their}", pytrace=False)
        queued = [*queued, command] if their == ("+", b"QUEUED") else queued
        queued = [] if command[0] in (b"EXEC", b"DISCARD") else queued
    del history[:-2000]


def heard(replies):
    """Copies for different subscriptions come in any order, but each one's are in order."""
    is_message = [bool(items(r)) and r[1][0][1].endswith(b"message") for r in replies]
    messages = [r for r, yes in zip(replies, is_message, strict=True) if yes]
    others = [r for r, yes in zip(replies, is_message, strict=True) if not yes]
    return sorted(messages, key=lambda message: message[1][:-1]), others


def exchange(wires, commands):
    for wire in wires:
        wire.send(commands)
    return [wire.receive() for wire in wires]


@pytest.mark.timeout(120 + COMMANDS // 500)
@pytest.mark.parametrize("protocol", [2, 3])
def test_replies_agree_with_redis(start_stowq, start_redis, protocol):
    # Small segments make reclaim part of the test.
    stowq = start_stowq("--segment-size", "256KiB")
    # A fast tick ends Redis's waits promptly, and its ACKED trims are exact only within one node.
    redis = start_redis("--hz", 500, "--stream-node-max-entries", 0, "--stream-node-max-bytes", 0)
    generator, faults = Generator(SEED * 10 + protocol), random.Random(SEED)
    sent, restarts, history = 0, 0, []
    while sent < COMMANDS // 2:
        places = [(stowq.host, stowq.ports["redis"]), (redis.host, redis.port)]
        talkers, listeners = ([Wire(*place) for place in places] for _ in range(2))
        exchange(talkers + listeners, [[b"HELLO", b"%d" % protocol]])
        for _ in range(faults.randint(1, 2 * RESTART_EVERY // BATCH)):
            ours, theirs = exchange(listeners, generator.subscriptions())
            assert heard(ours) == heard(theirs)
            commands = generator.batch(BATCH)
            compare(commands, *exchange(talkers, commands), history)
            sent += len(commands)

        ours, theirs = exchange(listeners, [[b"PING"]])
        assert heard(ours) == heard(theirs)
        exchange(listeners, [[b"RESET"]])
        faults.choice([stowq.kill, stowq.kill, stowq.stop])()
        if faults.random() < 0.3:
            shutil.rmtree(stowq.data_dir / "index")
        stowq.restart()
        restarts += 1
        for wire in talkers + listeners:
            wire.socket.close()
    print(f"RESP{protocol}: {sent} commands and {restarts} restarts")
