"""How a back end lays weights and cells out in memory, and on which devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxllm.kernels.matrix import PLAIN_TYPES, Matrix, expand
from jaxllm.kernels.quantized import Tensor

Part = Literal["panels", "heads", "whole"]  # how an array is split over a mesh
Zeros = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
Panels = dict[str, Shaped[np.ndarray, "matrices panels _n width"]]


class Layout(ABC):
    page_size: int
    key_block = 64  # attention reads a row in blocks that start at multiples of this

    @property
    def cache_type(self) -> str:
        return "f16"

    def cell_shape(self, kv_heads: int, head_dim: int) -> tuple[int, int]:
        """How a pool holds the heads of one cell."""
        return kv_heads, head_dim

    def sharding(self, part: Part = "whole") -> Sharding | None:
        """Where arrays belong. None is the default device."""
        return None

    def put(self, array: np.ndarray) -> Array:
        """Puts a host array on the device, or whole on each of a mesh's."""
        return jax.device_put(array)

    @abstractmethod
    def panels(self, tensor: Tensor, zeros: Zeros = np.zeros) -> tuple[str, Panels]:
        """A host tensor's kind, and its planes laid out in panels, in memory from `zeros`."""

    def put_panels(
        self, kind: str, planes: Panels, outputs: int, zeros: Zeros = np.zeros
    ) -> Matrix:
        """Puts what `panels` gave on the device. Any copy on the host is in memory from `zeros`."""
        return Matrix(jax.device_put(planes, may_alias=True), kind, outputs)

    def pack(self, tensor: Tensor) -> Matrix:
        """Puts a host tensor on the device, in panels."""
        return self.put_panels(*self.panels(tensor), tensor.shape[-2])

    def unpack(self, matrix: Matrix) -> dict[str, Shaped[Array, "matrices _n outputs"]]:
        """Undoes `pack` on the device: each plane as one panel. Its `n` may still be padded."""
        joined = {name: plane.swapaxes(1, 2) for name, plane in matrix.planes.items()}
        return {k: x.reshape(*x.shape[:2], -1)[..., : matrix.outputs] for k, x in joined.items()}

    def values(self, matrix: Matrix, inputs: int) -> Float[Array, "matrices inputs outputs"]:
        """The weights of any kind of matrix, transposed, in float32."""
        expanded = jax.vmap(partial(expand, matrix.kind))(self.unpack(matrix))
        return expanded[:, :inputs].astype(jnp.float32)

    def repack(self, matrix: Matrix, weights: Float[Array, "matrices outputs inputs"]) -> Matrix:
        """A plain matrix with other weights, rounded to its type and laid out on the device."""
        old = matrix.planes["low"]
        matrices, panels, n, width = old.shape
        stored = weights.astype(PLAIN_TYPES[matrix.kind]).view(old.dtype)
        padding = (0, 0), (0, panels * width - matrix.outputs), (0, n - weights.shape[2])
        low = jnp.pad(stored, padding).reshape(matrices, panels, width, n).mT
        return matrix.replace(planes={"low": low})


def panel_shape(plane: np.ndarray, width: int) -> tuple[int, int, int, int]:
    matrices, outputs, n = plane.shape
    return matrices, -(-outputs // width), n, width
