"""A model as a pytree."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxllm.kernels import Kernels
from jaxllm.kernels.cells import DTYPES, stored_size
from jaxllm.kv.cache import KVCache, checked_cache_type
from jaxllm.models.config import ModelConfig
from jaxllm.models.layers.ops import LayerWeights, Weights


class Model(struct.PyTreeNode):
    embedding: Weights
    position_embedding: Weights | None
    layers: tuple[LayerWeights, ...]
    final_norm: Weights
    head: Weights | None  # None if it is tied to the embedding
    ropes: tuple[Float[Array, "positions _"], ...]  # a table for each of `config.ropes`
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)
    others: LayerWeights = struct.field(default_factory=dict)  # any more, outside the layers

    @property
    def positions(self) -> int:
        """How many positions the model was loaded for."""
        return self.ropes[0].shape[0]

    @property
    def nbytes(self) -> int:
        """Of the weights."""
        return _bytes(self) - _bytes(self.ropes)

    def bytes_read(self, tokens: int) -> float:
        """Of the weights, by one step: an embedding that is only looked up does not count."""
        specs = self.config.tensors()
        owners = {"": self.others} | {f"layers.{i}.": x for i, x in enumerate(self.layers)}
        return _bytes(self.head or self.embedding) + sum(
            _bytes(weights) * (1 - (1 - specs[f"{prefix}{name}.weight"].share) ** tokens)
            for prefix, owner in owners.items()
            for name, weights in owner.items()
        )

    def new_cache(
        self,
        sequences: int = 1,
        *,
        context: int | None = None,
        cells: int | None = None,
        cache_type: str | None = None,
        page_size: int | None = None,
    ) -> KVCache:
        """An empty cache. By default each sequence can fill the model's loaded context."""
        kernels, context = self.kernels, context or self.positions
        cache_type = checked_cache_type(cache_type or kernels.cache_type)
        cells, whole = cells or sequences * context, kernels.sharding()
        sizes = {"sequences": sequences, "context": context, "cells": cells}
        sizes["page_size"] = page_size or kernels.page_size
        rows = KVCache.empty(layers=0, kv_heads=0, head_dim=0, row_sharding=whole, **sizes)  # type: ignore[arg-type]

        def pool(kv_heads: int, head_dim: int) -> Array:
            shape = cells, *kernels.cell_shape(kv_heads, stored_size(head_dim, cache_type))
            return jnp.zeros(shape, DTYPES[cache_type], device=kernels.sharding("heads"))

        keys = tuple(pool(x.kv_heads, x.head_dim) for x in self.config.cell_heads)
        values = tuple(pool(x.kv_heads, x.value_dim) for x in self.config.cell_heads)
        states = tuple(
            jnp.zeros((sequences, *shape), jnp.float32, device=kernels.sharding(part))
            for shape, part in self.config.sequence_states
        )
        lengths = jnp.zeros_like(rows.prefix) if states else None
        return rows.replace(keys=keys, values=values, states=states, state_lengths=lengths)


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
