"""Thoughts, tools and continued replies, through the library."""

import json

import jsonschema
import pytest

from jaxllm import InputError, PromptCache
from tests.scripted import THINKING, scripted
from tests.support import outcome, set_burst
from tests.tiers import tiered

HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT = "<think>\nso\n</think>\n\n"
OPENING = THINKING.replace(
    "if enable_thinking is false", "if enable_thinking is false else '<think>\n'"
)
SHAPE = {"context": 1024, "slots": 4, "batch_size": 16, "cells": 1536}  # the server tests' own


@pytest.fixture(scope="module")
def thinker(load):
    return load(chat_template=THINKING, **SHAPE)


@pytest.fixture(scope="module")
def opener(load):
    llm = load(chat_template=OPENING, **SHAPE)
    set_burst(llm.engine, 0)
    return llm


def test_a_reply_comes_in_parts_whose_pieces_join_to_the_whole(thinker):
    text = f"{THOUGHT}Wait.\n{CALL}\n{CALL}"
    with scripted(thinker, text):
        [whole] = thinker.generate(HELLO, tools=TOOLS, seed=1, stop="\n")
        chunks = list(thinker.stream(HELLO, tools=TOOLS, seed=1))
    assert (whole.text, whole.reasoning, whole.content) == (text, "so", "Wait.")
    assert [x[1:] for x in whole.tool_calls] == [("weather", '{"city": "Oslo"}')] * 2
    assert whole.finish_reason == "tool_calls"
    assert json.loads(json.dumps(whole.to_json()))["tool_calls"][0]["name"] == "weather"
    deltas = [delta for chunk in chunks for delta in chunk.deltas]
    assert "".join(chunk.text for chunk in chunks) == text and len(chunks[0]) == 5
    assert "".join(x.text for x in deltas if x.call == 1) == 'weather{"city": "Oslo"}'
    ids = [x.id for x in deltas if x.kind == "call"]
    assert ids == [x.id for x in whole.tool_calls] and len(set(ids)) == 2


def test_a_conversation_with_a_call_reuses_all_of_its_last_turn(thinker, tmp_path):
    chat = thinker.chat(tools=TOOLS)
    with scripted(thinker, THOUGHT + CALL, "Cold."):
        first = chat.send("Oslo?")
        chat.messages.append(
            {"role": "tool", "content": "9", "tool_call_id": first.tool_calls[0].id}
        )
        chat.save(tmp_path / "chat")
        second = chat.send()
        loaded = thinker.chat()
        loaded.load(tmp_path / "chat")
        assert loaded.send().prompt_ids == second.prompt_ids
    said = first.prompt_ids + first.tokens
    assert second.prompt_ids[: len(said)] == said and second.cached_tokens >= len(said) - 1
    assert chat.messages[1] == first.message and loaded.messages == chat.messages
    assert thinker.encode_chat(chat.messages[:3], tools=TOOLS) == second.prompt_ids


def test_a_schema_holds_the_answer_and_not_the_thought(opener):
    options = {"reasoning_budget": 6, "seed": 3, "max_tokens": 200}
    for out in opener.generate(HELLO, json_schema=SCHEMA, n=2, **options):
        jsonschema.validate(json.loads(out.content), SCHEMA)
        assert out.reasoning and out.text == f"{out.reasoning}\n</think>\n\n{out.content}"
    [out] = opener.generate(HELLO, tools=TOOLS, tool_choice=TOOLS[0], stop="\n", **options)
    assert out.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(out.tool_calls[0].arguments), SCHEMA)


@pytest.mark.parametrize("cut", tiered([3, 9, 62], [3]))  # in the thought, its mark, the call
def test_a_resumed_reply_keeps_its_place(opener, tmp_path, cut):
    options = {"tools": TOOLS, "tool_choice": TOOLS[0], "reasoning_budget": 6, "seed": 3}
    [whole] = opener.generate(HELLO, **options)
    cache = PromptCache(tmp_path / "cache", save_all=True)
    [head] = opener.generate(HELLO, max_tokens=cut, prompt_cache=cache, **options)
    with pytest.raises(InputError, match="reasoning_budget shapes a prompt"):
        opener.generate(None, prompt_cache=cache, reasoning_budget=1)
    [rest] = opener.generate(None, prompt_cache=cache)
    assert (head.tokens + rest.tokens, head.text + rest.text) == (whole.tokens, whole.text)
    assert head.reasoning + (rest.reasoning or "") == whole.reasoning
    assert (rest.tool_calls, rest.finish_reason) == (whole.tool_calls, "tool_calls")
    assert bool(head.tool_calls) == (cut == 62)


def test_a_conversation_joins_a_continued_reply_to_its_beginning(thinker):
    chat = thinker.chat([*HELLO, {"role": "assistant", "content": "", "reasoning_content": "a"}])
    with scripted(thinker, "b\n</think>\n\nc", "d"):
        chat.send(), chat.send(continue_final_message=True)
    assert chat.messages[1:] == [{"role": "assistant", "content": "cd", "reasoning_content": "ab"}]


def test_a_conversation_opens_a_new_turn_after_its_own_reply(thinker):
    chat = thinker.chat()
    with scripted(thinker, *"abcdef"):
        chat.send("Hi"), chat.send(), chat.retry().completion(), chat.send("More")
        chat.undo()
        chat.send()
        chat.messages[-1]["content"] += "!"  # Now it is the user's text, to be continued.
        chat.send()
    assert [x["content"] for x in chat.messages] == ["Hi", "a", "c", "e!f"]


def test_raw_text_is_all_content_and_takes_no_option_of_a_chat(thinker):
    with scripted(thinker, THOUGHT):
        raw, turn = (thinker.generate("Hi", chat=chat)[0] for chat in (False, True))
    assert (raw.reasoning, raw.content, turn.reasoning, turn.content) == (None, THOUGHT, "so", "")
    with pytest.raises(InputError, match="tools needs a chat"):
        thinker.generate([5], tools=TOOLS)


@pytest.mark.sweep
def test_drafts_change_no_token_of_a_thought_or_a_call(opener, load):
    drafting = load(chat_template=OPENING, draft_ngram=True, draft_min=2, **SHAPE)
    options = {"tools": TOOLS, "tool_choice": "required", "reasoning_budget": 20, "temperature": 0}
    options |= {"max_tokens": 150}
    assert outcome(*drafting.generate(HELLO, **options)) == outcome(
        *opener.generate(HELLO, **options)
    )


def test_a_last_message_of_the_assistant_is_continued(smollm):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name three fruits."},
        {"role": "assistant", "content": "Sure: apple, ban"},
    ]
    [out] = smollm.generate(messages, temperature=0, max_tokens=1)
    assert (out.prompt_tokens, out.text) == (26, "ana")
