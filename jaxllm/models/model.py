"""A model as a pytree."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxllm import pytrees
from jaxllm.display import brief
from jaxllm.kernels import Kernels
from jaxllm.kernels.cells import DTYPES, stored_size
from jaxllm.kv import memory
from jaxllm.kv.cache import KVCache, checked_cache_type
from jaxllm.kv.paged import PagedCache
from jaxllm.models import adapters, edits, parameters, points
from jaxllm.models.config import ModelConfig
from jaxllm.models.edits import Edits
from jaxllm.models.layers.kind import SequenceState
from jaxllm.models.layers.ops import LayerWeights, Weights


class Model(pytrees.PyTreeNode):
    embedding: Weights
    position_embedding: Weights | None
    layers: tuple[LayerWeights, ...]
    final_norm: Weights
    head: Weights | None  # None if it is tied to the embedding
    ropes: tuple[Float[Array, "positions _"], ...]  # a table for each of `config.ropes`
    config: ModelConfig = pytrees.field(pytree_node=False)
    kernels: Kernels = pytrees.field(pytree_node=False)
    others: LayerWeights = pytrees.field(default_factory=dict)  # any more, outside the layers
    cache_type: str | None = pytrees.field(default=None, pytree_node=False)  # else the kernels'
    edits: Edits = pytrees.field(default_factory=dict)
    adapters: Int[Array, " sequences"] | None = None  # which each takes, of the weights' stacks

    def __repr__(self) -> str:
        edits = list(self.edits) or None
        return brief(self, config=self.config, kernels=self.kernels.name, edits=edits)

    def params(self, *patterns: str) -> dict[str, Array]:
        """The weights in float32, by name: all of them, or those that match, as "layers.0.*" does.

        Matrices are [outputs, inputs]. Quantized ones cannot be trained, and are left out.
        """
        return parameters.read(self, patterns)

    def with_params(self, params: Mapping[str, ArrayLike]) -> "Model":
        """A model with some or all of `params()` replaced, and rounded to the stored types.

        It is pure and keeps every shape, so programs compiled for this model run that one too.
        Gradients pass straight through the rounding.
        """
        return parameters.replaced(self, params)

    def with_lora(self, *patterns: str, rank: int = 8, seed: int = 0) -> "Model":
        """A model with a new adapter, which changes nothing until `params("*.lora_*")` are trained.

        It goes on the matrices that match, by default all in the layers but routers and stacks.
        """
        return adapters.attach(self, adapters.fresh(self, patterns, rank, seed))

    def with_edits(self, functions: Mapping[str, Callable[..., Array]]) -> "Model":
        """A model in which a function replaces the value at each of these `points`.

        A function takes and returns one token's vector, and gets `position` if it has such an
        argument. It is traced now. Arrays that it captured are data, so they have gradients, and
        other values of them compile nothing.

        >>> steered = model.with_edits({"layers.0.residual": lambda x: x + 0.5})
        >>> silenced = model.with_edits({"layers.*.ffn": lambda x, position: x * (position != 2)})
        """
        return self.replace(edits=edits.appended(self.config, self.edits, functions))

    @property
    def points(self) -> list[str]:
        """The names that `jaxllm.activations` takes, in the order of the forward pass."""
        return list(points.listed(self.config))

    @property
    def positions(self) -> int:
        """How many positions the model was loaded for."""
        return self.ropes[0].shape[0]

    @property
    def nbytes(self) -> int:
        """Of the weights."""
        return _bytes(self) - _bytes((self.ropes, self.edits))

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
        cache_type = checked_cache_type(cache_type or self.cache_type or kernels.cache_type)
        cells, whole = cells or sequences * context, kernels.sharding()
        sizes = {"sequences": sequences, "context": context, "cells": cells}
        sizes["page_size"] = page_size or kernels.page_size
        rows = KVCache.empty(layers=0, kv_heads=0, head_dim=0, row_sharding=whole, **sizes)  # type: ignore[arg-type]
        contents = self._contents(sequences, cache_type, cells)
        kinds = (type(mixer).__name__ for mixer in self.config.owners(SequenceState).values())
        lengths = jnp.zeros_like(rows.prefix) if contents["states"] else None
        return rows.replace(**contents, state_lengths=lengths, state_kind=next(kinds, ""))

    def paged_cache(
        self, rows: int, cache_type: str, cells: int, window_cells: int = 0
    ) -> PagedCache:
        """The engine's cache. With `window_cells`, sliding-window layers have smaller pools."""

        def lists() -> Array:
            return memory.zeros((rows, self.positions), jnp.int32, self.kernels.sharding())

        contents = self._contents(rows, cache_type, cells, window_cells)
        windows = lists() if window_cells else None
        return PagedCache(**contents, pos=lists(), cells=lists(), window_cells=windows)

    def _contents(
        self, rows: int, cache_type: str, cells: int, window_cells: int = 0
    ) -> dict[str, Any]:
        config, kernels = self.config, self.kernels

        def pool(kv_heads: int, head_dim: int, window: int | None) -> Array:
            cell = kernels.cell_shape(kv_heads, stored_size(head_dim, cache_type))
            shape = (window and window_cells) or cells, *cell
            return memory.zeros(shape, DTYPES[cache_type], kernels.sharding("heads"))

        pools = list(zip(config.cell_heads, config.cell_windows, strict=True))
        return {
            "keys": tuple(pool(x.kv_heads, x.head_dim, window) for x, window in pools),
            "values": tuple(pool(x.kv_heads, x.value_dim, window) for x, window in pools),
            "states": tuple(
                memory.zeros((rows, *shape), jnp.float32, kernels.sharding(part))
                for shape, part in config.sequence_states
            ),
        }


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
