"""Chat templates: messages to the text and tokens that the model was trained on."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from jaxllm.errors import InputError
from jaxllm.text import markup
from jaxllm.text.sandbox import Sandbox, render_bounded
from jaxllm.text.tokenizer import Tokenizer, require_unicode

Message = Mapping[str, Any]

_MAX_NESTING = 100
# Rare ideographs come first: `trim`, `lower` and `repr` all leave them as they are.
_STAND_INS = range(0x20000, 0x110000)


class ChatTemplate:
    """A Jinja chat template, rendered in a sandbox to the same string as transformers gives."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self.tokenizer = tokenizer
        try:
            self._template = Sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"chat template, line {error.lineno}: {_one_line(error)}") from None
        except (RecursionError, SyntaxError) as error:  # Python refuses the code Jinja made.
            raise InputError(f"the chat template does not compile: {_one_line(error)}") from None

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The conversation as text. `variables` go to the template, as `tools` does."""
        return self._render(_inputs(messages, add_generation_prompt, variables))

    def encode(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The conversation as tokens. Only the template makes special tokens, BOS included."""
        inputs = _inputs(messages, add_generation_prompt, variables)
        return tokens_of(self.marked(inputs), self.tokenizer)

    def marked(self, inputs: Mapping[str, Any]) -> str:
        """Renders checked variables as marked text. Theirs may be marked too.

        To tell whose special tokens they are, it renders again with every character of the inputs
        that could open one replaced by a stand-in. Those that remain are the template's.
        """
        plain = _map_strings(inputs, markup.plain)
        text = self._render(plain)
        stand_ins = self._choose_stand_ins(f"{text}{self.source}{plain}")
        disguised = self._disguise(inputs, stand_ins)
        disguised_text = text if disguised == plain else self._render(disguised)
        if self._special.findall(text) == self._special.findall(disguised_text):
            return self.mark(text)
        return _reveal(self.mark(disguised_text), stand_ins)

    def mark(self, trusted: str) -> str:
        """Takes each spelling of a special token for that token."""
        return self._special.sub(lambda match: markup.control(match[0]), trusted)

    def _render(self, inputs: Mapping[str, Any]) -> str:
        variables = {"tools": None, "documents": None, **self.tokenizer.special_tokens, **inputs}
        try:
            return render_bounded(self._template, variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template failed: {_one_line(error)}") from error

    def _choose_stand_ins(self, used: str) -> dict[str, str]:
        taken = set(used)
        free = (c for c in map(chr, _STAND_INS) if c not in taken and _escaped(c) not in used)
        stand_ins = dict(zip(self._openers, free, strict=False))
        if len(stand_ins) < len(self._openers):
            raise InputError("the messages hold too many different characters")
        return stand_ins

    def _disguise(self, inputs: Mapping[str, Any], stand_ins: Mapping[str, str]) -> dict[str, Any]:
        def replace(match: re.Match[str]) -> str:
            return match["keep"] or stand_ins[match[0][0]] + match[0][1:]

        def disguise(marked: str) -> str:
            pieces = markup.split(marked)
            pieces[::2] = (self._to_disguise.sub(replace, text) for text in pieces[::2])
            return "".join(pieces)

        return {
            name: value if name in self.tokenizer.special_tokens else _map_strings(value, disguise)
            for name, value in inputs.items()
        }

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.tokenizer.special_ids)})")

    @cached_property
    def _openers(self) -> list[str]:
        return sorted({special[0] for special in self.tokenizer.special_ids})

    @cached_property
    def _to_disguise(self) -> re.Pattern[str]:
        """Matches an opener even by itself, since a template may join it to the rest.

        Harmless strings that the template names, such as `</think>`, are kept for it to find.
        So are single letters and spaces, without which it would not know one role from another.
        """
        constants = self._template.environment.parse(self.source).find_all(jinja2.nodes.Const)
        literals = {node.value for node in constants if isinstance(node.value, str)}
        keep = [literal for literal in literals if self._has_only_harmless_openers(literal)]
        symbols = [c for c in self._openers if not c.isalnum() and not c.isspace()]
        words = [special for special in self.tokenizer.special_ids if special[0] not in symbols]
        return re.compile(f"(?P<keep>{_any_of(keep)})|{_any_of(symbols + words)}")

    def _has_only_harmless_openers(self, literal: str) -> bool:
        tails = [literal[start:] for start, c in enumerate(literal) if c in self._openers]
        return bool(tails) and not any(
            tail.startswith(special) or special.startswith(tail)
            for tail in tails
            for special in self.tokenizer.special_ids
        )


def tokens_of(marked: str, tokenizer: Tokenizer) -> list[int]:
    pieces = markup.split(marked)
    controls = [tokenizer.special_ids[spelling] for spelling in pieces[1::2]]
    ids = tokenizer.encode("".join(pieces), add_special=False)
    # The text may spell a special token, or a normalizer make one out of text that looks like it.
    if list(filter(tokenizer.is_special, ids)) == controls:
        return ids
    return tokenizer.encode_parts(
        controls[index // 2] if index % 2 else piece for index, piece in enumerate(pieces)
    )


def _inputs(
    messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
) -> dict[str, Any]:
    """Check what the caller gave, and copy it as plain data, which has no methods to misuse."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    checked = [_checked(message, number) for number, message in enumerate(messages, 1)]
    inputs = {**variables, "messages": checked, "add_generation_prompt": add_generation_prompt}
    return plain_data(inputs)


def plain_data(value: Any) -> Any:
    """A copy of JSON values whose text is valid Unicode."""
    return _map_strings(value, lambda text: require_unicode(text, "a message"))


def _checked(message: Message, number: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {number} must be an object whose "role" is text')
    # Clients send null for a field they do not use, where templates expect it to be absent.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(content, str | list):
        raise InputError(f'message {number} needs a "content" that is text or a list of parts')
    return message


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    if depth > _MAX_NESTING:
        raise InputError(f"a message is nested more than {_MAX_NESTING} deep")
    match value:
        case None | int() | float():
            return value
        case str():
            return change(value)
        case list() | tuple():
            return [_map_strings(item, change, depth + 1) for item in value]
        case Mapping():
            return dict(_map_strings(item, change, depth) for item in value.items())
    raise InputError(f"a chat template takes only JSON values, not {type(value).__name__}")


def _reveal(text: str, stand_ins: Mapping[str, str]) -> str:
    for opener, stand_in in stand_ins.items():
        text = text.replace(stand_in, opener).replace(_escaped(stand_in), _escaped(opener))
    return text


def _escaped(character: str) -> str:
    """As `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(character)[1:-1]


def _any_of(strings: Iterable[str]) -> str:
    """A pattern for the longest of `strings` that matches; with none, it never matches."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
