"""Tensors that are still on disk, and the rearrangements that the formats need."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import xxhash

from jaxllm.checkpoints.reading import parsing
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor

FLOATS: dict[str, np.dtype] = {
    "float32": np.dtype("float32"),
    "float16": np.dtype("float16"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
# Ends the kind of a tensor whose columns are in an order of their own, which is one more plane.
ORDERED = "+order"
KINDS = {*FLOATS, *FORMATS, *(kind + ORDERED for kind in FORMATS)}
_CHUNK_VALUES = 2**19


@dataclass(frozen=True)
class LazyTensor:
    kind: str  # one of KINDS, or a type of a file that only an unpacker reads
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return size_in_bytes(self.kind, self.shape)

    def rearranged(
        self, shape: tuple[int, ...], move: Callable[[np.ndarray], np.ndarray]
    ) -> "LazyTensor":
        """Moves whole rows, which is the same operation on each plane of a quantized tensor."""

        def read() -> Tensor:
            planes = dict(planes_of(self.read()))
            if "order" in planes:  # each row takes its matrix's order along, by number
                orders = planes["order"].reshape(-1, shape[-1])
                numbers = np.arange(len(orders)).repeat(self.shape[-2])
                planes["order"] = numbers.reshape(*self.shape[:-1], 1)
            moved = {name: np.ascontiguousarray(move(x)) for name, x in planes.items()}
            if "order" in planes:
                moved["order"] = orders[moved["order"][..., :1, 0]]
            return from_planes(self.kind, moved)

        return LazyTensor(self.kind, shape, read)


def plane_layout(kind: str, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and type of each array that a tensor is made of; floats have just one."""
    if kind in FLOATS:
        return {"values": (tuple(shape), FLOATS[kind])}
    planes = FORMATS[kind.removesuffix(ORDERED)].planes(shape[-1])
    layout = {name: ((*shape[:-1], width), dtype) for name, (width, dtype) in planes.items()}
    if kind.endswith(ORDERED):
        layout["order"] = (*shape[:-2], 1, shape[-1]), np.dtype("int32")
    return layout


def size_in_bytes(kind: str, shape: Sequence[int]) -> int:
    return sum(math.prod(dims) * type.itemsize for dims, type in plane_layout(kind, shape).values())


def planes_of(tensor: Tensor) -> dict[str, np.ndarray]:
    if not isinstance(tensor, Quantized):
        return {"values": tensor}
    return tensor.planes if tensor.order is None else tensor.planes | {"order": tensor.order}


def from_planes(kind: str, planes: Mapping[str, np.ndarray]) -> Tensor:
    if kind in FLOATS:
        return planes["values"]
    own = {name: plane for name, plane in planes.items() if name != "order"}
    return Quantized(kind.removesuffix(ORDERED), own, planes.get("order"))


def narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In that type if it can hold every value, and otherwise as it is."""
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype, copy=False)
    return narrow if narrow is array or np.array_equal(narrow, array) else array


def read_array(path: Path, offset: int, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Copies from the file: pages of a mapping would stay resident beside the packed weights."""
    size = math.prod(shape) * dtype.itemsize
    with parsing(path, "data"):
        data = np.fromfile(path, np.uint8, size, offset=offset)
    if data.size != size:
        raise ModelError(f"{path} is truncated: a tensor reaches past its end")
    return data.view(dtype).reshape(shape)


def by_row_chunks(kind: str, shape: Sequence[int], make: Callable[[slice], Tensor]) -> Tensor:
    """Builds a tensor from a few of its rows at a time, so that temporaries stay in the cache."""
    rows, step = math.prod(shape[:-1]), max(1, _CHUNK_VALUES // shape[-1])
    whole = {name: np.empty(*layout) for name, layout in plane_layout(kind, shape).items()}
    for start in range(0, rows, step):
        chunk = slice(start, min(start + step, rows))
        for name, plane in planes_of(make(chunk)).items():
            whole[name].reshape(rows, -1)[chunk] = plane
    return from_planes(kind, whole)


def digest(tensor: Tensor, salt: bytes = b"") -> bytes:
    hasher = xxhash.xxh3_128(salt)
    for _, plane in sorted(planes_of(tensor).items()):
        hasher.update(np.ascontiguousarray(plane).view(np.uint8).data)
    return hasher.digest()


def concatenated(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    """Joins equal parts, holding only one of them beside the result."""
    kind, part_shape = parts[0].kind, parts[0].shape
    if any((part.kind, part.shape) != (kind, part_shape) for part in parts):
        raise ModelError("the parts of one tensor differ in type or shape")
    if len(parts) == 1:
        return parts[0]
    shape = tuple(size * len(parts) if i == axis else size for i, size in enumerate(part_shape))

    def read() -> Tensor:
        whole = {name: np.empty(*layout) for name, layout in plane_layout(kind, shape).items()}
        for index, part in enumerate(parts):
            for name, plane in planes_of(part.read()).items():
                np.split(whole[name], len(parts), axis)[index][...] = plane
        return from_planes(kind, whole)

    return LazyTensor(kind, shape, read)


def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
    return concatenated([part.rearranged((1, *part.shape), lambda a: a[None]) for part in parts])
