"""The host's record of the KV cache: what each row holds, and how many cells are free."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.text.prefix import common_prefix

if TYPE_CHECKING:
    from jaxllm.kv.snapshot import Snapshot

Positions = Int[np.ndarray, " tokens"]


class Rewrite(NamedTuple):
    """`row` takes the first tokens of `source`, at these positions. One at -1 is dropped."""

    row: int
    source: int
    pos: Positions


class SwapOut(NamedTuple):
    row: int


class SwapIn(NamedTuple):
    row: int
    snapshot: "Snapshot"


Edit = Rewrite | SwapOut | SwapIn


class Table:
    """A change takes effect here at once, and on the device when the runner is given the edits.

    The device chooses where cells lie. Their numbers here only tell which of them are shared.
    """

    def __init__(self, rows: int, context: int, cells: int) -> None:
        self.rows, self.cells, self.free = rows, cells, cells
        self.lengths = [0] * rows
        self.prefixes = [0] * rows  # how many leading tokens are as if evaluated afresh
        self._tokens, self._pos, self._cells = np.zeros((3, rows, context), np.int32)
        self._users = np.zeros(cells, np.int32)
        self._unused = np.arange(cells, dtype=np.int32)  # a stack, `free` high
        self._edits: list[Edit] = []

    def tokens(self, row: int) -> Int[np.ndarray, " tokens"]:
        return self._tokens[row, : self.lengths[row]]

    def positions(self, row: int) -> Positions:
        return self._pos[row, : self.lengths[row]]

    def next_position(self, row: int) -> int:
        return self.lengths[row] and int(self._pos[row, self.lengths[row] - 1]) + 1

    def is_true_prefix(self, row: int) -> bool:
        return self.prefixes[row] == self.lengths[row]

    def matches(self, tokens: list[int]) -> Int[np.ndarray, " rows"]:
        """For each row, how many of these tokens it holds as a true prefix."""
        wanted = np.array(tokens[: max(self.prefixes)], np.int32)
        same = self._tokens[:, : len(wanted)] == wanted
        return np.minimum(np.logical_and.accumulate(same, 1).sum(1), self.prefixes)

    def append(self, row: int, tokens: list[int]) -> None:
        """Records what a step has added. The device has it already, so this makes no edit."""
        count, start, first = len(tokens), self.lengths[row], self.next_position(row)
        self.free -= count
        new, cells = slice(start, start + count), self._unused[self.free : self.free + count]
        self._tokens[row, new], self._pos[row, new] = tokens, np.arange(first, first + count)
        self._cells[row, new], self._users[cells] = cells, 1
        self.prefixes[row] += count * self.is_true_prefix(row)
        self.lengths[row] += count

    def truncate(self, row: int, length: int) -> None:
        if self.lengths[row] > length:
            self.share(row, row, length)

    def share(self, source: int, row: int, count: int) -> None:
        """Leaves in `row` just the first `count` tokens of `source`, in the same cells."""
        if self.lengths[row] != count or (count and source != row):
            self.rewrite(row, source, self._pos[source, :count].copy())

    def rewrite(self, row: int, source: int, pos: Positions) -> None:
        kept, old = np.flatnonzero(pos >= 0), self._cells[row, : self.lengths[row]]
        self._users[self._cells[source, kept]] += 1
        self._users[old] -= 1
        freed = old[self._users[old] == 0]
        self._unused[self.free : self.free + len(freed)] = freed
        self.free += len(freed)
        self.prefixes[row] = min(self.prefixes[source], common_prefix(pos, self.positions(source)))
        self.lengths[row] = len(kept)
        self._pos[row, : len(kept)] = pos[kept]
        for entries in self._tokens, self._cells:
            entries[row, : len(kept)] = entries[source, kept]
        self._edits.append(Rewrite(row, source, pos))

    def swap_out(self, row: int) -> None:
        """Empties a row, and asks for a snapshot of it first."""
        self._edits.append(SwapOut(row))
        self.truncate(row, 0)

    def swap_in(self, row: int, snapshot: "Snapshot") -> None:
        self.truncate(row, 0)
        self.append(row, snapshot.tokens.tolist())
        self.positions(row)[:], self.prefixes[row] = snapshot.pos, snapshot.prefix
        self._edits.append(SwapIn(row, snapshot))

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits
