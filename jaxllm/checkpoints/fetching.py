"""The way back from the devices: a model that has been placed, as a checkpoint again."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.weights import FLOATS, narrowed
from jaxllm.kernels import Kernels
from jaxllm.kernels.matrix import PLAIN_TYPES, Matrix, Reordered
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor
from jaxllm.models import parameters
from jaxllm.models.adapters import OUTSIDE, Adapter, Factors, Place
from jaxllm.models.model import Model


def fetched(model: Model, loaded: Checkpoint) -> Checkpoint:
    """Each tensor comes to the host when it is read: as it was loaded, unless it has changed."""
    entries = parameters.entries(model)

    def read(name: str) -> Any:
        with jax.set_mesh(None):  # a fingerprint may first be read under any mesh of the user's
            tensor = _tensor(model.kernels, *entries[name])
        kind = FLOATS.get(loaded.kinds.get(name, ""))
        return narrowed(tensor, kind) if kind and isinstance(tensor, np.ndarray) else tensor

    def stems(leaf: str) -> list[str]:
        return [name.removesuffix(leaf) for name in entries if name.endswith(leaf)]

    factors = {
        place_of(stem): Factors(read(f"{stem}.lora_down"), read(f"{stem}.lora_up"))
        for stem in stems(".lora_up")
    }
    scales = {place_of(stem): read(f"{stem}.lora_scale") for stem in stems(".lora_scale")}
    return replace(loaded, read=read, adapter=Adapter(factors, scales) if factors else None)


def place_of(stem: str) -> Place:
    """Of a tensor's name without its ending, such as "layers.3.query"."""
    *path, role = stem.split(".")
    return int(path[1]) if path else OUTSIDE, role


def _tensor(kernels: Kernels, stored: parameters.Stored, shape: tuple[int, ...]) -> Tensor:
    if isinstance(stored, Reordered):
        order = _on_host(kernels, stored.order).reshape(*shape[:-2], 1, shape[-1])
        matrix: Any = _tensor(kernels, stored.matrix, shape)
        return Quantized(matrix.kind, matrix.planes, order)
    if not isinstance(stored, Matrix):
        return _on_host(kernels, stored)
    rows = _rows(kernels, stored)

    def plane(name: str, width: int, dtype: np.dtype) -> np.ndarray:
        return _on_host(kernels, rows[name])[..., :width].view(dtype).reshape(*shape[:-1], width)

    if stored.kind in PLAIN_TYPES:
        return plane("low", shape[-1], PLAIN_TYPES[stored.kind])
    planes = FORMATS[stored.kind].planes(shape[-1])
    return Quantized(stored.kind, {name: plane(name, *x) for name, x in planes.items()})


@partial(jax.jit, static_argnums=0)
def _rows(kernels: Kernels, matrix: Matrix) -> dict[str, Array]:
    return {name: plane.mT for name, plane in kernels.unpack(matrix).items()}


def _on_host(kernels: Kernels, array: Array) -> np.ndarray:
    if not array.is_fully_addressable:  # some of it is on other hosts
        array = jax.device_put(array, kernels.sharding())
    # JAX keeps a host copy for as long as an array lives, so it is a temporary that is fetched.
    return np.asarray(array.copy())
