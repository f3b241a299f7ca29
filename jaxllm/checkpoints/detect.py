"""Tells a model's format from what its files contain."""

from pathlib import Path
from typing import Literal, NamedTuple

from jaxllm.checkpoints import meta, orbax_model
from jaxllm.checkpoints.reading import leading_bytes, parsing
from jaxllm.checkpoints.safetensors_file import is_safetensors
from jaxllm.checkpoints.splits import split_names
from jaxllm.checkpoints.torch_file import ZIP_MAGIC
from jaxllm.errors import ModelError

_GGUF_MAGIC = b"GGUF"


class Source(NamedTuple):
    format: Literal["huggingface", "gguf", "meta", "orbax", "other"]
    path: Path

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def detect(path: Path) -> Source:
    if path.is_dir():
        with parsing(path, "as a folder"):
            return _detect_folder(path)
    if not path.is_file():
        raise ModelError(f"{path} is neither a regular file nor a folder")
    start = leading_bytes(path)
    if start.startswith(_GGUF_MAGIC):
        return Source("gguf", path)
    if start.startswith(ZIP_MAGIC):
        return Source("meta", path)
    return Source("huggingface" if is_safetensors(start) else "other", path)


def _detect_folder(folder: Path) -> Source:
    has_config = (folder / "config.json").exists()
    if (folder / orbax_model.MANIFEST).exists():
        return Source("orbax", folder)
    if has_config and any(folder.glob("*.safetensors")):
        return Source("huggingface", folder)
    if meta.shard_paths(folder):
        return Source("meta", folder)
    models, unreadable = set(), []
    for file in sorted(filter(Path.is_file, folder.iterdir())):
        try:
            if leading_bytes(file).startswith(_GGUF_MAGIC):
                models.add(split_names(file.name)[0])
        except ModelError as error:  # a clone often has one real file among Git LFS pointers
            unreadable.append(error)
    if len(models) > 1:
        raise ModelError(f"{folder} holds several GGUF models; name one, such as {min(models)}")
    if models:
        return Source("gguf", folder / models.pop())
    # Whatever is there, its own reader can best say what is missing.
    if has_config or any(folder.glob("*.safetensors")):
        return Source("huggingface", folder)
    if (folder / "params.json").exists():
        return Source("meta", folder)
    if unreadable:
        raise unreadable[0]
    return Source("other", folder)
