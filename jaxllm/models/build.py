"""Putting a checkpoint's tensors on the device, one at a time."""

import contextlib
import math
import mmap
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxllm.kernels import Kernels
from jaxllm.kernels.quantized import Tensor
from jaxllm.models import rope
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Block, Model, Weights, distinct_ropes


def build_model(
    config: ModelConfig, read: Callable[[str], Tensor], kernels: Kernels, positions: int
) -> Model:
    """`read` gives each tensor of `config.tensor_shapes()`."""
    zeros = _Arena().zeros if jax.default_backend() == "cpu" else np.zeros
    ends: Block = {}
    layers: tuple[Block, ...] = tuple({} for _ in config.layers)
    for name, shape in config.tensor_shapes().items():
        *path, owner, field = name.split(".")
        block = layers[int(path[1])] if path else ends
        if len(shape) > 1:
            block[owner] = Weights(kernels.pack(read(name), zeros))
            continue
        vector = jax.device_put(np.asarray(read(name), np.float32))
        block[owner] = Weights(vector) if field == "weight" else block[owner]._replace(bias=vector)
    ropes = tuple(jax.device_put(rope.table(kind, positions)) for kind in distinct_ropes(config))
    return Model(ends, layers, ropes, config, kernels)


class _Arena:
    """Memory in huge pages, which a decode step streams faster, aligned so that JAX adopts it."""

    _CHUNK = 256 << 20
    _ALIGNMENT = 64

    def __init__(self) -> None:
        self._rest = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._rest):
            chunk = mmap.mmap(-1, max(size, self._CHUNK), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._rest = np.frombuffer(chunk, np.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % self._ALIGNMENT :]
        return taken.view(dtype).reshape(shape)
