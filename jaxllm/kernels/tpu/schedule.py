"""Cutting a step's tokens into pieces of work, in a table that a Pallas kernel reads.

Every layer asks for the same tables, so XLA computes each once in a step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxllm.kernels.interface import Placement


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


def run_ends(at: Placement) -> Int[Array, " tokens"]:
    """For each real token, where the neighbours from its own sequence end."""
    after = jnp.arange(1, len(at.seq) + 1, dtype=jnp.int32)
    last = (jnp.roll(at.seq, -1) != at.seq) | (after >= at.real)
    return lax.cummin(jnp.where(last, after, len(after)), reverse=True)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
