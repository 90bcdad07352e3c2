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
from llamakv.server import create_app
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
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def server(tiny_model):
    """Mounted under a prefix. The model says the tokens in `script`, and then dots without end."""
    script = deque()

    def say(_, logits):
        if not script:
            time.sleep(0.01)
        forced = np.full_like(logits, -np.inf)
        forced[script.popleft() if script else ord(".")] = 0
        return forced

    model = tiny_model(chat_template=THINKING, context_length=16384)
    engine = asyncio.run(Engine.open(model, n_threads=1, defaults={"logits_processor": say}))
    app = Starlette(routes=[Mount("/llm", create_app(engine, api_keys=["ann", "bob"]))])
    runner = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/llm"
        thread = threading.Thread(target=runner.run, args=([bound],))
        thread.start()
        yield SimpleNamespace(url=url, engine=engine, script=script)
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
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        return page

    yield open_
    for page in pages:
        page.close()
    assert faults == []


def ask(page, text, *, wait=True):
    turns = page.locator(".reply").count()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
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

    page.get_by_role("button", name="New chat").click()
    ask(page, "A private matter")
    expect(page.locator("#tree .run")).to_have_count(3)
    expect(page.locator("#tree .shared")).to_have_count(1)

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
    until(lambda: not server.engine.stats().running)
    server.script += [*b"ok", END]
    with page.expect_request("**/completions") as sent:
        expect(ask(page, "Enough").locator(".text")).to_have_text("ok")
    said = sent.value.post_data_json["messages"][1]["content"]
    assert said == reply.locator(".text").inner_text()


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


def test_a_wrong_key_is_asked_for_again_and_an_error_keeps_the_message(visit):
    page = visit("eve")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.get_by_label("API key").fill("ann")
    page.get_by_role("button", name="Use key").click()
    expect(ask(page, "z" * 17_000).locator(".error")).to_contain_text("16,384")
    expect(page.get_by_label("Message")).to_have_value("z" * 17_000)


def test_it_fits_a_phone_and_follows_dark_mode(visit, server):
    page = visit(viewport={"width": 340, "height": 640}, color_scheme="dark")
    server.script += [*b"w" * 200, END]
    ask(page, "v" * 200)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 340
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 26)")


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
