"""The page, in headless Chromium."""

import itertools
import json
import math
from pathlib import Path

import pytest
from playwright.sync_api import expect

from jaxllm.options import LLAMA_CPP_DEFAULTS
from tests.browser import HTML
from tests.scripted import THINKING, scripted
from tests.server.conftest import CONTEXT, server_thread

STORED = Path(__file__).parent / "data" / "page-v1.json"
GENERATING = "**/completion*"
LETTERS = {"regex": "[a-z]{12}"}
ENDLESS = {"ignore_eos": True, "context_shift": True, "max_tokens": None}


def saying(text):
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}


class Tab:
    """The page in one tab. `extra` joins its requests, to steer the tiny model."""

    def __init__(self, page, server):
        self.page, self.extra, self.requests = page, LETTERS, []
        self.find, self.message = page.locator, page.get_by_label("Message")
        self.error, self.footer = page.locator("#error"), page.locator("footer").last
        page.route(GENERATING, self.forward)
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]

    def forward(self, route):
        self.requests.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.requests[-1] | self.extra))

    def hold(self):
        """Keeps the next request from the server. The list gets its route."""
        held = []
        self.page.route(GENERATING, lambda route: held.append(route), times=1)
        return held

    def set(self, **settings):
        expect(self.find("#status")).to_have_text("ready")
        for name, value in settings.items():
            field = self.find(f"[name={name}]")
            is_menu = name in ("mode", "mirostat", "thinking")
            (field.select_option if is_menu else field.fill)(str(value))

    def send(self, text, **settings):
        self.set(**settings)
        self.message.fill(text)
        self.message.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def reply(self):
        """The last one, once it has ended."""
        self.page.wait_for_function("() => log.ariaBusy === 'false'")
        return self.find(".reply").last

    def ask(self, text, **settings):
        self.send(text, **settings)
        return self.reply().text_content()

    def press(self, name):
        self.button(name).click()
        self.reply()
        return self.texts()

    def texts(self):
        return self.find(".question, .reply").all_text_contents()

    def stored(self):
        return self.page.evaluate("({...localStorage})")

    def reload(self, script=""):
        self.page.add_init_script(script)
        self.page.reload()
        self.set()


@pytest.fixture
def visit(new_tab, profile):
    def tab(server, stored={}):  # noqa: B006
        """With `stored`, the browser holds nothing else; with None, what it held before."""
        page = new_tab(server.url)
        if stored is not None:
            page.goto(f"{server.url}/page/icon.svg")
            page.evaluate("x => { localStorage.clear(); Object.assign(localStorage, x) }", stored)
        return Tab(page, server)

    return tab


@pytest.fixture
def tab(visit, server):
    return visit(server)


