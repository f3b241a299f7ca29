"""Experts beside a dense MLP, each between norms of its own."""

from dataclasses import dataclass
from typing import Any

from jaxllm.kernels.interface.layers import Inputs
from jaxllm.models.layers.experts import Experts
from jaxllm.models.layers.kind import FeedForward, Tensors, norm
from jaxllm.models.layers.mlp import Mlp
from jaxllm.models.layers.ops import Hidden, LayerWeights, Ops, Weights

_NORMS = ("mlp_norm", "dense_post_norm", "router_norm", "experts_norm", "experts_post_norm")


@dataclass(frozen=True)
class MlpAndExperts(FeedForward):
    mlp: Mlp
    experts: Experts  # whose tensors have a prefix, to tell them from the MLP's

    normed_input = False

    @property
    def experts_chosen(self) -> int:
        return self.experts.chosen

    def tensors(self, hidden: int) -> Tensors:
        tensors = self.mlp.tensors(hidden) | self.experts.tensors(hidden)
        for name in _NORMS:
            tensors |= norm(name, hidden)
        return tensors

    def apply(self, ops: Ops, weights: LayerWeights, x: Inputs) -> Hidden:
        x = ops.computed(x)
        factors = ops.multiply_add(weights["router_norm"].weight, x.shape[1] ** -0.5, 0.0)
        inputs = ops.normed(x, weights["experts_norm"]), ops.normed(x, Weights(factors))
        routed = ops.norm(self.experts.apply(ops, weights, *inputs), weights["experts_post_norm"])
        dense = self.mlp.apply(ops, weights, ops.normed(x, weights["mlp_norm"]))
        return ops.add(routed, dense, weights["dense_post_norm"])

    def canonical(self) -> dict[str, Any]:
        return self.experts.canonical() | {"dense": self.mlp.canonical()}
