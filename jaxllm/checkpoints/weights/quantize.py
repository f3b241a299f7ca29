"""Quantizing at load, with the results kept on disk for the next start."""

import logging
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from jaxllm.checkpoints.checkpoint import StoredModel
from jaxllm.checkpoints.weights import (
    FLOATS,
    LazyTensor,
    by_row_chunks,
    digest,
    plane_layout,
    planes_of,
    read_array,
)
from jaxllm.checkpoints.weights.ggml_blocks import to_planes
from jaxllm.errors import ModelError
from jaxllm.files.disk import cache_folder, replacing
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor
from jaxllm.models.config import ModelConfig

KINDS = ("q8_0", "q4_0")
_CACHE_VERSION = 1


def quantize_matrix(matrix: np.ndarray, kind: str) -> Tensor:
    """The values of llama.cpp's quantizer, for a matrix or a stack of them."""
    import gguf

    rows, ggml_type = matrix.reshape(-1, matrix.shape[-1]), kind.upper()

    def convert(chunk: slice) -> Quantized:
        with np.errstate(all="ignore"):
            blocks = gguf.quantize(
                rows[chunk].astype(np.float32), gguf.GGMLQuantizationType[ggml_type]
            )
        result = to_planes(blocks, ggml_type, rows.shape[1])
        if not np.isfinite(result.planes["d"]).all():
            raise ModelError(f"weights that are NaN, infinite or huge cannot be stored as {kind}")
        return result

    return by_row_chunks(kind, matrix.shape, convert)


def chosen_kinds(config: ModelConfig, kind: str) -> dict[str, str]:
    """The matrices that quantizing to `kind` changes, and what each becomes."""
    # Errors in the output matrix reach the logits undamped, so llama.cpp also gives it more bits.
    output = "embedding.weight" if config.tied else "head.weight"
    return {
        name: "q8_0" if name == output else kind
        for name, spec in config.tensors().items()
        if spec.part == "panels" and spec.quantizable and spec.shape[-1] % FORMATS[kind].block == 0
    }


def quantized(model: StoredModel, kind: str) -> StoredModel:
    cache, tensors = _Cache(model.files, kind), dict(model.tensors)
    for name, target in chosen_kinds(model.config, kind).items():
        if (source := tensors[name]).kind in FLOATS:
            read = partial(cache.get, name, source, target)
            tensors[name] = LazyTensor(target, source.shape, read)
    if already := {tensor.kind for tensor in model.tensors.values()} - FLOATS.keys():
        kinds = ", ".join(sorted(already))
        logging.getLogger("jaxllm").warning("tensors that are already %s stay as they are", kinds)
    return replace(model, tensors=tensors)


class _Cache:
    """A file for each tensor: its planes, then a digest of them and of the source files' state.

    A changed source and a damaged entry are thus one case, and either is made again in place.
    """

    def __init__(self, sources: tuple[Path, ...], kind: str) -> None:
        paths = [os.fsencode(source.resolve()) for source in sources]
        key = xxhash.xxh3_64_hexdigest(b"\0".join(paths))
        self._folder = cache_folder() / "quantized" / f"{key}-{kind}"
        states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, sources)]
        self._state = repr((_CACHE_VERSION, states))
        self._writable = True

    def get(self, name: str, source: LazyTensor, kind: str) -> Tensor:
        path, salt = self._folder / name, f"{self._state} {name}".encode()
        if cached := _load(path, kind, source.shape, salt):
            return cached
        tensor = quantize_matrix(np.asarray(source.read()), kind)
        try:
            if self._writable:
                _store(path, tensor, salt)
        except OSError as error:
            self._writable = False
            logging.getLogger("jaxllm").warning(
                "cannot write to %s (%s), so the next start will quantize again",
                self._folder,
                error.strerror,
            )
        return tensor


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
