"""A parser for GBNF, llama.cpp's grammar notation.

The result is flat: each group becomes a rule of its own, so nothing that reads it recurses.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from jaxllm.errors import InputError

MAX_NESTING = 64
MAX_REPEAT = 10_000
MAX_RULES = 5_000
MAX_SUFFIXES = 5_000

_LAST_CODE_POINT = 0x10FFFF
_SCALAR_VALUES = ((0, 0xD7FF), (0xE000, _LAST_CODE_POINT))  # Surrogates have no UTF-8 form.
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "[": "[", "]": "]"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_SUFFIXES = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_NAME = re.compile(r"[A-Za-z0-9-]+")
_COUNTS = re.compile(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*")

Characters = tuple[tuple[int, int], ...]
"""Any one code point in these sorted, inclusive ranges."""


@dataclass(frozen=True)
class Term:
    """A character or a rule's name, `low` to `high` times. A `high` of None has no limit."""

    atom: Characters | str
    low: int = 1
    high: int | None = 1

    @property
    def once(self) -> bool:
        return self.low == self.high == 1


Rule = list[list[Term]]
"""Alternatives, each a sequence."""


def parse(text: str) -> dict[str, Rule]:
    """The rules that `root` uses, by name. Each is defined and matches some text."""
    rules = _Parser(text).parse()
    if "root" not in rules:
        raise InputError("bad grammar: there is no rule named root")
    if undefined := {name for rule in rules.values() for name in references(rule)} - set(rules):
        raise InputError(f"bad grammar: rule {min(undefined)} is used but not defined")
    used, pending = {}, ["root"]
    while pending:
        if (name := pending.pop()) not in used:
            used[name] = rules[name]
            pending += references(rules[name])
    if endless := _endless(used):
        name = next(name for name in reversed(rules) if name in endless and _NAME.fullmatch(name))
        raise InputError(f"bad grammar: rule {name} can never end")
    return used


def references(rule: Rule) -> Iterator[str]:
    return (item.atom for sequence in rule for item in sequence if isinstance(item.atom, str))


