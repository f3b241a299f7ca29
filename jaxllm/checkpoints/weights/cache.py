"""Quantized tensors, kept on disk for the next start."""

import contextlib
import logging
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from jaxllm.checkpoints.weights import digest, plane_layout, planes_of, read_array
from jaxllm.errors import InputError, ModelError
from jaxllm.files.disk import cache_folder, replacing
from jaxllm.kernels.quantized import Quantized, Tensor

_VERSION = 1
_LIMIT_VARIABLE, _DEFAULT_GB = "JAXLLM_QUANTIZE_CACHE_GB", "50"


class QuantizeCache:
    """A file for each tensor: its planes, then a digest of them and of the source files' state.

    A changed source and a damaged entry are thus one case, and either is made again in place.
    A model's `nbytes` are made room for by dropping the models that were used longest ago.
    """

    def __init__(self, sources: tuple[Path, ...], kind: str, nbytes: int) -> None:
        paths = [os.fsencode(source.resolve()) for source in sources]
        key = xxhash.xxh3_64_hexdigest(b"\0".join(paths))
        self._folder = cache_folder() / "quantized" / f"{key}-{kind}"
        states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, sources)]
        self._state = repr((_VERSION, states))
        self._room_for_others = _limit() - nbytes
        self._writable, self._has_room = True, False
        with contextlib.suppress(OSError):
            os.utime(self._folder)

    def get(
        self, name: str, kind: str, shape: tuple[int, ...], make: Callable[[], Tensor]
    ) -> Tensor:
        path, salt = self._folder / name, f"{self._state} {name}".encode()
        if cached := _load(path, kind, shape, salt):
            return cached
        tensor = make()
        try:
            if self._writable:
                self._make_room()
                _store(path, tensor, salt)
        except OSError as error:
            self._writable = False
            logging.getLogger("jaxllm").warning(
                "cannot write to %s (%s), so the next start will quantize again",
                self._folder,
                error.strerror,
            )
        return tensor

    def _make_room(self) -> None:
        if self._room_for_others < 0:
            raise OSError(0, f"the model is larger than {_LIMIT_VARIABLE} allows")
        if self._has_room:
            return
        others, total = [], 0
        for folder in set(self._folder.parent.glob("*/")) - {self._folder}:
            with contextlib.suppress(FileNotFoundError):  # another process is at work there
                size = sum(file.stat().st_size for file in folder.iterdir())
                others.append((folder.stat().st_mtime, size, folder))
        for _, size, folder in sorted(others, reverse=True):
            if (total := total + size) > self._room_for_others:
                shutil.rmtree(folder, ignore_errors=True)
        self._has_room = True


def _limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {text!r:.40}")


def _load(path: Path, kind: str, shape: tuple[int, ...], salt: bytes) -> Quantized | None:
    planes, offset = {}, 0
    try:
        for name, (dims, dtype) in sorted(plane_layout(kind, shape).items()):
            planes[name] = read_array(path, offset, dtype, dims)
            offset += math.prod(dims) * dtype.itemsize
        stored = read_array(path, offset, np.dtype("uint8"), (16,)).tobytes()
    except ModelError:
        return None
    tensor = Quantized(kind, planes)
    return tensor if digest(tensor, salt) == stored else None


def _store(path: Path, tensor: Tensor, salt: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("wb") as file:
        for _, plane in sorted(planes_of(tensor).items()):
            file.write(plane.data)
        file.write(digest(tensor, salt))
