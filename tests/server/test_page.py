"""The page in a real browser, on a real engine that is made to say what each test needs."""

import asyncio
import re
import shutil
import socket
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from llamakv import Engine
from llamakv.server import ModelPool, create_app
from llamakv.server.picture import picture
from tests.engines import until
from tests.programs import require
from tests.tiny_models import CHATML, TOKENS

END = TOKENS.index("<|im_end|>")
THINKING = CHATML.replace(
    "+ message['content']",
    "+ ('<think>' + message['reasoning_content'] + '</think>' "
    "if message['reasoning_content'] else '') + message['content']",
)
DESKTOP, PHONE = {"width": 1100, "height": 660}, {"width": 340, "height": 600}
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def server(tiny_model):
    """Mounted under a prefix. The model says the tokens in `script`, and then dots without end.

    It says nothing while `gate` is cleared.
    """
    script, gate = deque(), threading.Event()
    gate.set()

    def say(_, logits):
        gate.wait()
        if not script:
            time.sleep(0.01)
        forced = np.full_like(logits, -np.inf)
        forced[script.popleft() if script else ord(".")] = 0
        return forced

    model = tiny_model(chat_template=THINKING, context_length=16384)
    engine = asyncio.run(Engine.open(model, n_threads=1, defaults={"logits_processor": say}))
    mount = Mount("/llm", create_app(engine, api_keys=["ann", "bob"]))
    app = Starlette(routes=[mount])
    runner = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/llm"
        thread = threading.Thread(target=runner.run, args=([bound],))
        thread.start()
        yield SimpleNamespace(url=url, engine=engine, script=script, gate=gate, mount=mount)
        runner.should_exit = True
        thread.join()
    asyncio.run(engine.aclose())


