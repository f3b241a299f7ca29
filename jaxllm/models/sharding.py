"""A model on a mesh: which meshes suit it, and what each device holds.

How each kind of array is split is in one table, `RULES` in kernels/mesh.py.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax.sharding import Mesh

from jaxllm.errors import InputError, argument
from jaxllm.kernels import Kernels
from jaxllm.kernels.cells import stored_size
from jaxllm.kernels.interface import Part
from jaxllm.kernels.matrix import PLAIN_KINDS, Matrix
from jaxllm.kernels.mesh import AXES, ShardedMatrix, padded
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor
from jaxllm.kernels.sharded import ShardedKernels
from jaxllm.kv.cache import KVCache
from jaxllm.kv.paged import PagedCache
from jaxllm.kv.snapshot import CellLayout
from jaxllm.models.build import assemble
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model


def divides(config: ModelConfig, devices: int) -> bool:
    """Whether every device can have as many whole KV heads as the others."""
    return all(x.kv_heads % devices == 0 or devices % x.kv_heads == 0 for x in config.head_shapes)


def require_division(config: ModelConfig, count: int) -> None:
    if not divides(config, count):
        heads = " and ".join(map(str, sorted({x.kv_heads for x in config.head_shapes})))
        fewer = max(size for size in range(1, count) if divides(config, size))
        more = next(size for size in itertools.count(count) if divides(config, size))
        raise InputError(
            f"{count} devices cannot share the model's {heads} KV heads evenly: "
            f"use {argument('tensor_parallel', f'{fewer} or {more}', flag_too=True)}, "
            f"or {argument('data_parallel', count)}"
        )


def head_groups(config: ModelConfig, devices: int) -> int:
    """Heads are split as far as they go evenly, which suits a draft model of any shape too."""
    recurrent = (shape[0] for shape, part in config.sequence_states if part == "heads")
    return math.gcd(devices, *(x.kv_heads for x in config.head_shapes), *recurrent)


def make_mesh(config: ModelConfig, devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices).reshape(head_groups(config, len(devices)), -1), AXES)


def spread(kernels: Kernels, config: ModelConfig, devices: Sequence[Any]) -> Kernels:
    """The kernels for a model on these devices. With none, it stays on the default one."""
    return ShardedKernels(kernels, make_mesh(config, devices)) if devices else kernels


def cell_layouts(model: Model, cache_type: str) -> tuple[list[CellLayout], list[CellLayout]]:
    """How each pool of keys, then of values, holds a cell; and how a file does."""
    heads = model.config.cell_heads
    sizes = [(x.kv_heads, x.head_dim) for x in heads] + [(x.kv_heads, x.value_dim) for x in heads]
    cells = [(kv_heads, stored_size(size, cache_type)) for kv_heads, size in sizes]

    def layouts(kernels: Kernels, groups: int = 1) -> list[CellLayout]:
        return [CellLayout(math.prod(x), groups, kernels.cell_shape(*x)) for x in cells]

    if isinstance(kernels := model.kernels, ShardedKernels):
        return layouts(kernels, kernels.mesh.shape["heads"]), layouts(kernels.inner)
    return layouts(kernels), layouts(kernels)


def copy_to(model: Model, devices: Sequence[Any]) -> Model:
    """A sharded model again, on as many other devices."""
    assert isinstance(model.kernels, ShardedKernels)
    mesh = make_mesh(model.config, devices)
    kernels = replace(model.kernels, mesh=mesh)

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, ShardedMatrix):
            return jax.device_put(leaf, kernels.sharding())
        planes = jax.device_put(leaf.planes, kernels.sharding("panels"))
        return leaf.replace(planes=planes, mesh=mesh)

    copied = jax.tree.map(copy, model, is_leaf=lambda leaf: isinstance(leaf, Matrix))
    return copied.replace(kernels=kernels)


def abstract_model(config: ModelConfig, kernels: Kernels, kind: str, positions: int) -> Model:
    """The shapes and shardings of a model whose matrices are all "bf16", "q8_0" or the like.

    It takes no memory, and is enough to compile a step for devices that are not at hand.
    """

    @functools.cache
    def matrix(*shape: int) -> Matrix:
        *stack, outputs, inputs = shape
        _, planes = kernels.panels(_empty_stack(kind, outputs, inputs))

        def abstract(plane: np.ndarray) -> Any:
            size = math.prod(stack), *plane.shape[1:]
            size = padded(kernels.mesh, size) if isinstance(kernels, ShardedKernels) else size
            return _abstract(kernels, "panels", size, plane.dtype)

        fields = jax.tree.map(abstract, planes), kind, outputs
        if isinstance(kernels, ShardedKernels):
            return ShardedMatrix(*fields, kernels.mesh)
        return Matrix(*fields)

    def floats(*shape: int) -> Any:
        return _abstract(kernels, "whole", shape, np.float32)

    specs = config.tensors().items()
    tensors = {name: (matrix if x.part == "panels" else floats)(*x.shape) for name, x in specs}
    ropes = [floats(positions, rope.dims if rope else 0) for rope in config.ropes]
    return assemble(config, kernels, tensors, ropes)


def abstract_cache(model: Model, sequences: int = 1, **settings: Any) -> KVCache:
    """The shapes and shardings of `model.new_cache(sequences, **settings)`."""
    return _abstract_cache(model, lambda: model.new_cache(sequences, **settings))


def abstract_paged_cache(model: Model, rows: int, cache_type: str, *cells: int) -> PagedCache:
    return _abstract_cache(model, lambda: model.paged_cache(rows, cache_type, *cells))


def _abstract_cache(model: Model, make: Callable[[], Any]) -> Any:
    def abstract(part: Part, tree: Any) -> Any:
        return jax.tree.map(lambda x: _abstract(model.kernels, part, x.shape, x.dtype), tree)

    cache = jax.eval_shape(make)
    keys, values = abstract("heads", (cache.keys, cache.values))
    states = tuple(map(abstract, (x.part for x in model.config.sequence_states), cache.states))
    return abstract("whole", cache).replace(keys=keys, values=values, states=states)


def cache_bytes(
    config: ModelConfig, kernels: Kernels, cache_type: str, context: int, rows: int, *cells: int
) -> int:
    """On each device: of the engine's cache, and of the rope tables for its context."""
    model = abstract_model(config, kernels, "bf16", context)
    cache = abstract_paged_cache(model, rows, cache_type, *cells)
    return bytes_on_each_device((cache, model.ropes))


def bytes_on_each_device(arrays: Any) -> int:
    """Of a pytree of arrays, real or abstract."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )


def share_of_weights(config: ModelConfig, kernels: Kernels) -> float:
    """How much of a model each device holds, with its padding and with what all hold whole."""
    if not isinstance(kernels, ShardedKernels):
        return 1.0
    whole = 2 * sum(map(math.prod, config.tensor_shapes().values()))
    return bytes_on_each_device(abstract_model(config, kernels, "bf16", positions=0)) / whole


def _abstract(kernels: Kernels, part: Part, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=kernels.sharding(part))


def _empty_stack(kind: str, outputs: int, inputs: int) -> Tensor:
    """A stack of no matrices, whose panels have the right shape and cost nothing to lay out."""
    if kind in FORMATS:
        planes = FORMATS[kind].planes(inputs).items()
        return Quantized(kind, {name: np.empty((0, outputs, n), x) for name, (n, x) in planes})
    [name] = [name for name, short in PLAIN_KINDS.items() if short == kind]
    return np.empty((0, outputs, inputs), ml_dtypes.bfloat16 if kind == "bf16" else name)
