"""Reading a model's files, with every failure turned into one line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError, JaxllmError, ModelError
from jaxllm.files import disk

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """Blames `path` for whatever a parser raises: libraries have no one error for bad input."""
    try:
        yield
    except JaxllmError:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
    except BaseException as error:
        # A panic in a Rust library is no `Exception`, and its class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"{path} is not valid {what}: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def require_size(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise ModelError(f"{path} is truncated or damaged: it has {size:,} of {needed:,} bytes")


def leading_bytes(path: Path, count: int = 64) -> bytes:
    """The start of a file, from which its format is told."""
    with parsing(path, "data"), path.open("rb") as file:
        start = file.read(count)
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return start


def read_text(path: Path) -> str:
    """Reads as `disk.read_text` does, but a failure is the model's."""
    leading_bytes(path)
    try:
        return disk.read_text(path)
    except InputError as error:
        raise ModelError(str(error)) from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    leading_bytes(path)
    with parsing(path, "JSON"):
        values = json.loads(path.read_bytes())
    if not isinstance(values, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return values
