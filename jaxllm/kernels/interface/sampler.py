"""The arithmetic of a sampler. An operation takes one row of logits, unless it says so."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.kernels.interface.elementwise import Elementwise


class SamplerKernels(Elementwise):
    @property
    def rows_at_once(self) -> bool:
        """Whether `jax.vmap` over a batch keeps each row's bits, and is faster than a loop."""
        return False

    @property
    def sums_in_lanes(self) -> bool:
        """Whether a term's place in a sum depends only on its order and its index modulo 32.

        If so, whole blocks of 32 zeros can be left out of a sum, and its bits stay.
        """
        return False

    def for_rows(self, one: Callable[..., Any], wanted: Bool[Array, " rows"], *rows: Array) -> Any:
        """Maps `one` over the arrays' rows. The results of those not `wanted` mean nothing."""
        if self.rows_at_once:
            return jax.vmap(one)(*rows)

        def at(row: Array) -> Any:
            return one(*(x[row] for x in rows))

        places = jnp.arange(len(wanted))
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(at, places[0]))
        return lax.map(lambda row: lax.cond(wanted[row], at, lambda _: nothing, row), places)

    def score(
        self, logits: Float[Array, "rows n"], tokens: Int[Array, " rows"]
    ) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
        """Each token's `log_softmax`, and whether it is the best. A token of -1 is not wanted."""

        def one(row: Array, token: Array) -> tuple[Array, Array]:
            # Among equals, the lowest id is the greedy choice.
            beaten = jnp.where(jnp.arange(len(row)) < token, row >= row[token], row > row[token])
            return self.log_softmax(row)[token], ~(beaten.any() | jnp.isnan(row[token]))

        return self.for_rows(one, tokens >= 0, logits, tokens)

    def divide(self, a: ArrayLike, b: ArrayLike) -> Array:
        """In float32. On a GPU, XLA's own division is approximate."""
        return jnp.asarray(a, jnp.float32) / jnp.asarray(b, jnp.float32)

    def sqrt(self, x: Array) -> Array:
        """On a GPU, XLA's own root is approximate."""
        return jnp.sqrt(x)

    @abstractmethod
    def total(self, x: Float[Array, " n"]) -> Float[Array, ""]:
        """The sum, in a fixed order."""

    @abstractmethod
    def shortest_prefix(
        self, scores: Float[Array, " n"], weights: Int[Array, " n"], target: Int[Array, ""]
    ) -> Bool[Array, " n"]:
        """Marks the fewest best scores whose weights reach `target` (at least 1), else all.

        Among equal scores the lower index comes first. The weights sum to less than 2**31.
        """

    @abstractmethod
    def gumbel_argmax(self, logits: Float[Array, " n"], key: UInt32[Array, "2"]) -> Int[Array, ""]:
        """A draw from the softmax. Each index has noise that depends on it and the key alone."""
