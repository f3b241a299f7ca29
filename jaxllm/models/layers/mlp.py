"""The multi-layer perceptron, with or without a gate."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxllm.kernels.interface import Function
from jaxllm.kernels.interface.layers import Activated, Inputs
from jaxllm.models.layers.kind import FeedForward, Tensors, linear
from jaxllm.models.layers.ops import LayerWeights, Ops, Projected


@dataclass(frozen=True)
class Mlp(FeedForward):
    size: int
    activation: Function = "silu"
    gated: bool = True
    bias: bool = False
    limit: float | None = None  # gpt-oss clamps the gate and up to this, and then adds one to up
    prefix: str = ""  # of its tensors' names, in a layer that has two

    @property
    def names(self) -> list[str]:
        return [self.prefix + name for name in ("gate", "up", "down")[not self.gated :]]

    def tensors(self, hidden: int, *stack: int, share: float = 1.0) -> Tensors:
        tensors: Tensors = {}
        for name in self.names:
            shape = (hidden, self.size) if name.endswith("down") else (self.size, hidden)
            tensors |= linear(name, *stack, *shape, bias=self.bias, share=share)
        return tensors

    def apply(self, ops: Ops, weights: LayerWeights, x: Inputs) -> Projected:
        *first, down = (weights[name] for name in self.names)
        if not self.gated:
            return Projected(Activated(self.activation, ops.linear(x, *first), None), down)
        gate, up = ops.linears(x, first)
        if self.limit:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit) + 1
        return Projected(Activated(self.activation, gate, up), down)

    def canonical(self) -> dict[str, Any]:
        flags = {"gated": self.gated, "mlp_bias": self.bias}
        limit = {"mlp_limit": self.limit} if self.limit else {}
        return {"ffn_size": self.size, "activation": self.activation, **flags, **limit}
