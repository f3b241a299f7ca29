"""A model as a pytree."""

from typing import Any, NamedTuple

import jax
from flax import struct
from jaxtyping import Array, Float

from jaxllm.kernels import Kernels
from jaxllm.kernels.cells import DTYPES, stored_size
from jaxllm.kv.cache import KVCache, checked_cache_type
from jaxllm.models.config import ModelConfig, Rope


class Weights(NamedTuple):
    """Of one linear layer or norm."""

    weight: Any  # a Matrix, or a norm's Float[Array, " size"]
    bias: Float[Array, " size"] | None = None
    adapter: tuple[Any, Any] | None = None  # LoRA's two small matrices, down and up


Block = dict[str, Weights]  # by the names in ModelConfig.tensor_shapes


class Model(struct.PyTreeNode):
    ends: Block  # what stands outside the layers: embedding, positions, final_norm, head
    layers: tuple[Block, ...]
    ropes: tuple[Float[Array, "positions _"], ...]  # a table for each of `distinct_ropes`
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)

    @property
    def positions(self) -> int:
        """How many positions the model was loaded for."""
        return self.ropes[0].shape[0]

    @property
    def nbytes(self) -> int:
        """Of the weights."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves((self.ends, self.layers)))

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
        cache_type = checked_cache_type(cache_type or self.kernels.cache_type)
        context = context or self.positions
        head_size = stored_size(self.config.head_dim, cache_type)
        kv_heads, head_dim = self.kernels.cell_shape(self.config.kv_heads, head_size)
        return KVCache.empty(
            layers=len(self.layers),
            kv_heads=kv_heads,
            head_dim=head_dim,
            sequences=sequences,
            context=context,
            cells=cells or sequences * context,
            dtype=DTYPES[cache_type],
            page_size=page_size or self.kernels.page_size,
            pool_sharding=self.kernels.sharding("heads"),
            row_sharding=self.kernels.sharding(),
        )


def distinct_ropes(config: ModelConfig) -> list[Rope | None]:
    return list(dict.fromkeys(layer.rope for layer in config.layers))
