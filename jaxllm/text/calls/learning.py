"""Finds a model's call syntax, by comparing turns that make calls with a turn of text."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.text import markup
from jaxllm.text.calls.syntax import CallSyntax, Pairs
from jaxllm.text.probes import CONTENT, IDS, KEYS, NAMES, TOOLS, USER, Prober, call
from jaxllm.text.reasoning import Thought
from jaxllm.text.template import ChatTemplate

_VALUE, _NUMBER = "probevalue", 987654
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

GENERIC = CallSyntax(
    f"<tool_call>\n{_NAME}",
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
)
_LISTED = CallSyntax(f"<|tool_call|>[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]", lead="")
_PYTHON = Pairs("=", "", ", ", "(", '"', notation="python")
# Some templates list tools but never render a call. A tag of the prompt or vocabulary tells.
_BY_SIGN = {
    ("<|tool_call_start|>", "<|tool_list_start|>"): CallSyntax(
        "<|tool_call_start|>[", "(", "), ", ")]<|tool_call_end|>", _PYTHON, ""
    ),
    ("<|/tool|>",): _LISTED._replace(end="}]<|/tool_call|>"),
    ("<|tool_call|>",): _LISTED,
    ("<functions>",): CallSyntax("<function_calls>", "(", ")\n", ")</function_calls>", _PYTHON, ""),
    ("<tool_call>",): GENERIC,
}
# Harmony's models name the tool after the channel, where their template names it before.
_HARMONY = "<|channel|>commentary to=functions."
_AFTER_PREAMBLE = "<|end|><|start|>assistant"

Spelling = Callable[..., str]


class Passing(NamedTuple):
    """How a template wants a turn with calls."""

    arguments_as_text: bool
    without_content: bool

    def turn(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = message["tool_calls"]
        if self.arguments_as_text:
            calls = [x | {"function": _with_json_text(x["function"])} for x in calls]
        content = None if self.without_content else message["content"]
        return message | {"content": content, "tool_calls": calls}


def rendered_syntax(probe: Prober, thought: Thought | None) -> tuple[CallSyntax, Passing] | None:
    for passing in (Passing(text, none) for none in (False, True) for text in (False, True)):
        for after in [USER], []:
            spell = _speller(probe, thought, passing, after)
            if syntax := _with_json(spell) or _with_pairs(spell):
                turn = {"role": "assistant", "content": CONTENT, "tool_calls": [call()]}
                text = probe([USER, passing.turn(turn), *after], tools=TOOLS)
                lead = re.search(rf"{CONTENT}(\s*){re.escape(syntax.start[:2])}", text)
                return syntax._replace(lead=lead[1] if lead else "\n"), passing
    return None


def signalled_syntax(template: ChatTemplate, prompt: str) -> CallSyntax | None:
    """For a template that renders no call, from a prompt in which it has listed tools."""
    token_id, prompt = template.tokenizer.backend.token_to_id, markup.plain(prompt)
    for signs, syntax in _BY_SIGN.items():
        if any(sign in prompt or token_id(sign) is not None for sign in signs):
            return marked(template, syntax)
    return None


def marked(template: ChatTemplate, syntax: CallSyntax) -> CallSyntax:
    fields: list[Any] = [template.mark(x) if isinstance(x, str) else x for x in syntax]
    return CallSyntax(*fields)


def spellings(template: ChatTemplate, syntax: CallSyntax) -> tuple[CallSyntax, ...]:
    """The template's own, and the others that its model was trained on."""
    if "<|channel|>commentary" not in markup.plain(syntax.middle):
        return (syntax,)
    middle = " <|constrain|>json<|message|>"
    starts = _HARMONY, _AFTER_PREAMBLE + _HARMONY
    return syntax, *(marked(template, CallSyntax(x, middle, None, "", lead="")) for x in starts)


