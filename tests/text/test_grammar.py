import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

from jaxllm.errors import InputError, ModelError
from jaxllm.text.grammar import Grammar, GrammarCompiler
from jaxllm.text.tokenizer import Tokenizer
from tests.text.conftest import allowed, byte_tokens, follows, matches

GRAMMARS = [
    Grammar.gbnf('root ::= "(" root* ")" | "\'" [^\']{0,3} "\'" | [a-c]+ "c"'),
    Grammar.regex(r"(cat|é\d?){1,4}"),
    Grammar.json_schema({"type": "array", "items": {"type": "integer"}, "maxItems": 3}),
    Grammar.json_schema({"type": "object", "properties": {"a": {"maxLength": 2}}}),
]


def test_a_grammar_is_a_plain_value():
    for grammar in GRAMMARS:
        assert {Grammar(**dataclasses.asdict(grammar))} == {grammar}
    assert Grammar.json_schema({"type": "null"}) == Grammar.json_schema('{"type": "null"}')


def test_llguidance_is_not_loaded_until_it_is_needed():
    code = "import sys, jaxllm.text.grammar; print('llguidance' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("yaml", "a", "not 'yaml'"),
        ("gbnf", None, "must be text"),
        ("regex", "\ud800", "lone surrogate"),
        ("regex", "(a", "^bad regular expression: unclosed group$"),
        ("regex", "a\\", "lone backslash"),
        ("regex", "(?=a)", "look-around"),
        ("regex", r"[^\s\S]", "no text matches it"),
    ],
)
def test_bad_input_is_refused_at_construction(kind, source, cause):
    with pytest.raises(InputError, match=cause):
        Grammar(kind, source)


@pytest.mark.parametrize(
    ("pattern", "accepted", "refused"),
    [("a/b\n", "a/b\n", "a/b"), (r"^\d+$", "12", "٣"), ("", "", "a"), ("[a-z]+s", "cats", "cat")],
)
def test_a_regex_matches_the_whole_output(compiler, pattern, accepted, refused):
    assert matches(compiler, Grammar.regex(pattern), accepted)
    assert not matches(compiler, Grammar.regex(pattern), refused)


def test_the_mask_holds_every_token_that_fits_and_no_other(small, compiler):
    matcher = compiler.matcher(Grammar.regex("cat"))
    size = small.vocab_size + 40
    assert (matcher.mask().dtype, matcher.mask().shape) == (np.uint32, (-(-size // 32),))
    fitting = [id for id in range(size) if small.token_bytes(id) in (b"c", b"ca", b"cat")]
    assert allowed(matcher) == fitting


def test_of_the_special_tokens_only_end_tokens_are_ever_legal(small, compiler):
    matcher = compiler.matcher(Grammar.regex("(?s).+"))
    assert all(small.token_bytes(id) and not small.is_special(id) for id in allowed(matcher))
    matcher.accept(*byte_tokens(b"a"))
    assert set(filter(small.is_special, allowed(matcher))) == small.end_tokens
    matcher.accept(max(small.end_tokens))
    assert set(allowed(matcher)) == small.end_tokens


def test_a_refused_token_changes_nothing(small, compiler):
    matcher = compiler.matcher(Grammar.regex("a"))
    for token in [*byte_tokens(b"b\xff"), 1, 2, -1, small.vocab_size, 10**6]:
        with pytest.raises(InputError, match=f"does not allow token {token} here"):
            matcher.accept(token)
    with pytest.raises(InputError, match="cannot take back 1 of 0"):
        matcher.rollback(1)
    assert follows(matcher, [*byte_tokens(b"a"), 2])


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_the_mask_depends_only_on_the_accepted_tokens(compiler, grammar):
    rng = random.Random(0)
    live = [(compiler.matcher(grammar), [])]
    for _ in range(1000):
        matcher, tokens = rng.choice(live[-3:])
        fresh = compiler.matcher(grammar)
        for token in tokens:
            fresh.accept(token)
        assert allowed(matcher) == allowed(fresh)
        [action] = rng.choices(["accept", "rollback", "fork", "reset"], [30, 6, 2, 1])
        if action == "fork":
            live.append((matcher.fork(), tokens.copy()))
        elif action == "reset":
            matcher.reset()
            tokens.clear()
        elif action == "rollback":
            count = rng.randint(0, min(4, len(tokens)))
            matcher.rollback(count)
            del tokens[len(tokens) - count :]
        # Accept after a rollback too, without a mask between them to refresh any cache.
        replay = compiler.matcher(grammar)
        assert follows(replay, tokens)
        tokens.append(rng.choice(allowed(replay)))
        matcher.accept(tokens[-1])


def test_a_vocabulary_that_cannot_spell_the_grammar_is_an_error():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "$": 1}, []))
    matcher = GrammarCompiler(Tokenizer(backend, end_tokens=[1]), 2).matcher(Grammar.regex("ab"))
    matcher.accept(0)
    with pytest.raises(InputError, match="no token of this model"):
        matcher.mask()
    matcher.reset()
    assert allowed(matcher) == [0]
    with pytest.raises(ModelError, match="no end token"):
        GrammarCompiler(Tokenizer(backend, end_tokens=[]), 2).matcher(Grammar.regex("a"))


def test_a_rollback_forgets_the_mask_of_a_place_that_looks_the_same(smollm, smollm_compiler):
    grammar = Grammar.gbnf(r'''root ::= "(" text ")" | "[" text "]" | "!" root
                               text ::= "\"" [^"]* "\""''')
    matcher = smollm_compiler.matcher(grammar)
    for opening, closing, wrong in ["()]", "[])"]:
        for character in f'{opening}"a':
            matcher.accept(*smollm.encode(character))
        endings = {smollm.decode([token]) for token in allowed(matcher)}
        assert f'"{closing}' in endings
        assert f'"{wrong}' not in endings
        matcher.rollback(3)
