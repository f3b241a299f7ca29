"""Tool calls, with templates that know them and one that does not."""

import json
import random

import jsonschema
import pytest

from jaxllm.errors import InputError
from jaxllm.text.grammar import Grammar
from jaxllm.text.template import ChatTemplate
from jaxllm.text.tool_calls import CallReader, CallSyntax
from jaxllm.text.tool_prompts import ToolTemplate
from tests.server.conftest import HELLO, server_thread
from tests.tiny_models import CHAT_TEMPLATE, EOS, IM_END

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
CALL = {"name": "weather", "arguments": {"city": "Oslo", "unit": "C"}}
HISTORY = [
    *HELLO,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "1", "type": "function", "function": CALL}],
    },
    {"role": "tool", "content": "9<|im_end|>", "tool_call_id": "1"},
]


def template_with(calls):
    return (
        "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(' ') }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + calls + "{% endfor %}"
        "<|im_end|>{% endfor %}<|im_start|>assistant\n"
    )


TAGGED = template_with(
    "{{ '\\n' if not loop.first }}<call>{{ f.name }}({{ f.arguments | tojson }})</call>"
)
BARE = template_with(
    "{{ raise_exception('one call') if not loop.first }}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
)
LISTED = template_with("{{ '[' if loop.first else ', ' }}{{ f | tojson }}{{ ']' if loop.last }}")
NO_JSON = template_with(
    "{{ f.name }}{% for k, v in f.arguments.items() %} {{ k }}={{ v }}{% endfor %}"
)
CONTROLLED = TAGGED.replace("<call>", "<s>")
NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHAT_TEMPLATE
OWN = CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")
SYNTAXES = {
    CHAT_TEMPLATE: OWN,
    NO_JSON: OWN,
    CONTROLLED: OWN,
    NO_SYSTEM: OWN,
    TAGGED: CallSyntax("<call>", "(", ")</call>", "\n"),
    BARE: CallSyntax('{"name": "', '", "parameters": ', "}", None),
    LISTED: CallSyntax('[{"name": "', '", "arguments": ', "}]", None),
}
each_template = pytest.mark.parametrize("source", SYNTAXES, ids=range(len(SYNTAXES)))


@each_template
def test_calls_are_spelled_as_the_template_spells_them(llm, source):
    template = ToolTemplate(ChatTemplate(source, llm.tokenizer))
    assert template.syntax == SYNTAXES[source]
    tokens = template.encode(HISTORY, TOOLS)
    prompt = llm.tokenizer.decode(tokens)
    assert template.syntax.write(**CALL) in prompt
    assert "weather_now" in prompt
    assert "9<|im_end|>" in prompt
    adds_system_turn = template.syntax == OWN and source != NO_SYSTEM
    assert tokens.count(IM_END) == 3 + adds_system_turn


@each_template
def test_the_grammar_allows_text_or_valid_calls(llm, source):
    syntax = SYNTAXES[source]
    call = syntax.write(**CALL)

    def allows(text, required=False, parallel=True):
        grammar = Grammar("tool_calls", syntax.grammar(SCHEMAS, required, parallel))
        matcher = llm.engine.inputs.grammars.matcher(grammar)
        try:
            for token in [*llm.tokenizer.encode(text, add_special=False), EOS]:
                if not matcher.mask()[token // 32] >> token % 32 & 1:
                    return False
                matcher.accept(token)
        except InputError:
            return False
        return True

    assert allows(call) and allows(call, required=True)
    assert allows(syntax.write("weather_now", {}))
    for text in 'Plain <b> {"text": 1}\n', syntax.head[:3], "1" * 40:
        assert allows(text) and not allows(text, required=True)
    for wrong in call.replace('"C"', '"K"'), call.replace("weather", "news"), call[:-1], call + "!":
        assert not allows(wrong)
    assert allows(f"{call}\n{call}") == (syntax.separator is not None)
    assert not allows(f"{call}\n{call}", parallel=False)
    if syntax.tag:
        assert allows(f"Let me see. {call}")
        assert not allows(f"Let me see. {call[:-1]}")


@each_template
def test_output_reads_the_same_however_it_is_cut(source):
    syntax, rng = SYNTAXES[source], random.Random(0)
    arguments = {"a": '}"\\', "b": {"c": syntax.write("x", {})}}
    call, written = syntax.write("f.1", arguments), json.dumps(arguments)
    cases = {
        call: ("", [("f.1", written)]),
        f"a <{syntax.head[:3]}": (f"a <{syntax.head[:3]}", []),
        syntax.head[:3]: (syntax.head[:3], []),
    }
    if syntax.tag:
        cases[f"a <b <{call}\n{call}"] = ("a <b <", [("f.1", written)] * 2)
    for text, expected in list(cases.items()) * 20:
        cuts = sorted(rng.choices(range(len(text)), k=rng.choice([0, 3, 60])))
        reader = CallReader(syntax)
        parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces = [piece for part in parts for piece in reader.push(part)] + reader.flush()

        def joined(call, pieces=pieces):
            return "".join(piece.text for piece in pieces if piece.call == call)

        assert (joined(None), [(x.name, joined(x.call)) for x in pieces if x.name]) == expected
        assert reader.made_calls == bool(expected[1])


def check_calls(client):
    request = {"model": "x", "messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
    request |= {"seed": 1, "n": 4, "logit_bias": {EOS: 1}}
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
def test_calls_with_a_template_that_knows_tools(client, load_alike):
    with server_thread(lambda: load_alike(chat_template=TAGGED)) as server:
        check_calls(client.with_options(base_url=f"{server.url}/v1"))
