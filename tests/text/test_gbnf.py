import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxllm.errors import InputError
from jaxllm.text import gbnf, lark
from jaxllm.text.grammar import Grammar
from tests.text.conftest import allowed, byte_tokens, follows, matches

JSON_LIKE = r"""
root   ::= string | "[" ws (root ("," ws root)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\nt] | "u" [0-9a-f]{4}))* "\"" ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


def test_a_range_of_emoji_works_from_byte_tokens(compiler):
    grammar = Grammar.gbnf("root ::= [🚲-🚴]{2}")
    matcher = compiler.matcher(grammar)
    assert follows(matcher, byte_tokens(b"\xf0\x9f\x9a"))
    assert allowed(matcher) == byte_tokens(b"\xb2\xb3\xb4")
    texts = ["🚲🚴", "🚲", "🚲🚵", "🚲🚲🚲"]
    assert [text for text in texts if matches(compiler, grammar, text)] == ["🚲🚴"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("root ::= (", r"line 1, column 11: expected \) but found the end"),
        ("", "no rule named root"),
        ("root ::= a", "rule a is used but not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2.*defined twice"),
        ('root = "a"', "expected ::="),
        ('root ::= "a"\n| "b"', "line 2, column 1: expected a rule name"),
        ('root ::= "a")', "expected an item"),
        ('root ::= "a', 'a closing "'),
        ("root ::= [a-", r"a closing \]"),
        ("root ::= []", "matches no Unicode character"),
        (r'root ::= "\ud800"', "matches no Unicode character"),
        (r'root ::= "\UFFFFFFFF"', "not a Unicode character"),
        (r'root ::= "\q"', "found 'q'"),
        (r'root ::= "\x4"', "2 hexadecimal digits"),
        ("root ::= [z-a]", "wrong order"),
        ("root ::= .{3,2}", "wrong order"),
        ("root ::= .{x}", r"expected \{m\}"),
        ("root ::= .{10001}", "above 10,000"),
        ('root ::= "a" | loop\nloop ::= "b" loop', "rule loop can never end"),
        pytest.param("root ::= " + "(" * 65 + ")" * 65, "more than 64 deep", id="deep"),
        pytest.param("root ::= " + "(.|)" * 5001, "more than 5,000 rules", id="groups"),
        pytest.param("root ::= " + ".?" * 5001, "more than 5,000 repetitions", id="suffixes"),
        pytest.param("#" * 2**18 + "#", "longer than 262,144", id="long"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        Grammar.gbnf(text)


def test_grammars_at_the_limits_work(compiler):
    deep = "root ::= " + '("a" | "b" ' * 64 + ")" * 64
    assert matches(compiler, Grammar.gbnf(deep), "b" * 64)
    count = gbnf.MAX_RULES - 2
    chain = "".join(f'r{n} ::= "a" | "b" r{n + 1}\r\n' for n in range(count))
    assert matches(compiler, Grammar.gbnf(f'root ::= r0\n{chain}r{count} ::= "c"'), "bba")


@pytest.mark.parametrize(("extra", "as_terminal"), [("", True), (r' | "\"" "!"', False)])
def test_a_quoted_string_is_one_terminal_where_that_is_safe(
    smollm, smollm_compiler, extra, as_terminal
):
    source = JSON_LIKE.replace("::= string", "::= string" + extra)
    assert (": T" in lark.to_lark(gbnf.parse(source))) == as_terminal
    for text, expected in [(r'["a \"b\"", []]', True), ('["!]', not as_terminal), ('"a""', False)]:
        matcher = smollm_compiler.matcher(Grammar.gbnf(source))
        assert follows(matcher, [*smollm.encode(text), 2]) == expected


def plain_match(rules, text):
    """Grow the set of (rule, start, end) spans until nothing changes."""
    spans = set()

    def step(atom, starts):
        if isinstance(atom, str):
            return {end for name, start, end in spans if name == atom and start in starts}
        points = {start: ord(text[start]) for start in starts if start < len(text)}
        return {at + 1 for at, point in points.items() if any(a <= point <= b for a, b in atom)}

    def ends(sequence, start):
        reached = {start}
        for item in sequence:
            rounds = [reached]
            for _ in range(item.high or item.low + len(text)):
                rounds.append(step(item.atom, rounds[-1]))
            reached = set().union(*rounds[item.low :])
        return reached

    while True:
        found = {
            (name, start, end)
            for (name, rule), start in itertools.product(rules.items(), range(len(text) + 1))
            for sequence in rule
            for end in ends(sequence, start)
        }
        if found == spans:
            return ("root", 0, len(text)) in spans
        spans = found


ATOMS = [
    '"a"',
    '"aé"',
    '""',
    "[aq]",
    "[^a]",
    ".",
    '("q" [^q]* "q")',
    '("a" [^é]+ "é")',
    "x",
    "root",
]
SUFFIXES = ["", "", "", "*", "+", "?", "{2}", "{0,2}", "{2,}", "{0}"]
ITEM = st.tuples(st.sampled_from(ATOMS), st.sampled_from(SUFFIXES)).map("".join)
BODY = st.lists(st.lists(ITEM, max_size=3).map(" ".join), min_size=1, max_size=3)
RULE = BODY.map(lambda sequences: f"({' | '.join(sequences)})")


@settings(max_examples=150, deadline=None)
@given(RULE, RULE, st.lists(st.text("aqé", max_size=5), min_size=6, max_size=6))
def test_the_conversion_keeps_the_language(compiler, root, x, texts):
    source = f'root ::= {root} | "é"\nx ::= {x}'
    try:
        rules = gbnf.parse(source)
    except InputError as error:
        assume("can never end" not in str(error))
        raise
    for text in texts:
        assert matches(compiler, Grammar.gbnf(source), text) == plain_match(rules, text), text
