"""The gated delta rule: each head corrects what its matrix recalls for a key, and then reads it."""

from dataclasses import asdict, dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm.kernels.interface.layers import Activated, Inputs
from jaxllm.kernels.interface.recurrent import (
    ConvolutionShape,
    Gates,
    RecurrenceParams,
    RecurrenceShape,
)
from jaxllm.models.layers import recurrent
from jaxllm.models.layers.kind import Mixer, SequenceState, Tensors, linear, norm
from jaxllm.models.layers.ops import LayerWeights, MixerOps, Projected


@dataclass(frozen=True)
class DeltaRule(Mixer):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    width: int  # of the convolution
    tiled: bool = False  # heads take the key heads in turn, as in GGUF, and not in groups

    @property
    def needs(self) -> tuple[ConvolutionShape, RecurrenceShape]:
        channels = 2 * self.key_heads * self.key_dim + self.heads * self.value_dim
        sizes = self.heads, self.key_heads, self.key_dim, self.value_dim
        convolution = ConvolutionShape(self.width, channels, bias=False, silu=True)
        return convolution, RecurrenceShape(*sizes, delta=True)

    @property
    def state(self) -> list[SequenceState]:
        return recurrent.states_of(*self.needs)

    def tensors(self, hidden: int) -> Tensors:
        convolution, inner = self.needs[0], self.heads * self.value_dim
        tensors = linear("qkv", convolution.channels, hidden) | linear("output_gate", inner, hidden)
        tensors |= linear("beta", self.heads, hidden) | linear("step", self.heads, hidden)
        tensors |= recurrent.convolution_tensors(convolution)
        tensors |= norm("step_bias", self.heads) | norm("rate", self.heads)
        return tensors | norm("mixed_norm", self.value_dim) | linear("output", hidden, inner)

    def apply(
        self, ops: MixerOps, weights: LayerWeights, x: Inputs, state: Any
    ) -> tuple[Projected, Any]:
        (convolution, shape), (tails, matrices) = self.needs, state
        qkv, gate = ops.linears(x, [weights["qkv"], weights["output_gate"]])
        beta, step = ops.linears(x, [weights["beta"], weights["step"]])
        qkv, tails = recurrent.convolve(ops, convolution, weights, qkv, tails)

        heads, keys = np.arange(self.heads, dtype=np.int32), self.key_heads * self.key_dim
        key_head = heads % self.key_heads if self.tiled else heads // (self.heads // self.key_heads)
        learned = weights["step_bias"].weight, weights["rate"].weight
        gates = Gates(step, beta, *learned, skip=None, key_head=jnp.asarray(key_head))
        params, parts = RecurrenceParams(self.key_dim**-0.5), jnp.split(qkv, [keys, 2 * keys], 1)
        y, matrices = recurrent.recurrence(ops, shape, parts, gates, matrices, params)
        y = ops.norm(y, weights["mixed_norm"]).reshape(gate.shape)
        return Projected(Activated("silu", gate, y), weights["output"]), [tails, matrices]

    def multiplications(self, tokens: int) -> int:
        return tokens * recurrent.multiplications_for_a_token(*self.needs)

    def canonical(self) -> dict[str, Any]:
        return {"delta_rule": asdict(self)}
