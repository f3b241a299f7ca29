"""What the recurrent kinds share: a short convolution, and a matrix that each head updates."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.interface.recurrent import (
    ConvolutionShape,
    Gates,
    Matrices,
    RecurrenceParams,
    RecurrenceShape,
    Tails,
)
from jaxllm.models.layers.kind import SequenceState, Tensors, TensorSpec
from jaxllm.models.layers.ops import LayerWeights, MixerOps


def convolution_tensors(shape: ConvolutionShape) -> Tensors:
    tensors = {"convolution.weight": TensorSpec((shape.width, shape.channels), "whole")}
    bias = {"convolution.bias": TensorSpec((shape.channels,), "whole")}
    return tensors | bias if shape.bias else tensors


def convolve(
    ops: MixerOps,
    shape: ConvolutionShape,
    weights: LayerWeights,
    x: Float[Array, "tokens channels"],
    tails: Tails,
) -> tuple[Float[Array, "tokens channels"], Tails]:
    own = weights["convolution"]
    return ops.kernels.convolve(x, own.weight, own.bias, tails, ops.at, shape.silu)


def states_of(convolution: ConvolutionShape, recurrence: RecurrenceShape) -> list[SequenceState]:
    return [SequenceState(convolution.state), SequenceState(recurrence.state, "heads")]


def recurrence(
    ops: MixerOps,
    shape: RecurrenceShape,
    qkv: list[Float[Array, "tokens _"]],
    gates: Gates,
    states: Matrices,
    params: RecurrenceParams,
) -> tuple[Float[Array, "tokens heads value_dim"], Matrices]:
    """Cuts q, k and v into heads, and pads each to the size of the state."""

    def by_head(x: Array, heads: int, size: int) -> Array:
        x = x.reshape(len(x), heads, -1)
        return jnp.pad(x, [(0, 0), (0, 0), (0, size - x.shape[2])])

    heads, panels, key_dim, width = shape.state
    q, k = (by_head(x, shape.key_heads, key_dim) for x in qkv[:2])
    v = by_head(qkv[2], heads, panels * width)
    y, states = ops.kernels.recurrence((q, k, v), gates, states, ops.at, params)
    return y[..., : shape.value_dim], states


def multiplications_for_a_token(convolution: ConvolutionShape, recurrence: RecurrenceShape) -> int:
    """Each number of the state is decayed, written and read; the delta rule reads it twice."""
    passes = 3 + recurrence.delta
    return convolution.width * convolution.channels + passes * math.prod(recurrence.state)
