"""The console in headless Chromium. The page's policy stays on, and a breach of it fails a test."""

import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror=alert(1)><b>"bold"</b>&amp;#?%'

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, cleanup):
    """Opens a broker's console, which must then load nothing from elsewhere and raise nothing."""
    faults = []

    def visit(broker):
        page, url = browser.new_page(), f"http://{broker.address('http')}/"
        cleanup.callback(page.close)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda it: it.url.startswith(url) or faults.append(it.url))
        page.goto(url)
        return page

    yield visit
    assert faults == []


def kill_next(stowq, *source, reason):
    receipt = stowq.cli("receive", *source).split("\t")[0]
    stowq.cli("nack", receipt, "--dead", "--reason", reason)


def test_it_follows_a_broker_from_empty_to_busy_to_gone(stowq, visit):
    page = visit(stowq)
    expect(page.locator("#keys")).to_have_text("No keys yet.")
    stowq.cli("stream", "append", "orders", "--lines", stdin="order\n" * 1234)
    stowq.cli("group", "create", "orders", "billing")
    stowq.cli("receive", "orders", "--group", "billing", "--consumer", "worker-1", "-n", 4)
    expect(page.locator("#depth .legend .ready")).to_have_text("ready 1,230")
    expect(page.locator("#rates .scale span").first).not_to_have_text("4")

    page.locator("#detail").get_by_role("link", name="orders").click()
    expect(page.get_by_role("row", name="billing").get_by_role("cell").nth(1)).to_have_text("1,230")
    expect(page.get_by_role("row", name="worker-1").get_by_role("cell").nth(1)).to_have_text("4")
    page.get_by_label("Filter").fill("nothing")
    expect(page.locator("#keys")).to_have_text("No key matches.")

    stowq.kill()
    expect(page.get_by_role("status")).to_have_text("The broker does not answer")
    stowq.restart()
    expect(page.get_by_role("status")).to_have_text("Serving")


def test_markup_anywhere_is_shown_as_text(stowq, visit):
    keys = {kind: kind + MARKUP for kind in ("list", "delay", "stream")}
    message = [f"body{MARKUP}", "--field", "field<i>=" + MARKUP]
    stowq.cli("list", "push", keys["list"], *message)
    stowq.cli("delay", "schedule", keys["delay"], *message, "--in", "1h", "--id", MARKUP)
    stowq.cli("stream", "append", keys["stream"], *message)
    stowq.cli("group", "create", keys["stream"], f"group{MARKUP}")
    source = [keys["stream"], "--group", f"group{MARKUP}", "--consumer", f"consumer{MARKUP}"]
    kill_next(stowq, *source, reason=f"reason{MARKUP}")

    page = visit(stowq)
    detail = page.locator("#detail")
    expect(detail).to_contain_text(f"group{MARKUP}")
    for key in keys.values():
        page.locator("#keys").get_by_text(key, exact=True).click()
        expect(detail.locator("h1")).to_have_text(key)
        expect(detail).to_contain_text(f"body{MARKUP}field<i>={MARKUP}")
        expect(page.locator("img, i, b:text-is('\"bold\"')")).to_have_count(0)
    for name in ("group", "consumer", "reason"):
        expect(detail).to_contain_text(name + MARKUP)
    assert stowq.counts(keys["list"])["ready"] == 1, "looking took nothing"


def test_dead_letters_are_redriven_one_or_all(stowq, visit):
    stowq.cli("list", "push", "jobs", "a", "b", "c")
    for reason in ("timeout", "bad input", "no stock"):
        kill_next(stowq, "jobs", reason=reason)
    page = visit(stowq)
    page.locator("#keys a").click()
    page.get_by_role("row", name="bad input").get_by_role("button").click()
    expect(page.get_by_text("Redrove 1")).to_be_visible()
    assert stowq.cli("list", "range", "jobs") == "b\n"
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Redrive all 2").click()
    expect(page.get_by_text("Redrove 2")).to_be_visible()
    assert stowq.counts("jobs")["ready"] == 3


def test_it_asks_for_a_token_and_shows_what_that_may_read(start_stowq, tmp_path, visit):
    root, narrow = "the-token-of-an-admin", "the-token-of-a-reader"
    (tmp_path / "tokens").write_text(f"{root} admin:*\n{narrow} read:mine*\n")
    stowq = start_stowq("--tokens", tmp_path / "tokens")
    for key in ("mine", "theirs"):
        stowq.cli("list", "push", key, "a", "--token", root)
    page = visit(stowq)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("does not know this token")).to_be_visible()
    page.get_by_label("Token").fill(narrow)
    page.keyboard.press("Enter")
    expect(page.locator("#keys .name")).to_have_text(["mine"])
    expect(page.locator("#overview")).to_be_hidden()


def test_another_site_can_neither_read_nor_act(stowq, browser, tmp_path, cleanup):
    stowq.cli("list", "push", "jobs", "a")
    kill_next(stowq, "jobs", reason="failed")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    site = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
    Thread(target=site.serve_forever).start()
    cleanup.callback(site.shutdown)
    page = browser.new_page()
    cleanup.callback(page.close)
    page.goto(f"http://127.0.0.1:{site.server_port}/")
    outcomes = page.evaluate(
        """(broker) => {
            const body = JSON.stringify({source: {key: "jobs"}, all: true});
            const post = {method: "POST", body, headers: {"content-type": "application/json"}};
            const redrive = `${broker}/api/DeliveryService/Redrive`;
            const blind = {...post, mode: "no-cors"};
            const tries = [[`${broker}/metrics`], [redrive, post], [redrive, blind]];
            return Promise.all(tries.map((it) => fetch(...it).then((r) => r.text(), () => "")));
        }""",
        f"http://{stowq.address('http')}",
    )
    assert outcomes == ["", "", ""]
    assert stowq.counts("jobs")["dead"] == 1
