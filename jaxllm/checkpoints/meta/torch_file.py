"""The tensors in a file that `torch.save` wrote, found without torch and without `pickle`.

The file is a zip archive of one pickle and the raw storages. The pickle's few instructions are
interpreted here, so nothing that it names is ever imported or called.
"""

import math
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxllm.checkpoints.reading import leading_bytes, parsing, require_size
from jaxllm.checkpoints.weights import FLOATS, LazyTensor, read_array
from jaxllm.errors import ModelError

ZIP_MAGIC = b"PK\x03\x04"
_LARGEST_PICKLE = 2**22


@dataclass(frozen=True)
class _View:
    kind: str
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _view(storage: tuple[Any, ...], offset: int, shape: Any, strides: Any, *_: Any) -> _View:
    _, kind, key, _, _ = storage
    numbers = (offset, *shape, *strides)
    plain = all(type(n) is int and 0 <= n < 2**48 for n in numbers) and 0 not in shape
    if not (plain and len(shape) == len(strides) <= 4 and type(kind) is type(key) is str):
        raise ValueError("a tensor's description is malformed")
    return _View(kind, key, offset, tuple(shape), tuple(strides))


_GLOBALS: dict[str, Callable[..., Any] | str] = {
    "collections OrderedDict": lambda: {},
    "torch._utils _rebuild_tensor_v2": _view,
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
    "torch FloatStorage": "float32",
    "torch HalfStorage": "float16",
    "torch BFloat16Storage": "bfloat16",
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}


def _interpret(program: bytes, path: Path) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """The top `count` values, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        values, stack[start:] = stack[start:], []
        return values

    for opcode, argument, _ in pickletools.genops(program):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                count = None if opcode.name == "TUPLE" else len(opcode.stack_before)
                stack.append(tuple(pop(count)))
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode.name == "SETITEM" else None)
                if not all(isinstance(key, str) for key in items[::2]):
                    raise ValueError("a dictionary has a key that is not text")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                name = argument or " ".join(pop(2))
                if name not in _GLOBALS:
                    shown = name.replace(" ", ".")[:80]
                    raise ModelError(f"{path} names {shown!r}, but may hold only float tensors")
                stack.append(_GLOBALS[name])
            case "REDUCE":
                function, arguments = pop(2)
                stack.append(function(*arguments))
            case "BUILD":  # a state dict's `_metadata` attribute
                stack.pop()
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":  # a storage's id stands for the storage
                pass
            case name:
                raise ModelError(f"{path} may hold only tensors, but its pickle uses {name}")
    return stack.pop()


def list_tensors(path: Path) -> dict[str, LazyTensor]:
    """Names that share one view of a storage get the same object."""
    if not leading_bytes(path).startswith(ZIP_MAGIC):
        raise ModelError(f"{path} is not a checkpoint of PyTorch 1.6 or later")
    with parsing(path, "as a PyTorch checkpoint"), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ModelError(f"{path} is truncated or damaged: its zip directory is missing")
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "data.pkl" not in members or members["data.pkl"].file_size > _LARGEST_PICKLE:
                raise ValueError("its list of tensors is missing or too large")
            if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
                raise ValueError("it is not little-endian")
            views = _interpret(archive.read(members["data.pkl"]), path)
        if not isinstance(views, dict) or not all(isinstance(v, _View) for v in views.values()):
            raise ValueError("it holds something other than tensors by name")
        lazy = {v: _lazy(path, file, members[f"data/{v.storage}"], v) for v in views.values()}
    return {name: lazy[view] for name, view in views.items()}


def _lazy(path: Path, file: BinaryIO, member: zipfile.ZipInfo, view: _View) -> LazyTensor:
    dtype = FLOATS[view.kind]
    span = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    if math.prod(view.shape) > span or (view.offset + span) * dtype.itemsize > member.file_size:
        raise ValueError(f"a tensor of shape {view.shape} does not fit in its storage")
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its storages are compressed")
    # A member's data follows its local header, whose padding the zip directory does not record.
    file.seek(member.header_offset)
    magic, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
    if magic != ZIP_MAGIC:
        raise ValueError("its zip directory is damaged")
    start = file.tell() + name_size + extra_size + view.offset * dtype.itemsize
    require_size(path, start + span * dtype.itemsize)

    def read() -> np.ndarray:
        storage = read_array(path, start, np.dtype(f"u{dtype.itemsize}"), (span,))
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ascontiguousarray(as_strided(storage, view.shape, strides)).view(dtype)

    return LazyTensor(view.kind, view.shape, read)
