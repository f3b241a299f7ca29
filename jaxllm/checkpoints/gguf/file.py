"""The metadata and tensors of a GGUF file or split set, whatever model they hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxllm.checkpoints.gguf.header import Header, TensorInfo, read_header
from jaxllm.checkpoints.gguf.scales import with_scales
from jaxllm.checkpoints.reading import leading_bytes, parsing, require_size
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, by_row_chunks, read_array
from jaxllm.checkpoints.weights.ggml_blocks import CONVERSIONS, kind_of, to_planes
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import Tensor

_FLOAT_KINDS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class GgufFiles:
    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, LazyTensor]
    widened: dict[
        str, float
    ]  # GGML types that take notably more memory than the file, and how much


def read_files(paths: list[Path]) -> GgufFiles:
    """Joins a whole split set."""
    parts = [read_file(part) for part in paths]
    metadata = parts[0].metadata
    found = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise ModelError(
            f"{paths[0]} is one of {count!r} files, but its name implies {len(paths)}; "
            "split sets are named NAME-00001-of-0000N.gguf"
        )
    numbers = [part.metadata.get("split.no", 0) for part in parts]
    total = sum(len(part.tensors) for part in parts)
    expected = metadata.get("split.tensors.count", total)
    if numbers != list(range(len(parts))) or not len(found) == total == expected:
        raise ModelError(f"the files of {paths[0]} do not belong to one split set")
    widened = {name: ratio for part in parts for name, ratio in part.widened.items()}
    return GgufFiles(tuple(paths), metadata, with_scales(found), widened)


def read_file(path: Path) -> GgufFiles:
    if not path.exists():
        raise ModelError(f"the shard {path} is missing")
    leading_bytes(path)  # a Git LFS pointer, perhaps
    with parsing(path, "GGUF"), path.open("rb") as file:
        header = read_header(file, path)
        require_size(path, max((entry.end for entry in header.tensors), default=0))
        tensors = lazy_tensors(path, header)
    ratios = {x.type.name: tensors[x.name].nbytes / (x.end - x.offset) for x in header.tensors}
    widened = {name: ratio for name, ratio in ratios.items() if ratio > 1.15}
    return GgufFiles((path,), header.metadata, tensors, widened)


def lazy_tensors(path: Path, header: Header) -> dict[str, LazyTensor]:
    return {entry.name: _lazy(path, entry) for entry in header.tensors}


def _lazy(path: Path, entry: TensorInfo) -> LazyTensor:
    _, ggml_type, shape, offset = entry
    if kind := _FLOAT_KINDS.get(ggml_type.name):
        dtype = FLOATS[kind]
        return LazyTensor(kind, shape, lambda: read_array(path, offset, dtype, shape))

    if ggml_type.name not in CONVERSIONS:
        raise ModelError(f"{path} has tensors of the unsupported type {ggml_type.name}")
    block, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    row_bytes, held_as = shape[-1] // block * block_bytes, kind_of(ggml_type.name, shape[-1])

    def convert(rows: slice) -> Tensor:
        size = (rows.stop - rows.start, row_bytes)
        data = read_array(path, offset + rows.start * row_bytes, np.dtype("uint8"), size)
        return to_planes(data, ggml_type.name, shape[-1])

    return LazyTensor(held_as, shape, lambda: by_row_chunks(held_as, shape, convert))
