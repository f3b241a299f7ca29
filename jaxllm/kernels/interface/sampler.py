"""The arithmetic of a sampler. Each operation takes one row of logits."""

from abc import abstractmethod

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.kernels.interface.elementwise import Elementwise


class SamplerKernels(Elementwise):
    @property
    def rows_at_once(self) -> bool:
        """Whether `jax.vmap` over a batch keeps each row's bits, and is faster than a loop."""
        return False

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
