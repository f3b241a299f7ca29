"""Multi-head latent attention: all heads' keys and values are projections of one short vector.

Only that latent is cached, after a rope key that the heads share. The projections are never
applied to it. Each head's key matrix is applied to its query, and its value matrix to its weighted
mean of latents. That rounds otherwise than expanding the latents would, so prefill does it too.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.interface import AttentionParams, Heads
from jaxllm.kernels.interface.layers import Inputs
from jaxllm.models.layers.kind import Mixer, Tensors, linear, norm
from jaxllm.models.layers.ops import LayerWeights, MixerOps, Ops, Projected, Weights
from jaxllm.models.rope import Rope

_NORM_EPS = 1e-6  # of the two inner norms, whatever the model's other norms take


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    heads: int
    rank: int  # the size of the latent
    query_rank: int | None  # queries pass through a latent of their own
    key_dim: int  # of a head, apart from the rope key
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool = True  # the matrices were trained for a rope that rotates (2j, 2j + 1)
    bias: bool = False

    @property
    def state(self) -> Heads:
        return Heads(self.heads, 1, self.rope.dims + self.rank, latent=True)

    def tensors(self, hidden: int) -> Tensors:
        queries = self.heads * (self.key_dim + self.rope.dims)
        if self.query_rank:
            tensors = linear("query_down", self.query_rank, hidden, bias=self.bias)
            tensors |= norm("query_norm", self.query_rank)
            tensors |= linear("query_up", queries, self.query_rank)
        else:
            tensors = linear("query", queries, hidden)
        tensors |= linear("latent", self.rank + self.rope.dims, hidden, bias=self.bias)
        tensors |= norm("latent_norm", self.rank)
        tensors |= linear("absorbed_keys", self.heads, self.rank, self.key_dim)
        tensors |= linear("absorbed_values", self.heads, self.value_dim, self.rank)
        return tensors | linear("output", hidden, self.heads * self.value_dim, bias=self.bias)

    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Projected, Any]:
        ops = replace(ops, norm_eps=_NORM_EPS)
        first = weights["query_down" if self.query_rank else "query"]
        q, compressed = ops.linears(x, [first, weights["latent"]])
        if self.query_rank:
            q = ops.linear(ops.normed(q, weights["query_norm"]), weights["query_up"])
        q, q_rope = jnp.split(q.reshape(len(q), self.heads, -1), [self.key_dim], axis=2)
        latent, k_rope = jnp.split(compressed, [self.rank], axis=1)

        q = self._joined(q_rope, _by_head(ops, q, weights["absorbed_keys"]))
        k = self._joined(k_rope, ops.norm(latent, weights["latent_norm"]))[:, None]
        mixed, state = ops.attend(q, k, k[..., :0], state, AttentionParams(ops.rope, self.scale))
        y = _by_head(ops, mixed[..., self.rope.dims :], weights["absorbed_values"])
        return Projected(y.reshape(len(y), -1), weights["output"]), state

    def _joined(self, turning: Float[Array, "... dims"], still: Float[Array, "... rank"]) -> Array:
        """A query or key as the kernels rotate it: in halves, and at its start."""
        halves = (turning[..., ::2], turning[..., 1::2]) if self.interleaved else (turning,)
        return jnp.concatenate([*halves, still], axis=-1)

    def multiplications(self, tokens: int) -> int:
        return tokens * (tokens + 1) // 2 * self.heads * (2 * self.rank + self.rope.dims)

    def canonical(self) -> dict[str, Any]:
        return {"latent_attention": asdict(self) | {"rope": self.rope.canonical()}}


def _by_head(
    ops: Ops, x: Float[Array, "tokens heads inputs"], stack: Weights
) -> Float[Array, "tokens heads outputs"]:
    """Multiplies each head by its own matrix. The real tokens are packed head after head."""
    tokens, heads, _ = x.shape
    bounds = jnp.arange(heads + 1, dtype=jnp.int32) * ops.real
    head, token = jnp.divmod(jnp.arange(heads * tokens), jnp.maximum(ops.real, 1))
    y = replace(ops, bounds=bounds).linear(x.at[token, head].get(mode="clip"), stack)
    place = jnp.arange(tokens)[:, None]
    return jnp.where(place[..., None] < ops.real, y[bounds[:-1] + place], 0)
