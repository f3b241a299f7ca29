"""The page, in headless Chromium."""

import json
import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from jaxllm.options import LLAMA_CPP_DEFAULTS
from tests.server.conftest import server_thread

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HTML = '<img src=x onerror="document.title=1"><script>alert(1)</script><b>&amp;</b>'

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a server's page. It may load nothing from elsewhere, and raise no error."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))

    def open_page(server):
        page.on("request", lambda x: x.url.startswith(server.url) or faults.append(x.url))
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        return page

    yield open_page
    page.close()
    assert faults == []


def send(page, text, **settings):
    expect(page.locator("#status")).to_have_text("ready")
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name in ("mode", "mirostat") else field.fill)(str(value))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def last_reply(page, turns=1):
    expect(page.locator("article footer")).to_have_count(turns)
    return page.locator(".reply").last


def test_a_chat_shows_the_librarys_tokens_mu_and_cells(visit, server, llm):
    page = visit(server)
    options = {"seed": 4, "max_tokens": 16, "mirostat": 2}
    chat = llm.chat(**LLAMA_CPP_DEFAULTS, **options, top_logprobs=8)
    for turn, text in enumerate(["Hello", "And then?"], 1):
        send(page, text, **options)
        chunks = list(chat.stream(text))
        tokens = last_reply(page, turn).locator(".token")
        shown = [chunk for chunk in chunks if chunk.text]
        assert tokens.all_text_contents() == [chunk.text for chunk in shown]

    def colour(index):
        return tokens.nth(index).evaluate("x => getComputedStyle(x).backgroundColor")

    order = sorted(range(len(shown)), key=lambda index: shown[index].logprob)
    assert colour(order[0]) != colour(order[-1])
    index = next(index for index, chunk in enumerate(shown) if chunk.text.isalpha())
    tokens.nth(index).hover()
    rows = page.locator("#alternatives div").all_text_contents()
    assert len(rows) >= 8
    for row, (_, logprob) in zip(rows, shown[index].top, strict=False):
        assert row.endswith(f"{100 * math.exp(logprob):.1f}%")

    mus = [chunk.mu for chunk in chunks if chunk.token not in llm.tokenizer.end_tokens]
    assert len(page.locator("#mu polyline").get_attribute("points").split()) == len(mus)
    expect(page.locator("#mu-now")).to_have_text(f"{mus[-1]:.2f} bits")
    picture = server.cells()
    expect(page.locator("#cells-used")).to_contain_text(f"{picture['used']:,} of")
    expect(page.get_by_text("Sequence ")).to_have_count(len(picture["sequences"]))

    page.get_by_role("button", name="Again").click()
    assert last_reply(page, 2).text_content() == chat.messages[-1]["content"]
    page.set_viewport_size({"width": 340, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_html_shows_as_text_behind_a_key(visit, llm):
    defaults = {"grammar": f"root ::= {json.dumps(HTML)}"}
    with server_thread(lambda: llm, defaults=defaults, alias=HTML, api_key="sesame") as server:
        page = visit(server)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        for turn, mode in enumerate(["chat", "text"], 1):
            send(page, HTML, mode=mode)
            assert last_reply(page, turn).text_content() == HTML
        page.locator(".token").first.hover()
        expect(page.locator("#alternatives .chosen code")).to_have_text("<")
        assert page.locator(".question").all_text_contents() == [HTML] * 2
        assert page.locator("body :is(script, b, [onerror])").count() == 0
        assert page.title() == "jaxllm"


def test_stop_cancels_and_a_refusal_keeps_the_message(visit, llm):
    with server_thread(lambda: llm, defaults={"ignore_eos": True, "context_shift": True}) as server:
        page = visit(server)
        send(page, "Hello", top_p=7)
        expect(page.get_by_role("alert")).to_contain_text("top_p must be")
        expect(page.get_by_label("Message")).to_have_value("Hello")

        send(page, "Hello", top_p=1, max_tokens="")
        expect(page.locator(".tag.running")).to_have_count(1)
        expect(page.locator(".token").first).to_be_attached()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("footer")).to_contain_text("stopped")
        expect(page.locator("#cells-used")).to_have_text("0 of 1,536 in use")
    expect(page.locator("#status")).to_have_text("offline")


def test_top_k_off_the_arrow_keys_and_a_proxys_refusal(visit, llm):
    with server_thread(lambda: llm, defaults={"top_k": -1, "regex": "[a-z]{24}"}) as server:
        page = visit(server)
        send(page, "Hello", seed=0)
        expect(page.locator("[name=top_k]")).to_have_value("0")
        reply = last_reply(page)
        for key, end in ("ArrowLeft", -1), ("ArrowRight", 0):
            reply.press("Escape")
            reply.press(key)
            expect(reply.locator(".token").nth(end)).to_have_class("token current")

        page.route("**/completions", lambda route: route.fulfill(status=502, body=HTML))
        send(page, "And then?")
        expect(page.get_by_role("alert")).to_have_text("the server answered 502")
