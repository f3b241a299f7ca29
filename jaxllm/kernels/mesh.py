"""How arrays and matrices are laid out on a mesh of devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxllm import pytrees
from jaxllm.kernels.interface import Panels, Part, Zeros
from jaxllm.kernels.matrix import Matrix

# Devices along "heads" hold different KV heads. A mesh with more devices than the model has KV
# heads repeats each along "copies", and still splits the weights over all its devices.
AXES = ("heads", "copies")

RULES: dict[Part, PartitionSpec] = {
    "panels": PartitionSpec(None, AXES),  # every plane of every matrix
    "heads": PartitionSpec(None, "heads"),  # the cache's pools, and attention's q, k and v
    "whole": PartitionSpec(),  # activations, norms, biases, rope, rows and samplers
}


def on_each(mesh: Mesh, function: Callable, takes: Any = "whole", gives: Any = "whole") -> Any:
    """Runs a function on every device's own parts, hidden from XLA's partitioner."""
    in_specs, out_specs = jax.tree.map(RULES.__getitem__, (takes, gives))
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


class ShardedMatrix(Matrix):
    """Every device holds as many panels as the others; those past the last output are zeros."""

    mesh: Mesh = pytrees.field(pytree_node=False)

    def local(self) -> Matrix:
        """One device's panels, inside `on_each`."""
        _, panels, _, width = self.planes["low"].shape
        return Matrix(self.planes, self.kind, panels * width)


def padded(mesh: Mesh, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a plane, once every device has as many panels."""
    matrices, panels, *rest = shape
    return matrices, panels + -panels % mesh.size, *rest


def spread(mesh: Mesh, kind: str, planes: Panels, outputs: int, zeros: Zeros) -> ShardedMatrix:
    """Sends each device of this host its own panels, and no others."""
    sharding = NamedSharding(mesh, RULES["panels"])

    def put(plane: np.ndarray) -> Array:
        shape = padded(mesh, plane.shape)

        def part(index: Any) -> np.ndarray:
            own, real = zeros(sharding.shard_shape(shape), plane.dtype), plane[index]
            own[:, : real.shape[1]] = real
            return own

        return jax.make_array_from_callback(shape, sharding, part)

    return ShardedMatrix(jax.tree.map(put, planes), kind, outputs, mesh)
