"""Random commands, valid and not, whose replies depend on nothing but the commands before them."""

import random
import re
from collections.abc import Callable

from wire import Command

# A consumer is idle this long only if XCLAIM's IDLE says so.
LONG_IDLE_MS = 10_000_000

# In a template `<name>` is a random word of that kind, `[a b]` is there half the time, `{a b}` is
# there one to four times, `a|b` is one of them, and `<#>` is the length of the next `{}`.
PLAIN = """
12 LPUSH|RPUSH <list> {<value>}
2 LPUSHX|RPUSHX <list> {<value>}
5 LPOP|RPOP <list> [<count>]
2 LMPOP <#> {<list>} LEFT|RIGHT [COUNT <count>]
3 LMOVE <list> <list> LEFT|RIGHT left|right
1 RPOPLPUSH <list> <list>
1 LLEN <list>
4 LRANGE <list> <index> <index>
2 LINDEX <list> <index>
3 LPOS <list> <value> [RANK <index>] [COUNT <count>] [MAXLEN <count>]
2 LSET <list> <index> <value>
1 LTRIM <list> <index> <index>
3 LREM <list> <index> <value>
8 ZADD <set> {<score> <member>}
6 ZADD <set> [NX|XX] [GT|LT] [CH] {<score> <member>}
2 ZADD <set> [NX|XX|GT|LT] INCR <score> <member>
2 ZINCRBY <set> <score> <member>
2 ZREM|ZMSCORE <set> {<member>}
1 ZSCORE <set> <member>
1 ZCARD <set>
2 ZCOUNT <set> <bound> <bound>
2 ZRANK|ZREVRANK <set> <member> [WITHSCORE]
3 ZRANGE <set> <index> <index> [REV] [WITHSCORES]
3 ZRANGE <set> <bound> <bound> BYSCORE [REV] [LIMIT <index> <index>] [WITHSCORES]
1 ZREVRANGE <set> <index> <index> [WITHSCORES] [LIMIT <index> <index>]
3 ZRANGEBYSCORE|ZREVRANGEBYSCORE <set> <bound> <bound> [WITHSCORES] [LIMIT <index> <index>]
1 ZREMRANGEBYRANK <set> <index> <index>
1 ZREMRANGEBYSCORE <set> <bound> <bound>
2 ZPOPMIN|ZPOPMAX <set> [<count>]
2 ZMPOP <#> {<set>} MIN|MAX [COUNT <count>]
1 ZSCAN <set> 0 [MATCH <pattern>] [COUNT 1000]
16 XADD <stream> <new> {<field> <value>}
2 XADD <stream> [NOMKSTREAM] [<references>] MAXLEN [=] <length> <new> <field> <value>
1 XADD <stream> MINID <id> [<references>] <new> <field> <value>
1 XLEN <stream>
3 XRANGE|XREVRANGE <stream> <edge> <edge> [COUNT <count>]
2 XREAD [COUNT <count>] STREAMS <stream> <after>
1 XREAD [COUNT <count>] STREAMS <stream> <stream> <after> <after>
1 XTRIM <stream> MAXLEN [=] <length> [<references>]
1 XTRIM <stream> [<references>] MINID <id> [LIMIT <count>]
2 XDEL <stream> {<id>}
2 XDELEX <stream> [<references>] IDS <#> {<id>}
2 XACKDEL <stream> <group> [<references>] IDS <#> {<id>}
1 XSETID <stream> <id> [ENTRIESADDED <length>] [MAXDELETEDID <id>]
3 XGROUP CREATE <stream> <group> 0|$|<id> [MKSTREAM] [ENTRIESREAD <index>]
1 XGROUP SETID <stream> <group> 0|$|<id> [ENTRIESREAD <index>]
0.2 XGROUP DESTROY <stream> <group>
1 XGROUP CREATECONSUMER|DELCONSUMER <stream> <group> <consumer>
7 XREADGROUP GROUP <group> <consumer> [COUNT <count>] STREAMS <stream> >|>|<id>
1 XREADGROUP GROUP <group> <consumer> [COUNT <count>] NOACK STREAMS <stream> >
1 XREADGROUP GROUP <group> <consumer> [COUNT <count>] STREAMS <stream> <stream> >|0 >|$|<id>
3 XREADGROUP GROUP <group> <consumer> [COUNT <count>] CLAIM <idle> STREAMS <stream> >|>|>|0
3 XACK <stream> <group> {<id>}
3 XNACK <stream> <group> SILENT|FAIL|FATAL IDS <#> {<id>} [RETRYCOUNT <count>] [FORCE]
3 XCLAIM <stream> <group> <consumer> <idle> {<id>} [IDLE 20000000] [FORCE] [JUSTID]
1 XCLAIM <stream> <group> <consumer> 0 <id> [RETRYCOUNT <index>] [LASTID <id>]
2 XAUTOCLAIM <stream> <group> <consumer> <idle> <edge> [COUNT <count>] [JUSTID]
1 XPENDING <stream> <group>
3 XPENDING <stream> <group> [IDLE <idle>] <edge> <edge> <count> [<consumer>]
3 XINFO STREAM <stream> [FULL] [COUNT <count>]
2 XINFO GROUPS <stream>
1 XINFO CONSUMERS <stream> <group>
0.3 DEL|UNLINK {<key>}
1 EXISTS {<key>}
1 TYPE <key>
0.5 KEYS <pattern>
0.5 SCAN 0 COUNT 1000 [MATCH <pattern>] [TYPE list|zset|STREAM]
0.3 DBSIZE
0.02 FLUSHALL|FLUSHDB [ASYNC|SYNC]
3 PUBLISH|SPUBLISH <channel> <value>
0.5 PUBSUB NUMSUB|SHARDNUMSUB {<channel>}
0.5 PUBSUB CHANNELS|SHARDCHANNELS [<pattern>]
0.2 PUBSUB NUMPAT
0.5 PING|ECHO [<value>]
0.3 CLIENT SETNAME|GETNAME [<member>]
0.2 EXEC|DISCARD|UNWATCH|NOSUCHCOMMAND
"""