def test_a_chat_shows_the_librarys_tokens_mu_and_cells(tab, server, llm):
    options, tab.extra = {"seed": 4, "max_tokens": 16, "mirostat": 2}, {"regex": "[a-z ]+"}
    chat = llm.chat(**LLAMA_CPP_DEFAULTS, **options, **tab.extra, top_logprobs=8)
    for text in "Hello", "And then?":
        tab.send(text, **options)
        chunks = list(chat.stream(text))
        tokens = tab.reply().locator(".token")
        shown = [chunk for chunk in chunks if chunk.text]
        assert tokens.all_text_contents() == [chunk.text for chunk in shown]

    def colour(index):
        return tokens.nth(index).evaluate("x => getComputedStyle(x).backgroundColor")

    order = sorted(range(len(shown)), key=lambda index: shown[index].logprob)
    assert colour(order[0]) != colour(order[-1])
    index = next(index for index, chunk in enumerate(shown) if chunk.text.isalpha())
    tokens.nth(index).hover()
    rows = tab.find("#alternatives div").all_text_contents()
    assert len(rows) >= 8
    for row, (_, logprob) in zip(rows, shown[index].top, strict=False):
        assert row.endswith(f"{100 * math.exp(logprob):.1f}%")

    assert len(tab.find("#mu polyline").get_attribute("points").split()) == len(shown)
    expect(tab.find("#mu-now")).to_have_text(f"{shown[-1].mu:.2f} bits")
    picture = server.cells()
    expect(tab.find("#cells-used")).to_contain_text(f"{picture['used']:,} of")
    expect(tab.page.get_by_text("Sequence ")).to_have_count(len(picture["sequences"]))
    assert tab.press("Again")[-1] == chat.messages[-1]["content"]


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(tab):
    tab.ask("Hello", seed=5, temperature=1.25, system="Be brief.")
    tab.message.fill("half a thought")
    before = tab.find("#turns").inner_html()
    tab.reload()
    assert tab.find("#turns").inner_html() == before
    expect(tab.message).to_have_value("half a thought")
    tab.ask("And then?")
    first, second = tab.requests
    assert second | {"messages": second["messages"][:2]} == first
    assert (second["seed"], second["temperature"], len(second["messages"])) == (5, 1.25, 4)

    tab.hold()
    tab.send("Not yet answered")
    tab.reload()
    expect(tab.message).to_have_value("Not yet answered")
    tab.extra = ENDLESS
    tab.message.press("Enter")
    expect(tab.find("article").nth(2).locator(".token").nth(3)).to_be_attached()
    seen = tab.texts()
    tab.reload()
    assert tab.texts()[-1].startswith(seen[-1]) and tab.texts()[:-1] == seen[:-1]
    expect(tab.footer).to_have_text("seed 5interrupted")
    expect(tab.message).to_have_value("")
    tab.button("Reset").click()
    expect(tab.find("[name=temperature]")).to_have_value("0.8")


def test_two_tabs_keep_their_own_conversations(tab, visit, server):
    shared = ["Hello", tab.ask("Hello")]
    other = visit(server, stored=None)
    assert other.texts() == shared
    texts = [[*shared, text, x.ask(text)] for x, text in [(tab, "Left"), (other, "Right")]]
    tab.reload()
    assert [tab.texts(), other.texts()] == texts


def test_version_1_opens_and_damage_is_set_aside(visit, server):
    stored = {name: json.dumps(value) for name, value in json.loads(STORED.read_text()).items()}
    tab = visit(server, stored | {"jaxllm:2:/:conversation": "from a later release"})
    assert tab.texts() == ["Hello", "Hi \u2603"] and tab.find(".thought").text_content() == "Hm"
    expect(tab.message).to_have_value("And then?")
    tab.ask("Go on")
    assert tab.requests[0]["top_k"] == 7 and tab.find("#warning").text_content() == ""
    assert tab.stored()["jaxllm:2:/:conversation"] == "from a later release"

    key = "jaxllm:1:/:conversation"
    for damaged in stored[key][:-9], stored[key].replace('"tokens": [', '"tokens": [null, '):
        tab.reload(f"sessionStorage[{key!r}] = {json.dumps(damaged)}")
        expect(tab.find("#warning")).to_contain_text("conversation could not be read")
        assert tab.texts() == [] and tab.stored()[f"{key}:damaged"] == damaged
    assert tab.ask("Hello")


def test_full_storage_keeps_the_text_and_blocked_storage_says_so(tab):
    tab.page.evaluate("""() => {
      for (const area of [localStorage, sessionStorage]) {
        area.room = "x".repeat(1500);
        for (let n = 2 ** 22; n >= 1; n /= 2) try { area[n] = "x".repeat(n) } catch {}
        delete area.room;
      }
    }""")
    texts = ["Hello", tab.ask("Hello")]
    tab.reload()
    assert tab.texts() == texts and '"top":[{' not in tab.stored()["jaxllm:1:/:conversation"]
    tab.message.fill("x" * 3000)
    expect(tab.find("#warning")).to_contain_text("draft may be lost")

    block = "Object.defineProperty(window, name, {get() { throw new DOMException('denied') }})"
    tab.reload(f"for (const name of ['localStorage', 'sessionStorage']) {block}")
    assert tab.ask("Hello")
    expect(tab.find("#warning")).to_contain_text("full or blocked")


