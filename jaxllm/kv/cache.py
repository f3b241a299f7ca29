"""The KV cache: a pool of cells, and for each sequence a row that lists its own."""

import jax.numpy as jnp
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm import pytrees
from jaxllm.display import brief
from jaxllm.errors import InputError
from jaxllm.kernels.cells import DTYPES

Pools = tuple[Shaped[Array, "_cells _kv_heads _head_dim"], ...]  # one for each layer that attends


def checked_cache_type(name: str) -> str:
    if name not in DTYPES:
        raise InputError(f"cache_type must be one of {', '.join(DTYPES)}, not {name!r}")
    return name


class KVCache(pytrees.PyTreeNode):
    """Cells are only storage. Order, positions and tokens live in the rows, -1 past their end.

    Keys are stored before rotation, so a cell can stand at different positions in different rows.
    """

    keys: Pools
    values: Pools
    cells: Int[Array, "sequences context"]
    pos: Int[Array, "sequences context"]
    tokens: Int[Array, "sequences context"]
    # How many leading entries of each row are what evaluating its tokens afresh would give.
    prefix: Int[Array, " sequences"]
    users: Int[Array, " cells"]  # how many row entries name each cell; a free cell has none
    page_size: int = pytrees.field(pytree_node=False)
    # One for each recurrent layer, as of the first `state_lengths` entries of each row.
    states: tuple[Float[Array, "sequences ..."], ...] = ()
    state_lengths: Int[Array, " sequences"] | None = None
    state_kind: str = pytrees.field(default="", pytree_node=False)  # of layer, for errors to name

    def __repr__(self) -> str:
        pools = {"layers": len(self.keys), "keys": next(iter(self.keys), None)}
        return brief(self, tokens=self.tokens, **pools, states=len(self.states) or None)

    @classmethod
    def empty(
        cls,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        sequences: int,
        context: int,
        cells: int,
        dtype: DTypeLike = jnp.float16,
        page_size: int = 16,
        pool_sharding: Sharding | None = None,
        row_sharding: Sharding | None = None,
    ) -> "KVCache":
        for name, size in {"sequences": sequences, "context": context, "cells": cells}.items():
            if size < 1:
                raise InputError(f"a cache's {name} must be at least 1, not {size}")

        def pools() -> Pools:
            shape = cells, kv_heads, head_dim
            return tuple(jnp.zeros(shape, dtype, device=pool_sharding) for _ in range(layers))

        def rows() -> Int[Array, "sequences context"]:
            return jnp.full((sequences, context), -1, jnp.int32, device=row_sharding)

        prefix, users = (jnp.zeros(n, jnp.int32, device=row_sharding) for n in (sequences, cells))
        return cls(pools(), pools(), rows(), rows(), rows(), prefix, users, page_size)

    @property
    def sequences(self) -> int:
        return self.cells.shape[0]

    @property
    def context(self) -> int:
        return self.cells.shape[1]

    @property
    def lengths(self) -> Int[Array, " sequences"]:
        return (self.cells >= 0).sum(1, dtype=jnp.int32)

    @property
    def next_positions(self) -> Int[Array, " sequences"]:
        """One past the position of each row's last token."""
        return self.pos[jnp.arange(self.sequences), jnp.maximum(self.lengths - 1, 0)] + 1

    @property
    def free_cells(self) -> Int[Array, ""]:
        return (self.users == 0).sum(dtype=jnp.int32)
