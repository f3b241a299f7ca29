"""Model files in, a `Checkpoint` out: Hugging Face, GGUF, Meta and Orbax.

The readers that need `gguf` or Orbax are imported on use, to keep them out of every other start.
"""

import os
from pathlib import Path

from jaxllm.checkpoints import hub, huggingface, meta, orbax_model
from jaxllm.checkpoints.checkpoint import Checkpoint, Weights
from jaxllm.checkpoints.detect import Source, detect
from jaxllm.checkpoints.gguf_tokenizer import build_tokenizer
from jaxllm.checkpoints.huggingface_tokenizer import find_tokenizer_file, read_tokenizer
from jaxllm.checkpoints.quantize import KINDS, quantized
from jaxllm.errors import InputError, ModelError
from jaxllm.text.tokenizer import Tokenizer

__all__ = ["Checkpoint", "convert", "open_checkpoint", "open_tokenizer"]

PathLike = str | os.PathLike[str]


def open_checkpoint(
    source: PathLike,
    *,
    context: int | None = None,
    tokenizer: PathLike | None = None,
    params: PathLike | None = None,
    quantize: str | None = None,
    progress: bool = True,
) -> Checkpoint:
    """Opens a file, a folder or a hub name, and checks all but the weights' values.

    `context` picks longrope's factors. `tokenizer` replaces the model's own, and `params` is
    Meta's `params.json` if it is kept elsewhere. `quantize` is "q8_0" or "q4_0".
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a hub name or a path, not {source!r:.40}")
    if quantize not in (None, *KINDS):
        raise InputError(f"cannot quantize to {quantize!r}; choose {' or '.join(KINDS)}")
    found = _locate(source, weights=True, tokenizer=tokenizer is None, progress=progress)
    if params is not None and found.format != "meta":
        raise InputError(f"--params applies only to Meta checkpoints, and {source} is not one")
    text = None if tokenizer is None else _replacement_tokenizer(tokenizer, found, progress)
    if found.format == "gguf":
        from jaxllm.checkpoints import gguf_file, gguf_model

        files = gguf_file.read_files(found.path)
        weights = gguf_model.open_weights(files, context)
        text = text or build_tokenizer(files.metadata, found.path)
    else:
        weights = _open_weights(found, context, None if params is None else Path(params))
    if quantize:
        weights = quantized(weights, quantize)
    return weights.with_tokenizer(text or _own_tokenizer(found))


def open_tokenizer(source: PathLike, *, tokenizer: PathLike | None = None) -> Tokenizer:
    """The tokenizer of a model, or a tokenizer file. Downloads no safetensors weights."""
    found = _locate(source, weights=False, tokenizer=tokenizer is None, progress=True)
    if tokenizer is None:
        return _own_tokenizer(found)
    return _replacement_tokenizer(tokenizer, found, progress=True)


def convert(checkpoint: Checkpoint, destination: PathLike, *, progress: bool = True) -> None:
    """Writes a new folder with an Orbax checkpoint. It appears whole or not at all."""
    with orbax_model.quiet_orbax():  # it logs on import too
        from jaxllm.checkpoints import orbax_writer

        orbax_writer.write(checkpoint, Path(destination).expanduser(), progress)


def _locate(source: PathLike, *, weights: bool, tokenizer: bool, progress: bool) -> Source:
    # Unlike Path's, these two never raise, whatever the name.
    path = os.path.expanduser(source)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return detect(Path(path))
    if not isinstance(source, str):
        raise ModelError(f"{source} does not exist")
    return detect(hub.download(source, weights=weights, tokenizer=tokenizer, progress=progress))


def _open_weights(found: Source, context: int | None, params: Path | None) -> Weights:
    match found.format:
        case "huggingface":
            file = found.path if found.path.is_file() else None
            return huggingface.open_weights(found.folder, context, file)
        case "meta":
            return meta.open_weights(found.path, params)
        case "orbax":
            return orbax_model.open_weights(found.path, context)
    raise ModelError(f"{found.path} is not a safetensors, GGUF, Meta or converted Orbax model")


def _own_tokenizer(found: Source, model_folder: Path | None = None) -> Tokenizer:
    match found.format:
        case "gguf":
            from jaxllm.checkpoints.gguf_file import read_files

            return build_tokenizer(read_files(found.path, tensors=False).metadata, found.path)
        case "orbax":
            return orbax_model.open_tokenizer(found.path)
        case "meta":  # Llama 1 and 2 keep one tokenizer above the folders of all sizes
            return read_tokenizer(find_tokenizer_file(found.folder, found.folder.resolve().parent))
        case "other" if found.path.is_file():
            return read_tokenizer(found.path, model_folder)
    return read_tokenizer(find_tokenizer_file(found.folder), model_folder)


def _replacement_tokenizer(source: PathLike, model: Source, progress: bool) -> Tokenizer:
    found = _locate(source, weights=False, tokenizer=True, progress=progress)
    return _own_tokenizer(found, model.folder if model.format == "huggingface" else None)
