"""What a conversation's prompt is sure to hold, found far sooner than by rendering it."""

from collections import Counter
from itertools import pairwise
from typing import Any

from jaxllm.text import markup
from jaxllm.text.probes import USER, Prober
from jaxllm.text.reasoning import Thought, thinking


class LeastPrompt:
    """If this text overflows the context, so does the prompt."""

    def __init__(self, probe: Prober, thought: Thought | None) -> None:
        self._close = markup.plain(thought.close).strip() if thought else "</think>"
        self._framing = {
            ("user", "user"): _controls_added(probe, "user"),
            ("assistant", "user"): _controls_added(probe, "assistant", "user"),
        }

    def text(self, messages: Any) -> str:
        """They have not been checked yet, and what is malformed counts for nothing."""
        given = messages if isinstance(messages, list | tuple) else ()
        turns = [x if isinstance(x, dict) and not x.get("tool_calls") else {} for x in given]
        roles = [str(turn.get("role")) for turn in turns]
        # A template may trim a turn, and leave out a reply's thought, or its text beside calls.
        contents = [
            (text.rpartition(self._close)[2] if role == "assistant" else text).strip()
            for role, turn in zip(roles, turns, strict=True)
            if isinstance(text := turn.get("content"), str)
        ]
        pairs = Counter(pairwise(roles))
        return "".join([*contents, *(x * pairs[pair] for pair, x in self._framing.items())])


def _controls_added(probe: Prober, *roles: str) -> str:
    """The control tokens that even empty turns of these roles add, with thinking on or off."""

    def controls(turns: list[Any], on: bool) -> Counter[str]:
        return Counter(markup.split(probe([USER, *turns], **thinking(on)))[1::2])

    turns = [{"role": role, "content": ""} for role in roles]
    with_thinking, without = (controls(turns, on) - controls([], on) for on in (True, False))
    return "".join((with_thinking & without).elements())
