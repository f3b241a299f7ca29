"""Jinja as chat templates expect it, with bounds on what a runaway template can produce."""

import json
from collections.abc import Mapping, Sized
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox

MAX_CHARACTERS = 2**24
MAX_RANGE_STEPS = 2**21
_MAX_INTEGER_BITS = 2**12


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """The dialect of transformers' `apply_chat_template`."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_fail, strftime_now=_format_now)

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if _too_large(operator, left, right):
            _fail(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def render_bounded(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """Render, giving up once the output or all `range` loops together pass their limit."""
    steps = length = 0

    def counted_range(*bounds: int) -> range:
        nonlocal steps
        values = sandbox.safe_range(*bounds)
        steps += len(values)
        if steps > MAX_RANGE_STEPS:
            _fail(f"its loops take more than {MAX_RANGE_STEPS:,} steps")
        return values

    chunks = []
    for chunk in template.generate({"range": counted_range, **variables}):
        length += len(chunk)
        if length > MAX_CHARACTERS:
            _fail(f"its output is longer than {MAX_CHARACTERS:,} characters")
        chunks.append(chunk)
    return "".join(chunks)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _too_large(operator: str, left: Any, right: Any) -> bool:
    match operator, left, right:
        case "+", Sized(), Sized():
            return len(left) + len(right) > MAX_CHARACTERS
        case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
            return len(items) * count > MAX_CHARACTERS
        case "*", int(), int():
            return left.bit_length() + right.bit_length() > _MAX_INTEGER_BITS
        case "**", int(), int():
            return left.bit_length() * right > _MAX_INTEGER_BITS
    return False


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
