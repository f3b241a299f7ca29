"""Model files in, a `Checkpoint` out."""

import os
from pathlib import Path

from jaxllm.formats import hub, huggingface, huggingface_tokenizer
from jaxllm.formats.checkpoint import Checkpoint
from jaxllm.text.tokenizer import Tokenizer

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
    path = _locate(source, weights=True, progress=progress)
    return huggingface.open_weights(path, context).with_tokenizer(open_tokenizer(path))


def open_tokenizer(source: PathLike, *, tokenizer: PathLike | None = None) -> Tokenizer:
    path = _locate(source, weights=False, progress=True)
    backend = huggingface_tokenizer.read_tokenizer_json(path / "tokenizer.json")
    return huggingface_tokenizer.describe(backend, path)


def _locate(source: PathLike, *, weights: bool, progress: bool) -> Path:
    if Path(source).exists():
        return Path(source)
    return hub.download(os.fspath(source), weights=weights, tokenizer=True, progress=progress)
