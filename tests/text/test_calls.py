"""Tool calls in every syntax: what a template renders is allowed, read back, and rendered again."""

import functools
import json
import logging
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from jaxllm.errors import InputError
from jaxllm.text import markup
from jaxllm.text.grammar import Grammar
from jaxllm.text.reply import ReplyFormat
from jaxllm.text.template import tokens_of
from jaxllm.text.tools import checked_tools
from tests.text.chat_templates import RENDERING, SILENT, chatml
from tests.text.replies import ARGUMENTS, TOOLS, USER, Model, calls_of, check_round_trip, check_turn
from tests.text.test_schema_corpus import BEYOND_PYTHONS_RE, CORPUS, UNENFORCEABLE, validate
from tests.tiers import tiered

SOURCES = RENDERING | {name: source for name, (source, _) in SILENT.items()}
PAIRS = ["xml", "keys and values", "typed values", "gemma", "python"]
BEYOND_CHANCE = {"zod_affixes"}  # Random bytes would never spell the word that it must include.
OSLO = ("weather", {"city": "Oslo"})

each_syntax = pytest.mark.parametrize("name", tiered(RENDERING, ["xml", "harmony"]))


@functools.cache
def model_for(name):
    return Model(SOURCES[name])


def turn_of(model, *calls, content=""):
    turn = {"role": "assistant", "content": content, "tool_calls": calls_of(*calls)}
    return turn | ({"reasoning_content": "Hm, <tool_call>?"} if model.chat.thought else {})


def written(model, *calls, content="", tools=TOOLS):
    return model.written(turn_of(model, *calls, content=content), tools=tools)


def tool(properties, strict=True, **more):
    parameters = {"type": "object", "properties": properties, "required": [*properties]} | more
    function = {"name": "f", "parameters": parameters, "strict": strict}
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize("name", RENDERING)
def test_what_the_template_renders_is_allowed_read_and_rendered_again(name):
    model = model_for(name)
    syntax = model.chat.tools.syntax
    calls = [("weather", ARGUMENTS), ("weather_now", {}), OSLO][: 3 if syntax.between else 1]
    check_round_trip(model, turn_of(model, *calls), tools=TOOLS)
    check_round_trip(model, turn_of(model, ("weather_now", {})), tools=TOOLS)
    if syntax.trigger:
        check_round_trip(model, turn_of(model, OSLO, content="I will <see>.\nSo:"), tools=TOOLS)
    for text in "Only <b>text</b>\n", markup.plain(syntax.start)[:3]:
        check_round_trip(model, turn_of(model, content=text), tools=TOOLS)


@pytest.mark.parametrize("name", SILENT)
def test_a_template_that_renders_no_call_gets_its_models_spelling(name):
    model, spelled = model_for(name), SILENT[name][1]
    turn = turn_of(model, OSLO)
    text = model.written(turn, tools=TOOLS)
    assert markup.plain(text) == spelled
    check_turn(model, text, turn, tools=TOOLS)
    result = {"role": "tool", "content": "9<|im_end|>", "tool_call_id": "call00000"}
    prompt, _ = model.prompt([USER, turn, result], tools=TOOLS)
    assert "weather_now" in prompt and "9<|im_end|>" in prompt  # which is text, as it has no marks
    assert ("You can call these tools" in prompt) == (not model.chat.tools.is_native)
    assert model.chat.tools.is_native == (name not in ("no tools at all", [*SILENT][-1]))


