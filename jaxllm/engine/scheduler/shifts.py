"""What happens to a row as it fills.

An edit is made just before the token that needs it, and depends only on the row. Chunks and drafts
stop where `room` does, so every way of cutting up a text meets the same edits.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

Positions = Int[np.ndarray, " tokens"]


@dataclass(frozen=True)
class ContextPolicy:
    """The plain one makes no edits: a sequence ends when its row is full."""

    context: int

    def room(self, length: int, next_position: int) -> int:
        """How many tokens a row takes before its next edit."""
        return self.context - length

    def make_room(self, pos: Positions) -> Positions:
        """The new position of each of a row's tokens, or -1 for one that is dropped."""
        raise AssertionError("a sequence that cannot shift ends before its row overflows")


@dataclass(frozen=True)
class ContextShift(ContextPolicy):
    """Keeps the first `keep` tokens, drops the next `discard`, and shifts the rest down."""

    keep: int
    discard: int

    def make_room(self, pos: Positions) -> Positions:
        kept, shifted = pos < self.keep, pos >= self.keep + self.discard
        return np.select([kept, shifted], [pos, pos - self.discard], -1)


@dataclass(frozen=True)
class SelfExtend(ContextPolicy):
    """Each `width` tokens, once evaluated, are squeezed into `factor` times fewer positions."""

    factor: int
    width: int

    def room(self, length: int, next_position: int) -> int:
        end = self._grouped(length, next_position) + self.width
        return min(max(end - next_position, 0), self.context - length)

    def make_room(self, pos: Positions) -> Positions:
        start, narrow = self._grouped(len(pos), pos[-1] + 1), self.width // self.factor
        squeezed, shifted = start + (pos - start) // self.factor, pos - (self.width - narrow)
        return np.select([pos < start, pos < start + self.width], [pos, squeezed], shifted)

    def _grouped(self, length: int, next_position: int) -> int:
        """How many positions the tokens that are already squeezed take up."""
        narrow = self.width // self.factor
        return (length - next_position) // (self.width - narrow) * narrow
