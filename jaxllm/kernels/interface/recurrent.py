"""The arithmetic of layers that keep a state for each sequence.

A step's tokens may belong to any sequences, each sequence's in order. They advance its state one at
a time, so the size of a step changes no bit. The token in a row's column 0 finds a state of zeros.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface.layers import LayerKernels, Placement

# A head's matrix is cut into panels of this many values. Its keys come in multiples of KEY_STEP.
VALUE_PANEL, KEY_STEP = 32, 16
L2_EPS = 1e-6

Tails = Float[Array, "sequences _earlier channels"]  # each one's latest inputs, the oldest first
Matrices = Float[Array, "sequences heads panels key_dim 32"]
Keys = Float[Array, "tokens key_heads key_dim"]
QKV = tuple[Keys, Keys, Float[Array, "tokens heads value_dim"]]
Update = Callable[[Array, Any], tuple[Array, Array]]


class ConvolutionShape(NamedTuple):
    width: int
    channels: int
    bias: bool
    silu: bool

    @property
    def state(self) -> tuple[int, ...]:
        return self.width - 1, self.channels


class RecurrenceShape(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta: bool  # the gated delta rule, or else Mamba-2

    @property
    def state(self) -> tuple[int, ...]:
        """Keys and values of other sizes are padded with zeros."""
        panels, keys = -(-self.value_dim // VALUE_PANEL), self.key_dim + -self.key_dim % KEY_STEP
        return self.heads, panels, keys, VALUE_PANEL


class Gates(NamedTuple):
    """How much each head forgets and writes. The delta rule has `beta`, and Mamba-2 has `skip`."""

    step: Float[Array, "tokens heads"]  # before its bias and the softplus
    beta: Float[Array, "tokens heads"] | None  # before the sigmoid
    step_bias: Float[Array, " heads"]
    rate: Float[Array, " heads"]  # of decay
    skip: Float[Array, " heads"] | None
    key_head: Int[Array, " heads"]  # whose query and key each head takes


class RecurrenceParams(NamedTuple):
    scale: float = 1.0  # of the output
    least_step: float = 0.0
    most_step: float = math.inf


class RecurrentKernels(LayerKernels):
    @abstractmethod
    def convolve(
        self,
        x: Float[Array, "tokens channels"],
        weight: Float[Array, "width channels"],
        bias: Float[Array, " channels"] | None,
        tails: Tails,
        at: Placement,
        silu: bool,
    ) -> tuple[Float[Array, "tokens channels"], Tails]:
        """A causal convolution of each channel by itself, and then SiLU if that is asked for."""

    @abstractmethod
    def recurrence(
        self, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
    ) -> tuple[Float[Array, "tokens heads value_dim"], Matrices]:
        """Each head keeps a matrix S, from keys to values. With `dt = softplus(step + step_bias)`,
        a token first decays S by `exp(-rate * dt)`. Then:

            delta rule:  S += outer(k, sigmoid(beta) * (v - k @ S))   y = scale * q @ S
            Mamba-2:     S += outer(k, dt * v)                        y = scale * q @ S + skip * v

        The delta rule takes q and k at a length of one. Mamba-2 calls them C and B.
        """

    def recur(self, update: Update, x: Any, states: Array, at: Placement) -> tuple[Array, Array]:
        """Runs `state, y = update(state, token)` on each token of x, an array or a tree of them.

        XLA sees the shape of one token, and not how many there are.
        """
        if len(at.seq) == 1:  # or XLA would move some of its arithmetic out of the loop
            x = lax.optimization_barrier(jax.tree.map(lambda leaf: jnp.concatenate([leaf] * 2), x))

        def token(index: Array | int) -> Any:
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], x)

        def advance(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            out, states = carry
            seq, column = jnp.asarray(at.seq)[index], jnp.asarray(at.column)[index]
            state, y = update(jnp.where(column == 0, 0, states[seq]), token(index))
            return out.at[index].set(y), states.at[seq].set(state)

        _, y = jax.eval_shape(lambda: update(states[0], token(0)))
        start = jnp.zeros((len(at.seq), *y.shape), y.dtype), states
        return lax.fori_loop(0, lax.optimization_barrier(jnp.int32(at.real)), advance, start)
