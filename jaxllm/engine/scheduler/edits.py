"""What the device must do, before the next step, for its KV cache to follow the host's table."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

if TYPE_CHECKING:
    from jaxllm.kv.snapshot import Snapshot

# For each token: its id, position, cell, and cell in the window pools (-1 if it has none there).
Row = Int[np.ndarray, "4 tokens"]
TOKEN, POS, CELL, WINDOW_CELL = range(4)

Entries = Int[np.ndarray, "4 tokens"]  # the same, with its column in place of its id


class Write(NamedTuple):
    row: int
    entries: Entries


class Fork(NamedTuple):
    """`row` takes the recurrent state of `source`."""

    row: int
    source: int


class SwapOut(NamedTuple):
    row: int
    entries: Row
    prefix: int
    states: dict[int, int]  # by length, the row that has the recurrent state


class SwapIn(NamedTuple):
    row: int
    entries: Row
    snapshot: "Snapshot"


class Grow(NamedTuple):
    window_cells: int


Edit = Write | Fork | SwapOut | SwapIn | Grow
