"""Writing a Lark grammar for marked text.

llguidance's lexer is greedy and never gives a character back. So fixed text is written as
terminals of one character, and free text as one terminal that includes the mark which ends it.
"""

import json
from collections.abc import Iterable, Mapping

from jaxllm.text import markup

ANY = "/(?s:.*)/"
_HOLES = {markup.ID: "/[A-Za-z0-9]{9}/", markup.INDEX: "/[0-9]{1,3}/"}


class Lark:
    """A grammar in the making. Its methods return expressions, to be used in rules."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._names: dict[str, str] = {}
        self.lines: list[str] = []

    def rule(self, *alternatives: str) -> str:
        return self._named("r", _either(alternatives))

    def reserve(self) -> str:
        """The name of a rule that is used before `define` is given its alternatives."""
        return self._names.setdefault(f"reserved {len(self._names)}", f"r{len(self._names)}")

    def define(self, name: str, *alternatives: str) -> None:
        self.lines.append(f"{name}: {_either(alternatives)}")

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def fixed(self, marked: str) -> str:
        parts = [
            f"<[{self._special_ids[piece]}]>"
            if index % 2
            else " ".join(_HOLES.get(character) or string(character) for character in piece)
            for index, piece in enumerate(markup.split(marked))
        ]
        return " ".join(filter(None, parts))

    def ending_in(self, text: str, mark: str, exact: bool = False) -> str:
        """The terminal expression `text` and then a mark, whose white space is optional."""
        lead, core, trail = markup.edges(mark)
        first, *controls = markup.split(core)
        ending = [string(lead) if exact and lead else spaces(lead), string(first)]
        if controls:
            tail = self.terminal(spaces(trail)) if trail else ""
            head = " ".join(filter(None, [text, *ending]))
            return f"{self.terminal(head) if head else ''} {self.fixed(core[len(first) :])} {tail}"
        text = text and without(text, inside=[core])
        return self.terminal(" ".join(filter(None, [text, *ending, spaces(trail)])))

    def _named(self, prefix: str, definition: str) -> str:
        if (key := prefix + definition) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{self._names[key]}: {definition}")
        return self._names[key]


def _either(alternatives: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(x.strip() or '""' for x in alternatives))


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def spaces(text: str) -> str:
    return " ".join(f"{string(character)}?" for character in text)


def without(text: str, *, inside: Iterable[str] = (), first: Iterable[str] = ()) -> str:
    """Text that holds none of some marks, and begins with none of others.

    No text holds a control token, so a mark that has one needs no such rule.
    """

    def patterns(marks: Iterable[str], before: str) -> list[str]:
        parts = [markup.edges(mark) for mark in marks if markup.plain(mark) == mark]
        return [f"~({before or spaces(lead)} {string(core)} {ANY})" for lead, core, _ in parts]

    return "(" + " & ".join([text, *patterns(inside, ANY), *patterns(first, "")]) + ")"
