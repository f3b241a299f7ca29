"""Choosing one of a repository's GGUF files as llama.cpp does, and downloading it."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxllm.checkpoints.gguf import is_companion, split_names
from jaxllm.checkpoints.gguf.settings import family_of
from jaxllm.checkpoints.hub.repository import Repository
from jaxllm.checkpoints.reading import parsing


def list_models(repository: Repository, tag: str | None = None) -> list[str]:
    """The first file of each model. With no listing, only one with this tag can be found."""
    files = repository.files()
    if files is None:
        files = [*filter(repository.has, _customary_names(repository.name, tag))] if tag else []
    return [
        x for x in files if x.endswith(".gguf") and x == split_names(x)[0] and not is_companion(x)
    ]


def find_file(repository: Repository, tags: Sequence[str | None]) -> str | None:
    """The file with the first of these tags that any has. F16 is not a tag of a BF16 file."""
    models = list_models(repository, tags[0])
    patterns = [rf"(?i)(^|[-_./]){re.escape(tag)}[.-]" if tag else "" for tag in tags]
    return next((x for pattern in patterns for x in models if re.search(pattern, x)), None)


def cached_file(cache: Repository, file: str, weights: bool) -> Path | None:
    files = _needed(file, weights)
    return cache.fetch(files[0]) if all(map(cache.has, files)) else None


def download_file(hub: Repository, file: str, weights: bool) -> Path:
    files = _needed(file, weights)
    if weights:  # the first file of a split set may hold no tensor
        for part in filter(hub.has, files):
            _check_header(hub, part, has_settings=part == files[0])
    first, *_ = map(hub.require, files)
    return first


def _needed(file: str, weights: bool) -> list[str]:
    return split_names(file) if weights else split_names(file)[:1]


def _check_header(hub: Repository, file: str, has_settings: bool) -> None:
    """Refuses an architecture or a tensor type before gigabytes are downloaded."""
    from jaxllm.checkpoints.gguf.file import lazy_tensors
    from jaxllm.checkpoints.gguf.header import LARGEST_HEADER, read_header

    name = Path(str(hub), file)
    with hub.start_of(file, LARGEST_HEADER) as start, parsing(name, "GGUF"):
        header = read_header(start, name)
        if has_settings:
            family_of(header.metadata)
        lazy_tensors(name, header)


def _customary_names(repository: str, tag: str) -> list[str]:
    """What the file is nearly always called, for a mirror that gives no listings."""
    stem = re.sub(r"(?i)[-_.]gguf$", "", repository.rpartition("/")[2])
    names = [f"{stem}{mark}{tag.upper()}.gguf" for mark in "-."]
    return [*names, names[0].lower(), f"{stem.lower()}.{tag.upper()}.gguf"]
