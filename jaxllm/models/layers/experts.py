"""A mixture of experts: a router chooses a few MLPs for each token."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface.layers import Inputs
from jaxllm.models.layers.kind import FeedForward, Tensors, linear
from jaxllm.models.layers.mlp import Mlp
from jaxllm.models.layers.ops import Hidden, LayerWeights, Ops
from jaxllm.models.layers.router import Router


@dataclass(frozen=True)
class Experts(FeedForward):
    count: int
    chosen: int
    mlp: Mlp
    router: Router = field(default_factory=Router)
    shared: Mlp | None = None  # an expert that every token takes as well
    shared_gate: bool = False  # its share is a learned sigmoid, not one
    latent: int | None = None  # the routed experts work at this width, between two projections

    @property
    def experts_chosen(self) -> int:
        return self.chosen

    def tensors(self, hidden: int) -> Tensors:
        tensors = self.router.tensors(hidden, self.count)
        share = self.chosen / self.count
        tensors |= self.mlp.tensors(self.latent or hidden, self.count, share=share)
        if self.latent:
            tensors |= linear("experts_in", self.latent, hidden)
            tensors |= linear("experts_out", hidden, self.latent)
        if self.shared:
            tensors |= replace(self.shared, prefix="shared_").tensors(hidden)
        if self.shared_gate:
            tensors |= linear("shared_router", 1, hidden, quantizable=False)
        return tensors

    def apply(
        self, ops: Ops, weights: LayerWeights, x: Inputs, router_input: Inputs | None = None
    ) -> Hidden:
        """The router reads x too, unless it is given an input of its own."""
        x = ops.computed(x)
        router_input = x if router_input is None else router_input
        route = self.router.choose(ops, weights, router_input, self.chosen)
        if self.latent:
            y = self._routed(ops, weights, ops.linear(x, weights["experts_in"]), *route)
            y = ops.linear(y, weights["experts_out"])
        else:
            y = self._routed(ops, weights, x, *route)
        if not self.shared:
            return y
        shared = replace(self.shared, prefix="shared_").apply(ops, weights, x)
        if not self.shared_gate:
            return ops.add(y, shared)
        share = ops.activate("sigmoid", ops.linear(x, weights["shared_router"]))
        return ops.multiply_add(ops.linear(*shared), share, y)

    def _routed(
        self,
        ops: Ops,
        weights: LayerWeights,
        x: Float[Array, "tokens width"],
        chosen: Int[Array, "tokens chosen"],
        shares: Float[Array, "tokens chosen"],
    ) -> Float[Array, "tokens width"]:
        """Sorts the tokens by the experts they chose, so that each expert sees only its own."""
        chosen = jnp.where(jnp.arange(len(x))[:, None] < ops.real, chosen, self.count).ravel()
        order = jnp.argsort(chosen)
        bounds = (chosen < jnp.arange(self.count + 1)[:, None]).sum(1, dtype=jnp.int32)
        if self.mlp.bias:  # each row takes its expert's
            weights = {
                name: weights[name]._replace(bias=weights[name].bias[chosen[order]])  # type: ignore[index]
                for name in self.mlp.names
            }
        tokens = order // self.chosen
        adapters = None if ops.adapters is None else ops.adapters[tokens]
        by_expert = replace(ops, bounds=bounds, adapters=adapters)
        y = by_expert.linear(*self.mlp.apply(by_expert, weights, x[tokens]))
        rows = jnp.argsort(order).reshape(shares.shape)
        return ops.kernels.weighted_sum(y, rows, shares, ops.real)

    def canonical(self) -> dict[str, Any]:
        mlp = self.mlp.canonical()
        sizes = {"count": self.count, "chosen": self.chosen, "ffn_size": mlp.pop("ffn_size")}
        shared = self.shared and self.shared.canonical()
        parts = {"shared": shared, "shared_gate": self.shared_gate, "latent": self.latent}
        sizes |= {name: part for name, part in parts.items() if part}
        return mlp | {"sparse": True, "experts": sizes | self.router.canonical()}
