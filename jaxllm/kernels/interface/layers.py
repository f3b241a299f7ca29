"""The arithmetic of a model's layers.

Arrays hold a fixed number of tokens, of which the first `count` are real. The rest cost almost
nothing, and come back as zeros.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels.interface.elementwise import Count, Elementwise, Function
from jaxllm.kernels.matrix import Matrix

Pool = Shaped[Array, "cells cell_rows cell_size"]  # as `Layout.cell_shape` says; q8_0 is int8


class Placement(NamedTuple):
    """Where the tokens of one step stand in the cache's rows, which already list them."""

    cells: Int[Array, "sequences context"]
    pos: Int[Array, "sequences context"]
    seq: Int[Array, "*tokens"]  # kernels take one flat run, with any padding at its end
    column: Int[Array, "*tokens"]
    real: Count  # how many of the tokens are

    @property
    def positions(self) -> Int[Array, "*tokens"]:
        """Of each token, and 0 for padding."""
        return jnp.where(self.seq >= 0, self.pos[self.seq, self.column], 0)


class AttentionParams(NamedTuple):
    """A layer's rotary table, scale, sliding window, logit cap and sinks."""

    rope: Float[Array, "positions rope_dims"]  # cosines, then sines
    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Float[Array, " heads"] | None = None  # one more score in each softmax, with no value


class Normed(NamedTuple):
    """The norm of x, not yet computed."""

    x: Float[Array, "tokens inputs"]
    weight: Float[Array, " inputs"]
    bias: Float[Array, " inputs"] | None
    eps: float


class Activated(NamedTuple):
    """`function(x) * factor`, not yet computed."""

    function: Function
    x: Float[Array, "tokens inputs"]
    factor: Float[Array, "tokens inputs"] | None


Inputs = Float[Array, "tokens inputs"] | Normed | Activated


class LayerKernels(Elementwise):
    def recomputed(self, function: Callable) -> Callable:
        """`function`, of which a backward pass keeps only the arguments."""
        return function

    def look_up(
        self, matrix: Matrix, outputs: Int[Array, " tokens"], inputs: int
    ) -> Float[Array, "tokens inputs"]:
        """The weights of some outputs, which is how an embedding is read."""
        return matrix.rows(outputs)

    def computed(self, x: Inputs, count: Count) -> Float[Array, "tokens inputs"]:
        if isinstance(x, Normed):
            return self.norm(*x, count)
        return self.apply(*x, count) if isinstance(x, Activated) else x

    def fused_linears(
        self,
        x: Inputs,
        matrices: Sequence[Matrix],
        bounds: Array,
        residual: Float[Array, "tokens outputs"] | None = None,
    ) -> list[Float[Array, "tokens _"]]:
        """`linears`, with the step before it and the addition of a residual to a lone product.

        A back end may do all that in one pass, but must round as the separate kernels do.
        """
        products = self.linears(self.computed(x, bounds[-1]), matrices, bounds)
        return products if residual is None else [residual + y for y in products]

    @abstractmethod
    def linear(
        self, x: Float[Array, "tokens inputs"], matrix: Matrix, bounds: Int[Array, " bounds"]
    ) -> Float[Array, "tokens outputs"]:
        """Multiplies rows `bounds[m]` up to `bounds[m + 1]` by matrix m."""

    def linears(
        self, x: Float[Array, "tokens inputs"], matrices: Sequence[Matrix], bounds: Array
    ) -> list[Float[Array, "tokens _"]]:
        """`linear` with each of up to three matrices, which a back end may do at once."""
        return [self.linear(x, matrix, bounds) for matrix in matrices]

    def weighted_sum(
        self,
        x: Float[Array, "rows size"],
        rows: Int[Array, "tokens terms"],
        shares: Float[Array, "tokens terms"],
        count: Count,
    ) -> Float[Array, "tokens size"]:
        """For each token, its rows of x times their shares, added in order by `multiply_add`."""
        out = jnp.zeros((len(rows), x.shape[1]), jnp.float32)
        for row, share in zip(rows.T, shares.T, strict=True):
            out = self.multiply_add(x[row], share[:, None], out)
        return jnp.where(jnp.arange(len(rows))[:, None] < count, out, 0)

    @abstractmethod
    def attention(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "new kv_heads head_dim"],
        v: Float[Array, "new kv_heads value_dim"],
        keys: Pool,
        values: Pool,
        at: Placement,
        params: AttentionParams,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Pool, Pool]:
        """Writes k and v, unrotated, to their cells, and attends along each token's row.

        If k and v have no tokens, the pools are only read. If v and its pool have no width, the
        unrotated keys serve as values. A sequence's columns must rise, but may skip.
        """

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
