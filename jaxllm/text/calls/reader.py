"""Reads the arguments of a call, in any syntax, and gives them as JSON text as they arrive."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from jaxllm.text import markup
from jaxllm.text.calls.branches import TYPE_NAMES, branches
from jaxllm.text.calls.syntax import CallSyntax, Pairs
from jaxllm.text.calls.values import PYTHON_WORDS
from jaxllm.text.scanner import Found, Parsing, Scanner
from jaxllm.text.schema.document import Schema, get

_WORD = rf"[^\s,:\]}})<{markup.control('')[0]}]"


class ArgumentReader:
    """Of one call. The grammar has allowed the text, so it is not checked again."""

    def __init__(
        self, scanner: Scanner, syntax: CallSyntax, schema: Schema, emit: Callable[[str], None]
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._schema = schema
        self._emit = emit
        self.finished = False

    def read(self, after_name: Found) -> Parsing[Found]:
        """Returns the mark that follows: the syntax's `between` or its `end`."""
        syntax, scanner, pairs = self._syntax, self._scanner, self._syntax.pairs
        if not pairs:
            yield from self._value()
            self.finished = True
            return (yield from scanner.until(*syntax.onward))
        found, opening = after_name, "{"
        if found.mark != syntax.middle:
            self._emit(opening)
            found = found._replace(mark=found.mark.removeprefix(pairs.empty))
        while (opening == "{" and found.mark == syntax.middle) or found.mark == pairs.comma:
            key = yield from scanner.until(pairs.assign, pairs.assign_string or pairs.assign)
            self._emit(f"{opening}{_dumps(key.before)}: ")
            yield from self._argument(pairs, key)
            found, opening = (yield from scanner.until(pairs.comma, *syntax.onward)), ", "
        self._emit("}")
        self.finished = True
        return found

    def _argument(self, pairs: Pairs, key: Found) -> Parsing[None]:
        if pairs.assign_string:
            possible = {"string"} if key.mark == pairs.assign_string else set()
        else:
            possible = set() if pairs.quote else self._types(key.before)
        if "string" not in possible:
            yield from self._value()
            yield from self._scanner.starts_with(pairs.close)
        elif possible == {"string"}:
            yield from self._raw_string(pairs.close)
        else:
            text = (yield from self._scanner.until(pairs.close)).before
            self._emit(_typed(text, possible))

    def _types(self, key: str) -> set[str]:
        objects = list(branches(self._schema, self._schema))
        parts = [x["properties"][key] for x in objects if key in get(x, "properties", dict)]
        parts = parts or [x.get("additionalProperties") or True for x in objects]
        return {each["type"] for part in parts for each in branches(self._schema, part)}

    def _value(self) -> Parsing[None]:
        """JSON passes as it is. Python's and Gemma's notations are translated."""
        scanner, pairs = self._scanner, self._syntax.pairs
        quote = pairs.quote if pairs and pairs.notation == "bare" else None
        brackets: list[str] = []
        at_key = False
        while True:
            character = yield from scanner.peek()
            if quote and (yield from scanner.starts_with(quote)):
                yield from self._raw_string(quote)
            elif character in "\"'":
                yield from self._escaped_string(scanner.take(1))
            elif character in "{}[],:" or character.isspace():
                self._emit(scanner.take(1))
                if character in "{[":
                    brackets.append(character)
                elif character in "}]":
                    del brackets[-1:]
                if character.isspace():
                    continue
                at_key = character in "{," and brackets[-1:] == ["{"]
            elif at_key:
                self._emit(_dumps((yield from scanner.word("[^:]"))))
            else:
                word = (yield from scanner.word(_WORD)) or scanner.take(1)
                self._emit(PYTHON_WORDS.get(word, word))
            if not brackets:
                return

    def _raw_string(self, close: str) -> Parsing[None]:
        self._emit('"')
        yield from self._scanner.until(close, each=self._characters)
        self._emit('"')

    def _escaped_string(self, quote: str) -> Parsing[None]:
        self._emit('"')
        while (yield from self._scanner.until(quote, "\\", each=self._characters)).mark != quote:
            yield from self._scanner.peek()
            self._emit(re.sub("^[^']", r"\\\g<0>", self._scanner.take(1)))
        self._emit('"')

    def _characters(self, text: str) -> None:
        self._emit(_dumps(text)[1:-1])


def _typed(text: str, possible: set[str]) -> str:
    """A value without quotes is a string, unless it reads as another type that is allowed."""
    written = PYTHON_WORDS.get(text, text)
    with contextlib.suppress(ValueError, RecursionError):
        kind = TYPE_NAMES[type(json.loads(written, parse_constant=str))]
        if kind != "string" and (kind in possible or (kind == "integer" and "number" in possible)):
            return written
    return _dumps(text)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
