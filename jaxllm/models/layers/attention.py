"""Grouped-query attention over the KV cache."""

from dataclasses import dataclass
from typing import Any

from jaxllm.kernels.interface import AttentionParams, Heads
from jaxllm.kernels.interface.layers import Inputs
from jaxllm.models.layers.kind import Mixer, Tensors, linear, norm
from jaxllm.models.layers.ops import LayerWeights, MixerOps, Projected
from jaxllm.models.rope import Rope


@dataclass(frozen=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # a token sees this many tokens of its row, itself included
    cap: float | None = None  # scores are squashed to within this, by tanh
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMS norm over each head of Q and K

    @property
    def state(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_dim)

    def tensors(self, hidden: int) -> Tensors:
        tensors = linear("query", self.heads * self.head_dim, hidden, bias=self.qkv_bias)
        tensors |= linear("key", self.kv_heads * self.head_dim, hidden, bias=self.qkv_bias)
        tensors |= linear("value", self.kv_heads * self.head_dim, hidden, bias=self.qkv_bias)
        tensors |= linear("output", hidden, self.heads * self.head_dim, bias=self.output_bias)
        if self.qk_norm:
            tensors |= norm("query_norm", self.head_dim) | norm("key_norm", self.head_dim)
        return tensors

    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Projected, Any]:
        projected = ops.linears(x, [weights["query"], weights["key"], weights["value"]])
        q, k, v = (y.reshape(len(y), -1, self.head_dim) for y in projected)
        if self.qk_norm:
            q, k = ops.norm(q, weights["query_norm"]), ops.norm(k, weights["key_norm"])
        params = AttentionParams(ops.rope, self.scale, self.window, self.cap)
        mixed, state = ops.attend(q, k, v, state, params)
        return Projected(mixed.reshape(len(q), -1), weights["output"]), state

    def multiplications(self, tokens: int) -> int:
        pairs = sum(min(seen, self.window or seen) for seen in range(1, tokens + 1))
        return 2 * pairs * self.heads * self.head_dim

    def canonical(self) -> dict[str, Any]:
        sizes = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        flags = {"qkv_bias": self.qkv_bias, "output_bias": self.output_bias}
        scores = {"attention_scale": self.scale, "attention_cap": self.cap, "qk_norm": self.qk_norm}
        rope = self.rope and self.rope.canonical()
        return sizes | flags | scores | {"rope": rope, "window": self.window}
