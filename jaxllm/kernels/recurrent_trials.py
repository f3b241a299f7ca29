"""The first-use trials of the kernels that keep a state for each sequence. See first_use.py."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxllm.kernels.first_use import Results, Trial, normal
from jaxllm.kernels.interface import Kernels, Placement
from jaxllm.kernels.interface.recurrent import (
    ConvolutionShape,
    Gates,
    RecurrenceParams,
    RecurrenceShape,
)

Shape = ConvolutionShape | RecurrenceShape
Step = Callable[[Any, Array, Placement], tuple[Array, Array]]  # of tokens and states

_SEQUENCES = 4


def trial(shape: Shape) -> Trial:
    name = "the convolution" if isinstance(shape, ConvolutionShape) else "the recurrence"
    return Trial(name, _in_steps, (64, 5, 1), (shape,))


def example(kernels: Kernels, shape: Shape, tokens: int) -> tuple[Step, Any]:
    """The kernel with random weights, and so many random tokens for it."""
    if isinstance(shape, ConvolutionShape):
        weight = normal(shape.width, shape.channels, seed=1)
        bias = normal(shape.channels, seed=2) if shape.bias else None

        def convolve(x: Array, tails: Array, at: Placement) -> tuple[Array, Array]:
            return kernels.convolve(x, weight, bias, tails, at, shape.silu)  # type: ignore[arg-type]

        return convolve, normal(tokens, shape.channels)

    heads, panels, key_dim, width = shape.state
    step_bias, rate, skip = normal(3, heads, seed=1)
    key_head = np.arange(heads, dtype=np.int32) % shape.key_heads
    learned: Any = step_bias - 2, np.abs(rate), None if shape.delta else skip, key_head

    def recur(x: tuple[Array, ...], states: Array, at: Placement) -> tuple[Array, Array]:
        q, k, v, step, beta = x
        gates = Gates(step, beta if shape.delta else None, *learned)
        return kernels.recurrence((q, k, v), gates, states, at, RecurrenceParams(0.5))

    each = [(shape.key_heads, key_dim)] * 2 + [(heads, panels * width), (heads,), (heads,)]
    return recur, tuple(normal(tokens, *size, seed=2 + i) for i, size in enumerate(each))


def _in_steps(kernels: Kernels, sizes: Sequence[int], shape: Shape) -> Results:
    """Sequences that take turns at random: one rests, one starts, and the others go on.

    Steps of every size go through all the tokens. A result holds their outputs and the last states.
    """
    tokens = sizes[0]
    step, x = example(kernels, shape, tokens)
    compiled, rows = jax.jit(step), np.zeros((_SEQUENCES, 1), np.int32)
    seq = np.random.default_rng(0).integers(1, _SEQUENCES, tokens, np.int32)
    column = np.array([(seq[:i] == own).sum() + own - 1 for i, own in enumerate(seq)], np.int32)
    for size in sizes:
        states, results = normal(_SEQUENCES, *shape.state, seed=7), []
        for start in range(0, tokens, size):
            index = np.arange(start, start + size).clip(max=tokens - 1)
            at: Any = rows, rows, seq[index], column[index], np.int32(min(size, tokens - start))
            y, states = compiled(jax.tree.map(lambda x, i=index: x[i], x), states, Placement(*at))
            results.append(np.asarray(y)[: tokens - start])
        yield np.concatenate([*results, states], axis=None)[None]  # type: ignore[misc]