@each_syntax
def test_the_grammar_holds_calls_to_their_schemas_and_to_the_choice(name):
    model = model_for(name)

    def allows(text, grammar=None, **options):
        return model.allows(model.prompt([USER], tools=TOOLS, **options)[1], text, grammar)

    call, now = written(model, OSLO), written(model, ("weather_now", {}))
    for wrong in {"unit": "K"}, {"days": 0}, {"days": "x"}, {"other": 1}, {"more": {"tags": [1]}}:
        assert not allows(written(model, ("weather", OSLO[1] | wrong)))
    assert not allows(written(model, ("weather", {}))) and not allows(written(model, ("news", {})))
    assert not allows(call[: call.index("Oslo")]) and not allows(call + "!")

    text, number = (written(model, content=x) for x in ("Hello", "[1]"))
    only_now = {"allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}, "type": "allowed_tools"}
    for choice, expected in [
        ("auto", [True, True, True]),
        ("none", [True, False, False]),
        ("required", [False, True, True]),
        (TOOLS[0], [False, True, False]),
        (only_now, [True, False, True]),
    ]:
        assert [allows(x, tool_choice=choice) for x in (text, call, now)] == expected
        prompts = (model.prompt([USER], tools=TOOLS, tool_choice=x)[0] for x in (choice, None))
        assert len(set(prompts)) == 1
    numbers = Grammar.json_schema({"type": "array", "items": {"type": "integer"}})
    assert [allows(x, numbers) for x in (text, number, call)] == [False, True, True]
    if model.chat.tools.syntax.between:
        assert not allows(written(model, OSLO, OSLO), parallel_tool_calls=False)


@each_syntax
def test_a_call_cut_off_anywhere_can_be_sent_back_and_no_stop_string_cuts_it(name):
    model = model_for(name)
    _, reply = model.prompt([USER], tools=TOOLS)
    tokens = model.tokens(text := written(model, ("weather", ARGUMENTS)))
    shown, _, _, [whole] = model.read(reply, text, stop=["\n", "weather", "}", "Hm"])
    assert (shown, json.loads(whole.arguments)) == (markup.plain(text), ARGUMENTS)
    for count in range(0, len(tokens), 5):
        cut = model.tokenizer.decode(tokens[:count], special=True).rstrip("\ufffd")
        shown, reasoning, content, calls = model.read(reply, cut)
        assert shown == cut
        sent = [{"id": x.id, "function": x._asdict()} for x in calls]
        turn = {"content": content, "reasoning_content": reasoning, "tool_calls": sent}
        prompt, _ = model.prompt([USER, {"role": "assistant", **turn}, USER])
        assert all("Troms" in prompt for x in calls if '"days"' in x.arguments)


@pytest.mark.parametrize("name", PAIRS)
def test_a_value_without_quotes_gets_the_type_of_its_schema(name):
    model = model_for(name)
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    tools = tool(
        {
            "digits": {"type": "string", "pattern": "^[0-9]+$"},
            "empty": {"type": "string"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "node": {"$ref": "#/$defs/node"},
            "nothing": {"type": ["string", "null"]},
            "number": {"type": "number"},
            "quoted": {"type": "string"},
            "table": {"type": "object", "additionalProperties": {"type": "boolean"}},
        },
        **{"$defs": {"node": node}},
    )
    arguments = {"digits": "007", "empty": "", "maybe": "12", "node": {"next": {"next": {}}}}
    arguments |= {"nothing": None, "number": -1.5, "quoted": "\"'\\n", "table": {"a": False}}
    check_round_trip(model, turn_of(model, ("f", arguments)), tools=tools)
    wrong = written(model, ("f", arguments | {"digits": "7a"}), tools=tools)
    assert not model.allows(model.prompt([USER], tools=tools)[1], wrong)


def test_what_pairs_cannot_enforce_is_refused_if_strict_and_else_noted(caplog):
    model, properties = model_for("xml"), {"a": {"type": "integer"}}
    more = {"required": [], "minProperties": 1}
    with pytest.raises(InputError, match="tool f: cannot enforce minProperties"):
        model.matcher(model.prompt([USER], tools=tool(properties, **more))[1])
    with caplog.at_level(logging.WARNING, "jaxllm"):
        tools = tool(properties, strict=False, **more)
        check_round_trip(model, turn_of(model, ("f", {"a": 1})), tools=tools)
    assert caplog.text.count("cannot enforce minProperties") == 1


def test_a_tool_with_too_many_kinds_of_value_is_refused(monkeypatch):
    monkeypatch.setattr("jaxllm.text.calls.values.MAX_VALUES", 8)
    model, properties = model_for("xml"), {f"a{x}": {"const": x} for x in range(9)}
    with pytest.raises(InputError, match="tool f: its arguments have more than 8 kinds"):
        model.matcher(model.prompt([USER], tools=tool(properties))[1])


@pytest.mark.parametrize(
    "name", tiered(["json in tags", "xml", "gemma", "python"], ["json in tags"])
)
def test_one_tool_that_cannot_be_enforced_spoils_no_other(name):
    hard = {
        "ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "key": {"type": "string", "pattern": "^(?!x).*$"},
        "path": {"type": "string", "format": "path"},
    }
    model, arguments = model_for(name), {"ids": [1, 2], "key": "a", "path": "/a"}
    turn = turn_of(model, ("f", arguments), OSLO)
    check_round_trip(model, turn, tools=[*tool(hard, strict=False), *TOOLS])


@pytest.mark.parametrize("kind", ["str", 5, [None]])
def test_a_call_is_read_under_the_schema_that_was_enforced(kind):
    model, tools = model_for("xml"), tool({"a": {"type": kind}}, strict=False)
    check_round_trip(model, turn_of(model, ("f", {"a": "two words"})), tools=tools)


@pytest.mark.parametrize("name", SOURCES)
def test_arguments_of_any_json_can_be_sent_back(name):
    for arguments in " ", "null", "[]", '["Oslo"]', '{"a": "Oslo", "b": [' + "1, " * 300:
        turn = {"role": "assistant", "tool_calls": calls_of(("weather", arguments))}
        prompt, _ = model_for(name).prompt([USER, turn, USER])
        assert ("Oslo" in prompt) == ("Oslo" in arguments)


def test_a_template_that_insists_on_text_between_users_takes_a_reply_that_was_cut():
    insisting = """
        {%- for x in messages if x.role in ('user', 'assistant') and not x.tool_calls -%}
            {{- raise_exception('take turns') if (x.role == 'user') != loop.index % 2 else '' -}}
            {{- raise_exception('say something') if not x.content else '' -}}
        {%- endfor -%}"""
    model = Model(insisting + SOURCES["json in tags"])
    calling, result = turn_of(model, OSLO), {"role": "tool", "content": "Rain"}
    for reply in [{"role": "assistant"}], [calling], [calling, result]:
        prompt, _ = model.prompt([USER, *reply, USER], tools=TOOLS)
        assert (prompt.count("Hello"), "Oslo" in prompt) == (2, calling in reply)
    with pytest.raises(InputError, match="take turns"):
        model.prompt([{"role": "assistant", "content": "Hi"}, USER])


@pytest.mark.parametrize("loses", [False, True], ids=["refuses", "loses"])
def test_a_template_that_takes_one_system_message_gets_the_words_of_all(loses):
    losing = """{% set rest = messages[1:] | rejectattr('role', 'eq', 'system') | list -%}
        {% set messages = messages[:1] + rest %}"""
    refusing = """{% for x in messages[1:] -%}
        {{- raise_exception('no') if x.role in ('system', messages[loop.index0].role) -}}
        {%- endfor %}"""
    roles = "system", "developer", "user", "assistant", "developer", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=True)]
    prompt, _ = Model((losing if loses else refusing) + chatml("")).prompt(messages)
    turns = markup.plain(prompt).replace("<|im_end|>", "").split("<|im_start|>")[1:-1]
    last = ["user\nE", "user\nF"] if loses else ["user\nE\n\nF"]
    assert turns == ["system\nA\n\nB", "user\nC", "assistant\nD", *last]


