"""A checkpoint's tensors in a back end's layout, still on the host."""

import contextlib
import math
import mmap
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxllm.errors import ModelError
from jaxllm.kernels.interface import Layout, Zeros
from jaxllm.kernels.quantized import Quantized, Tensor
from jaxllm.models.config import ModelConfig


class Packed(NamedTuple):
    """A matrix has its planes, and perhaps an `order`. Any other tensor has just `values`."""

    kind: str
    arrays: dict[str, np.ndarray]


# Gives a tensor in memory from `Zeros`. This is the part of the work that any thread may do.
Packing = Callable[[Zeros], Packed]


def packings(
    config: ModelConfig, read: Callable[[str], Tensor], layout: Layout
) -> Callable[[str], Packing]:
    """A function that reads a tensor by its name, and leaves the packing for later."""
    specs = config.tensors()

    def pack(name: str, tensor: Tensor, zeros: Zeros) -> Packed:
        if tensor.shape != specs[name].shape:
            raise ModelError(f"{name} has shape {tensor.shape}, but must have {specs[name].shape}")
        if specs[name].part != "panels":
            return Packed("f32", {"values": np.asarray(tensor, np.float32)})
        kind, planes = layout.panels(tensor, zeros)
        if isinstance(tensor, Quantized) and tensor.order is not None:
            planes["order"] = tensor.order.reshape(-1, tensor.shape[-1])
        return Packed(kind, planes)

    return lambda name: partial(pack, name, read(name))


class Arena:
    """Memory in huge pages, which a decode step streams faster, aligned so that JAX adopts it."""

    _CHUNK = 256 << 20
    _ALIGNMENT = 64

    def __init__(self) -> None:
        self._rest, self._lock = np.zeros(0, np.uint8), threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            if size > len(self._rest):
                chunk = mmap.mmap(-1, max(size, self._CHUNK), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                    chunk.madvise(mmap.MADV_HUGEPAGE)
                self._rest = np.frombuffer(chunk, np.uint8)
            taken, self._rest = self._rest[:size], self._rest[size + -size % self._ALIGNMENT :]
        return taken.view(dtype).reshape(shape)