def test_a_message_with_no_reply_comes_back_beside_new_typing(tab):
    for end in "stopped", "refused":
        held = tab.hold()
        tab.send("First")
        tab.message.fill("Second")
        if end == "stopped":
            tab.button("Stop").click()
        else:
            held[0].fulfill(status=502, body=HTML)
        expect(tab.message).to_have_value("First\n\nSecond")
        assert tab.texts() == []
    expect(tab.error).to_contain_text("the server answered 502")


def test_again_edit_and_clear_can_be_undone(tab):
    first = ["Hello", tab.ask("Hello", seed=1)]
    tab.set(seed=2)
    second = tab.press("Again")
    assert second != first and tab.press("Clear") == []
    moves = [tab.press(name) for name in ("Undo", "Undo", "Redo", "Edit", "Undo")]
    assert moves == [second, first, second, [], second]
    expect(tab.message).to_have_value("Hello")

    tab.set(top_p=7)
    assert tab.press("Again") == second
    expect(tab.error).to_contain_text("top_p must be")
    tab.set(top_p=1)
    expect(tab.error).to_be_hidden()


def test_a_character_of_several_tokens_has_their_joint_probability(tab):
    def event(text, piece, chance):
        token = {"id": piece[0], "token": piece.decode(errors="replace"), "bytes": list(piece)}
        token["logprob"] = math.log(chance)
        return {"content": text, "completion_probabilities": [token | {"top_logprobs": [token]}]}

    # The first token holds a space and the start of a snowman.
    parts = [(" ", b" \xe2", 0.25), ("", b"\x98", 0.5), ("\u2603", b"\x83", 0.89), ("!", b"!", 0.5)]
    body = "".join(f"data: {json.dumps(event(*part))}\n\n" for part in parts)
    tab.page.route(GENERATING, lambda route: route.fulfill(body=body))
    tab.send("Look:", mode="text")
    tokens = tab.reply().locator(".token")
    assert tokens.all_text_contents() == [" \u2603", "!"]
    tokens.first.hover()
    expect(tab.find("#alternatives h3")).to_have_text("3 tokens, together 11.1%")
    rows = tab.find("#alternatives div").all_text_contents()
    assert rows == ["\\x20\\xe225.0%", "\\x9850.0%", "\\x8389.0%"]
    surprise = float(tokens.first.evaluate("x => x.style.getPropertyValue('--surprise')"))
    assert surprise == round(-math.log(0.25 * 0.5 * 0.89) / math.log(200), 3)
    expect(tab.footer).to_contain_text("interrupted")  # this stream had no last event


def test_raw_text_is_extended_and_stays_out_of_the_chat(tab, llm):
    tab.extra = {"logit_bias": dict.fromkeys(llm.tokenizer.encode("a the"), 30)}
    tab.ask("Once", mode="text", temperature=0, max_tokens=5)
    [whole] = llm.generate("Once", temperature=0, max_tokens=10, **tab.extra)
    assert tab.press("Continue") == ["Once", whole.text]
    assert tab.requests[1]["prompt"] == ["Once", *whole.tokens[:5]]

    tab.ask("Hello", mode="chat")
    assert tab.requests[2]["messages"] == [{"role": "user", "content": "Hello"}]
    tab.set(mode="text")
    assert tab.press("Edit") == []
    expect(tab.message).to_have_value("Once" + whole.text)


