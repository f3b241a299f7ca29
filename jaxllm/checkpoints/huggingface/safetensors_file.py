"""Finds the tensors in a safetensors file."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from jaxllm.checkpoints.reading import leading_bytes, parsing, require_size
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, read_array
from jaxllm.errors import ModelError

_KINDS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The parts of quantized matrices keep the file's names for their types. Floats come as bits.
_PARTS = {"I8": "i1", "I32": "i4", "I64": "i8", "U8": "u1", "F8_E4M3": "u1", "F8_E8M0": "u1"}
_DTYPES = FLOATS | {name: np.dtype(code) for name, code in _PARTS.items()}
_LARGEST_HEADER = 100_000_000


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _LARGEST_HEADER


def list_tensors(path: Path) -> dict[str, LazyTensor]:
    start = leading_bytes(path)
    if not is_safetensors(start):
        raise ModelError(f"{path} is not a safetensors file, or is truncated")
    data_start = 8 + int.from_bytes(start[:8], "little")
    with parsing(path, "safetensors"), path.open("rb") as file:
        require_size(path, data_start)
        entries = json.loads(file.read(data_start)[8:])
        entries.pop("__metadata__", None)
        ends = (entry["data_offsets"][1] for entry in entries.values())
        require_size(path, data_start + max(ends, default=0))
        # The library checks that types, shapes and offsets agree; it would read through a mapping.
        with safe_open(path, "numpy"):
            pass

    def lazy(entry: dict[str, Any]) -> LazyTensor:
        kind, shape = _KINDS.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        offset = data_start + entry["data_offsets"][0]
        return LazyTensor(kind, shape, lambda: read_array(path, offset, _DTYPES[kind], shape))

    return {name: lazy(entry) for name, entry in entries.items()}
