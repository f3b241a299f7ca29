"""Thoughts and continued replies, with no model."""

import functools

import pytest

from jaxllm.errors import InputError
from jaxllm.text import markup
from jaxllm.text.grammar import Grammar
from jaxllm.text.template import tokens_of
from tests.scripted import THINKING
from tests.text.chat_templates import OPENED, RENDERING, chatml
from tests.text.replies import USER, Model

_PARTS = (
    "{% for m in messages %}[TURN]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}{{ '[TURN]' if add_generation_prompt }}"
)
HARMONY_CLOSE = "<|end|><|start|>assistant<|channel|>final<|message|>"
# The template, and what its model writes before and after a thought.
KINDS = {
    "tags": (THINKING, "<think>\n", "\n</think>\n\n"),
    "opened by the template": (RENDERING["xml"], "", "\n</think>\n\n"),
    "kept in the content": (chatml("", opening=OPENED), "", "\n</think>\n\n"),
    "gemma": (RENDERING["gemma"], "<|channel>thought\n", "\n<channel|>"),
    "harmony": (RENDERING["harmony"], "<|channel|>analysis<|message|>", HARMONY_CLOSE),
    "parts": (_PARTS, "[THINK]", "[/THINK]"),
}
NUMBER = Grammar.json_schema({"type": "integer"})

each_kind = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def setting(kind):
    source, opening, closing = KINDS[kind]
    return Model(source), opening, closing


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@each_kind
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_thought_is_split_off_and_reaches_the_template_again(kind, key):
    model, opening, closing = setting(kind)
    _, reply = model.prompt([USER])
    text = f"{opening}a </th\n🚲{closing}  b <think>\n"
    assert model.read(reply, text) == (text, "a </th\n🚲", "  b <think>\n", [])
    assert markup.plain(model.written(assistant("  b <think>\n", **{key: "a </th\n🚲"}))) == text
    assert model.read(reply, f"{opening}cut\n<") == (f"{opening}cut\n<", "cut\n<", "", [])
    _, whole = model.prompt([USER], reasoning_format="none")
    assert model.read(whole, text) == (text, None, text, [])


def test_a_reply_need_not_think_and_a_template_need_not_know_thoughts():
    model = setting("tags")[0]
    for text in "<thin", "\nPlain <think>a</think>", "":
        assert model.read(model.prompt([USER])[1], text) == (text, None, text, [])
    assert Model(chatml("")).prompt([USER])[1] is None


@each_kind
def test_grammars_and_stop_strings_start_after_the_thought(kind):
    model, opening, closing = setting(kind)
    _, reply = model.prompt([USER])
    head = f'{opening}END, "and {"1" * 40}\n{closing}'
    assert model.allows(reply, head + "42", NUMBER)
    for wrong in head + "x", head + "1" * 40, f"{opening}42":
        assert not model.allows(reply, wrong, NUMBER)
    assert model.read(reply, head + "go END!", stop=["END", "\n"])[::2] == (head + "go ", "go ")
    assert model.read(reply, head + "a EN", stop=["END"])[::2] == (head + "a EN", "a EN")
    if kind in ("tags", "gemma", "parts"):
        assert model.allows(reply, "42", NUMBER) and not model.allows(reply, "x", NUMBER)


@each_kind
def test_a_budget_closes_the_thought_but_never_inside_a_character(kind):
    model, opening, closing = setting(kind)
    spent = opening.endswith("\n")  # The white space after the mark is the thought's first token.
    _, reply = model.prompt([USER], reasoning_budget=3 + spent)
    for thought, expected in ("ab", True), ("abc", True), ("ab🚲", True), ("abcd", False):
        assert model.allows(reply, f"{opening}{thought}{closing}Yes") == expected


@each_kind
@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
        {"reasoning_budget": 0},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_turned_off_whether_or_not_the_template_can(kind, off):
    model, opening, closing = setting(kind)
    prompt, reply = model.prompt([USER], **off)
    if kind == "tags" or not opening:
        assert prompt.endswith(closing) and model.read(reply, "Yes") == ("Yes", None, "Yes", [])
    else:
        assert not model.allows(reply, f"{opening}a{closing}Yes")
        assert model.allows(reply, f"{opening.strip()}{closing}Yes")


def test_an_effort_reaches_the_template_or_the_user_is_told(caplog):
    assert "Effort: high" in setting("harmony")[0].prompt([USER], reasoning_effort="high")[0]
    assert not caplog.text
    setting("tags")[0].prompt([USER], reasoning_effort="high")
    assert "no levels of reasoning_effort" in caplog.text


@each_kind
def test_a_last_message_is_continued_in_its_thought_or_after_it(kind):
    model, opening, closing = setting(kind)
    head = markup.plain(model.prompt([USER])[0])

    def continued(*arguments, **keys):
        prompt, reply = model.prompt([USER, assistant(*arguments, **keys)])
        return markup.plain(prompt), model.read(reply, f"x{closing}y")[1]

    assert continued("", reasoning_content="Hm ") == (f"{head}{opening}Hm ", "x")
    assert continued("So ", reasoning_content="Hm") == (f"{head}{opening}Hm{closing}So ", None)
    assert continued("")[0] == head
    prompt, reasoning = continued("So ")
    assert prompt.endswith("So ") and reasoning is None
    if "think>" in closing:
        assert continued("<think>\nHm ") == (f"{head}{opening}Hm ", "x")
        assert continued("<think>\nHm\n</think>\n\nSo")[0] == f"{head}{opening}Hm{closing}So"


def test_vllms_switches_decide_how_the_prompt_ends():
    model = Model(chatml("").replace("m.content", "m.content | trim"))

    def ending(last=assistant("A </s> "), **switches):  # noqa: B008
        prompt, _ = model.prompt([USER, last], **switches)
        assert model.tokenizer.special_ids["</s>"] not in tokens_of(prompt, model.tokenizer)
        return markup.plain(prompt).rpartition("A </s>")[2]

    assert ending() == ending(continue_final_message=True, add_generation_prompt=False) == " "
    assert ending(add_generation_prompt=False) == "<|im_end|>"
    new_turn = "<|im_end|><|im_start|>assistant\n"
    assert ending(add_generation_prompt=True) == ending(continue_final_message=False) == new_turn
    assert ending({"role": "user", "content": "A </s>"}, continue_final_message=True) == ""
    with pytest.raises(InputError, match="cannot both be true"):
        ending(continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        ({"role": "user"}, {}, 'message 2: it needs a "content"'),
        ({"role": "user", "content": [{"type": "image_url"}]}, {}, "must be text"),
        (assistant("", reasoning=1), {}, "reasoning must be text"),
        (assistant("", tool_calls=[{}]), {}, "needs a function's name"),
        (assistant("", tool_calls=[{"name": "f", "arguments": "a=1"}]), {}, "are not JSON"),
        (assistant("\udc00</s>\udc01"), {}, "not valid Unicode"),
        (USER, {"tool_choice": "required"}, "there are no tools"),
        (USER, {"tool_choice": {"type": "function", "name": "f"}}, "not among the tools"),
        (USER, {"tool_choice": "any"}, "tool_choice must be"),
        (USER, {"chat_template_kwargs": {"bos_token": ""}}, "cannot set bos_token"),
    ],
)
def test_bad_input_is_named(message, options, cause):
    with pytest.raises(InputError, match=cause):
        setting("tags")[0].prompt([USER, message], **options)