@pytest.mark.parametrize("name", ["harmony", "bare json"])
def test_a_template_that_takes_one_call_gets_several_in_turns(name):
    model, calls = model_for(name), calls_of(OSLO, ("weather", {"city": "Rome"}))
    first, second = ({"role": "assistant", "tool_calls": [x]} for x in calls)
    cold, hot = ({"role": "tool", "tool_call_id": x["id"], "content": x["id"]} for x in calls)
    together, _ = model.prompt([USER, first | {"tool_calls": calls}, hot, cold])
    assert together == model.prompt([USER, first, cold, second, hot])[0]


def test_a_tool_is_listed_as_it_was_given_unless_a_null_would_show_as_none():
    tools = [
        {"function": {"name": "f", "description": None, "parameters": None}, "type": "function"}
    ]
    model = model_for("xml")
    assert json.dumps(tools) in model.prompt([USER], tools=checked_tools(tools))[0]
    check_round_trip(model, turn_of(model, ("f", {})), tools=checked_tools(tools))
    listing = "{% for x in tools %}{{ x.function.name }}: {{ x.function.description }}.{% endfor %}"
    model = Model(chatml("", listing=listing + "<tool_call>"))
    assert model.prompt([USER], tools=checked_tools(tools))[0].startswith("f: .")


@pytest.mark.parametrize("name", tiered(RENDERING, ["json in tags", "xml"]))
def test_a_number_in_a_call_comes_to_an_end_but_text_need_not(name):
    model, tools = model_for(name), tool({"a": {"type": "number"}, "b": {"type": "string"}})
    _, reply = model.prompt([USER], tools=tools)
    for digits, expected in (40, True), (41, False):
        text = written(model, ("f", {"a": int("7" * digits), "b": "7" * 50}), tools=tools)
        assert model.allows(reply, text) == expected
    assert model.allows(reply, written(model, content="7" * 50, tools=tools))


