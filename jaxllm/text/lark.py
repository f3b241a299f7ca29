"""GBNF rules in llguidance's Lark syntax.

GBNF has no lexer. llguidance's is greedy and never gives a character back, so `[a-z]+` as a
terminal would swallow the `"s"` that should follow it. Terminals of one character are always
right, but run the parser for every byte of every token. Longer ones are used where greed cannot
matter: for a whole grammar without recursion, and for quoted strings.
"""

import contextlib
import graphlib
from collections.abc import Iterable
from functools import reduce
from operator import or_

from jaxllm.text.gbnf import Characters, Rule, Term, references

# llguidance expands a terminal in place, recursively.
_MAX_TERMINAL_DEPTH = 50
_MAX_TERMINAL_SIZE = 300_000
_NON_ASCII = 128


def to_lark(rules: dict[str, Rule]) -> str:
    """A Lark grammar for the same language as `rules`."""
    numbers = {name: number for number, name in enumerate(rules)}
    regular = _regular(rules)

    def sequence(items: Iterable[Term], prefix: str) -> str:
        return " ".join(_item(item, prefix, numbers) for item in items) or '""'

    def definition(name: str, rule: Rule, prefix: str) -> str:
        return f"{prefix}{numbers[name]}: " + " | ".join(sequence(s, prefix) for s in rule)

    lines = [definition(name, rule, "T") for name, rule in regular.items()]
    if "root" in regular:
        return "\n".join([f"start: T{numbers['root']}", *lines])

    rules, strings = _extract_strings(rules, _prefix_free(regular))
    for items, name in strings.items():
        number = numbers[name] = len(numbers)
        lines += [f"r{number}: T{number}", f"T{number}: {sequence(items, 'T')}"]
    lines += [definition(name, rule, "r") for name, rule in rules.items()]
    return "\n".join([f"start: r{numbers['root']}", *lines])


def _regular(rules: dict[str, Rule]) -> dict[str, Rule]:
    """The rules that can be terminals, each after those it uses."""
    order = graphlib.TopologicalSorter({name: references(rule) for name, rule in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # Rules that reach a cycle never get ready.
        order.prepare()
    regular: dict[str, Rule] = {}
    depths: dict[str, int] = {}
    sizes: dict[str, int] = {}
    while ready := order.get_ready():
        for name in ready:
            used = list(references(rules[name]))
            depths[name] = 1 + max((depths[other] for other in used), default=0)
            sizes[name] = sum(map(len, rules[name])) + sum(sizes[other] for other in used)
            if depths[name] <= _MAX_TERMINAL_DEPTH and sizes[name] <= _MAX_TERMINAL_SIZE:
                regular[name] = rules[name]
                order.done(name)
    return regular


def _prefix_free(regular: dict[str, Rule]) -> dict[str, int]:
    """The first characters of each rule in which no match is the start of another."""
    firsts: dict[str, int] = {}
    for name, rule in regular.items():
        fixed = all(item.low == item.high and _first(item, firsts) for s in rule for item in s)
        if fixed and all(rule):
            starts = [_first(sequence[0], firsts) for sequence in rule]
            if _disjoint(starts):
                firsts[name] = reduce(or_, starts)
    return firsts


def _extract_strings(
    rules: dict[str, Rule], firsts: dict[str, int]
) -> tuple[dict[str, Rule], dict[tuple[Term, ...], str]]:
    """Replace each `open body* close` by a name, if the lexer cannot mistake where one ends.

    It cannot when `close` starts no `body`, and `open` starts nothing else in the grammar.
    """
    strings: dict[tuple[Term, ...], str] = {}
    outside: dict[str, Rule] = {}
    pending = ["root"]
    while pending:
        if (name := pending.pop()) in outside:
            continue
        outside[name] = []
        for sequence in rules[name]:
            items: list[Term] = []
            for item in sequence:
                items.append(item)
                if len(last := tuple(items[-3:])) == 3 and _is_string(last, firsts):
                    items[-3:] = [Term(strings.setdefault(last, f"<{len(strings)}>"))]
            outside[name].append(items)
        pending += (used for used in references(outside[name]) if used in rules)

    others = (_first(item, {}) for rule in outside.values() for s in rule for item in s)
    openers = [_first(string[0], {}) for string in strings]
    return (outside, strings) if _disjoint([reduce(or_, others, 0), *openers]) else (rules, {})


def _is_string(items: tuple[Term, ...], firsts: dict[str, int]) -> bool:
    opening, body, closing = items
    delimited = all(item.once and not isinstance(item.atom, str) for item in (opening, closing))
    start = _first(body, firsts)
    # A body of few characters, such as white space, leaves the parser few tokens to try anyway.
    wide = body.low != body.high and start.bit_count() > 32
    return delimited and wide and not start & _first(closing, firsts)


def _first(item: Term, firsts: dict[str, int]) -> int:
    """A bit for each ASCII character that can start `item`, one for all others; 0 if unknown."""
    if isinstance(item.atom, str):
        return firsts.get(item.atom, 0)
    spans = (
        (2 << min(last, _NON_ASCII)) - (1 << min(first, _NON_ASCII)) for first, last in item.atom
    )
    return reduce(or_, spans)


def _disjoint(sets: list[int]) -> bool:
    return sum(sets) == reduce(or_, sets)


def _item(item: Term, prefix: str, numbers: dict[str, int]) -> str:
    atom = f"{prefix}{numbers[item.atom]}" if isinstance(item.atom, str) else _class(item.atom)
    return atom if item.once else f"{atom}{{{item.low},{item.high or ''}}}"


def _class(characters: Characters) -> str:
    return "/[" + "".join(rf"\x{{{first:X}}}-\x{{{last:X}}}" for first, last in characters) + "]/"
