"""The multi-layer perceptron, with or without a gate."""

from dataclasses import dataclass
from typing import Any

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

    def tensors(self, hidden: int, *stack: int, share: float = 1.0) -> Tensors:
        up, down = (*stack, self.size, hidden), (*stack, hidden, self.size)
        tensors = linear("gate", *up, bias=self.bias, share=share) if self.gated else {}
        tensors |= linear("up", *up, bias=self.bias, share=share)
        return tensors | linear("down", *down, bias=self.bias, share=share)

    def apply(self, ops: Ops, weights: LayerWeights, x: Inputs) -> Projected:
        if self.gated:
            inner = Activated(self.activation, *ops.linears(x, [weights["gate"], weights["up"]]))
        else:
            inner = Activated(self.activation, ops.linear(x, weights["up"]), None)
        return Projected(inner, weights["down"])

    def canonical(self) -> dict[str, Any]:
        flags = {"gated": self.gated, "mlp_bias": self.bias}
        return {"ffn_size": self.size, "activation": self.activation, **flags}
