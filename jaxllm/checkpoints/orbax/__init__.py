"""The format that `jaxllm convert` writes: a folder of

    jaxllm.json      the version, the model's settings, and each tensor's kind and digest
    tokenizer.json
    weights/         an Orbax checkpoint of {tensor: {plane: array}}

Arrays are whole and in their canonical order, so no CPU or mesh is built into them. Version 2
added kinds of tensor.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jaxllm.checkpoints.checkpoint import StoredModel, usable_recommendations
from jaxllm.checkpoints.reading import parsing, read_json
from jaxllm.checkpoints.tokenizers import read_tokenizer_json
from jaxllm.checkpoints.weights import KINDS, LazyTensor, digest, from_planes, plane_layout
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import Tensor
from jaxllm.models.families import model_config
from jaxllm.models.families.settings import Settings
from jaxllm.text.tokenizer import Tokenizer

VERSION = 2
MANIFEST, TOKENIZER, WEIGHTS = "jaxllm.json", "tokenizer.json", "weights"
TRACES = ()


def find(path: Path) -> Path | None:
    return path if (path / MANIFEST).exists() else None


def open_model(folder: Path, context: int | None) -> StoredModel:
    manifest = _read_manifest(folder)
    values = manifest.section("settings").given
    config = model_config(values, context)
    entries, tensors = manifest.section("tensors"), {}
    for name, shape in config.tensor_shapes().items():
        if name not in entries:
            raise ModelError(f"{folder} lacks the tensor {name}")
        kind, expected = entries.section(name).text("kind"), entries.section(name).text("digest")
        if kind not in KINDS:
            raise ModelError(f"tensor {name} has the unsupported type {kind!r}")
        arrays = {
            plane: _open_array(folder / WEIGHTS / f"{name}.{plane}", *layout)
            for plane, layout in plane_layout(kind, shape).items()
        }
        tensors[name] = LazyTensor(
            kind, shape, partial(_read, folder, name, kind, arrays, expected)
        )
    if extra := entries.values.keys() - tensors.keys():
        raise ModelError(
            f"{folder} has a tensor, {min(extra)!r}, that its settings do not call for"
        )
    recommended = usable_recommendations(manifest.section("recommended").values)
    tokenizer = partial(open_tokenizer, folder)
    return StoredModel(values, config, tensors, (folder / MANIFEST,), tokenizer, recommended)


def open_tokenizer(folder: Path) -> Tokenizer:
    settings = _read_manifest(folder).section("tokenizer")
    backend, special = read_tokenizer_json(folder / TOKENIZER), settings.section("special_tokens")
    with parsing(folder / MANIFEST, "as a manifest"):
        return Tokenizer(
            backend,
            end_tokens=map(int, settings.items("end_tokens")),
            special_tokens={name: special.text(name) for name in special.values},
            chat_template=settings.text("chat_template", "") or None,
            tool_template=settings.text("tool_template", "") or None,
        )


@contextmanager
def quiet_orbax() -> Iterator[None]:
    """Orbax warns of each of its features that this format leaves unused."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    # Finding no handler, absl would install one for good, and every later notice would print twice.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    logging.getLogger("absl").addFilter(is_error)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_error)
        logging.root.removeHandler(placeholder)


def _read_manifest(folder: Path) -> Settings:
    manifest = Settings(read_json(folder / MANIFEST))
    if (version := manifest.size("version")) > VERSION:
        raise ModelError(
            f"{folder} has format version {version}, and this jaxllm reads up to {VERSION}; "
            "upgrade jaxllm"
        )
    return manifest


def _open_array(path: Path, shape: tuple[int, ...], dtype: Any) -> Any:
    # Orbax's own storage layer reads one array at a time, and imports in a fraction of the time.
    import tensorstore

    if not path.is_dir():
        raise ModelError(f"the array {path} is missing")
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path.resolve())}}
    with parsing(path, "as an Orbax array"):
        array = tensorstore.open(spec, read=True).result()
    if (array.shape, array.dtype.numpy_dtype) != (shape, dtype):
        raise ModelError(f"the array {path} has shape {array.shape}, but needs {dtype} of {shape}")
    return array


def _read(folder: Path, name: str, kind: str, arrays: Mapping[str, Any], expected: str) -> Tensor:
    with parsing(folder / WEIGHTS / name, "as an Orbax array"):
        tensor = from_planes(kind, {plane: a.read().result() for plane, a in arrays.items()})
    if digest(tensor).hex() != expected:  # a missing chunk reads as zeros
        raise ModelError(f"tensor {name} in {folder} is damaged or incomplete")
    return tensor
