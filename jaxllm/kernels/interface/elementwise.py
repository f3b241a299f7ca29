"""The small arithmetic that layers and samplers both use."""

from abc import ABC, abstractmethod
from typing import Literal

from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

# relu2 is the square of ReLU, and quick_gelu is `x * sigmoid(1.702 * x)`.
Function = Literal[
    "exp", "log", "tanh", "silu", "gelu_tanh", "sigmoid", "softplus", "relu2", "gelu", "quick_gelu"
]
Count = Int[Array, ""]


class Elementwise(ABC):
    @abstractmethod
    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        """`function(x) * factor`. Without `count`, x is a value or vector, not a run of tokens."""

    @abstractmethod
    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        """`a * b + c`, rounded alike at every shape."""

    @abstractmethod
    def log_softmax(self, x: Float[Array, "*tokens n"]) -> Float[Array, "*tokens n"]:
        """Along the last axis."""
