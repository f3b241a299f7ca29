"""The file formats of models, and which of them a path holds."""

import importlib
from pathlib import Path
from typing import Protocol

from jaxllm.checkpoints.checkpoint import StoredModel
from jaxllm.checkpoints.reading import leading_bytes, parsing
from jaxllm.errors import ModelError
from jaxllm.text.tokenizer import Tokenizer

# Modules of this package, in the order that they are asked.
_READERS = ("orbax", "huggingface", "meta", "gguf")


class Reader(Protocol):
    """What a format's module provides."""

    TRACES: tuple[str, ...]  # patterns for files that an incomplete model leaves in its folder

    def find(self, path: Path) -> Path | None:
        """The path to open, if this file or folder holds a model in this format."""

    def open_model(self, path: Path, context: int | None) -> StoredModel: ...

    def open_tokenizer(self, path: Path) -> Tokenizer: ...


def detect(path: Path) -> tuple[Reader | None, Path]:
    """Goes by what the files contain."""
    if not path.is_dir() and not path.is_file():
        raise ModelError(f"{path} is neither a regular file nor a folder")
    readers: list[Reader] = [importlib.import_module(f"{__package__}.{x}") for x in _READERS]  # type: ignore[misc]
    with parsing(path, "as a folder"):
        for reader in readers:
            if found := reader.find(path):
                return reader, found
        for reader in readers:  # which can best say what is missing
            if any(any(path.glob(pattern)) for pattern in reader.TRACES):
                return reader, path
        for file in sorted(filter(Path.is_file, path.glob("*"))):
            leading_bytes(file)  # a Git LFS pointer, perhaps
    return None, path
