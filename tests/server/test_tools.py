"""Tool calls that a model draws itself, with a template that knows tools and one that does not."""

import json

import jsonschema
import pytest

from tests.server.conftest import HELLO
from tests.tiny_models import EOS

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 6}, "unit": {"$ref": "#/$defs/u"}},
        "required": ["city", "unit"],
        "$defs": {"u": {"enum": ["C", "F"]}},
    },
    "weather_now": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": x, "parameters": SCHEMAS[x]}} for x in SCHEMAS]


def check_calls(client, **extra):
    request = {"model": "x", "messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
    request |= {"seed": 1, "n": 4, "logit_bias": {EOS: 1}, "extra_body": extra}
    request["parallel_tool_calls"] = True
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for choice, twin in zip(whole.choices, streamed.choices, strict=True):
        assert choice.finish_reason == twin.finish_reason == "tool_calls"
        assert choice.message.content is None
        calls = [(x.function.name, x.function.arguments) for x in choice.message.tool_calls]
        assert calls == [(x.function.name, x.function.arguments) for x in twin.message.tool_calls]
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])

    named = {"type": "function", "function": {"name": "weather"}}
    message = client.chat.completions.create(**request | {"tool_choice": named}).choices[0].message
    [call] = message.tool_calls
    assert call.function.name == "weather"
    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]
    for mode in "auto", "none":
        changes = {"messages": history, "tool_choice": mode, "max_tokens": 5, "n": 1}
        [choice] = client.chat.completions.create(**request | changes).choices
        assert choice.message.content and not choice.message.tool_calls


def test_calls_with_a_template_that_knows_no_tools(client):
    check_calls(client)
    never_ends = {"tool_choice": "required", "logit_bias": {EOS: -100}, "seed": 1}
    reply = client.chat.completions.create(model="x", messages=HELLO, tools=TOOLS, **never_ends)
    assert len(reply.choices[0].message.tool_calls) == 1


@pytest.mark.sweep
def test_calls_with_a_template_that_knows_tools(client, thinker):
    client = client.with_options(base_url=f"{thinker.url}/v1", api_key=thinker.key)
    check_calls(client, enable_thinking=False)


def test_a_keyword_that_cannot_be_enforced_spoils_only_a_strict_tool(server):
    twice = {"type": "string", "pattern": r"(.)\1", "maxLength": 3}
    schema = {"type": "object", "properties": {"word": twice}, "required": ["word"]}
    odd = {"type": "function", "function": {"name": "odd", "parameters": schema}}
    request = {"messages": HELLO, "tools": [*TOOLS, odd], "seed": 1, "stop": "\n"}
    for tool in TOOLS[0], odd:
        choice = {"type": "function", "function": {"name": tool["function"]["name"]}}
        [reply] = server.ask("/v1/chat/completions", **request, tool_choice=choice)["choices"]
        assert reply["finish_reason"] == "tool_calls"
    [notice] = [line for line in server.log.read_text().splitlines() if "odd" in line]
    assert "pattern" in notice

    odd["function"]["strict"] = True
    error = server.refusal("/v1/chat/completions", **request)
    assert error["param"] == "tools"
    assert "odd" in error["message"] and "pattern" in error["message"]
