"""One sequence on the host: its cells, in the order of its row, and its recurrent states."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

Cells = Shaped[np.ndarray, "_cells _kv_heads _head_dim"]


class CellLayout(NamedTuple):
    """A cell's `size` numbers lie in equal groups, one a device, each padded at its end."""

    size: int
    groups: int
    shape: tuple[int, int]


class Snapshot(NamedTuple):
    pools: tuple[Cells, ...]  # all keys, then all values
    pos: Int[np.ndarray, " tokens"]
    tokens: Int[np.ndarray, " tokens"]
    prefix: int
    held: Bool[np.ndarray, " tokens"]  # the tokens whose cells a sliding-window layer's pool has
    states: Mapping[int, tuple[Float[np.ndarray, "..."], ...]]  # by how many tokens they sum up

    def head(self, count: int) -> "Snapshot":
        held = self.held[:count]
        pools = tuple(x[: count if len(x) == len(self.pos) else held.sum()] for x in self.pools)
        states = {length: own for length, own in self.states.items() if length <= count}
        rows = self.pos[:count], self.tokens[:count]
        return Snapshot(pools, *rows, min(self.prefix, count), held, states)

    def without(self, start: int, end: int) -> "Snapshot":
        """Drops some entries, and shifts the later ones down. Every cell must be held."""
        tokens, held, *pools = (
            np.delete(x, slice(start, end), axis=0) for x in (self.tokens, self.held, *self.pools)
        )
        pos, prefix = self.pos[: len(tokens)], min(self.prefix, start)
        return Snapshot(tuple(pools), pos, tokens, prefix, held, {})

    def regrouped(self, old: Sequence[CellLayout], new: Sequence[CellLayout]) -> "Snapshot":
        """With its cells laid out for another number of devices."""
        pools = (_regrouped(*each) for each in zip(self.pools, old, new, strict=True))
        return self._replace(pools=tuple(pools))


def _regrouped(cells: Cells, old: CellLayout, new: CellLayout) -> Cells:
    if old == new or (old.shape == new.shape and math.prod(old.shape) == old.size):
        return cells
    count = len(cells)
    groups = cells.reshape(count, old.groups, math.prod(old.shape) // old.groups)
    numbers = groups[..., : old.size // old.groups]
    numbers = numbers.reshape(count, new.groups, new.size // new.groups)
    spare = (math.prod(new.shape) - new.size) // new.groups
    return np.pad(numbers, [(0, 0), (0, 0), (0, spare)]).reshape(count, *new.shape)