# These are sent as they are, or inside MULTI, where they never wait and so may be garbled.
BLOCKING = """
1 BLPOP|BRPOP {<list>} 0.001
1 BLMPOP 0.001 <#> {<list>} LEFT|RIGHT [COUNT <count>]
1 BLMOVE <list> <list> LEFT|RIGHT LEFT|RIGHT 0.001
1 BRPOPLPUSH <list> <list> 0.001
1 BZPOPMIN|BZPOPMAX {<set>} 0.001
1 BZMPOP 0.001 <#> {<set>} MIN|MAX [COUNT <count>]
1 XREAD BLOCK 1 STREAMS <stream> <after>
1 XREADGROUP GROUP <group> <consumer> BLOCK 1 STREAMS <stream> >
"""

# Sent after an entry from the far future, so that the clock plays no part in the id.
GENERATED_IDS = """
4 XADD future * {<field> <value>}
1 XADD future IDMP <consumer> <member> * <field> <value>
1 XADD future IDMPAUTO <consumer> * <field> <value>
"""

SUBSCRIBER = """
3 SUBSCRIBE|SSUBSCRIBE|UNSUBSCRIBE|SUNSUBSCRIBE {<channel>}
2 PSUBSCRIBE|PUNSUBSCRIBE {<pattern>}
1 PING|LLEN [<value>]
"""

LISTS, SETS, STREAMS = ["l1", "l2", "l\xff"], ["z1", "z2"], ["s1", "s2"]
KEYS = [*LISTS, *SETS, *STREAMS, "future"]
SCORES = [*map(str, range(-2, 6)), "0.1", "-2.5", "1.798908E12", "1e-7", "3e20", "inf", "-inf"]
WORDS: dict[str, list[str]] = {
    "key": KEYS,
    "list": LISTS * 30 + KEYS,
    "set": SETS * 40 + KEYS,
    "stream": STREAMS * 40 + KEYS,
    "value": ["a", "b", "c", "", "7", "\0\xff\n", "x" * 300],
    "member": [*"abcdefghijkl", "\xfe", "m" * 40],
    "field": ["body", "f", ""],
    "count": ["0", "1", "1", "2", "3", "5", "100"],
    "length": ["0", "3", "10", "20", "40", "1000"],
    "index": [*map(str, range(-4, 5)), "-1", "0", "20", "-20", "1000000000"],
    "score": SCORES,
    "bound": SCORES + [f"({score}" for score in SCORES] + ["-inf", "+inf"] * 6,
    "pattern": ["*", "?1", "[a-f]*", "[^l]*", "n*"],
    "channel": ["news", "n1", "c1"],
    "group": ["g1", "g1", "g2"],
    "consumer": ["ann", "bob", "cy"],
    "idle": ["0", "0", str(LONG_IDLE_MS)],
    "references": ["KEEPREF", "DELREF", "ACKED"],
}
JUNK = ["", "x", "-1", "0", "1", "1.5", "+1", "01", "nan", "1e999", "9" * 20, "(", "-", "+", "$"]
JUNK += [">", "1-x", "COUNT", "LIMIT", "IDS", "NX", "WITHSCORES", "STREAMS"]

Part = Callable[[list[str]], object]


