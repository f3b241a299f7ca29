"""Brings attention its blocks of keys, values and rope angles, ahead of their use.

All the sequences of a step share one pipeline. While a block is summed, the next is being copied,
and so is the list of cells of the one after that, whichever sequences they belong to.

Nearly every row has the positions 0, 1, 2 and so on, so those angles are copied once and stay
resident. Only a block with other positions, or past the resident ones, brings its own.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import Placement, Pool
from jaxllm.kernels.tpu import copies
from jaxllm.kernels.tpu.copies import Route
from jaxllm.kernels.tpu.pallas import LANES, Ref, padded
from jaxllm.kernels.tpu.schedule import Pieces

BLOCK = 256
RESIDENT_BYTES = 8 << 20


class Buffers(NamedTuple):
    """Even and odd turns each have a slot of one block. The resident angles follow the two."""

    keys: Ref
    values: Ref
    angles: Ref
    lists: list[Ref]  # one block's cells, and its positions
    arrivals: Ref  # semaphores: a row for each slot, then one for the lists and resident angles


class Sources(NamedTuple):
    """What stays in the chip's memory."""

    keys: Pool
    values: Pool
    rope: Float[Array, "positions _ 128"]
    lists: list[Int[Array, "sequences blocks 1 256"]]  # of cells and of positions, both `marked`

    @classmethod
    def of(cls, keys: Pool, values: Pool, rope: Array, at: Placement) -> Self:
        def listed(rows: Array, source: Array) -> Array:
            blocks = padded(rows, 1, BLOCK).reshape(len(rows), -1, 1, BLOCK)
            return copies.marked(blocks, len(source))

        rope = padded(rope, 1, LANES) if rope.size else jnp.zeros((1, LANES), jnp.float32)
        rope = rope.reshape(len(rope), -1, LANES)
        return cls(keys, values, rope, [listed(at.cells, keys), listed(at.pos, rope)])

    @property
    def room(self) -> int:
        """For how many positions' angles."""
        positions, rows, _ = self.rope.shape
        return min(RESIDENT_BYTES // (rows * LANES * 4), positions, self.lists[0].shape[1] * BLOCK)

    def resident(self, pieces: Pieces) -> Int[Array, "2"]:
        """The first position whose angles some piece will find resident, and how many follow."""
        first = pieces.low.min(where=pieces.length > 0, initial=self.room // BLOCK) * BLOCK
        return jnp.stack([first, jnp.minimum(pieces.plain.max(), self.room) - first])

    def buffers(self) -> Buffers:
        cells = tpu.VMEM((2 * BLOCK, *self.keys.shape[1:]), self.keys.dtype)
        slots = 2 + pl.cdiv(self.room, BLOCK)
        return Buffers(
            cells,
            cells,
            tpu.VMEM((slots * BLOCK, *self.rope.shape[1:]), jnp.float32),
            [tpu.SMEM((1, BLOCK), jnp.int32)] * 2,
            tpu.SemaphoreType.DMA((3, 3)),
        )


class _Turn(NamedTuple):
    seq: Array
    block: Array
    slot: Array
    entries: Array  # how many of the block's are in the row
    resident: Array  # whether its angles are


class Pipeline(NamedTuple):
    """The pipeline, as one piece of the step sees it from inside the kernel."""

    sources: Sources
    buffers: Buffers
    pieces: Pieces
    resident: Ref
    piece: Array
    rotated: bool

    def for_each_block(self, use: Callable[[Array, Array, Array, Array], None]) -> None:
        """Calls `use` with each block's first column, and its keys, values and angles as rows."""
        turns = self.pieces.turn
        total, first, count = turns[turns.shape[0] - 1], self.resident[0], self.resident[1]
        routes = [Route(self.sources.rope, self.buffers.angles, self.buffers.arrivals.at[2, 2])]

        def advance(turn: Array, _: None) -> None:
            pl.when((turn >= -1) & (turn + 1 < total))(lambda: self._fetch(turn + 1))
            pl.when(turn + 2 < total)(lambda: self._list(turn + 2))
            if self.rotated:
                pl.when(turn == -2)(lambda: copies.start(routes, first, 2 * BLOCK + first, count))
                pl.when(turn == 0)(lambda: copies.wait(routes, 2 * BLOCK + first, count))
            pl.when(turn >= 0)(lambda: use(*self._receive(turn)))

        # The first piece begins two turns early, to fill the pipeline.
        start = jnp.where(self.piece == 0, -2, turns[self.piece])
        lax.fori_loop(start, turns[self.piece + 1], advance, None)

    def _list(self, turn: Array) -> None:
        for copy in self._list_copies(self._find(turn)):
            copy.start()

    def _fetch(self, turn: Array) -> None:
        at = self._find(turn)
        for copy in self._list_copies(at):
            copy.wait()
        for table, (routes, count) in zip(self.buffers.lists, self._cargo(at), strict=False):
            copies.gather(routes, table, at.slot * BLOCK, count)

    def _receive(self, turn: Array) -> tuple[Array, Array, Array, Array]:
        at = self._find(turn)
        for routes, count in self._cargo(at):
            copies.wait(routes, at.slot * BLOCK, count)
        slots = at.slot, at.slot, jnp.where(at.resident, 2 + at.block, at.slot)
        k, v, angles = (
            buffer[pl.ds(slot * BLOCK, BLOCK)].reshape(BLOCK, -1).astype(jnp.float32)
            for buffer, slot in zip(self.buffers[:3], slots, strict=True)
        )
        return at.block * BLOCK, k, v, angles

    def _find(self, turn: Array) -> _Turn:
        """Of this piece or one of the next two, since every piece has at least one turn."""
        pieces, piece = self.pieces, self.piece
        piece += sum((turn >= pieces.turn[piece + n]).astype(jnp.int32) for n in (1, 2))
        block = pieces.low[piece] + turn - pieces.turn[piece]
        end = jnp.minimum(block * BLOCK + BLOCK, pieces.length[piece])
        resident = end <= jnp.minimum(pieces.plain[piece], self.sources.room)
        return _Turn(pieces.seq[piece], block, turn % 2, end - block * BLOCK, resident)

    def _list_copies(self, at: _Turn) -> list[Ref]:
        pairs = enumerate(zip(self.sources.lists, self.buffers.lists, strict=True))
        return [
            tpu.make_async_copy(rows.at[at.seq, at.block], table, self.buffers.arrivals.at[2, i])
            for i, (rows, table) in pairs
        ]

    def _cargo(self, at: _Turn) -> list[tuple[list[Route], Array]]:
        """What a turn copies by its list of cells, then of positions, and how many entries."""
        keys, values, angles = (
            Route(self.sources[i], self.buffers[i], self.buffers.arrivals.at[at.slot, i])
            for i in range(3)
        )
        cargo = [([keys, values], at.entries), ([angles], jnp.where(at.resident, 0, at.entries))]
        return cargo if self.rotated else cargo[:1]
