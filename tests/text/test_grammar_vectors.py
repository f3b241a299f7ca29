import json
from pathlib import Path

import pytest

from jaxllm.errors import InputError
from jaxllm.text.grammar import Grammar
from tests.text.conftest import follows, matches

PATH = Path(__file__).parents[3] / "shared/data/grammar-vectors.json"
if not PATH.exists():
    pytest.skip("../shared/data/grammar-vectors.json is absent", allow_module_level=True)
CASES = {case["id"]: case for case in json.loads(PATH.read_bytes())["cases"]}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "accept" in case])
def test_vectors_hold_for_bytes_and_for_real_tokens(name, compiler, smollm, smollm_compiler):
    case = CASES[name]
    grammar = (
        Grammar.gbnf(case["grammar"]) if "grammar" in case else Grammar.json_schema(case["schema"])
    )
    texts = [*case["accept"], *case["refuse"], *case.get("refuse_though_valid", [])]
    assert [text for text in texts if matches(compiler, grammar, text)] == case["accept"]
    assert [
        text
        for text in texts
        if follows(smollm_compiler.matcher(grammar), [*smollm.encode(text), *smollm.end_tokens])
    ] == case["accept"]


@pytest.mark.parametrize(
    "text",
    [
        text
        for name, case in CASES.items()
        for text in case.get("invalid_grammars", [])
        if name != "left-recursion"
    ],
)
def test_invalid_grammars_are_refused(text):
    with pytest.raises(InputError, match="bad grammar"):
        Grammar.gbnf(text)


def test_left_recursion_works_unlike_in_llama_cpp(compiler):
    grammars = map(Grammar.gbnf, CASES["left-recursion"]["invalid_grammars"])
    for grammar, text in zip(grammars, ["n,n,n", "o=-=-", "_kkk"], strict=True):
        assert matches(compiler, grammar, text)
        assert not matches(compiler, grammar, text + "=")
