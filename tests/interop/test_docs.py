"""The manual: its shell examples do what it shows, and its links lead somewhere.

A page's `sh` blocks run in order, in an empty directory, beside a new broker and a new Redis. A
`text` block right after one is its output, where … stands for any part of a line. Commands that
build, install or serve go in `bash` blocks, which are not run.
"""

import re
from urllib.parse import urlsplit

import pytest

from processes import ROOT, environment, run

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
)
RUNNABLE = ["README.md", "docs/start.md", "docs/recipes.md", "docs/cli.md", "docs/grpc.md"]
EXAMPLE = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", RUNNABLE)
def test_shell_examples(page, stowq, real_redis, tmp_path):
    own = {
        "127.0.0.1:7470": stowq.address(),
        "127.0.0.1:6380": stowq.address("redis"),
        "127.0.0.1:6379": f"{real_redis.host}:{real_redis.port}",
    }
    env = environment(STOWQ_SERVER=stowq.address())
    examples = EXAMPLE.findall((ROOT / page).read_text())
    assert examples
    for script, shown in examples:
        assert not re.search(r"redis-cli (?!-u )", script), "it would reach the default Redis"
        aimed = re.sub(r"[\w.]+:\d{4,5}\b", lambda address: own[address[0]], script)
        output = run("bash", "-euo", "pipefail", "-c", aimed, cwd=tmp_path, env=env)
        pattern = ".*".join(map(re.escape, shown.split("…")))
        assert not shown or re.fullmatch(pattern, output), f"{script}gave\n{output}"


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links(page):
    path, broken = ROOT / page, []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(path))):
        url = urlsplit(link)
        target = path.parent / (url.path or path.name)
        is_sound = target.exists() and (not url.fragment or url.fragment in anchors(target))
        if not url.scheme and not is_sound:
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]
