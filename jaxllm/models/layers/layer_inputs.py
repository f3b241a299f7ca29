"""Per-layer embeddings: each token brings a small input of its own to every layer."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import Function
from jaxllm.kernels.interface.layers import Activated, Inputs
from jaxllm.models.layers.kind import FeedForward, Tensors, linear, norm
from jaxllm.models.layers.ops import Hidden, LayerWeights, Ops, Projected


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding table, averaged with a projection of the first."""

    size: int

    def tensors(self, vocab: int, hidden: int, layers: int) -> Tensors:
        table = linear("layer_embedding", vocab, layers * self.size, share=0.0)
        projection = linear("layer_projection", layers * self.size, hidden)
        return table | projection | norm("layer_projection_norm", self.size)

    def apply(
        self, ops: Ops, weights: LayerWeights, tokens: Int[Array, " tokens"], embedded: Hidden
    ) -> Float[Array, "tokens layers size"]:
        scaled = ops.multiply_add(embedded, embedded.shape[1] ** -0.5, 0.0)
        projected = ops.linear(scaled, weights["layer_projection"])
        own = ops.look_up(weights["layer_embedding"], tokens, projected.shape[1])
        projected, own = (x.reshape(len(x), -1, self.size) for x in (projected, own))
        normed = ops.norm(projected, weights["layer_projection_norm"])
        return ops.multiply_add(own, self.size**0.5, normed) * 0.5**0.5


@dataclass(frozen=True)
class LayerInputGate(FeedForward):
    """The stream gates the token's input to this layer."""

    size: int
    activation: Function

    normed_input = False

    def tensors(self, hidden: int) -> Tensors:
        return linear("input_gate", self.size, hidden) | linear("input_output", hidden, self.size)

    def apply(self, ops: Ops, weights: LayerWeights, x: Inputs) -> Projected:
        gate = ops.linear(x, weights["input_gate"])
        return Projected(Activated(self.activation, gate, ops.layer_input), weights["input_output"])

    def canonical(self) -> dict[str, Any]:
        return {"layer_input": {"size": self.size, "activation": self.activation}}
