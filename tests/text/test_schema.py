import json
import random

import jsonschema
import pytest

from jaxllm.errors import InputError
from jaxllm.text.grammar import Grammar
from tests.text.conftest import allowed, byte_tokens, follows, matches

WORD = {"type": "string", "maxLength": 6}
INTEGER = {"type": "integer"}


def having(required=True, **properties):
    return {"type": "object", "properties": properties, "required": [*properties] * required}


BOUNDED = [
    having(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    having(False, a=WORD, properties=having(b={"type": "boolean"}), c={"enum": [1, "é", None]}),
    {"type": "array", "items": {"type": "number", "minimum": -1.5, "maximum": 1}, "maxItems": 3},
    {"type": "array", "prefixItems": [INTEGER, {"type": "number"}, {"const": {"a": [1]}}]},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 2**63 - 1},
    {"type": "string", "pattern": r"^[a-z]{2}\d{1,3}$"},
    {"oneOf": [having(kind={"const": "a"}, x=WORD), having(kind={"const": "b"})]},
    {"parts": {"p": having(x=WORD)}, **having(first={"$ref": "#/parts/p"})},
]


@pytest.mark.parametrize("schema", BOUNDED)
def test_random_walks_finish_and_validate(smollm, smollm_compiler, schema):
    for seed in range(8):
        matcher, tokens = smollm_compiler.matcher(Grammar.json_schema(schema)), []
        choose = random.Random(seed).choice
        while (token := choose(allowed(matcher))) not in smollm.end_tokens:
            matcher.accept(token)
            tokens.append(token)
            assert len(tokens) < 500
        jsonschema.validate(json.loads(smollm.decode(tokens)), schema)


@pytest.mark.parametrize("favourite", [b" ", b"\n", b"\t", b"0", b"7"])
def test_a_model_that_repeats_itself_still_finishes(small, compiler, favourite):
    schema = having(a={"type": "number"}, b={"type": "number", "minimum": 0, "maximum": 1})
    matcher, tokens = compiler.matcher(Grammar.json_schema(schema)), []
    preferred = byte_tokens(favourite + b"\n1.")
    while 2 not in (legal := allowed(matcher)):
        tokens.append(next((token for token in preferred if token in legal), legal[0]))
        matcher.accept(tokens[-1])
        assert len(tokens) < 400
    jsonschema.validate(json.loads(small.decode(tokens)), schema)


def test_only_the_digits_of_a_number_are_limited(compiler):
    grammar = Grammar.json_schema({"type": "array"})
    assert matches(compiler, grammar, f'["\\"{"1" * 30}\\\\",{"1" * 16}.{"1" * 16}]')
    matcher = compiler.matcher(grammar)
    assert not follows(matcher, byte_tokens(b'["\\\\",' + b"1" * 17))
    with pytest.raises(InputError, match="does not allow"):
        matcher.accept(*byte_tokens(b"1"))


@pytest.mark.parametrize(
    ("schema", "accepted", "refused"),
    [
        ({"allOf": [having(a=INTEGER), having(b=INTEGER)]}, '{"a":1,"b":2}', '{"a":1}'),
        ({**having(a=INTEGER), "required": ["b"]}, '{"b":1}', "{}"),
        ({**having(False, a=INTEGER), "additionalProperties": True}, '{"b":""}', r'{"\u0061":""}'),
        ({"const": 1e-20}, "0.00000000000000000001", "0"),
        ({"type": "array", "uniqueItems": False}, "[1,1]", "1"),
        ({"type": "null", "x-guidance": {"whitespace_flexible": True}}, "null", " null"),
        ("true", "[1]", "[1"),
    ],
)
def test_narrowing_keeps_the_meaning(compiler, schema, accepted, refused):
    assert matches(compiler, Grammar.json_schema(schema), accepted)
    assert not matches(compiler, Grammar.json_schema(schema), refused)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "it is not JSON"),
        ('{"const": NaN}', "NaN is not JSON"),
        ("[]", "must be a JSON object"),
        ({"const": {1}}, "not JSON serializable"),
        ({"type": "text"}, "'text' is not a type"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "greater than maximum"),
        (having(a={"uniqueItems": True}), "cannot enforce.*uniqueItems"),
        ({"not": {"minimum": 1}, "x-guidance": {"lenient": True}}, "cannot enforce.*not"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "uniqueItems": True}, "unique"),
        ({"format": "colour"}, "format .'colour' is not a known format"),
        ({"pattern": "("}, "unclosed group"),
        ({"oneOf": [having(a=INTEGER), having(False, b=INTEGER)]}, "branches exclude"),
        ({"minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "beyond 2"),
        ({"minItems": 10**9}, "above 10,000"),
        ({"$ref": "#/nowhere"}, "does not exist"),
        ({"$ref": "#"}, "no text matches it"),
        pytest.param('{"items":' * 70 + "{}" + "}" * 70, "more than 64 deep", id="deep"),
        pytest.param({"anyOf": [{}] * 5000}, "more than 5,000 subschemas", id="wide"),
        pytest.param({"pattern": "a" * 8193}, "longer than 8,192", id="pattern"),
        pytest.param("[" * 100_000, "more than 64 deep", id="deeper"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(InputError, match=f"^bad JSON schema: .*{cause}") as error:
        Grammar.json_schema(schema)
    assert "\n" not in str(error.value)


def test_a_long_chain_of_references_does_not_overflow_the_stack(compiler):
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2400)}
    grammar = Grammar.json_schema({"$ref": "#/$defs/0", "$defs": {**chain, "2400": {}}})
    assert matches(compiler, grammar, "[[1]]")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"contains": x, "minContains": 10},
        lambda x: {"properties": {"a" * 5000: x}, "unevaluatedProperties": False},
    ],
)
def test_nested_keywords_cannot_multiply_a_schema_without_bound(wrap):
    schema = {"const": "a" * 5000}
    for _ in range(25):
        schema = wrap(schema)
    with pytest.raises(InputError, match="too large once keywords"):
        Grammar.json_schema(schema)