def _with_json_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _speller(
    probe: Prober, thought: Thought | None, passing: Passing, after: list[Any]
) -> Spelling:
    """A function from the arguments of one or two calls to what the model would write."""
    tokenizer = probe.template.tokenizer
    ends = [
        markup.control(x) for x, id in tokenizer.special_ids.items() if id in tokenizer.end_tokens
    ]
    plain = probe([USER, {"role": "assistant", "content": CONTENT}, *after], tools=TOOLS)
    before, _, behind = plain.partition(CONTENT)

    def spell(*arguments: Any) -> str:
        calls = [call(x, index) for index, x in enumerate(arguments)]
        turn = passing.turn({"role": "assistant", "content": "", "tool_calls": calls})
        text = probe([USER, turn, *after], tools=TOOLS)
        text = text.removeprefix(markup.shared_start(before, text))
        text = text.removesuffix(markup.shared_end(behind.lstrip(), text))
        for end in ends:
            text = text.partition(end)[0]
        if thought and thought.close.strip() in text.partition(NAMES[0])[0]:
            text = text.partition(thought.close.strip())[2]
        text = re.sub("|".join(IDS), markup.ID, text.lstrip("\n"))
        return re.sub(r'(?<=[:"])[012](?![\w.])', markup.INDEX, text)

    return spell


def _gaps(text: str, *known: str) -> list[str] | None:
    """The text around these, if it has each once, in this order."""
    found = re.fullmatch("(?s)(.*?)" + "".join(f"{re.escape(x)}(.*?)" for x in known), text)
    gaps = list(found.groups()) if found else []
    return gaps if gaps and not any(x in gap for x in known for gap in gaps) else None


def _with_json(spell: Spelling) -> CallSyntax | None:
    arguments = {KEYS[0]: _VALUE}
    one, two = spell(arguments), spell(arguments, arguments)
    for written in json.dumps(arguments), json.dumps(arguments, separators=(",", ":")):
        if gaps := _gaps(two, NAMES[0], written, NAMES[1], written):
            return _usable(CallSyntax(gaps[0], gaps[1], gaps[2], gaps[4]))
        if gaps := _gaps(one, NAMES[0], written):
            return _usable(CallSyntax(gaps[0], gaps[1], None, gaps[2]))
    return None


def _with_pairs(spell: Spelling) -> CallSyntax | None:
    name, number = NAMES[0], str(_NUMBER)
    numbers = _gaps(spell(dict.fromkeys(KEYS, _NUMBER)), name, KEYS[0], number, KEYS[1], number)
    string = _gaps(spell({KEYS[0]: _VALUE}), name, KEYS[0], _VALUE)
    if not (numbers and string and (nothing := _gaps(spell({}), name))):
        return None
    start, middle, assign, onward, _, tail = numbers
    end = markup.shared_end(nothing[1], tail)
    close, quote = tail.removesuffix(end), string[3].removesuffix(tail)
    assign_string = string[2].removesuffix(quote)
    nested = spell({KEYS[0]: {KEYS[1]: _VALUE}}) + spell({KEYS[0]: [_VALUE]})
    notation: Any = "python" if quote or f"'{_VALUE}'" in nested else "json"
    if f"{{{KEYS[1]}:{quote}{_VALUE}{quote}}}" in nested:
        notation = "bare"
    elif not re.search(f"""["']{KEYS[1]}["']""", nested):
        return None
    pairs = Pairs(
        assign,
        close,
        onward.removeprefix(close),
        nothing[1].removesuffix(end),
        quote,
        "" if assign_string == assign else assign_string,
        notation,
    )
    two = _gaps(spell({}, {}), name + pairs.empty, NAMES[1])
    syntax = CallSyntax(start, middle, two[1] if two else None, end, pairs)
    arguments = {KEYS[0]: _VALUE, KEYS[1]: _NUMBER}
    is_right = syntax.write([call(arguments)]) == spell(arguments) and assign + "{" in nested
    return _usable(syntax) if is_right and (quote or close.strip()) else None


def _usable(syntax: CallSyntax) -> CallSyntax | None:
    """A reader must be able to tell where a call begins, and where its name ends."""
    opener = (syntax.trigger or syntax.start).strip()
    is_clear = opener and not {markup.ID, markup.INDEX} & {*opener}
    return syntax if is_clear and re.match(r"[^\w.-]", syntax.middle) else None
