"""Chat, Responses and Messages are three spellings of one conversation."""

import json
import random

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from jaxllm.engine.runner.runner import Runner
from jaxllm.options import Options
from tests.scripted import scripted
from tests.server.conftest import CONTEXT, HELLO, calling, spoiled, thinking
from tests.tiers import tiered

CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
each_route = pytest.mark.parametrize("route", ROUTES)

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}}
FUNCTIONS = [{"name": x, "description": "Tells.", "parameters": SCHEMA} for x in ("sky", "sea")]
ARGUMENTS = [{"city": "Oslo"}, {"city": "Rome"}]
REPLY = thinking("Both é.") + "Wait.\n" + "\n".join(calling("sky", **x) for x in ARGUMENTS)

# The same history in each protocol, written out as its own documentation has it.
HISTORY = {
    CHAT: {
        "tools": [{"type": "function", "function": x} for x in FUNCTIONS],
        "messages": [
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {
                "role": "assistant",
                "reasoning_content": "Look.",
                "content": "Wait.",
                "tool_calls": [
                    {"id": "1", "function": {"name": "sky", "arguments": '{"city":"Oslo"}'}}
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Blue"},
            {"role": "user", "content": "And?"},
        ],
    },
    RESPONSES: {
        "tools": [{"type": "web_search"}, *({"type": "function"} | x for x in FUNCTIONS)],
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "web_search_call", "id": "0"},
            {
                "type": "function_call",
                "call_id": "1",
                "name": "sky",
                "arguments": '{"city":"Oslo"}',
            },
            {"type": "function_call_output", "call_id": "1", "output": "Blue"},
            {"role": "user", "content": "And?"},
        ],
    },
    MESSAGES: {
        "tools": [
            *({"input_schema": SCHEMA, "description": "Tells.", "name": x} for x in ("sky", "sea")),
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *HELLO,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look.", "signature": "x"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "1", "name": "sky", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": "Blue"},
                    {"type": "text", "text": "And?"},
                ],
            },
        ],
    },
}
SEA = {"type": "function", "function": {"name": "sea"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SEA]}}
FLAT_SEA, FORMAT = {"type": "function", "name": "sea"}, {"type": "json_schema", "schema": SCHEMA}
# The library's options, and how chat, Responses and Messages spell them.
SETTINGS = [
    ({}, {}, {}, {}),
    ({"tool_choice": "none"},) * 3 + ({"tool_choice": {"type": "none"}},),
    ({"tool_choice": "required", "parallel_tool_calls": False},) * 3
    + ({"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},),
    ({"tool_choice": SEA},) * 2
    + ({"tool_choice": FLAT_SEA}, {"tool_choice": {"type": "tool", "name": "sea"}}),
    ({"tool_choice": ALLOWED},) * 2
    + ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FLAT_SEA]}}, None),
    (
        {"json_schema": SCHEMA},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"text": {"format": FORMAT}},
        {"output_config": {"format": FORMAT}},
    ),
    (
        {"enable_thinking": False},
        {"enable_thinking": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
    ),
    (
        {"enable_thinking": True, "reasoning_budget": 3, "reasoning_effort": "low"},
        {"enable_thinking": True, "thinking_budget_tokens": 3, "reasoning_effort": "low"},
        {"enable_thinking": True, "reasoning_budget": 3, "reasoning": {"effort": "low"}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}, "output_config": {"effort": "low"}},
    ),
    ({"stop": ["e"]},) * 3 + ({"stop_sequences": ["e"]},),
]


def asking(route, turns, **fields):
    tools = HISTORY[route]["tools"]
    return {"input" if route == RESPONSES else "messages": turns, "tools": tools} | fields


def sent_back(route, reply):
    """The turns that a client adds to its history."""
    if route == CHAT:
        return [reply["choices"][0]["message"]]
    return reply["output"] if route == RESPONSES else [{k: reply[k] for k in ("role", "content")}]


@pytest.mark.parametrize("spellings", SETTINGS, ids=[str(list(x[0])) for x in SETTINGS])
def test_every_protocol_gives_the_librarys_tokens(thinker, submitted, spellings):
    messages, tools = HISTORY[CHAT]["messages"], HISTORY[CHAT]["tools"]
    [expected] = thinker.llm.generate(messages, tools=tools, seed=3, max_tokens=12, **spellings[0])
    asked = Options.parse({"tools": tools, **spellings[0]})
    for route, fields in zip(ROUTES, spellings[1:], strict=True):
        if fields is not None:
            limit = {"max_output_tokens" if route == RESPONSES else "max_tokens": 12}
            assert thinker.ask(route, **HISTORY[route], **fields, **limit, seed=3)["seed"] == 3
            done = submitted[-1].job.outputs[0].completion()
            assert (done.prompt_ids, done.tokens) == (expected.prompt_ids, expected.tokens)
            assert done.logprobs == expected.logprobs
            assert submitted[-1].request.options.chat == asked.chat