@pytest.fixture(scope="module")
def browser(server):
    require("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, server):
    """Opens the page with a key. It must throw nothing, and fetch nothing from elsewhere."""
    pages, faults = [], []

    def open_(key="ann", **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.goto(server.url)
        log_in(page, key)
        return page

    yield open_
    server.gate.set()
    for page in pages:
        page.close()
    until(lambda: not server.engine.stats().running)
    server.script.clear()
    assert faults == []


def log_in(page, key="ann"):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def submit(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def expect_in_view(element):
    """All of it, inside the window and every box that scrolls, and with nothing cut off."""
    expect(element).to_be_in_viewport(ratio=0.99)
    assert element.evaluate("e => e.scrollHeight <= e.clientHeight + 1")


def expect_told(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect_in_view(page.get_by_role("alert"))
    expect_in_view(page.locator("#act"))


def history_sent(page, server):
    """What the model is sent before one more message."""
    until(lambda: not server.engine.stats().running)
    server.script += [*b"ok", END]
    with page.expect_request("**/completions") as sent:
        expect(ask(page, "More").locator(".text")).to_have_text("ok")
    return [message["content"] for message in sent.value.post_data_json["messages"][:-1]]


def ask(page, text, *, wait=True):
    turns = page.locator(".reply").count()
    submit(page, text)
    reply = page.locator(".reply").nth(turns)
    expect(reply).to_have_attribute("aria-busy", "false" if wait else "true")
    return reply


def test_a_follow_up_shows_its_reuse_and_another_key_sees_none_of_it(visit, server):
    page = visit("bob")
    server.script += [*b"42", END] * 3
    first = ask(page, "A private question")
    expect(first).to_contain_text(
        re.compile(r"42Reused none of \d+ prompt tokens · first token in")
    )
    history = server.engine.stats().prompt_tokens
    second = ask(page, "And?")
    cached, total = map(int, re.search(r"first (\d+) of (\d+)", second.inner_text()).groups())
    assert history <= cached == server.engine.stats().cached_tokens < total
    bar, reused = (second.locator(name).bounding_box()["width"] for name in (".bar", ".bar i"))
    assert reused / bar == pytest.approx(cached / total, abs=0.01)
    expect(page.locator("#saved")).to_have_text(str(cached))
    expect(page.locator("#tiers tr").first).to_have_text(re.compile(f"pool.*{cached}$"))
    expect(page.locator("#times i")).to_have_count(2)
    expect(page.locator("#tree .reused")).to_have_text(
        f"{cached} tokens from position 0, held by 1"
    )

    page.get_by_role("button", name="New chat").click()
    ask(page, "A private matter")
    kinds = ["run reused", "run reused", "run kept", "run latest"]
    expect(page.locator("#tree .run")).to_have_class(kinds)
    expect(page.locator("#tree .run").first).to_contain_text("held by 2")

    other = visit("ann")
    expect(other.locator("#tree")).to_have_text("Nothing of yours is in the pool.")
    assert "private" not in other.content()


def test_a_reply_streams_and_stop_cancels_it_and_keeps_what_came(visit, server):
    page = visit()
    reply = ask(page, "Go on for ever", wait=False)
    expect(reply).to_contain_text("...")
    expect(page.locator("#tree .running")).to_have_count(1)
    page.get_by_role("button", name="Stop").click()
    expect(reply).to_contain_text("stopped")
    assert history_sent(page, server) == ["Go on for ever", reply.locator(".text").inner_text()]


def test_reasoning_is_shown_apart_and_markup_stays_text(visit, server):
    page, markup = visit(), "<img src=x onerror=alert(1)> é"
    think, unthink = TOKENS.index("<think>"), TOKENS.index("</think>")
    server.script += [think, *b"<b>hm</b>", unthink, *markup.encode(), END]
    reply = ask(page, markup)
    expect(reply.locator(".reasoning")).to_have_text("<b>hm</b>")
    expect(reply.locator(".reasoning")).to_be_visible()
    expect(reply.locator(".text")).to_have_text(markup)
    expect(page.locator(".user")).to_have_text(markup)
    expect(page.locator("#log img, #log b")).to_have_count(0)


def test_a_wrong_key_is_asked_for_again(visit):
    page = visit("eve")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.get_by_label("API key").fill("ann")
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#model")).to_have_value("tiny")
    expect(page.get_by_label("Message")).to_be_focused()


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_each_error_is_in_view_names_its_fix_and_gives_the_message_back(visit, server, viewport):
    page, paste = visit(viewport=viewport), ("z" * 850 + "\n") * 20 + "end"
    expect(page.locator("#model")).to_have_value("tiny")
    submit(page, paste)
    expect_told(page, "too long: the model holds 16,384 tokens. Shorten it.")
    expect(page.get_by_label("Message")).to_have_value(paste)

    server.script += [*b"w\n" * 40, END]
    ask(page, "Hi")
    submit(page, paste)
    expect_told(page, "This chat is full: the model holds 16,384 tokens. Start a new chat")
    expect_in_view(page.locator(".reply .note"))
    expect(page.locator(".user")).to_have_text(["Hi"])

    page.context.set_offline(True)
    submit(page, "Anyone?")
    expect_told(page, "Check that it is running.")
    expect(page.get_by_label("Message")).to_have_value("Anyone?")
    page.get_by_role("button", name="New chat").click()
    expect_in_view(page.get_by_text("The server does not answer."))


def test_the_log_follows_a_reply_while_the_draft_grows_until_it_is_scrolled(visit, server):
    page = visit(viewport=PHONE)
    log, below = page.locator("#log"), "log => log.scrollHeight - log.scrollTop - log.clientHeight"
    reply = ask(page, "Count", wait=False)

    def lines(last):
        server.script += [*b"\n" * 40, *last.encode()]
        expect(reply).to_contain_text(last)

    lines("one")
    page.get_by_label("Message").fill("draft\n" * 20)
    lines("two")
    assert log.evaluate(below) < 2
    top = log.evaluate("log => log.scrollTop -= 50")
    lines("three")
    assert log.evaluate("log => log.scrollTop") == pytest.approx(top, abs=1)
    log.evaluate("log => log.scrollTop = log.scrollHeight")
    server.script += [*b"\n" * 40, END]
    expect_in_view(reply.locator(".note"))


def test_a_reload_keeps_the_chat_and_the_draft_for_this_tab_but_not_the_key(visit, server):
    page = visit()
    expect_in_view(page.get_by_text("This tab keeps the chat and the draft"))
    server.script += [*b"42", END]
    first = ask(page, "Why?").inner_text()
    expect(ask(page, "Go on", wait=False)).to_contain_text("...")
    page.get_by_label("Message").fill("Half a thought")
    page.reload()
    assert "ann" not in page.evaluate("() => JSON.stringify([sessionStorage, localStorage])")
    log_in(page)
    expect(page.get_by_label("Message")).to_have_value("Half a thought")
    assert page.locator(".reply").first.inner_text() == first
    shown = page.locator(".user, .text").all_inner_texts()
    assert shown[:3] == ["Why?", "42", "Go on"]
    assert history_sent(page, server) == shown

    page.get_by_role("button", name="New chat").click()
    server.gate.clear()
    ask(page, "Unanswered", wait=False)
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Unanswered")
    expect(page.locator("#log")).to_be_empty()
    assert page.evaluate("() => localStorage.length") == 0


def test_an_unanswered_message_goes_back_to_the_draft_and_a_broken_reply_stays(visit, server):
    page = visit(viewport=PHONE)
    server.gate.clear()
    ask(page, "Never mind", wait=False)
    page.get_by_label("Message").fill("Next")
    page.get_by_role("button", name="Stop").click()
    expect_told(page, "Stopped before the reply began.")
    expect(page.get_by_label("Message")).to_have_value("Never mind\n\nNext")
    expect(page.locator("#log")).to_be_empty()
    server.gate.set()
    assert history_sent(page, server) == []

    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error() } }")
    server.script += [*b"Half", len(TOKENS)]  # There is no such token, so the request fails.
    expect(ask(page, "Fail")).to_contain_text("broken off")
    expect_in_view(page.locator("#notice.error"))
    expect_in_view(page.get_by_text("a reload loses it"))
    assert history_sent(page, server) == ["More", "ok", "Fail", "Half"]


def test_a_double_click_acts_once_and_leaves_the_focus_in_the_draft(visit):
    page = visit()
    draft, reply = page.get_by_label("Message"), page.locator(".reply")
    draft.fill("Go\non\nand\non")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(reply).to_contain_text("." * 20)
    expect(draft).to_be_focused()
    page.keyboard.type("Not yet")
    page.get_by_role("button", name="Stop").dblclick(delay=30)
    expect(reply).to_contain_text("stopped")
    expect(draft).to_be_focused()
    expect(draft).to_have_value("Not yet")
    expect(page.locator(".user")).to_have_count(1)


def test_the_models_follow_a_server_that_now_has_others(visit, server, tiny_model, monkeypatch):
    page = visit(viewport=PHONE)
    server.script += [*b"42", END]
    ask(page, "Hi")
    others = ModelPool({"one": tiny_model(), "two": tiny_model()})
    monkeypatch.setattr(server.mount, "app", create_app(others))
    expect(page.locator("#model option")).to_have_text(["one", "two"])
    expect_told(page, "tiny is no longer served. The chat goes on with one.")
    page.get_by_label("Model").select_option("two")
    page.reload()
    expect(page.locator("#model")).to_have_value("two")
    expect(page.locator("#pool")).to_contain_text("not loaded")
    expect(page.locator("#trouble")).to_be_empty()


def test_it_fits_a_phone_and_follows_dark_mode(visit, server):
    page = visit(viewport={"width": 340, "height": 640}, color_scheme="dark")
    server.script += [*b"w" * 200, END]
    ask(page, "v" * 200)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 340
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 26)")


def test_the_picture_counts_what_came_from_a_tier_as_reused(tiny_model, tmp_path):
    async def draw():
        async with Engine(tiny_model(), n_threads=1, cache_dir=tmp_path) as engine:
            result = await engine.complete([*range(40, 140)] * 3, max_tokens=1)
            tree = (await picture(engine, None))["tree"]
            return result.usage.cached_tokens, sum(node["reused"] for node in tree)

    with ThreadPoolExecutor(1) as thread:
        cold, (cached, reused) = thread.map(asyncio.run, (draw(), draw()))
    assert (cold, reused) == ((0, 0), cached)
    assert cached > 0


def test_the_picture_is_bounded_and_does_not_depend_on_what_was_said(tiny_model):
    async def draw(offset):
        async with Engine(tiny_model(), n_threads=1) as engine:
            for n in range(30):
                await engine.prefill([offset] * 5 + [offset + 1 + n] * 3, cache_salt="a")
            return await picture(engine, "a"), await picture(engine, None)

    # On a thread, because the browser's driver has an event loop running on this one.
    with ThreadPoolExecutor(1) as thread:
        (ours, nobodys), (reworded, _) = thread.map(asyncio.run, (draw(40), draw(90)))
    assert ours == reworded
    shapes = [(node["parent"], node["start"], node["length"]) for node in ours["tree"]]
    assert shapes == [(None, 0, 5)] + [(0, 5, 3)] * 24
    assert (ours["hidden_sequences"], nobodys["tree"]) == (6, [])
