"""How a model marks the thought before its answer, learned from what its template renders."""

import re
from typing import Any, NamedTuple

from jaxllm.text import markup
from jaxllm.text.messages import REASONING_KEYS
from jaxllm.text.probes import CONTENT, THOUGHT, USER, Prober, call

PARTS = "content"  # in place of a key: the template reads a thought as a part of the content

# For templates that drop every thought from the history, and so never show its marks.
_USUAL = (
    ("<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<think>\n", "\n</think>\n\n"),
)
# Harmony's template shows the first. Its models write the others before a call, and for JSON.
_ANSWER_CHANNELS = ("final", "commentary", "final <|constrain|>json")


class Thought(NamedTuple):
    """In marked text. A reply may leave out the white space at either end of a mark."""

    open: str
    close: str
    answers: tuple[str, ...] = ()  # what may introduce the content, in a format with channels


def thinking(on: bool) -> dict[str, bool]:
    """The variables by which templates turn thinking on and off."""
    return {"enable_thinking": on, "thinking": on}


def with_thought(message: dict[str, Any], key: str, thought: str) -> dict[str, Any]:
    if key != PARTS:
        return message | {key: thought}
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message[PARTS]}]
    return message | {PARTS: parts}


def find_key(probe: Prober) -> str | None:
    """Where in a message the template looks for its thought. Some show it only before a call."""
    for key in (*REASONING_KEYS, PARTS):
        for message in {"content": CONTENT}, {"content": "", "tool_calls": [call()]}:
            turn = with_thought({"role": "assistant", **message}, key, THOUGHT)
            text = probe([USER, turn], **thinking(True))
            if THOUGHT in text and not re.search(f"""["']{THOUGHT}["']""", text):
                return key
    return None


def find_thought(probe: Prober, key: str | None) -> Thought | None:
    if key and (thought := _rendered(probe, key)):
        return thought
    template = probe.template
    for marks in _USUAL:
        close = marks[1].strip()
        if close in template.source or template.tokenizer.backend.token_to_id(close) is not None:
            return Thought(template.mark(marks[0]), template.mark(marks[1]))
    opened = probe([USER], add_generation_prompt=True).rstrip().endswith("<think>")
    return Thought(*_USUAL[-1]) if opened else None


def _rendered(probe: Prober, key: str) -> Thought | None:
    prompt = probe([USER], add_generation_prompt=True, **thinking(True))
    turn = with_thought({"role": "assistant", "content": CONTENT}, key, THOUGHT)
    text = probe([USER, turn], **thinking(True))
    parts = re.match(rf"(?s)(.*){THOUGHT}(\s*(?:{markup.TAG})\s*)(.*){CONTENT}", text)
    if not parts:
        return None
    head, close, rest = parts.groups()
    opening = head[len(prompt) :] if head.startswith(prompt) else ""
    if not opening.strip():  # The prompt opens the thought itself.
        opening = "".join(re.findall(rf"(?:{markup.TAG})\s*$", head))
        if "think" not in opening.lower():
            return None
    # With channels, the answer is a message of its own, whose header is the end of the prompt.
    header = max((rest[:n] for n in range(len(rest) + 1) if prompt.endswith(rest[:n])), key=len)
    answer = rest[len(header) :]
    channels = [probe.template.mark(f"<|channel|>{x}") for x in _ANSWER_CHANNELS]
    answers = dict.fromkeys(answer.replace(channels[0], x) for x in channels if answer)
    return Thought(opening, close + header, tuple(answers))
