"""Finding the decoder's tensors in a file, under a family's own names and arrangement."""

import math

import numpy as np

from jaxllm.checkpoints.checkpoint import Inventory
from jaxllm.checkpoints.weights import FLOATS, KINDS, LazyTensor, stacked
from jaxllm.checkpoints.weights.codes import values
from jaxllm.errors import ModelError
from jaxllm.models.config import Layer, ModelConfig
from jaxllm.models.families import conversions
from jaxllm.models.families.conversions import Conversion, Rows, Values
from jaxllm.models.families.family import TensorNames
from jaxllm.models.layers.kind import Tensors


def find_tensors(config: ModelConfig, names: TensorNames, file: Inventory) -> dict[str, LazyTensor]:
    specs = config.tensors()
    tensors = {name: _find(name, specs, config, names, file) for name in specs}
    file.discard(lambda stored: names.unused(stored, config))
    return tensors


def find_present(config: ModelConfig, names: TensorNames, file: Inventory) -> dict[str, LazyTensor]:
    """As `find_tensors`, for a file that holds only some of them."""
    specs = config.tensors()
    return {
        name: _find(name, specs, config, names, file)
        for name in specs
        if any(
            x.format(0) in file for stack in (False, True) for x in _spellings(names, name, stack)
        )
    }


def _find(
    name: str, specs: Tensors, config: ModelConfig, names: TensorNames, file: Inventory
) -> LazyTensor:
    *path, role, leaf = name.split(".")
    layer, spec = config.layers[int(path[1])] if path else None, specs[name]
    weight = specs[".".join([*path, role, "weight"])]
    is_stack = weight.part == "panels" and len(weight.shape) == 3

    spellings = _spellings(names, name, is_stack)
    stored = max(spellings, key=lambda spelling: spelling.format(0) in file, default=name)
    stem, roles = spellings.get(stored, ("", [role]))
    if "{}" in stored:
        tensor = stacked([_take(file, stored.format(expert)) for expert in range(spec.shape[0])])
    else:
        tensor = _take(file, stored)

    def converted(tensor: LazyTensor, conversion: Conversion) -> LazyTensor:
        return _converted(tensor, conversion, layer, stored, is_matrix=spec.part == "panels")

    if names.transposed_experts and is_stack and leaf == "weight" and tensor.kind in FLOATS:
        tensor = converted(tensor, conversions.TRANSPOSED)
    if own := names.convert.get((stem, role)):
        return _fitted(converted(tensor, own), spec.shape)
    if stem in names.convert:
        tensor = converted(tensor, names.convert[stem])
    elif names.transposed and layer and spec.part == "panels":
        tensor = converted(tensor, conversions.TRANSPOSED)
    elif names.norms_less_one and role.endswith("norm"):
        tensor = converted(tensor, conversions.LESS_ONE)
    parts = {x: specs.get(".".join([*path, x, leaf])) for x in roles}
    if len(rows := {x: part.shape[is_stack] for x, part in parts.items() if part}) > 1:
        tensor = _rows_of(role, rows, tensor, stored, axis=int(is_stack))
    if names.rope_pairs and role in ("query", "key") and tensor.shape == spec.shape:
        tensor = converted(tensor, conversions.ROPE_PAIRS)
    return _fitted(tensor, spec.shape)


def _take(file: Inventory, stored: str) -> LazyTensor:
    if (tensor := file.take(stored)).kind not in KINDS:
        raise ModelError(f"tensor {stored} has the unsupported type {tensor.kind}")
    return tensor


def _spellings(names: TensorNames, name: str, is_stack: bool) -> dict[str, tuple[str, list[str]]]:
    """What a file may call a tensor. With each name, its entry and all that it would hold."""
    *layer, role, leaf = name.split(".")
    prefix = f"{names.layers}.{layer[1]}." if layer else ""
    single = {**names.linears, **names.others}
    stacks = is_stack and any(role in roles.split() for roles in names.experts.values())
    return {
        prefix + stem + ending: (stem, roles.split())
        for stem, roles in (names.experts if stacks else single).items()
        if role in roles.split()
        for ending in (f".{leaf}", "" if leaf == "weight" else "_bias")  # or a bare parameter
    }


def _converted(
    tensor: LazyTensor, conversion: Conversion, layer: Layer | None, name: str, is_matrix: bool
) -> LazyTensor:
    """Tries the conversion on an array that takes no memory, to learn the shape that it gives."""
    if tensor.kind not in FLOATS and isinstance(conversion, Values) and conversion.widens:
        read = tensor.read
        tensor = LazyTensor("float32", tensor.shape, lambda: values(read()))
    if tensor.kind not in FLOATS and not (is_matrix and isinstance(conversion, Rows)):
        raise ModelError(f"tensor {name} cannot be read while it is quantized, as {tensor.kind}")

    def convert(array: np.ndarray) -> np.ndarray:
        if not isinstance(conversion, Rows):
            return conversion.change(array if is_matrix else np.asarray(array, "f4"), layer)
        if is_matrix:
            return conversion.move(array, layer)
        return conversion.move(array[..., None], layer)[..., 0]

    *rows, width = tensor.shape or (1,)
    by_rows = is_matrix and isinstance(conversion, Rows)
    try:
        shape = convert(np.broadcast_to(np.float32(0), (*rows, 1 if by_rows else width))).shape
    except (ValueError, IndexError):
        raise ModelError(
            f"tensor {name} has shape {tensor.shape}, which the model's settings do not fit"
        ) from None
    if is_matrix or isinstance(conversion, Rows):
        return tensor.rearranged((*shape[:-1], width) if by_rows else shape, convert)
    return LazyTensor("float32", shape, lambda: convert(np.asarray(tensor.read())))


def _fitted(tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """Files differ in axes of length one, and in whether they group the values of a vector."""

    def squeezed(sizes: tuple[int, ...]) -> list[int]:
        return [size for size in sizes if size != 1]

    fits = squeezed(tensor.shape) == squeezed(shape) or shape == (math.prod(tensor.shape),)
    if tensor.shape == shape or not fits:
        return tensor
    return tensor.rearranged(shape, lambda plane: plane.reshape(*shape[:-1], -1))


def _rows_of(
    role: str, rows: dict[str, int], fused: LazyTensor, name: str, axis: int
) -> LazyTensor:
    """One of the matrices, of so many rows each, that a fused tensor holds."""
    ends, shape = np.cumsum([*rows.values()]), fused.shape
    if shape[axis : axis + 1] != (ends[-1],):
        raise ModelError(f"tensor {name} has shape {shape}, but needs {ends[-1]} rows")
    part, index = (*shape[:axis], rows[role], *shape[axis + 1 :]), list(rows).index(role)
    return fused.rearranged(part, lambda whole: np.split(whole, ends, axis)[index].copy())
