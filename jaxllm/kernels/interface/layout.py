"""How a back end lays weights and cells out in memory, and on which devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from jaxllm.kernels.matrix import Matrix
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

    def pack(self, tensor: Tensor, zeros: Zeros = np.zeros) -> Matrix:
        """Puts a host tensor on the device, in panels."""
        kind, planes = self.panels(tensor, zeros)
        return Matrix(jax.device_put(planes, may_alias=True), kind, tensor.shape[-2])


def panel_shape(plane: np.ndarray, width: int) -> tuple[int, int, int, int]:
    matrices, outputs, n = plane.shape
    return matrices, -(-outputs // width), n, width
