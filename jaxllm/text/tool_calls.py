"""Tool calls in a model's output: how they are spelled, held to their schemas, and read back."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxllm.errors import InputError
from jaxllm.text import schema

NAME = r"[A-Za-z0-9_.-]{1,64}"


@dataclass(frozen=True)
class CallSyntax:
    """A call is `head`, the tool's name, `middle`, its arguments as JSON, and `tail`."""

    head: str
    middle: str
    tail: str
    separator: str | None  # between calls, if a turn may hold several

    @property
    def tag(self) -> str | None:
        """What opens a call after other text. Without one, a call is the whole reply."""
        return match[0] if (match := re.match(r"<[^<>]+>", self.head)) else None

    def write(self, name: str, arguments: Any) -> str:
        return (
            f"{self.head}{name}{self.middle}{json.dumps(arguments, ensure_ascii=False)}{self.tail}"
        )

    def grammar(self, schemas: Mapping[str, Any], required: bool, parallel: bool) -> str:
        """The source of a `Grammar` of the kind "tool_calls"."""
        syntax = vars(self) | ({} if parallel else {"separator": None})
        return json.dumps({"syntax": syntax, "schemas": schemas, "required": required})


def to_lark(source: str, *, close: bool = True) -> str:
    """A Lark grammar for calls, or unless they are required, for text that starts none."""
    try:
        fields = json.loads(source)
        syntax, schemas = CallSyntax(**fields["syntax"]), dict(fields["schemas"])
        required, opener = fields["required"], syntax.tag or syntax.head
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"bad tools: {error!r}") from None

    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    lines = []
    for number, (name, parameters) in enumerate(schemas.items()):
        arguments = schema.to_lark(json.dumps(parameters), close=close).removeprefix("start: ")
        before = syntax.head.removeprefix(opener) + name + syntax.middle
        lines += [
            f"tool{number}: {literal(before)} arguments{number} {literal(syntax.tail)}",
            f"arguments{number}: {arguments}",
        ]
    lines.append("call: " + " | ".join(f"tool{number}" for number in range(len(schemas))))
    again = "" if syntax.separator is None else f"({literal(syntax.separator + opener)} call)*"
    lines += [f"calls: call {again}", "ANY: /(?s:.*)/"]
    if required:
        lines.append(f"start: {literal(opener)} calls")
    elif syntax.tag:
        lines += ["start: ANY | opening calls", f"opening[lazy]: ANY {literal(opener)}"]
    else:
        lines += [f"start: TEXT | {literal(opener)} calls", f"TEXT: ANY & ~({literal(opener)} ANY)"]
    return "\n".join(lines)


class Piece(NamedTuple):
    call: int | None  # which call this belongs to; None for plain text
    name: str  # of the tool, in a call's first piece
    text: str  # plain text, or more of the arguments


class CallReader:
    """Splits output that the grammar allowed into text and calls, however it is cut up."""

    def __init__(self, syntax: CallSyntax | None) -> None:
        self._syntax = syntax
        self._pending = ""
        self._read = self._text if syntax else self._only_text
        self._calls = 0
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def made_calls(self) -> bool:
        """Whether there was a call, and none was cut short."""
        return self._calls > 0 and self._read == self._name

    def push(self, text: str) -> list[Piece]:
        self._pending += text
        pieces: list[Piece] = []
        while True:
            read = self._read
            pieces += read()
            if self._read == read:
                return [piece for piece in pieces if piece.name or piece.text]

    def flush(self) -> list[Piece]:
        """Text that was held back because it might have opened a call."""
        return self._only_text() if self._read == self._text and self._pending else []

    def _take(self, count: int) -> str:
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def _only_text(self) -> list[Piece]:
        return [Piece(None, "", self._take(len(self._pending)))]

    def _text(self) -> list[Piece]:
        assert self._syntax is not None
        tag, head, text = self._syntax.tag, self._syntax.head, self._pending
        if not tag:
            if not head.startswith(text) or text == head:
                self._read = self._name if text.startswith(head) else self._only_text
            return []
        if (start := text.find(tag)) >= 0:
            self._read = self._name
        elif (start := text.rfind("<")) < 0 or not tag.startswith(text[start:]):
            start = len(text)
        return [Piece(None, "", self._take(start))]

    def _name(self) -> list[Piece]:
        assert self._syntax is not None
        head, middle = map(re.escape, (self._syntax.head, self._syntax.middle))
        if not (match := re.search(f"{head}({NAME}){middle}", self._pending)):
            return []
        self._take(match.end())
        self._read = self._arguments
        self._calls += 1
        return [Piece(self._calls - 1, match[1], "")]

    def _arguments(self) -> list[Piece]:
        count = 0
        for character in self._pending:
            count += 1
            if not self._in_string:
                self._depth += (character == "{") - (character == "}")
            self._in_string ^= character == '"' and not self._escaped
            self._escaped = character == "\\" and not self._escaped
            if character == "}" and not self._depth:
                self._read = self._name
                break
        return [Piece(self._calls - 1, "", self._take(count))]