def test_prompts_are_shown_and_counted(thinker, submitted):
    count = thinker.ask(CHAT, **HISTORY[CHAT], max_tokens=0)["usage"]["prompt_tokens"]
    assert thinker.ask("/apply-template", **HISTORY[CHAT]) == {"prompt": submitted[0].prompt}
    for route, path in (MESSAGES, "count_tokens"), (RESPONSES, "input_tokens"):
        assert thinker.ask(f"{route}/{path}", **HISTORY[route])["input_tokens"] == count
    long = [{"role": "user", "content": "\x01" * 20 * CONTEXT}]  # counted, though it cannot run
    assert thinker.ask(f"{MESSAGES}/count_tokens", messages=long)["input_tokens"] > 20 * CONTEXT


def whole_and_streamed(thinker, route, **fields):
    request = asking(route, HELLO, seed=1, **fields)
    with scripted(thinker.llm, REPLY):
        return thinker.ask(route, **request), thinker.all_events(route, **request)


def test_chat_spells_a_thought_text_and_calls(thinker):
    whole, (*events, _) = whole_and_streamed(thinker, CHAT)
    [choice] = ChatCompletion.model_validate(whole, strict=True).choices
    message = choice.message
    assert (message.reasoning_content, message.content.strip()) == ("Both é.", "Wait.")
    assert [json.loads(x.function.arguments) for x in message.tool_calls] == ARGUMENTS
    assert choice.finish_reason == events[-1]["choices"][0]["finish_reason"] == "tool_calls"
    thought = whole["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert thought == len(thinker.llm.tokenizer.encode(thinking("Both é."), add_special=False))

    deltas = [ChatCompletionChunk.model_validate(x, strict=True).choices[0].delta for x in events]
    for key in "reasoning_content", "content":
        assert "".join(getattr(x, key, None) or "" for x in deltas) == getattr(message, key)
    for index, call in enumerate(message.tool_calls):
        parts = [x for delta in deltas for x in delta.tool_calls or [] if x.index == index]
        assert [x.function.name for x in parts if x.id] == ["sky"]
        assert "".join(x.function.arguments for x in parts) == call.function.arguments


def test_a_thought_can_stay_in_the_content(thinker):
    with scripted(thinker.llm, REPLY):
        whole = thinker.ask(CHAT, **asking(CHAT, HELLO, reasoning_format="none"))
    message = whole["choices"][0]["message"]
    assert message["content"].strip() == thinking("Both é.") + "Wait."
    assert "reasoning_content" not in message and len(message["tool_calls"]) == 2


@each_route
def test_a_schema_starts_after_a_thought_that_the_template_opens(thinker, submitted, route):
    [spellings] = (x for x in SETTINGS if "json_schema" in x[0])
    request = asking(route, HELLO, **spellings[1 + ROUTES.index(route)]) | {"tools": []}
    request["chat_template_kwargs"] = {"opens_thought": True}
    thought, answer = "Free {text", '{"city":"Rome"}'
    with scripted(thinker.llm, *(f"{thought}\n</think>\n\n{x}" for x in (answer, "Rome"))):
        turns = sent_back(route, thinker.ask(route, **request))
        assert "the grammar does not allow" in thinker.refusal(route, **request)["message"]
    assert submitted[0].prompt.endswith("assistant\n<think>\n")
    if route == CHAT:
        parts = [turns[0]["reasoning_content"], turns[0]["content"]]
    else:
        parts = [x.get("thinking") or x["text"] for turn in turns for x in turn["content"]]
    assert parts == [thought, answer]


def test_a_stamp_that_changes_with_each_request_stays_out_of_the_prompt(thinker, submitted):
    stamp = "x-anthropic-billing-header: cc_version=2.1.9.e51; cc_entrypoint=cli; cch=0b3f7;"
    for texts in [stamp, "Be brief."], ["Be brief."]:
        system = [{"type": "text", "text": x} for x in texts]
        thinker.ask(MESSAGES, system=system, messages=HELLO, max_tokens=0)
    assert submitted[0].prompt == submitted[1].prompt and "Be brief." in submitted[0].prompt


def in_order(events):
    """Their types, with each run of deltas as one."""
    types = [event["type"] for event in events]
    return [x for x, before in zip(types, ["", *types], strict=False) if x != before]


def test_responses_spells_a_thought_text_and_calls(thinker):
    include = ["message.output_text.logprobs"]
    whole, events = whole_and_streamed(thinker, RESPONSES, include=include)
    thought, text, *calls = Response.model_validate(whole).output
    assert (thought.content[0].text, text.content[0].text.strip()) == ("Both é.", "Wait.")
    assert [json.loads(x.arguments) for x in calls] == ARGUMENTS
    assert "".join(x.token for x in text.content[0].logprobs).strip() == "Wait."

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    order = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *call * 2]
    assert in_order(events) == [f"response.{x}" for x in (*order, "completed")]
    assert [x["sequence_number"] for x in events] == list(range(len(events)))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    items = [x["item"] for x in events if x["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    joined = [
        "".join(x.get("delta", "") for x in events if x.get("item_id") == y["id"]) for y in items
    ]
    assert joined == [thought.content[0].text, text.content[0].text, *(x.arguments for x in calls)]


def test_messages_spells_a_thought_text_and_calls(thinker):
    whole, events = whole_and_streamed(thinker, MESSAGES)
    thought, text, *calls = whole["content"]
    assert (thought["thinking"], text["text"].strip()) == ("Both é.", "Wait.")
    assert ([x["input"] for x in calls], whole["stop_reason"]) == (ARGUMENTS, "tool_use")

    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert in_order(events) == ["message_start", *block * 4, "message_delta", "message_stop"]

    def joined(index, key):
        return "".join(x.get("delta", {}).get(key, "") for x in events if x.get("index") == index)

    assert (joined(0, "thinking"), joined(1, "text")) == (thought["thinking"], text["text"])
    assert joined(0, "signature") == thought["signature"]
    assert [json.loads(joined(index, "partial_json")) for index in (2, 3)] == ARGUMENTS
    first, again = whole["usage"], events[-2]["usage"]
    total = first["input_tokens"] + first["cache_read_input_tokens"]
    assert (again["input_tokens"], again["cache_read_input_tokens"]) == (1, total - 1)


def test_why_a_message_ends(thinker):
    def ending(text="Hello", **fields):
        reply = thinker.ask(MESSAGES, messages=[{"role": "user", "content": text}], **fields)
        return reply["stop_reason"], reply["stop_sequence"]

    with scripted(thinker.llm, "One. Two. " * 6):
        assert ending() == ("end_turn", None)
        assert ending(max_tokens=2) == ("max_tokens", None)
        assert ending(stop_sequences=["Two"]) == ("stop_sequence", "Two")
        assert ending("\x01" * (CONTEXT - 40))[0] == "model_context_window_exceeded"


@each_route
@pytest.mark.parametrize("cut", tiered(["<think>", "oth", "Wait", "sky", "Oslo", "Rome"], {"Oslo"}))
def test_a_reply_that_was_cut_short_can_be_sent_back(thinker, route, cut):
    written = REPLY[: REPLY.index(cut)]
    count = len(thinker.llm.tokenizer.encode(written, add_special=False))
    with scripted(thinker.llm, written):
        reply = thinker.ask(route, **asking(route, HELLO, max_tokens=count))
    assert reply.get("status", "incomplete") == "incomplete"
    for after in [], HELLO:
        turns = [*HELLO, *sent_back(route, reply), *after]
        thinker.ask(route, **asking(route, turns, max_tokens=0))


@each_route
def test_a_last_assistant_message_is_continued(thinker, submitted, route):
    def prompt(**fields):
        turns = [*HELLO, {"role": "assistant", "content": "Sure: ban"}]
        thinker.ask(route, **asking(route, turns, max_tokens=0, **fields))
        return submitted[-1].prompt.partition("Sure: ban")[2]

    assert prompt() == prompt(continue_final_message=True, add_generation_prompt=False) == ""
    assert prompt(add_generation_prompt=False, continue_final_message=False) == "<|im_end|>\n"
    assert prompt(add_generation_prompt=True).startswith("<|im_end|>\n<|im_start|>assistant\n")


@each_route
def test_a_full_context_is_put_in_the_words_that_clients_look_for(thinker, route):
    error = thinker.refusal(route, **asking(route, [{"role": "user", "content": "\x01" * CONTEXT}]))
    assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")
    assert "prompt is too long" in error["message"]
    assert "is longer than the model's context length" in error["message"]


def test_errors_have_each_protocols_shape(thinker, monkeypatch):
    refused = thinker.post(MESSAGES, json={}, headers={"x-api-key": "wrong"}).json()
    assert (refused["type"], refused["error"]["type"]) == ("error", "authentication_error")
    monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
    [event] = thinker.all_events(MESSAGES, messages=HELLO)
    assert (event["type"], event["error"]["type"]) == ("error", "api_error")
    events = thinker.all_events(RESPONSES, input="Hello")
    assert in_order(events)[-2:] == ["error", "response.failed"]
    assert in_order(events)[0] == "response.created"
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)


@pytest.mark.sweep
@each_route
def test_no_wrong_value_anywhere_is_a_server_error(thinker, route):
    odd = [None, True, -3, 2**70, 1e999, "", "\udc00", [], [[]], [None], {}, {"type": []}]
    rng, statuses = random.Random(0), set()
    for _ in range(300):
        fields = rng.choice(SETTINGS)[1 + ROUTES.index(route)] or {}
        request = spoiled(HISTORY[route] | fields, odd, rng)
        body = json.dumps(request | {"max_tokens": 1}).replace("Infinity", "1e999")
        statuses.add(status := thinker.post(route, content=body).status_code)
        assert status in (200, 400), request
    assert statuses == {200, 400}
