"""Any back end's kernels, run across a mesh of devices.

No sum is split. A device computes whole panels of a product and whole heads of attention, just as
one device alone would, and the parts are gathered. So the mesh changes no bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm.kernels.interface import (
    AttentionParams,
    Count,
    Function,
    Heads,
    Kernels,
    Needs,
    Panels,
    Part,
    Placement,
    Pool,
    Zeros,
)
from jaxllm.kernels.interface.recurrent import QKV, Gates, Matrices, RecurrenceParams, Tails
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.mesh import AXES, RULES, ShardedMatrix, on_each, spread
from jaxllm.kernels.quantized import Tensor


def _part_of_heads(x: Array, part: Array, parts: int) -> Array:
    size = x.shape[1] // parts
    return lax.dynamic_slice_in_dim(x, part * size, size, axis=1)


@dataclass(frozen=True)
class ShardedKernels(Kernels):
    """The mesh has the axes `AXES`. Name and revision are the inner kernels', as the bits are."""

    inner: Kernels
    mesh: Mesh

    @property
    def page_size(self) -> int:  # type: ignore[override]
        return self.inner.page_size

    @property
    def key_block(self) -> int:  # type: ignore[override]
        return self.inner.key_block

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def revision(self) -> str:
        return self.inner.revision

    @property
    def cache_type(self) -> str:
        return self.inner.cache_type

    @property
    def compiler_options(self) -> dict[str, Any]:
        return self.inner.compiler_options

    @property
    def rows_at_once(self) -> bool:
        return self.inner.rows_at_once

    @property
    def sums_in_lanes(self) -> bool:
        return self.inner.sums_in_lanes

    def sharding(self, part: Part = "whole") -> NamedSharding:
        return NamedSharding(self.mesh, RULES[part])

    def put(self, array: np.ndarray) -> Array:
        return jax.make_array_from_callback(array.shape, self.sharding(), array.__getitem__)

    def cell_shape(self, kv_heads: int, head_dim: int) -> tuple[int, int]:
        groups = self.mesh.shape["heads"]
        runs, length = self.inner.cell_shape(kv_heads // groups, head_dim)
        return groups * runs, length

    def checked(self, needs: Needs) -> Self:
        """Tries one device's share of each matrix, and of the heads."""
        devices, groups = self.mesh.size, self.mesh.shape["heads"]

        def own(x: Heads) -> Heads:
            heads = x.heads // groups // self._query_parts(x)
            return x._replace(heads=heads, kv_heads=x.kv_heads // groups)

        share = needs._replace(
            matrices=frozenset((kind, -(-o // devices), i) for kind, o, i in needs.matrices),
            heads=frozenset(map(own, needs.heads)),
        )
        return replace(self, inner=self.inner.checked(share))

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        return self.inner.panels(tensor, zeros)

    def put_panels(
        self, kind: str, planes: Panels, outputs: int, zeros: Zeros = np.zeros
    ) -> Matrix:
        return spread(self.mesh, kind, planes, outputs, zeros)

    def unpack(self, matrix: Matrix) -> dict[str, Array]:
        return self.inner.unpack(matrix)

    def repack(self, matrix: Matrix, weights: Array) -> Matrix:
        return self.inner.repack(matrix, weights)

    def look_up(self, matrix: Matrix, outputs: Array, inputs: int) -> Array:
        def read(matrix: ShardedMatrix, outputs: Array) -> Array:
            own = matrix.local()
            device, row = jnp.divmod(outputs, own.outputs)
            # A sum of the bits, since a sum of the floats would turn -0.0 into 0.0.
            bits = self.inner.look_up(own, row, inputs).view(jnp.int32)
            held = device[:, None] == lax.axis_index(AXES)
            return lax.psum(jnp.where(held, bits, 0), AXES).view(jnp.float32)

        return on_each(self.mesh, read, ("panels", "whole"))(matrix.replace(master=None), outputs)

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        return self.linears(x, [matrix], bounds)[0]

    def linears(self, x: Array, matrices: Sequence[Matrix], bounds: Array) -> list[Array]:
        """One gather for all the products, or none for attention's q, k and v.

        Those are the only three that come together. Where each device's panels are just its own
        heads, they stay there. Any other reader would get the same numbers, after a gather.
        """
        by_head = len(matrices) == 3 and all(map(self._falls_on_heads, matrices))

        def multiply(x: Array, matrices: list[ShardedMatrix], bounds: Array) -> list[Array]:
            own = self.inner.linears(x, [matrix.local() for matrix in matrices], bounds)
            if by_head:
                return own
            gathered = lax.all_gather(jnp.concatenate(own, 1), AXES, axis=1)
            parts = jnp.split(gathered, np.cumsum([y.shape[1] for y in own[:-1]]), axis=2)
            pairs = zip(parts, matrices, strict=True)
            return [part.reshape(len(x), -1)[:, : matrix.outputs] for part, matrix in pairs]

        gives = "heads" if by_head else "whole"
        run = on_each(self.mesh, multiply, ("whole", "panels", "whole"), gives)
        return run(x, [matrix.replace(master=None) for matrix in matrices], bounds)

    def _falls_on_heads(self, matrix: Matrix) -> bool:
        _, panels, _, width = matrix.planes["low"].shape
        return self.mesh.shape["copies"] == 1 and panels * width == matrix.outputs

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        keys: Pool,
        values: Pool,
        at: Placement,
        params: AttentionParams,
    ) -> tuple[Array, Pool, Pool]:
        parts = self._query_parts(Heads(q.shape[1], k.shape[1], k.shape[2], not values.size))

        def attend(by_head: tuple, at: Placement, rope: Array) -> tuple[Array, Pool, Pool]:
            q, sinks, *kv = by_head
            if parts > 1:
                part = lax.axis_index("copies") % parts
                q, sinks = jax.tree.map(lambda x: _part_of_heads(x, part, parts), (q, sinks))
            own = params._replace(rope=rope, sinks=None if sinks is None else sinks[0])
            out, keys, values = self.inner.attention(q, *kv, at, own)  # type: ignore[call-arg]
            if parts > 1:
                out = lax.all_gather(out, "copies", axis=1, tiled=True)[:, : parts * q.shape[1]]
            return lax.all_gather(out, "heads", axis=1, tiled=True), keys, values

        run = on_each(self.mesh, attend, ("heads", "whole", "whole"), ("whole", "heads", "heads"))
        sinks = None if params.sinks is None else params.sinks[None]
        out, *pools = run((q, sinks, k, v, keys, values), at, params.rope)
        return out, pools[0] if k.size else keys, pools[1] if v.size else values

    def _query_parts(self, heads: Heads) -> int:
        """Every device holds a latent whole, so they split its query heads, as far as those go."""
        return math.gcd(heads.heads, self.mesh.shape["copies"]) if heads.latent else 1

    def convolve(
        self, x: Array, weight: Array, bias: Array | None, tails: Tails, at: Placement, silu: bool
    ) -> tuple[Array, Tails]:
        whole = on_each(self.mesh, partial(self.inner.convolve, silu=silu))
        return whole(x, weight, bias, tails, at)

    def recurrence(
        self, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
    ) -> tuple[Array, Matrices]:
        """Each device advances its own heads. All of them get every query and key."""

        def advance(by_head: tuple, q: Array, k: Array, at: Placement) -> tuple[Array, Matrices]:
            v, (step, beta, *learned), states = by_head
            own = Gates(step, beta, *jax.tree.map(jnp.ravel, learned))
            y, states = self.inner.recurrence((q, k, v), own, states, at, params)
            return lax.all_gather(y, "heads", axis=1, tiled=True), states

        run = on_each(self.mesh, advance, ("heads", *["whole"] * 3), ("whole", "heads"))
        return run((qkv[2], jax.tree.map(jnp.atleast_2d, gates), states), *qkv[:2], at)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        """The norm of each head stays where its head is."""
        groups = self.mesh.shape["heads"]
        part = "heads" if x.ndim == 3 and x.shape[1] % groups == 0 else "whole"

        def normalize(own: Array, weight: Array, bias: Array | None, count: Count) -> Array:
            # Repeated up to the whole shape, on which `xla`'s order of sums depends.
            whole = jnp.concatenate([own] * (x.shape[1] // own.shape[1]), 1)
            return self.inner.norm(whole, weight, bias, eps, count)[:, : own.shape[1]]

        return on_each(self.mesh, normalize, (part, *["whole"] * 3), part)(x, weight, bias, count)

    # The rest is cheap, so every device does all of it.

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        return on_each(self.mesh, partial(self.inner.apply, function))(x, factor, count)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        return on_each(self.mesh, self.inner.multiply_add)(a, b, c)

    def weighted_sum(self, x: Array, rows: Array, shares: Array, count: Count) -> Array:
        return on_each(self.mesh, self.inner.weighted_sum)(x, rows, shares, count)

    def divide(self, a: ArrayLike, b: ArrayLike) -> Array:
        return on_each(self.mesh, self.inner.divide)(a, b)

    def sqrt(self, x: Array) -> Array:
        return on_each(self.mesh, self.inner.sqrt)(x)

    def total(self, x: Array) -> Array:
        return on_each(self.mesh, self.inner.total)(x)

    def log_softmax(self, x: Array) -> Array:
        return on_each(self.mesh, self.inner.log_softmax)(x)

    def shortest_prefix(self, scores: Array, weights: Array, target: Array) -> Array:
        return on_each(self.mesh, self.inner.shortest_prefix)(scores, weights, target)

    def gumbel_argmax(self, logits: Array, key: Array) -> Array:
        return on_each(self.mesh, self.inner.gumbel_argmax)(logits, key)
