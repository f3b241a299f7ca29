"""Putting a checkpoint's tensors on the device, with few of them on the host at a time."""

import contextlib
import math
import mmap
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxllm.errors import ModelError
from jaxllm.kernels import Kernels
from jaxllm.kernels.matrix import Reordered
from jaxllm.kernels.quantized import Quantized, Tensor
from jaxllm.models import rope
from jaxllm.models.config import ModelConfig
from jaxllm.models.layers.ops import LayerWeights, Weights
from jaxllm.models.model import Model

_AT_ONCE = 8


def build_model(
    config: ModelConfig,
    read: Callable[[str], Tensor],
    kernels: Kernels,
    positions: int,
    shared: Mapping[str, Any] | None = None,
) -> Model:
    """`read` gives each tensor of `config.tensor_shapes()`, but for those `shared` with a model."""
    on_cpu = jax.default_backend() == "cpu"
    zeros = _Arena().zeros if on_cpu else np.zeros
    tensors = dict(shared or {})
    specs = {name: spec for name, spec in config.tensors().items() if name not in tensors}

    def place(named: tuple[str, Tensor]) -> Any:
        name, tensor = named
        if tensor.shape != specs[name].shape:
            raise ModelError(f"{name} has shape {tensor.shape}, but must have {specs[name].shape}")
        if isinstance(tensor, Quantized) and tensor.order is not None:
            order = kernels.put(tensor.order.reshape(-1, tensor.shape[-1]))
            return Reordered(kernels.pack(tensor, zeros), order)
        if specs[name].part == "panels":
            return kernels.pack(tensor, zeros)
        return kernels.put(np.asarray(tensor, np.float32))

    placed = (map if on_cpu else _overlapped)(place, ((name, read(name)) for name in specs))
    tensors |= zip(specs, placed, strict=True)
    tables = (rope.table(kind, positions) for kind in config.ropes)
    ropes = [kernels.put(_paged_out(table) if on_cpu else table) for table in tables]
    return assemble(config, kernels, tensors, ropes)


def assemble(
    config: ModelConfig, kernels: Kernels, tensors: Mapping[str, Any], ropes: Iterable[Any]
) -> Model:
    """From the matrices and vectors of `config.tensor_shapes()`, in that order."""
    outer: LayerWeights = {}
    layers: tuple[LayerWeights, ...] = tuple({} for _ in config.layers)
    for name, tensor in tensors.items():
        *path, role, leaf = name.split(".")
        owner = layers[int(path[1])] if path else outer
        owner[role] = Weights(tensor) if leaf == "weight" else owner[role]._replace(bias=tensor)
    embeddings = outer.pop("embedding"), outer.pop("positions", None)
    last = outer.pop("final_norm"), outer.pop("head", None)
    return Model(*embeddings, layers, *last, tuple(ropes), config, kernels, outer)


def _paged_out(table: np.ndarray) -> np.ndarray:
    """Mapped from a nameless file, so that only the positions in use are resident."""
    if table.nbytes >= 1 << 20:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            table.tofile(file)
            return np.asarray(np.memmap(file, table.dtype, "r", shape=table.shape))
    return table


def _overlapped(place: Callable[[Any], Any], tensors: Iterable[Any]) -> Iterator[Any]:
    """Like `map`, a few at once: one core lays panels out far slower than an accelerator loads."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        started: deque[Future] = deque()
        for tensor in tensors:
            started.append(threads.submit(place, tensor))
            if len(started) > _AT_ONCE:
                yield started.popleft().result()
        yield from (future.result() for future in started)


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
