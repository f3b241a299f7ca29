"""Grouped-query attention over the KV cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.interface import AttentionParams, Heads
from jaxllm.kernels.interface.layers import Activated, Inputs
from jaxllm.models.layers.kind import Mixer, Tensors, linear, norm
from jaxllm.models.layers.ops import LayerWeights, MixerOps, Projected, Weights
from jaxllm.models.rope import Rope

_NEWER = ("norm_across_heads", "value_norm", "keys_as_values", "sinks", "query_growth")


class QueryGrowth(NamedTuple):
    """Queries are scaled by `1 + beta * log(1 + position // period)`, to stay sharp at length."""

    beta: float
    period: int

    def apply(self, ops: MixerOps, q: Float[Array, "tokens heads head_dim"]) -> Array:
        periods = ops.at.pos[ops.at.seq, ops.at.column] // self.period
        log = ops.activate("log", 1 + periods[:, None].astype(jnp.float32))
        return ops.multiply_add(q, ops.multiply_add(log, self.beta, 1.0)[:, None], 0.0)


@dataclass(frozen=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    cap: float | None = None  # scores are squashed to within this, by tanh
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMS norm over each head of Q and K
    norm_across_heads: bool = False  # that norm is over all the heads together
    value_norm: bool = False  # an RMS norm, with no weights, over each head of V
    keys_as_values: bool = False  # one matrix gives both, before their norms
    gated: bool = False  # each head of Q is followed by a gate on that head's output
    sinks: bool = False  # each head has a learned score that takes its share of the softmax
    query_growth: QueryGrowth | None = None
    source: int | None = None

    @property
    def state(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_dim)

    @property
    def _projections(self) -> dict[str, int]:
        """How many heads each has."""
        own = () if self.source is not None else ("key", "value")[: 2 - self.keys_as_values]
        return {"query": self.heads * (1 + self.gated)} | dict.fromkeys(own, self.kv_heads)

    def tensors(self, hidden: int) -> Tensors:
        tensors: Tensors = {}
        for name, heads in self._projections.items():
            tensors |= linear(name, heads * self.head_dim, hidden, bias=self.qkv_bias)
        tensors |= linear("output", hidden, self.heads * self.head_dim, bias=self.output_bias)
        for name, heads in self._projections.items():
            if self.qk_norm and name != "value":
                size = self.head_dim * (heads if self.norm_across_heads else 1)
                tensors |= norm(f"{name}_norm", size)
        return tensors | (norm("sinks", self.heads) if self.sinks else {})

    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Projected, Any]:
        def by_head(y: Array, norm: Weights | None) -> Float[Array, "tokens _ head_dim"]:
            if norm and self.norm_across_heads:
                y, norm = ops.norm(y, norm), None
            y = y.reshape(len(y), -1, self.head_dim)
            return ops.norm(y, norm) if norm else y

        q, *kv = ops.linears(x, [weights[name] for name in self._projections])
        if self.gated:
            q, gate = jnp.unstack(q.reshape(len(q), self.heads, 2, self.head_dim), axis=2)
        q = by_head(q, weights.get("query_norm"))
        k = v = q[:0, : self.kv_heads]  # nothing to write, if the pools are another layer's
        if kv:
            k = by_head(kv[0], weights.get("key_norm"))
            v = by_head(kv[-1], Weights(jnp.ones(self.head_dim)) if self.value_norm else None)
        if self.query_growth:
            q = self.query_growth.apply(ops, q)
        params = AttentionParams(ops.rope, self.scale, self.window, self.cap)
        if self.sinks:
            params = params._replace(sinks=weights["sinks"].weight)
        mixed, state = ops.attend(q, k, v, state, params)
        y: Inputs = mixed.reshape(len(q), -1)
        if self.gated:
            y = Activated("sigmoid", gate.reshape(len(q), -1), mixed.reshape(len(q), -1))
        return Projected(y, weights["output"]), state

    def multiplications(self, tokens: int) -> int:
        pairs = sum(min(seen, self.window or seen) for seen in range(1, tokens + 1))
        return 2 * pairs * self.heads * self.head_dim

    def canonical(self) -> dict[str, Any]:
        sizes = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        flags = {"qkv_bias": self.qkv_bias, "output_bias": self.output_bias}
        scores = {"attention_scale": self.scale, "attention_cap": self.cap, "qk_norm": self.qk_norm}
        rope = self.rope and self.rope.canonical()
        newer = {name: getattr(self, name) for name in _NEWER} | {"output_gate": self.gated}
        given = {name: value for name, value in newer.items() if value not in (None, False)}
        source = {} if self.source is None else {"source": self.source}
        return sizes | flags | scores | {"rope": rope, "window": self.window} | given | source
