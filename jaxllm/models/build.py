"""Putting a checkpoint's tensors on the device, with few of them on the host at a time."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxllm.kernels import Kernels
from jaxllm.kernels.matrix import Reordered
from jaxllm.kernels.quantized import Tensor
from jaxllm.models import rope
from jaxllm.models.config import ModelConfig
from jaxllm.models.layers.ops import LayerWeights, Weights
from jaxllm.models.model import Model
from jaxllm.models.packing import Arena, Packing, packings

_AT_ONCE = 8


def build_model(
    config: ModelConfig,
    read: Callable[[str], Tensor],
    kernels: Kernels,
    positions: int,
    shared: Mapping[str, Any] | None = None,
) -> Model:
    """`read` gives each tensor of `config.tensor_shapes()`, but for those `shared` with a model."""
    return from_packings(config, packings(config, read, kernels), kernels, positions, shared)


def from_packings(
    config: ModelConfig,
    start: Callable[[str], Packing],
    kernels: Kernels,
    positions: int,
    shared: Mapping[str, Any] | None = None,
    in_place: bool = False,
) -> Model:
    """`start` is called in order. Packings `in_place` take no memory but their result's."""
    on_cpu = jax.default_backend() == "cpu"
    lasting = Arena().zeros if on_cpu else np.zeros
    zeros = np.zeros if kernels.sharding() else lasting  # a mesh's devices each copy their share
    tensors = dict(shared or {})
    specs = {name: spec for name, spec in config.tensors().items() if name not in tensors}

    def place(named: tuple[str, Packing]) -> Any:
        name, packing = named
        kind, arrays = packing(zeros)
        if specs[name].part != "panels":
            return kernels.put(arrays["values"])
        order = arrays.pop("order", None)
        matrix = kernels.put_panels(kind, arrays, specs[name].shape[-2], lasting)
        return matrix if order is None else Reordered(matrix, kernels.put(order))

    # On a CPU, tensors that wait to be packed would take memory from the model itself.
    each = map if on_cpu and not (in_place and zeros is lasting) else _overlapped
    tensors |= zip(specs, each(place, ((name, start(name)) for name in specs)), strict=True)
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
