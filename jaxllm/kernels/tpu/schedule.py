"""Cutting a step's tokens into pieces of work, in a table that a Pallas kernel reads.

Every layer asks for the same tables, so XLA computes each once in a step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxllm.kernels.interface import Count, Placement


class Visits(NamedTuple):
    """Each visit multiplies one tile of rows by one matrix. Together they write every row once."""

    tile: Int[Array, " visits"]
    matrix: Int[Array, " visits"]
    start: Int[Array, " visits"]  # the rows that it writes
    end: Int[Array, " visits"]
    real_start: Int[Array, " visits"]  # those of them that are not padding
    real_end: Int[Array, " visits"]


def visits(bounds: Int[Array, " matrices+1"], tokens: int, rows: int) -> Visits:
    """Cuts the tokens wherever a tile of `rows` ends, and wherever the matrix changes."""
    bounds = jnp.asarray(bounds, jnp.int32)
    changes, tiles = bounds[1:-1], jnp.arange(0, tokens, rows, dtype=jnp.int32)
    start = jnp.sort(jnp.concatenate([tiles, changes])) if len(changes) else tiles
    end = jnp.append(start[1:], jnp.int32(tokens))
    return Visits(
        tile=jnp.minimum(start // rows, len(tiles) - 1),
        matrix=(changes <= start[:, None]).sum(1, dtype=jnp.int32),
        start=start,
        end=end,
        real_start=jnp.maximum(start, bounds[0]),
        real_end=jnp.minimum(end, bounds[-1]),
    )


class Pieces(NamedTuple):
    """Each piece is some neighbouring queries, of one tile and one sequence.

    It reads its row's keys one block in each turn, and the turns are numbered through all pieces.
    """

    start: Int[Array, " tokens"]  # its first token
    seq: Int[Array, " tokens"]
    low: Int[Array, " tokens"]  # the first block that it reads
    length: Int[Array, " tokens"]  # of the row, up to its last token
    plain: Int[Array, " tokens"]  # how much of that has positions 0, 1, 2 and so on
    turn: Int[Array, " tokens+2"]  # its first; after the last piece, the number of turns


def alone(at: Placement) -> Bool[Array, " tokens"]:
    """The real tokens with no neighbour from their own sequence, as when decoding."""
    token = jnp.arange(len(at.seq))
    return _opens_run(at) & (_run_ends(at) == token + 1) & (token < at.real)


def pieces(
    at: Placement, taken: Bool[Array, " tokens"], tile: int, block: int, window: int | None
) -> tuple[Pieces, Count]:
    """Cuts the runs of tokens that are `taken` into pieces, and counts them."""
    token, columns = jnp.arange(len(taken), dtype=jnp.int32), jnp.arange(at.pos.shape[1])
    opens = taken & (_opens_run(at) | (token % tile == 0))
    start, count = jnp.sort(jnp.where(opens, token, len(token) - 1)), opens.sum(dtype=jnp.int32)
    end = jnp.minimum(_run_ends(at)[start], start // tile * tile + tile)
    seq, length = at.seq[start], jnp.where(token < count, at.column[end - 1] + 1, 0)
    low = jnp.maximum(at.column[start] - window + 1, 0) // block if window else 0 * start
    plain = jnp.where(at.pos == columns, len(columns), columns).min(1).astype(jnp.int32)
    blocks = jnp.where(token < count, -(-length // block) - low, 0)
    turn = jnp.pad(blocks, 1).cumsum(dtype=jnp.int32)
    return Pieces(start, seq, low, length, jnp.minimum(plain[seq], length), turn), count


def _opens_run(at: Placement) -> Bool[Array, " tokens"]:
    return (jnp.roll(at.seq, 1) != at.seq) | (jnp.arange(len(at.seq)) == 0)


def _run_ends(at: Placement) -> Int[Array, " tokens"]:
    """For each real token, where the neighbours from its own sequence end."""
    after = jnp.arange(1, len(at.seq) + 1, dtype=jnp.int32)
    last = (jnp.roll(at.seq, -1) != at.seq) | (after >= at.real)
    return lax.cummin(jnp.where(last, after, len(after)), reverse=True)