def test_a_double_click_does_not_stop_and_a_stopped_reply_has_its_seed(tab, server):
    tab.extra = ENDLESS
    tab.set()
    tab.message.fill("Hello")
    tab.button("Send").dblclick()
    expect(tab.find(".tag.running")).to_have_count(1)
    expect(tab.find(".token").nth(3)).to_be_attached()
    tab.message.fill("Unsent")
    tab.button("Stop").dblclick()
    expect(tab.footer).to_have_text(f"seed {tab.requests[0]['seed']}stopped")
    expect(tab.message).to_be_focused()
    server.wait_until_idle()
    assert len(tab.requests) == 1

    stopped, tab.extra = tab.texts()[1], {"ignore_eos": True}
    tab.footer.get_by_role("button").click()
    tab.set(max_tokens=4)
    assert stopped.startswith(tab.press("Again")[1].rstrip("\ufffd"))
    expect(tab.message).to_be_focused()


def test_a_full_context_offers_a_way_on(tab):
    long = "z" * (CONTEXT // 2)
    tab.ask(long)
    tab.ask(long)
    expect(tab.error).to_contain_text("more than the context")
    texts = tab.press("Leave out the oldest turns")
    assert texts[::2] == [long, long] and len(tab.requests[-1]["messages"]) == 1
    expect(tab.find("footer").first).to_contain_text("left out of the history")

    tab.extra = {"regex": "[a-z]{400}"}
    cut = tab.ask("z" * (CONTEXT - 8), mode="text", max_tokens=12)
    expect(tab.footer).to_contain_text("filled the context")
    longer = tab.press("Shift the context")[1]
    assert longer.startswith(cut) and longer != cut and tab.error.text_content() == ""


@pytest.mark.sweep
def test_a_shift_keeps_the_system_prompt(tab, llm):
    tab.send("z" * CONTEXT, system="Be brief.")
    assert tab.press("Shift the context")[1]
    request = tab.requests[-1]
    kept = llm.tokenizer.decode(llm.encode_chat(request["messages"])[: request["n_keep"]])
    assert "Be brief." in kept and "z" not in kept


@pytest.mark.sweep
def test_a_page_that_was_hidden_sees_another_model(tab, server):
    first = tab.ask("Once", mode="text")
    props = server.get("/props").json() | {"model_path": "other", "model_alias": "other"}
    tab.page.route("**/props", lambda route: route.fulfill(json=props))
    tab.page.evaluate("""new Promise(seen => Object.defineProperty(
      document, "hidden", {configurable: true, get: () => !seen()}))""")
    tab.page.evaluate("delete document.hidden")
    expect(tab.find("#model")).to_contain_text("other")
    tab.press("Continue")
    assert tab.requests[-1]["prompt"] == "Once" + first  # and not the first model's tokens


@pytest.mark.sweep
def test_typing_while_the_page_loads_is_kept(tab):
    tab.set()
    tab.message.fill("Before")
    typing = "document.getElementById('message').value ||= 'Early'"
    tab.reload(f"document.addEventListener('readystatechange', () => {typing})")
    expect(tab.message).to_have_value("Before\n\nEarly")


def test_the_keyboard_inspects_tokens_and_scrolls_to_them(tab):
    tab.extra = saying("a\n" * 40 + "b")
    tab.send("Hello")
    reply, box = tab.reply(), tab.find("#alternatives")
    expect(tab.find("#keys")).to_be_visible()
    tab.page.mouse.move(600, 300)
    for key, place in ("ArrowRight", 0), ("ArrowLeft", -1), ("Home", 0), ("End", -1):
        reply.press("Escape")
        reply.press(key)
        tab.page.evaluate("new Promise(requestAnimationFrame)")  # the scroll's event comes first
        expect(reply.locator(".token").nth(place)).to_have_class("token current")
        expect(tab.find(".current")).to_be_in_viewport()
        expect(box).to_be_in_viewport(ratio=1)
    reply.press("Tab")
    expect(box).to_be_hidden()


def test_code_is_monospaced_and_nothing_overlaps_at_320_pixels(tab):
    tab.extra = saying("Use `f` so:\n```py\nx = 1\n```\nDone")
    tab.page.set_viewport_size({"width": 320, "height": 568})
    tab.ask("Is this:\n```\ny = 2\n```\nright?")
    mono = "all => all.filter(x => getComputedStyle(x).fontFamily.includes('mono'))"
    code = tab.find("#turns span").evaluate_all(f"{mono}.map(x => x.textContent).join('')")
    assert code.replace("\n", "") == "```y = 2```" + "`f`" + "```pyx = 1```"

    tab.ask("z" * CONTEXT)  # for a notice with buttons
    controls = tab.find(":is(button, input, select, textarea, .scale, h1, #status):visible")
    boxes = controls.evaluate_all("""all => all.filter(x => !x.closest("#log")).map(x => {
      const { left, top, bottom } = x.getBoundingClientRect();
      return { left, top, bottom, right: left + Math.max(x.offsetWidth, x.scrollWidth) - 1 };
    })""")
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 320
    for a, b in itertools.combinations(boxes, 2):
        beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"], (a, b)


def test_a_thought_is_folded_continued_and_sent_back(visit, load_alike):
    llm = load_alike(chat_template=THINKING)
    replies = "<think>\nLet me see", " now\n</think>\n\nIt is", " so", "Yes"
    with server_thread(lambda: llm) as server, scripted(llm, *replies):
        tab = visit(server)
        lengths = [len(llm.tokenizer.encode(x, add_special=False)) for x in replies]
        tab.extra, thought = {}, tab.find(".thought").first
        assert tab.ask("Hello", max_tokens=lengths[0]) == ""
        tab.set(max_tokens=lengths[1])
        assert tab.press("Continue") == ["Hello", "It is"]
        tab.set(max_tokens=99)
        assert tab.press("Continue") == ["Hello", "It is so"]
        expect(thought).to_be_hidden()
        tab.page.get_by_text("Thought").click()
        expect(thought).to_be_visible()
        assert tab.ask("Sure?", thinking="false") == "Yes"
    said = {"role": "assistant", "content": "It is so", "reasoning_content": "Let me see now"}
    assert tab.requests[-1]["messages"][1] == said and thought.text_content() == "Let me see now"
    assert tab.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_key_a_cap_html_and_a_server_that_dies(visit, llm):
    defaults = {"max_tokens": 90, "top_k": -1}
    with server_thread(lambda: llm, defaults=defaults, alias=HTML, api_key="sesame") as server:
        tab = visit(server)
        for key, advice in ("barley", "The server refused that key."), ("sesame", ""):
            tab.page.get_by_label("API key").fill(key)
            tab.page.keyboard.press("Enter")
            expect(tab.find("#advice")).to_have_text(advice)
        expect(tab.message).to_be_focused()
        expect(tab.find("#cap")).to_contain_text("at most 90 tokens")
        expect(tab.find("[name=top_k]")).to_have_value("0")

        tab.extra = saying(HTML)
        for mode in "text", "chat":
            tab.ask(HTML, mode=mode)
            assert tab.texts() == [HTML, HTML]
            tab.find(".token").first.hover()
            expect(tab.find("#alternatives .chosen code")).to_have_text("<")
            assert tab.find("body :is(script, b, [onerror])").count() == 0
        tab.extra = {"ignore_eos": True}
        tab.ask("Hello", max_tokens=500)
        expect(tab.footer).to_contain_text("reached the server's limit of 90 tokens")
        assert "sesame" not in tab.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        held = tab.hold()
        tab.send("Anyone there?")
    expect(tab.find("#status")).to_have_text("offline")
    held[0].continue_()
    expect(tab.error).to_contain_text("connection to the server was lost")
    expect(tab.message).to_have_value("Anyone there?")
    with server_thread(lambda: llm, port=server.base_url.port):
        tab.set()
        assert tab.error.text_content() == tab.find("#advice").text_content() == ""
