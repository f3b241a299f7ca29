"""The host's record of the KV cache: what each row holds, and in which cells."""

import mmap
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxllm.engine.scheduler import edits
from jaxllm.engine.scheduler.edits import CELL, POS, TOKEN, WINDOW_CELL, Edit, Entries, Row
from jaxllm.engine.scheduler.pool import Pool
from jaxllm.engine.scheduler.shifts import Positions
from jaxllm.engine.scheduler.window import Columns
from jaxllm.text.prefix import common_prefix

if TYPE_CHECKING:
    from jaxllm.kv.snapshot import Snapshot


class Table:
    """A change takes effect here at once, and on the device when the runner is given the edits.

    With `window_cells`, sliding-window layers have a second pool. With `recurrent`, each row has a
    state as of its last token, so it must be shared whole, and cut back only to nothing.
    """

    def __init__(
        self,
        rows: int,
        context: int,
        cells: int,
        page_size: int = 16,
        window_cells: int = 0,
        recurrent: bool = False,
    ) -> None:
        self.rows, self.context, self.recurrent = rows, context, recurrent
        self.pools = [Pool(size, page_size) for size in (cells, window_cells) if size]
        self.lengths = [0] * rows
        self.prefixes = [0] * rows  # how many leading tokens are as if evaluated afresh
        self.variants = np.full(rows, "", object)  # each row's `Request.variant`
        self.written = [0] * rows  # how many leading entries the device's row has too
        # NumPy's own zeros would come in huge pages, and so be resident where no row reaches.
        memory = mmap.mmap(-1, 16 * rows * context, flags=mmap.MAP_PRIVATE)
        self._entries = np.frombuffer(memory, np.int32).reshape(rows, 4, context)
        self._edits: list[Edit] = []

    @property
    def free(self) -> int:
        """For how many more tokens there are cells."""
        return min(pool.free for pool in self.pools)

    def entries(self, row: int) -> Row:
        return self._entries[row, :, : self.lengths[row]]

    def tokens(self, row: int) -> Int[np.ndarray, " tokens"]:
        return self.entries(row)[TOKEN]

    def positions(self, row: int) -> Positions:
        return self.entries(row)[POS]

    def held(self, row: int) -> Columns:
        """Which tokens still have a cell in the window pool."""
        return self.entries(row)[WINDOW_CELL] >= 0

    def next_position(self, row: int) -> int:
        return self.lengths[row] and int(self._entries[row, POS, self.lengths[row] - 1]) + 1

    def is_true_prefix(self, row: int) -> bool:
        return self.prefixes[row] == self.lengths[row]

    def matches(self, tokens: list[int], variant: str | None = None) -> Int[np.ndarray, " rows"]:
        """For each row, how many of these tokens it holds as a true prefix, of that variant."""
        wanted = np.array(tokens[: max(self.prefixes)], np.int32)
        same = self._entries[:, TOKEN, : len(wanted)] == wanted
        if variant is not None:
            same &= (self.variants == variant)[:, None]
        return np.minimum(np.logical_and.accumulate(same, 1).sum(1), self.prefixes)

    def begins(self, row: int, other: int) -> bool:
        """Whether `other` holds the start of `row`, in the same cells."""
        if not 0 < (length := self.lengths[other]) <= self.lengths[row]:
            return False
        return self._entries[other, CELL, length - 1] == self._entries[row, CELL, length - 1]

    def append(self, row: int, tokens: list[int]) -> Entries:
        """Finds cells for tokens. The step that evaluates them writes the entries on the device."""
        start, count, first = self.lengths[row], len(tokens), self.next_position(row)
        if self.written[row] < start:
            self._edits.append(edits.Write(row, self._from(row, self.written[row])))
        new = self._entries[row, :, start : start + count]
        new[TOKEN], new[POS], new[WINDOW_CELL] = tokens, np.arange(first, first + count), 0
        for line, pool in enumerate(self.pools, CELL):
            new[line] = pool.take(count, int(self._entries[row, line, start - 1]) if start else -1)
        self.prefixes[row] += count * self.is_true_prefix(row)
        self.written[row] = self.lengths[row] = start + count
        return self._from(row, start)

    def settle(self, row: int, start: int, tokens: list[int]) -> None:
        """Of the entries set aside from `start` on, keeps those that these tokens have used."""
        self.truncate(row, start + len(tokens))
        self.tokens(row)[start:] = tokens

    def truncate(self, row: int, length: int) -> None:
        if self.lengths[row] > length:
            for line, pool in enumerate(self.pools, CELL):
                pool.release(self.entries(row)[line, length:])
            for counts in self.lengths, self.prefixes, self.written:
                counts[row] = min(counts[row], length)

    def share(self, source: int, row: int, count: int) -> None:
        """Leaves in `row` just the first `count` tokens of `source`, in the same cells."""
        if source == row or not count:
            self.truncate(row, count)
            return
        self._replace(row, self.entries(source)[:, :count], min(self.prefixes[source], count))
        self.variants[row] = self.variants[source]
        if self.recurrent:
            self._edits.append(edits.Fork(row, source))

    def move(self, row: int, pos: Positions) -> None:
        """Gives a row's tokens new positions, and drops those whose position is -1."""
        prefix = min(self.prefixes[row], common_prefix(pos, self.positions(row)))
        moved = self.entries(row)[:, pos >= 0]
        moved[POS] = pos[pos >= 0]
        self._replace(row, moved, prefix)

    def give_back(self, row: int, gone: Columns) -> None:
        """Frees cells of the window pool. The device goes on listing them, but reads none."""
        cells = self.entries(row)[WINDOW_CELL]
        self.pools[1].release(cells[gone])
        cells[gone] = -1

    def grow(self, window_cells: int) -> None:
        self.pools[1].grow(window_cells)
        self._edits.append(edits.Grow(window_cells))

    def contents(self, row: int, earlier: Iterable[int] = ()) -> edits.SwapOut:
        """Where a snapshot's parts lie. `earlier` rows add their recurrent states to it."""
        states = {self.lengths[each]: each for each in (*earlier, row) if self.recurrent}
        return edits.SwapOut(row, self.entries(row).copy(), self.prefixes[row], states)

    def swap_out(self, row: int) -> None:
        """Empties a row, and asks for a snapshot of it first."""
        self._edits.append(self.contents(row))
        self.truncate(row, 0)

    def swap_in(self, row: int, snapshot: "Snapshot", held: Columns) -> None:
        """Only the tokens that are `held` get cells in the window pool."""
        self.truncate(row, 0)
        self.lengths[row], self.prefixes[row] = len(snapshot.tokens), snapshot.prefix
        new = self.entries(row)
        new[TOKEN], new[POS], new[WINDOW_CELL] = snapshot.tokens, snapshot.pos, held - 1
        for line, pool in enumerate(self.pools, CELL):
            taking = held | (line == CELL)
            new[line, taking] = pool.take(int(taking.sum()), -1)
        self._edits.append(edits.SwapIn(row, new.copy(), snapshot))

    def take_edits(self) -> list[Edit]:
        taken, self._edits = self._edits, []
        return taken

    def _replace(self, row: int, new: Row, prefix: int) -> None:
        length = new.shape[1]
        both = min(length, self.written[row])
        differs = (new[:, :both] != self._entries[row, :, :both]).any(0)
        for line, pool in enumerate(self.pools, CELL):
            pool.hold(new[line])
        self.truncate(row, 0)
        self._entries[row, :, :length] = new
        self.lengths[row], self.prefixes[row] = length, prefix
        self.written[row] = int(differs.argmax()) if differs.any() else both

    def _from(self, row: int, start: int) -> Entries:
        entries = np.maximum(self.entries(row)[:, start:], 0)
        entries[0] = np.arange(start, self.lengths[row])
        return entries
