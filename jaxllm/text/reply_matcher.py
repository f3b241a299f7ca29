"""A matcher that knows when a reply is thinking, and closes a thought that has spent its budget."""

import json
from typing import NamedTuple, Self

import numpy as np

from jaxllm.text.matcher import Matcher, Vocabulary
from jaxllm.text.parsers import Parser

MAX_CALL_DIGITS = 40  # enough for any id or timestamp of up to 128 bits


class _Thinking(NamedTuple):
    place: str  # as in `ReplyFormat`
    recent: bytes = b""  # text in which a mark may have begun
    spent: int = 0  # tokens of the thought
    closed: int = 0  # how many of the closing tokens have just come
    digits: int = 0  # in a row, at the end of the text


class ReplyMatcher(Matcher):
    """For a `Grammar` of the kind "reply", whose Lark has the thought's marks too."""

    def __init__(self, start: Parser, vocabulary: Vocabulary, source: str) -> None:
        fields = json.loads(source)
        self._open, self._close = (mark.encode() for mark in fields["marks"])
        self._budget, self._closing = fields["budget"], fields["closing"]
        self._may_call = fields["may_call"]
        self._states = [_Thinking(fields["place"])]
        super().__init__(start, vocabulary, is_json=fields["is_json"], controls=fields["controls"])

    def reset(self) -> None:
        super().reset()
        del self._states[1:]

    def mask(self) -> np.ndarray:
        mask, vocabulary = super().mask(), self._vocabulary
        # Where a reply is not all JSON, only what may follow tells a number from text.
        is_long = self._may_call and self._states[-1].digits >= MAX_CALL_DIGITS
        if is_long and not (mask & vocabulary.word_mask).any():
            return vocabulary.without_digits(mask)
        # In the middle of a character, the thought goes on until that is whole.
        if (token := self._due()) is None or not mask[token // 32] >> token % 32 & 1:
            return mask
        return vocabulary.mask([token])

    def accept(self, token: int) -> None:
        super().accept(token)
        piece = self._vocabulary.spelling(int(token))
        digits = len(piece) - len(piece.rstrip(b"0123456789"))
        digits += self._states[-1].digits if piece.isdigit() else 0
        self._states.append(self._after(int(token))._replace(digits=digits))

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
        place, _, spent, closed, _ = self._states[-1]
        over = self._budget is not None and spent >= self._budget
        unfinished = (place == "thought" or closed) and closed < len(self._closing)
        return self._closing[closed] if over and unfinished else None

    def _after(self, token: int) -> _Thinking:
        place, recent, spent, closed, _ = self._states[-1]
        recent += self._vocabulary.spelling(token)
        if place == "start":
            if recent.lstrip().startswith(self._open):
                return _Thinking("thought")
            may_open = self._open.startswith(recent.lstrip())
            return _Thinking("start", recent) if may_open else _Thinking("after")
        goes_on = self._closing[closed : closed + 1] == [token]
        if place != "thought":
            return _Thinking(place, b"", spent, closed + 1 if goes_on and closed else 0)
        closed = closed + 1 if goes_on else int(token == self._closing[0])
        if self._close in recent:
            return _Thinking("after", b"", spent, closed)
        return _Thinking(place, recent[-len(self._close) :], spent + 1, closed)
