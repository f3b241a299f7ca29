"""What is learned from a line of data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.errors import InputError
from jaxllm.finetune.examples import Example, pack, read_examples, run_width
from tests.checkpoints.helpers import refused
from tests.scripted import THINKING
from tests.tiny_models import CHAT_TEMPLATE, EOS, IM_END


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def learned_text(llm, example):
    return llm.tokenizer.decode(np.compress(example.learned, example.tokens).tolist(), special=True)


def test_only_answers_and_their_ends_are_learned(load, lines):
    llm = load(context=128)
    [[example]] = read_examples(lines(chat("a <|im_end|>", "the one", "and", "other", "so")), llm)
    assert learned_text(llm, example) == "the one<|im_end|>other<|im_end|>"
    assert example.tokens.count(IM_END) == 4


def test_a_file_as_windows_saves_it_reads_the_same(load, lines, tmp_path):
    plain, other = lines(chat("a", "b")), tmp_path / "other.jsonl"
    text = plain.read_text().replace("messages", "Messages").replace("assistant", "Assistant ")
    other.write_text(f"\n{text}\n", encoding="utf-8-sig", newline="\r\n")
    strict = "{% if messages[-1]['role'] is not lower %}{{ raise_exception('role') }}{% endif %}"
    llm = load(chat_template=strict + CHAT_TEMPLATE)
    assert read_examples(other, llm) == read_examples(plain, llm)


def test_answers_follow_their_real_prompts_when_a_template_rewrites_history(load, lines):
    shown = "(message['content'] if loop.last else message['content'].split('#')[-1])"
    llm = load(chat_template=CHAT_TEMPLATE.replace("message['content']", shown))
    [examples] = read_examples(lines(chat("a", "hm#b", "c", "er#d")), llm)
    assert [learned_text(llm, each) for each in examples] == ["hm#b<|im_end|>", "er#d<|im_end|>"]
    assert "hm" not in llm.tokenizer.decode(examples[1].tokens)


def test_a_long_text_is_learned_whole_and_a_long_chat_is_cut(load, lines, caplog):
    llm, text = load(), "Once upon a time, 東京 " * 20
    windows, [cut] = read_examples(lines({"text": text}, chat("a", text), chat(text, "b")), llm)
    assert len(windows) > 2
    assert [t for w in windows for t in w.tokens[1:]] == [*llm.tokenizer.encode(text)[1:], EOS]
    assert max(len(each.tokens) for each in windows) == len(cut.tokens) == 64
    assert "cut 2 of 3 lines, first line 2" in caplog.text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a"}, 'either "messages" or "text"'),
        ({"text": "a"} | chat("a", "b"), 'either "messages" or "text"'),
        ({"text": 3}, "must be some text"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": [{"from": "human"}]}, '"role"'),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "the role 'gpt'"),
        (chat("a"), "no answer"),
    ],
)
def test_bad_lines_are_named(load, lines, record, cause):
    with refused(f"line 3: .*{cause}", InputError):
        read_examples(lines({"text": "fine"}, "", record), load())


@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=2), min_size=1))
def test_packing_keeps_every_target_once_after_its_own_tokens(pairs):
    examples = [Example(*map(list, zip(*example, strict=True))) for example in pairs]
    expected = [
        e.tokens[: i + 1] for e in examples for i in range(1, len(e.tokens)) if e.learned[i]
    ]
    assert expected == [
        [*run.tokens[run.starts[run.starts <= i][-1] : i + 1], run.targets[i]]
        for run in pack(examples, run_width(examples, 512))
        for i in np.flatnonzero(run.learned)
    ]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, THINKING], ids=["plain", "with tools"])
def test_a_tool_call_is_rendered_as_for_a_request_and_learned(load, lines, template):
    llm = load(context=512, chat_template=template)
    tools = [{"type": "function", "function": {"name": "f"}}]
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
    [[example]] = read_examples(lines({"messages": messages, "tools": tools}), llm)
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert learned_text(llm, example) == call + "<|im_end|>"
    later = llm.encode_chat([*messages, {"role": "tool", "content": "b"}], tools=tools)
    assert later[: len(example.tokens)] == example.tokens
