"""The tensors in a file that `torch.save` wrote, found without torch and without `pickle`.

The file is a zip archive of one pickle and the raw storages or, before PyTorch 1.6, five pickles
and then the storages. The pickles' few instructions are interpreted here, so nothing that they name
is ever imported or called.
"""

import io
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
_OLDER_MAGIC = 0x1950A86A20F9469CFC6C
_LARGEST_PICKLE = 2**22
# By torch's name for a storage: our name for the type, which is safetensors' unless it is a float.
_STORAGES = {
    **{"Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Bool": "BOOL", "Byte": "U8", "Char": "I8", "Int": "I32", "Long": "I64"},
}
_DTYPES = FLOATS | {
    kind: np.dtype(code)
    for kind, code in {"BOOL": "?", "U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8"}.items()
}


@dataclass(frozen=True)
class _View:
    kind: str
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _view(storage: tuple[Any, ...], offset: int, shape: Any, strides: Any, *_: Any) -> _View:
    _, kind, key, _, _, *part_of = storage
    numbers = (offset, *shape, *strides)
    plain = all(type(n) is int and 0 <= n < 2**48 for n in numbers) and 0 not in shape
    plain &= not any(part_of)  # before PyTorch 0.4, a storage could be a part of another
    if not (plain and len(shape) == len(strides) <= 4 and type(kind) is type(key) is str):
        raise ValueError("a tensor's description is malformed")
    return _View(kind, key, offset, tuple(shape), tuple(strides))


def _ordered_dict(pairs: Any = ()) -> dict[str, Any]:
    """Python 2 passes the items here, and Python 3 sets them afterwards."""
    return _dictionary([item for key, value in pairs for item in (key, value)])


_GLOBALS: dict[str, Callable[..., Any] | str] = {
    "collections OrderedDict": _ordered_dict,
    "torch._utils _rebuild_tensor_v2": _view,
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch {name}Storage": kind for name, kind in _STORAGES.items()},
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "NONE"}
_LITERALS |= {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}


def _dictionary(items: list[Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("a dictionary has a key that is not text")
    return dict(zip(items[::2], items[1::2], strict=True))


def _interpret(program: BinaryIO, path: Path) -> Any:
    """Reads one pickle."""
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
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND" | "APPENDS":
                items = pop(1 if opcode.name == "APPEND" else None)
                stack[-1].extend(items)
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                count = None if opcode.name == "TUPLE" else len(opcode.stack_before)
                stack.append(tuple(pop(count)))
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(_dictionary(items))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                name = argument or " ".join(pop(2))
                if name not in _GLOBALS:
                    shown = name.replace(" ", ".")[:80]
                    raise ModelError(f"{path} names {shown!r}, but may hold only tensors")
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
    zipped = leading_bytes(path).startswith(ZIP_MAGIC)
    with parsing(path, "as a PyTorch checkpoint"), path.open("rb") as file:
        views, storages = (_read_archive if zipped else _read_stream)(path, file)
        lazy = {view: _lazy(path, view, storages[view.storage]) for view in views.values()}
    return {name: lazy[view] for name, view in views.items()}


def _read_archive(path: Path, file: BinaryIO) -> tuple[dict[str, _View], dict[str, range]]:
    """The tensors by name, and the bytes of the file that each storage takes."""
    if not zipfile.is_zipfile(file):
        raise ModelError(f"{path} is truncated or damaged: its zip directory is missing")
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in members or members["data.pkl"].file_size > _LARGEST_PICKLE:
            raise ValueError("its list of tensors is missing or too large")
        if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
            raise ValueError("it is not little-endian")
        views = _read_views(io.BytesIO(archive.read(members["data.pkl"])), path)
    storages = {}
    for view in views.values():
        member = members[f"data/{view.storage}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its storages are compressed")
        # A member's data follows its local header, whose padding the directory does not record.
        file.seek(member.header_offset)
        magic, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
        if magic != ZIP_MAGIC:
            raise ValueError("its zip directory is damaged")
        start = file.tell() + name_size + extra_size
        storages[view.storage] = range(start, start + member.file_size)
    return views, storages


def _read_stream(path: Path, file: BinaryIO) -> tuple[dict[str, _View], dict[str, range]]:
    """As `_read_archive`. Each storage follows its length, in the order of the last pickle."""
    pickles = io.BytesIO(file.read(_LARGEST_PICKLE))
    if _interpret(pickles, path) != _OLDER_MAGIC:
        raise ValueError("it does not start as one")
    _version, system = _interpret(pickles, path), _interpret(pickles, path)
    if not system["little_endian"]:
        raise ValueError("it is not little-endian")
    views, keys = _read_views(pickles, path), _interpret(pickles, path)
    sizes = {view.storage: _DTYPES[view.kind].itemsize for view in views.values()}
    storages, end = {}, pickles.tell()
    for key in keys:
        require_size(path, start := end + 8)
        file.seek(end)
        end = start + int.from_bytes(file.read(8), "little") * sizes[key]
        storages[key] = range(start, end)
    return views, storages


def _read_views(program: BinaryIO, path: Path) -> dict[str, _View]:
    views = _interpret(program, path)
    if not isinstance(views, dict) or not all(isinstance(v, _View) for v in views.values()):
        raise ValueError("it holds something other than tensors by name")
    return views


def _lazy(path: Path, view: _View, storage: range) -> LazyTensor:
    dtype = _DTYPES[view.kind]
    span = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    start = storage.start + view.offset * dtype.itemsize
    if math.prod(view.shape) > span or start + span * dtype.itemsize > storage.stop:
        raise ValueError(f"a tensor of shape {view.shape} does not fit in its storage")
    require_size(path, start + span * dtype.itemsize)

    def read() -> np.ndarray:
        items = read_array(path, start, np.dtype(f"u{dtype.itemsize}"), (span,))
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ascontiguousarray(as_strided(items, view.shape, strides)).view(dtype)

    return LazyTensor(view.kind, view.shape, read)
