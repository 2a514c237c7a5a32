"""Redis's own Tcl units, run against stowq.

`--redis-source DIR` names a source tree; the default is Debian's. With `-s`, each test that did
not pass is printed with its reason.
"""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from processes import environment, run

HERE = Path(__file__).parent
# The longest come first.
UNITS = ["type/list-3", "type/stream", "type/zset", "type/list-2", "type/list"]
UNITS += ["type/stream-cgroups", "pubsub", "pubsubshard", "multi"]
TAGS = "-needs:debug -needs:repl -needs:save -needs:config-maxmemory"


def known_failures():
    """Each pattern of test names in the list, with the reason that stands above it."""
    reason, known = None, {}
    for line in (HERE / "redis_suite.txt").read_text().splitlines():
        if line.startswith("    "):
            known[line.strip()] = reason
        elif line and not line.startswith("#"):
            reason = line
    return known


def run_unit(unit, stowq, source, scratch):
    """The outcome, name and reason of each of the unit's tests."""
    shutil.copytree(source / "tests", scratch / "tests")
    harness, outcomes = scratch / "tests/test_helper.tcl", scratch / "outcomes"
    definitions, main = harness.read_text().split("\n# parse arguments\n")
    harness.write_text(f"{definitions}\n{(HERE / 'redis_suite.tcl').read_text()}\n{main}")
    commands = b" ".join(stowq.client().command_list()).decode()
    env = environment(TERM="dumb", STOWQ_COMMANDS=commands, STOWQ_OUTCOMES=str(outcomes))
    options = ["--host", stowq.host, "--port", stowq.ports["redis"], "--clients", 1]
    options += ["--singledb", "--ignore-encoding", "--ignore-digest", "--durable"]
    options += ["--timeout", 300, "--tags", TAGS, "--single", f"unit/{unit}"]
    for name in known_failures():
        options += ["--skiptest", name[1:]] if name.startswith("!") else []
    log = run("tclsh", "tests/test_helper.tcl", *options, check=False, cwd=scratch, env=env)
    assert "[1/1 done]" in log, log[-3000:]
    return [line.split("\t") for line in outcomes.read_text(errors="replace").splitlines()]


@pytest.mark.timeout(900)
def test_units_pass_but_for_known_reasons(start_stowq, tmp_path, request):
    source, known = Path(request.config.getoption("--redis-source")), known_failures()
    # Each unit spends much of its time waiting for syncs, so they run together.
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run_unit, u, start_stowq(), source, tmp_path / u) for u in UNITS]

    unexplained, totals = [], Counter()
    for unit, outcomes in zip(UNITS, (future.result() for future in runs), strict=True):
        for outcome, name, reason in outcomes:
            if outcome == "failed":
                reasons = [why for pattern, why in known.items() if fnmatchcase(name, pattern)]
                unexplained += [] if reasons else [f"{unit}: {name}: {reason}"]
                reason = reasons[0] if reasons else reason
            if outcome != "passed":
                print(f"{unit}: {outcome}: {name}: {reason}")
        counts = Counter(outcome for outcome, _, _ in outcomes)
        print(f"{unit}: {dict(counts)}")
        assert counts["passed"], unit
        totals += counts
    print(f"in all: {dict(totals)}")
    assert not unexplained, "\n".join(unexplained)
