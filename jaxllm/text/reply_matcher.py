"""A matcher that knows when a reply is thinking, and closes a thought that has spent its budget."""

import json
from typing import NamedTuple, Self

import numpy as np

from jaxllm.text.matcher import Matcher, Vocabulary
from jaxllm.text.parsers import Parser


class _Thinking(NamedTuple):
    place: str  # as in `ReplyFormat`
    recent: bytes = b""  # text in which a mark may have begun
    spent: int = 0  # tokens of the thought
    forced: int = 0  # how many of the closing tokens have been given


class ReplyMatcher(Matcher):
    """For a `Grammar` of the kind "reply", whose Lark has the thought's marks too."""

    def __init__(self, start: Parser, vocabulary: Vocabulary, source: str) -> None:
        fields = json.loads(source)
        self._open, self._close = (mark.encode() for mark in fields["marks"])
        self._budget, self._closing = fields["budget"], fields["closing"]
        self._states = [_Thinking(fields["place"])]
        super().__init__(start, vocabulary, is_json=fields["is_json"], controls=fields["controls"])

    def reset(self) -> None:
        super().reset()
        del self._states[1:]

    def mask(self) -> np.ndarray:
        mask = super().mask()
        # In the middle of a character, the thought goes on until that is whole.
        if (token := self._due()) is None or not mask[token // 32] >> token % 32 & 1:
            return mask
        return self._vocabulary.mask([token])

    def accept(self, token: int) -> None:
        super().accept(token)
        self._states.append(self._after(int(token)))

    def rollback(self, count: int) -> None:
        super().rollback(count)
        del self._states[len(self._states) - count :]

    def fork(self) -> Self:
        twin = super().fork()
        twin._states = self._states.copy()
        return twin

    def _counts_digits(self) -> bool:
        return self._is_json and self._states[-1].place != "thought"

    def _due(self) -> int | None:
        """The closing token that the budget asks for next."""
        place, _, spent, forced = self._states[-1]
        over = place == "thought" and self._budget is not None and spent >= self._budget
        return self._closing[forced] if (over or forced) and forced < len(self._closing) else None

    def _after(self, token: int) -> _Thinking:
        place, recent, spent, forced = self._states[-1]
        forced = forced + 1 if token == self._due() else 0
        recent += self._vocabulary.spelling(token)
        if place == "start":
            if recent.lstrip().startswith(self._open):
                return _Thinking("thought")
            may_open = self._open.startswith(recent.lstrip())
            return _Thinking("start", recent) if may_open else _Thinking("after")
        if place == "thought" and self._close not in recent:
            return _Thinking(place, recent[-len(self._close) :], spent + 1, forced)
        return _Thinking("after", forced=forced)
