"""Finding the decoder's tensors in a file, under a family's own names and arrangement."""

import math
from typing import NamedTuple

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


class Origin(NamedTuple):
    """How one of the decoder's tensors is made from one of a file's."""

    stored: str  # `{}` is an expert's number, where a stack is made of several
    conversions: list[Conversion]
    stages: list[LazyTensor]  # before each conversion, after the last, and in the decoder's shape
    layer: Layer | None
    is_matrix: bool

    def undo(self, array: np.ndarray) -> np.ndarray:
        """The file's tensor, from the decoder's. It is zero wherever that has no part in it."""
        steps = zip(self.conversions, self.stages, self.stages[1:], strict=False)
        for conversion, before, after in reversed([*steps]):
            if isinstance(conversion, Values) and conversion.undo:
                array = conversion.undo(array.reshape(after.shape))
                continue
            # Moving the numbers of the rows, or of the values, shows where each came from.
            width = before.shape[-1] if self.is_matrix and isinstance(conversion, Rows) else 1
            rows = np.zeros((math.prod(before.shape) // width, width), np.float32)
            shape = before.shape[:-1] if width > 1 else before.shape
            numbers = np.arange(len(rows)).reshape(shape)
            numbers = numbers[..., None] if isinstance(conversion, Rows) else numbers
            rows[conversion[0](numbers, self.layer).ravel()] = array.reshape(-1, width)
            array = rows
        return array.reshape(self.stages[0].shape)


def find_origins(config: ModelConfig, names: TensorNames, file: Inventory) -> dict[str, Origin]:
    specs = config.tensors()
    origins = {name: _find(name, specs, config, names, file) for name in specs}
    file.discard(lambda stored: names.unused(stored, config))
    return origins


def find_tensors(config: ModelConfig, names: TensorNames, file: Inventory) -> dict[str, LazyTensor]:
    return {name: x.stages[-1] for name, x in find_origins(config, names, file).items()}


def find_present(config: ModelConfig, names: TensorNames, file: Inventory) -> dict[str, LazyTensor]:
    """As `find_tensors`, for a file that holds only some of them."""
    specs = config.tensors()
    return {
        name: _find(name, specs, config, names, file).stages[-1]
        for name in specs
        if any(
            x.format(0) in file for stack in (False, True) for x in _spellings(names, name, stack)
        )
    }


def _find(
    name: str, specs: Tensors, config: ModelConfig, names: TensorNames, file: Inventory
) -> Origin:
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

    origin = Origin(stored, [], [tensor], layer, spec.part == "panels")
    stages = origin.stages

    def convert(conversion: Conversion) -> None:
        origin.conversions.append(conversion)
        stages.append(_converted(stages[-1], conversion, layer, stored, origin.is_matrix))

    if names.transposed_experts and is_stack and leaf == "weight" and tensor.kind in FLOATS:
        convert(conversions.TRANSPOSED)
    if own := names.convert.get((stem, role)) or names.convert.get(stem):
        convert(own)
    elif names.transposed and layer and spec.part == "panels":
        convert(conversions.TRANSPOSED)
    elif names.norms_less_one and role.endswith("norm"):
        convert(conversions.LESS_ONE)
    parts = {x: specs.get(".".join([*path, x, leaf])) for x in roles}
    rows = {x: part.shape[is_stack] for x, part in parts.items() if part}
    if len(rows) > 1 and (stem, role) not in names.convert:
        convert(_rows_of(role, rows, stages[-1].shape, stored, axis=int(is_stack)))
    if names.rope_pairs and role in ("query", "key") and stages[-1].shape == spec.shape:
        convert(conversions.ROPE_PAIRS)
    stages.append(_fitted(stages[-1], spec.shape))
    return origin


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


def _rows_of(role: str, rows: dict[str, int], shape: tuple[int, ...], name: str, axis: int) -> Rows:
    """Takes one of the matrices, of so many rows each, that a fused tensor holds."""
    ends, index = np.cumsum([*rows.values()]), list(rows).index(role)
    if shape[axis : axis + 1] != (ends[-1],):
        raise ModelError(f"tensor {name} has shape {shape}, but needs {ends[-1]} rows")
    return Rows(lambda whole, layer: np.split(whole, ends, axis)[index].copy())
