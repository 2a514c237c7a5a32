"""The metrics under Prometheus's own checks, and the unit under systemd's."""

import re
import subprocess
from urllib.request import urlopen

from processes import ROOT, STOWQ, run

DEPLOY = ROOT / "examples/deploy"


def metrics(stowq):
    with urlopen(f"http://{stowq.address('http')}/metrics") as response:
        return response.read().decode()


def test_promtool_accepts_the_metrics_whatever_the_names(stowq):
    run("promtool", "check", "metrics", stdin=metrics(stowq))
    name = 'a"} 1\nstowq_forged{b="\\'
    stowq.cli("stream", "append", name, "entry")
    stowq.cli("group", "create", name, name)
    page = metrics(stowq)
    run("promtool", "check", "metrics", stdin=page)
    assert "stowq_source_lag{" in page
    assert "\nstowq_forged" not in page


def test_the_alerts_and_the_manual_name_the_metrics_that_there_are(stowq):
    run("promtool", "check", "rules", DEPLOY / "alerts.yml")
    served = set(re.findall(r"# TYPE stowq_(\w+)", metrics(stowq)))
    alerted = re.findall(r"stowq_(\w+?)(?:_bucket)?\b", (DEPLOY / "alerts.yml").read_text())
    assert set(alerted) <= served
    manual = (ROOT / "docs/operating.md").read_text()
    assert {name for name in served if f"`{name}" not in manual} == set()


def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "stowq.service").read_text()
    unit = tmp_path / "stowq.service"
    unit.write_text(text.replace("/usr/local/bin/stowq", str(STOWQ)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # It only warns of a setting that it does not know.
    assert done.returncode == 0 and "stowq" not in done.stderr, done.stderr