def _endless(rules: dict[str, Rule]) -> set[str]:
    """The rules that match no finite text, and would trap a generation that enters them."""
    endless = set(rules)
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    ending = []
    for name, rule in rules.items():
        for sequence in rule:
            needs = {item.atom for item in sequence if isinstance(item.atom, str) and item.low}
            for need in needs:
                waiting[need].append((name, needs))
            if not needs:
                ending.append(name)
    while ending:
        endless.discard(name := ending.pop())
        for user, needs in waiting.pop(name, ()):
            needs.remove(name)
            if not needs:
                ending.append(user)
    return endless


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.suffixes = 0
        self.rules: dict[str, Rule] = {}

    def parse(self) -> dict[str, Rule]:
        self.match(_SPACE_AND_LINES)
        while self.peek():
            name = (self.match(_NAME) or self.expected("a rule name"))[0]
            if name in self.rules:
                self.fail(f"rule {name} is defined twice")
            self.match(_SPACE)
            if not self.take("::="):
                self.expected("::=")
            self.define(self.alternatives(depth=0), name)
            if self.peek() not in ("", "\r", "\n"):
                self.expected("an item or the end of the line")
            self.match(_SPACE_AND_LINES)
        return self.rules

    def define(self, rule: Rule, name: str | None = None) -> str:
        if len(self.rules) == MAX_RULES:
            self.fail(f"there are more than {MAX_RULES:,} rules and groups")
        name = name or f"({len(self.rules)})"
        self.rules[name] = rule
        return name

    def alternatives(self, depth: int) -> Rule:
        rule: Rule = []
        while not rule or self.take("|"):
            self.match(_SPACE_AND_LINES)
            rule.append(self.sequence(depth))
        return rule

    def sequence(self, depth: int) -> list[Term]:
        space = _SPACE_AND_LINES if depth else _SPACE
        sequence: list[Term] = []
        while (items := self.term(depth)) is not None:
            self.match(space)
            while counts := self.suffix():
                self.suffixes += 1
                if self.suffixes > MAX_SUFFIXES:
                    self.fail(f"there are more than {MAX_SUFFIXES:,} repetitions")
                single = len(items) == 1 and items[0].once
                atom = items[0].atom if single else self.define([items])
                items = [] if counts[1] == 0 else [Term(atom, *counts)]
                self.match(space)
            sequence += items
        return sequence

    def term(self, depth: int) -> list[Term] | None:
        if name := self.match(_NAME):
            return [Term(name[0])]
        if self.take("."):
            return [Term(_SCALAR_VALUES)]
        if self.take("["):
            return [Term(self.character_class())]
        if self.take('"'):
            literal = []
            while not self.take('"'):
                point = self.code_point(closer='"')
                literal.append(Term(self.characters([(point, point)])))
            return literal
        if self.take("("):
            if depth == MAX_NESTING:
                self.fail(f"groups are nested more than {MAX_NESTING} deep")
            rule = self.alternatives(depth + 1)
            if not self.take(")"):
                self.expected(")")
            return rule[0] if len(rule) == 1 else [Term(self.define(rule))]
        return None

    def suffix(self) -> tuple[int, int | None] | None:
        for symbol, counts in _SUFFIXES.items():
            if self.take(symbol):
                return counts
        if self.peek() != "{":
            return None
        first, comma, last = (self.match(_COUNTS) or self.expected("{m}, {m,} or {m,n}")).groups()
        low = int(first)
        high = int(last) if last else None if comma else low
        if high is not None and high < low:
            self.fail(f"the counts {{{low},{high}}} are in the wrong order")
        if (high or low) > MAX_REPEAT:
            self.fail(f"a count is above {MAX_REPEAT:,}")
        return low, high

    def character_class(self) -> Characters:
        negated = self.take("^")
        ranges = []
        while not self.take("]"):
            first = last = self.code_point(closer="]")
            if not self.text.startswith("-]", self.at) and self.take("-"):
                last = self.code_point(closer="]")
            if last < first:
                self.fail(f"the range {chr(first)!r}-{chr(last)!r} is in the wrong order")
            ranges.append((first, last))
        return self.characters(_complement(ranges) if negated else ranges)

    def characters(self, ranges: list[tuple[int, int]]) -> Characters:
        clipped = tuple(
            (max(first, low), min(last, high))
            for first, last in sorted(ranges)
            for low, high in _SCALAR_VALUES
            if max(first, low) <= min(last, high)
        )
        return clipped or self.fail("this matches no Unicode character")

    def code_point(self, closer: str) -> int:
        if not self.take("\\"):
            character = self.peek() or self.expected(f"a closing {closer}")
            self.at += 1
            return ord(character)
        letter = self.peek()
        if letter not in _ESCAPES and letter not in _HEX_DIGITS:
            self.expected(f"one of {' '.join([*_ESCAPES, *_HEX_DIGITS])} after \\")
        self.at += 1
        if letter in _ESCAPES:
            return ord(_ESCAPES[letter])
        count = _HEX_DIGITS[letter]
        digits = self.match(re.compile(f"[0-9A-Fa-f]{{{count}}}"))
        point = int((digits or self.expected(f"{count} hexadecimal digits"))[0], 16)
        if point > _LAST_CODE_POINT:
            self.fail(f"U+{point:X} is not a Unicode character")
        return point

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, symbol: str) -> bool:
        if found := self.text.startswith(symbol, self.at):
            self.at += len(symbol)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def expected(self, what: str) -> NoReturn:
        self.fail(f"expected {what} but found {repr(self.peek()) if self.peek() else 'the end'}")

    def fail(self, cause: str) -> NoReturn:
        line = self.text.count("\n", 0, self.at) + 1
        column = self.at - self.text.rfind("\n", 0, self.at)
        raise InputError(f"bad grammar at line {line}, column {column}: {cause}")


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, start = [], 0
    for first, last in sorted(ranges):
        if start < first:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return [*gaps, (start, _LAST_CODE_POINT)]
