"""Model files in, a `Checkpoint` out: Hugging Face, GGUF, Meta and Orbax.

The readers that need `gguf` or Orbax are imported on use, to keep them out of every other start.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxllm.checkpoints import hub, huggingface, memory, meta, orbax, peft
from jaxllm.checkpoints.checkpoint import Checkpoint, StoredModel, require_room
from jaxllm.checkpoints.formats import Reader, detect
from jaxllm.checkpoints.reading import folder_of
from jaxllm.checkpoints.tokenizers import adapted_tokenizer, read_tokenizer
from jaxllm.checkpoints.weights.quantize import KINDS, quantized
from jaxllm.errors import InputError, ModelError, argument
from jaxllm.text.tokenizer import Tokenizer

__all__ = [
    "Checkpoint",
    "convert",
    "from_memory",
    "open_checkpoint",
    "open_tokenizer",
    "with_adapter",
]

PathLike = str | os.PathLike[str]


def open_checkpoint(
    source: PathLike,
    *,
    context: int | None = None,
    tokenizer: PathLike | Tokenizer | None = None,
    params: PathLike | None = None,
    quantize: str | None = None,
    progress: bool = True,
) -> Checkpoint:
    """Opens a file, a folder or a hub name, and checks all but the weights' values.

    `context` picks longrope's factors. `tokenizer` replaces the model's own, and `params` is
    Meta's `params.json` if it is kept elsewhere. `quantize` is "q8_0" or "q4_0". An adapter
    opens as its base model with the adapter on it.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is a hub name or a path, or a config beside tensors=, not {source!r:.40}"
        )
    _check_kind(quantize)
    name = os.fspath(source)
    reader, path = _locate(source, weights=True, tokenizer=tokenizer is None, progress=progress)
    if adapter := peft.find(path):
        with _base_of(adapter) as name:
            reader, path = _locate(name, weights=True, tokenizer=not tokenizer, progress=progress)
    if params is not None and reader is not meta:
        raise InputError(
            f"{argument('params')} applies only to Meta checkpoints, and {source} is not one"
        )
    text = _replacement(tokenizer, reader, path, progress)
    if reader is None or peft.find(path):
        raise ModelError(f"{path} is not a safetensors, GGUF, Meta or converted Orbax model")
    if params is None:
        model = reader.open_model(path, context)
    else:
        model = meta.open_model(path, context, Path(params))
    checkpoint = replace(_quantized(model, quantize).checkpoint(text), name=name)
    return with_adapter(checkpoint, adapter, keep_tokenizer=bool(text)) if adapter else checkpoint


def from_memory(
    config: Any,
    tensors: Mapping[str, Any],
    tokenizer: PathLike | Tokenizer | None,
    *,
    context: int | None = None,
    quantize: str | None = None,
) -> Checkpoint:
    """From a transformers config, or its dict, and arrays. Every name and shape is checked."""
    _check_kind(quantize)
    if not isinstance(tokenizer, str | os.PathLike | Tokenizer):
        raise InputError("tensors= needs tokenizer=: a hub name, a path, or an LLM's tokenizer")
    text = tokenizer if isinstance(tokenizer, Tokenizer) else open_tokenizer(tokenizer)
    model = memory.open_model(config, tensors, lambda: text, context)
    return _quantized(model, quantize).checkpoint()


def with_adapter(
    base: Checkpoint, source: PathLike, *, keep_tokenizer: bool = False, progress: bool = True
) -> Checkpoint:
    """Adds a PEFT adapter, from a folder or the hub, and takes its tokenizer if it has one."""
    path = _local(source) or hub.download_adapter(str(source), progress=progress)
    folder = peft.find(path) or path
    checkpoint = peft.adapted(base, folder)
    if keep_tokenizer:
        return checkpoint
    tokenizer = adapted_tokenizer(base.tokenizer, folder)
    require_room(tokenizer, checkpoint.config)
    return replace(checkpoint, tokenizer=tokenizer)


def open_tokenizer(source: PathLike, *, tokenizer: PathLike | None = None) -> Tokenizer:
    """The tokenizer of a model, or a tokenizer file. Downloads no safetensors weights."""
    reader, path = _locate(source, weights=False, tokenizer=tokenizer is None, progress=True)
    if own := _replacement(tokenizer, reader, path, progress=True):
        return own
    if not (adapter := peft.find(path)):
        return _tokenizer(reader, path)
    with _base_of(adapter) as name:
        base = _tokenizer(*_locate(name, weights=False, tokenizer=True, progress=True))
    return adapted_tokenizer(base, adapter)


def convert(checkpoint: Checkpoint, destination: PathLike, *, progress: bool = True) -> None:
    """Writes a new folder with an Orbax checkpoint. It appears whole or not at all."""
    if checkpoint.adapter:
        raise InputError(
            f"an adapter cannot be converted; convert its base model, and use {argument('lora')}"
        )
    with orbax.quiet_orbax():  # it logs on import too
        from jaxllm.checkpoints.orbax import writer

        writer.write(checkpoint, Path(destination).expanduser(), progress)


def _check_kind(quantize: str | None) -> None:
    if quantize not in (None, *KINDS):
        raise InputError(f"cannot quantize to {quantize!r}; choose {' or '.join(KINDS)}")


def _quantized(model: StoredModel, kind: str | None) -> StoredModel:
    return quantized(model, kind) if kind else model


def _locate(source: PathLike, **wanted: bool) -> tuple[Reader | None, Path]:
    return detect(_local(source) or hub.download(str(source), **wanted))


def _local(source: PathLike) -> Path | None:
    """None for what may be a hub name."""
    # Unlike Path's, these two never raise, whatever the name.
    path = os.path.expanduser(source)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return Path(path)
    if not isinstance(source, str):
        raise ModelError(f"{source} does not exist")
    return None


@contextmanager
def _base_of(adapter: Path) -> Iterator[str]:
    name, revision = peft.read_settings(adapter).base
    try:
        yield f"{name}@{revision}" if revision and not _local(name) else name
    except ModelError as error:
        advice = f"load the base model, and give the adapter as {argument('lora')}"
        raise ModelError(f"cannot open the adapter's base: {error}; {advice}") from error


def _tokenizer(reader: Reader | None, path: Path, model_folder: Path | None = None) -> Tokenizer:
    if reader is None and path.is_file():
        return read_tokenizer(path, model_folder)
    if reader is None or reader is huggingface:
        return huggingface.open_tokenizer(path, model_folder)
    return reader.open_tokenizer(path)


def _replacement(
    source: PathLike | Tokenizer | None, model: Reader | None, path: Path, progress: bool
) -> Tokenizer | None:
    """A bare tokenizer takes its chat template and end tokens from a Hugging Face model."""
    if source is None or isinstance(source, Tokenizer):
        return source
    found = _locate(source, weights=False, tokenizer=True, progress=progress)
    return _tokenizer(*found, folder_of(path) if model is huggingface else None)
