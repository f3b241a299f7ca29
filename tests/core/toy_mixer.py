"""A kind of mixer from outside the package: a running average, with one decay for each channel."""

from dataclasses import dataclass

from jaxllm.models.layers.kind import Mixer, SequenceState, TensorSpec, linear
from jaxllm.models.layers.ops import Projected


@dataclass(frozen=True)
class Average(Mixer):
    size: int

    @property
    def state(self):
        return SequenceState((self.size,))

    def tensors(self, hidden):
        decay = {"decay.weight": TensorSpec((self.size,), "whole")}
        return linear("input", self.size, hidden) | decay | linear("output", hidden, self.size)

    def apply(self, ops, weights, x, state):
        def update(total, new):
            total = ops.multiply_add(total, weights["decay"].weight, new)
            return total, total

        totals, state = ops.recur(update, ops.linear(x, weights["input"]), state)
        return Projected(totals, weights["output"]), state

    def canonical(self):
        return {"average": self.size}
