"""Mamba-2: each head's matrix decays and takes in its input, by a step that the token chooses."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import jax.numpy as jnp

from jaxllm.kernels.interface.layers import Inputs
from jaxllm.kernels.interface.recurrent import (
    ConvolutionShape,
    Gates,
    RecurrenceParams,
    RecurrenceShape,
)
from jaxllm.models.layers import recurrent
from jaxllm.models.layers.kind import Mixer, SequenceState, Tensors, linear, norm
from jaxllm.models.layers.ops import LayerWeights, MixerOps, Projected, Weights


@dataclass(frozen=True)
class Mamba(Mixer):
    heads: int
    head_dim: int
    groups: int  # of neighbouring heads, which share B, C and the norm of their output
    state_size: int
    width: int  # of the convolution
    convolution_bias: bool = True
    bias: bool = False  # of the projections
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def needs(self) -> tuple[ConvolutionShape, RecurrenceShape]:
        channels = self.heads * self.head_dim + 2 * self.groups * self.state_size
        sizes = self.heads, self.groups, self.state_size, self.head_dim
        convolution = ConvolutionShape(self.width, channels, self.convolution_bias, silu=True)
        return convolution, RecurrenceShape(*sizes, delta=False)

    @property
    def state(self) -> list[SequenceState]:
        return recurrent.states_of(*self.needs)

    def tensors(self, hidden: int) -> Tensors:
        convolution, inner = self.needs[0], self.heads * self.head_dim
        tensors = linear("output_gate", inner, hidden, bias=self.bias)
        tensors |= linear("input", convolution.channels, hidden, bias=self.bias)
        tensors |= linear("step", self.heads, hidden, bias=self.bias)
        tensors |= recurrent.convolution_tensors(convolution)
        for name in ("step_bias", "rate", "skip"):
            tensors |= norm(name, self.heads)
        return tensors | norm("mixed_norm", inner) | linear("output", hidden, inner, bias=self.bias)

    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Projected, Any]:
        (convolution, shape), (tails, matrices) = self.needs, state
        gate, xbc, step = ops.linears(x, [weights[n] for n in ("output_gate", "input", "step")])
        xbc, tails = recurrent.convolve(ops, convolution, weights, xbc, tails)

        inner = self.heads * self.head_dim
        v, b, c = jnp.split(xbc, [inner, inner + self.groups * self.state_size], 1)
        group = jnp.arange(self.heads, dtype=jnp.int32) // (self.heads // self.groups)
        step_bias, rate, skip = (weights[name].weight for name in ("step_bias", "rate", "skip"))
        gates = Gates(step, None, step_bias, rate, skip, group)
        params = RecurrenceParams(1.0, *self.step_limits)
        y, matrices = recurrent.recurrence(ops, shape, [c, b, v], gates, matrices, params)

        y = ops.activate("silu", gate, y.reshape(gate.shape))
        y = ops.norm(y.reshape(len(y), self.groups, -1), Weights(jnp.ones(inner // self.groups)))
        y = y.reshape(gate.shape) * weights["mixed_norm"].weight
        return Projected(y, weights["output"]), [tails, matrices]

    def multiplications(self, tokens: int) -> int:
        return tokens * recurrent.multiplications_for_a_token(*self.needs)

    def canonical(self) -> dict[str, Any]:
        return {"mamba": asdict(self)}
