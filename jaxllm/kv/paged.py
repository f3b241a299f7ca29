"""The engine's KV cache. The host chooses its cells, so a step touches only its own entries."""

from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm import pytrees
from jaxllm.kernels.interface import Placement
from jaxllm.kv.cache import KVCache, Pools

# For each token: its column in its row, its position, its cell, and its cell in the window pools.
Entries = Int[Array, "4 tokens"]


class PagedCache(pytrees.PyTreeNode):
    """Only the host knows how long a row is. Whatever lies past its end is never read."""

    keys: Pools
    values: Pools
    states: tuple[Float[Array, "rows ..."], ...]
    pos: Int[Array, "rows context"]
    cells: Int[Array, "rows context"]
    window_cells: Int[Array, "rows context"] | None  # if sliding-window layers have their own
    hidden: Float[Array, "cells hidden"] | None = None  # the last layer's output, for drafts

    def listing(self, seq: Int[Array, " tokens"], entries: Entries) -> "PagedCache":
        """With these entries in their rows. A `seq` of -1 marks padding."""
        column, *new = entries
        place = jnp.where(seq >= 0, seq, len(self.cells)), column
        pos, cells, window_cells = (
            None if rows is None else rows.at[place].set(values, mode="drop")
            for rows, values in zip((self.pos, self.cells, self.window_cells), new, strict=True)
        )
        return self.replace(pos=pos, cells=cells, window_cells=window_cells)

    def placements(
        self, seq: Int[Array, " tokens"], column: Int[Array, " tokens"]
    ) -> tuple[Placement, Placement | None]:
        """For the layers that see a whole row, and for those with a sliding window."""
        at = Placement(self.cells, self.pos, seq, column, (seq >= 0).sum(dtype=jnp.int32))
        return at, None if self.window_cells is None else at._replace(cells=self.window_cells)


Cache = TypeVar("Cache", KVCache, PagedCache)  # the layers use only its pools and states
