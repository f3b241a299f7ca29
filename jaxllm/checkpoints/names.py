"""Finding the decoder's tensors in a file, under a family's own names and arrangement."""

import numpy as np

from jaxllm.checkpoints.checkpoint import Inventory
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, pairs_to_halves, stacked
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS
from jaxllm.models.config import ModelConfig
from jaxllm.models.families.family import TensorNames


def find_tensors(config: ModelConfig, names: TensorNames, file: Inventory) -> dict[str, LazyTensor]:
    shapes = config.tensor_shapes()

    def take(stored: str) -> LazyTensor:
        if (tensor := file.take(stored)).kind not in FLOATS and tensor.kind not in FORMATS:
            raise ModelError(f"tensor {stored} has the unsupported type {tensor.kind}")
        return tensor

    def find(name: str, shape: tuple[int, ...]) -> LazyTensor:
        *layer, role, leaf = name.split(".")
        spellings = _spellings(names, name, is_stack := len(shape) == 3)
        stored = max(spellings, key=lambda spelling: spelling.format(0) in file, default=name)
        if "{}" in stored:
            tensor = stacked([take(stored.format(expert)) for expert in range(shape[0])])
        else:
            tensor = take(stored)
        if names.transposed and layer:
            tensor = tensor.rearranged(tensor.shape[::-1], np.transpose)
        if len(roles := spellings.get(stored, ())) > 1:
            rows = {x: shapes[".".join([*layer, x, leaf])][is_stack] for x in roles}
            tensor = _rows_of(role, rows, tensor, stored, axis=int(is_stack))
        if names.rope_pairs and role in ("query", "key"):
            tensor = pairs_to_halves(tensor, config.cell_heads[0].head_dim)
        if names.norms_less_one and role.endswith("norm"):
            return LazyTensor("float32", tensor.shape, lambda: np.asarray(tensor.read(), "f4") + 1)
        return tensor

    return {name: find(name, shape) for name, shape in shapes.items()}


def _spellings(names: TensorNames, name: str, is_stack: bool) -> dict[str, list[str]]:
    """What a file may call a tensor, and all that it would hold under each of those names."""
    *layer, role, leaf = name.split(".")
    prefix = f"{names.layers}.{layer[1]}." if layer else ""
    table = names.experts if is_stack else {**names.linears, **names.others}
    endings = (f".{leaf}", "") if is_stack else (f".{leaf}",)  # transformers 5 gives stacks none
    found = {stem: roles.split() for stem, roles in table.items() if role in roles.split()}
    return {prefix + stem + ending: roles for stem, roles in found.items() for ending in endings}


def _rows_of(
    role: str, rows: dict[str, int], fused: LazyTensor, name: str, axis: int
) -> LazyTensor:
    """One of the matrices, of so many rows each, that a fused tensor holds."""
    ends, shape = np.cumsum([*rows.values()]), fused.shape
    if shape[axis : axis + 1] != (ends[-1],):
        raise ModelError(f"tensor {name} has shape {shape}, but needs {ends[-1]} rows")
    part, index = (*shape[:axis], rows[role], *shape[axis + 1 :]), list(rows).index(role)
    return fused.rearranged(part, lambda whole: np.split(whole, ends, axis)[index].copy())