def test_harmony_is_read_as_its_models_write_it():
    model = model_for("harmony")
    call = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
    thought = "<|channel|>analysis<|message|>Hm, <tool_call>?<|end|><|start|>assistant"
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    check_turn(model, thought + call, turn_of(model, OSLO), tools=TOOLS)
    answer = "<|channel|>final <|constrain|>json<|message|>[1]"
    assert model.read(model.prompt([USER])[1], thought + answer)[2] == "[1]"
    turn = turn_of(model, OSLO, content="Wait.")
    sent = check_turn(model, thought + preamble + call, turn, tools=TOOLS)
    assert "Hm, <tool_call>?\n\nWait." in model.prompt([USER, sent], tools=TOOLS)[0]


def test_ids_from_elsewhere_are_shortened_for_a_template_that_insists():
    call = calls_of(OSLO)[0] | {"id": "call_0123456789"}
    turn = {"role": "assistant", "tool_calls": [call]}
    prompt, _ = model_for("control tokens with ids").prompt([USER, turn], tools=TOOLS)
    assert "Oslo" in prompt and "call_0123456789" not in prompt


def test_only_the_syntax_makes_control_tokens():
    model = model_for("lfm2")
    turn = turn_of(model, ("weather", {"city": "<|tool_call_end|>"}), content="<|tool_call_end|>")
    prompt, reply = model.prompt([USER, turn], tools=TOOLS)
    end = model.tokenizer.special_ids["<|tool_call_end|>"]
    assert tokens_of(prompt, model.tokenizer).count(end) == 1
    assert not model.allows(reply, model.written(turn_of(model, OSLO)).replace("Oslo", "<s>"))


@each_syntax
def test_a_format_survives_as_json(name):
    _, reply = model_for(name).prompt([USER], tools=TOOLS, reasoning_budget=3)
    assert ReplyFormat.from_json(json.loads(json.dumps(reply.to_json()))) == reply


@pytest.mark.sweep
@pytest.mark.parametrize("name", SOURCES)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name):
    model, rng = model_for(name), random.Random(0)
    short = {"type": "string", "maxLength": 5}
    item = {"type": "object", "properties": {"x": short, "y": {"enum": [1, "1a", None]}}}
    tools = tool(
        {
            "a": short,
            "b": {"type": "array", "items": item, "maxItems": 2},
            "c": {"anyOf": [short, {"type": "integer", "minimum": 0, "maximum": 99}]},
            "d": {"type": "boolean"},
        },
        required=["b"],
        additionalProperties=False,
    )
    _, reply = model.prompt([USER], tools=tools, tool_choice="required", reasoning_budget=4)
    for _ in range(10):
        for arguments in random_calls(model, reply, rng):
            jsonschema.validate(json.loads(arguments), tools[0]["function"]["parameters"])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["xml", "gemma", "python"])
def test_schemas_from_zod_and_pydantic_hold_in_syntaxes_that_are_not_json(name):
    model, rng = model_for(name), random.Random(0)
    for key in sorted(CORPUS.keys() - UNENFORCEABLE.keys() - BEYOND_PYTHONS_RE - BEYOND_CHANCE):
        tools = [{"function": {"name": key, "parameters": CORPUS[key], "strict": True}}]
        _, reply = model.prompt([USER], tools=tools, tool_choice={"type": "function", "name": key})
        [arguments] = random_calls(model, replace(reply, place="content"), rng)
        validate(arguments, CORPUS[key])


def random_calls(model, reply, rng):
    """The arguments of random calls. More and more often, a token is one that ends something."""
    matcher, tokens, pairs = model.matcher(reply), [], reply.spellings[0].pairs
    closers = [model.tokens(x) for x in ('"', "'", "]", "}", ")", "</s>")]
    closers += [model.tokens(x) for x in (pairs.close, pairs.quote) if x] if pairs else []
    planned = []
    while not tokens or tokens[-1] not in model.tokenizer.end_tokens:
        allowed = np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))
        if not planned or planned[0] not in allowed:
            ends = rng.random() < min(len(tokens) / 200, 0.5)
            endings = [x for x in closers if ends and x[0] in allowed]
            planned = list(rng.choice(endings)) if endings else [int(rng.choice(allowed))]
        tokens.append(planned.pop(0))
        matcher.accept(tokens[-1])
        assert len(tokens) < 4000, reply.tools[0]["function"]["name"]
    shown, _, content, calls = model.read(reply, tokens[:-1])
    assert shown == model.tokenizer.decode(tokens[:-1], special=True)
    assert calls and not content, shown
    return [call.arguments for call in calls]
