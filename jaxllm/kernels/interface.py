"""The arithmetic that a back end provides.

A kernel's result for one token depends on that token alone, bit for bit. Code outside the kernels
may move, compare and select floats, and use single additions and multiplications, but a product
that feeds a sum goes through `multiply_add`, or XLA would fuse the two on some machines only.

Arrays hold a fixed number of tokens, of which the first `count` are real. The rest cost almost
nothing, and come back as zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.quantized import Tensor

Function = Literal["exp", "log", "tanh", "silu", "gelu_tanh"]
Part = Literal["panels", "heads", "whole"]  # how an array is split over a mesh
Count = Int[Array, ""]
Pool = Float[Array, "cells kv_heads head_dim"]
Zeros = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
Panels = dict[str, Shaped[np.ndarray, "matrices panels _n width"]]


class Placement(NamedTuple):
    """Where the tokens of one step stand in the cache's rows, which already list them."""

    cells: Int[Array, "sequences context"]
    pos: Int[Array, "sequences context"]
    seq: Int[Array, " tokens"]
    column: Int[Array, " tokens"]
    real: Count  # how many of the tokens are


class Focus(NamedTuple):
    """How one layer attends."""

    rope: Float[Array, "positions rope_dims"]  # cosines, then sines
    scale: float
    window: int | None = None
    cap: float | None = None


class Kernels(ABC):
    """Instances are hashable values, passed to `jit` as static data."""

    page_size: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def revision(self) -> str:
        """Changes whenever any result's bits may change."""

    @property
    def cache_type(self) -> str:
        return "f16"

    def cell_shape(self, kv_heads: int, head_dim: int) -> tuple[int, int]:
        """How a pool holds the heads of one cell."""
        return kv_heads, head_dim

    def checked(self, heads: int, kv_heads: int, head_dim: int, cache_type: str) -> "Kernels":
        """These kernels, less any that fail on this device at a model's shapes."""
        return self

    def sharding(self, part: Part = "whole") -> Sharding | None:
        """Where arrays belong. None is the default device."""
        return None

    def put(self, array: np.ndarray) -> Array:
        """Puts a host array on the device, or whole on each of a mesh's."""
        return jax.device_put(array)

    @abstractmethod
    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        """A host tensor's kind, and its planes laid out in panels, in memory from `zeros`."""

    def pack(self, tensor: Tensor, zeros: Zeros = np.zeros) -> Matrix:
        """Puts a host tensor on the device, in panels."""
        kind, planes = self.panels(tensor, zeros)
        return Matrix(jax.device_put(planes, may_alias=True), kind, tensor.shape[-2])

    @abstractmethod
    def linear(
        self, x: Float[Array, "tokens inputs"], matrix: Matrix, bounds: Int[Array, " matrices+1"]
    ) -> Float[Array, "tokens outputs"]:
        """Multiplies rows `bounds[m]` up to `bounds[m + 1]` by matrix m."""

    def linears(
        self, x: Float[Array, "tokens inputs"], matrices: Sequence[Matrix], bounds: Array
    ) -> list[Float[Array, "tokens _"]]:
        """`linear` with each of up to three matrices, which a back end may do at once."""
        return [self.linear(x, matrix, bounds) for matrix in matrices]

    @abstractmethod
    def attention(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        keys: Pool,
        values: Pool,
        at: Placement,
        focus: Focus,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Pool, Pool]:
        """Writes k and v, unrotated, to their cells, and attends along each token's row."""

    @abstractmethod
    def norm(
        self,
        x: Float[Array, "tokens *heads size"],
        weight: Float[Array, " size"],
        bias: Float[Array, " size"] | None,
        eps: float,
        count: Count,
    ) -> Float[Array, "tokens *heads size"]:
        """A layer norm if there is a bias, else an RMS norm."""

    @abstractmethod
    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        """`function(x) * factor`. Without `count`, x is a value or vector, not a run of tokens."""

    @abstractmethod
    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        """`a * b + c`, rounded alike at every shape."""

    @abstractmethod
    def total(self, x: Float[Array, " n"]) -> Float[Array, ""]:
        """The sum, in a fixed order."""

    @abstractmethod
    def log_softmax(self, x: Float[Array, "*tokens n"]) -> Float[Array, "*tokens n"]:
        """Along the last axis."""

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


def panel_shape(plane: np.ndarray, width: int) -> tuple[int, int, int, int]:
    matrices, outputs, n = plane.shape
    return matrices, -(-outputs // width), n, width
