"""How a mixture of experts chooses a token's experts, and how much each one counts."""

from dataclasses import asdict, dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface.layers import Inputs
from jaxllm.models.layers.kind import Tensors, TensorSpec, linear
from jaxllm.models.layers.ops import LayerWeights, Ops

Scores = Float[Array, "tokens experts"]


@dataclass(frozen=True)
class Router:
    """An expert's share is a softmax over the router's logits, or the sigmoid of its own."""

    sigmoid: bool = False
    renormalize: bool = True  # the chosen experts' shares sum to one
    bias: bool = False  # of the logits
    selection_bias: bool = False  # added to the sigmoids to choose the experts, not to weigh them
    groups: int = 1  # of neighbouring experts. A group scores the sum of its best two
    chosen_groups: int = 1  # a token's experts come from so many groups
    scale: float = 1.0  # of every share
    expert_scales: bool = False  # a learned factor for each expert's share

    def tensors(self, hidden: int, experts: int) -> Tensors:
        tensors = linear("router", experts, hidden, bias=self.bias, quantizable=False)
        for name in ("selection_bias", "expert_scales"):
            if getattr(self, name):
                tensors[f"{name}.weight"] = TensorSpec((experts,), "whole")
        return tensors

    def choose(
        self, ops: Ops, weights: LayerWeights, x: Inputs, count: int
    ) -> tuple[Int[Array, "tokens count"], Float[Array, "tokens count"]]:
        """Each token's experts, the best first, and their shares."""
        logits = ops.linear(x, weights["router"])
        scores = ops.activate("sigmoid", logits) if self.sigmoid else logits
        if self.selection_bias:
            scores += weights["selection_bias"].weight
        if self.chosen_groups < self.groups:
            scores = self._within_best_groups(scores)
        chosen = ops.tap("experts", lax.top_k(scores, count)[1]).clip(0, scores.shape[1] - 1)

        if not self.sigmoid and not self.renormalize:
            logits = ops.log_softmax(logits)
        log_shares = jnp.take_along_axis(logits, chosen, axis=1, mode="promise_in_bounds")
        if self.sigmoid:
            log_shares = -ops.activate("softplus", -log_shares)
        if self.renormalize:
            log_shares = ops.log_softmax(log_shares)
        shares = ops.activate("exp", log_shares) * self.scale
        if self.expert_scales:
            shares *= weights["expert_scales"].weight[chosen]
        return chosen, shares

    def _within_best_groups(self, scores: Scores) -> Scores:
        grouped = scores.reshape(len(scores), self.groups, -1)
        best = lax.top_k(grouped, 2)[0]
        groups = lax.top_k(best[..., 0] + best[..., 1], self.chosen_groups)[1]
        kept = (groups[..., None] == jnp.arange(self.groups)).any(1)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)

    def canonical(self) -> dict[str, Any]:
        defaults = asdict(Router())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}
