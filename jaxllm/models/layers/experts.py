"""A mixture of experts: a router chooses a few MLPs for each token."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxllm.kernels.interface.layers import Inputs
from jaxllm.models.layers.kind import FeedForward, Tensors, linear
from jaxllm.models.layers.mlp import Mlp
from jaxllm.models.layers.ops import Hidden, LayerWeights, Ops


@dataclass(frozen=True)
class Experts(FeedForward):
    count: int
    chosen: int
    mlp: Mlp
    renormalize: bool = True  # the chosen experts' weights sum to one

    def tensors(self, hidden: int) -> Tensors:
        router = linear("router", self.count, hidden, quantizable=False)
        return router | self.mlp.tensors(hidden, self.count, share=self.chosen / self.count)

    def apply(self, ops: Ops, weights: LayerWeights, x: Inputs) -> Hidden:
        """Sorts the tokens by the experts they chose, so that each expert sees only its own."""
        x = ops.computed(x)
        scores = ops.linear(x, weights["router"])
        best, chosen = lax.top_k(scores, self.chosen)
        if self.renormalize:
            log_shares = ops.log_softmax(best)
        else:
            log_shares = jnp.take_along_axis(ops.log_softmax(scores), chosen, axis=1)
        shares = ops.activate("exp", log_shares)

        chosen = jnp.where(jnp.arange(len(x))[:, None] < ops.real, chosen, self.count).ravel()
        order = jnp.argsort(chosen)
        bounds = (chosen < jnp.arange(self.count + 1)[:, None]).sum(1, dtype=jnp.int32)
        by_expert = replace(ops, bounds=bounds)
        y = by_expert.linear(*self.mlp.apply(by_expert, weights, x[order // self.chosen]))
        y = y[jnp.argsort(order)].reshape(len(x), self.chosen, -1)

        out = jnp.zeros_like(x)
        for choice in range(self.chosen):
            out = ops.multiply_add(y[:, choice], shares[:, choice, None], out)
        return out

    def canonical(self) -> dict[str, Any]:
        mlp = self.mlp.canonical()
        sizes = {"count": self.count, "chosen": self.chosen, "ffn_size": mlp.pop("ffn_size")}
        return mlp | {"sparse": True, "experts": sizes | {"renormalize": self.renormalize}}
