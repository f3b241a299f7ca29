"""The header of a GGUF file, from a disk or from the start of a download.

The `gguf` package's reader makes several arrays for each token, which takes many seconds on a real
vocabulary, and reads past the end of a file in silence.
"""

import math
import struct
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from jaxllm.errors import ModelError

LARGEST_HEADER = 2**28
_MOST_ENTRIES = 2**16
_LONGEST_ARRAY = 2**22
_SIZE = struct.Struct("<Q").unpack
_NUMBERS = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in GGUFValueType.__members__.keys() - {"STRING", "ARRAY"}
}


class TensorInfo(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order
    offset: int  # from the start of the file

    @property
    def end(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.offset + math.prod(self.shape) // block * block_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def read_header(file: IO[bytes], source: object) -> Header:
    """Raises `ValueError` for what is no GGUF, so call it inside `parsing`."""
    cursor = _Cursor(file, source)
    magic, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if magic != b"GGUF":
        raise ValueError("it does not start with GGUF")
    if version not in (2, 3):
        raise ValueError(f"version {version}; only little-endian versions 2 and 3 are read")
    if (most := max(tensor_count, key_count)) > _MOST_ENTRIES:
        raise ValueError(f"its header claims {most:,} entries")
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    if len(metadata) < key_count or len({tensor.name for tensor in tensors}) < tensor_count:
        raise ValueError("it repeats a key or a tensor")

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"its alignment is {alignment!r:.40}")
    start = cursor.position + -cursor.position % alignment
    tensors = [tensor._replace(offset=start + tensor.offset) for tensor in tensors]
    for before, after in pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if before.end > after.offset:
            raise ModelError(
                f"{source} is truncated or damaged: {before.name!r} and {after.name!r} overlap"
            )
    return Header(metadata, tensors)


class _Cursor:
    def __init__(self, file: IO[bytes], source: object) -> None:
        self._file, self._source, self.position = file, source, 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > LARGEST_HEADER or len(data := self._file.read(size)) < size:
            raise ModelError(
                f"{self._source} is truncated or damaged: its header claims {self.position:,} bytes"
            )
        return data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """Vocabularies are long, so each string is taken along with the next one's size."""
        if not count:
            return []
        strings, data = [], self.take(8)
        for following in [8] * (count - 1) + [0]:
            [size] = _SIZE(data[-8:])
            data = self.take(size + following)
            strings.append(data[:size].decode("utf-8", "replace"))
        return strings

    def value(self) -> Any:
        [kind] = self.unpack("I")
        if kind != GGUFValueType.ARRAY:
            return self._items(kind, 1)[0]
        kind, count = self.unpack("IQ")
        if count > _LONGEST_ARRAY:
            raise ValueError(f"an array claims {count:,} items")
        return self._items(kind, count)

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if (dtype := _NUMBERS.get(GGUFValueType(kind))) is None:
            raise ValueError("it has an array of arrays")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> TensorInfo:
        name, [rank] = self.string(), self.unpack("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"tensor {name!r} has {rank} dimensions")
        *sizes, number, offset = self.unpack(f"{rank}QIQ")
        if number not in GGML_QUANT_SIZES:
            raise ModelError(f"{self._source} has tensors of the unsupported type number {number}")
        if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[number][0]:
            raise ValueError(f"tensor {name!r} is empty, or its rows are not whole blocks")
        return TensorInfo(name, GGMLQuantizationType(number), tuple(reversed(sizes)), offset)
