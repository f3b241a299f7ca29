"""The metadata and tensors of a GGUF file or split set, whatever model they hold."""

import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from jaxllm.checkpoints.reading import leading_bytes, parsing, require_size
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, by_row_chunks, read_array
from jaxllm.checkpoints.weights.ggml_blocks import CONVERSIONS, to_planes
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import Tensor

_FLOAT_KINDS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MOST_ENTRIES = 2**16
_LONGEST_ARRAY = 2**22
_LARGEST_HEADER = 2**28
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFiles:
    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, LazyTensor]
    widened: dict[str, str]  # GGML types that no kernel has, and the kinds that hold them


class _Reader(gguf.GGUFReader):
    """The library's reader, with bounds checks and with arrays read whole.

    Left alone, it reads past the end of a file in silence, and makes several NumPy objects for
    each element of an array, which takes many seconds on a real vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._limit = path, _LARGEST_HEADER
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        if count > _LONGEST_ARRAY:
            raise ValueError(f"an array claims {count:,} items")
        start = orig_offs + 12
        if item_type == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[GGUFValueType(item_type)], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        self._limit = 2**63
        super()._build_tensors(start_offs, fields)

    def _strings(self, offset: int, count: int) -> tuple[np.ndarray, int]:
        data = self.data.data[: self._limit]
        last_start, strings = len(data) - 8, []
        for _ in range(count):
            if offset > last_start:
                self._require(offset + 8)
            start = offset + 8
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            strings.append(str(data[start:offset], "utf-8", "replace"))
        self._require(offset)
        return np.array(strings, dtype=object), offset

    def _require(self, end: int) -> None:
        if end > len(self.data):
            require_size(self._path, end)
        if end > self._limit:
            raise ValueError(f"its header claims over {self._limit:,} bytes")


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
    widened = {name: kind for part in parts for name, kind in part.widened.items()}
    return GgufFiles(tuple(paths), metadata, found, widened)


def read_file(path: Path) -> GgufFiles:
    if not path.exists():
        raise ModelError(f"the shard {path} is missing")
    start = leading_bytes(path)
    with parsing(path, "GGUF"), np.errstate(over="raise"):
        require_size(path, 24)
        _, version, *counts = struct.unpack_from("<IIQQ", start)
        if start.startswith(b"GGUF") and version not in (2, 3):
            raise ValueError(f"version {version}; only little-endian versions 2 and 3 are read")
        if max(counts) > _MOST_ENTRIES:
            raise ValueError(f"its header claims {max(counts):,} entries")
        reader = _Reader(path)
        metadata = {
            name: field.parts[-1].tolist()
            if field.types[0] == GGUFValueType.ARRAY
            else field.contents()
            for name, field in reader.fields.items()
        }
        for before, after in pairwise(sorted(reader.tensors, key=lambda t: t.data_offset)):
            if before.data_offset + before.n_bytes > after.data_offset:
                raise ValueError(f"the tensors {before.name!r} and {after.name!r} overlap")
        tensors = {entry.name: _lazy(path, entry) for entry in reader.tensors}
    types = {entry.tensor_type.name: tensors[entry.name].kind for entry in reader.tensors}
    widened = {t: kind for t, kind in types.items() if t not in _FLOAT_KINDS and t.lower() != kind}
    return GgufFiles((path,), metadata, tensors, widened)


def _lazy(path: Path, entry: gguf.ReaderTensor) -> LazyTensor:
    """Keeps nothing of `entry`, which holds the whole file mapped."""
    ggml_type, offset = entry.tensor_type, entry.data_offset
    shape = tuple(int(size) for size in reversed(entry.shape))
    if not 1 <= len(shape) <= 4 or 0 in shape:
        raise ValueError(f"tensor {entry.name!r} has {len(shape)} dimensions or an empty one")
    if kind := _FLOAT_KINDS.get(ggml_type.name):
        dtype = FLOATS[kind]
        return LazyTensor(kind, shape, lambda: read_array(path, offset, dtype, shape))

    block, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    row_bytes = shape[-1] // block * block_bytes
    held_as = CONVERSIONS[ggml_type.name][0] if ggml_type.name in CONVERSIONS else "float32"
    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), ggml_type)
    except NotImplementedError:
        raise ModelError(f"{path} has tensors of the unsupported type {ggml_type.name}") from None

    def convert(rows: slice) -> Tensor:
        size = (rows.stop - rows.start, row_bytes)
        data = read_array(path, offset + rows.start * row_bytes, np.dtype("uint8"), size)
        if held_as == "float32":
            return gguf.dequantize(data, ggml_type)
        return to_planes(data, ggml_type.name, shape[-1])

    return LazyTensor(held_as, shape, lambda: by_row_chunks(held_as, shape, convert))
