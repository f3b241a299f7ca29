"""Schemas that real zod and Pydantic wrote, and the keywords that they need."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

from jaxllm.errors import InputError
from jaxllm.text import parsers, schema
from jaxllm.text.chat import ChatFormat, ChatOptions
from jaxllm.text.grammar import Grammar
from jaxllm.text.matcher import Matcher, Vocabulary
from jaxllm.text.reply_grammar import reply_grammar
from jaxllm.text.template import ChatTemplate
from tests.text.conftest import CONTROLS, allowed, byte_tokens, follows, matches
from tests.text.pydantic_types import MODELS

ZOD = json.loads((Path(__file__).parent / "data" / "zod_schemas.json").read_text())
CORPUS = {f"zod_{name}": x for name, x in ZOD.items()} | {
    name: model.model_json_schema() for name, model in MODELS.items()
}
UNENFORCEABLE = {
    **dict.fromkeys(("int_set", "text_set", "zod_zod3_set"), "uniqueItems"),
    "int_enum_dict": "propertyNames",  # Pydantic asks for keys that are integers.
}
# Pydantic checks more of these than it says in their schemas.
UNDERSTATED = {"decimal", "money", "fraction", "url", "http_url", "json", "size"}
BEYOND_PYTHONS_RE = {"zod_emoji"}
END = CONTROLS.index("</s>")
STRINGS = {"type": "string"}


def reply(compiler, grammar, seed):
    """Random bytes, mostly ASCII. Those that end a string or a list are favoured."""
    matcher, text, rng = compiler.matcher(grammar), b"", random.Random(seed)
    while END not in (tokens := allowed(matcher)):
        legal = [x - len(CONTROLS) for x in tokens if 0 <= x - len(CONTROLS) < 256]
        in_string = re.sub(rb"\\.", b"", text).count(b'"') % 2
        endings = [x for x in legal if x in (b'"' if in_string else b"]}")]
        if endings and rng.random() < (0.2 if len(text) < 100 else 0.9):
            legal = endings
        elif rng.random() < 0.9:
            legal = [x for x in legal if 0x20 < x < 0x7F] or legal
        text += bytes([rng.choice(legal)])
        matcher.accept(*byte_tokens(text[-1:]))
        assert len(text) < 5000, text
    return text.decode()


def validate(text, against):
    kind = jsonschema.validators.validator_for(against)
    kind(against, format_checker=kind.FORMAT_CHECKER).validate(json.loads(text))


def test_the_checks_of_formats_are_installed():
    assert {"time", "duration", "uri"} <= jsonschema.FormatChecker.checkers.keys()


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 25), marks=pytest.mark.sweep)])
def test_strict_replies_finish_and_validate(compiler, seeds):
    for name in sorted(CORPUS.keys() - UNENFORCEABLE.keys()):
        strict = schema.prepared(CORPUS[name], tool=name, strict=True)
        for seed in seeds:
            text = reply(compiler, Grammar.json_schema(strict), seed)
            if name not in BEYOND_PYTHONS_RE:
                validate(text, CORPUS[name])
            if name in MODELS.keys() - UNDERSTATED:
                MODELS[name].model_validate_json(text)


def test_the_whole_corpus_is_accepted_as_the_tools_of_one_request(small, compiler):
    functions = [
        {"name": name, "parameters": x, "strict": name not in UNENFORCEABLE}
        for name, x in CORPUS.items()
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    chat = ChatFormat(ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", small))
    options = ChatOptions(tools, "required", parallel_tool_calls=False)
    _, form = chat.prompt([{"role": "user", "content": "?"}], options)
    grammar = reply_grammar(replace(form, thought=None, place="content"), None, small)
    for seed in range(10):
        call = json.loads(re.search("(?s){.*}", reply(compiler, grammar, seed))[0])
        if call["name"] not in {*UNENFORCEABLE, *BEYOND_PYTHONS_RE}:
            validate(json.dumps(call["arguments"]), CORPUS[call["name"]])


@pytest.mark.parametrize(("name", "keyword"), UNENFORCEABLE.items())
def test_only_a_strict_tool_is_refused_for_a_keyword(caplog, name, keyword):
    schema._prepared.cache_clear()
    with pytest.raises(InputError, match=f"^tool {name}: .*cannot enforce {keyword}"):
        schema.prepared(CORPUS[name], tool=name, strict=True)
    for _ in range(2):
        lenient = schema.prepared(CORPUS[name], tool=name, strict=False)
    [notice] = caplog.messages
    assert notice.startswith(f"tool {name}: cannot enforce {keyword}")
    value = CORPUS[name]["properties"]["value"]
    assert lenient["properties"]["value"] == {k: x for k, x in value.items() if k != keyword}
    Grammar.json_schema(lenient)


@pytest.mark.parametrize(
    ("value", "cause", "accepted", "refused"),
    [
        (STRINGS | {"pattern": "^(?!admin)", "maxLength": 2}, "pattern", '"ab"', '"abc"'),
        (STRINGS | {"format": "colour"}, "format", '"red"', "1"),
        ({"type": "float", "maximum": 1}, "type", "0.5", "2"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", "1", "null"),
        ({"patternProperties": {"(?!a)": {}}}, "patternProperties", '{"b":1}', "{1}"),
        ({"$ref": "#/nowhere"}, "its schema", "1", "{1}"),
    ],
)
def test_a_tool_that_is_not_strict_keeps_the_rest(
    compiler, caplog, value, cause, accepted, refused
):
    given = {"type": "object", "properties": {"x": value}, "required": ["x"]}
    grammar = Grammar.json_schema(schema.prepared(given, tool="find", strict=False))
    assert caplog.messages[0].startswith(f"tool find: cannot enforce {cause} (")
    assert matches(compiler, grammar, f'{{"x":{accepted}}}')
    assert not matches(compiler, grammar, f'{{"x":{refused}}}')


@pytest.mark.parametrize(
    "name", ["time", "datetime", "duration", "zod_time", "zod_local_datetime", "zod_duration"]
)
def test_a_model_that_loves_digits_still_finishes(small, compiler, name):
    matcher, tokens = compiler.matcher(Grammar.json_schema(CORPUS[name])), []
    while END not in (legal := allowed(matcher)):
        tokens.append(next((x for x in byte_tokens(b'{1.:"}') if x in legal), legal[-1]))
        matcher.accept(tokens[-1])
        assert len(tokens) < 100
    validate(small.decode(tokens), CORPUS[name])


DECIMAL = STRINGS | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
SET = {"type": "array", "uniqueItems": True}
ZOD_EMAIL = STRINGS | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}


@pytest.mark.parametrize(
    ("given", "accepted", "refused"),
    [
        (ZOD["record"]["properties"]["value"], '{"a":1.5}', '{"a":""}'),
        (CORPUS["enum_dict"], '{"value":{"red":1,"blue":2}}', '{"value":{"pink":1}}'),
        (CORPUS["short_key_dict"], '{"value":{"abc":1}}', '{"value":{"abcd":1}}'),
        ({"anyOf": [{"type": "number"}, DECIMAL]}, "1.25", '"."'),
        (ZOD_EMAIL, '"a.b@c.de"', '"a..b@c.de"'),
        ({"pattern": r"^(?=.*\d)(?=a|.*Z)\w{3}$"}, '"b1Z"', '"b1c"'),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "duration"}, '"P1Y2M3DT4H5M6S"', '"P1Y2W"'),
        ({"format": "ipv4network"}, '"172.16.0.0/12"', '"172.17.0.0/12"'),
        (SET | {"items": {"enum": [1, 1.0, 2, True]}}, "[2,true,1]", "[1,1]"),
        (SET | {"items": {"enum": [*range(6)]}}, "[0,3,5]", "[3,3]"),
        (SET | {"maxItems": 1}, "[{}]", "[1,2]"),
        (STRINGS | {"uniqueItems": True, "propertyNames": False, "items": SET}, '"a"', "[]"),
        ({"contains": {"const": 1}, "items": {"type": "integer"}}, "[1,2]", "[2]"),
        ({"contains": False, "minContains": 0, "then": False}, "[2]", "[2"),
        ({"not": {"type": "integer"}, "if": {"const": 1}}, '"a"', "1.0"),
        ({"enum": [1, 2], "not": {"const": 2}}, "1", "2"),
        ({"type": "object", "not": {"required": ["a"]}}, '{"b":1}', '{"a":1}'),
        ({"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}, "{}", '{"a":1}'),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, '{"a":1}', '{"b":1}'),
        ({"type": "array", "maxItems": 2**31}, "[1]", "1"),
        (STRINGS | {"maxLength": 2**31}, '"a"', "1"),
        ({"$defs": {"unused": SET}, "type": "null"}, "null", "[]"),
    ],
)
def test_keywords_are_enforced(compiler, given, accepted, refused):
    validate(accepted, given)
    assert matches(compiler, Grammar.json_schema(given), accepted)
    assert not matches(compiler, Grammar.json_schema(given), refused)


def random_schema(rng, depth=2):
    """Keywords thrown together, with a value of the wrong type now and then."""

    def inner():
        return (
            random_schema(rng, depth - 1) if depth and rng.random() < 0.85 else rng.random() < 0.7
        )

    choices = {
        "type": lambda: rng.choice(["object", "array", "string", "integer", ["null", "boolean"]]),
        "enum": lambda: rng.sample(["a", "b", 1, None, [1], {"a": 1}], 3),
        "pattern": lambda: rng.choice(["^[ab]$", "^(?=a)", "^(?!a)"]),
        "format": lambda: rng.choice(["date", "path"]),
        **dict.fromkeys(
            ["minItems", "maxItems", "minContains", "maxLength"], lambda: rng.randrange(3)
        ),
        **dict.fromkeys(["properties", "dependentSchemas"], lambda: {"a": inner(), "b": inner()}),
        **dict.fromkeys(["anyOf", "allOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(["items", "contains", "unevaluatedItems", "not", "if", "then"], inner),
        **dict.fromkeys(["propertyNames", "additionalProperties", "unevaluatedProperties"], inner),
        "required": lambda: ["a"],
        "dependentRequired": lambda: {"a": ["b"]},
        "uniqueItems": lambda: True,
    }
    keys = rng.sample(sorted(choices), rng.randint(1, 3))
    return {x: choices[x if rng.random() < 0.98 else rng.choice(keys)]() for x in keys}


@pytest.mark.sweep
def test_any_schema_is_enforced_or_refused_and_never_spoils_a_lenient_tool(compiler):
    enforced = 0
    for seed in range(500):
        given = random_schema(random.Random(seed))
        Grammar.json_schema(schema.prepared(given, tool="t", strict=False))
        try:
            jsonschema.Draft202012Validator.check_schema(given)
            grammar = Grammar.json_schema(given)
        except (InputError, jsonschema.SchemaError):
            continue
        enforced += 1
        for walk in range(4):
            validate(reply(compiler, grammar, walk), given)
    assert enforced > 250


@pytest.mark.parametrize(
    ("name", "form", "accepted", "refused"),
    [
        ("tree", schema.expression, '{"name":"","children":[{"name":""}]}', '{"children":[]}'),
        ("zod_zod3_reused", schema.expression, '{"from":{"x":1,"y":2},"to":{"x":1,"y":2}}', "{}"),
        ("enum_dict", schema.expression, '{"red":1}', '{"pink":1}'),
        ("enum", schema.string_terminal, "red", '"red"'),
        ("text", schema.string_terminal, 'a"\n', "ten letter"),
        ("zod_affixes", schema.string_terminal, "id-_/", "id-/"),
        ("zod_regex", schema.string_terminal, "AB/123", "AB/1234"),
    ],
)
def test_one_parameter_has_a_grammar_of_its_own(small, name, form, accepted, refused):
    body = form(CORPUS[name], CORPUS[name]["properties"]["value"])
    lark = f"start: {body}" if form is schema.expression else f"start: TEXT\nTEXT: {body}"
    vocabulary = Vocabulary(small, small.vocab_size)
    for text in accepted, refused:
        matcher = Matcher(parsers.start(lark, vocabulary.trie), vocabulary, is_json=False)
        assert follows(matcher, [*byte_tokens(text.encode()), END]) == (text == accepted)
