"""Packed weights, kept on disk so that the next process need not unpack, quantize or hash them.

A model is one entry of a `Store`: its arrays, and last an index of them in JSON. They are read into
the same memory that packing would fill. A mapping of the file would save that copy, but may have
small pages, which slow decoding, and would let a later change to the file into a running model.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from jaxllm.checkpoints.checkpoint import Checkpoint, FileState, FileTensors, state_of
from jaxllm.checkpoints.digest import Digest
from jaxllm.checkpoints.weights import digest
from jaxllm.errors import InputError
from jaxllm.files.disk import cache_folder
from jaxllm.files.store import Entry, Store
from jaxllm.kernels.interface import Layout, Zeros
from jaxllm.models.families import BUILT_IN, FAMILIES
from jaxllm.models.packing import Packed, Packing

_VERSION = 1
_LIMIT_VARIABLE, _DEFAULT_GB = "JAXLLM_WEIGHT_CACHE_GB", "50"
_SMALLEST = 32 << 20  # bytes; a smaller model is packed in no time
_SOURCES = (
    *("checkpoints/**/*.py", "models/families/*.py", "models/packing.py"),
    *("kernels/**/*.py", "kernels/cpu/*.so"),
)


def _code_digest() -> str:
    """Of all the code between a model's files and its panels, so that no edit leaves them stale."""
    package, hasher = Path(__file__).parents[1], xxhash.xxh3_128()
    for pattern in _SOURCES:
        for path in sorted(package.glob(pattern)):
            hasher.update(path.read_bytes())
    return hasher.hexdigest()


_CODE = _code_digest()  # on import, as the files may be upgraded under a running program


class KeptWeights:
    """One model's entry. Its key says which model that is, and its stamp which state of it.

    So a model that is saved again takes the place of its own old copy.
    """

    def __init__(
        self, store: Store, checkpoint: Checkpoint, files: dict[Path, FileState], layout: Layout
    ) -> None:
        self.store, self._checkpoint, self._files = store, checkpoint, files
        brought = [(x, digest(checkpoint.read(x))) for x in sorted(checkpoint.replaced)]
        paths = [file.real_path for file in files.values()]
        self._key = repr((_VERSION, paths, checkpoint.kinds, brought, layout))
        config = checkpoint.config
        parts = [(name, spec.shape, spec.part) for name, spec in config.tensors().items()]
        state = [*files.values()], config.canonical(), parts, _CODE
        self._stamp = xxhash.xxh3_128_hexdigest(ascii(state).encode())

    @classmethod
    def of(cls, checkpoint: Checkpoint, layout: Layout) -> "KeptWeights | None":
        """None for weights that are not to be kept."""
        limit, read = _limit(), checkpoint.read
        if not (limit and isinstance(read, FileTensors) and read.files):
            return None
        family = checkpoint.settings.get("model_type", "")
        if FAMILIES.get(family) is not BUILT_IN.get(family):
            return None  # a user's own code says how its tensors are read, and `_CODE` misses that
        store = Store(cache_folder() / "weights", limit)
        return (
            cls(store, checkpoint, read.files, layout) if checkpoint.nbytes >= _SMALLEST else None
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[Callable[[str], Packing], Digest]]:
        """Raises `OSError`, at once or from a packing, unless the entry is current and whole."""
        with self.store.reading(self._key) as entry:
            index = json.loads(entry.part(-1))
            if index["stamp"] != self._stamp:
                raise OSError("the entry is stale")
            hashed = Digest(self._checkpoint, index["digest"], index["kinds"])
            yield lambda name: partial(_read, entry, *index["tensors"][name]), hashed

    @contextlib.contextmanager
    def writing(self, hashed: Digest) -> Iterator[Callable[[str, Packed], None]]:
        """Gives a function to call with each tensor, on any thread, while `hashed` is filled."""
        tensors, lock = {}, threading.Lock()
        with self.store.writing(self._key, self._checkpoint.nbytes) as add:

            def keep(name: str, packed: Packed) -> None:
                with lock:
                    arrays = packed.arrays.items()
                    places = {k: (add(_bytes(x)), x.shape, x.dtype.name) for k, x in arrays}
                    tensors[name] = packed.kind, places

            yield keep
            if state_of(self._files) != self._files:
                raise OSError(0, "the model's files changed after they were opened")
            index = {"stamp": self._stamp, "digest": hashed.own, "kinds": sorted(hashed.kinds)}
            add(json.dumps(index | {"tensors": tensors}).encode())


def _read(entry: Entry, kind: str, places: dict[str, Any], zeros: Zeros) -> Packed:
    arrays = {}
    for name, (part, shape, dtype) in places.items():
        arrays[name] = zeros(tuple(shape), dtype)
        entry.read_into(part, _bytes(arrays[name]))
    return Packed(kind, arrays)


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def _limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {text!r:.40}")