class Generator:
    """The same seed gives the same commands."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        # About the last id of each stream, and which one the present command is about.
        self.clocks = dict.fromkeys(KEYS, 0)
        self.stream: str = KEYS[0]
        self.repeats = 0
        self.plain, self.blocking, self.generated_ids, self.subscriber = (
            self._templates(text) for text in [PLAIN, BLOCKING, GENERATED_IDS, SUBSCRIBER]
        )

    def _templates(self, text: str) -> Callable[[], list[str]]:
        lines = [line.split(" ", 1) for line in text.strip().splitlines()]
        templates = [self._sequence(template) for _, template in lines]
        slots = [
            template
            for (weight, _), template in zip(lines, templates, strict=True)
            for _ in range(round(float(weight) * 50))
        ]

        def generate() -> list[str]:
            words: list[str] = []
            self.random.choice(slots)(words)
            return words

        return generate

    def _sequence(self, template: str) -> Part:
        parts = [self._part(part) for part in re.findall(r"\[.*?\]|\{.*?\}|\S+", template)]
        return lambda words: [part(words) for part in parts]

    def _part(self, part: str) -> Part:
        chance, choice = self.random.random, self.random.choice
        if part[0] in "[{":
            inner = self._sequence(part[1:-1])
            if part[0] == "[":
                return lambda words: chance() < 0.5 and inner(words)
            return lambda words: [inner(words) for _ in range(self._take_repeats())]
        if "|" in part:
            options = [self._part(option) for option in part.split("|")]
            return lambda words: choice(options)(words)
        makers: dict[str, Callable[[], str]] = {
            "<#>": self._announce_repeats,
            "<stream>": self._stream,
            "<new>": self._new_id,
            "<id>": self._id,
            "<edge>": lambda: choice(["-", "-", "+", "+", self._id(), "(" + self._id()]),
            "<after>": lambda: choice(["0", "$", "+", self._id()]),
        }
        if part in makers:
            return lambda words: words.append(makers[part]())
        known = WORDS[part[1:-1]] if part[0] == "<" else [part]
        return lambda words: words.append(choice(known))

    def _announce_repeats(self) -> str:
        self.repeats = self.random.randint(1, 4)
        return str(self.repeats)

    def _take_repeats(self) -> int:
        repeats, self.repeats = self.repeats or self.random.randint(1, 4), 0
        return repeats

    def _stream(self) -> str:
        self.stream = self.random.choice(WORDS["stream"])
        return self.stream

    def _new_id(self) -> str:
        self.clocks[self.stream] += self.random.random() < 0.8
        return f"{self.clocks[self.stream]}{self.random.choice(['-*', '-*', '-*', '', '-1'])}"

    def _id(self) -> str:
        ms = max(0, self.clocks[self.stream] + 1 - int(self.random.expovariate(1 / 8)))
        return f"{ms}{self.random.choice(['', '-0', '-0', '-1'])}"

    def _maybe_garbled(self, words: list[str]) -> list[str]:
        """One time in ten, an argument is dropped, added or replaced."""
        if self.random.random() < 0.1:
            at = self.random.randint(1, len(words))
            dropped, added = self.random.choice([(1, 0), (0, 1), (1, 1)])
            # Small idle times would make replies depend on how fast the test runs.
            if not {"XCLAIM", "XAUTOCLAIM", "CLAIM", "IDLE"}.isdisjoint(words):
                junk = self.random.choice(["", "x", "1.5", "(", "COUNT"])
                words[at : at + 1] = [junk]
            else:
                words[at : at + dropped] = self.random.choices(JUNK, k=added)
            # A listed difference: in Redis the pattern `*` misses the channel with no name.
            if words[:2] == ["PUBLISH", ""]:
                words[1] = "x"
        return words

    def _step(self) -> list[list[str]]:
        chance = self.random.random()
        if chance < 0.0005:
            return [self.blocking()]
        if chance < 0.005:
            generated = [self.generated_ids() for _ in range(self.random.randint(1, 5))]
            return [["XADD", "future", f"{2**50}-*", "f", "v"], *generated]
        if chance < 0.03:
            kinds = self.random.choices([self.plain, self.blocking], k=self.random.randint(0, 5))
            queued = [self._maybe_garbled(kind()) for kind in kinds]
            queued = [words for words in queued if words[0] not in ("EXEC", "DISCARD")]
            watch = [["WATCH", "l1", "z1"], ["RPUSHX", self.random.choice(LISTS), "w"]]
            end = self.random.choice(["EXEC"] * 9 + ["DISCARD"])
            return [*watch * (chance < 0.01), ["MULTI"], *queued, [end]]
        # A repeat may be run together with the command before it.
        return [self._maybe_garbled(self.plain())] * (4 if chance < 0.05 else 1)

    def batch(self, size: int) -> list[Command]:
        """At least `size` commands that leave no transaction open."""
        commands: list[list[str]] = []
        while len(commands) < size:
            commands += self._step()
        return [[word.encode("latin-1") for word in words] for words in commands]

    def subscriptions(self) -> list[Command]:
        """A few commands for a connection that only listens."""
        return [[word.encode("latin-1") for word in self.subscriber()] for _ in range(2)]
