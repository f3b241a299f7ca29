"""`sweep.json`, which lists a sweep's runs: by folder, the values of the swept settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation.journal import DAMAGE
from jaxllm.evaluation.writing import pretty
from jaxllm.files.disk import read_text, replacing

NAME, FORMAT, VERSION = "sweep.json", "jaxllm-sweep", 1

Listing = dict[str, dict[str, Any]]


def read(folder: Path) -> Listing:
    """Empty if the folder is no sweep."""
    if not (path := folder / NAME).is_file():
        return {}
    try:
        content = json.loads(read_text(path))
        if content.get("format") != FORMAT:  # another program's file
            return {}
        if content["version"] != VERSION:
            raise ValueError(
                f"it has version {content['version']}, and this release reads {VERSION}"
            )
        if any("/" in name or "=" not in name for name in content["runs"]):
            raise ValueError("it names a folder that is not the sweep's")
        return {name: dict(values) for name, values in content["runs"].items()}
    except DAMAGE as error:
        raise InputError(f"cannot read {path}: {error}") from None


def check_free(folder: Path) -> None:
    if not read(folder) and folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} is in use and is no sweep; name another folder")


def add(folder: Path, runs: Mapping[str, dict[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    content = {"format": FORMAT, "version": VERSION, "runs": {**read(folder), **runs}}
    with replacing(folder / NAME) as partial:
        partial.write_bytes(pretty(content))
