"""Any back end's kernels, run across a mesh of devices.

No sum is split. A device computes whole panels of a product and whole heads of attention, just as
one device alone would, and the parts are gathered. So the mesh changes no bit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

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
from jaxllm.kernels.matrix import Matrix
from jaxllm.kernels.quantized import Tensor

# Devices along "heads" hold different KV heads. A mesh with more devices than the model has KV
# heads repeats each along "copies", and still splits the weights over all its devices.
AXES = ("heads", "copies")

RULES: dict[Part, PartitionSpec] = {
    "panels": PartitionSpec(None, AXES),  # every plane of every matrix
    "heads": PartitionSpec(None, "heads"),  # the cache's pools, and attention's q, k and v
    "whole": PartitionSpec(),  # activations, norms, biases, rope, rows and samplers
}


def _on_each(mesh: Mesh, function: Callable, takes: Any = "whole", gives: Any = "whole") -> Any:
    """Runs a function on every device's own parts, hidden from XLA's partitioner."""
    in_specs, out_specs = jax.tree.map(RULES.__getitem__, (takes, gives))
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


class ShardedMatrix(Matrix):
    """Every device holds as many panels as the others; those past the last output are zeros."""

    mesh: Mesh = struct.field(pytree_node=False)

    def local(self) -> Matrix:
        """One device's panels, inside `_on_each`."""
        _, panels, _, width = self.planes["low"].shape
        return Matrix(self.planes, self.kind, panels * width)

    def rows(self, outputs: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
        def look_up(matrix: ShardedMatrix, outputs: Array) -> Array:
            own = matrix.local()
            device, row = jnp.divmod(outputs, own.outputs)
            # A sum of the bits, since a sum of the floats would turn -0.0 into 0.0.
            bits = jnp.where(device[:, None] == lax.axis_index(AXES), own.rows(row).view("i4"), 0)
            return lax.psum(bits, AXES).view(jnp.float32)

        return _on_each(self.mesh, look_up, ("panels", "whole"))(self, outputs)


@dataclass(frozen=True)
class ShardedKernels(Kernels):
    """The mesh has the axes `AXES`. Name and revision are the inner kernels', as the bits are."""

    inner: Kernels
    mesh: Mesh

    @property
    def page_size(self) -> int:  # type: ignore[override]
        return self.inner.page_size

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
        share = needs._replace(
            matrices=frozenset((kind, -(-o // devices), i) for kind, o, i in needs.matrices),
            heads=frozenset(Heads(q // groups, kv // groups, size) for q, kv, size in needs.heads),
        )
        return replace(self, inner=self.inner.checked(share))

    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        return self.inner.panels(tensor, zeros)

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a plane, once every device has as many panels."""
        matrices, panels, *rest = shape
        return matrices, panels + -panels % self.mesh.size, *rest

    def pack(self, tensor: Tensor, zeros: Zeros = np.zeros) -> Matrix:
        """Sends each device of this host its own panels, and no others."""
        kind, planes = self.panels(tensor)
        sharding = self.sharding("panels")

        def spread(plane: np.ndarray) -> Array:
            shape = self.padded(plane.shape)

            def part(index: Any) -> np.ndarray:
                own, real = zeros(sharding.shard_shape(shape), plane.dtype), plane[index]
                own[:, : real.shape[1]] = real
                return own

            return jax.make_array_from_callback(shape, sharding, part)

        return ShardedMatrix(jax.tree.map(spread, planes), kind, tensor.shape[-2], self.mesh)

    def linear(self, x: Array, matrix: Matrix, bounds: Array) -> Array:
        def multiply(x: Array, matrix: ShardedMatrix, bounds: Array) -> Array:
            own = self.inner.linear(x, matrix.local(), bounds)
            return lax.all_gather(own, AXES, axis=1, tiled=True)[:, : matrix.outputs]

        return _on_each(self.mesh, multiply, ("whole", "panels", "whole"))(x, matrix, bounds)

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
        def attend(by_head: tuple, at: Placement, rope: Array) -> tuple[Array, Pool, Pool]:
            own, keys, values = self.inner.attention(*by_head, at, params._replace(rope=rope))  # type: ignore[call-arg]
            return lax.all_gather(own, "heads", axis=1, tiled=True), keys, values

        run = _on_each(self.mesh, attend, ("heads", "whole", "whole"), ("whole", "heads", "heads"))
        return run((q, k, v, keys, values), at, params.rope)

    # The rest is cheap, so every device does all of it.

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, count: Count) -> Array:
        def normalize(x: Array, weight: Array, bias: Array | None, count: Count) -> Array:
            return self.inner.norm(x, weight, bias, eps, count)

        return _on_each(self.mesh, normalize)(x, weight, bias, count)

    def apply(
        self, function: Function, x: Array, factor: Array | None = None, count: Count | None = None
    ) -> Array:
        return _on_each(self.mesh, partial(self.inner.apply, function))(x, factor, count)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        return _on_each(self.mesh, self.inner.multiply_add)(a, b, c)

    def divide(self, a: ArrayLike, b: ArrayLike) -> Array:
        return _on_each(self.mesh, self.inner.divide)(a, b)

    def sqrt(self, x: Array) -> Array:
        return _on_each(self.mesh, self.inner.sqrt)(x)

    def total(self, x: Array) -> Array:
        return _on_each(self.mesh, self.inner.total)(x)

    def log_softmax(self, x: Array) -> Array:
        return _on_each(self.mesh, self.inner.log_softmax)(x)

    def shortest_prefix(self, scores: Array, weights: Array, target: Array) -> Array:
        return _on_each(self.mesh, self.inner.shortest_prefix)(scores, weights, target)

    def gumbel_argmax(self, logits: Array, key: Array) -> Array:
        return _on_each(self.mesh, self.inner.gumbel_argmax)(logits, key)
